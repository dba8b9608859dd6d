"""The variational version of ILD, which the fairness paper uses."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from cfjax.generators.mechanisms import Mechanisms, Variant, check_structure
from cfjax.generators.vae import VAE
from cfjax.nn.mlp import MLP


class ILDVAE(VAE):
    """ILD with an encoder and a decoder in place of an invertible mixing, for any columns.

    Assumes that the group changes at most `sparsity` latent mechanisms. The encoder's second
    output is a log-variance throughout; the authors sample with it as a standard deviation.

    Attributes:
        sparsity: The number of latent mechanisms that differ between groups.
        variant: "can", "relax_can" or "dense", which ignores `sparsity`.
        hidden: The encoder's hidden widths. The decoder mirrors them.
        encoder: Your own module, from a row to `2 * latent_size` numbers. It never sees the group.
        decoder: Your own module, from a latent to a whole row's means and logits. With a kept
            residual, the unaffected columns follow the latent. Both must take inputs with any
            leading axes, or none.

    Examples:
        >>> from cfjax import generators
        >>> from cfjax.tables import Column, Layout
        >>> layout = Layout([Column("age", affected=False), Column("pay"), Column("job", "binary")])
        >>> generator = generators.ILDVAE(layout, latent_size=2, sparsity=1)
        >>> generator.noise_size  # for each draw of a row's code; 0 if the row determines it
        5

    References:
        Kulinski, Zhou, Bai, Kocaoglu and Inouye, *Towards Characterizing Domain Counterfactuals for
        Invertible Latent Causal Models*, 2024.

        Zhou, Bai and Inouye, *Improving Practical Counterfactual Fairness with Limited Causal
        Knowledge*, 2024.
    """

    sparsity: int = 3
    variant: Variant = "relax_can"
    hidden: tuple[int, ...] = (32,)
    encoder: nn.Module | None = None
    decoder: nn.Module | None = None

    def __post_init__(self) -> None:
        check_structure(self.variant, self.sparsity, self.latent_size)
        super().__post_init__()

    def setup(self) -> None:
        leaky = functools.partial(nn.leaky_relu, negative_slope=0.5)
        structure = (self.latent_size, self.num_groups, self.sparsity, self.variant)
        if self.encoder is None:
            self.inward = MLP(self.hidden, 2 * self.latent_size, leaky, name="encoder")
        if self.decoder is None:
            self.outward = MLP(self.hidden[::-1], self.layout.size, leaky, name="decoder")
        self.to_mean = Mechanisms(*structure)
        self.to_log_variance = Mechanisms(*structure)
        self.mechanisms = Mechanisms(*structure)

    def encode(self, x: jax.Array, a: jax.Array, *label: jax.Array) -> tuple[jax.Array, jax.Array]:
        outputs = self._run("encoder", self.encoder or self.inward, x, *label)
        location, spread = jnp.split(outputs, 2, axis=-1)
        return self.to_mean.inverse(location, a)[0], self.to_log_variance.inverse(spread, a)[0]

    def decode(self, u: jax.Array, a: jax.Array, context: jax.Array) -> jax.Array:
        z = jnp.concatenate([self.mechanisms.forward(u, a), context], axis=-1)
        return self._run("decoder", self.decoder or self.outward, z)
