import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit
from sklearn import linear_model

from cfjax.fairness import MLP, Linear, Logistic, Ridge


def table(seed, rows=200):
    """Numbers, one-hot levels that are collinear with the intercept, and a constant."""
    rng = np.random.default_rng(seed)
    levels = np.eye(3)[rng.integers(3, size=rows)]
    x = np.column_stack([rng.normal(3, [1, 10], (rows, 2)), levels, np.full(rows, 0.1)])
    return x, (x - x.mean(axis=0)) @ rng.normal(size=6) * 10.0**-seed, rng


@functools.partial(jax.jit, static_argnums=0)
def predictions(predictor, key, x, y):
    return predictor.fit(key, x, y)(x)


@pytest.mark.parametrize("seed", range(3))
def test_regressions_match_scikit_learn(key, seed):
    x, signal, rng = table(seed)
    y = 5 + signal + rng.normal(size=len(x))
    references = linear_model.LinearRegression(), linear_model.RidgeCV(Ridge().penalties)
    for ours, reference in zip((Linear(), Ridge()), references, strict=True):
        expected = reference.fit(x, y).predict(x)
        np.testing.assert_allclose(predictions(ours, key, x, y), expected, atol=1e-3)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("separable", [False, True])
def test_logistic_matches_scikit_learn(key, seed, separable):
    x, signal, rng = table(seed)
    y = (signal > 0 if separable else rng.random(len(x)) < expit(signal - 1)).astype(float)
    reference = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(x, y)
    expected = reference.predict_proba(x)[:, 1]
    np.testing.assert_allclose(predictions(Logistic(), key, x, y), expected, atol=1e-3)


def test_linear_does_not_mind_the_units(key):
    x, y, _ = table(0)
    rescaled = x * [1e-4, 1e4, 1, 1, 1, 1]
    np.testing.assert_allclose(predictions(Linear(), key, rescaled, y), y, atol=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("task", ["regression", "classification"])
def test_the_mlp_learns_a_curve(key, task):
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (20_000, 1))
    mean = expit(x[:, 0] ** 2 - 1) if task == "classification" else 100 + 10 * x[:, 0] ** 2
    y = rng.binomial(1, mean) if task == "classification" else rng.normal(mean)
    assert np.abs(predictions(MLP(task), key, x, y * 1.0) - mean).mean() < 0.1 * mean.std()


def test_bad_data_are_refused(key):
    x = jnp.ones((4, 2))
    with pytest.raises(ValueError, match=r"got \(4, 2\) and \(4, 1\)"):
        Ridge().fit(key, x, jnp.ones((4, 1)))
    with pytest.raises(ValueError, match="y has 1 missing"):
        Linear().fit(key, x, jnp.array([1, 2, jnp.nan, 4]))
    with pytest.raises(ValueError, match="0 or 1"):
        Logistic().fit(key, x, jnp.array([-1, 1, -1, 1]))


def test_logistic_survives_large_twin_columns(key):
    x, signal, rng = table(0)
    y = (rng.random(len(x)) < expit(signal)).astype(float)
    twins, single = (predictions(Logistic(), key, 1000 * x[:, cols], y) for cols in ([1, 1], [1]))
    np.testing.assert_allclose(twins, single, atol=1e-3)
