import sys

import numpy as np
import pandas as pd
import pytest

from experiments import digits, embeddings, foundation, overview
from experiments._baselines import erasure, pretrained
from tests.helpers import sentences


def test_leace_leaves_no_covariance_with_the_group():
    data = sentences(500, size=8)
    erased = erasure.leace(data.x, data.a)(data.x, data.a)
    assert np.allclose((data.a - data.a.mean()) @ erased, 0, atol=1e-8)


def test_a_missing_runtime_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(ValueError, match=r"pip install \"\.\[pretrained\]\""):
        pretrained.embed("any", ["text"])


@pytest.mark.long
def test_repairs_are_graded_on_true_pairs(monkeypatch, tmp_path):
    worlds = sentences(900).worlds
    monkeypatch.setattr(
        pretrained, "embed", lambda name, texts: worlds.reshape(len(texts), -1) / 15
    )
    pd.DataFrame({"first": ["she"] * 900, "second": "he"}).to_csv(tmp_path / "pairs", index=False)
    embeddings.main(
        embeddings.Settings(data=str(tmp_path / "pairs"), pairs=100, seeds=1, out=str(tmp_path))
    )
    left = pd.read_csv(tmp_path / "results.csv").groupby("method")["left"].mean()
    assert left["PCF, 100 pairs"] < left["PCF, label_unaffected=True"] < 0.4
    assert left["PCF, label taken as affected"] > 1


@pytest.mark.long
def test_a_language_model_is_graded_on_true_counterfactuals(monkeypatch, tmp_path):
    def ask(prompts):
        income = prompts.str.extract(r"\$(\d+)")[0].astype(float)
        return (np.log(income) + 0.3 * prompts.str.contains(" man ")).to_numpy()

    monkeypatch.setattr(pretrained, "log_odds", lambda *_: ask)
    foundation.main(foundation.Settings(people=200, out=str(tmp_path)))
    te = pd.read_csv(tmp_path / "results.csv", index_col="method")["te"]
    assert te["PCF"] < te["only sex swapped"] / 4 < te["as it is"] / 4


@pytest.mark.long
def test_own_networks_turn_digits(tmp_path):
    digits.main(digits.Settings(epochs=3, seeds=1, out=str(tmp_path)))
    errors = pd.read_csv(tmp_path / "results.csv").groupby("generator")["squared_error"].mean()
    assert errors[["CVAE", "ILD"]].max() < 0.8 * errors["doing nothing"]


@pytest.mark.long
def test_the_overview_shows_right_answers(tmp_path):
    overview.main(overview.Settings(out=str(tmp_path)))
    results = pd.read_csv(tmp_path / "results.csv")
    assert np.allclose(results["estimate"] / results["exact"], 1, atol=0.01)
