"""What our network sees: of a box, and of a unit whose first coordinates are drawn."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cfjax.exom.amortized import guide
from cfjax.exom.amortized.guide import Guide
from cfjax.exom.box_ghk import Allowed, Pieces
from cfjax.inference.batching.box_program import Template
from cfjax.inference.noise.marginals import Normal
from cfjax.scm import SCM, Box, boxes

# The lengths of what `of_worlds`, `of_guides` and `of_units` give.
PER_SCALAR, PER_COORDINATE, PER_UNIT = 8, 1 + 2 * guide.COUNT, 2 + 4 * guide.COUNT


class Ranges(NamedTuple):
    """Where each scalar lies when nothing is forced."""

    centres: jax.Array
    scales: jax.Array
    least: jax.Array
    most: jax.Array

    def contain(self, model: SCM, box: Box) -> jax.Array:
        """Whether every intervention is in or near these ranges."""
        slack = (self.most - self.least) / 2
        inside = (self.least - slack <= box.values) & (box.values <= self.most + slack)
        return (inside | ~box.forced[:, boxes.owners(model)]).all()


def ranges(scalars: np.ndarray) -> Ranges:
    """From a sample's quantiles, which heavy tails do not upset."""
    least, low, centres, high, most = np.quantile(scalars, [0, 0.16, 0.5, 0.84, 1], axis=0)
    scales = np.select([low < high, least < most], [high - low, most - least], 2) / 2
    return Ranges(*(jnp.asarray(x, float) for x in (centres, scales, least, most)))


def _squash(x: jax.Array) -> jax.Array:
    """Linear near 0, and at most 5 in size."""
    x = jnp.clip(jnp.nan_to_num(x), -1e6, 1e6)
    return x * jax.lax.rsqrt(1 + (x / 5) ** 2)


def of_worlds(form: Template, box: Box, known: Ranges) -> jax.Array:
    """A row for each world. What is written but does not matter to the event is left out."""
    model = form.program.model
    relevant = boxes.relevant(model, box)[:, boxes.owners(model)]
    forced = box.forced[:, boxes.owners(model)] & relevant
    below, above = (x & ~forced for x in (box.low > -np.inf, box.high < np.inf))
    low, high = (jnp.clip(x, known.least, known.most) for x in (box.low, box.high))

    def standard(x: jax.Array, where: jax.Array) -> jax.Array:
        return jnp.where(where, _squash((x - known.centres) / known.scales), 0)

    widths = jnp.log(jnp.clip((box.high - box.low) / known.scales, 1e-5, 1)) / 4
    flags = [relevant, forced, below, above, jnp.where(form.smooth & ~forced, widths, 0)]
    return jnp.hstack([*flags, *map(standard, (box.values, low, high), (forced, below, above))])


def of_guides(guides: Guide, ahead: jax.Array) -> jax.Array:
    """A vector for the whole event."""
    log_scales = jnp.log(guides.scales).ravel() / 3
    return jnp.hstack([_squash(guides.means).ravel(), jnp.nan_to_num(log_scales), ahead])


def of_units(guides: Normal, distances: jax.Array, allowed: Allowed) -> jax.Array:
    """A column for each unit. Its squared Mahalanobis `distances` tell which guide it follows."""
    low = high = jnp.zeros_like(distances[0])
    if isinstance(allowed, Pieces):
        low, high = allowed.starts.min(axis=0), allowed.ends.max(axis=0)
    rows = [low, high, guides.loc, *map(guides.to_normal, (low, high)), jnp.log(1 + distances)]
    return _squash(jnp.vstack(rows)) / 2
