import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from cfjax.generators.operations import uniform_noise
from cfjax.nn import observation
from cfjax.tables import Column, Layout
from tests.helpers import assert_mean

LAYOUT = Layout([Column("n"), Column("c", "categorical", levels="abc"), Column("b", "binary")])
BEFORE = jnp.array([0.5, 1.0, -0.5, 0.2, -0.7])
AFTER = jnp.array([2.0, -0.3, 0.9, 0.1, 0.8])


def prior(key):
    return observation.prior_residual(LAYOUT, uniform_noise(key, (100_000, 5)), scale=1.0)


def test_rows_have_the_distribution_of_their_outputs(key):
    expected = [0.5, *special.softmax(BEFORE[1:4]), special.expit(-0.7)]
    assert_mean(observation.emit(LAYOUT, BEFORE, prior(key)), expected)
    np.testing.assert_allclose(observation.expected(LAYOUT, BEFORE), expected, atol=1e-6)


def test_abduction_gives_the_true_joint_law_of_both_worlds(key):
    first, second = jax.random.split(key)
    truth = prior(first)
    x = observation.emit(LAYOUT, BEFORE, truth)
    residual = observation.posterior_residual(LAYOUT, BEFORE, x, uniform_noise(second, x.shape))
    np.testing.assert_allclose(observation.emit(LAYOUT, BEFORE, residual), x, atol=1e-6)
    difference = observation.emit(LAYOUT, AFTER, residual) - observation.emit(LAYOUT, AFTER, truth)
    assert_mean(x[:, :, None] * difference[:, None], 0)


def test_a_row_that_the_outputs_call_impossible_is_still_explained():
    outputs, x = jnp.array([0.0, 90, -90, 0, 90]), jnp.array([1.0, 0, 1, 0, 0])
    residual = observation.posterior_residual(LAYOUT, outputs, x, jnp.full(5, 0.5))
    np.testing.assert_array_equal(observation.emit(LAYOUT, outputs, residual), x)


def test_the_loss_is_the_negative_log_likelihood(key):
    loss = observation.reconstruction_loss(key, LAYOUT, BEFORE, jnp.array([1.0, 0, 1, 0, 1]), 2.0)
    exact = stats.norm(0.5, 2).pdf(1) * special.softmax(BEFORE[1:4])[1] * special.expit(-0.7)
    assert loss.sum() + np.log(2 * np.pi) / 2 == pytest.approx(-np.log(exact), abs=1e-5)


def test_nan_is_not_turned_into_a_level():
    assert jnp.isnan(observation.emit(LAYOUT, BEFORE * jnp.nan, AFTER)).all()
