"""A small network for each variable, which sees only the variables that it is allowed to."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from cfjax._arrays import Array, module_of


class Weights(NamedTuple):
    """One hidden layer, and a linear path beside it."""

    first: jax.Array
    bias: jax.Array
    second: jax.Array
    skip: jax.Array
    offset: jax.Array

    def __call__(self, inputs: Array) -> Array:
        hidden = inputs @ self.first + self.bias
        hidden = module_of(hidden).tanh(hidden)
        return hidden @ self.second + inputs @ self.skip + self.offset


class MaskedNetworks(nn.Module):
    """Networks that train together as masked matrices, and can run one after another.

    Attributes:
        sees: For each variable (rows), which networks (columns) see it.
        sources: The variable that each input belongs to.
        owners: The network that each output belongs to, or −1.
        width: The hidden units of each network.
    """

    sees: np.ndarray
    sources: np.ndarray
    owners: np.ndarray
    width: int

    def setup(self) -> None:
        units = np.repeat(np.arange(self.sees.shape[1]), self.width)
        sees = self.sees[self.sources]
        masks = (
            sees[:, units],
            units >= 0,
            units[:, None] == self.owners,
            sees[:, self.owners],
            self.owners >= 0,
        )
        scales = np.repeat([len(sees) ** -0.5, 1, 0.05, 0, 0], [mask.size for mask in masks])
        # One draw for all, since each is slow to compile.
        flat = self.param("weights", lambda key: scales * jax.random.normal(key, scales.shape))
        parts = jnp.split(flat, np.cumsum([mask.size for mask in masks[:-1]]))
        self.together = Weights(
            *(p.reshape(m.shape) * m for p, m in zip(parts, masks, strict=True))
        )

    def apart(self) -> tuple[Weights, np.ndarray]:
        """The weights with a leading axis for the networks, and each network's outputs.

        The outputs are padded to one length with an index that is out of range.
        """
        count, whole = self.sees.shape[1], self.together
        heads = padded([np.flatnonzero(self.owners == network) for network in range(count)])
        units = np.arange(count * self.width).reshape(count, -1)
        weights = Weights(
            whole.first.T[units].mT,
            whole.bias[units],
            whole.second[units[..., None], heads[:, None]],
            whole.skip.T[heads].mT,
            whole.offset[heads],
        )
        return weights, heads

    def penalty(self, stderr: jax.Array, shy: np.ndarray, known: ArrayLike = False) -> jax.Array:
        """Drops variables from networks and from single units, which favours additive functions.

        Outputs that are `shy` need more evidence to depend on the hidden units. The linear
        weights that are `known` to be needed, by input and output, are not shrunk.
        """
        (variables, networks), whole = self.sees.shape, self.together
        by_source = np.eye(variables)[self.sources].T
        to_unit, to_output = by_source @ whole.first**2, jnp.sum(whole.second**2, axis=0)
        to_network = to_unit.reshape(variables, networks, self.width).sum(axis=-1)
        return (
            lasso(to_unit, stderr, 1, 1.5)
            + lasso(to_network, stderr, 1, 10)
            + lasso(by_source @ jnp.where(known, 0, whole.skip**2), stderr, 2, 3)
            + lasso(to_output, stderr, np.where(shy, 2, 0.2), np.where(shy, 10, 100))
        )


def lasso(squares: jax.Array, stderr: jax.Array, slope: ArrayLike, reach: ArrayLike) -> jax.Array:
    """A cost for groups of weights with these squared norms, which spares the large ones.

    Its slope starts at `slope` standard errors, and falls beyond a norm of `reach` of them.
    """
    scale = stderr * reach
    return stderr * jnp.sum(slope * scale * jnp.log(1 + jnp.sqrt(squares + 1e-6) / scale))


def padded(rows: list[np.ndarray]) -> np.ndarray:
    """Lists of indices as a matrix. JAX clamps the padding in a read, and drops it in a write."""
    length = max(2, *map(len, rows))
    return np.array([np.pad(row, (0, length - len(row)), constant_values=2**30) for row in rows])
