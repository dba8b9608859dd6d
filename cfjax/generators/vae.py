"""What the variational generators share: the objective, abduction and decoding."""

from typing import Literal, NamedTuple, get_args

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.errors import InvalidRngError

from cfjax._checks import check_choice
from cfjax.generators.base import Generator
from cfjax.nn import observation

Residual = Literal["kept", "resampled", "dropped"]

_SETTLING_STEPS = 40
_MIN_SCALE = 0.01
_MAX_LOG_VARIANCE = 10.0  # far wider than the prior; an outlier would otherwise overflow


class Posterior(NamedTuple):
    """A Gaussian with independent coordinates."""

    mean: jax.Array
    log_variance: jax.Array

    def at(self, normal: jax.Array) -> jax.Array:
        """The point that standard normal noise stands for."""
        return self.mean + jnp.exp(self.log_variance / 2) * normal

    def sample(self, key: jax.Array) -> jax.Array:
        return self.at(jax.random.normal(key, self.mean.shape))

    def divergence(self) -> jax.Array:
        """The KL divergence from the standard normal, by coordinate."""
        return 0.5 * (self.mean**2 + jnp.exp(self.log_variance) - self.log_variance - 1)


class Inference(NamedTuple):
    """One pass of a batch through a VAE."""

    loss: jax.Array
    latent: jax.Array
    outputs: jax.Array


class VAE(Generator):
    """A generator with a Gaussian latent u. The code is u followed by the row's residual.

    Attributes:
        latent_size: The dimension of u.
        residual: What becomes of the part of a row that the decoder does not explain. "kept"
            carries it into the counterfactual, and conditions on the unaffected columns.
            "resampled" and "dropped" are the papers' ways: they sample u, decode every column,
            and add fresh unit noise or none.
        scale: The standard deviation of continuous columns in the loss. None learns it, and
            √½ gives the plain squared error.
        beta: The weight of the KL term.
        category_loss: "cross_entropy" is the likelihood. "per_level" treats each level as an
            independent bit, and "gumbel_softmax" scores a relaxed sample.
    """

    latent_size: int = 4
    residual: Residual = "kept"
    scale: float | None = None
    beta: float = 1.0
    category_loss: observation.CategoryLoss = "cross_entropy"

    def __post_init__(self) -> None:
        check_choice("residual", self.residual, get_args(Residual))
        check_choice("category_loss", self.category_loss, get_args(observation.CategoryLoss))
        if self.latent_size < 1:
            raise ValueError(f"latent_size must be positive; got {self.latent_size}")
        super().__post_init__()

    def encode(self, x: jax.Array, a: jax.Array, *label: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The mean and log-variance of u. Only a simulator passes a label."""
        raise NotImplementedError

    def decode(self, u: jax.Array, a: jax.Array, context: jax.Array) -> jax.Array:
        """The means and logits of a row, given the unaffected columns if the residual is kept."""
        raise NotImplementedError

    def _run(self, role: str, network: nn.Module, *inputs: jax.Array) -> jax.Array:
        """What the "encoder" or the "decoder" gives, once it is known to have the right shape."""
        size = 2 * self.latent_size if role == "encoder" else self.layout.size
        outputs, wanted = jnp.asarray(network(*inputs)), (*inputs[0].shape[:-1], size)
        if outputs.shape != wanted:
            raise ValueError(
                f"the {role} must give shape {wanted} for an input of shape "
                f"{inputs[0].shape}; got {outputs.shape}"
            )
        return outputs

    def posterior(self, x: jax.Array, a: jax.Array, *label: jax.Array) -> Posterior:
        """What the encoder says of u."""
        mean, log_variance = self.encode(x, a, *label)
        return Posterior(mean, jnp.minimum(log_variance, _MAX_LOG_VARIANCE))

    @nn.compact
    def infer(self, key: jax.Array, x: jax.Array, a: jax.Array, *label: jax.Array) -> Inference:
        """Samples u for a batch, and gives the negative evidence lower bound."""
        latent_key, category_key = jax.random.split(key)
        posterior = self.posterior(x, a, *label)
        u = posterior.sample(latent_key)
        outputs = self.decode(u, a, self._context(x))
        scale: jax.Array | float
        if self.scale is None:
            log_scale = self.param("log_scale", nn.initializers.zeros, (self.layout.size,))
            scale = _MIN_SCALE + jnp.exp(log_scale)
        else:
            scale = self.scale
        errors = observation.reconstruction_loss(
            category_key, self.layout, outputs, x, scale, self.category_loss
        )
        total = jnp.sum(errors * self._modelled) + self.beta * posterior.divergence().sum()
        return Inference(total / len(x), u, outputs)

    def loss(self, key: jax.Array, x: jax.Array, a: jax.Array) -> jax.Array:
        return self.infer(key, x, a).loss

    @property
    def noise_size(self) -> int:
        if self.residual == "kept" and self.layout.moves_continuously:
            return 0
        return self.latent_size + self.layout.size

    @property
    def redraws(self) -> bool:
        return self.residual != "kept"

    def abduct(self, x: jax.Array, a: jax.Array, noise: jax.Array) -> jax.Array:
        posterior = self.posterior(x, a)
        if not self.noise_size:
            return self.explain(self._settle(posterior.mean, x, a), x, a, jnp.full_like(x, 0.5))
        u = posterior.at(jax.scipy.special.ndtri(noise[: self.latent_size]))
        return self.explain(u, x, a, noise[self.latent_size :])

    def explain(self, u: jax.Array, x: jax.Array, a: jax.Array, noise: jax.Array) -> jax.Array:
        """The code of a row whose latent is taken to be `u`."""
        if self.residual == "kept":
            outputs = self.decode(u, a, self._context(x))
            residual = observation.posterior_residual(self.layout, outputs, x, noise)
            residual = jnp.where(self.layout.affected, residual, x)
        elif self.residual == "resampled":
            residual = observation.prior_residual(self.layout, noise, scale=1.0)
        else:
            residual = jnp.zeros_like(x)
        return jnp.concatenate([u, residual], axis=-1)

    def generate(self, code: jax.Array, a: jax.Array) -> jax.Array:
        u, residual = jnp.split(code, [self.latent_size], axis=-1)
        row = observation.emit(self.layout, self.decode(u, a, self._context(residual)), residual)
        return jnp.where(self.layout.affected, row, residual) if self.residual == "kept" else row

    def features(self, code: jax.Array) -> jax.Array:
        return code if self.residual == "kept" else code[: self.latent_size]

    @property
    def _modelled(self) -> np.ndarray:
        """The coordinates that the loss covers."""
        return self.layout.affected | (self.residual != "kept")

    def _context(self, x: jax.Array) -> jax.Array:
        return x[..., ~self.layout.affected & (self.residual == "kept")]

    def _settle(self, u: jax.Array, x: jax.Array, a: jax.Array) -> jax.Array:
        """Finds the u that is the mean encoding of the rows it gives in all groups.

        An encoder alone gives a row and its counterfactual different latents. This fixed point
        is the same from every group, so moving a → b → c equals moving a → c.
        """
        module, params = self.unbind()

        def encode_in(module: VAE, u: jax.Array, group: jax.Array) -> jax.Array:
            code = module.explain(u, x, a, jnp.full_like(x, 0.5))
            return module.encode(module.generate(code, group), group)[0]

        def step(_: int, u: jax.Array) -> jax.Array:
            encodings = jax.vmap(lambda group: module.apply(params, u, group, method=encode_in))
            return (u + jnp.asarray(encodings(jnp.arange(self.num_groups))).mean(axis=0)) / 2

        return jax.lax.fori_loop(0, _SETTLING_STEPS, step, u)


def check_networks(generator: VAE) -> None:
    """Refuses before training a user's own encoder or decoder that is not a plain function."""
    own = {role: getattr(generator, role, None) for role in ("encoder", "decoder")}
    for role, network in own.items():
        if not isinstance(network, nn.Module | None):
            raise TypeError(f"{role} must be an instance of a Flax module; got {network!r}")
    if not any(own.values()):
        return

    def trace(key: jax.Array) -> None:
        x, a = jnp.zeros((2, generator.layout.size)), jnp.arange(2)
        variables = generator.init(key, key, x, a, method="loss")
        if state := sorted(set(variables) - {"params"}):
            raise ValueError(
                f"your networks may hold only parameters, but have {state}: use LayerNorm or "
                "GroupNorm in place of BatchNorm"
            )
        code = generator.apply(
            variables, x[0], a[0], jnp.zeros(generator.noise_size), method="abduct"
        )
        generator.apply(variables, code, a[0], method="generate")

    try:
        jax.eval_shape(trace, jax.random.key(0))
    except InvalidRngError as error:
        raise ValueError("your networks may not draw at random: take out any Dropout") from error
