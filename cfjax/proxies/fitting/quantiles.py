"""The correction and the error of a regression for a number, for queries about its whole law.

At several predicted quantiles, the smoothest terms are to be uncorrelated with whether a cell
lies below. Warps of the noise meet those equations, and the location meets the mean's for the other
terms. So a probability does not rest on the noise having one shape for all parents.
"""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
from scipy import special

from cfjax.nn import monotone
from cfjax.proxies.data import Data
from cfjax.proxies.fitting import ridge
from cfjax.proxies.fitting.means import Equations, Fitted
from cfjax.proxies.fitting.regression import RANKS, gram
from cfjax.proxies.mechanisms.ordered import SCORES, Ordered

_WARPING, _MOST_WARPING = 10, 30  # terms, unless more are linear
_MOST_ROWS = 30_000


def replicates(
    fit: Fitted, tables: Sequence[Data], rng: np.random.Generator, count: int
) -> list[Ordered]:
    """The corrected mechanism, and then so many that differ from the fit by its error."""
    some, name = rng.permutation(len(tables[0].weights))[:_MOST_ROWS], fit.variable.name
    tables = [data.take(some) for data in tables]
    tables = [  # an outlier is then like any cell in the tail
        x._replace(numbers={**x.numbers, name: fit.variable.usual(x.numbers[name])}) for x in tables
    ]
    own, means, at = fit.mechanism, Equations(fit, tables[0], rng), _warping(fit)

    def first(terms: np.ndarray, x: np.ndarray, rows: Data) -> list[np.ndarray]:
        below = _below(own, terms, x, rows) @ (terms[at] * rows.weights).T
        return [terms @ (means.residuals(terms, rows)[0] * rows.weights), below.ravel()]

    def second(terms: np.ndarray, x: np.ndarray, rows: Data) -> list[np.ndarray]:
        (residual, slope, _, scale), few = means.residuals(terms, rows), terms[at]
        below = (_below(own, terms, x, rows)[:, None] * few).reshape(-1, len(x))
        return [
            gram(terms, slope * rows.weights),
            gram(few, rows.weights),
            few * (rows.weights / scale) @ terms.T,
            gram(np.vstack([terms * residual, below]), rows.squares),
        ]

    every = itertools.chain([means.chunks], map(fit.chunks, tables[1:]))
    gradients = np.array([np.r_[*chunks.total(first)] for chunks in every])
    slopes, plain, cross, variance = means.chunks.total(second)
    rows, size = tables[0].size, len(slopes)
    # One more row beyond each mark, so that a tail with none is not certain.
    variance[size:, size:] += np.kron(np.eye(len(own.marks)), plain / rows)
    location = ridge.Correction.of(slopes, means.precisions(slopes, rows)[1])
    warp = ridge.Correction.of(plain, ridge.WIDE * fit.terms.roughness[at])
    # A higher location takes mass from below each mark, which the warps must put back.
    stretches = np.interp(own.marks, SCORES, np.gradient(own.noise, SCORES))
    taken = np.kron((np.exp(-(own.marks**2) / 2) / (2 * np.pi) ** 0.5 / stretches)[:, None], cross)
    each = np.eye(len(own.marks))

    def both(of_location: np.ndarray, of_warp: np.ndarray) -> np.ndarray:
        back = np.kron(each, warp.step) @ taken @ of_location
        return np.block([[of_location, np.zeros(taken.T.shape)], [back, np.kron(each, of_warp)]])

    error = both(location.error, warp.error)
    covariance = error @ variance @ error.T
    covariance[:size, :size] += location.unseen * variance[0, 0] / max(slopes[0, 0], 1e-30)
    errors = ridge.draws(ridge.normals(rng, count, len(error)), covariance[None])[:, 0]
    left = max(rows - fit.priors[0].freedom - len(at), rows / 4)  # the residuals' freedom
    errors *= ridge.student(left) * (rows / left) ** 0.5
    found = []
    for move in ridge.pooled(gradients @ both(location.step, warp.step).T, errors):
        weights, warps = own.weights.copy(), own.warps.copy()
        weights[0] += move[:size]
        warps[:, at] += move[size:].reshape(len(warps), -1)
        found.append(dataclasses.replace(own, weights=weights, warps=warps))
    return found


def _warping(fit: Fitted) -> np.ndarray:
    """The linear features, and then the smoothest others, but no category of many levels."""
    single = np.s_[: fit.mechanism.warps.shape[1]]
    is_linear, roughness = fit.terms.groups[single] == 0, fit.terms.roughness[single]
    order = np.lexsort((roughness, ~is_linear))
    order = order[is_linear[order] | (roughness[order] > 1)]
    return order[: np.clip(is_linear.sum(), _WARPING, _MOST_WARPING)]


def _below(own: Ordered, terms: np.ndarray, x: np.ndarray, rows: Data) -> np.ndarray:
    """For each mark, the chance that a cell's normal lies below it, less that of any normal."""
    shares = special.ndtr(own.marks)[:, None]
    if RANKS in rows.numbers:
        return (rows.numbers[RANKS] < shares) - shares
    location, scale = own.heads(terms)
    if not own.is_discrete:
        z = (monotone.interpolate(x, own.knots, own.heights) - location) / scale
        return (z < np.interp(own.marks[:, None], SCORES, own.noise)) - shares
    ends: np.ndarray = (np.array(own.interval(x)) - location) / scale
    low, high = special.ndtr(monotone.interpolate(ends, own.noise, SCORES))
    return np.clip((shares - low) / np.maximum(high - low, 1e-12), 0, 1) - shares
