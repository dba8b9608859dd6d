"""A Gaussian guess at the noise given an event, which the network then corrects.

Two worlds can pin a variable that neither observes to an interval as thin as their own. A network
cannot place that interval precisely, but Newton's method can: linearise the model, take in the
bounds one at a time by matching moments, and repeat from the result.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cfjax.inference.batching.box_program import Template
from cfjax.inference.noise.marginals import REACH, Normal
from cfjax.scm import Box, boxes

_STARTS = (-0.7, 0.7)  # a guide starts from each, so that an event in two pieces may have both
COUNT, _ROUNDS, _NODES = len(_STARTS), 4, 8
_OUTLIER = 6.0  # a bound further off, in standard deviations, is put down to the linearisation
_LONGEST = 2.5  # the most that a round moves any coordinate
_State = tuple[jax.Array, jax.Array]  # a mean, and a square root of the covariance


class Guide(NamedTuple):
    """A normal law on the coordinates' standard normals, in the order that they are drawn."""

    means: jax.Array
    scales: jax.Array  # each coordinate's standard deviation, given the earlier ones
    slopes: jax.Array  # row i has the regression of coordinate i on the earlier ones

    def conditionals(self, index: jax.Array, positions: jax.Array) -> Normal:
        """Each guide's law for a coordinate of some units, given their earlier ones."""
        offsets = self.means[:, index] - _dot(self.slopes[:, index], self.means)
        means = jnp.nan_to_num(offsets[:, None] + self.slopes[:, index] @ positions)
        return Normal(jnp.clip(means, -REACH, REACH), jnp.fmin(self.scales[:, index, None], 1))


def _dot(a: jax.Array | np.ndarray, b: jax.Array) -> jax.Array:
    """As `a @ b`. On a CPU, a loop of small steps is compiled whole only if it has no `dot`."""
    return (a * b).sum(axis=-1)


def _linearise(form: Template, box: Box, at: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each scalar's value at noise 0, and its slopes.

    An equation is linearised where its parents are within their bounds, wherever `at` puts them.
    """
    space, model = form.space, form.program.model
    places = {node: place for place, node in np.ndenumerate(form.variables)}
    constants = form.constants(box)

    def run(inputs: jax.Array) -> jax.Array:
        def adjust(node: int, value: jax.Array) -> jax.Array:
            if node not in places:
                return value
            world, scalars = places[node][0], boxes.owners(model) == places[node][1]
            low, high = (x[world, scalars].reshape(value.shape) for x in (box.low, box.high))
            if value.dtype.kind != "f":
                return jnp.clip(value, jnp.ceil(low), jnp.floor(high)).astype(value.dtype)
            fixed = jax.lax.stop_gradient(value)
            inside = jnp.clip(fixed, low, high)
            return (inside + (value - fixed) + inputs[-1] * (fixed - inside)).astype(value.dtype)

        noise = space.noise(space.start(jax.random.key(0), inputs[:-1]))
        values = form.program.evaluate(noise, constants, places, adjust=adjust)
        return jnp.concatenate([values[node].astype(float).ravel() for node in places])

    slopes, values = jax.jacfwd(lambda x: (run(x),) * 2, has_aux=True)(jnp.append(at, 0))
    return values + slopes[:, -1] - slopes[:, :-1] @ at, slopes[:, :-1]


def _moments(low: jax.Array, high: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The mean and variance of a standard normal on an interval, by the midpoint rule."""
    nearest = jnp.clip(0, low, high)
    reach = jnp.sqrt(nearest**2 + 12)
    low, high = jnp.maximum(low, -reach), jnp.minimum(high, reach)
    shares = (np.arange(_NODES) + 0.5) / _NODES
    weights = jnp.exp((nearest**2 - (low + shares * (high - low)) ** 2) / 2)
    total, first, second = _dot(shares ** np.arange(3)[:, None], weights)
    mean = first / total
    return low + mean * (high - low), (second / total - mean**2) * (high - low) ** 2


def _absorb(state: _State, bound: tuple) -> tuple[_State, None]:
    """Potter's update, whose square root suits float32."""
    (mean, root), (offset, slopes, low, high) = state, bound
    along, value = _dot(root.T, slopes), offset + _dot(slopes, mean)
    length = jnp.linalg.norm(along)
    scale = jnp.maximum(length, abs(jnp.clip(value, low, high) - value) / _OUTLIER)
    shift, variance = _moments((low - value) / scale, (high - value) / scale)
    trust = (length / scale) ** 2
    shrink = 1 - jnp.sqrt(jnp.clip(1 - trust + trust * variance, 1e-10, 1))
    gain = _dot(root, along) / length
    new = mean + gain * shift * length / scale, root - shrink * jnp.outer(gain, along / length)
    useful = (length > 0) & jnp.isfinite(length + shift + shrink) & (jnp.fmin(-low, high) < np.inf)
    return (jnp.where(useful, new[0], mean), jnp.where(useful, new[1], root)), None


def find(form: Template, box: Box) -> Guide:
    """`COUNT` guides for one box. They know nothing of discrete variables but their bounds."""
    return jax.vmap(functools.partial(_find, form, box))(jnp.array(_STARTS))


def _find(form: Template, box: Box, start: jax.Array) -> Guide:
    size, (rows,) = len(form.space.coordinates), np.nonzero(np.tile(form.smooth, len(box.low)))
    prior = (jnp.zeros(size), jnp.eye(size))
    low, high = box.low.ravel()[rows], box.high.ravel()[rows]
    order = jnp.argsort(high - low)  # a wide bound can be weighed only once the thin ones are in

    def improve(_: int, state: _State) -> _State:
        offsets, slopes = (x[rows][order] for x in _linearise(form, box, state[0]))
        bounds = offsets, slopes, low[order], high[order]
        mean, root = jax.lax.scan(_absorb, prior, bounds)[0]
        step = mean - state[0]
        return state[0] + step / jnp.maximum(1, abs(step).max() / _LONGEST), root

    def factor(rows: jax.Array, index: jax.Array) -> tuple[jax.Array, tuple]:
        """Gram and Schmidt on the root's rows, which does the same to an identity beside them."""
        scale = jnp.maximum(jnp.linalg.norm(rows[index, :size]), 1e-6)
        slopes = _dot(rows[:, :size], rows[index, :size]) / scale**2
        return rows - jnp.outer(slopes, rows[index]), (scale, rows[index, size:])

    if not len(rows):
        return Guide(prior[0], jnp.ones(size), jnp.zeros((size, size)))
    means, root = jax.lax.fori_loop(0, _ROUNDS, improve, (prior[0] + start, prior[1]))
    _, (scales, residuals) = jax.lax.scan(factor, jnp.hstack([root, prior[1]]), jnp.arange(size))
    return Guide(means, scales, -jnp.tril(residuals, -1))
