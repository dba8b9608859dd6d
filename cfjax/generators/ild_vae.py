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

    def __post_init__(self) -> None:
        check_structure(self.variant, self.sparsity, self.latent_size)
        super().__post_init__()

    def setup(self) -> None:
        leaky = functools.partial(nn.leaky_relu, negative_slope=0.5)
        structure = (self.latent_size, self.num_groups, self.sparsity, self.variant)
        self.encoder = MLP(self.hidden, 2 * self.latent_size, leaky)
        self.decoder = MLP(self.hidden[::-1], self.layout.size, leaky)
        self.to_mean = Mechanisms(*structure)
        self.to_log_variance = Mechanisms(*structure)
        self.mechanisms = Mechanisms(*structure)

    def encode(self, x: jax.Array, a: jax.Array, *label: jax.Array) -> tuple[jax.Array, jax.Array]:
        location, spread = jnp.split(self.encoder(x, *label), 2, axis=-1)
        return self.to_mean.inverse(location, a)[0], self.to_log_variance.inverse(spread, a)[0]

    def decode(self, u: jax.Array, a: jax.Array, context: jax.Array) -> jax.Array:
        return self.decoder(self.mechanisms.forward(u, a), context)
