"""Invertible maps. Each has `forward(z)`, and `inverse(x)` with its log-determinant."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from cfjax.nn.mlp import MLP
from cfjax.nn.triangular import GENTLE, Triangular


class Linear(nn.Module):
    """x = Gz + c, starting from the identity.

    The inverse of G is what is learned, so that the likelihood needs no solve.
    """

    size: int

    def setup(self) -> None:
        self.unmixing = self.param("unmixing", lambda _: jnp.eye(self.size))
        self.offset = self.param("offset", nn.initializers.zeros, (self.size,))

    def forward(self, z: jax.Array) -> jax.Array:
        return z @ jnp.linalg.inv(self.unmixing) + self.offset

    def inverse(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return (x - self.offset) @ self.unmixing, jnp.linalg.slogdet(self.unmixing)[1]


class LeakyReLU(nn.Module):
    """Halves every negative coordinate."""

    def forward(self, z: jax.Array) -> jax.Array:
        return jnp.where(z < 0, z / 2, z)

    def inverse(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.where(x < 0, 2 * x, x), np.log(2) * jnp.sum(x < 0, axis=-1)


class Bend(nn.Module):
    """A smooth, learned leaky ReLU: z = x + b·√(x² + w²) for each coordinate, with |b| < 1.

    A sharp kink makes the log-determinant a step function, whose gradient is zero, so gradient
    descent cannot find where the kink belongs. This map starts as the identity and can sharpen.
    """

    size: int

    def setup(self) -> None:
        # The bound keeps the map away from a flat half, which has no inverse.
        self.bend = 0.9 * jnp.tanh(self.param("bend", nn.initializers.zeros, (self.size,)))
        self.width = 0.05 + jnp.exp(self.param("log_width", nn.initializers.zeros, (self.size,)))

    def forward(self, z: jax.Array) -> jax.Array:
        shrink = 1 - self.bend**2
        return (z - self.bend * jnp.sqrt(z**2 + shrink * self.width**2)) / shrink

    def inverse(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        radius = jnp.sqrt(x**2 + self.width**2)
        return x + self.bend * radius, jnp.log1p(self.bend * x / radius).sum(axis=-1)


class Coupling(nn.Module):
    """An affine coupling that starts as the identity, and moves one half given the other."""

    size: int
    swap: bool
    hidden: tuple[int, ...] = (64, 64)

    def setup(self) -> None:
        self.conditioner = MLP(self.hidden, 2 * self.size, start_at_zero=True)

    def _layer(self) -> Triangular:
        stays = (np.arange(self.size) < self.size // 2) ^ self.swap
        return Triangular(
            GENTLE,
            np.where(stays, -1, 0),
            lambda x: jnp.stack(jnp.split(self.conditioner(x * stays), 2, axis=-1), axis=-1),
        )

    def forward(self, z: jax.Array) -> jax.Array:
        return self._layer().forward(z)[0]

    def inverse(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self._layer().inverse(x)


class Chain(nn.Module):
    """Several maps, applied in order by `forward`."""

    layers: tuple[nn.Module, ...]

    def forward(self, z: jax.Array) -> jax.Array:
        for layer in self.layers:
            z = layer.forward(z)
        return z

    def inverse(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        total = jnp.zeros(x.shape[:-1])
        for layer in reversed(self.layers):
            x, log_det = layer.inverse(x)
            total += log_det
        return x, total
