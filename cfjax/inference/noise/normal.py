"""The standard normal law on intervals, accurate far into the tails in float32."""

import math

import jax
import numpy as np

from cfjax._arrays import Array, xp
from cfjax._internals import is_tracing

_LOG_2PI = math.log(2 * math.pi)
_FAR = 12.0  # beyond it Φ nears the smallest float32, and its asymptotic series is good to 1e-6


def log_density(z: jax.Array) -> jax.Array:
    """Gives log φ(z)."""
    return -(z * z + _LOG_2PI) / 2


def cdf(z: jax.Array) -> jax.Array:
    """Φ(z), with full relative precision in the lower tail."""
    return xp.erfc(-z / math.sqrt(2)) / 2


def log_cdf(z: jax.Array) -> jax.Array:
    """Gives log Φ(z), for any z."""
    exponent, factor = _scaled_cdf(z)
    return exponent + xp.log(factor)


def _scaled_cdf(z: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Φ(z) as exp(exponent) · factor, where the factor cannot underflow."""
    return xp.where(z > -_FAR, 0, log_density(z)), xp.where(z > -_FAR, cdf(z), _mills_ratio(z))


def _mills_ratio(z: jax.Array) -> jax.Array:
    r = 1 / (z * z)
    return (1 - r * (1 - 3 * r * (1 - 5 * r))) / abs(z)


@np.errstate(invalid="ignore")  # in the branch that is not taken
def quantile(log_p: jax.Array) -> jax.Array:
    """The inverse of `log_cdf`."""
    far = -xp.sqrt(-2 * log_p)
    for _ in range(3):
        far = -xp.sqrt(2 * (xp.log(_mills_ratio(far)) - log_p) - _LOG_2PI)
    return xp.where((log_p > -(_FAR**2) / 2) | (log_p == -xp.inf), xp.ndtri(xp.exp(log_p)), far)


def log_mass(low: Array, high: Array) -> Array:
    """Gives log P(low < Z < high)."""
    return (_log_mass if is_tracing() else _log_mass.fun)(low, high)


@jax.custom_jvp
def _log_mass(low: jax.Array, high: jax.Array) -> jax.Array:
    """An interval above 0 is mirrored, where Φ is precise."""
    (a, outer), (b, inner) = map(_scaled_cdf, (xp.minimum(low, -high), xp.minimum(high, -low)))
    factor = inner - outer * xp.exp(a - b)
    return xp.where(factor > 0, b + xp.log(factor), -xp.inf)


@_log_mass.defjvp
def _log_mass_jvp(ends: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """Finite everywhere, so that an interval with no mass does not spoil a gradient."""
    result = log_mass(*ends)
    low, high = (xp.exp(xp.fmin(log_density(x) - result, 20)) for x in ends)
    return result, high * tangents[1] - low * tangents[0]


def advance(start: jax.Array, log_mass: jax.Array) -> jax.Array:
    """The z for which P(start < Z < z) is that mass."""
    tail = log_cdf(-abs(start))
    below = xp.logaddexp(tail, log_mass)
    above = tail + xp.log1p(-xp.minimum(xp.exp(log_mass - tail), 1 - 1e-7))
    z = quantile(xp.where(start > 0, above, xp.minimum(below, -1e-7)))
    return xp.where(start > 0, -z, z)
