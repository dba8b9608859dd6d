"""The correction and the error of a regression for a number, for all but queries about its law.

The location is corrected so that the *mean* is right in the column's own units, whatever the
noise's law. So its error is a sandwich, which needs no such law either.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from scipy import interpolate, special

from cfjax.nn import monotone
from cfjax.proxies.data import Data
from cfjax.proxies.fitting import ridge, units
from cfjax.proxies.fitting.regression import RESIDUALS, Chunks, gram
from cfjax.proxies.mechanisms.basis import Terms
from cfjax.proxies.mechanisms.ordered import SCORES, Ordered
from cfjax.proxies.variables import Variable

_SHAPES = 6  # Hermite polynomials
_FINE = np.linspace(-6, 6, 193)


class Fitted(Protocol):
    """What an `OrderedFit` has."""

    variable: Variable
    parents: Sequence[Variable]
    terms: Terms
    mechanism: Ordered
    scaling: np.ndarray
    priors: tuple[ridge.Prior, ridge.Prior]
    information: float

    def causes(self, data: Data) -> list[np.ndarray]: ...
    def chunks(self, data: Data) -> Chunks: ...
    def scores(self, terms: np.ndarray, x: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]: ...


class Equations:
    """Each term is to be uncorrelated with the cells less their means."""

    def __init__(self, fit: Fitted, data: Data, rng: np.random.Generator) -> None:
        self.fit, self.chunks, few = fit, fit.chunks(data), data.sample(rng, 4096)
        own = fit.mechanism
        location, scale = own.heads(own.basis(fit.causes(few), few.weights.shape))
        self.means, typical = (
            _means(own, location, scale),
            units.representatives(location, few.weights, 32),
        )
        self.typical = location[typical], scale[typical]

    def replicates(
        self, tables: Sequence[Data], rng: np.random.Generator, count: int
    ) -> list[Ordered]:
        """The first of the `tables` is the one that it was made with."""
        fit, own, thinned, rows = self.fit, self.fit.mechanism, self.chunks.thinned, tables[0].size
        every = itertools.chain([self.chunks], map(fit.chunks, tables[1:]))
        gradients, stretches = map(
            np.array, zip(*(x.total(self._first) for x in every), strict=True)
        )
        slopes, cross, variance, sizes, spread = thinned.total(self._second)
        normals = ridge.normals(rng, count, len(slopes) + len(sizes) + _SHAPES)
        normals, for_scale, for_shape = np.split(normals, [len(slopes), -_SHAPES], axis=1)

        wide = 4 * ridge.WIDE * fit.terms.roughness[fit.scaling] * sizes[0, 0] / rows
        scale = ridge.Correction.of(sizes, np.minimum(fit.priors[1].precisions, wide))
        errors = ridge.draws(for_scale, scale.covariance(spread, 0)[None])[:, 0]
        scalings = ridge.pooled(stretches @ scale.step, errors)

        slope, (fitted, precisions) = max(slopes[0, 0] / rows, 1e-30), self.precisions(slopes, rows)
        inverse = (location := ridge.Correction.of(slopes, precisions)).step
        if self.chunks.kept:
            variance = variance + self._absorbed(np.linalg.inv(slopes + np.diag(fitted)))
        covariance = location.covariance(variance, variance[0, 0] / (slope * rows))
        errors = ridge.draws(normals, covariance[None])[:, 0]
        errors *= ridge.student(rows - fit.priors[0].freedom)
        # A change of scale or of shape moves the mean too, which the location must undo.
        locations = ridge.pooled(gradients @ inverse, errors) - scalings @ cross.T @ inverse
        shaped = rows * len(thinned.data.weights) / len(tables[0].weights)  # what fitted the noise
        noises = np.vstack([own.noise, units.warped(own.noise, for_shape, shaped)])
        before, found = _mean(own, *self.typical).mean(), []
        for shift, scaling, noise in zip(locations, scalings, noises, strict=True):
            other = dataclasses.replace(own, noise=noise, weights=own.weights.copy())
            other.weights[0] += shift
            other.weights[0, 0] -= (_mean(other, *self.typical).mean() - before) / slope
            other.weights[1, fit.scaling] += scaling
            found.append(other)
        return found

    def precisions(self, slopes: np.ndarray, rows: float) -> tuple[np.ndarray, np.ndarray]:
        """Those of the fit's prior and of the correction's, in the units of the `slopes`."""
        slope, fit = max(slopes[0, 0] / rows, 1e-30), self.fit
        fitted = fit.priors[0].precisions * slope / fit.information
        return fitted, np.minimum(fitted, ridge.WIDE * fit.terms.roughness * slope)

    def residuals(self, terms: np.ndarray, rows: Data) -> list[np.ndarray]:
        """Each cell less its mean; that mean's slopes in the two heads; and the scale.

        An outlier counts in full, unless a parent is one too.
        """
        fit = self.fit
        x, (location, scale) = rows.numbers[fit.variable.name], fit.mechanism.heads(terms)
        for parent in fit.parents:
            cells = rows.numbers[parent.name]
            x = np.where(parent.usual(cells) == cells, x, fit.variable.usual(x))
        mean, slope, stretch = self.means(location, scale)
        return [rows.numbers.get(RESIDUALS, x - mean), slope, stretch, scale]

    def _first(self, terms: np.ndarray, x: np.ndarray, rows: Data) -> list[np.ndarray]:
        """The equations' values, for the mean and for the scale."""
        scores = self.residuals(terms, rows)[0], self.fit.scores(terms, x)[1][0]
        both = np.array(scores) * rows.weights @ terms.T
        return [both[0], both[1, self.fit.scaling]]

    def _second(self, terms: np.ndarray, x: np.ndarray, rows: Data) -> list[np.ndarray]:
        """The slopes and the variance of the mean's equations, and then of the scale's."""
        residual, slope, by_scale, _ = self.residuals(terms, rows)
        (stretch, size), few = self.fit.scores(terms, x)[1], terms[self.fit.scaling]
        return [
            gram(terms, slope * rows.weights),
            terms @ (few * (by_scale * rows.weights)).T,
            gram(terms, residual**2 * rows.squares),
            gram(few, size * rows.weights),
            gram(few, stretch**2 * rows.squares),
        ]

    def _absorbed(self, inverse: np.ndarray) -> np.ndarray:
        """The variance that the fit has taken out of the residuals, by each row's leverage."""

        def sums(terms: np.ndarray, _: np.ndarray, rows: Data) -> list[np.ndarray]:
            residual, slope, _, scale = self.residuals(terms, rows)
            leverage = (slope * np.sum(terms * (inverse @ terms), axis=0)).clip(0, 1)
            variances = (slope * scale) ** 2  # up to a factor
            absorbed = gram(terms, leverage * variances * rows.squares)
            return [absorbed, residual**2 @ rows.weights, (1 - leverage) * variances @ rows.weights]

        absorbed, seen, expected = self.chunks.total(sums)
        return absorbed * seen / max(expected, 1e-300)


def _mean(own: Ordered, location: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """That of the number, for some heads."""
    location, scale = location[..., None], scale[..., None]
    if own.is_discrete:
        u = monotone.interpolate((own.heights - location) / scale, own.noise, SCORES)
        return own.knots[0] + special.ndtr(-u) @ np.diff(own.knots)
    masses = np.exp(-(_FINE**2) / 2)
    return (
        own.number(location + scale * np.interp(_FINE, SCORES, own.noise)) @ masses / masses.sum()
    )


def _means(own: Ordered, location: np.ndarray, scale: np.ndarray) -> Callable:
    """Tabulates `_mean` and its slopes, over heads like these."""
    if len(own.knots) == len(own.heights) == 2:  # in the column's own units, the mean is linear
        at, (at_0, at_1) = _mean(own, np.zeros(1), np.ones(1)), own.number(np.arange(2.0))
        slope, stretch = at_1 - at_0, at - at_0
        return lambda x, scale: (at_0 + slope * x + stretch * scale, slope + 0 * x, stretch * scale)
    margin = 0.3 * np.ptp(location) + 0.1 * np.median(scale)
    locations = np.linspace(
        location.min() - margin, location.max() + margin, 321 if own.is_discrete else 97
    )
    spreads = np.linspace(
        np.log(scale.min()) - 0.1,
        np.log(scale.max()) + 0.1,
        3 + int(min(8 * np.ptp(np.log(scale)), 10)),
    )
    table = _mean(own, locations[:, None], np.exp(spreads)[None])
    slope, stretch = np.gradient(table, locations, spreads)
    read = interpolate.RegularGridInterpolator(
        (locations, spreads),
        np.stack([table, slope, stretch], -1),
        bounds_error=False,
        fill_value=None,
    )

    def means(location: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, ...]:
        mean, slope, stretch = read((location, np.log(scale))).T
        return mean, slope.clip(0), stretch

    return means
