"""Invertible latent domain models (Kulinski, Zhou, Bai, Kocaoglu and Inouye, 2024).

Rows are x = g(fₐ(ε)): one mixing g for all groups, over latent mechanisms fₐ of which the group
changes only a few. The counterfactual keeps ε and changes a.
"""

from typing import Literal, get_args

import flax.linen as nn
import jax
import jax.numpy as jnp

from cfjax import _linalg
from cfjax._checks import check_choice
from cfjax.generators.base import Generator, check_continuous, merge
from cfjax.generators.mechanisms import Mechanisms, Variant, check_structure
from cfjax.nn import flows

Mixing = Literal["linear", "smooth", "leaky_relu", "coupling"]


class ILDFlow(Generator):
    """ILD with an invertible mixing, fitted by exact likelihood.

    Assumes that the group changes at most `sparsity` latent mechanisms. The affected columns
    must be continuous; the unaffected ones, of any kind, move them linearly.

    Attributes:
        sparsity: The number of latent mechanisms that differ between groups. None takes one
            fewer than the groups, the least that can fit any pattern of group means.
        variant: "can", "relax_can" or "dense", which ignores `sparsity`.
        mixing: g is a matrix, after nothing ("linear"), a learned smooth kink ("smooth"), the
            paper's "leaky_relu", or `depth` affine "coupling" layers.
        depth: The number of coupling layers.
        precondition: Starts from the directions in which the groups differ. The paper starts
            from the columns as they are.

    Examples:
        >>> from cfjax import generators
        >>> from cfjax.tables import Column, Layout
        >>> layout = Layout([Column("age", affected=False), Column("pay"), Column("hours")])
        >>> generator = generators.ILDFlow(layout, sparsity=1, mixing="coupling")
        >>> generator.noise_size  # for each draw of a row's code; 0 if the row determines it
        0

    References:
        Kulinski, Zhou, Bai, Kocaoglu and Inouye, *Towards Characterizing Domain Counterfactuals for
        Invertible Latent Causal Models*, 2024.
    """

    sparsity: int | None = None
    variant: Variant = "relax_can"
    mixing: Mixing = "smooth"
    depth: int = 4
    precondition: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_continuous(self, instead="ILDVAE")
        check_structure(self.variant, self._sparsity, self._size)
        check_choice("mixing", self.mixing, get_args(Mixing))

    @property
    def _size(self) -> int:
        return int(self.layout.affected.sum())

    @property
    def _sparsity(self) -> int:
        return min(self.num_groups - 1, self._size) if self.sparsity is None else self.sparsity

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
        self.mechanisms = Mechanisms(size, self.num_groups, self._sparsity, self.variant)
        self.slopes = self.param("slopes", nn.initializers.zeros, (self.layout.size - size, size))

    @nn.compact
    def loss(self, key: jax.Array, x: jax.Array, a: jax.Array) -> jax.Array:
        self.param("basis", lambda _: self._choose_basis(x[:, self.layout.affected], a))
        noise, log_det = self._invert(x, a)
        return jnp.mean(0.5 * jnp.sum(noise**2, axis=-1) - log_det)

    def abduct(self, x: jax.Array, a: jax.Array, noise: jax.Array) -> jax.Array:
        return jnp.concatenate([self._invert(x, a)[0], x[~self.layout.affected]])

    def generate(self, code: jax.Array, a: jax.Array) -> jax.Array:
        noise, unaffected = jnp.split(code, [self._size])
        white = self.flow.forward(self.mechanisms.forward(noise, a)) + unaffected @ self.slopes
        mean, _, colour = self._basis()
        return merge(self.layout, white @ colour + mean, unaffected)

    def _invert(self, x: jax.Array, a: jax.Array) -> tuple[jax.Array, jax.Array]:
        mean, whiten, _ = self._basis()
        white = (x[..., self.layout.affected] - mean) @ whiten
        z, outer = self.flow.inverse(white - x[..., ~self.layout.affected] @ self.slopes)
        noise, inner = self.mechanisms.inverse(z, a)
        return noise, outer + inner

    def _basis(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        return jax.lax.stop_gradient(self.get_variable("params", "basis"))

    def _choose_basis(self, x: jax.Array, a: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """A centre, a matrix into the coordinates that training starts from, and its inverse.

        The coordinates are white, and ordered by how much the groups' means and covariances differ
        along them (sliced average variance estimation). That puts the changed mechanisms last,
        where the model needs them. From elsewhere, training mostly ends in a worse optimum.
        """
        identity = jnp.eye(self._size)
        if not self.precondition:
            return jnp.zeros(self._size), identity, identity
        centre = x.mean(axis=0)
        _, spread, axes = _linalg.svd((x - centre) / len(x) ** 0.5)
        spread = jnp.maximum(spread, 1e-4 * spread[0])
        white = (x - centre) @ axes.T / spread

        member = jax.nn.one_hot(a, self.num_groups)
        shares, averaging = member.mean(axis=0), member / member.sum(axis=0)
        means = averaging.T @ white
        moments = jnp.einsum("ng,ni,nj->gij", averaging, white, white)
        excess = moments - means[:, :, None] * means[:, None] - identity
        differences = jnp.tensordot(shares, excess @ excess, 1) + means.T * shares @ means
        rotation = _linalg.eigh(differences)[1]
        return centre, axes.T / spread @ rotation, rotation.T * spread @ axes
