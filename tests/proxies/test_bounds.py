"""Ranges against published bounds, and against the truth of random models."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import cfjax
from experiments._problems import confounded
from tests.helpers import assert_mean, long

a, b, m, x, y, z = map(cfjax.Var, "abmxyz")
GAIN, BOTH = y.do(x=1) - y.do(x=0), (y.do(x=1) == 1) & (y.do(x=0) == 0)
INSTRUMENT = "z -> x -> y; x <-> y"
LIPID, TWO_SIDED = [158, 14, 0, 0, 52, 12, 23, 78], [66, 31, 377, 176, 63, 198, 21, 68]
JOINT = np.array([[0.4, 0.15], [0.1, 0.35]])
P0, P1 = JOINT[:, 1] / JOINT.sum(axis=1)


def cells(names):
    return pd.DataFrame(np.indices([2] * len(names)).reshape(len(names), -1).T, columns=list(names))


def rows(names, counts):
    return cells(names).loc[np.repeat(range(len(counts)), counts)]


def fit(names, counts, graph):
    return cfjax.fit_scm(jax.random.key(0), cells(names), graph, sample_weight=np.ravel(counts))


def assert_ends(found, *exact):
    assert (found.low, found.high) == pytest.approx(exact, abs=1e-4)


@pytest.mark.parametrize(
    ("counts", "graph", "exact"),
    [
        (LIPID, INSTRUMENT, (0.3913, 0.7792)),
        ([74, 11514, 0, 0, 34, 2385, 12, 9663], INSTRUMENT, (-0.1946, 0.0054)),
        (TWO_SIDED, INSTRUMENT, (-0.5492, -0.1457)),
        (TWO_SIDED, INSTRUMENT + "; z -> y", (-0.627, 0.373)),
    ],
)
def test_the_bounds_of_balke_and_pearl(key, counts, graph, exact):
    found = cfjax.bounds(key, fit("zxy", counts, graph), GAIN)
    assert_ends(found, *exact)
    assert (found.method, found.reliable) == ("linear program", True)
    assert found.interval[0] < found.low < found.high < found.interval[1]


def test_a_table_is_reproduced_and_its_empty_cells_identify_an_effect(key):
    proxy = fit("zxy", LIPID, INSTRUMENT)
    drawn = proxy.sample(key, 100_000)
    cell = np.asarray(4 * drawn["z"] + 2 * drawn["x"] + drawn["y"])
    assert_mean(cell[:, None] == np.arange(8), np.divide(LIPID, sum(LIPID)))
    assert_ends(cfjax.bounds(key, proxy, GAIN, x == 1), 0.7581, 0.7581)
    found = cfjax.effects.ett(key, proxy, "x", "y")
    assert found.reliable
    assert found.value == pytest.approx(0.7581, abs=1e-3)


@pytest.fixture(scope="module")
def pairs():
    """Two pairs with exactly the same law. Only (a, b) is confounded."""
    return fit("xyab", np.round(400 * np.outer(JOINT, JOINT)), "x -> y; a -> b; a <-> b")


@pytest.mark.parametrize(
    ("query", "given", "exact"),
    [
        (BOTH, None, (P1 - P0, min(P1, 1 - P0))),
        ((b.do(a=1) == 1) & (b.do(a=0) == 0), None, (0, 0.75)),
        (y.do(x=0) == 0, (x == 1) & (y == 1), (1 - P0 / P1, (1 - P0) / P1)),
        (y.do(x=1) == 1, (x == 0) & (y == 0), ((P1 - P0) / (1 - P0), 1)),
        (GAIN, None, (P1 - P0, P1 - P0)),
        (b.do(a=1) - b.do(a=0), None, (-0.25, 0.75)),
        (b.do(a=1) * y.do(x=1), None, (0.35 * P1, 0.9 * P1)),
        (BOTH & (b.do(a=1) == 1), None, (0.35 * (P1 - P0), 0.9 * (1 - P0))),
    ],
)
def test_the_bounds_of_tian_and_pearl(key, pairs, query, given, exact):
    found = cfjax.bounds(key, pairs, query, given)
    assert found.inner == pytest.approx(exact, abs=1e-4)
    assert_ends(found, *exact)


def test_the_interval_has_the_error_of_a_share(key, pairs):
    """Manski's lower end is −P(a ≠ b), and the effect of x is a difference of two shares."""
    found = cfjax.bounds(key, pairs, b.do(a=1) - b.do(a=0))
    assert found.low - found.interval[0] == pytest.approx(1.96 * (0.25 * 0.75 / 400) ** 0.5, 0.1)
    exact = np.hypot((P0 * (1 - P0) / 220) ** 0.5, (P1 * (1 - P1) / 180) ** 0.5)
    assert cfjax.bounds(key, pairs, GAIN).stderr == pytest.approx(exact, rel=0.1)


def test_a_cell_that_is_empty_by_chance_leaves_an_error(key):
    found = cfjax.probability(key, fit("xy", [5, 0, 2, 3], "x -> y"), y.do(x=0) > y.do(x=1))
    assert found.value < 1e-3 < 0.2 < found.interval[1]


def test_monotonicity_leaves_one_answer_unless_the_data_deny_it(key, pairs):
    found = cfjax.bounds(key, pairs, BOTH, assume=y.do(x=1) >= y.do(x=0))
    assert_ends(found, P1 - P0, P1 - P0)
    assert found.reliable
    found = cfjax.bounds(key, pairs, BOTH, assume=y.do(x=1) <= y.do(x=0))
    assert not found.reliable
    assert "conflict by" in found.caveats[0]


def test_an_experiment_beside_a_survey_shows_that_a_drug_was_necessary(key):
    """Tian and Pearl's example: their PN is 1, where the trial alone suggests 1/8."""
    proxy = fit("xy", [972, 28, 998, 2], "x -> y; x <-> y")
    ask = key, proxy, y.do(x=0) == 0, (x == 1) & (y == 1)
    assert_ends(cfjax.bounds(*ask), 0, 1)
    found = cfjax.bounds(*ask, experiments={"x": rows("xy", [986, 14, 984, 16])})
    assert_ends(found, 1, 1)
    assert found.reliable
    treated_all_die = rows("xy", [986, 14, 0, 1000])
    assert not cfjax.bounds(*ask, experiments={"x": treated_all_die}).reliable


def test_the_instrumental_inequality_is_tested(key):
    with pytest.warns(UserWarning, match="instrumental inequality"):
        proxy = fit("zxy", [90, 5, 3, 2, 5, 90, 2, 3], INSTRUMENT)
    assert not cfjax.bounds(key, proxy, GAIN).reliable


@pytest.mark.parametrize("seeds", [range(4, 7), *long([7, 8, 9, 10, 14, 44, 136])])
def test_a_random_models_truth_is_in_its_range(key, seeds):
    for seed in seeds:
        model = confounded.draw(np.random.default_rng(seed))
        frame, counts = model.counts()
        proxy = cfjax.fit_scm(key, frame, model.graph, sample_weight=counts)
        for name, query, given, truth in model.queries():
            found = cfjax.bounds(key, proxy, query, given)
            slack = 4 * found.stderr * (found.method != "linear program") + 1e-5
            assert found.low - slack <= truth <= found.high + slack, (seed, name)
            assert found.reliable, (seed, name)


@pytest.fixture(scope="module")
def continuous():
    """y is x plus a standard normal. b is too, but it may share a cause with a."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.integers(2, size=20_000)})
    return frame.assign(y=frame["x"] + rng.normal(size=20_000))


@pytest.mark.long
def test_a_continuous_range_holds_every_coupling(key, continuous):
    proxy = cfjax.fit_scm(key, continuous, "x -> y")
    found = cfjax.bounds(key, proxy, GAIN**2)
    assert found.method == "outer"
    assert found.inner == pytest.approx((1, 5), rel=0.1)
    assert 0.7 < found.low < found.inner[0] < found.inner[1] < found.high < 5.8
    found = cfjax.bounds(key, proxy, y.do(x=1) > y.do(x=0))
    makarov = 2 * stats.norm.cdf(0.5) - 1
    assert makarov - 0.06 < found.interval[0] < makarov
    assert found.high == pytest.approx(1)
    assert not cfjax.bounds(key, proxy, GAIN, assume=GAIN <= 0).reliable


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:The mechanism for")
def test_a_hidden_cause_of_a_continuous_outcome_gives_manskis_bounds(key, continuous):
    brief = cfjax.nn.Training(epochs=3, batch_size=128, keep_best=False, learning_rate=0.02)
    proxy = cfjax.fit_scm(key, continuous[:2000], "x -> y; x <-> y", training=brief)
    found = cfjax.bounds(key, proxy, y.do(x=1) > 1)
    assert (found.low, found.high) == pytest.approx((0.25, 0.75), abs=4 * found.stderr)
    assert found.stderr < 0.03
    found = cfjax.bounds(key, proxy, GAIN)
    assert (found.low, found.high) == (-np.inf, np.inf)
    assert not cfjax.effects.ate(key, proxy, "x", "y", num_samples=1000).reliable


def test_rows_keep_their_hidden_causes(key, pairs):
    drawn = pairs.sample(key, 20_000)
    kept = np.asarray((drawn["a"] == 1) & (drawn["b"] == 1))
    exact = np.asarray(pairs.sample(key, 20_000, {"a": 0})["b"])[kept]
    found = cfjax.counterfactual(key, pairs, pd.DataFrame(1, range(4000), list("xyab")), {"a": 0})
    assert abs(found["b"].mean() - exact.mean()) < 4 * np.hypot(found["b"].sem(), stats.sem(exact))


@pytest.mark.long
def test_a_generator_says_that_hidden_causes_leave_it_open(pairs):
    frame = pd.DataFrame(np.random.default_rng(0).integers(2, size=(60, 4)), columns=list("xyab"))
    with pytest.warns(UserWarning, match="hidden causes of 'a', 'b'"):
        cfjax.CounterfactualGenerator("a", scm=pairs).fit(frame)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": y.do(x=np.arange(2))}, "one query; got a batch"),
        ({"given": (x == 0) & (x == 1)}, "evidence is impossible"),
        ({"assume": y.do(x=1) > 1}, "no unit can meet the assumption"),
        ({"experiments": {"x": cells("xyn")}}, "'n' of an experiment .* holds counts"),
        ({"experiments": {"w": cells("wy")}}, "'w' is not a variable"),
        ({"experiments": {"x": cells("xy") * [1, 2]}}, "'y' of an experiment has .* such as 2"),
    ],
)
def test_bad_questions_are_refused(key, pairs, change, message):
    with pytest.raises(ValueError, match=message):
        cfjax.bounds(key, pairs, **{"query": BOTH} | change)
    with pytest.raises(TypeError, match="what fit_scm gave"):
        cfjax.bounds(key, pairs.bare(), y)
