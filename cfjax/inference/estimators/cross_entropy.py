"""The cross-entropy method: adapts a mixture to a stratum, and draws from it.

Each round draws normals z from the mixture q, and refits q to them with weights w(z) φ(z) / q(z),
where w is the weight of the GHK sampler. The best q is proportional to w φ, and has no variance.
"""

import math

import jax
import numpy as np
from jax.tree_util import Partial

from cfjax import _arrays, _internals
from cfjax._arrays import Array, xp
from cfjax.inference.batching.batch import CHUNK, Batch
from cfjax.inference.estimators import mixture
from cfjax.inference.estimators.mixture import Mixture
from cfjax.inference.noise.space import Space
from cfjax.inference.statistics import moments
from cfjax.inference.statistics.diagnostics import MOST_MISSED
from cfjax.inference.statistics.moments import Weighted
from cfjax.inference.truncation import ghk
from cfjax.inference.truncation.strata import Stratum
from cfjax.scm.program import Constants

_SHARING = 64  # from this many queries on, one in as many is fitted, and lends to its neighbours
_TRIAL = 512  # draws that test a borrowed mixture


def complete(stratum: Stratum, key: Array, points: Array) -> Array:
    """Normals for every coordinate, given those for the adapted ones."""
    others = _arrays.normal(_arrays.fork(key, 1), (len(points), len(stratum.inert)))
    return xp.hstack([points, others])[:, np.argsort(stratum.adapted + stratum.inert).astype(int)]


def propose(stratum: Stratum, key: Array, proposal: Mixture | None) -> tuple[Array, Array]:
    """A chunk of normals, and the log of prior over proposal at those."""
    if proposal is None:
        return _arrays.normal(key, (CHUNK, stratum.size)), xp.zeros(CHUNK)
    points = _arrays.barrier(mixture.sample(key, proposal, CHUNK))
    return complete(stratum, key, points), mixture.log_ratios(proposal, points)


def sample(
    space: Space, stratum: Stratum, key: Array, constants: Constants, proposal: Mixture | None
) -> Weighted:
    """A chunk of weighted units."""
    normals, log_ratios = propose(stratum, key, proposal)
    found = ghk.draw(space, stratum, _arrays.fork(key, 2), normals, constants).weighted
    return found._replace(log_weight=found.log_weight + log_ratios)


def log_weights(
    space: Space, stratum: Stratum, key: Array, constants: Constants, points: Array
) -> Array:
    """The GHK sampler's at any number of adapted normals, and −∞ at a miss."""
    normals, found = complete(stratum, key, points), []
    size = len(normals) if _internals.is_tracing() else CHUNK  # what the host has compiled
    for start in range(0, len(normals), size):
        chunk = xp.resize(normals[start : start + size], (size, stratum.size))
        units = ghk.draw(space, stratum, _arrays.fork(key, 2), chunk, constants).weighted
        found.append(xp.where(units.hit, units.log_weight, -np.inf))
    return xp.concatenate(found)[: len(points)]


def step(space: Space, stratum: Stratum, key: Array, constants: Constants, old: Mixture) -> Mixture:
    """One round."""
    normals, log_ratios = propose(stratum, key, old)
    units, violations, *_ = ghk.draw(space, stratum, _arrays.fork(key, 2), normals, constants)
    # Violations are added up in units of what is typical for each condition.
    failed = (violations > 0) & (violations < np.inf)
    typical = xp.where(failed, xp.log(violations), 0).sum(axis=0) / xp.maximum(failed.sum(0), 1)
    total = (violations / xp.exp(typical)).sum(axis=1)
    weights, points = xp.where(units.hit, units.log_weight, -np.inf), normals[:, stratum.adapted]
    return mixture.update(_arrays.fork(key, 3), old, points, log_ratios, weights, total)


def fit(
    space: Space, stratum: Stratum, key: Array, constants: Constants, rounds: int = 40
) -> Mixture:
    """Takes steps until the mixture is done, or the rounds run out."""

    def advance(state: tuple[Array, Mixture]) -> tuple[Array, Mixture]:
        return state[0] + 1, step(space, stratum, _arrays.fork(key, state[0]), constants, state[1])

    start = 0, mixture.init(len(stratum.adapted))
    return _arrays.while_loop(lambda x: (x[0] < rounds) & ~mixture.is_done(x[1]), advance, start)[1]


def adapt(batch: Batch, stratum: Stratum, share: bool = True) -> Mixture | None:
    """A mixture for each query, if any coordinate needs one.

    In a large batch, a query borrows the mixture of a neighbour, unless trial draws show that it
    serves worse than it does its owner, or misses a piece. No answer uses those draws.
    """
    if not stratum.adapted:
        return None
    if len(batch) < _SHARING or not share or _internals.is_tracing():
        return batch.map(Partial(fit, batch.space, stratum), draws=8 * CHUNK)
    lenders, nearest = _lenders(batch, max(len(batch) // _SHARING, 8))
    fitted = adapt(batch.take(lenders), stratum, share=False)
    borrowed = jax.tree.map(lambda x: x[nearest], fitted)
    trial = Partial(_try, batch.space, stratum)
    variance, missed = batch.stream(0).map(trial, borrowed, draws=2 * _TRIAL)
    fits = (variance < 1.25 * variance[lenders][nearest] + 0.05) & (missed < MOST_MISSED)
    fits &= mixture.is_done(borrowed)
    fits[lenders] = True
    return batch.stream(1).update(~fits, borrowed, lambda x: adapt(x, stratum, fits.mean() > 0.4))


def _lenders(batch: Batch, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Queries that are far apart, by the ranks of their numbers; and each query's nearest."""
    numbers = np.column_stack(
        [x.reshape(len(batch), -1) for x in (np.zeros(len(batch)), *batch.constants)]
    )
    ranks = np.column_stack([np.searchsorted(np.sort(x), x) for x in numbers.T]).astype(float)
    lenders, distances = [int(batch.keys[0, 0]) % len(batch)], []
    for _ in range(count):
        distances.append(((ranks - ranks[lenders[-1]]) ** 2).sum(axis=1))
        lenders.append(int(np.min(distances, axis=0).argmax()))
    return np.array(lenders[:-1]), np.argmin(distances, axis=0)


def _try(
    space: Space, stratum: Stratum, key: Array, constants: Constants, proposal: Mixture
) -> tuple[Array, Array]:
    """The relative variance of a mixture's weights, and the mass that only wide noise finds."""
    size, width = len(stratum.adapted), mixture.WIDTHS[0]
    wide = width * _arrays.normal(_arrays.fork(key, 3), (_TRIAL, size))
    points = _arrays.barrier(xp.vstack([mixture.sample(key, proposal, _TRIAL), wide]))
    found = log_weights(space, stratum, key, constants, points)
    own, others = (found + mixture.log_ratios(proposal, points)).reshape(2, _TRIAL)
    log_total, log_ceiling = _arrays.logsumexp(own), _arrays.logsumexp(2 * own) / 2
    scouted = found[_TRIAL:] + size * math.log(width) - (1 - width**-2) * (wide**2).sum(1) / 2
    variance = _TRIAL * xp.exp(2 * (log_ceiling - log_total)) - 1
    return variance, moments.unseen(others, log_ceiling, scouted - log_total).sum()
