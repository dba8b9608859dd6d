"""Equations whose arithmetic is not that of real numbers, or whose derivatives mislead."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats
from scipy.stats import norm

from cfjax import SCM, Var, expectation, probability
from tests.helpers import assert_right

pytestmark = pytest.mark.usefixtures("unoptimised")
x, y = Var("x"), Var("y")
CODE = dist.DiscreteUniform(0, 3)


def alone(equation, law=None):
    return SCM({"u": law or dist.Normal()}, {"y": equation})


@pytest.mark.parametrize(
    ("equation", "exact"),
    [
        (lambda u: jnp.where(jnp.sqrt(u + 3) < 2.5, 0, 1), norm.cdf(-3) + norm.sf(3.25)),
        (lambda u: jnp.isnan(jnp.stack([jnp.arcsin(u / 6), u]).sum()), 2 * norm.sf(6)),
        (lambda u: jnp.where(u > 0, u**1.5, 0) > 8, norm.sf(4)),
    ],
)
def test_a_branch_on_nan_goes_where_it_does_when_run(key, equation, exact):
    assert_right(probability(key, alone(equation), y == 1, num_samples=4000), exact)


def test_flags_can_be_multiplied_by_a_matrix(key):
    model = alone(lambda u: (u > 2) @ jnp.array([1.0, 2, 4]), dist.Normal().expand([3]))
    assert_right(probability(key, model, y > 3.5, num_samples=8000), norm.sf(2))


def doubled_by_jvp(u):
    double = jax.custom_jvp(lambda u: 2 * u)
    double.defjvps(lambda tangent, *_: tangent)
    return double(u)


def doubled_by_vjp(u):
    double = jax.custom_vjp(lambda u: 2 * u)
    double.defvjp(lambda u: (2 * u, None), lambda _, cotangent: (cotangent,))
    return jax.checkpoint(double)(u)


def doubled_in_silence(u):
    return u + jax.lax.stop_gradient(u)


def test_exact_evidence_weighs_by_the_slope_of_the_values(key):
    def equation(x, u):
        return jnp.stack([u, doubled_by_jvp(u), doubled_by_vjp(u), doubled_in_silence(u)]) @ (
            1.0 * (x == jnp.arange(4))
        )

    model = SCM({"c": CODE, "u": dist.Normal()}, {"x": lambda c: c, "y": equation})
    exact = norm.pdf(1) / (norm.pdf(1) + 3 * norm.pdf(1, scale=2))
    assert_right(probability(key, model, x == 0, y == 1, num_samples=20_000), exact)


def test_a_straight_through_rounding_is_a_mass_even_in_a_loop(key):
    def rounded(u):
        return u + jax.lax.stop_gradient(jnp.round(u) - u)

    model = alone(lambda u: jax.lax.fori_loop(0, 2, lambda _, u: rounded(u), u))
    assert_right(probability(key, model, y == 0), 2 * norm.cdf(0.5) - 1)
    slope = jax.grad(lambda u: model.solve({"u": u}, {})["y"])(0.3)
    assert slope == 1  # the model keeps its own derivative


def test_a_rule_that_shields_a_callback_stays(key):
    def equation(u):
        u = jax.lax.stop_gradient(u)
        return jax.pure_callback(np.sign, jax.typeof(u), u, vmap_method="expand_dims")

    assert_right(probability(key, alone(equation), y > 0), 0.5)


@pytest.mark.parametrize(
    "equation",
    [
        lambda u: u * 10**9 > 2.5e9,
        lambda u: u + (2**31 - 2),
        lambda u: (1000 * u) ** 3,
        lambda u: 2000**u,
        lambda u: u << 30,
        lambda u: jnp.full(3, u * 3 * 10**8).sum(),
        lambda u: jnp.full(2, 20_000 * u) @ jnp.full(2, 20_000),
        lambda u: (1e9 * u).astype(int),
        lambda u: (50 * u).astype(jnp.int8),
        lambda u: (jnp.arange(4) * 10**9)[u],
        lambda u: jax.lax.fori_loop(0, 20, lambda _, total: total * u, 1),
        lambda u: jax.lax.fori_loop(0, u, lambda _, total: total * 2000, 1),
        lambda u: jax.lax.cond(u > 1, lambda: u * 10**9, lambda: u),
    ],
)
def test_an_overflow_is_named(key, equation):
    with pytest.raises(ValueError, match="an integer overflows in the equation for 'y'"):
        probability(key, alone(equation, CODE), y > 0)


def test_an_overflow_that_the_answer_does_not_rest_on_is_harmless(key):
    model = SCM(
        {"u": CODE},
        {
            "x": lambda u: jnp.where(u < 3, u * 10**9, 3**u) + 1,
            "y": lambda u: u * 10**9,
            "hashed": lambda u: u.astype(jnp.uint32) * np.uint32(2**31 + 1) % 2,
        },
    )
    events = [x > 28, x == 10**9, x == 10**9 + 1, y > 0, Var("hashed") == 1]
    estimates = probability(key, model, events, [None, None, None, x != 28, None])
    assert_right(estimates, [1 / 2, 0, 1 / 4, 2 / 3, 1 / 2])
    with pytest.raises(ValueError, match="an integer overflows in the query"):
        probability(key, model, x + x > 0)


@pytest.mark.parametrize(
    ("law", "equation"),
    [
        (dist.Poisson(3.0), lambda u: u * 10**8),
        (dist.Normal(), lambda u: (3.6 * u).astype(int) * 10**8),
    ],
)
def test_truncation_does_not_hide_a_rare_overflow(key, law, equation):
    with pytest.raises(ValueError, match="overflows"):
        probability(key, alone(equation, law), y > 2e9, num_samples=4000)


@pytest.mark.parametrize(
    ("law", "equation", "event", "exact"),
    [
        (dist.Uniform(-1, 1), lambda u: u, (y > 1 - 1e-9) | (y < 3e-9 - 1), 2e-9),
        (dist.Uniform(), lambda u: -jnp.log(1 - u), y > 25, np.exp(-25)),
        (dist.Beta(3.0, 1.0), lambda u: u, y > 1 - 1e-9, stats.beta.cdf(1e-9, 1, 3)),
    ],
)
def test_a_tail_at_a_bound_is_finer_than_float32(key, law, equation, event, exact):
    assert_right(probability(key, alone(equation, law), event, num_samples=4000), exact)
    assert jnp.result_type(float) == jnp.float32


def test_a_tail_at_a_bound_is_not_lost_beside_other_mass(key):
    model = alone(lambda u: (u * u > 1 - 2e-9) | (u < 1e-9), dist.Uniform())
    assert_right(probability(key, model, y == 1, num_samples=4000), 2e-9)


def test_float64_keeps_the_ties_of_a_float32_table(key):
    table = jnp.array([0.1, 0.3])
    model = alone(lambda u: table[(u > 1 - 1e-9).astype(int)], dist.Uniform())
    assert_right(probability(key, model, 2 * y == 0.6), 1e-9)


def test_a_model_that_cannot_run_in_float64_says_what_it_loses(key):
    model = alone(lambda u: jax.lax.add(u, np.float32(1)), dist.Uniform())
    estimate = expectation(key, model, y)
    assert_right(estimate, 1.5)
    assert "fail in float64" in estimate.caveats[0]
