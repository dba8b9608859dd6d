"""The disentangled causal effect variational autoencoder."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from cfjax.generators.base import indicators, merge
from cfjax.generators.vae import VAE, Inference
from cfjax.nn.mlp import MLP


class DCEVAE(VAE):
    """A VAE with one latent for the unaffected columns and one for the rest (Kim et al., 2021).

    An adversary pushes the second latent to be independent of the first and of the group. Unless
    the residual is kept, which conditions on the unaffected columns, this assumes that the two
    blocks have no common cause. Unlike in the authors' code, the penalty does not train the
    adversary.

    Attributes:
        unaffected_size: How many of the `latent_size` dimensions explain unaffected columns.
        width: The width of every hidden layer.
        penalty: The weight of the adversary's estimate of the dependence.

    Examples:
        >>> from cfjax import generators
        >>> from cfjax.tables import Column, Layout
        >>> layout = Layout([Column("age", affected=False), Column("pay"), Column("job", "binary")])
        >>> generator = generators.DCEVAE(layout, latent_size=4, unaffected_size=1)
        >>> generator.noise_size  # for each draw of a row's code; 0 if the row determines it
        7

    References:
        Kim et al., *Counterfactual Fairness with Disentangled Causal Effect Variational
        Autoencoder*, 2021.
    """

    latent_size: int = 7
    unaffected_size: int = 3
    width: int = 32
    penalty: float = 0.1

    def __post_init__(self) -> None:
        if not 0 < self.unaffected_size < self.latent_size:
            raise ValueError(
                f"unaffected_size must lie in 1..{self.latent_size - 1}; got {self.unaffected_size}"
            )
        super().__post_init__()

    def setup(self) -> None:
        affected, layer = int(self.layout.affected.sum()), (self.width,)
        self.unaffected_encoder = MLP(2 * layer, 2 * self.unaffected_size)
        self.affected_encoder = MLP(2 * layer, 2 * (self.latent_size - self.unaffected_size))
        self.unaffected_decoder = MLP(layer, self.layout.size - affected)
        self.affected_decoder = MLP(layer, affected)
        self.adversary = MLP(3 * layer, 1, functools.partial(nn.leaky_relu, negative_slope=0.2))

    def encode(self, x: jax.Array, a: jax.Array, *label: jax.Array) -> tuple[jax.Array, jax.Array]:
        group, affected = indicators(a, self.num_groups), self.layout.affected
        first = jnp.split(self.unaffected_encoder(x[..., ~affected], group, *label), 2, axis=-1)
        seen = x if self.residual == "kept" else x[..., affected]
        second = jnp.split(self.affected_encoder(seen, group, *label), 2, axis=-1)
        mean, log_variance = (jnp.concatenate(p, axis=-1) for p in zip(first, second, strict=True))
        return mean, log_variance

    def decode(self, u: jax.Array, a: jax.Array, context: jax.Array) -> jax.Array:
        first, second = jnp.split(u, [self.unaffected_size], axis=-1)
        affected = self.affected_decoder(second, indicators(a, self.num_groups), context)
        return merge(self.layout, affected, self.unaffected_decoder(first))

    def infer(self, key: jax.Array, x: jax.Array, a: jax.Array, *label: jax.Array) -> Inference:
        inference = super().infer(key, x, a, *label)
        first, second = jnp.split(inference.latent, [self.unaffected_size], axis=-1)
        rest = jnp.concatenate([first, indicators(a, self.num_groups)], axis=-1)

        # A batch is in random order, so its neighbours' latents are independent of a row's own.
        stop = jax.lax.stop_gradient
        real = self.adversary(stop(rest), stop(second))
        shuffled = self.adversary(stop(rest), stop(jnp.roll(second, 1, axis=0)))
        adversary_loss = jnp.mean(nn.softplus(-real) + nn.softplus(shuffled)) / 2

        adversary, params = self.adversary.unbind()
        dependence = jnp.mean(jnp.asarray(adversary.apply(stop(params), rest, second)))
        # The adversary's loss gives its gradient but no value: it must not choose the checkpoint.
        extra = self.penalty * dependence + adversary_loss - stop(adversary_loss)
        return inference._replace(loss=inference.loss + extra)

    @property
    def _modelled(self) -> np.ndarray:
        return np.ones(self.layout.size, bool)
