"""The simulated benchmark of Kulinski et al. (2024)."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from cfjax.datasets.simulation import observe
from cfjax.generators import Counterfactuals


def ild_benchmark(
    key: jax.Array,
    *,
    size: int = 6,
    num_groups: int = 3,
    intervened: Sequence[int] = (4, 5),
    rows_per_group: int = 102_000,
) -> Counterfactuals:
    """Draws a latent causal model and a mixing, then rows with their true counterfactuals.

    z = LeakyReLU₀.₅((I − Bₐ)⁻¹ε + βₐ·1_I) and x = G(z / τ). Each group redraws the rows I of the
    strictly lower triangular B, and draws one shift βₐ. τ is z's pooled standard deviation, and G
    is Gaussian with |det G| = 1. The groups take turns, so any run of rows is balanced.

    Args:
        key: Draws the model and the rows.
        size: The number of latent nodes, and of columns.
        num_groups: The number of groups, which the paper calls domains.
        intervened: I, the nodes whose mechanisms differ between groups, counted from 0.
        rows_per_group: The number of rows in each group.

    Returns:
        The rows, with their true counterfactuals as `worlds` and ε as `features`.

    Examples:
        >>> import jax
        >>> from cfjax import datasets
        >>> truth = datasets.ild_benchmark(jax.random.key(0), rows_per_group=10)
        >>> truth.x.shape, truth.worlds.shape
        ((30, 6), (30, 1, 3, 6))

    References:
        Kulinski, Zhou, Bai, Kocaoglu and Inouye, *Towards Characterizing Domain Counterfactuals for
        Invertible Latent Causal Models*, 2024.
    """
    changed = np.isin(np.arange(size), intervened)
    if not 0 < changed.sum() == len(intervened):
        raise ValueError(f"intervened must be distinct nodes in 0..{size - 1}; got {intervened}")
    shared_key, own_key, shift_key, mixing_key, noise_key = jax.random.split(key, 5)
    shared = jax.random.normal(shared_key, (size, size))
    own = jax.random.normal(own_key, (num_groups, size, size))
    solutions = jnp.linalg.inv(
        jnp.eye(size) - jnp.tril(jnp.where(changed[:, None], own, shared), -1)
    )
    shifts = jax.random.uniform(shift_key, (num_groups, 1), minval=-2, maxval=2)
    shifts *= np.sqrt(size / changed.sum()) * changed
    mixing = jax.random.normal(mixing_key, (size, size))
    mixing /= jnp.abs(jnp.linalg.det(mixing)) ** (1 / size)

    a = jnp.tile(jnp.arange(num_groups), rows_per_group)
    noise = jax.random.normal(noise_key, (len(a), size))
    z = jax.nn.leaky_relu(jnp.einsum("gij,nj->ngi", solutions, noise) + shifts, 0.5)
    worlds = z / observe(z, a).std(axis=0) @ mixing.T
    return Counterfactuals(observe(worlds, a), a, noise, worlds[:, None])
