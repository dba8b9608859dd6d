"""Tabulates a numpyro law from its `log_prob`, in float64 unless its parameters are traced.

numpyro's `icdf` is missing for many laws, and in float32 none reaches an upper tail below 1e-7.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import Distribution, biject_to
from scipy.special import logsumexp

from cfjax._arrays import Array, xp
from cfjax._checks import is_traced
from cfjax._devices import float64
from cfjax.inference.noise import normal
from cfjax.inference.noise.marginals import REACH, Discrete, Table

TABLE_ERROR = 2e-4  # the relative error allowed for in a probability read from a table
_GRID, _KNOTS, _LEVELS = 2**16, 2**13, 2**16
_NEGLIGIBLE = -(REACH**2) / 2 - 8


def masses(law: Distribution) -> tuple[np.ndarray, Array] | None:
    """The levels of a law of scalars, and their log masses with a row for each of its elements.

    An infinite support is cut where the rest is negligible. None if the levels are too many.
    """
    finite = support(law)
    levels = np.arange(_LEVELS, dtype=np.int32) if finite is None else finite
    if isinstance(law, dist.BernoulliProbs):  # whose log_prob moves 0 and 1 inwards
        p = xp.asarray(law.probs, float).reshape(-1, 1)
        return levels, xp.hstack([xp.log1p(-p), xp.log(p)])
    grid = levels.reshape(-1, *[1] * len(law.batch_shape))
    if is_traced(law):
        return None if finite is None else (levels, law.log_prob(grid).reshape(len(levels), -1).T)
    with float64():
        log_masses = np.asarray(_log_prob(_widen(law), grid)).reshape(len(levels), -1).T
    log_masses = np.where(log_masses > -700, log_masses, -np.inf)  # numpyro's stand-in for 0
    total = logsumexp(log_masses, axis=1, keepdims=True)
    if not np.all(abs(total) < 1e-5):
        return None
    if finite is None:
        if log_masses[:, -1].max() > _NEGLIGIBLE:
            return None
        kept = log_masses.max(axis=0) > _NEGLIGIBLE
        levels, log_masses = levels[kept], log_masses[:, kept]
    return levels, log_masses - total


def support(law: Distribution) -> np.ndarray | None:
    """The levels of a law of scalars, if it can list them."""
    if isinstance(law, dist.BernoulliProbs | dist.BernoulliLogits):
        return np.arange(2)
    try:
        with jax.ensure_compile_time_eval():
            return np.ravel(np.asarray(law.enumerate_support(expand=False)))
    except (NotImplementedError, TypeError):  # or they differ between elements, or are traced
        return None


def discrete(levels: Array, log_masses: Array) -> Discrete:
    """The law with those levels and masses, in a row for each scalar."""
    levels, fixed = (jax.lax.stop_gradient(x) if is_traced(x) else x for x in (levels, log_masses))
    limits = xp.pad(edges(fixed), [(0, 0), (0, 1)], constant_values=np.inf)
    return Discrete(levels, log_masses, limits)


def edges(log_masses: Array) -> Array:
    """The standard normal's quantile between each two cells, summed from the nearer end."""
    below = xp.logaddexp.accumulate(log_masses, axis=1)[:, :-1]
    above = xp.logaddexp.accumulate(log_masses[:, ::-1], axis=1)[:, -2::-1]
    return xp.where(below < above, 1, -1) * normal.quantile(xp.minimum(below, above))


def quantiles(law: Distribution) -> Table | None:
    """A table for each element of a continuous law. None if the density does not sum to 1.

    The density is integrated over t, where u = biject(centre + scale · sinh t). That resolves the
    bulk, any bound, and tails as heavy as a power law.
    """
    try:
        biject_to(law.support)
    except NotImplementedError:
        return None
    size = math.prod(law.batch_shape)
    centre, scale, t = np.zeros(size), np.ones(size), np.linspace(-90, 90, _GRID)

    def integrand() -> list[np.ndarray]:
        with float64():
            where = (x.reshape(law.batch_shape) for x in (centre, scale))
            parts = _integrand(_widen(law), *where, t.reshape(-1, *[1] * len(law.batch_shape)))
        return [np.asarray(part).reshape(_GRID, -1).T for part in parts]

    for _ in range(3):  # closes in on the quartiles
        totals = np.logaddexp.accumulate(integrand()[2], axis=1)
        low, middle, high = (
            (totals < totals[:, -1:] + np.log(p)).sum(1) for p in (0.25, 0.5, 0.75)
        )
        centre = centre + scale * np.sinh(t[middle])
        scale = scale * (np.sinh(t[high]) - np.sinh(t[low - 1]))
    (inside,) = np.nonzero(integrand()[2].max(axis=0) > _NEGLIGIBLE)
    if inside.size < 2:
        return None
    t = np.linspace(t[inside[0]], t[inside[-1]], _GRID)
    values, log_densities, heights = integrand()
    cells = np.logaddexp(heights[:, 1:], heights[:, :-1]) + np.log((t[1] - t[0]) / 2)
    total = logsumexp(cells, axis=1, keepdims=True)
    # The grid can step over a light and narrow component, which then shows only in the total.
    is_mixture = isinstance(law, dist.MixtureSameFamily | dist.MixtureGeneral)
    if not np.all(abs(total) < (1e-9 if is_mixture else TABLE_ERROR / 2)):
        return None
    rows = zip(values[:, 1:-1], edges(cells - total), log_densities[:, 1:-1], strict=True)
    return Table(*np.stack([_thin(t[1:-1], *row) for row in rows], axis=1))


def _thin(t: np.ndarray, u: np.ndarray, z: np.ndarray, log_density: np.ndarray) -> np.ndarray:
    """Keeps knots that are evenly spread over z, u and the density."""
    (valid,) = np.nonzero(abs(z) < REACH)
    table = np.stack([u, z, np.maximum(log_density, -1e4)])[:, valid]
    steps = np.diff(table[1]) + 0.1 * np.minimum(abs(np.diff(table[2])), 1) + 0.1 * (t[1] - t[0])
    length = np.concatenate([[0], np.cumsum(steps)])
    return table[:, np.searchsorted(length, np.linspace(0, length[-1], _KNOTS))]


def _widen(law: Distribution) -> Distribution:
    def widen(leaf: jax.Array) -> jax.Array:
        return jnp.asarray(leaf, float) if jnp.result_type(leaf).kind == "f" else leaf

    return jax.tree.map(widen, jax.device_get(law))


@jax.jit
def _log_prob(law: Distribution, values: jax.Array) -> jax.Array:
    return law.log_prob(values)


@jax.jit
def _integrand(
    law: Distribution, centre: jax.Array, scale: jax.Array, t: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    transform, free = biject_to(law.support), centre + scale * jnp.sinh(t)
    values = transform(free)
    log_density = law.log_prob(values)
    height = log_density + transform.log_abs_det_jacobian(free, values)
    height += jnp.log(scale * jnp.cosh(t))
    # The bijections clip at their bounds, and float32 ends at 3e38.
    valid = jnp.isfinite(height) & (abs(values) < 1e36)
    return values, jnp.where(valid, log_density, -jnp.inf), jnp.where(valid, height, -jnp.inf)
