"""`Repair`, graded by true counterfactuals; and saving it and PCF."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier

import cfjax
from cfjax.fairness.models import Output
from cfjax.fairness.repairing.choice import Exam
from experiments import repair
from tests.helpers import long

COUNT, RNG = 2000, np.random.default_rng(0)
A, U = RNG.integers(2, size=COUNT), RNG.normal(size=(4, COUNT))


def world(a):
    owner = 1 * (a + U[0] > 0.5)
    return pd.DataFrame(
        {
            "a": a + 0 * A,
            "age": U[1],
            "owner": owner,
            "grade": np.digitize(0.5 * a + owner + U[2], [0, 1, 2]),
        }
    )


def score(rows):
    return 0.3 * rows["a"] + rows["age"] + rows["owner"] + 0.5 * rows["grade"]


def effect(predict):
    return np.mean(abs(predict(world(1)) - predict(world(0))))


X, LIMIT = world(A), effect(score) / 5
Y = score(X) + U[3]


@pytest.fixture(scope="module")
def generator():
    return cfjax.CounterfactualGenerator("a").fit(X)


@pytest.fixture(scope="module")
def fair(generator):
    return cfjax.Repair(score, max_effect=LIMIT, generator=generator).fit(X, Y)


def test_the_limit_is_met_for_less_than_shrinking_pcf_costs(fair, generator):
    assert 0.9 * LIMIT < fair.effect_ <= LIMIT
    assert effect(fair.predict) < 1.3 * LIMIT
    pcf = cfjax.PCF(score, generator=generator).fit(X).predict
    shrunk = pcf(X).mean() + (pcf(X) - pcf(X).mean()) * effect(fair.predict) / effect(pcf)
    assert np.mean((fair.predict(X) - Y) ** 2) < np.mean((shrunk - Y) ** 2)
    assert fair.results_["error"].is_monotonic_increasing
    assert f"{fair.effect_:.3g}" in fair.summary()


def test_a_prediction_depends_on_its_row_alone_and_survives_saving(fair, tmp_path):
    cfjax.save(fair, tmp_path / "fair")
    loaded, whole = cfjax.load(tmp_path / "fair", model=score), fair.predict(X)
    assert loaded.summary() == fair.summary()
    for other in (loaded, pickle.loads(pickle.dumps(fair))):
        np.testing.assert_array_equal(other.predict(X), whole)
    np.testing.assert_allclose(fair.predict(X.iloc[[7], ::-1]), whole[7], atol=1e-6)
    with pytest.raises(ValueError, match="fit again"):
        loaded.set_params(max_effect=1).predict(X)


def test_the_best_mixture_is_found_exactly():
    own = np.array([[-1.0, 1], [0, 0]])[..., None]
    changes = np.array([[2.0, -2], [0, 0]])[:, None, :, None, None]
    exam = Exam(Output(0), own, changes, own[0])
    for limit, share in {0: 0, 0.5: 0.25, 3: 1}.items():
        np.testing.assert_allclose(exam.best(limit), [share, 1 - share], atol=1e-3)


@pytest.mark.long
@pytest.mark.usefixtures("_brief_repairs")
def test_the_limits_at_both_ends(generator):
    fair = cfjax.Repair(score, max_effect=10, generator=generator)
    np.testing.assert_array_equal(fair.fit(X).predict(X), score(X))
    fair = clone(fair).set_params(max_effect=0).fit(X)
    assert effect(fair.predict) == fair.effect_ == 0
    assert np.corrcoef(fair.predict(X), X["age"])[0, 1] > 0.95


@pytest.mark.long
@pytest.mark.usefixtures("_brief_repairs")
def test_an_unaware_classifier_never_reads_the_attribute(generator, tmp_path):
    labels = np.where(Y > 1.5, "yes", "no")
    model = FixedThresholdClassifier(LogisticRegression(), threshold=0.3).fit(X, labels)
    fair = cfjax.Repair(model, max_effect=0.06, generator=generator, unaware=True).fit(X, labels)
    cfjax.save(fair, tmp_path / "fair")
    blind = cfjax.load(tmp_path / "fair", model=model).predict_proba(X.drop(columns="a"))
    np.testing.assert_array_equal(blind, fair.predict_proba(X.assign(a=np.nan)))
    np.testing.assert_allclose(blind.sum(axis=1), 1)
    np.testing.assert_array_equal(fair.predict(X) == "yes", blind[:, 1] > 0.3)
    assert effect(lambda rows: fair.predict_proba(rows)[:, 1]) < 1.3 * 0.06
    assert fair.results_.loc["repair", "departure"] > fair.results_.loc["aware repair", "departure"]


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*carried")
@pytest.mark.usefixtures("_brief_repairs")
def test_an_effect_that_the_generators_miss_is_bounded_and_named():
    rows = X.assign(note=[f"{'xy'[a]}{i}" for i, a in enumerate(A)])

    def model(rows):
        return rows["age"] + 2 * rows["note"].str.startswith("y")

    with pytest.warns(UserWarning, match="incomplete: the model depends on the column 'note'"):
        fair = cfjax.Repair(model, "a", max_effect=0.2).fit(rows)
    assert np.ptp(pd.Series(fair.predict(rows)).groupby(A).mean()) < 1.3 * 0.2


@pytest.mark.parametrize("kind", ["pandas", *long("polars", "numpy")])
def test_pcf_is_saved_without_its_model(kind, tmp_path):
    rows = {"pandas": X, "polars": pl.DataFrame(X.to_dict("list")), "numpy": X.to_numpy()}[kind]
    model = LogisticRegression().fit(rows, np.where(Y > 1.5, "yes", "no"))
    fair = cfjax.PCF(model, 0 if kind == "numpy" else "a", strength=0.7).fit(rows)
    cfjax.save(fair, path := tmp_path / "fair")
    loaded = cfjax.load(path, model=model)
    np.testing.assert_array_equal(loaded.predict_proba(rows), fair.predict_proba(rows))
    np.testing.assert_array_equal(loaded.predict(rows), fair.predict(rows))
    with pytest.raises(ValueError, match="pass model=, the LogisticRegression"):
        cfjax.load(path)
    with pytest.raises(ValueError, match="type must be as in fit"):
        cfjax.load(path, model=LinearRegression().fit(rows, Y))


@pytest.mark.parametrize(
    ("limit", "rows", "message"),
    [(-1, 99, "0 or more"), (None, 99, "0 or more"), (1, 9, "50 rows")],
)
def test_bad_settings_are_named(limit, rows, message):
    with pytest.raises(ValueError, match=message):
        cfjax.Repair(score, "a", max_effect=limit).fit(X[:rows])


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:Setting an? (value|item)")  # pandas, of Fairlearn
@pytest.mark.usefixtures("_brief_repairs")
def test_the_benchmark_sets_fairlearn_beside_the_repair(tmp_path):
    repair.main(
        repair.Settings(
            ("flags",), ("classification",), rows=1500, test_rows=2000, seeds=1, out=str(tmp_path)
        )
    )
    results = pd.read_csv(tmp_path / "results.csv", index_col="method")
    assert results.loc["Repair", "te_over_limit"] < 1.3 < results.loc["PCF", "te_over_limit"]
    assert results.loc[["reduction", "thresholds"], "gap"].max() < results.loc["model", "gap"] / 2


@pytest.mark.long
def test_what_a_continuous_attribute_does_within_a_band_counts():
    ages = np.random.default_rng(1).integers(18, 80, (2, COUNT))
    rows, others = (pd.DataFrame({"age": age, "savings": age / 10 + U[0]}) for age in ages)
    fair = cfjax.Repair(lambda r: r["savings"] + r["age"] / 20, "age", max_effect=0.1).fit(rows)
    assert abs(fair.predict(rows) - fair.predict(others)).mean() < 1.3 * 0.1
