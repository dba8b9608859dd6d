"""A Gaussian mixture over standard normals, and a cross-entropy round that fits it to an event.

The first rounds aim at the event under noise three times as wide, where its pieces are all common
enough to be seen. The width then falls to 1, and each component follows its own piece. While hits
are scarce, the near misses stand in for them, at a level that rises from round to round.

A component differs from the noise along a few axes only, so its cost is linear in the dimension.
"""

import math
from typing import NamedTuple

import jax
import numpy as np

from cfjax import _arrays, _internals, _linalg
from cfjax._arrays import Array, xp

COMPONENTS, _AXES = 16, 16
WIDTHS = (3.0, 2.3, 1.75, 1.3, 1.0, 1.0, 1.0)  # the noise's width at each stage
_ELITE = 400  # a round rests on this many draws, where that many can be told apart
_OWN_ELITE = 30  # the most draws of one component that are clipped
_PATIENCE = 3  # rounds that a stage may wait for even weights
# The draws' shares: the components as fitted, three times as wide and as wide as the noise; then
# the noise itself at two widths. The last four bound the weights where the fit is too narrow.
_TIERS = np.array([0.72, 0.1, 0.1])
_PRIORS = np.array([0.04, 0.04])
_PRIOR_WIDTHS = np.array([1, 3.0])
PRIOR_SHARE = float(_PRIORS[0])


class Mixture(NamedTuple):
    """The components, and how far the adaptation has come."""

    log_masses: Array  # (components,)
    means: Array  # (components, size)
    axes: Array  # (components, axes, size)
    variances: Array  # (components, axes). Off its axes, a component is as wide as the noise
    stage: Array
    waited: Array  # rounds at this stage that had enough hits
    clustered: Array


def init(size: int) -> Mixture:
    """The noise at a range of widths."""
    widths, axes = np.resize([WIDTHS[0], 2, WIDTHS[0], 4], (COMPONENTS, 1)), min(size, _AXES)
    arrays = (
        np.full(COMPONENTS, -math.log(COMPONENTS)),
        np.zeros((COMPONENTS, size)),
        np.tile(np.eye(size)[-axes:], (COMPONENTS, 1, 1)),
        np.ones((COMPONENTS, axes)) * widths**2,
    )
    return Mixture(*map(xp.asarray, (*arrays, np.int32(0), np.int32(0), np.False_)))


def is_done(mixture: Mixture) -> Array:
    """Whether the last stage is over."""
    return mixture.stage >= len(WIDTHS)


def least_variance(mixture: Mixture) -> Array:
    """Along a component's thinnest axis, on average. Any leading axes are of queries."""
    return (xp.exp(mixture.log_masses) * mixture.variances.min(axis=-1)).sum(axis=-1)


def _width(stage: Array) -> Array:
    return xp.array(WIDTHS)[xp.minimum(stage, len(WIDTHS) - 1)]


def _tiers(mixture: Mixture) -> tuple[Array, Array]:
    """Variances and shares, by component and tier. A light component still gets draws."""
    variances, wide = mixture.variances, xp.maximum(mixture.variances, _width(mixture.stage) ** 2)
    even = xp.where(is_done(mixture), 0.15, 0.6)
    shares = (1 - even) * xp.exp(mixture.log_masses) + even / COMPONENTS
    return xp.stack([variances, xp.minimum(9 * variances, wide), wide], 1), shares[:, None] * _TIERS


def _log_prior(points: Array, width: Array) -> Array:
    """Here, densities leave out their common power of 2π."""
    return -(points * points).sum(axis=1) / (2 * width**2) - points.shape[1] * xp.log(width)


def _project(mixture: Mixture, points: Array) -> Array:
    """Along each axis, with shape (components, axes, points)."""
    flat = mixture.axes.reshape(-1, points.shape[1])
    return (flat @ points.T).reshape(COMPONENTS, -1, len(points))


def _log_densities(mixture: Mixture, points: Array) -> Array:
    """Each part's density times its share, with shape (components, tiers, points)."""
    (variances, shares), (axes, size) = _tiers(mixture), mixture.axes.shape[1:]
    along = (_project(mixture, points) - mixture.axes @ mixture.means[..., None]) ** 2
    found = (xp.log(shares) - xp.log(variances).sum(-1) / 2)[..., None] - 0.5 / variances @ along
    if axes == size:
        return found
    lengths = (points * points).sum(1) + (mixture.means**2).sum(1, keepdims=True)
    rest, width = lengths - 2 * mixture.means @ points.T - along.sum(1), _width(mixture.stage)
    return found - (rest / (2 * width**2) + (size - axes) * xp.log(width))[:, None]


def sample(key: Array, mixture: Mixture, count: int) -> Array:
    """Points, with shape (count, size)."""
    (variances, shares), width = _tiers(mixture), _width(mixture.stage)
    normals = _arrays.normal(key, (count, mixture.means.shape[1]))
    choosers = _arrays.uniform(_arrays.fork(key, 0), (count,))
    part = (xp.cumsum(xp.hstack([shares.ravel(), _PRIORS[:1]]))[:, None] <= choosers).sum(axis=0)
    chosen = part // len(_TIERS) == np.arange(COMPONENTS)[:, None]  # by none, if it is the prior
    stretch = xp.sqrt(variances).reshape(shares.size, -1)[xp.minimum(part, shares.size - 1)] - width
    along = xp.where(chosen[:, None], _project(mixture, normals) * stretch.T, 0)
    moved = along.reshape(-1, count).T @ mixture.axes.reshape(-1, normals.shape[1])
    widths = xp.hstack([xp.full(shares.size, width), _PRIOR_WIDTHS])[part]
    return chosen.T.astype(float) @ mixture.means + moved + widths[:, None] * normals


def log_ratios(mixture: Mixture, points: Array) -> Array:
    """The log of the standard normal's density over the mixture's."""
    priors = np.log(_PRIORS)[:, None] + _log_prior(points, _PRIOR_WIDTHS[:, None])
    parts = xp.vstack([_log_densities(mixture, points).reshape(-1, len(points)), priors])
    return _log_prior(points, 1.0) - _arrays.logsumexp(parts, axis=0)


def update(
    key: Array,
    mixture: Mixture,
    points: Array,
    log_ratios: Array,
    log_weights: Array,
    violations: Array,
) -> Mixture:
    """One round, from points, their `log_ratios`, their weights (−∞ at a miss) and violations."""
    width, hit = _width(mixture.stage), log_weights > -np.inf
    log_ratios = log_ratios + _log_prior(points, width) - _log_prior(points, 1.0)
    distance, enough = xp.where(hit, -1, violations), hit.sum() >= _ELITE

    def near_misses() -> Array:
        level = -_arrays.top_k(-distance, 2 * _ELITE)[0][-1]
        return xp.where((distance < level) | (distance == distance.min()), 0.0, -np.inf)

    heights = xp.where(hit & enough, log_weights, 0)
    log_weights = log_ratios + _arrays.cond(enough, lambda: log_weights / width**2, near_misses)

    # Clipping the heaviest weights is a rising level too, for weights that span many magnitudes.
    heaviest, elite = _arrays.top_k(log_weights, _ELITE)
    weights = xp.exp(log_weights - heaviest[0])
    even = weights.sum() ** 2 > _ELITE * (weights**2).sum()
    lightest = xp.where(heaviest > -np.inf, heaviest, heaviest[0]).min()
    cap = xp.where(even, heaviest[_ELITE // 20], lightest)
    weights = xp.exp(xp.minimum(log_weights - cap, 0))

    def responsibilities() -> Array:
        log_densities = _arrays.logsumexp(_log_densities(mixture, points), axis=1)
        return xp.exp(log_densities - _arrays.logsumexp(log_densities, axis=0))

    def clusters() -> Array:
        """Neighbours whose weights differ widely are in different pieces, so that parts them."""
        return _cluster(key, xp.column_stack([points, width * _scale(heights, weights)]), weights)

    shares = _arrays.cond(mixture.clustered, responsibilities, clusters)
    # A component that had all its draws clipped would never move, so each has a level of its own.
    crowded = xp.cumsum(shares[:, elite], axis=1) > _OWN_ELITE
    caps = xp.maximum(xp.where(crowded & enough, heaviest, cap).max(axis=1, keepdims=True), cap)
    shares = shares * xp.exp(xp.minimum(log_weights - caps, 0))
    log_masses = xp.log(shares.sum(axis=1) + 1e-30) + caps[:, 0] - caps.max()

    waited = mixture.waited + enough
    stage = mixture.stage + (enough & (even | (waited >= _PATIENCE)))
    new = Mixture(
        log_masses - _arrays.logsumexp(log_masses),
        *_fit(mixture, points, shares, weights @ points / weights.sum(), _width(stage)),
        stage,
        xp.where(stage > mixture.stage, 0, waited),
        mixture.clustered | enough | (distance.min() < distance.max()),
    )
    sound = xp.isfinite(new.means).all() & xp.isfinite(new.variances).all()
    return jax.tree.map(lambda a, b: xp.where(sound, b, a).astype(a.dtype), mixture, new)


def _scale(values: Array, weights: Array) -> Array:
    """Scales down to a weighted standard deviation of at most 1."""
    deviations = xp.where(weights > 0, values - weights @ values / weights.sum(), 0)
    return deviations / xp.sqrt(1 + weights @ deviations**2 / weights.sum())


def _cluster(key: Array, points: Array, weights: Array) -> Array:
    """Weighted k-means from well-spread seeds, as shares of shape (components, points)."""
    choosers = _arrays.uniform(key, (COMPONENTS,))

    def seed(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        totals = xp.cumsum(weights * state[0] ** 2 + 1e-30)
        centre = points[(totals[:-1] < choosers[index] * totals[-1]).sum()]
        nearest = xp.minimum(state[0], ((points - centre) ** 2).sum(axis=1))
        return nearest, _arrays.put(state[1], index, centre)

    def assign(centres: Array) -> Array:
        scores = centres @ points.T - (centres**2).sum(axis=1, keepdims=True) / 2
        return (scores == scores.max(axis=0)).astype(float)

    def move(_: Array, centres: Array) -> Array:
        shares = assign(centres) * weights
        return shares @ points / (shares.sum(axis=1, keepdims=True) + 1e-30)

    start = xp.full(len(points), 1e4, float), points[:COMPONENTS]
    return assign(_arrays.repeat(3, move, _arrays.repeat(COMPONENTS, seed, start)[1]))


def _fit(
    old: Mixture, points: Array, weights: Array, pooled: Array, next_width: Array
) -> tuple[Array, Array, Array]:
    """Each component's weighted moments, kept near the noise's where the draws cannot tell."""
    size, variance = points.shape[1], _width(old.stage) ** 2
    used = weights.sum(axis=1, keepdims=True) > 0
    weights = xp.where(used, weights / weights.sum(axis=1, keepdims=True), 1 / len(points))
    count, centres = 1 / (weights**2).sum(axis=1, keepdims=True), weights @ points
    deviations = xp.sqrt(weights)[:, None] * (points.T - centres[..., None])
    before = (
        variance * np.eye(size) + (old.axes.mT * (old.variances - variance)[:, None]) @ old.axes
    )
    trust = ((count - 1) / (count + size))[..., None]
    covariances = xp.nan_to_num(trust * (deviations @ deviations.mT) + (1 - trust) * before)
    eigh = _linalg.eigh if _internals.is_tracing() else np.linalg.eigh
    fitted, axes = eigh(covariances)
    # Sampling alone spreads the eigenvalues this far (Marchenko and Pastur).
    slack = xp.minimum(xp.sqrt(size / count), 0.7)
    plain = (fitted > variance * 0.8 * (1 - slack) ** 2) & (fitted < variance * (1 + slack) ** 2)
    fitted = xp.maximum(1.2 * fitted, 1e-7 * fitted.max(axis=1, keepdims=True))
    # James and Stein: where sampling explains a centre's offset from the others, take it back.
    distances = (((centres - pooled)[:, None] @ axes)[:, 0] ** 2 / fitted).sum(1, keepdims=True)
    centres = centres - xp.minimum(size / count / distances, 1) * (centres - pooled)
    fitted, axes = xp.where(plain, next_width**2, fitted), axes.mT
    if size > _AXES:
        kept = xp.argsort(abs(xp.log(fitted / next_width**2)), axis=1)[:, -_AXES:]
        fitted = xp.take_along_axis(fitted, kept, 1)
        axes = xp.take_along_axis(axes, kept[..., None], 1)
    return (
        xp.where(used, centres, old.means),
        xp.where(used[..., None], axes, old.axes),
        xp.where(used, fitted, old.variances),
    )
