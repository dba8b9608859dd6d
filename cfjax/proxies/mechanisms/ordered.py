"""A regression for a number: in suitable units, it is a location plus a scale times its noise."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from cfjax._arrays import Array, module_of
from cfjax.nn.monotone import interpolate, segment
from cfjax.proxies.mechanisms.base import Causes, Score, above, between, place
from cfjax.proxies.mechanisms.basis import Basis
from cfjax.proxies.mechanisms.labels import to_logistic, to_normal
from cfjax.scm.invertible import rising

SCORES = np.linspace(-6, 6, 97)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ordered:
    """The height of a cell is location + scale · noise, where the noise rises with a normal u.

    Attributes:
        basis: The terms.
        weights: Those of the location, and of the scale's logarithm.
        limits: The least and the greatest logarithm of the scale.
        noise: Its value where u is at each of `SCORES`.
        knots, heights: The units, as a broken line from numbers to heights. If there is one
            height fewer, the knots are the only numbers, and the heights are the cuts between them.
        marks, warps: Values of u, and for each the weights of the features by which the chance
            of lying below it changes. Those are 0 in a fit, but not in its correction and error.
    """

    basis: Basis
    weights: Array
    limits: Array
    noise: Array
    knots: Array
    heights: Array
    marks: Array
    warps: Array

    @property
    def is_discrete(self) -> bool:
        return len(self.heights) < len(self.knots)

    def heads(self, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The location and the scale of some rows."""
        location, spread = (own @ terms for own in self.weights)  # which is quicker than at once
        return location, np.exp(spread.clip(*self.limits))

    def __call__(self, causes: Causes, u: jax.Array) -> jax.Array:
        """One unit's number."""
        location, spread = self.basis.weigh(self.weights, features := self.basis.features(causes))
        masses = jnp.diff(jax.nn.sigmoid(to_logistic(self.marks)), prepend=0, append=1)
        changed = masses + jnp.diff(jnp.pad(features @ self.warps.T, 1))
        changed = jnp.maximum(changed, 0.01 * masses)
        warped = rising(_warp, lambda u, x: _warp(u, x[::-1]), u, (changed / changed.sum(), masses))
        scale = jnp.exp(jnp.clip(spread, *self.limits))
        height = rising(_height, _normal, warped, (location, scale, self.noise))
        if self.is_discrete:
            return self.knots[above(height, self.heights)]
        return _line(height, self.heights, self.knots)

    def number(self, height: np.ndarray) -> np.ndarray:
        """The cells at some heights."""
        if self.is_discrete:
            return self.knots[above(height, self.heights)]
        return interpolate(height, self.heights, self.knots)

    def interval(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The heights that give each discrete cell."""
        cuts, level = np.r_[-1e9, self.heights, 1e9], place(x, self.knots)
        return cuts[level], cuts[level + 1]

    def abduct(self, terms: np.ndarray, x: np.ndarray, uniform: np.ndarray) -> tuple[Array, ...]:
        """The normals behind some cells, and the cells' log-likelihoods."""
        own = *self.heads(terms), self.noise
        if self.is_discrete:
            low, high = (_normal(end, own) for end in self.interval(x))
            return between(low, high, uniform[:, 0])
        u = _normal(interpolate(x, self.knots, self.heights), own)
        stretch = (np.diff(self.heights) / np.diff(self.knots))[segment(x, self.knots)] / own[1]
        stretch *= (np.diff(SCORES) / np.diff(self.noise))[segment(u, SCORES)]
        return u, np.log(stretch) - (u**2 + np.log(2 * np.pi)) / 2

    def score(self, causes: Causes, x: np.ndarray, uniform: np.ndarray) -> Score:
        u, log_likelihood = self.abduct(self.basis(causes, x.shape), x, uniform)
        return Score(log_likelihood, special.ndtr(u)[:, None])

    def draw(self, causes: Causes, uniform: np.ndarray) -> np.ndarray:
        return self._generate(causes, special.ndtri(uniform[:, 0]))

    def move(
        self, before: Causes, after: Causes, x: np.ndarray, uniform: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        terms = self.basis(before, x.shape)
        if self.is_discrete:
            u, _ = self.abduct(terms, x, uniform)
        else:
            u = _normal(interpolate(x, self.knots, self.heights), (*self.heads(terms), self.noise))
        return self._generate(after, u), u[:, None]

    def _generate(self, causes: Causes, u: np.ndarray) -> np.ndarray:
        return self.number(_height(u, (*self.heads(self.basis(causes, u.shape)), self.noise)))


def _warp(u: jax.Array, masses: tuple[jax.Array, jax.Array]) -> jax.Array:
    """From bins with the first masses to bins with the second. Each tail keeps its precision."""
    z, sums = (
        to_logistic(inside := jnp.clip(u, -10, 10)),
        np.tri(len(masses[0]) + 1, len(masses[0]), -1),
    )
    below = interpolate(jax.nn.sigmoid(z), *(x @ sums.T for x in masses))
    beyond = interpolate(jax.nn.sigmoid(-z), *(x[::-1] @ sums.T for x in masses))
    return to_normal(jnp.log(below) - jnp.log(beyond)) + (u - inside)


def _line(x: jax.Array, knots: jax.Array, heights: jax.Array) -> jax.Array:
    forward, back = (
        (lambda x, line: interpolate(x, *line)),
        (lambda y, line: interpolate(y, *line[::-1])),
    )
    return rising(forward, back, x, (knots, heights))


def _height(u: Array, own: tuple[Array, ...]) -> Array:
    location, scale, noise = own
    return location + scale * interpolate(u, module_of(u, own).asarray(SCORES), noise)


def _normal(height: Array, own: tuple[Array, ...]) -> Array:
    location, scale, noise = own
    return interpolate((height - location) / scale, noise, module_of(height, own).asarray(SCORES))
