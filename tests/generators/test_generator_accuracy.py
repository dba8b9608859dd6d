"""Fitted generators against true counterfactuals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from cfjax import datasets, fairness, generators
from cfjax.generators import CVAE, DCEVAE, Counterfactuals, ILDFlow, Shift
from cfjax.nn import Training
from cfjax.tables import Column, Layout
from tests.helpers import long

ROWS = 20_000


def truth_of(worlds, a):
    worlds, a = jnp.asarray(worlds), jnp.asarray(a)
    x = worlds[jnp.arange(len(a)), a]
    return Counterfactuals(x, a, x, worlds[:, None])


def imagine(key, generator, truth):
    params = generators.fit(key, generator, truth.x, truth.a)
    return generators.counterfactuals(key, generator, params, truth.x, truth.a)


def error(key, generator, truth):
    return fairness.counterfactual_error(imagine(key, generator, truth), truth).value


@pytest.mark.parametrize("name", ["shift", *long("cvae", "dcevae", "ild_flow", "ild_vae")])
def test_a_shift_is_recovered_in_three_unequal_groups(key, name):
    rng = np.random.default_rng(0)
    u = rng.normal(size=(ROWS, 1, 2)) @ [[1, 0.6], [0, 0.8]]
    a = rng.choice(3, ROWS, p=[0.6, 0.25, 0.15])
    truth = truth_of(u + np.array([[0, 0], [1, -0.5], [0.3, 1]]), a)
    # Leaving the rows as they are scores 0.7.
    assert error(key, generators.make(name, Layout.continuous(2), 3), truth) < 0.02


@pytest.mark.long
def test_ild_recovers_a_changed_mechanism_that_a_shift_cannot(key):
    rng = np.random.default_rng(0)
    noise, a = rng.normal(size=(ROWS, 3)), rng.integers(2, size=ROWS)
    changed = noise @ [[1, 0, 0.8], [0, 1, 0], [0, 0, 1.7]] + [0, 0, 1]
    mixing = [[1, 0.5, 0], [-0.4, 1, 0.3], [0.7, 0.2, 1]]
    truth, layout = truth_of(np.stack([noise, changed], axis=1) @ mixing, a), Layout.continuous(3)
    assert error(key, ILDFlow(layout), truth) < error(key, Shift(layout), truth) / 50


@pytest.mark.long
def test_ild_beats_a_shift_on_its_own_benchmark(key):
    keys, layout = jax.random.split(key, 3), Layout.continuous(6)
    truth = jax.vmap(lambda key: datasets.ild_benchmark(key, rows_per_group=3000))(keys)
    ild, shift = (
        jax.vmap(error, (0, None, 0))(keys, generator, truth)
        for generator in (ILDFlow(layout, 3, sparsity=2), Shift(layout, 3))
    )
    assert np.median(ild / shift) < 0.2


@pytest.mark.long
@pytest.mark.parametrize("name", ["cvae", "dcevae", "ild"])
def test_a_flag_flips_with_the_right_probability_given_a_confounder(key, name):
    rng = np.random.default_rng(0)
    old = rng.integers(2, size=ROWS)
    a = (rng.random(ROWS) < 0.2 + 0.6 * old).astype(int)
    chance = expit(-1 + 1.5 * old[:, None] + np.array([0, 1.2]))
    flags = rng.random((ROWS, 1)) < chance
    truth = truth_of(np.stack([np.tile(old[:, None], 2), flags], axis=-1).astype(float), a)
    layout = Layout([Column("old", "binary", affected=False), Column("flag", "binary")])
    worlds = imagine(key, generators.make(name, layout), truth).worlds
    # Ignoring the confounder would double the effect.
    effect = (worlds[:, :, 1, 1] - worlds[:, :, 0, 1]).mean()
    stderr = (0.25 / (0.16 * ROWS)) ** 0.5
    assert abs(effect - np.diff(chance).mean()) < 4 * stderr


@pytest.mark.long
@pytest.mark.parametrize(("residual", "spread"), [("resampled", 1.0), ("dropped", 0.0)])
def test_the_papers_decoders_lose_the_individuals_noise(key, residual, spread):
    generator = CVAE(Layout.continuous(1), training=None, residual=residual)
    x, a = jnp.zeros((ROWS, 1)), jnp.arange(ROWS) % 2
    params = jax.tree.map(jnp.zeros_like, generators.fit(key, generator, x, a))
    rows = generators.counterfactuals(key, generator, params, x, a, draws=None)
    assert float(rows.worlds[::2, 0, 1].std()) == pytest.approx(spread, abs=4 / ROWS**0.5)
    assert rows.features.shape == (ROWS, generator.latent_size)


@pytest.mark.long
def test_the_dcevae_penalty_does_not_train_the_adversary(key):
    x, a = jax.random.normal(key, (64, 2)), jnp.arange(64) % 2
    model = DCEVAE(Layout.continuous(2), training=Training(epochs=1), width=4)
    params = generators.fit(key, model.clone(training=None), x, a)
    gradient = jax.jit(
        jax.grad(lambda p, w: model.clone(penalty=w).apply(p, key, x, a, method="loss"))
    )
    off, on = (gradient(params, penalty)["params"] for penalty in (0.0, 5.0))
    jax.tree.map(np.testing.assert_array_equal, off["adversary"], on["adversary"])
    assert np.any(on["adversary"]["Dense_0"]["kernel"])
    assert np.any(
        on["affected_encoder"]["Dense_0"]["bias"] != off["affected_encoder"]["Dense_0"]["bias"]
    )
