"""A gradient agrees with a closed form, or is refused with its cause."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import norm

from cfjax import SCM, Var, effects, expectation, probability

pytestmark = pytest.mark.usefixtures("unoptimised")
KEY, x, y = jax.random.key(0), Var("x"), Var("y")


def pair(equation, u=None, v=None, **params):
    noise = {"u": u or dist.Normal(), "v": v or dist.Normal()}
    return SCM(noise, {"x": lambda u: u, "y": equation}, params=params)


def linear(slope, **laws):
    return pair(lambda x, v, slope: slope * x + v, slope=slope, **laws)


def scaled_beta(scale):
    return dist.TransformedDistribution(dist.Beta(2, 1), dist.transforms.AffineTransform(0, scale))


def chance(*query, **options):
    return probability(KEY, *query, **options).value


def mean(*query, **options):
    return expectation(KEY, *query, **options).value


def assert_slopes(estimate, exact, *at, transform=lambda f: f):
    """Within 3%, by every argument."""
    slopes = (jax.grad(f, range(len(at))) for f in (estimate, exact))
    np.testing.assert_allclose(transform(next(slopes))(*at), next(slopes)(*at), rtol=0.03)


def test_a_tail_of_one_in_a_billion():
    assert_slopes(
        lambda slope, limit: chance(linear(slope), y > limit),
        lambda slope, limit: norm.sf(limit / jnp.hypot(1, slope)),
        1.0,
        8.48,
    )


@pytest.mark.long
def test_an_event_in_two_worlds():
    assert_slopes(
        lambda slope, dose: chance(linear(slope), (y.do(x=dose) > 5) & (y.do(x=-1) < 2.5)),
        lambda slope, dose: norm.sf(5 - slope * dose) - norm.sf(2.5 + slope),
        1.0,
        2.0,
        transform=jax.jit,
    )


@pytest.mark.long
def test_a_mean_given_exact_evidence():
    assert_slopes(
        lambda slope, seen: mean(linear(slope), y.do(x=0), y == seen),
        lambda slope, seen: seen / (1 + slope**2),
        2.0,
        3.0,
    )


@pytest.mark.long
def test_enumeration_by_masses_and_by_thresholds():
    def estimate(share, p, q):
        equation = lambda x, v, p, q: jnp.where(x, v < p, v < q)  # noqa: E731
        return chance(
            pair(equation, dist.Bernoulli(share), dist.Uniform(), p=p, q=q), x == 1, y == 1
        )

    assert_slopes(estimate, lambda s, p, q: s * p / (s * p + (1 - s) * q), 0.4, 0.8, 0.3)


CLOSED_FORMS = {
    "a mean in a tail": (
        lambda a, t: mean(linear(a), x, y > t),
        lambda a, t: a / (s := jnp.hypot(1, a)) * norm.pdf(t / s) / norm.sf(t / s),
    ),
    "a conditional probability": (
        lambda a, t: chance(linear(a), y > t + 1, y > t),
        lambda a, t: norm.sf((t + 1) / (s := jnp.hypot(1, a))) / norm.sf(t / s),
    ),
    "edges that a search finds": (
        lambda a, t: chance(pair(lambda v, a: a * v**2, a=a), y > 9 * t),
        lambda a, t: 2 * norm.sf(3 * jnp.sqrt(t / a)),
    ),
    "a union that is disjoint": (
        lambda a, t: chance(linear(a), abs(y) > 2 * t),
        lambda a, t: 2 * norm.sf(2 * t / jnp.hypot(1, a)),
    ),
    "a thin interval": (
        lambda a, t: chance(linear(a), y.near(t, 0.01)),
        lambda a, t: 0.02 * norm.pdf(t, scale=jnp.hypot(1, a)),
    ),
    "a normal law": (
        lambda a, t: chance(pair(lambda x, v: x + v, dist.Normal(t), dist.Normal(0, a)), y > 7),
        lambda a, t: norm.sf((7 - t) / jnp.hypot(1, a)),
    ),
    "a uniform law": (
        lambda a, t: chance(pair(lambda v: v, v=dist.Uniform(a, t)), y > 2),
        lambda a, t: (t - 2) / (t - a),
    ),
    "a law that is rescaled": (
        lambda a, t: chance(pair(lambda v: v, v=dist.Exponential(a)), y > 5 * t),
        lambda a, t: jnp.exp(-5 * a * t),
    ),
    "a law upstream of a jump": (
        lambda a, t: chance(pair(lambda x, v: 4 * (x + v > 1), dist.Normal(-t, a)), y > 1),
        lambda a, t: norm.sf((1 + t) / jnp.hypot(1, a)),
    ),
    "a level too rare to be drawn": (
        lambda a, t: mean(pair(lambda x, v, a: 9 * x + a + v, dist.Bernoulli(t * 1e-7), a=a), y),
        lambda a, t: 9e-7 * t + a,
    ),
    "a law that can only be sampled": (
        lambda a, t: mean(pair(lambda x, a: a * x, dist.Poisson(t), a=a), y),
        lambda a, t: a * t,
    ),
    "a tail beyond any search": (
        lambda a, t: probability(KEY, linear(a / 8), y > 6 * t).log_value,
        lambda a, t: norm.logsf(
            6 * t / jnp.hypot(1, a / 8),
        ),
    ),
    "a named effect": (
        lambda a, t: effects.ate(KEY, linear(a), "x", "y", treated=t).value,
        lambda a, t: a * t,
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("case", CLOSED_FORMS)
def test_closed_forms(case):
    assert_slopes(*CLOSED_FORMS[case], 0.8, 2.5)


@pytest.mark.long
def test_a_whole_model_a_batch_and_forward_mode():
    limits, model = jnp.array([6.0, 7.0]), linear(1.0)
    slopes = jax.jacfwd(lambda m: probability(KEY, m, y > limits).log_value)(model)
    exact = jax.jacfwd(lambda a, b: norm.logsf((limits - b) / jnp.hypot(1, a)), (0, 1))(1.0, 0.0)
    np.testing.assert_allclose([slopes.params["slope"], slopes.noise["v"].loc], exact, rtol=0.03)


JUMPS = {
    "an equation compares": lambda t: chance(pair(lambda x, v, t: x + v > t, t=t), y == 1),
    "threshold on a discrete": lambda t: chance(pair(lambda v: v, dist.Bernoulli(0.5)), x > t),
    "the quantity jumps": lambda t: mean(linear(1.0), x * (y > t)),
    "exact evidence jumps": lambda t: mean(pair(lambda v: jnp.maximum(v, v / 2)), x, y == t),
    "picks by a value": lambda t: mean(pair(lambda x, t: (x + t) / abs(x + t), t=t), y),
    "support may move": lambda t: chance(pair(lambda v: v, v=scaled_beta(t)), y > 0.2),
}
SEEN_IN_DRAWS = {
    "last noise": lambda t: chance(pair(lambda x, v: x + 1e-5 * v), y > t),
    "cannot measure": lambda t: mean(pair(lambda x, v: x + 1e-3 * v), x, y == t),
    "NaN or infinite": lambda t: mean(pair(lambda x, t: jax.nn.relu(x + t) ** 0.5, t=t), y),
    "boundary is not everywhere": lambda t: chance(pair(lambda x, v: jnp.maximum(x, v)), y > t),
    "no solution for some": lambda t: mean(linear(1.0, v=dist.Uniform()), x, y == t),
    "too few draws": lambda t: chance(pair(lambda v: v, v=dist.Uniform()), y > 4 * t),
    "only first derivatives": jax.grad(lambda t: chance(linear(1.0), y > t)),
}


@pytest.mark.parametrize("cause", JUMPS | SEEN_IN_DRAWS)
@pytest.mark.long
def test_refusals_name_their_cause(cause):
    with pytest.raises(ValueError, match=cause):
        jax.grad((JUMPS | SEEN_IN_DRAWS)[cause])(0.5)


@pytest.mark.long
def test_a_refusal_that_draws_show_is_raised_under_jit_too():
    with pytest.raises(Exception, match="overlap"):
        jax.jit(jax.grad(lambda t: chance(linear(1.0), (x > t) | (y > t))))(0.5).block_until_ready()
