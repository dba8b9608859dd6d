"""The baseline that moves group means."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from cfjax.generators.base import Generator
from cfjax.nn import Training


class Shift(Generator):
    """Moves each affected coordinate by the difference between the two groups' means.

    Assumes that the attribute adds the same amount for everyone, and is independent of the
    unaffected columns. Binary and categorical columns are shifted like numbers, so their
    counterfactuals are expected values and not valid levels.

    Examples:
        >>> import jax, numpy as np
        >>> from cfjax import generators, tables
        >>> key, x, a = jax.random.key(0), np.array([[0.0], [1], [2], [3]]), np.array([0, 0, 1, 1])
        >>> shift = generators.Shift(tables.Layout.continuous(1))
        >>> params = generators.fit(key, shift, x, a)
        >>> generators.counterfactuals(key, shift, params, x, a).worlds[3, 0].tolist()
        [[1.0], [3.0]]
    """

    training: Training | None = None

    @nn.compact
    def loss(self, key: jax.Array, x: jax.Array, a: jax.Array) -> jax.Array:
        member = jax.nn.one_hot(a, self.num_groups)
        self.param("means", lambda _: member.T @ x / member.sum(axis=0)[:, None])
        return jnp.mean((x - self._mean(a)) ** 2)

    def abduct(self, x: jax.Array, a: jax.Array, noise: jax.Array) -> jax.Array:
        return x - self._mean(a)

    def generate(self, code: jax.Array, a: jax.Array) -> jax.Array:
        return code + self._mean(a)

    def _mean(self, a: jax.Array) -> jax.Array:
        means: jax.Array = self.get_variable("params", "means")
        if len(means) != self.num_groups:
            raise ValueError(f"expected parameters for {self.num_groups} groups; got {len(means)}")
        return means[a] * self.layout.affected
