import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from cfjax import datasets, fairness
from cfjax.fairness.trials import make_trials
from cfjax.generators import Shift
from cfjax.nn import DivergenceError
from tests.helpers import assert_mean

pytestmark = pytest.mark.usefixtures("unoptimised")

PLAN = {"strengths": [0, 0.5, 1], "shares": [0, 1]}  # one plan compiles once


@pytest.fixture(scope="module")
def toy():
    return datasets.toy(jax.random.key(1), rows=20_000)


def means(results):
    return results.groupby(["generator", "method", "share", "strength"])[["error", "te"]].mean()


def test_splits_are_disjoint_whole_and_stable(key, toy):
    numbered = toy.replace(y=jnp.arange(len(toy.y)))
    trials = make_trials(key, numbered, 3)
    rows = np.concatenate([part.y for part in trials[:3]], axis=1)
    assert trials.train.y.shape == (3, 12_000)
    assert (np.sort(rows) == numbered.y).all()
    assert (rows[0] != rows[1]).any()
    np.testing.assert_array_equal(make_trials(key, numbered, 1).test.y[0], trials.test.y[0])


def test_the_benchmark_gives_the_toys_exact_answers(key, toy):
    sources = {"oracle": "oracle", "shift": Shift(toy.layout)}
    table = means(fairness.benchmark(key, toy, sources, **PLAN))
    erm, stderr = table.loc["none", "erm", 1, 1], 1 / (0.21 * 12_000) ** 0.5
    assert erm["te"] == pytest.approx(1, abs=4 * stderr)
    assert table.loc["oracle", "pcf", 1, 1]["te"] < 1e-5
    assert table.loc["oracle", "pcf", 1, 1]["error"] == pytest.approx(1.1, abs=4 / 8000**0.5)
    assert 1e-5 < table.loc["shift", "pcf", 1, 1]["te"] < 4 * 2 * stderr
    assert table.loc["oracle", "pcf", 1, 0.5]["te"] == pytest.approx(erm["te"] / 2, rel=1e-4)
    pd.testing.assert_series_equal(table.loc["shift", "cfr", 1, 0], erm, check_names=False)
    pd.testing.assert_series_equal(table.loc["shift", "cda", 0, 1], erm, check_names=False)


class Identity(Shift):
    """Consistent with itself, and wrong: it says that the group changes nothing."""

    def _mean(self, a):
        return 0


def test_a_generator_is_graded_by_the_truth_and_not_by_itself(key, toy):
    results = fairness.benchmark(key, toy, {"wrong": Identity(toy.layout)}, methods=["pcf"])
    assert results["te"].mean() == pytest.approx(2, abs=4 / 12_000**0.5)


def test_a_generator_cannot_see_the_truth(key, toy):
    other = jnp.arange(2)[:, None] != toy.a[:, None, None]
    scrambled = toy.replace(worlds=jnp.where(other, 99, toy.worlds), latent=0 * toy.latent)
    first, second = (
        fairness.benchmark(key, simulation, {"shift": Shift(toy.layout)}, **PLAN)["error"]
        for simulation in (toy, scrambled)
    )
    pd.testing.assert_series_equal(first, second)


class Broken:
    def fit(self, key, inputs, y):
        return lambda new: new[:, 0] * jnp.nan


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_nan_never_reaches_the_table(key, task):
    toy = datasets.toy(key, task=task, rows=100)
    with pytest.raises(DivergenceError, match="erm with generator none"):
        fairness.benchmark(key, toy, {}, methods=["erm"], predictor=Broken())


def test_bad_plans_are_refused(key, toy):
    for sources, options, message in [
        ({"g": "oracle"}, {"methods": ["pfc"]}, "one of dummy, erm"),
        ({"g": "cvae"}, {}, "oracle"),
        ({"g": Shift(toy.layout, 3)}, {}, "layout and num_groups"),
        ({}, {}, "needs a generator"),
        ({"g": "oracle"}, {"seeds": 0}, "seeds must be positive"),
        ({"g": "oracle"}, {"predictor": fairness.Logistic()}, "regression"),
    ]:
        with pytest.raises(ValueError, match=message):
            fairness.benchmark(key, toy, sources, **options)


@pytest.mark.long
def test_the_ild_benchmark_changes_only_what_it_says(key):
    truth = datasets.ild_benchmark(key, size=5, num_groups=4, intervened=[3, 4], rows_per_group=500)
    assert np.bincount(truth.a).tolist() == [500] * 4
    moves = (truth.worlds[:, 0] - truth.x[:, None]).reshape(-1, 5)
    assert np.linalg.matrix_rank(moves, rtol=1e-4) == 2
    assert_mean(truth.features**2, 1)
    with pytest.raises(ValueError, match=r"distinct nodes in 0\.\.5"):
        datasets.ild_benchmark(key, intervened=[5, 6])


def test_a_bad_simulation_is_refused(key, toy):
    for change, message in [
        ({"y": toy.y[:9]}, r"y of shape \(20000,\); got \(9,\)"),
        ({"y": toy.y.at[0].set(jnp.nan)}, "y has 1 missing"),
        ({"y": toy.a + 1, "task": "classification"}, "0 or 1; got 2"),
        ({"a": toy.a + 1}, "got group 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            fairness.benchmark(key, toy.replace(**change), {"oracle": "oracle"})
