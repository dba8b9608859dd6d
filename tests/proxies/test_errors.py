"""The error of a fit, against what classical statistics gives for the same rows."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import cfjax
from experiments._problems import studies
from tests.helpers import assert_mean

x, y = map(cfjax.Var, "xy")
pytestmark = pytest.mark.usefixtures("unoptimised")


def trial(count=600, seed=0):
    """The treated rows are fewer, and vary more."""
    rng = np.random.default_rng(seed)
    treated = 1 * (rng.random(count) < 0.3)
    return pd.DataFrame({"x": treated, "y": treated + (1 + treated) * rng.normal(size=count)})


def welch(frame):
    arms = frame.groupby("x")["y"]
    return arms.mean().diff()[1], np.hypot(*arms.sem())


def assert_like(found, value, stderr, within=0.25):
    assert found.reliable
    assert abs(found.value - value) < within * stderr + 4 * found.sampling_stderr
    assert found.stderr == pytest.approx(stderr, rel=0.2)


@pytest.fixture(scope="module")
def proxy():
    return cfjax.fit_scm(jax.random.key(0), trial(), "x -> y")


@pytest.mark.parametrize(
    "outcome",
    [lambda v: v, lambda v: 1 * (v > 1), lambda v: np.exp(v / 2) * (v > 0)],
    ids=["number", "flag", "earnings"],
)
def test_a_trial_gives_the_difference_in_means(key, outcome):
    frame = trial().assign(y=lambda rows: outcome(rows["y"]))
    found = cfjax.effects.ate(key, cfjax.fit_scm(key, frame, "x -> y"), "x", "y")
    assert_like(found, *welch(frame))
    assert found.sampling_stderr < 0.1 * found.stderr


def test_a_new_policy_keeps_the_error(key, proxy):
    treated = trial().query("x == 1")["y"]
    found = cfjax.expectation(key, proxy.replace({"x": lambda: 1}), y)
    assert_like(found, treated.mean(), treated.sem())


@pytest.mark.long
def test_quantiles_and_traced_queries_have_it_too(key, proxy):
    count = trial()["x"].sum()
    found = cfjax.quantile(key, proxy, y.do(x=1), 0.5)
    assert abs(found.value - 1) < 3 * found.stderr
    assert 0.85 < found.stderr / (2 / count**0.5) < 1.4  # from a mean's error to a median's
    ask = lambda model: cfjax.effects.ate(key, model, "x", "y", num_samples=10_000)  # noqa: E731
    assert_like(jax.jit(ask)(proxy), *welch(trial()))
    slope = jax.grad(lambda at: cfjax.probability(key, proxy, y.do(x=0) < at).value)(0.0)
    assert slope == pytest.approx(stats.norm.pdf(0), rel=0.3)


def test_what_the_data_cannot_tell_is_not_reliable(key, proxy):
    found = cfjax.probability(key, proxy, y.do(x=1) > y.do(x=0), num_samples=1000)
    assert not found.reliable
    assert "do not identify" in found.reason


@pytest.mark.long
def test_a_tail_that_no_row_shows_is_as_wide_as_the_rule_of_three(key, proxy):
    found = cfjax.probability(key, proxy, y > 30)
    assert found.interval[1] == pytest.approx(3 / 600, rel=0.01)
    assert "no rows like" in cfjax.expectation(key, proxy, x, given=y > 30).reason


@pytest.mark.long
def test_a_confounder_that_the_graph_leaves_out_is_flagged(key):
    frame = studies.table("linear", 2000, False, np.random.default_rng(0))[["z", "x", "y"]]
    with pytest.warns(UserWarning, match="contradict the graph"):
        proxy = cfjax.fit_scm(key, frame, "x -> y")
    assert "contradict" in cfjax.effects.ate(key, proxy, "x", "y").reason


def test_a_small_table_has_students_interval(key):
    frame = trial(14, seed=1)
    found = cfjax.effects.ate(key, cfjax.fit_scm(key, frame, "x -> y"), "x", "y")
    value, stderr = welch(frame)
    assert abs(found.value - value) < 0.2 * stderr
    assert 0.9 < found.stderr / stderr < 1.5


def test_counts_are_repeated_rows_and_a_surveys_weights_are_not(key):
    frame, weights = trial(), np.random.default_rng(1).integers(1, 4, 600)
    frame["y"] += weights
    counted = cfjax.fit_scm(key, frame, "x -> y", sample_weight=weights)
    repeated = cfjax.fit_scm(key, frame.loc[frame.index.repeat(weights)], "x -> y")
    jax.tree.map(np.testing.assert_array_equal, counted.params, repeated.params)
    mean = np.average(frame["y"], weights=weights)
    stderr = np.linalg.norm(weights * (frame["y"] - mean)) / weights.sum()
    for scale in (0.01, 1000):
        surveyed = cfjax.fit_scm(key, frame, "x -> y", sample_weight=scale * weights)
        assert_like(cfjax.expectation(key, surveyed, y), mean, stderr)


def test_missing_cells_drop_no_row_and_add_their_error(key):
    """Which y is missing depends on x, so its mean is that of the regression (Anderson, 1957)."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=1000)})
    frame["y"] = (frame["x"] + rng.normal(size=1000)).mask(
        rng.random(1000) < 0.6 * (frame["x"] > 0)
    )
    proxy, whole = cfjax.fit_scm(key, frame, "x -> y"), frame.dropna()
    line = stats.linregress(whole["x"] - frame["x"].mean(), whole["y"])
    found = cfjax.expectation(key, proxy, y)
    assert_like(found, line.intercept, np.hypot(line.intercept_stderr, frame["x"].sem()), 1)
    assert "'y' are missing at random" in found.caveats[-1]

    holed = frame.assign(x=frame["x"].mask(frame.index < 300))
    moved = cfjax.counterfactual(key, proxy, holed, {"x": x / 2})
    assert moved.isna().equals(holed.isna())
    change, seen = (moved - holed)["y"], holed.dropna()
    assert stats.linregress(seen["x"], change[seen.index]).slope == pytest.approx(-0.5, abs=0.1)
    blind = holed["x"].isna() & holed["y"].notna()  # where y alone tells of x, by a slope of ½
    assert stats.linregress(holed["y"][blind], change[blind]).slope == pytest.approx(
        -0.25, abs=0.08
    )


@pytest.mark.long
def test_a_confounder_with_hundreds_of_levels(key):
    rng, size = np.random.default_rng(0), 6000
    town, wealth = rng.integers(300, size=size), rng.normal(size=300)
    frame = pd.DataFrame({0: [f"town {i}" for i in town]})
    frame["x"] = 1 * (0.5 * wealth[town] + rng.normal(size=size) > 0)
    frame["y"] = frame["x"] + wealth[town] + rng.normal(size=size)
    proxy = cfjax.fit_scm(key, frame, [(0, "x"), (0, "y"), ("x", "y")])
    within = frame[["x", "y"]] - frame.groupby(0).transform("mean")
    line = stats.linregress(within["x"], within["y"])
    assert_like(cfjax.effects.ate(key, proxy, "x", "y"), line.slope, line.stderr, within=1)


@pytest.mark.long
def test_a_network_is_trained_only_where_a_regression_fails(key):
    """The noise of y has one mode for some x and two for others, which no scale gives."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"z": rng.normal(size=4000)})
    frame["x"] = 1 * (frame["z"] + 2 * rng.normal(size=4000) > 0)
    frame["y"] = frame["z"] + rng.exponential(size=4000) * (2 * frame["x"] - 1)
    proxy = cfjax.fit_scm(key, frame, "z -> x -> y; z -> y")
    assert proxy.held_out["mechanism"].tolist() == ["plain", "plain", "flexible"]
    assert_like(cfjax.effects.ate(key, proxy, "x", "y"), 2, 0.034, within=4)


@pytest.mark.filterwarnings("ignore:The mechanism for .y. fits poorly")
def test_a_chance_is_corrected_where_the_noise_has_another_shape_in_each_arm(key):
    """Treatment makes zeros rarer and the rest smaller, which no location and scale can give."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.integers(2, size=400)})
    frame["y"] = (rng.random(400) < 0.6 + 0.3 * frame["x"]) * rng.gamma(9 - 4 * frame["x"])
    proxy, (value, stderr) = cfjax.fit_scm(key, frame, "x -> y"), welch(frame.eval("y = y > 0"))
    assert_like(cfjax.effects.ate(key, proxy, "x", y > 0), value, stderr, within=1.5)
    assert abs(cfjax.effects.ate(key, proxy.bare(), "x", y > 0).value - value) > 2 * stderr


@pytest.mark.long
def test_outliers_count_in_a_mean_and_spoil_no_chance(key):
    frame = trial(2000)
    frame.loc[:9, "y"] = 9999
    proxy = cfjax.fit_scm(key, frame, "x -> y")
    assert_like(cfjax.expectation(key, proxy, y), frame["y"].mean(), frame["y"].sem())
    found = cfjax.probability(key, proxy, y > np.array([0, 1000]), method="rejection")
    assert_like(found[0], (frame["y"] > 0).mean(), (frame["y"] > 0).sem(), within=1)
    assert "no rows like" in found[1].reason


@pytest.mark.long
@pytest.mark.parametrize("case", ["empty cell", "missing arm", "shift"])
def test_rows_that_the_table_lacks_are_not_made_up(key, case):
    frame, query = trial(2000).assign(z=np.arange(2000) % 7 == 0), y.do(x=1)
    if case == "empty cell":
        frame["x"] *= ~frame["z"]
    elif case == "missing arm":
        frame["y"] = frame["y"].mask(frame["x"] == 1)
    else:
        frame["x"], query = frame["x"] + np.arange(2000) % 2, y.do(x=x + 1)
    proxy = cfjax.fit_scm(key, frame, "z -> x -> y; z -> y")
    found = cfjax.expectation(key, proxy, query, given=cfjax.Var("z") == 1, num_samples=10_000)
    assert "no rows like" in found.reason
    assert case == "shift" or found.stderr > 0.3


def test_an_arm_with_few_outcomes_has_their_error_alone(key):
    frame = trial(2000).eval("y = 1.0 * (y > 1)")
    frame["y"] = frame["y"].mask((frame["x"] == 1) & (frame.index % 10 > 0))
    found = cfjax.effects.ate(key, cfjax.fit_scm(key, frame, "x -> y"), "x", "y")
    assert_like(found, *welch(frame.dropna()))


def test_a_column_with_many_ties_keeps_each_arms_law(key):
    """Its hundreds of values are each a narrow interval of the noise."""
    frame = trial(2000).eval("y = y.clip(lower=0)")
    proxy = cfjax.fit_scm(key, frame, "x -> y")
    moved = cfjax.counterfactual(key, proxy, frame.query("x == 0"), {"x": 1})["y"]
    assert_mean(frame.query("x == 1")["y"], moved.mean(), stderrs=2)
