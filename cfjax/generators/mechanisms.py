"""The linear latent causal model of ILD, in which the group changes only the last few nodes."""

from typing import Literal, get_args

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from cfjax._checks import check_choice

Variant = Literal["can", "relax_can", "dense"]


def check_structure(variant: Variant, sparsity: int, size: int) -> None:
    """Refuses an unknown variant, or more changed nodes than there are."""
    check_choice("variant", variant, get_args(Variant))
    if not 1 <= sparsity <= size:
        raise ValueError(f"sparsity must lie in 1..{size}, the latent size; got {sparsity}")


class Mechanisms(nn.Module):
    """z = (I − Lₐ)⁻¹ Sₐ ε + bₐ, with Lₐ strictly lower triangular and Sₐ diagonal.

    The last `sparsity` rows belong to each group. In "relax_can" the others are shared. In "can"
    they are the identity, as is all of group 0, up to b. In "dense" every row is the group's own.

    S is positive and every group starts at the identity. With a free sign, as the authors have
    it, an equally likely fit maps the top of one group to the bottom of another.
    """

    size: int
    num_groups: int
    sparsity: int
    variant: Variant

    def setup(self) -> None:
        size, groups = self.size, self.num_groups
        own = (np.arange(size) >= size - self.sparsity) | (self.variant == "dense")
        free = np.ones((groups, size), bool)
        if self.variant == "can":
            free = own & (np.arange(groups) > 0)[:, None]

        def rows(name: str, width: int) -> jax.Array:
            shared = self.param(f"shared_{name}", nn.initializers.zeros, (size, width))
            each = self.param(name, nn.initializers.zeros, (groups, size, width))
            return jnp.where(own[:, None], each, shared)

        self.lower = jnp.tril(rows("weights", size), -1) * free[..., None]
        self.log_scale = rows("log_scale", 1)[..., 0] * free
        self.offset = rows("offset", 1)[..., 0]

    def forward(self, noise: jax.Array, a: jax.Array) -> jax.Array:
        # L is nilpotent, so (I − L)⁻¹ = (I + L)(I + L²)(I + L⁴)… ends, and needs no LAPACK call.
        matrices, power = jax.vmap(jnp.diag)(jnp.exp(self.log_scale)), self.lower
        for _ in range((self.size - 1).bit_length()):
            matrices, power = matrices + power @ matrices, power @ power
        return self._affine(matrices, self.offset, noise, a)

    def inverse(self, z: jax.Array, a: jax.Array) -> tuple[jax.Array, jax.Array]:
        matrices = jnp.exp(-self.log_scale)[..., None] * (jnp.eye(self.size) - self.lower)
        offsets = -jnp.einsum("gij,gj->gi", matrices, self.offset)
        log_det = -jax.nn.one_hot(a, self.num_groups) @ self.log_scale.sum(axis=1)
        return self._affine(matrices, offsets, z, a), log_det

    def _affine(
        self, matrices: jax.Array, offsets: jax.Array, x: jax.Array, a: jax.Array
    ) -> jax.Array:
        # Every group's map and a mask: the gradient of indexing by `a` is a slow scatter.
        each = jnp.einsum("gij,...j->...gi", matrices, x) + offsets
        return jnp.sum(each * jax.nn.one_hot(a, self.num_groups)[..., None], axis=-2)
