"""The law of one coordinate, given the network's outputs and what the event allows.

A continuous coordinate has a mixture of normals, truncated to the allowed pieces. A discrete one
has its allowed masses reweighted. Both keep a share for the truncated prior, which bounds the
weights and leaves no unit out. Units are in the last axis.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cfjax.exom import box_ghk
from cfjax.exom.amortized import guide
from cfjax.exom.box_ghk import Allowed, Pieces
from cfjax.inference.noise import normal
from cfjax.inference.noise.marginals import Normal
from cfjax.inference.truncation import interval_union

_FREE = (-0.5, 0.5)  # where the components start that do not follow a guide
OUTPUTS = 3 * (guide.COUNT + len(_FREE))
_PRIOR_SHARE, _PRIOR_LOGIT, _LEAST_SCALE = 0.01, -8.0, 1e-5
_LEAST_MASS = 1e-24  # components that have less than this on the pieces give way to the prior


def soft_clip(x: jax.Array, bound: float) -> jax.Array:
    """Linear near 0, and smaller than `bound`."""
    return bound * jnp.tanh(x / bound)


def stored(x: jax.Array) -> jax.Array:
    """The same array. XLA works a formula out again for each use, unless it ends in a division."""
    return x / ~jnp.isnan(x)


class Mixture(NamedTuple):
    """Normal components, which leave the rest of the draws to the prior.

    Sums are Python's, since XLA reduces a short axis several times slower on a CPU.
    """

    pieces: Pieces
    log_mass: jax.Array  # of the prior, on the pieces
    components: Normal
    weights: jax.Array  # of the components' densities, before truncation
    shares: jax.Array  # of the draws

    def log_ratio(self, x: jax.Array) -> jax.Array:
        """The log of its density over the prior's."""
        prior = (1 - sum(self.shares)) * jnp.exp(normal.log_density(x) - self.log_mass)
        laws = map(Normal, *self.components)
        learned = sum(w * _density(law, x) for w, law in zip(self.weights, laws, strict=True))
        return stored(jnp.log(learned + prior) - normal.log_density(x))

    def draw(self, z: jax.Array, chooser: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Positions and their pieces' lengths. A `chooser` is uniform, and 1 picks the prior."""
        chosen = Normal(jnp.zeros_like(z), jnp.ones_like(z))
        for loc, scale, share in zip(*self.components, self.shares, strict=True):
            here, chooser = (chooser >= 0) & (chooser < share), chooser - share
            chosen = Normal(jnp.where(here, loc, chosen.loc), jnp.where(here, scale, chosen.scale))
        x, _, lengths = jax.vmap(interval_union.draw, -1)(
            jax.tree.map(stored, chosen), z, *self.pieces
        )
        return x, lengths


class Levels(NamedTuple):
    """Each field has an entry for each level."""

    log_masses: jax.Array  # of the prior, and −∞ where a level is not allowed
    log_ratios: jax.Array

    def log_ratio(self, x: jax.Array) -> jax.Array:
        """The log of its probability over the prior's."""
        return jnp.take_along_axis(self.log_ratios, box_ghk.level_at(x, len(self[0]))[None], 0)[0]

    def draw(self, z: jax.Array) -> jax.Array:
        """Positions, from standard normals."""
        level, _ = jax.vmap(interval_union.choose, -1)(z, self.log_masses + self.log_ratios)
        return box_ghk.position_of(level, len(self[0]))


def _density(law: Normal, x: jax.Array) -> jax.Array:
    return jnp.exp(normal.log_density(law.to_normal(x))) / law.scale


def _masses(law: Normal, starts: jax.Array, ends: jax.Array) -> jax.Array:
    """As `interval_union.weigh`, without the logs that a far tail needs."""
    low, high = law.to_normal(starts), law.to_normal(ends)
    masses = normal.cdf(jnp.minimum(high, -low)) - normal.cdf(jnp.minimum(low, -high))
    flat = _density(law, (starts + ends) / 2) * (ends - starts)
    thin = (high - low) * (1 + abs(low)) < interval_union.THIN
    return jnp.where(starts < ends, jnp.where(thin, flat, masses), 0)


def read(allowed: Allowed, outputs: jax.Array, guides: Normal) -> tuple:
    """What the network's outputs say: the levels' gains; or components, weights and masses."""
    if not isinstance(allowed, Pieces):
        return (jnp.exp(soft_clip(outputs[: len(allowed)], 8)),)
    logits, locs, log_scales = jnp.split(outputs[:OUTPUTS], 3)
    means = jnp.vstack([guides.loc, np.array(_FREE)[:, None] + jnp.zeros_like(logits[0])])
    units = jnp.pad(guides.scale, ((0, len(_FREE)), (0, 0)), constant_values=1)
    scales = units * jnp.exp(soft_clip(log_scales, 6)) + _LEAST_SCALE
    components = Normal(stored(means + units * locs), stored(scales))
    masses = _masses(components, *(x[:, None] for x in allowed)).sum(axis=0)
    return components, jnp.exp(soft_clip(logits, 8)), masses


def law(allowed: Allowed, reading: tuple, ahead: jax.Array) -> Mixture | Levels:
    """Where it need not look `ahead`, it is the truncated prior."""
    learned = stored(jnp.where(ahead, 1 - _PRIOR_SHARE, 0))
    if not isinstance(allowed, Pieces):
        total, (gains,) = jax.nn.logsumexp(allowed, axis=0), reading
        gains /= (jnp.exp(allowed - total) * gains).sum(axis=0)
        return Levels(allowed, jnp.log(learned * gains + 1 - learned) - total)
    components, weights, masses = reading
    each, _ = interval_union.weigh(Normal(jnp.zeros(()), jnp.ones(())), *allowed)
    log_mass = stored(each[0] if len(each) == 1 else jax.nn.logsumexp(each, axis=0))
    total = sum(weights * masses) + jnp.exp(log_mass + _PRIOR_LOGIT) + _LEAST_MASS
    weights *= learned * jnp.exp(-jnp.log(total))  # a quotient's gradient would overflow
    return Mixture(allowed, log_mass, components, weights, weights * masses)
