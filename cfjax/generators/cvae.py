"""The conditional variational autoencoder."""

import jax
import jax.numpy as jnp

from cfjax.generators.base import indicators, merge
from cfjax.generators.vae import VAE
from cfjax.nn import Training
from cfjax.nn.mlp import MLP

_TRAINING = Training(epochs=20)


class CVAE(VAE):
    """A VAE whose encoder and decoder both see the group (Sohn, Lee and Yan, 2015).

    Assumes that a latent which explains the rows of every group means the same in each. Nothing
    in the likelihood enforces that; it rests on the groups sharing one network.

    Attributes:
        encoder_hidden: The encoder's hidden widths.
        decoder_hidden: The hidden widths of the decoders for affected and unaffected columns.
        skip: Adds a linear path to each network. The papers have none.

    Examples:
        >>> from cfjax import generators
        >>> from cfjax.tables import Column, Layout
        >>> layout = Layout([Column("age", affected=False), Column("pay"), Column("job", "binary")])
        >>> generator = generators.CVAE(layout, latent_size=2)
        >>> generator.noise_size  # for each draw of a row's code; 0 if the row determines it
        5

    References:
        Sohn, Lee and Yan, *Learning Structured Output Representation using Deep Conditional
        Generative Models*, 2015.
    """

    training: Training | None = _TRAINING
    encoder_hidden: tuple[int, ...] = (32,)
    decoder_hidden: tuple[int, ...] = (32,)
    skip: bool = True

    def setup(self) -> None:
        affected = int(self.layout.affected.sum())
        self.encoder = MLP(self.encoder_hidden, 2 * self.latent_size, skip=self.skip)
        self.affected = MLP(self.decoder_hidden, affected, skip=self.skip)
        self.unaffected = MLP(self.decoder_hidden, self.layout.size - affected, skip=self.skip)

    def encode(self, x: jax.Array, a: jax.Array, *label: jax.Array) -> tuple[jax.Array, jax.Array]:
        outputs = self.encoder(x, indicators(a, self.num_groups), *label)
        mean, log_variance = jnp.split(outputs, 2, axis=-1)
        return mean, log_variance

    def decode(self, u: jax.Array, a: jax.Array, context: jax.Array) -> jax.Array:
        affected = self.affected(u, indicators(a, self.num_groups), context)
        return merge(
            self.layout, affected, context if self.residual == "kept" else self.unaffected(u)
        )
