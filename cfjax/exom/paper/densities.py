"""The published conditional densities, over standardised noise.

`log_prob` takes one event for all rows, or one for each. `sample` takes one event.
"""

import itertools
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from cfjax.exom.paper.conditioner import Conditioner, Context, Reduction
from cfjax.inference.noise import normal
from cfjax.nn.triangular import AFFINE, SPLINE, ScalarMap, Triangular

Density = Literal["gmm", "maf", "nice", "nsf"]


class GMM(nn.Module):
    """A mixture of Gaussians with full covariances. Only the means are masked."""

    size: int
    reduction: Reduction = "attn"
    width: int = 64
    components: int = 10

    def setup(self) -> None:
        others = self.components * (1 + self.size * (self.size + 1) // 2)
        self.means = Conditioner(self.components, self.reduction, self.width)
        self.others = Conditioner(others, self.reduction, self.width)

    def _components(self, context: Context) -> tuple[jax.Array, jax.Array, list[list[jax.Array]]]:
        """The log shares, the means, and the rows of the Cholesky factors."""
        nothing = jnp.zeros((0, context.present.shape[-1]))
        others = self.others(context, nothing, None).reshape(self.components, -1, nothing.shape[1])
        means = self.means(context, nothing, np.zeros((self.size, 0), bool))
        entries, roots = iter(jnp.unstack(others[:, 1:], axis=1)), []
        for i in range(self.size):
            roots.append([*itertools.islice(entries, i), jnp.exp(next(entries)) + 1e-5])
        return jax.nn.log_softmax(others[:, 0], axis=0), means, roots

    def log_prob(self, context: Context, x: jax.Array) -> jax.Array:
        """The log density at each row of `x`."""
        (log_densities, means, roots), solved = self._components(context), list[jax.Array]()
        # Forward substitution, since batched LAPACK can hang on a CPU.
        for value, mean, (*row, scale) in zip(x.T, means, roots, strict=True):
            solved.append((value - mean - sum(map(jnp.multiply, row, solved))) / scale)
            log_densities += normal.log_density(solved[-1]) - jnp.log(scale)
        return jax.nn.logsumexp(log_densities, axis=0)

    def sample(self, key: jax.Array, context: Context, count: int) -> tuple[jax.Array, jax.Array]:
        """Draws, and their log densities."""
        log_shares, means, roots = self._components(context)
        first, second = jax.random.split(key)
        chosen = jax.random.choice(first, self.components, (count,), p=jnp.exp(log_shares[:, 0]))
        z = jax.random.normal(second, (self.size, count))
        moves = [sum(x[chosen, 0] * z[j] for j, x in enumerate(row)) for row in roots]
        x = (means[:, chosen, 0] + jnp.stack(moves)).T
        return x, self.log_prob(context, x)


class Flow(nn.Module):
    """MAF, NICE with affine couplings, or an autoregressive spline flow, on a normal base."""

    size: int
    kind: Density = "maf"
    reduction: Reduction = "attn"
    width: int = 64
    depth: int = 5

    @property
    def _scalar_map(self) -> ScalarMap:
        return SPLINE if self.kind == "nsf" else AFFINE

    def setup(self) -> None:
        self.conditioners = [
            Conditioner(self._scalar_map.size, self.reduction, self.width)
            for _ in range(self.depth)
        ]

    def _layer(self, index: int, context: Context) -> Triangular:
        order = np.arange(self.size)
        ranks = (order + index) % 2 - 1 if self.kind == "nice" else order[:: (-1) ** index]
        visible, network = ranks[:, None] > ranks, self.conditioners[index]
        return Triangular(
            self._scalar_map, ranks, lambda x: network(context, x.T, visible).transpose(2, 0, 1)
        )

    def log_prob(self, context: Context, x: jax.Array) -> jax.Array:
        """The log density at each row of `x`."""
        total = jnp.zeros(len(x))
        for index in range(self.depth):
            x, log_det = self._layer(index, context).inverse(x)
            total += log_det
        return total + normal.log_density(x).sum(axis=-1)

    def sample(self, key: jax.Array, context: Context, count: int) -> tuple[jax.Array, jax.Array]:
        """Draws, and their log densities."""
        x = jax.random.normal(key, (count, self.size))
        total = normal.log_density(x).sum(axis=-1)
        for index in reversed(range(self.depth)):
            x, log_det = self._layer(index, context).forward(x)
            total += log_det
        return x, total
