"""Queries under `jit` and `vmap` give the answers and the flags that they give outside."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats
from scipy.stats import norm

from cfjax import SCM, Var, effects, expectation, probability
from experiments._common.resources import compilations
from tests.helpers import assert_right

pytestmark = pytest.mark.usefixtures("unoptimised")
x, y = Var("x"), Var("y")
LINEAR = SCM(
    {"ux": dist.Normal(), "uy": dist.Normal()},
    {"x": lambda ux: ux, "y": lambda x, uy, slope: slope * x + uy},
    params={"slope": 1.0},
)
COINS = SCM(
    {"ux": dist.Bernoulli(0.4), "u": dist.Uniform()},
    {"x": lambda ux: ux, "y": lambda x, u, p, q: jnp.where(x, u < p, u < q).astype(int)},
    {"x": [0, 1]},
    {"p": 0.8, "q": 0.3},
)


def pair(equation, v=None, **params):
    noise = {"u": dist.Normal(), "v": v or dist.Normal()}
    return SCM(noise, {"x": lambda u: u, "y": equation}, params=params)


def test_common_and_rare_events_with_everything_traced(key):
    def ask(key, slope, limit):
        return probability(key, LINEAR.with_params(slope=slope), y > limit, num_samples=8000)

    slopes, limits = np.array([1, 2, 0.5]), np.array([0, 14, 7.0])
    estimate = jax.jit(jax.vmap(ask))(jax.random.split(key, 3), slopes, limits)
    assert_right(estimate, norm.sf(limits / np.hypot(1, slopes)))
    assert estimate.method.tolist() == ["rejection", "importance", "importance"]
    assert (estimate[1].reason, estimate[1].interval[0] > 0) == ("", True)


@pytest.mark.long
def test_a_model_as_an_argument_with_exact_evidence(key):
    ask = jax.jit(lambda m, seen: expectation(key, m, y.do(x=0), y == seen, num_samples=8000))
    assert_right(ask(LINEAR.with_params(slope=2), 5.0), 1.0)


def test_named_effects_are_enumerated_for_traced_thresholds(key):
    chances = np.array([0.8, 0.3, 0.1])
    ask = jax.vmap(lambda p: effects.pns(key, COINS.with_params(p=p), "x", "y"))
    estimate = jax.jit(ask)(chances)
    assert set(estimate.method) == {"exact"}
    np.testing.assert_allclose(estimate.value, [0.5, 0, 0], atol=1e-6)
    assert estimate.reliable.all()


def test_bad_traced_numbers_are_flagged(key):
    def ask(level, limit, chance):
        model = jax.tree.map(lambda leaf: chance if leaf == 0.4 else leaf, COINS)
        return probability(key, model, y.do(x=level) > limit)

    cases = np.array([1, 2, 1, 1]), np.array([0, 0, np.nan, 0]), np.array([0.5, 0.5, 0.5, 1.5])
    estimate = jax.jit(jax.vmap(ask))(*cases)
    assert estimate.reliable.tolist() == [True, False, False, False]
    np.testing.assert_allclose(estimate.value, [0.8, np.nan, np.nan, np.nan], rtol=1e-5)
    assert "unknown level" in estimate[1].reason


def test_known_numbers_are_answered_at_once_under_jit(key):
    answer = jax.jit(lambda: probability(key, COINS, y == 1).value)
    assert answer() == pytest.approx(0.4 * 0.8 + 0.6 * 0.3)


def test_an_equation_that_closes_over_a_tracer_is_refused(key):
    def ask(slope):
        return probability(key, pair(lambda x, v: slope * x + v), y > 1).value

    with pytest.raises(ValueError, match="closes over a traced value"):
        jax.jit(ask)(1.0)


def test_other_values_compile_nothing(key):
    def ask(slope):
        model = LINEAR.with_params(slope=slope)
        return probability(key, model, y > 9), probability(key, model, x > 0, y == 1)

    ask(1.0)
    slope = jnp.float32(1.5)
    with compilations() as compiled:
        (tail, _), _ = ask(slope), ask(2)
    assert not compiled
    assert_right(tail, norm.sf(9 / np.hypot(1, 1.5)))


@pytest.mark.long
@pytest.mark.parametrize(
    ("equation", "v", "event", "given", "reason"),
    [
        (lambda x, v, a: jnp.where(abs(x + a) < 1e-5, 100, x) + v, None, y > 8, None, "pieces"),
        (lambda x, v, a: jnp.log(x + a) + v, None, y > 8, None, "'y' gave NaN"),
        (lambda x, v, a: x + a * (v > 1 - 1e-8) * v, dist.Uniform(), y > 6.5, None, "float32"),
        (lambda x, v, a: x + (a - 2) * v, None, x > 0, y == 1, "."),
    ],
)
def test_what_the_host_would_flag_or_mend_is_flagged(key, equation, v, event, given, reason):
    model = pair(equation, v, a=2.0)
    ask = jax.jit(
        lambda a: probability(key, model.with_params(a=a), event, given, num_samples=4000)
    )
    estimate = ask(2.0)
    assert not estimate.reliable
    assert reason == "." or reason in estimate.reason


@pytest.mark.long
def test_a_traced_law_keeps_its_tail(key):
    def ask(rate):
        model = pair(lambda v: v, dist.Gamma(3.0, rate))
        return probability(key, model, y > 15, num_samples=4000)

    assert_right(jax.jit(ask)(2.0), stats.gamma.sf(30, 3))


@pytest.mark.long
def test_a_large_batch_shares_its_mixtures_and_keeps_its_accuracy(key):
    limits = np.linspace(4, 12, 200)
    estimate = probability(key, LINEAR, y > limits, num_samples=4096)
    scores = (estimate.value - norm.sf(limits / 2**0.5)) / estimate.stderr
    assert estimate.reliable.all()
    assert np.max(estimate.stderr / estimate.value) < 0.012
    assert abs(scores.mean()) < 4 / 200**0.5
    assert 0.8 < scores.std() < 1.2
