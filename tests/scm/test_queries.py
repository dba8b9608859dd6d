"""The query language, batches, and what is refused."""

import copy
import functools
import operator

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy.stats import norm

from cfjax import SCM, Var, effects, expectation, probability
from cfjax.scm.binding import bind
from tests.helpers import assert_right

pytestmark = pytest.mark.usefixtures("unoptimised")
x, y, v, sex = map(Var, ("x", "y", "v", "sex"))
MODEL = SCM(
    {"ux": dist.Bernoulli(0.5), "uy": dist.Normal()},
    {"x": lambda ux: ux, "y": lambda x, uy: x + uy},
)
DICE = SCM(
    {"us": dist.Bernoulli(0.25), "uv": dist.DiscreteUniform(1, 6).expand([2])},
    {"sex": lambda us: us, "v": lambda sex, uv: uv + sex},
    domains={"sex": ["Female", "Male"]},
)


def test_every_operator_means_what_it_does_in_numpy(key):
    def events(a, b):
        return [
            (2 * a - b / 2 >= 3) | ~(a != b),
            ~((abs(a - b) > 2) & (-a < 1 - b**2)),
            (abs(7 - a * b) <= 3) & (2**a > 12 / b),
            (a > 3) + 1 * (b > 3) == 1,
        ]

    exact = np.mean(events(*np.mgrid[1:7, 1:7]), axis=(1, 2))
    estimate = probability(key, DICE, events(v[0], v[-1]), given=sex == "Female")
    np.testing.assert_allclose(estimate.value, exact)


def test_a_product_of_integers_does_not_overflow_and_can_still_be_an_index(key):
    assert expectation(key, DICE, v.do(sex=0)[0] * 30_000 * 30_000).value == pytest.approx(3.15e9)
    model = SCM({"u": dist.Bernoulli(0.5)}, {"x": lambda u: u, "y": lambda x: jnp.arange(3)[x]})
    assert expectation(key, model, y.do(x=2 * x)).value == 1


def test_a_tie_is_a_tie_whichever_way_it_rounds(key):
    model = SCM({"u": dist.DiscreteUniform(0, 9)}, {"y": lambda u: 0.1 * u})
    events = [y == 0.9, y > 0.9, y <= 0.9, y.between(0.7, 0.9)]
    assert_right(probability(key, model, events), [0.1, 0, 1, 0.3])
    for method in ("exact", "rejection"):  # here the difference has lost its last digits
        assert not probability(key, model, y - 0.89 < 0.01, method=method).reliable


def test_vectors_compare_element_by_element(key):
    male = v.do(sex="Male")
    events = [male == [2, 7], male != [2, 7], male.between(2, 3), male.sum().near(9, 1)]
    np.testing.assert_allclose(probability(key, DICE, events).value * 36, [1, 35, 4, 6])


def test_a_batch_keeps_its_shape_and_its_other_answers(key):
    estimate = probability(key, DICE, v[0].do(sex=[["Female"], ["Male"]]) > 6, v[0] == [5, 6, 9])
    np.testing.assert_allclose(estimate.value, [[0, 0, np.nan], [0, 0.75, np.nan]])
    assert estimate.reliable.tolist() == [[True, True, False]] * 2
    assert "impossible" in estimate[0, 2].reason
    assert repr(estimate) == "[0, 0, nan ± nan, 0, …] (2 of 6 UNRELIABLE)"


def test_queries_of_one_shape_compile_once(key):
    traces = []
    model = SCM(
        {"u": dist.Normal()}, {"x": lambda: 0.0, "y": lambda x, u: traces.append(1) or x + u}
    )

    def ask(t):
        estimate = probability(key, model, y.do(x=t) > 2 * t, num_samples=5000)
        assert_right(estimate, norm.sf(t), within=0.1)
        return estimate

    assert list(ask(np.array([0.0, 5.0])).method) == ["rejection", "importance"]
    traces.clear()
    ask(np.linspace(-1, 7, 21))
    probability(key, model, [y.do(x=1) > 0, y.do(x=2.5) > 9], num_samples=70_000)
    assert not traces


def test_ten_worlds_cost_ten_times_one(key):
    def query(worlds):
        event = y.do(x=0) > 4
        for level in range(1, worlds):
            event &= y.do(x=level) > 4 + 1.1 * level
        return event

    sizes = [len(bind(MODEL, query(worlds), None).program.nodes) for worlds in range(2, 11)]
    assert len(set(np.diff(sizes))) == 1
    assert_right(probability(key, MODEL, query(10)), norm.sf(4.9))


def test_thousands_of_terms_mean_what_they_do_in_numpy(key):
    table, weights = np.random.default_rng(0).normal(size=(2, 8, 1500)).astype(np.float32)
    model = SCM(
        {"u": dist.DiscreteUniform(0, 7)}, {"x": lambda u: u, "v": lambda x: jnp.array(table)[x]}
    )

    def quantities(x, v):
        places = range(1500)
        return [
            sum(weights[0, i] * v[i] - abs(v[-i]) for i in places) - 2 * x,
            functools.reduce(lambda rest, i: v[i] - rest, places, 1.0),
            sum(v[i] > v[i - 1] for i in places),
            functools.reduce(operator.and_, (v[i] < 3.3 for i in places), x != 2),
            ~functools.reduce(operator.or_, ((v[i] > 3) & (x > i % 7) for i in places)),
        ]

    queries, exact = quantities(x, v), np.mean(quantities(np.arange(8), table.T), axis=1)
    assert 0 < exact[3:].min() <= exact[3:].max() < 1
    np.testing.assert_allclose(expectation(key, model, queries).value, exact, rtol=1e-4)


def test_a_query_of_any_depth_can_be_shown_copied_and_bound():
    deep, event, doubled = y, x == 0, y
    for i in range(1500):
        deep = -deep.do(x=i)
        event = ~event | (y > i) if i % 2 else event & (y < i)
    for _ in range(60):
        doubled = doubled + doubled
    assert repr(deep).count("do") == repr(event).count("y") == 1500
    assert {copy.deepcopy(deep): 1}[deep]
    program = bind(MODEL, deep + doubled, event).program
    assert len(program.conditions(program.given)) == 1501


def test_a_rare_event_is_an_upper_bound_under_rejection(key):
    estimate = probability(key, MODEL, y > 7, method="rejection", num_samples=1000)
    assert (estimate.value, estimate.reliable) == (0, False)
    assert estimate.interval == pytest.approx((0, 3.7e-3))
    assert repr(estimate).startswith("≤ 0.0037 (rejection")
    assert "upper bound" in repr(estimate)


def test_the_error_of_a_ratio_is_that_of_the_draws_that_met_the_evidence(key):
    estimate = probability(key, MODEL, x == 1, given=y > 1, method="rejection")
    evidence = (0.5 + norm.sf(1)) / 2
    p = 0.25 / evidence
    assert_right(estimate, p)
    assert estimate.stderr == pytest.approx((p * (1 - p) / evidence / 100_000) ** 0.5, rel=0.02)


@pytest.mark.parametrize(
    "write",
    [lambda: 0 < y < 1, lambda: (x == 1) and (y > 0), lambda: (x == 1) or (y > 0), lambda: not x],
)
def test_pythons_logic_is_refused(write):
    with pytest.raises(TypeError, match=r"Write &, \| and ~.*between"):
        write()


@pytest.mark.parametrize(
    ("model", "write", "message"),
    [
        (MODEL, lambda: Var("why") > 0, "one of x, y; got 'why'"),
        (MODEL, lambda: y.do(X=1) > 0, "in do must be one of x, y; got 'X'"),
        (MODEL, lambda: x == 1 & y > 0, "parentheses"),
        (MODEL, lambda: y, "y is not an event"),
        (MODEL, lambda: y == 1.5, "probability is 0. Use near"),
        (DICE, lambda: v[:1] > 0, "one index at a time"),
        (MODEL, lambda: y > np.nan, "NaN"),
        (MODEL, lambda: y.near(1, 0), "must be positive"),
        (MODEL, lambda: x == "yes", "no labels.*domains"),
        (MODEL, lambda: y.do(x=[0, 1]) > [1, 2, 3], r"broadcast; got \(2,\) and \(3,\)"),
        (DICE, lambda: sex == "male", "unknown level of sex: use 'Female', 'Male'"),
        (DICE, lambda: v.do(sex=2) > 0, "2 is an unknown level"),
        (DICE, lambda: v > [1, 2, 3], r"v has shape \(2,\).*got shape \(3,\)"),
        (DICE, lambda: v[2] > 0, "no element 2"),
    ],
)
def test_a_bad_query_is_refused_with_its_cause(key, model, write, message):
    with pytest.raises((TypeError, ValueError), match=message):
        probability(key, model, write())


def test_a_bad_call_is_refused_with_its_cause(key):
    with pytest.raises(ValueError, match="one of auto, exact"):
        probability(key, MODEL, y > 0, method="mcmc")
    with pytest.raises(ValueError, match="'uy' is continuous"):
        probability(key, MODEL, y > 0, method="exact")
    with pytest.raises(ValueError, match="cannot meet exact evidence"):
        probability(key, MODEL, x == 1, y == 1.5, method="rejection")
    with pytest.raises(ValueError, match="differ in length"):
        probability(key, MODEL, [y > 0], [None, None])
    with pytest.raises(ValueError, match="ask for one element"):
        expectation(key, DICE, v)
    with pytest.raises(TypeError, match="mediator by its name"):
        effects.nde(key, MODEL, "x", "y", y)
    with pytest.raises(ValueError, match="'y' is not 0 or 1"):
        effects.pn(key, MODEL, "x", "y")


def test_too_many_states_are_refused_at_once(key):
    model = SCM({"u": dist.Bernoulli(0.5).expand([60])}, {"y": lambda u: u.sum()})
    with pytest.raises(ValueError, match=r"2\^60 states, and the limit is 4,194,304"):
        probability(key, model, y > 0, method="exact")


@pytest.mark.parametrize(("model", "given"), [(DICE, v[0] > 7), (MODEL, (y > 1) & (y < 0))])
def test_impossible_evidence_is_an_error(key, model, given):
    with pytest.raises(ValueError, match="evidence is impossible"):
        expectation(key, model, Var(model.variables[0]), given, num_samples=1000)


def test_nan_is_reported_by_name_however_rare(key):
    model = SCM({"u": dist.Normal()}, {"x": lambda u: u, "y": lambda x: jnp.sqrt(6 - x)})
    for query in (y.do(x=7) > 1, (x > 5.9) & (y < 1)):
        with pytest.raises(ValueError, match="the equation for 'y' gave NaN"):
            probability(key, model, query, num_samples=1000)
