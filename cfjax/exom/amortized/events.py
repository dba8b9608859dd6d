"""The events that our proposal is trained on.

Each is drawn around a unit so that every unit in it is equally likely to have produced it. The
unit is then a draw from the model given the event, which is the proposal of zero variance.
"""

import jax
import jax.numpy as jnp
import numpy as np

from cfjax.exom import processes
from cfjax.exom.processes import Bernoulli, Pattern
from cfjax.scm import SCM, Box, boxes
from cfjax.scm.structure import Values

# The shares of events that fill their worlds as the paper does; that treat a vector's elements one
# by one; and that have nothing but boxes of the given tolerance.
_FULL, _ELEMENTWISE, _THIN = 0.5, 0.25, 0.5


def around(
    key: jax.Array,
    model: SCM,
    noise: Values,
    worlds: int,
    tolerance: float,
    pool: jax.Array,
    scales: jax.Array,
) -> Box:
    """An event for each unit. `pool` has other units' scalars, whose spreads are `scales`."""
    # All in one call, since each call takes a second to compile.
    draws = jax.random.uniform(key, (16, len(next(iter(noise.values()))), worlds, len(scales)))
    others = pool[(draws[:3, ..., 0] * len(pool)).astype(int)]
    points = processes.outcome_boxes(model, noise, _pattern(model, draws[3:10], others[0]))
    return _surround(points, draws[10:], others[1:], tolerance, scales)


def _pattern(model: SCM, draws: jax.Array, values: jax.Array) -> Pattern:
    """As `Bernoulli`, but often with other rates and fewer worlds."""
    (full, split, force, observe, used), worlds = draws[2:, :, :1, :1], draws.shape[2]
    owners, full = boxes.owners(model), full < _FULL
    whole = draws[:2, ..., np.searchsorted(owners, np.arange(len(model.variables)))]
    chances = jnp.where(split < _ELEMENTWISE, draws[1], whole[1][..., owners])
    least = chances == chances.min(axis=-1, keepdims=True)
    present = full | (np.arange(worlds)[:, None] < used * worlds)
    observed = present & (least | (chances < jnp.where(full, Bernoulli.observe, observe)))
    forced = present & (whole[0] < jnp.where(full, Bernoulli.force, force / 2))
    return Pattern(forced, values, observed & ~forced[..., owners])


def _surround(
    points: Box, draws: jax.Array, cuts: jax.Array, tolerance: float, scales: jax.Array
) -> Box:
    """Turns boxes of no width into boxes, intervals and tails that hold them.

    A box has a width that is independent of the point, and is moved by a uniform share of that.
    Otherwise the axis is cut at one or two places that are independent of the point, and the
    point's cell is kept.
    """
    point, style, (kind, size, offset) = points.low, draws[0, :, :1, :1], draws[1:4]
    # Kinds, by quarters: a box of the tolerance, a wider one, and then a tail or a cell twice.
    kind = jnp.select([style < _THIN, style < 0.8], [0, kind], 0.5 + kind / 2)
    thinnest = jnp.minimum(tolerance, scales / 10)
    width = 2 * jnp.where(kind < 0.25, tolerance, thinnest * (scales / thinnest) ** size)
    first, second = cuts + scales * (2 * draws[4:] - 1)
    cuts = jnp.stack([first, jnp.where(kind < 0.75, second, jnp.inf)])
    below = jnp.maximum(*jnp.where(cuts <= point, cuts, -jnp.inf))
    above = jnp.minimum(*jnp.where(cuts > point, cuts, jnp.inf))
    low = jnp.where(kind < 0.5, point - offset * width, below)
    high = jnp.where(kind < 0.5, point + (1 - offset) * width, above)
    return points._replace(
        low=jnp.where(points.bounded, low, -jnp.inf), high=jnp.where(points.bounded, high, jnp.inf)
    )
