import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cfjax.generators.mechanisms import Mechanisms
from cfjax.nn import DivergenceError, Training, flows
from cfjax.nn.training import train
from tests.helpers import perturb

pytestmark = pytest.mark.usefixtures("unoptimised")

QUICK = Training(epochs=10, steps_per_epoch=50, learning_rate=0.1)


class Mean(nn.Module):
    @nn.compact
    def loss(self, key, x):
        return jnp.mean((x - self.param("mean", nn.initializers.zeros, ())) ** 2)


def mean(params):
    return params["params"]["mean"]


def test_training_finds_the_minimum(key):
    x = 3 + jax.random.normal(key, (5000,))
    assert abs(mean(train(key, Mean(), QUICK, (x,))) - 3) < 4 / 1000**0.5


def test_seeds_chunks_and_transforms_all_agree(key):
    keys, x = jax.random.split(key, 3), jax.random.normal(key, (3, 100))
    together = mean(train(keys, Mean(), QUICK, (x,)))

    def one(key, x):
        return mean(train(key, Mean(), QUICK, (x,), progress="test"))

    np.testing.assert_allclose(one(keys[1], x[1]), together[1], atol=1e-5)
    np.testing.assert_allclose(jax.jit(jax.vmap(one))(keys, x), together, atol=1e-5)


def test_the_best_checkpoint_is_kept_and_patience_stops(key, capsys):
    training = Training(epochs=1000, steps_per_epoch=1, learning_rate=0.1, decay=False, patience=3)
    far, near = jnp.full(10, 1000.0), jnp.full(10, 1.0)
    params = train(key, Mean(), training, (far,), (near,), progress="test")
    assert mean(params) == pytest.approx(1.0, abs=0.01)  # ten steps of 0.1
    assert "14/14" in capsys.readouterr().err


def test_a_time_limit_stops_after_an_epoch(key):
    seen, training = [], Training(epochs=100, steps_per_epoch=3, seconds=1e-9)
    params = train(key, Mean(), training, (jnp.ones(10),), callback=lambda *x: seen.append(x))
    assert seen == [(3, params)]


def test_a_plateau_halves_the_rate(key):
    class Slope(nn.Module):
        @nn.compact
        def loss(self, key, x):
            """Its gradient is 1, but it never falls."""
            at = self.param("mean", nn.initializers.zeros, ())
            return 1 + at - jax.lax.stop_gradient(at)

    options = {"learning_rate": 1.0, "decay": False, "keep_best": False}
    training = Training(epochs=7, steps_per_epoch=1, plateau=2, **options)
    assert mean(train(key, Slope(), training, (jnp.ones(10),))) == pytest.approx(-4.75, abs=1e-3)


def test_divergence_is_an_error_and_never_an_old_checkpoint(key):
    wild, x = Training(epochs=3, learning_rate=1e30), jnp.ones(10)
    with pytest.raises(DivergenceError, match="Mean diverged in epoch 1"):
        train(key, Mean(), wild, (x,))
    assert jnp.isnan(mean(jax.jit(lambda key: train(key, Mean(), wild, (x,)))(key)))


def test_new_data_does_not_trace_again(key):
    class Counted(Mean):
        @chex.assert_max_traces(n=3)  # to initialise, for the gradient, and for validation
        def loss(self, key, x):
            return super().loss(key, x)

    chex.clear_trace_counter()
    first, second = (train(key, Counted(), QUICK, (jnp.ones(9) * i,), progress="") for i in (1, 2))
    assert mean(second) - mean(first) == pytest.approx(1, abs=0.01)


def test_bad_training_is_refused(key):
    with pytest.raises(ValueError, match="epochs must be positive"):
        Training(epochs=0)
    with pytest.raises(ValueError, match="at least 5 rows"):
        train(key, Mean(), QUICK, (jnp.ones(4),))


@pytest.mark.parametrize(
    "flow",
    [
        flows.Linear(3),
        flows.LeakyReLU(),
        flows.Bend(3),
        flows.Chain((flows.Coupling(3, False, (4,)), flows.Coupling(3, True, (4,)), flows.Bend(3))),
    ],
    ids=lambda flow: type(flow).__name__,
)
def test_flows_invert_with_the_right_log_determinant(key, flow):
    x = 2 * jax.random.normal(key, (20, 3))
    flow = flow.bind(perturb(flow.init(key, x, method="inverse")))
    z, log_det = flow.inverse(x)
    np.testing.assert_allclose(flow.forward(z), x, atol=1e-4)
    jacobians = jax.jit(jax.vmap(jax.jacfwd(lambda x: flow.inverse(x)[0])))(x)
    np.testing.assert_allclose(log_det, np.linalg.slogdet(jacobians)[1], atol=1e-4)


@pytest.mark.parametrize("variant", ["can", "relax_can", "dense"])
def test_mechanisms_have_their_variants_structure(key, variant):
    noise, groups = jax.random.normal(key, (5,)), jnp.arange(3)
    model = Mechanisms(5, 3, 2, variant)
    model = model.bind(perturb(model.init(key, noise, groups[0], method="forward"), 1.0))
    z = model.forward(noise, groups)
    back, log_det = model.inverse(z, groups)
    np.testing.assert_allclose(back, np.tile(noise, (3, 1)), atol=1e-3)

    matrices = np.asarray(jax.jacfwd(model.forward)(noise, groups))
    np.testing.assert_allclose(log_det, -np.linalg.slogdet(matrices)[1], atol=1e-4)
    assert np.all(np.triu(matrices, 1) == 0)
    assert np.all(np.diagonal(matrices, axis1=1, axis2=2) > 0)
    assert (np.ptp(z, axis=0) > 0).tolist() == [variant == "dense"] * 3 + [True] * 2
    assert np.allclose(matrices[0], np.eye(5)) == (variant == "can")


class Scaled(nn.Module):
    @nn.compact
    def loss(self, key, x):
        scale = jax.lax.stop_gradient(self.param("scale", lambda _: jnp.array([2.0, 3.0])))
        return jnp.mean((x - scale.sum() * self.param("mean", nn.initializers.zeros, ())) ** 2)


def test_weight_decay_shrinks_weights_and_spares_constants(key):
    training = Training(epochs=10, learning_rate=0.1, weight_decay=0.5, keep_best=False)
    params = train(key, Scaled(), training, (jnp.full(10, 50.0),))
    np.testing.assert_array_equal(params["params"]["scale"], [2, 3])
    assert mean(params) == pytest.approx(2, rel=0.02)  # where decay cancels Adam's step, not 10
