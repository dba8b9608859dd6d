"""Invertible latent domain models (Kulinski, Zhou, Bai, Kocaoglu and Inouye, 2024).

Rows are x = g(fₐ(ε)): one mixing g for all groups, over latent mechanisms fₐ of which the group
changes only a few. The counterfactual keeps ε and changes a.
"""

from typing import Literal, get_args

import flax.linen as nn
import jax
import jax.numpy as jnp

from cfjax._checks import check_choice
from cfjax.generators.base import Generator, merge
from cfjax.generators.mechanisms import Mechanisms, Variant, check_structure
from cfjax.nn import flows

Mixing = Literal["linear", "smooth", "leaky_relu", "coupling"]


class ILDFlow(Generator):
    """ILD with an invertible mixing, fitted by exact likelihood.

    Assumes that the group changes at most `sparsity` latent mechanisms. The affected columns
    must be continuous; the unaffected ones, of any kind, move them linearly.

    Attributes:
        sparsity: The number of latent mechanisms that differ between groups.
        variant: "can", "relax_can" or "dense", which ignores `sparsity`.
        mixing: g is a matrix, after nothing ("linear"), a learned smooth kink ("smooth"), the
            paper's "leaky_relu", or `depth` affine "coupling" layers.
        depth: The number of coupling layers.
        whiten: Decorrelates the columns before training. The paper does not.
    """

    sparsity: int = 1
    variant: Variant = "can"
    mixing: Mixing = "smooth"
    depth: int = 4
    whiten: bool = True

    def __post_init__(self) -> None:
        for column in self.layout.columns:
            if column.affected and column.kind != "continuous":
                raise ValueError(
                    f"ILDFlow needs continuous affected columns, but {column.name!r} is "
                    f"{column.kind}; use ILDVAE"
                )
        check_structure(self.variant, self.sparsity, self._size)
        check_choice("mixing", self.mixing, get_args(Mixing))
        super().__post_init__()

    @property
    def _size(self) -> int:
        return int(self.layout.affected.sum())

    def setup(self) -> None:
        size = self._size
        layers: list[nn.Module] = []
        if self.mixing == "smooth":
            layers = [flows.Bend(size)]
        elif self.mixing == "leaky_relu":
            layers = [flows.LeakyReLU()]
        elif self.mixing == "coupling":
            layers = [flows.Coupling(size, swap=bool(i % 2)) for i in range(self.depth)]
        self.flow = flows.Chain((*layers, flows.Linear(size)))
        self.mechanisms = Mechanisms(size, self.num_groups, self.sparsity, self.variant)
        self.slopes = self.param("slopes", nn.initializers.zeros, (self.layout.size - size, size))

    @nn.compact
    def loss(self, key: jax.Array, x: jax.Array, a: jax.Array) -> jax.Array:
        self.param("whitening", lambda _: self._measure(x[:, self.layout.affected]))
        noise, log_det = self._invert(x, a)
        return jnp.mean(0.5 * jnp.sum(noise**2, axis=-1) - log_det)

    def abduct(self, x: jax.Array, a: jax.Array, noise: jax.Array) -> jax.Array:
        return jnp.concatenate([self._invert(x, a)[0], x[~self.layout.affected]])

    def generate(self, code: jax.Array, a: jax.Array) -> jax.Array:
        noise, unaffected = jnp.split(code, [self._size])
        white = self.flow.forward(self.mechanisms.forward(noise, a)) + unaffected @ self.slopes
        mean, _, colour = self._whitening()
        return merge(self.layout, white @ colour + mean, unaffected)

    def _invert(self, x: jax.Array, a: jax.Array) -> tuple[jax.Array, jax.Array]:
        mean, whiten, _ = self._whitening()
        white = (x[..., self.layout.affected] - mean) @ whiten
        z, outer = self.flow.inverse(white - x[..., ~self.layout.affected] @ self.slopes)
        noise, inner = self.mechanisms.inverse(z, a)
        return noise, outer + inner

    def _whitening(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        return jax.lax.stop_gradient(self.get_variable("params", "whitening"))

    def _measure(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The mean, and the symmetric matrices that whiten and undo it."""
        if not self.whiten:
            return jnp.zeros(self._size), jnp.eye(self._size), jnp.eye(self._size)
        mean = x.mean(axis=0)
        _, spread, axes = jnp.linalg.svd((x - mean) / len(x) ** 0.5, full_matrices=False)
        spread = jnp.maximum(spread, 1e-4 * spread[0])
        return mean, axes.T / spread @ axes, axes.T * spread @ axes
