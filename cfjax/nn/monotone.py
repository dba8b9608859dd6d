"""Rising maps of one number, and the probability of an interval under a logistic law.

The piecewise linear map and the skew also run in NumPy.
"""

import jax
import jax.numpy as jnp
import numpy as np

from cfjax._arrays import Array, module_of


def segment(x: Array, knots: Array) -> Array:
    """The index of the segment that x is in, or is nearest to. The knots lie in the last axis."""
    if isinstance(x, np.ndarray) and isinstance(knots, np.ndarray) and knots.ndim == 1:
        return knots[1:-1].searchsorted(x, "right")
    return (x[..., None] >= knots[..., 1:-1]).sum(axis=-1)


def ends(points: Array, index: Array) -> tuple[Array, Array]:
    """The points at the two ends of a segment."""
    points = points[(None,) * (index.ndim + 1 - points.ndim)]
    places = index[..., None] + np.arange(2)
    if module_of(points, index) is np:
        pair: Array = np.take_along_axis(points, places, axis=-1)
    else:  # clipping spares a check of the bounds
        pair = jnp.take_along_axis(points, places, axis=-1, mode="clip")
    return pair[..., 0], pair[..., 1]


def interpolate(x: Array, knots: Array, heights: Array) -> Array:
    """The piecewise linear map through rising points, which goes on straight beyond them.

    Swapping `knots` and `heights` inverts it.
    """
    if (
        all(isinstance(v, np.ndarray) for v in (x, knots, heights))
        and knots.ndim == 1 == heights.ndim
    ):
        first, last = (heights[[1, -1]] - heights[[0, -2]]) / (knots[[1, -1]] - knots[[0, -2]])
        below, beyond = np.minimum(x - knots[0], 0), np.maximum(x - knots[-1], 0)
        return np.interp(x, knots, heights) + first * below + last * beyond
    index = segment(x, knots)
    (left, right), (low, high) = ends(knots, index), ends(heights, index)
    return low + (x - left) * ((high - low) / (right - left))


def skew(x: Array, power: Array, tilt: Array) -> tuple[Array, Array]:
    """sinh(power·arsinh(x) + tilt) (Jones and Pewsey, 2009), and the log of its slope."""
    xp = module_of(x, power, tilt)
    radius = xp.sqrt(1 + x**2)
    arsinh = xp.where(x < 0, -1, 1) * xp.log(xp.where(x < 0, -x, x) + radius)
    up = xp.exp(xp.clip(power * arsinh + tilt, -30, 30))
    return (up - 1 / up) / 2, xp.log((up + 1 / up) / 2 * power / radius)


def unskew(z: Array, power: Array, tilt: Array) -> Array:
    """The inverse of `skew`."""
    xp = module_of(z, power, tilt)
    return xp.sinh((xp.arcsinh(z) - tilt) / power)


def log_mass(low: jax.Array, high: jax.Array) -> jax.Array:
    """log(σ(high) − σ(low)), accurate in both tails."""
    gap = jnp.maximum(high - low, 1e-6)
    return jax.nn.log_sigmoid(high) + jax.nn.log_sigmoid(-low) + jnp.log(-jnp.expm1(-gap))


def within(low: jax.Array, high: jax.Array, share: jax.Array) -> jax.Array:
    """The point that has this share of the interval's logistic mass below it."""

    def log_below(low: jax.Array, high: jax.Array) -> jax.Array:
        return jnp.logaddexp(
            jnp.log1p(-share) + jax.nn.log_sigmoid(low), jnp.log(share) + jax.nn.log_sigmoid(high)
        )

    return log_below(low, high) - log_below(-low, -high)


def bend(x: jax.Array, slopes: jax.Array, reach: float) -> tuple[jax.Array, jax.Array]:
    """A rising map through 0, and the log of its slope.

    The slope is linear between knots spread evenly over ±`reach`, and constant beyond. The last
    axis of `slopes` holds it at an odd number of knots.
    """
    step = 2 * reach / (slopes.shape[-1] - 1)
    starts, rises = -reach + step * np.arange(slopes.shape[-1] - 1), jnp.diff(slopes)
    shares, before = jnp.clip((x[..., None] - starts) / step, 0, 1), starts < -step / 2
    areas = slopes[..., :-1] * (shares - before) + rises * (shares**2 - before) / 2
    slope = slopes[..., 0] + jnp.sum(rises * shares, axis=-1)
    return step * areas.sum(axis=-1) + slope * (x - jnp.clip(x, -reach, reach)), jnp.log(slope)


def unbend(y: jax.Array, slopes: jax.Array, reach: float) -> jax.Array:
    """The inverse of `bend`, for one number."""
    count = len(slopes) - 1
    step, left, right = 2 * reach / count, slopes[:-1], slopes[1:]
    areas, before = step * (left + right) / 2, np.arange(count) < count // 2
    below = jnp.sum((np.tri(count, k=-1) - before) * areas, axis=-1)
    # Each segment's share of the rise. The outer ones go on beyond their ends.
    first, last = np.eye(count, dtype=bool)[[0, -1]]
    rises = jnp.clip(y - below, 0, areas)
    slope = jnp.sqrt(jnp.maximum(left**2 + 2 * rises * (right - left) / step, 1e-12))
    beyond = jnp.where(jnp.where(y < below, first, last), y - below - rises, 0)
    return jnp.sum(2 * rises / (left + slope) + beyond / slope - step * before)
