"""Events that mislead an importance sampler get the right answer, or a flag."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import integrate, stats
from scipy.stats import norm

from cfjax import SCM, Var, expectation, probability
from tests.helpers import assert_right

pytestmark = pytest.mark.usefixtures("unoptimised")
x, y = Var("x"), Var("y")


def pair(equation, u=None, v=None):
    """X = U, and Y is a function of X and V."""
    return SCM(
        {"u": u or dist.Normal(), "v": v or dist.Normal()}, {"x": lambda u: u, "y": equation}
    )


def over_x(function, *points):
    """The mean of a function of a standard normal."""
    options = {"points": points or None, "epsabs": 0, "limit": 200}
    return integrate.quad(lambda u: norm.pdf(u) * function(u), -12, 12, **options)[0]


def test_a_tail_of_a_sum_upstream(key):
    model = pair(lambda x, v: x.sum() + v, u=dist.Normal().expand([7]))
    assert_right(probability(key, model, y > 8**0.5 * norm.isf(1e-12)), 1e-12)


def test_a_mechanism_that_is_monotone_in_one_world_only(key):
    model = pair(lambda x, v: v + x * v**2)
    estimate = probability(key, model, (y.do(x=0) < 5.1) & (y.do(x=1) > 30), num_samples=4000)
    assert_right(estimate, norm.cdf(-6) + norm.sf(5) - norm.sf(5.1), within=1e-3)


def test_an_event_in_pieces_upstream(key):
    estimate = probability(key, pair(lambda x, v: (x - 0.2) ** 2 + v), y > 30)
    assert_right(estimate, over_x(lambda u: norm.sf(30 - (u - 0.2) ** 2), -5.3, 5.7))


def test_a_union_counts_its_overlap_once(key):
    estimate = probability(key, pair(lambda v: v), (x > 5) | (x > 5.2) | (y < -5), num_samples=9000)
    assert_right(estimate, 2 * norm.sf(5))


def test_a_thin_piece_that_the_draws_miss_is_flagged(key):
    model = pair(lambda x, v: jnp.where(abs(x + 2) < 1e-5, 100, x) + v)
    estimate = probability(key, model, y > 8, num_samples=4000)
    assert not estimate.reliable
    assert "pieces" in estimate.reason


def test_a_thin_regime_behind_exact_evidence_is_flagged(key):
    model = pair(lambda x, v: 10 * (abs(x - 1) < 1e-5) + v)
    seen = np.array([5.9, 10, 15])  # the regime has 4% of the first, and all of the others
    estimates = expectation(key, model, x, y == seen, num_samples=4000)
    assert all("pieces" in reason for reason in estimates.reason)


def test_rare_faults_that_matter_only_together(key):
    rare, rarer = (
        pair(lambda x, v: 10 * x.prod() + v, u=dist.Bernoulli(p).expand([3])) for p in (1e-3, 1e-9)
    )
    estimate, faults = probability(key, rare, x.sum() == 3, y > 6), 1e-9 * norm.sf(-4)
    assert_right(estimate, faults / (faults + norm.sf(6)))
    assert "pieces" in probability(key, rarer, y > 11, num_samples=4000).reason  # 45% of the mass


def test_a_heavy_tailed_mean_is_flagged(key):
    estimate = expectation(key, pair(lambda x, v: x / v), y)
    assert not estimate.reliable
    assert "heavy-tailed" in estimate.reason


def test_a_rare_large_value_is_flagged(key):
    estimate = expectation(key, pair(lambda x, v: v + 1e9 * (x > 5.5)), y)
    assert not estimate.reliable
    assert "too rare" in estimate.reason


def test_a_box_too_thin_for_float32_needs_float64(key):
    model, event = pair(lambda v: 1e4 + v), y.near(1e4, 0.003)
    assert "float32" in probability(key, model, event, num_samples=4000).reason
    with jax.enable_x64(True):
        assert_right(probability(key, model, event, num_samples=4000), 0.006 * norm.pdf(0))


def test_rounding_in_one_part_is_harmless_where_another_rules_the_event_out(key):
    model, event = pair(lambda v: 100 + 0.01 * v), (y > 100) & (x > 3)
    estimate = probability(key, model, event, num_samples=10**6, method="rejection")
    assert_right(estimate, norm.sf(3) / 2, within=0.1)


def test_a_rare_event_given_a_rare_event(key):
    estimate = probability(key, pair(lambda v: v), y > 9, given=y > 7, num_samples=4000)
    assert_right(estimate, norm.sf(9) / norm.sf(7))


def test_discrete_and_skewed_noise(key):
    model = pair(lambda x, v: x + v, u=dist.Poisson(2.0), v=dist.Gamma(3.0))
    counts = np.arange(60)
    exact = stats.poisson.pmf(counts, 2) @ stats.gamma.sf(35 - counts, 3)
    assert_right(probability(key, model, y > 35), exact)


def test_a_law_with_a_pole_keeps_the_mass_that_rounds_to_it(key):
    estimate = probability(key, pair(lambda v: v, v=dist.Beta(5, 0.3)), y > 0.9999, num_samples=999)
    assert_right(estimate, stats.beta.sf(0.9999, 5, 0.3))


def test_a_count_with_too_many_levels_to_truncate(key):
    estimate = probability(key, pair(lambda v: v, v=dist.NegativeBinomial2(5.0, 2.0)), y > 60)
    assert_right(estimate, stats.nbinom.sf(60, 2, 2 / 7))


def test_a_law_with_integer_parameters(key):
    model = pair(lambda v: v**2, v=dist.Uniform(0, 1))
    assert_right(probability(key, model, y > 0.99, num_samples=1000), 1 - 0.99**0.5)


def test_exact_evidence_weighs_by_the_jacobian(key):
    model = pair(lambda x, v: (1 + 2 * x) * v, u=dist.Bernoulli(0.5))
    wide = norm.pdf(1.5, scale=3)
    assert_right(probability(key, model, x == 1, y == 1.5), wide / (wide + norm.pdf(1.5)))


def test_exact_evidence_on_a_variable_with_no_noise_of_its_own(key):
    assert_right(expectation(key, pair(lambda x: x), x, y == 1.5, num_samples=1000), 1.5, 1e-5)


def test_exact_evidence_finds_every_root(key):
    model = pair(lambda x: (x - 0.5) ** 2)
    exact = norm.pdf(1.5) / (norm.pdf(1.5) + norm.pdf(-0.5))
    assert_right(probability(key, model, x > 0, y == 1, num_samples=20_000), exact)


def test_an_atom_outweighs_a_density(key):
    model = pair(lambda x: jnp.maximum(x, 0))
    assert_right(expectation(key, model, x, y == 0, num_samples=20_000), -((2 / np.pi) ** 0.5))
