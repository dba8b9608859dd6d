"""How an ordered column follows from its location, its scale and the individual's noise.

The noise is z = g((h(x) − location) / scale), and is logistic. h is a learned change of units, such
as a logarithm. g is a learned skew, and then a bend, if `slopes` are given for one. A column in
steps reveals only an interval of z.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from scipy.special import ndtr, ndtri

from cfjax._arrays import Array, module_of
from cfjax.nn import monotone
from cfjax.nn.masked import lasso
from cfjax.tables import Column

SCALE, REACH = 0.6, 6  # the scale at a spread of 0, and how far its logarithm can move
_SEGMENTS, _SCORE, _WAVES = 32, 3.2, 10
_BENT = 6.0  # the noise is bent within this distance of 0
_MOST_SORTED = 50_000  # rows; XLA sorts slowly on a CPU
_FAR = 50.0  # stands for infinity
_INSIDE = 1e-3  # keeps a value off the edges of its step


class Curves(NamedTuple):
    """h and g for some columns.

    Attributes:
        knots: Of shape (columns, points).
        last: The index of each column's top step, or a negative number if it is smooth.
        heights: h at the knots, of shape (columns, groups, points).
        shapes: The power and the tilt of g, of shape (columns, groups, 2).
    """

    knots: Array
    last: Array
    heights: Array
    shapes: Array

    def take(self, columns: ArrayLike) -> "Curves":
        """The curves of one column, or of some."""
        return jax.tree.map(lambda leaf: leaf[columns], self)


class Units(nn.Module):
    """The curves of ordered columns. The groups share one, from which each may depart."""

    columns: tuple[Column, ...]
    num_groups: int

    def setup(self) -> None:
        shape = (len(self.columns), 1 + self.num_groups, 2 + self._segments)
        self.weights = self.param("weights", nn.initializers.zeros, shape)

    @property
    def _segments(self) -> int:
        return max([_SEGMENTS, *(len(column.edges) - 1 for column in self.columns)])

    @property
    def stepped(self) -> np.ndarray:
        """A mask of the columns that are in steps."""
        return np.array([bool(column.edges) for column in self.columns], bool)

    def place_knots(self, x: jax.Array) -> jax.Array:
        """Quantiles of the rows `x`; or the edges of the steps, continued to the same length."""
        if len(x) > _MOST_SORTED:
            x = x[np.random.default_rng(0).choice(len(x), _MOST_SORTED, replace=False)]
        scores = _scores(self._segments + 1)
        edges = np.zeros((len(self.columns), len(scores)))
        for i in np.flatnonzero(self.stepped):
            own = self.columns[i].edges
            edges[i] = np.r_[own, own[-1] + np.arange(1, len(scores) - len(own) + 1)]
        known = scores.clip(ndtri(0.5 / len(x)), -ndtri(0.5 / len(x)))  # beyond, there are no rows
        quantiles = jnp.quantile(x, ndtr(known), axis=0).T + 0.3 * (scores - known) + 1e-4 * scores
        return jnp.where(self.stepped[:, None], edges, quantiles)

    def curves(self, knots: jax.Array, free: ArrayLike = True) -> Curves:
        """The curves over these knots. A smooth column that is not `free` keeps its own units."""
        # The log-slopes of h are free for steps, and otherwise a trend plus ever fainter waves.
        place, count = np.linspace(-1, 1, self._segments), np.arange(1, self._segments)[:, None]
        waves = np.cos((count + 1) * np.pi * (place + 1) / 2) / count * (count < _WAVES)
        weights = self.weights[:, :1] + self.weights[:, 1:]
        stepped, slopes = self.stepped[:, None, None], weights[..., 2:]
        smooth = slopes @ np.vstack([2 * place, waves]) * jnp.reshape(free, (-1, 1, 1))
        log_slopes = jnp.where(stepped, 3 * slopes, smooth)
        below = np.tri(self._segments + 1, self._segments, -1).T
        heights = (jnp.diff(knots)[:, None] * jnp.exp(log_slopes)) @ below

        # Standardising h leaves location and scale to the network.
        scores = jnp.where(stepped, knots[:, None], _scores(knots.shape[-1]))
        mass = jax.nn.softmax(-(scores**2) / 2)
        heights -= jnp.sum(mass * heights, axis=-1, keepdims=True)
        heights /= jnp.sqrt(jnp.sum(mass * heights**2, axis=-1, keepdims=True))
        power = 1.3 * jnp.exp(jnp.tanh(weights[..., 0]))  # 1.3 makes the noise about normal
        last = jnp.array([len(column.edges) - 2 for column in self.columns], int)
        return Curves(knots, last, heights, jnp.stack([power, weights[..., 1]], axis=-1))

    def penalty(self, stderr: jax.Array) -> jax.Array:
        """The cost of the groups' departures, and of changing a smooth column's units."""
        own = jnp.sum(self.weights[:, 1:] ** 2, axis=(1, 2))
        shared = self.weights[:, 0] ** 2 * ~self.stepped[:, None]
        return (
            lasso(own, stderr, np.where(self.stepped, 5, 15), 5)
            + lasso(shared[:, 2], stderr, 2, 3)
            + lasso(shared[:, 3:].sum(axis=-1), stderr, 5, 5)
        )


def inputs(curves: Curves, x: Array) -> tuple[Array, Array]:
    """What a network sees: x and its normal score, or the middle and the rank of its step."""
    xp = module_of(curves, x)
    index, rise = monotone.segment(x, curves.knots), 2 * _SCORE / (curves.knots.shape[-1] - 1)
    left, right = monotone.ends(curves.knots, index)
    score = (index + xp.clip((x - left) / (right - left), 0, 1)) * rise - _SCORE
    smooth = curves.last < 0
    return (
        xp.where(smooth, xp.clip(x, -_FAR, _FAR), (left + right) / 2),
        xp.where(smooth, score, index * rise),
    )


def noise(
    curves: Curves,
    stepped: bool,
    x: jax.Array,
    a: ArrayLike,
    location: jax.Array,
    spread: jax.Array,
    slopes: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The noise behind x, and its log-likelihood, for columns all smooth or all in steps."""
    index, width = monotone.segment(x, curves.knots), scale(spread)
    left, right = monotone.ends(curves.knots, index)
    groups, points = curves.heights.shape[1:]
    low, high = monotone.ends(
        curves.heights.reshape(-1, groups * points), jnp.expand_dims(a, -1) * points + index
    )
    shape = jnp.einsum("...g,cgs->s...c", jax.nn.one_hot(a, groups), curves.shapes)
    share = (x - left) / (right - left)
    low, high = (low - location) / width, (high - location) / width
    if stepped:
        low, high = _interval(low, high, shape, slopes, index, curves.last)
        z = monotone.within(low, high, jnp.clip(share, _INSIDE, 1 - _INSIDE))
        return z, monotone.log_mass(low, high)
    z, log_slope = _shaped(low + share * (high - low), shape, slopes)
    log_density = -abs(z) - 2 * jnp.log(1 + jnp.exp(-abs(z)))
    return z, log_density + log_slope + jnp.log((high - low) / (right - left) + 1e-9)


def value(
    curve: Curves,
    stepped: bool,
    z: jax.Array,
    a: ArrayLike,
    location: jax.Array,
    spread: jax.Array,
    slopes: jax.Array | None = None,
) -> jax.Array:
    """The inverse of `noise`, for one column of one row."""
    heights, shape = (curve.heights[a] - location) / scale(spread), curve.shapes[a]
    height = monotone.unskew(z if slopes is None else monotone.unbend(z, slopes, _BENT), *shape)
    if not stepped:
        return monotone.interpolate(height, heights, curve.knots)
    index = jnp.minimum(monotone.segment(height, heights), curve.last)
    low, high = _interval(*monotone.ends(heights, index), shape, slopes, index, curve.last)
    share = jnp.exp(monotone.log_mass(low, z) - monotone.log_mass(low, high))
    left, right = monotone.ends(curve.knots, index)
    return left + jnp.clip(share, _INSIDE, 1 - _INSIDE) * (right - left)


def _scores(points: int) -> np.ndarray:
    return np.linspace(-_SCORE, _SCORE, points)


def scale(spread: Array) -> Array:
    """The scale that a network's second head stands for."""
    xp = module_of(spread)
    return SCALE * xp.exp(REACH * xp.tanh(spread / REACH))


def _shaped(
    x: jax.Array, shape: jax.Array, slopes: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """g(x), and the log of its slope."""
    z, log_slope = monotone.skew(x, *shape)
    if slopes is None:
        return z, log_slope
    z, more = monotone.bend(z, slopes, _BENT)
    return z, log_slope + more


def _interval(
    low: jax.Array,
    high: jax.Array,
    shape: jax.Array,
    slopes: jax.Array | None,
    index: jax.Array,
    last: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The noise that gives a step. The lowest and the highest step have no outer end."""
    low, high = _shaped(jnp.stack([low, high]), shape, slopes)[0]
    bottom, top = jnp.minimum(high, 0) - _FAR, jnp.maximum(low, 0) + _FAR
    return jnp.where(index == 0, bottom, low), jnp.where(index >= last, top, high)
