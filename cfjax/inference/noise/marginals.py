"""One scalar of noise, as an increasing function of a standard normal.

Each class holds arrays with a leading axis of coordinates, and its methods are for one of them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtri

from cfjax.inference.noise import normal

REACH = 13.0  # tables and searches stop at this many standard deviations, or 6e-39 of the mass
MOST_LEVELS = 256  # a discrete coordinate with more is adapted, and not truncated
Pair = tuple[jax.Array, jax.Array]


class Normal(NamedTuple):
    """A normal law."""

    loc: jax.Array
    scale: jax.Array

    def bounds(self) -> Pair:
        return self.loc - jnp.inf, self.loc + jnp.inf

    def from_normal(self, z: jax.Array) -> jax.Array:
        return self.loc + self.scale * z

    def to_normal(self, u: jax.Array) -> jax.Array:
        return (u - self.loc) / self.scale

    def log_density(self, u: jax.Array) -> jax.Array:
        return normal.log_density(self.to_normal(u)) - jnp.log(self.scale)


class Uniform(NamedTuple):
    """A uniform law."""

    low: jax.Array
    high: jax.Array

    def bounds(self) -> Pair:
        return self.low, self.high

    def from_normal(self, z: jax.Array) -> jax.Array:
        gap = (self.high - self.low) * normal.cdf(-jnp.minimum(abs(z), REACH - 0.1))
        below = jnp.minimum(self.high - gap, jnp.nextafter(*jax.lax.stop_gradient(self[::-1])))
        return jnp.where(z < 0, self.low + gap, below)

    def to_normal(self, u: jax.Array) -> jax.Array:
        below, above = u - self.low, self.high - u
        z = ndtri(jnp.maximum(jnp.minimum(below, above), 0) / (self.high - self.low))
        return jnp.where(below < above, z, -z)

    def log_density(self, u: jax.Array) -> jax.Array:
        return jnp.zeros_like(u) - jnp.log(self.high - self.low)


class Table(NamedTuple):
    """Any other continuous law, by its quantiles."""

    values: jax.Array
    normals: jax.Array
    log_densities: jax.Array

    def bounds(self) -> Pair:
        return self.values[0], self.values[-1]

    def from_normal(self, z: jax.Array) -> jax.Array:
        low, high = self.bounds()
        return jnp.minimum(_interpolate(z, self.normals, self.values), jnp.nextafter(high, low))

    def to_normal(self, u: jax.Array) -> jax.Array:
        """Near a pole many knots round to the upper bound, and all their mass lies below it."""
        inside = _interpolate(u, self.values, self.normals)
        return jnp.where(u < self.values[-1], inside, self.normals[-1])

    def log_density(self, u: jax.Array) -> jax.Array:
        return _interpolate(u, self.values, self.log_densities)


class Discrete(NamedTuple):
    """A discrete law. `edges` are the standard normal's values where one level gives way."""

    values: jax.Array
    log_masses: jax.Array
    edges: jax.Array

    def bounds(self) -> Pair:
        return self.values.min(), self.values.max()

    def from_normal(self, z: jax.Array) -> jax.Array:
        return self.values[jnp.searchsorted(self.edges, z)]


Continuous = Normal | Uniform | Table
Marginal = Continuous | Discrete


def spread(marginal: Continuous) -> jax.Array:
    """About one standard deviation, but finite for every law."""
    return marginal.from_normal(jnp.array(0.5)) - marginal.from_normal(jnp.array(-0.5))


def _interpolate(x: jax.Array, knots: jax.Array, values: jax.Array) -> jax.Array:
    """As `jnp.interp`, which takes knots less than 1e-14 apart for equal."""
    knots, values = jnp.asarray(knots), jnp.asarray(values)
    right = jnp.clip(jnp.searchsorted(knots, x), 1, len(knots) - 1)
    share = jnp.nan_to_num((x - knots[right - 1]) / (knots[right] - knots[right - 1]))
    return values[right - 1] + jnp.clip(share, 0, 1) * (values[right] - values[right - 1])
