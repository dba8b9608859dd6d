"""The correction and the error of a regression for a number.

Two sets of equations calibrate it. Every term is to be uncorrelated with the cells less their
*means*, in the column's own units. And at several of the predicted *quantiles*, the smoothest terms
are to be uncorrelated with whether a cell lies below. The location meets the first, and warps of
the noise the second. Neither needs the model to be right, and so the error is their sandwich.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import numpy as np
from scipy import interpolate, special

from cfjax.nn import monotone
from cfjax.proxies.data import Data
from cfjax.proxies.fitting import ridge
from cfjax.proxies.fitting.regression import RANKS, RESIDUALS, Regression, gram
from cfjax.proxies.mechanisms.ordered import SCORES, Ordered

_FINE = np.linspace(-6, 6, 193)
_WARPING, _MOST_WARPING = 10, 30  # terms, unless more are linear
Moments = Callable[[np.ndarray, np.ndarray, bool], np.ndarray]


class Equations:
    """Those of one fit to some rows. Without `warps`, there are only the mean's."""

    def __init__(
        self, fit: Regression, own: Ordered, data: Data, rng: np.random.Generator, warps: bool
    ) -> None:
        self.fit, self.own, self.chunks, self.rng = fit, own, fit.chunks(data), rng
        few, single = data.sample(rng, 4096), np.s_[: own.warps.shape[1]]
        self.moments = _tabulate(own, *own.heads(own.basis(fit.causes(few), few.weights.shape)))
        is_linear, roughness = fit.terms.groups[single] == 0, fit.terms.roughness[single]
        order = np.lexsort((roughness, ~is_linear))
        order = order[is_linear[order] | (roughness[order] > 1)]  # no category of many levels
        self.warping = order[: np.clip(is_linear.sum(), _WARPING, _MOST_WARPING) * warps]

    def replicates(
        self, tables: Sequence[Data], precisions: np.ndarray, freedom: float, count: int
    ) -> list[Ordered]:
        """The fit's prior has these `precisions`, in rows, and left it that much `freedom`."""
        own, at, rows, size = self.own, self.warping, tables[0].size, len(precisions)
        every = itertools.chain([self.chunks], map(self.fit.chunks, tables[1:]))
        gradients = np.array([np.r_[*x.total(self._gradients)] for x in every])
        slopes, cross, plain, variance = self.chunks.thinned.total(self._second)
        slope, wide = max(slopes[0, 0] / rows, 1e-30), ridge.WIDE * self.fit.terms.roughness
        if self.chunks.kept:
            variance[:size, :size] += self._absorbed(
                np.linalg.inv(slopes + np.diag(precisions * slope))
            )
        # One more row beyond each mark, so that a tail with none is not certain.
        variance[size:, size:] += np.kron(np.eye(len(own.marks)), plain / rows)
        densities = np.exp(-(own.marks**2) / 2) / (2 * np.pi) ** 0.5
        maps = list[np.ndarray]()
        for location, warp in zip(
            ridge.correction(slopes, np.minimum(precisions, wide) * slope),
            ridge.correction(plain, wide[at]),
            strict=True,
        ):
            warp = np.kron(np.diag(-1 / densities), warp)
            # A warp moves the mean too, which the location must undo.
            undoing = -(maps[0][:size, :size] if maps else location) @ cross @ warp
            maps.append(np.block([[location, undoing], [np.zeros(cross.T.shape), warp]]))
        errors = ridge.draws(
            ridge.normals(self.rng, count, len(variance)), maps[1][None], variance[None]
        )
        found = []
        for move in ridge.pooled(
            gradients @ maps[0].T, errors[:, 0] * ridge.student(rows - freedom)
        ):
            weights, warps = own.weights.copy(), own.warps.copy()
            weights[0] += move[:size]
            warps[:, at] += move[size:].reshape(len(warps), -1)
            found.append(dataclasses.replace(own, weights=weights, warps=warps))
        return found

    def _residuals(self, terms: np.ndarray, rows: Data, with_warps: bool) -> list[np.ndarray]:
        """Each cell less its mean; that mean's slopes in the location and the warps; and the scale.

        An outlier counts in full, unless a parent is one too.
        """
        fit = self.fit
        x, (location, scale) = rows.numbers[fit.variable.name], self.own.heads(terms)
        for parent in fit.parents:
            cells = rows.numbers[parent.name]
            x = np.where(parent.usual(cells) == cells, x, fit.variable.usual(x))
        moments = self.moments(location, scale, with_warps)
        return [rows.numbers.get(RESIDUALS, x - moments[0]), moments[1].clip(0), moments[2:], scale]

    def _below(self, terms: np.ndarray, x: np.ndarray, rows: Data) -> np.ndarray:
        """For each mark, the chance that a cell's normal lies below it, less that of any normal."""
        own, shares = self.own, special.ndtr(self.own.marks)[:, None]
        if RANKS in rows.numbers:
            return (rows.numbers[RANKS] < shares) - shares
        location, scale = own.heads(terms)
        if not own.is_discrete:
            z = (monotone.interpolate(x, own.knots, own.heights) - location) / scale
            return (z < np.interp(own.marks, SCORES, own.noise)[:, None]) - shares
        ends = (np.array(own.interval(x)) - location) / scale
        low, high = (special.ndtr(monotone.interpolate(x, own.noise, SCORES)) for x in ends)
        return np.clip((shares - low) / np.maximum(high - low, 1e-12), 0, 1) - shares

    def _gradients(self, terms: np.ndarray, x: np.ndarray, rows: Data) -> list[np.ndarray]:
        below = self._below(terms, x, rows) @ (terms[self.warping] * rows.weights).T
        return [terms @ (self._residuals(terms, rows, False)[0] * rows.weights), below.ravel()]

    def _second(self, terms: np.ndarray, x: np.ndarray, rows: Data) -> list[np.ndarray]:
        """The means' slopes in the location and in the warps, the quantiles', and the variance."""
        (residual, slope, by_warp, _), few = self._residuals(terms, rows, True), terms[self.warping]
        by_warp, below = (
            (v[:, None] * few).reshape(-1, len(x)) for v in (by_warp, self._below(terms, x, rows))
        )
        return [
            gram(terms, slope * rows.weights),
            terms * rows.weights @ by_warp.T,
            gram(few, rows.weights),
            gram(np.vstack([terms * residual, below]), rows.squares),
        ]

    def _absorbed(self, inverse: np.ndarray) -> np.ndarray:
        """The variance that the fit has taken out of the residuals, by each row's leverage."""

        def sums(terms: np.ndarray, _: np.ndarray, rows: Data) -> list[np.ndarray]:
            residual, slope, _, scale = self._residuals(terms, rows, False)
            leverage = (slope * np.sum(terms * (inverse @ terms), axis=0)).clip(0, 1)
            variances = (slope * scale) ** 2  # up to a factor
            absorbed = gram(terms, leverage * variances * rows.squares)
            return [absorbed, residual**2 @ rows.weights, (1 - leverage) * variances @ rows.weights]

        absorbed, seen, expected = self.chunks.total(sums)
        return absorbed * seen / max(expected, 1e-300)


def _moments(own: Ordered, location: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """For some heads: the mean, room for its slope in the location, and its slope in each warp."""
    location, scale, middles = location[..., None], scale[..., None], (_FINE[1:] + _FINE[:-1]) / 2
    numbers, masses = (
        own.number(location + scale * np.interp(_FINE, SCORES, own.noise)),
        np.exp(-(_FINE**2) / 2),
    )
    mean = numbers @ masses / masses.sum()
    if own.is_discrete:
        u = monotone.interpolate((own.heights - location) / scale, own.noise, SCORES)
        mean = own.knots[0] + special.ndtr(-u) @ np.diff(own.knots)
    hats = np.array([np.interp(middles, own.marks, x) for x in np.eye(len(own.marks))])
    slopes = np.diff(numbers) @ (hats * np.exp(-(middles**2) / 2)).T / (2 * np.pi) ** 0.5
    return np.concatenate([mean[..., None], 0 * mean[..., None], slopes], axis=-1)


def _tabulate(own: Ordered, location: np.ndarray, scale: np.ndarray) -> Moments:
    """Gives the `_moments` of heads like these, in the first axis, with or without the warps'."""
    if len(own.knots) == len(own.heights) == 2:  # in the column's own units, they are linear
        (at_0, at_1), unit = own.number(np.arange(2.0)), _moments(own, np.zeros(1), np.ones(1))[0]

        def linear(location: np.ndarray, scale: np.ndarray, with_warps: bool) -> np.ndarray:
            found = np.outer(unit[: None if with_warps else 2], scale)
            found[0] += at_0 * (1 - scale) + (at_1 - at_0) * location
            found[1] = at_1 - at_0
            return found

        return linear
    margin, spreads = 0.3 * np.ptp(location) + 0.1 * np.median(scale), np.log(scale)
    axes = (
        np.linspace(
            location.min() - margin, location.max() + margin, 257 if own.is_discrete else 97
        ),
        np.linspace(
            spreads.min() - 0.1, spreads.max() + 0.1, 3 + int(min(8 * np.ptp(spreads), 10))
        ),
    )
    table = _moments(own, axes[0][:, None], np.exp(axes[1])[None])
    table[..., 1] = np.gradient(table[..., 0], axes[0], axis=0)
    reads = [
        interpolate.RegularGridInterpolator(axes, x, bounds_error=False, fill_value=None)
        for x in (table[..., :2].copy(), table)
    ]
    return lambda location, scale, with_warps: reads[with_warps]((location, np.log(scale))).T
