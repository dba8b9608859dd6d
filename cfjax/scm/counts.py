"""Counts as rising functions of a standard normal z: each gives its law's quantile at Φ(z).

A law is given by its edges: for each count k, the z at which Φ(z) = P(X ≤ k). Small counts add up
their masses. Others use the approximation of Peizer and Pratt (1968), which is good to 1e-5 there
and improves as the count grows, where float32's incomplete beta function gets worse.

Each goes into one named call, which also gives an edge, and a count that no z exceeds. Only an
estimator uses those, so they cost nothing elsewhere.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import betainc, ndtri, xlogy
from jax.typing import ArrayLike

COUNT = "cfjax_count"
_MOST = 2**30 - 1  # the largest count
_NAN = -(2**31)  # the count that stands for NaN
_SMALL, _TERMS = 24, 64  # the counts whose tails are summed, and the masses in those sums
_FAR = 13.0  # Φ of less than its negative is no float32


class _Law(NamedTuple):
    edge: Callable[[jax.Array], jax.Array]
    mean: jax.Array
    variance: jax.Array
    skew: ArrayLike  # the third central moment over the variance
    most: ArrayLike = _MOST


def _quantile(law: _Law, z: jax.Array) -> jax.Array:
    """Gallops away from a guess, and then bisects."""

    def narrow(state: tuple) -> tuple:
        low, high, k, stride = state
        enough = (law.edge(k.astype(z.dtype)) >= z) | (low >= high)
        low, high = jnp.where(enough, low, k + 1), jnp.where(enough, k, high)
        k = jnp.where(enough, k - stride, k + stride)
        k = jnp.where((low <= k) & (k < high), k, (low + high) // 2)
        return low, high, k, jnp.minimum(2 * stride, _MOST)

    guess = law.mean + jnp.sqrt(law.variance) * z + law.skew * (z * z - 1) / 6
    high = jnp.where(law.mean <= 0, 0, law.most).astype(int)
    start = jnp.clip(jnp.nan_to_num(guess).astype(int), 0, jnp.maximum(high - 1, 0))
    state = jnp.zeros_like(high), high, start, jnp.ones_like(high)
    return jax.lax.while_loop(lambda x: (x[0] < x[1]).any(), narrow, state)[0]


def _marked(family: Callable[..., _Law]) -> Callable[..., jax.Array]:
    def call(z: jax.Array, k: jax.Array, *settings: jax.Array) -> tuple[jax.Array, ...]:
        z, settings = jax.lax.stop_gradient((z, settings))
        law = family(*(x.astype(z.dtype) for x in settings))
        edge = jnp.where((k >= law.most) | (law.mean <= 0), jnp.inf, law.edge(k.astype(z.dtype)))
        ceiling = 4 * (law.mean + _FAR * jnp.sqrt(law.variance) + 32 * jnp.abs(law.skew))
        ceiling = jnp.minimum(ceiling, law.most).astype(int)
        count = jnp.where(jnp.isnan(law.mean), _NAN, _quantile(law, z))
        return count, jnp.where(k < 0, -jnp.inf, edge), ceiling

    call.__name__ = COUNT
    named = jax.jit(call)

    def count(z: ArrayLike, *settings: ArrayLike) -> jax.Array:
        z, *rest = jnp.broadcast_arrays(jnp.asarray(z, float), *settings)
        return named(z, jnp.zeros(z.shape, int), *rest)[0]

    return count


def is_nan(values: ArrayLike) -> np.ndarray:
    """Which are NaN, or a count whose law was."""
    return np.isnan(x) if (x := np.asarray(values)).dtype.kind == "f" else x == np.int64(_NAN)


def _summed(k: jax.Array, log_first: jax.Array, slope: jax.Array, top: jax.Array) -> jax.Array:
    """The edge of a small count, where the mass of j + 1 is (top − slope · j) / (j + 1) of j's."""

    def add(j: jax.Array, state: tuple) -> tuple:
        mass, below, above = state
        below, above = below + jnp.where(j <= k, mass, 0), above + jnp.where(j > k, mass, 0)
        return mass * jnp.maximum(top - slope * j, 0) / (j + 1), below, above

    # Half of the first mass is set aside, so that neither it nor the sums leave float32's range.
    half = jnp.exp(log_first / 2)
    _, below, above = jax.lax.fori_loop(0, _TERMS, add, (half, 0 * half, 0 * half), unroll=8)
    lower = below * half < 0.5
    return jnp.where(lower, 1, -1) * ndtri(jnp.where(lower, below, above) * half)


def _g(x: jax.Array) -> jax.Array:
    """(1 − x² + 2x log x) / (1 − x)², by its series near 1."""
    j, gap = np.arange(10, 0, -1), 1 - x
    series = gap * jnp.polyval(jnp.asarray(2 / ((j + 1) * (j + 2)), x.dtype), gap)
    return jnp.where(abs(gap) < 0.3, series, (1 + x) / gap + 2 * x / gap * jnp.log(x) / gap)


@_marked
def _poisson(rate: jax.Array) -> _Law:
    def edge(k: jax.Array) -> jax.Array:
        excess = k - rate + 2 / 3 + 0.02 / (k + 1)
        smooth = excess * jnp.sqrt(jnp.maximum(1 + _g((k + 0.5) / rate), 1e-6) / rate)
        return jnp.where(k < _SMALL, _summed(k, -rate, 0 * rate, rate), smooth)

    return _Law(edge, rate, rate, 1.0)


@_marked
def _binomial(n: jax.Array, p: jax.Array) -> _Law:
    q = 1 - p

    def edge(k: jax.Array) -> jax.Array:
        excess = k - n * p + 2 / 3 - p / 3
        excess += 0.02 * (q / (k + 1) - p / (n - k) + (q - 0.5) / (n + 1))
        spread = 1 + q * _g((k + 0.5) / (n * p)) + p * _g((n - k - 0.5) / (n * q))
        smooth = excess * jnp.sqrt(jnp.maximum(spread, 1e-6) / ((n + 1 / 6) * p * q))
        failures = n - k - 1 < k  # whether those are the smaller count
        few, odds = jnp.minimum(k, n - k - 1), jnp.where(failures, q / p, p / q)
        log_first = jnp.where(failures, xlogy(n, p), n * jnp.log1p(-p))
        summed = jnp.where(failures, -1, 1) * _summed(few, log_first, odds, n * odds)
        return jnp.where(q <= 0, -jnp.inf, jnp.where(few < _SMALL, summed, smooth))

    return _Law(edge, n * p, n * p * q, q - p, n)


@_marked
def negative_binomial(shape: jax.Array, rate: jax.Array) -> _Law:
    """Of z and these: a Poisson count whose mean is drawn from a gamma law."""

    def edge(k: jax.Array) -> jax.Array:
        lower, sides = k < shape / rate, ((shape, k + 1), (k + 1, shape), (rate, 1))
        a, b, x = (jnp.where(lower, first, second) for first, second in sides)
        return jnp.where(lower, 1, -1) * ndtri(betainc(a, b, x / (1 + rate)))

    return _Law(edge, shape / rate, shape / rate * (1 + 1 / rate), 1 + 2 / rate)


def poisson(z: ArrayLike, rate: ArrayLike) -> jax.Array:
    """A Poisson count, from standard normal noise. A unit's count rises with the rate.

    Args:
        z: The noise.
        rate: The mean. One of 0 or less gives 0.

    Returns:
        The quantile at Φ(z). In a process, evidence on it is met without a search.

    Examples:
        >>> import cfjax
        >>> int(cfjax.scm.poisson(0.0, 12.0))
        12
    """
    return _poisson(z, rate)


def binomial(z: ArrayLike, total_count: ArrayLike, probability: ArrayLike) -> jax.Array:
    """A binomial count, from standard normal noise. A unit's count rises with both arguments.

    Args:
        z: The noise.
        total_count: The number of trials.
        probability: The chance of each. One past 0 or 1 counts as that bound.

    Returns:
        The quantile at Φ(z). In a process, evidence on it is met without a search.

    Examples:
        >>> import cfjax
        >>> int(cfjax.scm.binomial(0.0, 100, 0.3))
        30
    """
    return _binomial(z, jnp.maximum(total_count, 0), probability)
