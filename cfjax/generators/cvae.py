"""The conditional variational autoencoder."""

import flax.linen as nn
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
        encoder: Your own module, from a row and a condition to `2 * latent_size` numbers: the means
            and then the log-variances. The condition is the group, one-hot without group 0.
        decoder: Your own module, from a latent and that condition to a whole row's means and
            logits. With a kept residual, the condition ends with the unaffected columns. Both
            must take inputs with any leading axes, or none.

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
    encoder: nn.Module | None = None
    decoder: nn.Module | None = None

    def setup(self) -> None:
        affected, outputs = int(self.layout.affected.sum()), 2 * self.latent_size
        if self.encoder is None:
            self.perceptron = MLP(self.encoder_hidden, outputs, skip=self.skip, name="encoder")
        self.affected = MLP(self.decoder_hidden, affected, skip=self.skip)
        self.unaffected = MLP(self.decoder_hidden, self.layout.size - affected, skip=self.skip)

    def encode(self, x: jax.Array, a: jax.Array, *label: jax.Array) -> tuple[jax.Array, jax.Array]:
        inputs = x, indicators(a, self.num_groups), *label
        outputs = self._run("encoder", self.encoder or self.perceptron, *inputs)
        mean, log_variance = jnp.split(outputs, 2, axis=-1)
        return mean, log_variance

    def decode(self, u: jax.Array, a: jax.Array, context: jax.Array) -> jax.Array:
        group = indicators(a, self.num_groups)
        if self.decoder is not None:
            condition = jnp.concatenate([group, context], axis=-1)
            return self._run("decoder", self.decoder, u, condition)
        affected = self.affected(u, group, context)
        return merge(
            self.layout, affected, context if self.residual == "kept" else self.unaffected(u)
        )
