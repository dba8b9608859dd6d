"""The law of one coordinate, given the network's outputs and what the event allows.

A continuous coordinate has a mixture of normals, truncated to the allowed pieces. A discrete one
has its allowed masses reweighted. Both keep a share for the truncated prior, which bounds the
weights and leaves no unit out. Units are in the last axis.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cfjax.exom import box_ghk
from cfjax.exom.amortized import guide
from cfjax.inference.noise import normal
from cfjax.inference.noise.marginals import Normal
from cfjax.inference.truncation import interval_union

_FREE = (-0.5, 0.5)  # where the components start that do not follow a guide
OUTPUTS = 3 * (guide.COUNT + len(_FREE))
_PRIOR_SHARE, _LEAST_SCALE = 0.01, 1e-5


def soft_clip(x: jax.Array, bound: float) -> jax.Array:
    """Linear near 0, and smaller than `bound`."""
    return bound * jnp.tanh(x / bound)


def _log_sum(terms: jax.Array) -> jax.Array:
    """As `logsumexp` over the first axis, which XLA runs several times slower on a CPU."""
    top = jax.lax.stop_gradient(functools.reduce(jnp.maximum, terms, jnp.array(-1e30)))
    return top + jnp.log(sum(jnp.exp(terms - top)))


class Mixture(NamedTuple):
    """Each field but the last has an entry for each component. The first is the prior."""

    components: Normal
    log_masses: jax.Array  # on the pieces
    shares: jax.Array  # of the draws
    allowed: jax.Array

    def log_ratio(self, x: jax.Array) -> jax.Array:
        """The log of its density over the prior's."""
        # A component far from the pieces has no draws, and its terms have no digits left.
        used = self.shares > 1e-12
        terms = self.components.log_density(x) - self.log_masses
        terms += jnp.log(jnp.where(used, self.shares, 1))
        return _log_sum(jnp.where(used, terms, -jnp.inf)) - normal.log_density(x)

    def draw(self, z: jax.Array, chooser: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Positions and their pieces' lengths, from standard normals and uniform numbers."""
        locs, scales = self.components
        loc, scale, total = locs[0], scales[0], self.shares[0]
        for index, share in enumerate(self.shares[1:], 1):
            later = (chooser >= total) & (share > 1e-12)
            loc, scale = jnp.where(later, locs[index], loc), jnp.where(later, scales[index], scale)
            total += share
        x, _, lengths = jax.vmap(interval_union.draw, -1)(Normal(loc, scale), z, *self.allowed)
        return x, lengths


class Levels(NamedTuple):
    """Each field has an entry for each level."""

    log_masses: jax.Array  # of the prior, and −∞ where a level is not allowed
    log_ratios: jax.Array

    def log_ratio(self, x: jax.Array) -> jax.Array:
        """The log of its probability over the prior's."""
        return jnp.take_along_axis(self.log_ratios, box_ghk.level_at(x, len(self[0]))[None], 0)[0]

    def draw(self, z: jax.Array, chooser: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Positions, from standard normals."""
        level, _ = jax.vmap(interval_union.choose, -1)(z, self.log_masses + self.log_ratios)
        return box_ghk.position_of(level, len(self[0])), jnp.ones_like(z)


def law(
    allowed: jax.Array, outputs: jax.Array, anchors: jax.Array, steer: jax.Array
) -> Mixture | Levels:
    """Where `steer` is False, it is the truncated prior."""
    learned = jnp.where(steer, 1 - _PRIOR_SHARE, 0)
    if allowed.ndim == 2:
        total = jax.nn.logsumexp(allowed, axis=0)
        gains = jnp.exp(soft_clip(outputs[: len(allowed)], 8))
        gains /= (jnp.exp(allowed - total) * gains).sum(axis=0)
        return Levels(allowed, jnp.log(learned * gains + 1 - learned) - total)

    def with_prior(first: float, rest: jax.Array) -> jax.Array:
        return jnp.pad(rest, ((1, 0), (0, 0)), constant_values=first)

    logits, locs, log_scales = jnp.split(outputs[:OUTPUTS], 3)
    free = np.array([_FREE, np.ones(len(_FREE))])[..., None] + jnp.zeros_like(logits[0])
    means, units = jnp.concatenate([anchors, free], axis=1)
    scales = units * jnp.exp(soft_clip(log_scales, 6)) + _LEAST_SCALE
    components = Normal(with_prior(0, means + units * locs), with_prior(1, scales))
    each = interval_union.weigh(components, *allowed[:, :, None])[0]
    log_masses = each[0] if len(each) == 1 else _log_sum(jnp.maximum(each, -1e30))
    logits = with_prior(-8, soft_clip(logits, 8)) + log_masses
    shares = learned * jnp.exp(logits - _log_sum(logits))
    shares += (1 - learned) * (np.arange(len(shares)) == 0)[:, None]
    return Mixture(components, log_masses, shares, allowed)
