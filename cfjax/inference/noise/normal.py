"""The standard normal law on intervals, accurate far into the tails in float32."""

import math

import jax
import jax.numpy as jnp
from jax.scipy.special import erfc, ndtri

_LOG_2PI = math.log(2 * math.pi)
_FAR = 12.0  # beyond it Φ nears the smallest float32, and its asymptotic series is good to 1e-6


def log_density(z: jax.Array) -> jax.Array:
    """Gives log φ(z)."""
    return -(z * z + _LOG_2PI) / 2


def cdf(z: jax.Array) -> jax.Array:
    """Φ(z), with full relative precision in the lower tail."""
    return erfc(-z / math.sqrt(2)) / 2


def log_cdf(z: jax.Array) -> jax.Array:
    """Gives log Φ(z), for any z."""
    exponent, factor = _scaled_cdf(z)
    return exponent + jnp.log(factor)


def _scaled_cdf(z: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Φ(z) as exp(exponent) · factor, where the factor cannot underflow."""
    return jnp.where(z > -_FAR, 0, log_density(z)), jnp.where(z > -_FAR, cdf(z), _mills_ratio(z))


def _mills_ratio(z: jax.Array) -> jax.Array:
    r = 1 / (z * z)
    return (1 - r * (1 - 3 * r * (1 - 5 * r))) / abs(z)


def _quantile(log_p: jax.Array) -> jax.Array:
    far = -jnp.sqrt(-2 * log_p)
    for _ in range(3):
        far = -jnp.sqrt(2 * (jnp.log(_mills_ratio(far)) - log_p) - _LOG_2PI)
    return jnp.where(log_p > -(_FAR**2) / 2, ndtri(jnp.exp(log_p)), far)


@jax.custom_jvp
def log_mass(low: jax.Array, high: jax.Array) -> jax.Array:
    """Gives log P(low < Z < high). An interval above 0 is mirrored, where Φ is precise."""
    (a, outer), (b, inner) = map(_scaled_cdf, (jnp.minimum(low, -high), jnp.minimum(high, -low)))
    factor = inner - outer * jnp.exp(a - b)
    return jnp.where(factor > 0, b + jnp.log(factor), -jnp.inf)


@log_mass.defjvp
def _log_mass_jvp(ends: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """Finite everywhere, so that an interval with no mass does not spoil a gradient."""
    result = log_mass(*ends)
    low, high = (jnp.exp(jnp.fmin(log_density(x) - result, 20)) for x in ends)
    return result, high * tangents[1] - low * tangents[0]


def advance(start: jax.Array, log_mass: jax.Array) -> jax.Array:
    """The z for which P(start < Z < z) is that mass."""
    tail = log_cdf(-abs(start))
    below = jnp.logaddexp(tail, log_mass)
    above = tail + jnp.log1p(-jnp.minimum(jnp.exp(log_mass - tail), 1 - 1e-7))
    z = _quantile(jnp.where(start > 0, above, jnp.minimum(below, -1e-7)))
    return jnp.where(start > 0, -z, z)
