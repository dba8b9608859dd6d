"""The command, on a table whose answers are known."""

import io
import json
import re
import sys
import types
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor
from scipy import stats
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from xgboost import XGBClassifier, XGBRegressor

import cfjax
from cfjax.cli import arguments, main
from cfjax.fairness.auditing import sensitivity
from tests.helpers import sentences

RNG = np.random.default_rng(0)
A, U = (RNG.random(3000) < 0.7).astype(int), RNG.normal(size=(3000, 3))
X = pd.DataFrame({"a": A, "p": A + U[:, 0], "q": 0.5 * U[:, 0] + U[:, 1]})
Y = X @ [1, 2, 1] + U[:, 2]


def truth(rows):
    return rows @ [1, 2, 1]


def command(*argv):
    return main.run(arguments.parser().parse_args([*argv, "--sensitive=a", "--quiet"]))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    X.assign(y=Y, label=pd.qcut(Y, 3, labels=["=low", "mid", "top"])).to_csv(
        "rows.csv", index=False
    )
    return tmp_path


@pytest.mark.long
def test_the_audit_command_with_a_default_classifier_and_an_ascii_terminal(folder, monkeypatch):
    pd.read_csv("rows.csv").rename(columns={"p": "staż"}).to_csv("rows.csv", index=False)
    line = "cfjax audit rows.csv --sensitive=a --target=label --ignore=y --quiet"
    monkeypatch.setattr(sys, "argv", line.split())
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    monkeypatch.setattr(main.runtime, "configure", lambda: None)
    monkeypatch.setattr(sensitivity, "_plans", lambda *_: ())  # other generators take most time
    main.main()
    printed = sys.stdout.buffer.getvalue().decode()
    assert r"sta\u017c" in printed
    assert "staż" in Path("audit.html").read_text(encoding="utf-8")
    found = float(re.search(r"class probabilities: (\S+)", printed)[1])
    cuts = np.quantile(Y, [1 / 3, 2 / 3])[:, None]
    first = (truth(X) - 3 * A).to_numpy()  # in group 0; the total effect is 1 + 2
    below = stats.norm.cdf(cuts - first) - stats.norm.cdf(cuts - first - 3)
    assert found == pytest.approx(below.max(axis=0).mean(), rel=0.1)
    assert "gradient-boosted trees" in Path("audit.html").read_text(encoding="utf-8")


def test_the_other_commands_match_the_library(folder):
    generator = cfjax.CounterfactualGenerator("a").fit(X)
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


@pytest.fixture
def predict(folder, monkeypatch):
    def predict(model, *flags):
        monkeypatch.setitem(sys.modules, "scoring", types.SimpleNamespace(model=model))
        command("predict", "rows.csv", "--model=scoring:model", "--method=shift", *flags)
        return pd.read_csv("predictions.csv")

    return predict


NO_FLOW = "--unaffected=job,home region"  # to move these, a network must be trained


def staff():
    """As text, with codes, a gap called None, dates, stray spaces and a name that repeats."""
    days = pd.Timestamp("2020") + pd.to_timedelta((100 * X["p"]).round(), "D")
    columns = {
        "a": np.where(A, " M", " F"),
        "home region": np.where(U[:, 1] + A > 0.5, "07", "12"),
        "job": np.array(["cook", "None", "clerk"])[U.argmax(axis=1)],
        "hired": days.dt.strftime("%d/%m/%Y"),
        "p": X["p"],
    }
    return pd.concat([pd.DataFrame(columns), X["q"].rename("p")], axis=1)[:600]


@pytest.mark.long
def test_a_model_sees_what_pandas_reads(predict):
    staff().to_csv("rows.csv", index=False)
    seen, calls = pd.read_csv("rows.csv"), []

    def model(rows):
        calls.append(rows)
        return pd.to_datetime(rows["hired"], format="%d/%m/%Y").dt.year + rows["p.1"]

    predict(model)
    pd.testing.assert_frame_equal(calls[0].reset_index(drop=True), seen)
    for name in "a", "home region":
        assert set(pd.concat(calls)[name]) == set(seen[name])
    before, after = (
        Path(name).read_text().splitlines() for name in ("rows.csv", "predictions.csv")
    )
    assert [line.rpartition(",")[0] for line in after] == before

    year = predict(lambda rows: rows["hired"].dt.year, "--dates=hired", "--strength=0", NO_FLOW)
    assert year["fair_prediction"].tolist() == seen["hired"].str[-4:].astype(int).tolist()


def test_spaces_after_commas_reach_only_a_model_that_was_trained_on_them(predict):
    Path("rows.csv").write_text(staff()[["job", "a"]].to_csv(index=False).replace(",a", ", a"))
    seen = pd.read_csv("rows.csv")
    encoder = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), [" a"]))
    trained = make_pipeline(encoder, LinearRegression()).fit(seen, A[:600])
    for model in trained, lambda rows: 1.0 * (rows["a"] == "M"):
        found = predict(model, "--strength=0", "--unaffected=job")["fair_prediction"]
        np.testing.assert_allclose(found, A[:600], atol=1e-6)


@pytest.mark.long
@pytest.mark.parametrize(
    "model",
    [
        XGBRegressor(n_estimators=30, enable_categorical=True, n_jobs=1),
        LGBMRegressor(n_estimators=60, verbose=-1, n_jobs=1),
        FixedThresholdClassifier(XGBClassifier(n_estimators=5, enable_categorical=True, n_jobs=1)),
    ],
)
def test_native_categories_keep_their_codes(predict, model):
    staff().to_csv("rows.csv", index=False)
    kinds = {  # in orders that the file does not show, and with a level that it lacks
        "job": pd.CategoricalDtype(["pilot", "cook", "clerk"]),
        "home region": pd.CategoricalDtype([12, 7]),
        "a": pd.CategoricalDtype([" M", " F"]),
    }
    seen = pd.read_csv("rows.csv")[list(kinds)].astype(kinds)
    y = (seen["job"] == "cook") + 2.0 * (seen["home region"] == 7) + 4.0 * A[:600]
    model.fit(seen, y % 3 == 0 if hasattr(model, "threshold") else y)
    own = predict(model, "--strength=0", NO_FLOW)["fair_prediction"]
    np.testing.assert_allclose(own.astype(float), model.predict(seen), atol=1e-6)
    if not hasattr(model, "threshold"):
        fair = predict(model)["fair_prediction"].groupby(A[:600]).mean()
        assert abs(fair[1] - fair[0]) < 4 * 0.1  # of 4.8


@pytest.mark.long
def test_decisions_follow_the_models_own_rule(predict):
    staff().to_csv("rows.csv", index=False)
    seen = pd.read_csv("rows.csv")
    columns = make_column_transformer((OneHotEncoder(), ["a", "job"]), ("passthrough", ["p"]))
    model = FixedThresholdClassifier(make_pipeline(columns, LogisticRegression()), threshold=0.3)
    model.fit(seen, np.where(Y[:600] > 2, "yes", "no"))
    own, fair = predict(model, "--strength=0", NO_FLOW), predict(model, NO_FLOW)
    assert own["fair_prediction"].tolist() == list(model.predict(seen))
    assert (fair["fair_prediction"] == "yes").equals(fair["fair_probability_yes"] > 0.3)
    assert fair["fair_probability_yes"].between(0.3, 0.5).any()


def test_each_output_has_its_columns(predict):
    rows, y = X[:200], np.column_stack([Y > 2, U[:, 0] > 0]).astype(int)[:200]
    rows.to_csv("rows.csv", index=False)
    model = KNeighborsClassifier().fit(rows, y)
    found = predict(model, "--strength=0")
    np.testing.assert_array_equal(found.filter(like="fair_prediction_"), model.predict(rows))
    np.testing.assert_allclose(found["fair_probability_1_0"], model.predict_proba(rows)[1][:, 0])
    found = predict(linear := LinearRegression().fit(rows, y), "--strength=0")
    np.testing.assert_allclose(found.filter(like="fair_"), linear.predict(rows))


@pytest.mark.parametrize(
    ("flags", "unaffected"), [([], None), (["--unaffected="], []), (["--unaffected=P"], ["p"])]
)
def test_no_unaffected_columns_differ_from_the_default(folder, monkeypatch, flags, unaffected):
    X[:200].to_csv("rows.csv", index=False)
    made, real = [], cfjax.CounterfactualGenerator
    monkeypatch.setattr(
        cfjax, "CounterfactualGenerator", lambda *a, **k: made.append(real(*a, **k)) or made[0]
    )
    command("counterfactual", "rows.csv", "--to=1", "--method=shift", *flags)
    assert made[0].unaffected == unaffected


@pytest.mark.filterwarnings("ignore:.*differ only in case")
def test_a_group_may_be_spelt_in_several_ways(folder):
    spelt = np.where(A, np.where(U[:, 2] > 1, "york ", "York"), "Leeds")
    moved = []
    for groups in spelt, np.where(A, "York", "Leeds"):
        X.assign(a=groups)[:200].to_csv("rows.csv", index=False)
        command("counterfactual", "rows.csv", "--to=york", "--method=shift")
        moved.append(pd.read_csv("counterfactual.csv"))
    pd.testing.assert_frame_equal(*(rows.drop(columns="a") for rows in moved))
    assert set(moved[0]["a"]) <= {"York", "york "}


def test_groups_are_named_as_the_file_spells_them(folder):
    rows = pd.DataFrame({"A": np.where(A, "07", "12"), "p": X["p"]})[:200]
    rows.to_csv("rows.csv", index=False)
    for to in "07", "7":
        command("counterfactual", "rows.csv", f"--to={to}", "--method=shift")
        assert set(pd.read_csv("counterfactual.csv", dtype=str)["A"]) == {"07"}


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("audit rows.csv", "give a --model, or a --target"),
        ("audit rows.csv --target=z", "no column 'z', which --target names"),
        ("audit rows.csv --model=absent:model", "cannot load --model=absent:model"),
        ("audit rows.csv --target=y --out=rows.csv", "would overwrite the input"),
        ("audit rows.csv --target=y --out=absent/page.html", "there is no folder"),
        ("counterfactual rows.csv --to=2", "--to must be one of 0, 1"),
        ("counterfactual rows.csv --to=1 --out=rows.xlsx", "--out can be a .csv"),
        ("predict absent.csv --target=y", "absent.csv is not a file"),
    ],
)
def test_bad_commands_are_named_and_write_nothing(folder, argv, message):
    with pytest.raises((ValueError, OSError), match=message):
        command(*argv.split())
    assert [path.name for path in folder.iterdir()] == ["rows.csv"]


@pytest.fixture
def levels(folder):
    """A table with no smooth column to compile for, and a column that could not be read."""
    rows = pd.DataFrame({"a": A, "level": np.digitize(A + U[:, 0], [0, 1]), "n": 1 + (U[:, 1] > 1)})
    rows = rows.assign(outcome=np.where(rows["level"] + U[:, 2] > 1, "Grant", "Refuse"))[:600]
    rows.assign(price=["$5", *range(599)]).to_csv("rows.csv", index=False)
    return rows


def by_level(rows):
    return rows["level"]


@pytest.mark.long
def test_recorded_decisions_can_fail_a_build(levels, monkeypatch, capsys):
    line = "cfjax audit rows.csv --sensitive=a --columns=Level --decisions=outcome --positive=grant"
    line += " --weights=n --reference=0 --json=audit.json --fail-above=0.01 --quiet"
    monkeypatch.setattr(sys, "argv", line.split())
    monkeypatch.setattr(main.runtime, "configure", lambda: None)
    monkeypatch.setattr(warnings, "showwarning", warnings.showwarning)
    with pytest.raises(SystemExit, match="3"):
        main.main()
    assert "is above 0.01" in capsys.readouterr().err
    found = json.loads(Path("audit.json").read_text())
    granted = np.average(levels["outcome"] == "Grant", weights=levels["n"] * (levels["a"] == 0))
    assert found["group_metrics"][0]["selection_rate"] == pytest.approx(granted)
    assert (found["reference"], found["record"]["columns"]) == (0, ["a", "level"])
    assert "stand-in" in Path("audit.html").read_text(encoding="utf-8")


@pytest.mark.long
@pytest.mark.usefixtures("_brief_repairs")
def test_the_command_repairs_to_a_limit(levels):
    options = "--columns=level", f"--model={__name__}:by_level", "--max-effect=0.1"
    levels.drop(columns="a").to_csv("new.csv", index=False)
    command("predict", "new.csv", "--fit-on=rows.csv", "--unaware", *options)
    fair = cfjax.Repair(by_level, "a", max_effect=0.1, unaware=True).fit(levels[["a", "level"]])
    np.testing.assert_allclose(
        pd.read_csv("predictions.csv")["fair_prediction"], fair.predict(levels)
    )
    assert command("audit", "rows.csv", "--fail-above=5", *options) is None
    assert "Side by side" in Path("audit.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("audit --decisions=outcome --model=m:m", "cannot go with --model"),
        ("audit --decisions=outcome --json=rows.csv", "--json would overwrite"),
        (
            "audit --decisions=outcome --columns=level --reference=2",
            "--reference must be one of 0, 1",
        ),
        ("audit --decisions=outcome --columns=levl", "no column 'levl', which --columns"),
        ("audit --target=n --fail-above=nan", "0 or more"),
        ("predict --target=n --unaware", "needs --max-effect"),
    ],
)
def test_flags_that_do_not_go_together_are_named(levels, line, message):
    with pytest.raises(ValueError, match=message):
        command(*line.split(), "rows.csv")


def test_an_embedding_is_moved_within_labels(folder):
    data = sentences(400)
    rows = pd.DataFrame(data.x).add_prefix("e").assign(a=data.a, y=data.y)
    rows.to_parquet("wide.parquet")
    options = "wide.parquet", "--label-unaffected", "--to=1", "--out=moved.parquet"
    with pytest.raises(ValueError, match="--label-unaffected needs --target"):
        command("counterfactual", *options)
    command("counterfactual", *options, "--target=y")
    errors = pd.read_parquet("moved.parquet").filter(like="e").to_numpy() - data.worlds[1]
    assert np.sum(errors**2) < 0.1 * np.sum((data.x - data.worlds[1]) ** 2)
