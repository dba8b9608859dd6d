"""The command, on a table whose answers are known."""

import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import cfjax
from cfjax.cli import arguments, main

RNG = np.random.default_rng(0)
A, U = (RNG.random(3000) < 0.7).astype(int), RNG.normal(size=(3000, 3))


def world(a):
    return pd.DataFrame({"a": a + 0 * A, "p": a + U[:, 0], "<b>q": 0.5 * U[:, 0] + U[:, 1]})


def truth(rows):
    return rows["a"] + 2 * rows["p"] + rows["<b>q"]  # the total effect is 1 + 2


X = world(A)
Y = truth(X) + U[:, 2]


@pytest.fixture(scope="module")
def generator():
    return cfjax.CounterfactualGenerator("a").fit(X)


def command(*argv):
    main.run(arguments.parser().parse_args([*argv, "--sensitive=a", "--quiet"]))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    X.assign(y=Y, label=pd.qcut(Y, 3, labels=["=low", "mid", "top"])).to_csv(
        "rows.csv", index=False
    )
    return tmp_path


def test_the_audit_command_with_a_default_classifier(folder, capsys):
    command("audit", "rows.csv", "--target=label", "--ignore=y")
    found = float(re.search(r"class probabilities: (\S+)", capsys.readouterr().out)[1])
    cuts = np.quantile(Y, [1 / 3, 2 / 3])[:, None]
    below = stats.norm.cdf(cuts - truth(world(0)).array) - stats.norm.cdf(
        cuts - truth(world(1)).array
    )
    assert found == pytest.approx(below.max(axis=0).mean(), rel=0.1)
    assert "gradient-boosted trees" in Path("audit.html").read_text(encoding="utf-8")


def test_the_other_commands_match_the_library(folder, generator):
    options = "rows.csv", "--target=y", "--ignore=label"
    command("counterfactual", *options, "--to=1", "--out=moved.parquet")
    pd.testing.assert_frame_equal(
        pd.read_parquet("moved.parquet")[X.columns], generator.counterfactual(X, 1)
    )
    command("predict", *options, f"--model={__name__}:truth", "--strength=0.5")
    written = pd.read_csv("predictions.csv")
    fair = cfjax.PCF(truth, generator=generator, strength=0.5).fit(X)
    np.testing.assert_allclose(written["fair_prediction"], fair.predict(X))
    assert set(written["label"]) == {"'=low", "mid", "top"}


def test_a_second_file_is_read_as_the_first(folder):
    rows = pd.DataFrame(
        {"a": A, "code": np.array(["1", "2", "X"])[U.argmax(axis=1)], "y": U[:, 0], "note": "1.10"}
    )
    rows.to_csv("old.csv", index=False)
    rows[rows["code"] == "1"].drop(columns="y").to_csv("new.csv", index=False)
    command(
        "predict", "new.csv", "--fit-on=old.csv", "--target=y", "--ignore=note", "--unaffected=code"
    )
    written = pd.read_csv("predictions.csv", dtype={"note": str})
    assert written["fair_prediction"].mean() == pytest.approx(0.846, abs=4 * 0.025)  # E max of 3
    assert set(written["note"]) == {"1.10"}


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("audit rows.csv", "give a --model, or a --target"),
        ("audit rows.csv --target=z", "no column 'z', which --target names"),
        ("audit rows.csv --model=absent:model", "cannot load --model=absent:model"),
        ("audit rows.csv --target=y --out=rows.csv", "would overwrite the input"),
        ("audit rows.csv --target=y --out=absent/page.html", "there is no folder"),
        ("counterfactual rows.csv --to=2", "--to must be one of 0, 1"),
        ("predict absent.csv --target=y", "absent.csv is not a file"),
    ],
)
def test_bad_commands_are_named_and_write_nothing(folder, argv, message):
    with pytest.raises((ValueError, OSError), match=message):
        command(*argv.split())
    assert [path.name for path in folder.iterdir()] == ["rows.csv"]
