"""A Gaussian mixture, adapted to an event by cross-entropy rounds.

The first rounds aim at the event under noise three times as wide, where its pieces are all common
enough to be seen. The width then falls to 1, and each component follows its own piece. While hits
are scarce, the near misses stand in for them, at a level that rises from round to round.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cfjax import _linalg
from cfjax.inference.noise import normal

COMPONENTS = 16
WIDTHS = (3.0, 2.3, 1.75, 1.3, 1.0, 1.0, 1.0)  # the noise's width at each stage
_ELITE = 400  # a round rests on this many draws, where that many can be told apart
_OWN_ELITE = 30  # the most draws of one component that are clipped
_PATIENCE = 3  # rounds that a stage may wait for even weights
# The draws' shares: the components as fitted, three times as wide and as wide as the noise; then
# the noise itself at two widths. The last four bound the weights where the fit is too narrow.
_TIERS, _PRIORS, _PRIOR_WIDTHS = (0.72, 0.1, 0.1), (0.04, 0.04), (1.0, 3.0)
PRIOR_SHARE = _PRIORS[0]


class Mixture(NamedTuple):
    """The components, and how far the adaptation has come."""

    log_masses: jax.Array  # (components,)
    means: jax.Array  # (components, size)
    axes: jax.Array  # (components, size, size), in columns
    variances: jax.Array  # (components, size), along the axes
    stage: jax.Array
    waited: jax.Array  # rounds at this stage that had enough hits
    clustered: jax.Array


def start(size: int) -> Mixture:
    """The noise at a range of widths."""
    widths = np.resize([WIDTHS[0], 2, WIDTHS[0], 4], (COMPONENTS, 1))
    return Mixture(
        jnp.full(COMPONENTS, -np.log(COMPONENTS), float),
        jnp.zeros((COMPONENTS, size)),
        jnp.tile(jnp.eye(size), (COMPONENTS, 1, 1)),
        jnp.ones((COMPONENTS, size)) * widths**2,
        jnp.zeros((), int),
        jnp.zeros((), int),
        jnp.zeros((), bool),
    )


def is_done(mixture: Mixture) -> jax.Array:
    """Whether the last stage is over."""
    return mixture.stage >= len(WIDTHS)


def _width(stage: jax.Array) -> jax.Array:
    return jnp.array(WIDTHS)[jnp.minimum(stage, len(WIDTHS) - 1)]


def _tiers(mixture: Mixture) -> tuple[jax.Array, jax.Array]:
    """Each tier's variances, and each component's log share. A light one still gets draws."""
    variances, wide = mixture.variances, jnp.maximum(mixture.variances, _width(mixture.stage) ** 2)
    even = jnp.where(is_done(mixture), 0.15, 0.6)
    shares = (1 - even) * jnp.exp(mixture.log_masses) + even / COMPONENTS
    return jnp.stack([variances, jnp.minimum(9 * variances, wide), wide]), jnp.log(shares)


def _log_prior(points: jax.Array, width: jax.Array | float) -> jax.Array:
    return (normal.log_density(points / width) - jnp.log(width)).sum(axis=-1)


def _log_components(mixture: Mixture, points: jax.Array) -> jax.Array:
    """Each component's density times its share, with shape (components, points)."""
    variances, log_shares = _tiers(mixture)
    along = jnp.einsum("kij,kin->kjn", mixture.axes, points.T - mixture.means[..., None])
    squares = jnp.einsum("tkj,kjn->tkn", 1 / variances, along**2)
    offsets = jnp.log(jnp.array(_TIERS))[:, None] - jnp.log(2 * np.pi * variances).sum(-1) / 2
    return jax.nn.logsumexp((offsets + log_shares)[..., None] - squares / 2, axis=0)


def sample(key: jax.Array, mixture: Mixture, count: int) -> tuple[jax.Array, jax.Array]:
    """Points, and their `log_ratios`."""
    keys = jax.random.split(key, 3)
    variances, log_shares = _tiers(mixture)
    tier = jax.random.choice(keys[0], 5, (count,), p=jnp.array(_TIERS + _PRIORS))
    component = jax.random.choice(keys[1], COMPONENTS, (count,), p=jnp.exp(log_shares))
    normals = jax.random.normal(keys[2], (count, mixture.means.shape[1]))
    along = jnp.sqrt(variances)[jnp.minimum(tier, 2), component] * normals
    moved = jnp.einsum("kij,nj->nki", mixture.axes, along)[jnp.arange(count), component]
    prior = jnp.array(_PRIOR_WIDTHS)[jnp.maximum(tier - 3, 0), None] * normals
    points = jnp.where(tier[:, None] < 3, mixture.means[component] + moved, prior)
    return points, log_ratios(mixture, points)


def log_ratios(mixture: Mixture, points: jax.Array) -> jax.Array:
    """The log of the standard normal's density over the mixture's."""
    widths = zip(_PRIORS, _PRIOR_WIDTHS, strict=True)
    priors = [np.log(share) + _log_prior(points, width) for share, width in widths]
    log_density = jax.nn.logsumexp(jnp.vstack([_log_components(mixture, points), *priors]), axis=0)
    return _log_prior(points, 1.0) - log_density


def update(
    key: jax.Array,
    mixture: Mixture,
    points: jax.Array,
    log_ratios: jax.Array,
    log_weights: jax.Array,
    violations: jax.Array,
) -> Mixture:
    """One round, from `sample`'s results, the stratum's weights (−∞ at a miss) and violations."""
    width, hit = _width(mixture.stage), log_weights > -jnp.inf
    log_ratios += _log_prior(points, width) - _log_prior(points, 1.0)
    distance = jnp.where(hit, -1, violations)
    level = -jax.lax.top_k(-distance, 2 * _ELITE)[0][-1]
    enough = hit.sum() >= _ELITE
    near = jnp.where((distance < level) | (distance == distance.min()), 0, -jnp.inf)
    heights = jnp.where(hit & enough, log_weights, 0)
    log_weights = log_ratios + jnp.where(enough, log_weights / width**2, near)

    # Clipping the heaviest weights is a rising level too, for weights that span many magnitudes.
    heaviest, elite = jax.lax.top_k(log_weights, _ELITE)
    weights = jnp.exp(log_weights - heaviest[0])
    even = weights.sum() ** 2 > _ELITE * (weights**2).sum()
    cap = jnp.where(
        even, heaviest[_ELITE // 20], heaviest.min(where=heaviest > -jnp.inf, initial=heaviest[0])
    )
    weights = jnp.exp(jnp.minimum(log_weights - cap, 0))

    waited = mixture.waited + enough
    stage = mixture.stage + (enough & (even | (waited >= _PATIENCE)))
    responsibilities = jax.nn.softmax(_log_components(mixture, points), axis=0)
    # Neighbours whose weights differ widely are in different pieces, so that keeps them apart too.
    clusters = _cluster(
        key, jnp.column_stack([points, width * _standardise(heights, weights)]), weights
    )
    shares = jnp.where(mixture.clustered, responsibilities, clusters)
    # A component that had all its draws clipped would never move, so each has a level of its own.
    crowded = jnp.cumsum(shares[:, elite], axis=1) > _OWN_ELITE
    caps = jnp.where(crowded & enough, heaviest, cap).max(axis=1, keepdims=True, initial=cap)
    shares *= jnp.exp(jnp.minimum(log_weights - caps, 0))
    fit = jax.vmap(_fit, (None, 0, 0, 0, 0, None, None, None))
    pooled = weights @ points / weights.sum()
    old = (mixture.means, mixture.axes, mixture.variances)
    means, axes, variances = fit(points, shares, *old, pooled, width, _width(stage))
    log_masses = jax.nn.log_softmax(jnp.log(shares.sum(axis=1) + 1e-30) + caps[:, 0] - caps.max())
    waited = jnp.where(stage > mixture.stage, 0, waited)
    new = Mixture(
        log_masses, means, axes, variances, stage, waited, distance.min() < distance.max()
    )
    keep = is_done(mixture) | ~jnp.isfinite(means).all() | ~jnp.isfinite(variances).all()
    new = new._replace(clustered=new.clustered | enough | mixture.clustered)
    return jax.tree.map(lambda a, b: jnp.where(keep, a, b), mixture, new)


def _standardise(values: jax.Array, weights: jax.Array) -> jax.Array:
    """Scales down to a weighted standard deviation of at most 1."""
    deviations = jnp.where(weights > 0, values - weights @ values / weights.sum(), 0)
    return deviations / jnp.sqrt(1 + weights @ deviations**2 / weights.sum())


def _cluster(key: jax.Array, points: jax.Array, weights: jax.Array) -> jax.Array:
    """Weighted k-means from well-spread seeds, as shares of shape (components, points)."""

    def seed(nearest: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        centre = points[jax.random.choice(key, len(points), p=weights * nearest**2 + 1e-30)]
        return jnp.minimum(nearest, ((points - centre) ** 2).sum(axis=1)), centre

    def assign(centres: jax.Array) -> jax.Array:
        scores = centres @ points.T - (centres**2).sum(axis=1, keepdims=True) / 2
        return (scores == scores.max(axis=0)).astype(float)

    def move(_: int, centres: jax.Array) -> jax.Array:
        shares = assign(centres) * weights
        return shares @ points / (shares.sum(axis=1, keepdims=True) + 1e-30)

    _, centres = jax.lax.scan(seed, jnp.full(len(points), 1e4), jax.random.split(key, COMPONENTS))
    return assign(jax.lax.fori_loop(0, 3, move, centres))


def _fit(
    points: jax.Array,
    weights: jax.Array,
    mean: jax.Array,
    axes: jax.Array,
    variances: jax.Array,
    pooled: jax.Array,
    width: jax.Array,
    next_width: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """One component's weighted moments, kept near the noise's where the draws cannot tell."""
    size, total = points.shape[1], weights.sum()
    weights = weights / total
    count = 1 / (weights**2).sum()
    centre = weights @ points
    deviations = points - centre
    trust = (count - 1) / (count + size)
    covariance = (
        trust * (weights * deviations.T) @ deviations + (1 - trust) * (axes * variances) @ axes.T
    )
    fitted, new_axes = _linalg.eigh(jnp.where(total > 0, covariance, (axes * variances) @ axes.T))
    # Sampling alone spreads the eigenvalues this far (Marchenko and Pastur).
    slack = jnp.minimum(jnp.sqrt(size / count), 0.7)
    plain = (fitted > width**2 * 0.8 * (1 - slack) ** 2) & (fitted < width**2 * (1 + slack) ** 2)
    fitted = jnp.maximum(1.2 * fitted, 1e-7 * fitted.max())
    # James and Stein: where sampling explains a centre's offset from the others, take it back.
    offsets = (centre - pooled) @ new_axes
    centre -= jnp.minimum(size / count / (offsets**2 / fitted).sum(), 1) * (centre - pooled)
    fitted = jnp.where(plain, next_width**2, fitted)
    return jnp.where(total > 0, centre, mean), new_axes, jnp.where(total > 0, fitted, variances)
