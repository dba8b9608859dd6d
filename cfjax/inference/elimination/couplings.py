"""The joint law of one choice in several worlds, which share its noise.

Each function takes the log probabilities of each world's options, in an array of shape
(cases, worlds, options), and the option that each world takes in each case.
"""

import itertools

import numpy as np

from cfjax._arrays import logsumexp

_ROUNDING = 1e-11


def ordered(log_probabilities: np.ndarray, taken: np.ndarray) -> np.ndarray:
    """The overlap of the options' intervals. Each gap is measured from the nearer end of [0, 1]."""
    p, places = np.exp(log_probabilities), np.arange(log_probabilities.shape[-1])
    own, below, above = (
        (p * side(places, taken[..., None])).sum(-1) for side in (np.equal, np.less, np.greater)
    )
    overlap = own.min(axis=1)
    for a, b in itertools.permutations(range(taken.shape[1]), 2):  # from b's start to a's end
        is_lower = below[:, b] < above[:, a]
        whole = np.where(is_lower, below[:, a] + own[:, a], above[:, b] + own[:, b])
        gap = whole - np.where(is_lower, below[:, b], above[:, a])
        overlap = np.minimum(overlap, np.where(gap > 1e-14 * whole, gap, 0))
    return np.log(overlap)


def gumbel(log_probabilities: np.ndarray, taken: np.ndarray) -> np.ndarray:
    """An option's noise is −log E, for an exponential E, and the least E / p wins.

    A winner a thus asks Eᵢ ≥ r(a, i) · Eₐ of each option i, where r is the greatest pᵢ / pₐ among
    the worlds that a wins. What remains is the chance of a cone.
    """
    (count, worlds, size), found = log_probabilities.shape, np.full(len(taken), -np.inf)
    possible = log_probabilities > -np.inf
    floor = (worlds + 1) * log_probabilities[possible].min(initial=0) - 50  # as good as 0
    logs, cases = np.where(possible, log_probabilities, floor), np.arange(count)
    ratios, wins = np.full((count, worlds, size), -np.inf), np.zeros((count, size), bool)
    wins[cases[:, None], taken] = True
    ranks, fine = np.cumsum(wins, axis=1) - 1, np.ones(count, bool)
    for world, option in enumerate(taken.T):
        rank, own = ranks[cases, option], logs[:, world] - logs[cases, world, option][:, None]
        ratios[cases, rank] = np.maximum(ratios[cases, rank], own)
        fine &= possible[cases, world, option]
    ratios = np.take_along_axis(ratios, np.argsort(~wins, axis=1, kind="stable")[:, None], 2)
    for winners in range(1, worlds + 1):
        if (rows := np.flatnonzero(fine & (ranks[:, -1] + 1 == winners))).size:
            found[rows] = _race(ratios[rows, :winners])
    return found


def _race(ratios: np.ndarray) -> np.ndarray:
    """Each loser adds to the rate of the winner that asks most of it, which splits the cone."""
    count, winners, size = ratios.shape
    if winners == 1:
        return -logsumexp(ratios[:, 0])
    cases, cone = _solid(np.arange(count), ratios[:, :, :winners].copy())
    rates = np.zeros((len(cases), winners))
    for loser in range(winners, size):
        asks, parts = ratios[cases, :, loser], []
        for a in range(winners):
            bounds, raised = cone.copy(), rates.copy()
            bounds[:, :, a] = np.maximum(bounds[:, :, a], asks - asks[:, [a]])
            raised[:, a] = np.logaddexp(raised[:, a], asks[:, a])
            kept, bounds = _solid(np.arange(len(cases)), bounds)
            parts.append((cases[kept], bounds, raised[kept]))
        cases, cone, rates = map(np.concatenate, zip(*parts, strict=True))
    found = np.full(count, -np.inf)
    np.logaddexp.at(found, cases, _integral(cone, rates))
    return found


def _solid(cases: np.ndarray, cone: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The cones that have an inside, with each bound as tight as the others make it."""
    for middle in range(size := cone.shape[1]):
        cone = np.maximum(cone, cone[:, :, [middle]] + cone[:, [middle], :])
    cycles = (cone + cone.swapaxes(1, 2))[:, ~np.eye(size, dtype=bool)]
    kept = (cycles < -_ROUNDING).all(axis=1)
    return cases[kept], cone[kept]


def _integral(cone: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """Of exp(−rates · E) where each Eᵢ ≥ cone[b, i] · E_b, all in logs.

    The divergence theorem, along one edge of the cone, gives a sum over its facets with no negative
    term. On a facet, two of the variables are one.
    """
    count, size = rates.shape
    if size == 1:
        return -rates[:, 0]
    edge, total = cone[:, 0], np.full(count, -np.inf)
    for b, i in itertools.permutations(range(size), 2):
        if b:
            ratio, rest = cone[:, b, i], np.delete(np.arange(size), i)
            height = edge[:, i] + np.log(-np.expm1(np.minimum(ratio + edge[:, b] - edge[:, i], 0)))
            facet, raised = cone.copy(), rates.copy()
            facet[:, b] = np.maximum(cone[:, b], cone[:, i] + ratio[:, None])
            facet[:, :, b] = np.maximum(facet[:, :, b], cone[:, :, i] - ratio[:, None])
            facet[:, b, b], raised[:, b] = 0, np.logaddexp(rates[:, b], rates[:, i] + ratio)
            kept, facet = _solid(np.arange(count), facet[:, rest][:, :, rest])
            part = height[kept] + _integral(facet, raised[kept][:, rest])
            total[kept] = np.logaddexp(total[kept], part)
    return total - logsumexp(rates + edge)
