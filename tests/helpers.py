import jax
import numpy as np


def perturb(params, scale=0.3):
    """Moves every weight, since many start at the identity, where anything is its own inverse."""
    rng = np.random.default_rng(0)

    def move(path, leaf):
        return leaf if "basis" in str(path) else leaf + scale * rng.normal(size=leaf.shape)

    return jax.tree.map_with_path(move, params)


def assert_mean(values, expected, stderrs=4):
    """The mean over the first axis is `expected`, within some standard errors."""
    values = np.asarray(values, float)
    tolerance = stderrs * values.std(axis=0) / len(values) ** 0.5 + 1e-6
    np.testing.assert_array_less(np.abs(values.mean(axis=0) - expected), tolerance)
