"""Fits a regression for a number: its units, its location, its scale and its noise."""

import copy
import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from scipy import interpolate, special

from cfjax.nn import monotone
from cfjax.proxies.data import Data
from cfjax.proxies.fitting import ridge, units
from cfjax.proxies.fitting.regression import RESIDUALS, Chunks, Regression, gram
from cfjax.proxies.mechanisms.base import between, place
from cfjax.proxies.mechanisms.ordered import SCORES, Ordered
from cfjax.proxies.variables import Variable

_VARIANCE = 100.0  # of a weight, for standardised heights
_ROUGHEST_SCALE, _REACH, _LEAST_SCALE = 70, 3.0, 1e-5
_CHOOSING_ROWS, _CHOOSING_SWEEPS, _PREFERENCE = 2_500, 6, 3.0  # the last in nats
_SETTLED = 0.05  # nats for the whole table
_SHAPES = 6  # Hermite polynomials
_FINE = np.linspace(-6, 6, 193)


class OrderedFit(Regression):
    """Fisher scoring for the location and the scale, in turn with the noise or the cuts."""

    def __init__(
        self, variable: Variable, parents: Sequence[Variable], sample: Data, rows: float
    ) -> None:
        super().__init__(variable, parents, sample, rows)
        self.scaling = np.flatnonzero(self.terms.roughness <= _ROUGHEST_SCALE)[:60]
        sample = sample.take(np.s_[:_CHOOSING_ROWS])
        chunks = self.chunks(sample)
        x = variable.usual(sample.numbers[variable.name])
        trials = [self._trial(line, chunks) for line in units.candidates(variable, x)]
        merits = [trial._merit(chunks) for trial in trials] if len(trials) > 1 else [0.0]
        merits[0] += _PREFERENCE
        vars(self).update(vars(trials[np.argmax(merits)]))

    def _trial(self, line: units.Line | None, chunks: Chunks) -> "OrderedFit":
        trial, terms, at = copy.copy(self), self.terms, self.scaling
        groups = np.unique(terms.groups[at], return_inverse=True)[1]
        few = terms._replace(roughness=terms.roughness[at], groups=groups)
        trial.priors = ridge.Prior(terms, _VARIANCE), ridge.Prior(few, 25.0, is_linear_free=False)
        trial.line, numbers = line, self.variable.numbers
        if line is None:
            levels = place(chunks.data.numbers[self.variable.name], numbers)
            masses = np.bincount(levels, minlength=len(numbers))  # type: ignore[arg-type]
            line = numbers, units.cuts(np.zeros(1), np.ones(1), masses)  # type: ignore[assignment]
        elif numbers is not None:
            line = numbers, monotone.interpolate((numbers[1:] + numbers[:-1]) / 2, *line)
        weights, limits = np.zeros((2, len(terms.roughness))), np.array([-_REACH, _REACH])
        trial.mechanism = Ordered(terms.basis, weights, limits, SCORES, *line)  # type: ignore[misc]
        trial.kurtosis = 0.57  # the variance of a residual's size over its mean, as for a normal
        trial.variance = 1.0  # of the noise
        trial._sweep(chunks, _CHOOSING_SWEEPS)
        return trial

    def _merit(self, chunks: Chunks) -> float:
        """Akaike's."""
        fits = (self.mechanism.abduct(t, x, np.full((len(x), 1), 0.5))[1] for t, x, _ in chunks)
        return sum(x.clip(-20).sum() for x in fits) - sum(x.freedom for x in self.priors)

    def fit(self, data: Data, sweeps: int) -> Ordered:
        """Stops early if it has converged."""
        self._sweep(self.chunks(data), sweeps)
        return self.mechanism

    def _sweep(self, chunks: Chunks, sweeps: int) -> None:
        for _ in range(sweeps):
            own, gain = self.mechanism, 0.0
            weights, sums = own.weights.copy(), [np.zeros(())] * 4
            for terms, x, rows in chunks:
                (slope, mass), (stretch, size) = self._scores(terms, x)
                few, w = terms[self.scaling], rows.weights
                new = (
                    terms @ (slope * w),
                    gram(terms, mass * w),
                    few @ (stretch * w),
                    gram(few, size * w),
                )
                sums = [a + b for a, b in zip(sums, new, strict=True)]
            for head, at in enumerate((np.s_[:], self.scaling)):
                gradient, information = sums[2 * head : 2 * head + 2]
                old = weights[head, at]
                step = self.priors[head].step(old[None], gradient[None], information[None])[0] - old
                gain += (change := step @ information @ step) / 2
                # A scale's own steps are linear in its residuals, and so would overshoot.
                weights[head, at] += step / max(1, 2 * (change / information[0, 0]) ** 0.5 * head)
                if head == 0:
                    self.information = information[0, 0] / chunks.data.size  # for each row
                    if self.line is not None and change > information[0, 0] * self._typical(own):
                        break  # the residuals are about to shrink, so they say nothing of the scale
            self.mechanism = dataclasses.replace(own, weights=weights)
            self._refresh(chunks)
            if gain < _SETTLED:
                break

    def _typical(self, own: Ordered) -> float:
        return 0.1 * self.variance * np.exp(2 * own.weights[1, 0])

    def _scores(self, terms: np.ndarray, x: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """For the location and for the log-scale, each row's gradient and information."""
        location, scale = self.mechanism.heads(terms)
        if self.line is not None:
            z, even = (monotone.interpolate(x, *self.line) - location) / scale, np.ones(len(x))
            precision = 1 / (self.variance * scale**2)
            stretch = (abs(z) * (np.pi / 2) ** 0.5 - 1).clip(max=8) / self.kurtosis
            return [(z * scale * precision, precision), (stretch, even / self.kurtosis)]
        ends = np.clip((np.array(self.mechanism.interval(x)) - location) / scale, -30, 30)
        log_mass = between(*ends, np.full(len(x), 0.5))[1]
        densities = np.exp(np.minimum(-(ends**2) / 2 - log_mass, 5)) / (2 * np.pi) ** 0.5
        mean, square = (np.subtract(*(densities * ends**k)) for k in (0, 1))
        known = (mean**2 - square).clip(1e-4, 1)  # the share of the noise that the cell reveals
        return [(mean / scale, known / scale**2), (square, 2 * known)]

    def _refresh(self, chunks: Chunks) -> None:
        """Fits the noise, or the cuts, to the rows under the new heads."""
        own, data = self.mechanism, chunks.data
        parts = [(*own.heads(terms), x) for terms, x, _ in chunks]
        location, scale, x = map(np.concatenate, zip(*parts, strict=True))
        if self.line is None:
            masses = np.bincount(place(x, own.knots), data.weights, len(own.knots))
            some = _representatives(location, data.weights, 400)
            change = {"heights": units.cuts(location[some], scale[some], masses)}
        else:
            z = (monotone.interpolate(x, *self.line) - location) / scale
            z /= max(1 - self.priors[0].freedom / data.size, 0.3) ** 0.5
            size = np.average(abs(z), weights=data.weights) * (np.pi / 2) ** 0.5
            size = max(size, _LEAST_SCALE / np.exp(own.weights[1, 0]))
            z /= size
            self.variance = max(np.average(z**2, weights=data.weights), 1)
            self.kurtosis = np.clip(self.variance * np.pi / 2 - 1, 0.57, 8)
            change = {"noise": units.noise(z, data.weights), "weights": own.weights.copy()}
            change["weights"][1, 0] += np.log(size)
        centre = change.get("weights", own.weights)[1, 0]
        limits = centre + np.array([-_REACH, _REACH])
        self.mechanism = dataclasses.replace(own, limits=limits, **change)

    def replicates(
        self, tables: Sequence[Data], rng: np.random.Generator, count: int
    ) -> list[Ordered]:
        """The corrected mechanism, and then so many that differ from the fit by its error.

        The location is corrected so that the *mean* is right in the column's own units, whatever
        the noise's law. So its error is a sandwich, which needs no such law either.
        """
        own, rows, at = self.mechanism, tables[0].size, self.scaling
        chunks = self.chunks(tables[0])
        few = tables[0].sample(rng, 4096)
        heads = own.heads(own.basis(self.causes(few), few.weights.shape))
        means = _means(own, *heads)
        (gradient, stretch), (slopes, cross, variance, sizes, spread) = self._sums(chunks, means)
        others = [self._sums(self.chunks(data), means, is_brief=True)[0] for data in tables[1:]]
        gradients, stretches = map(np.array, zip((gradient, stretch), *others, strict=True))
        normals = ridge.normals(rng, count, len(gradient) + len(at) + _SHAPES)
        normals = np.split(normals, [len(gradient), -_SHAPES], axis=1)

        wide = 4 * ridge.WIDE * self.terms.roughness[at] * sizes[0, 0] / rows
        inverse, error = ridge.correction(sizes, np.minimum(self.priors[1].precisions, wide))
        errors = ridge.draws(normals[1], error[None], spread[None])[:, 0]
        scalings = ridge.pooled(stretches @ inverse, errors)

        slope = max(slopes[0, 0] / rows, 1e-30)
        fitted = self.priors[0].precisions * slope / self.information
        precisions = np.minimum(fitted, ridge.WIDE * self.terms.roughness * slope)
        inverse, error = ridge.correction(slopes, precisions)
        if chunks.kept:
            variance = variance + self._absorbed(chunks, means, slopes + np.diag(fitted))
        errors = ridge.draws(normals[0], error[None], variance[None])[:, 0]
        errors *= ridge.student(rows - self.priors[0].freedom)
        # A change of scale moves the mean too, which the location must undo.
        locations = ridge.pooled(gradients @ inverse, errors) - scalings @ cross.T @ inverse

        noises = np.vstack([own.noise, units.warped(own.noise, normals[2], rows)])
        location, scale = (x[_representatives(heads[0], few.weights, 32)] for x in heads)
        before, found = _mean(own, location, scale).mean(), []
        for shift, scaling, noise in zip(locations, scalings, noises, strict=True):
            other = dataclasses.replace(own, noise=noise, weights=own.weights.copy())
            other.weights[0] += shift
            other.weights[0, 0] -= (_mean(other, location, scale).mean() - before) / slope
            other.weights[1, at] += scaling
            found.append(other)
        return found

    def _residuals(self, terms: np.ndarray, rows: Data, means: Callable) -> list[np.ndarray]:
        """Each cell less its mean; that mean's slopes in the two heads; and the scale.

        An outlier counts in full, unless a parent is one too.
        """
        x, (location, scale) = rows.numbers[self.variable.name], self.mechanism.heads(terms)
        for parent in self.parents:
            cells = rows.numbers[parent.name]
            x = np.where(parent.usual(cells) == cells, x, self.variable.usual(x))
        mean, slope, stretch = means(location, scale)
        return [rows.numbers.get(RESIDUALS, x - mean), slope, stretch, scale]

    def _sums(
        self, chunks: Chunks, means: Callable, is_brief: bool = False
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The gradients for the mean and for the scale; and their slopes and variances."""
        sums = [np.zeros(())] * 7
        for terms, x, rows in chunks:
            residual, slope, by_scale, _ = self._residuals(terms, rows, means)
            (stretch, size), few, w = self._scores(terms, x)[1], terms[self.scaling], rows.weights
            new = [terms @ (residual * w), few @ (stretch * w)]
            if not is_brief:
                new += [gram(terms, slope * w), terms @ (few * (by_scale * w)).T]
                new += [gram(terms, residual**2 * rows.squares), gram(few, size * w)]
                new.append(gram(few, stretch**2 * rows.squares))
            sums = [a + b for a, b in zip(sums, new, strict=False)]
        return sums[:2], sums[2:]

    def _absorbed(self, chunks: Chunks, means: Callable, precision: np.ndarray) -> np.ndarray:
        """The variance that the fit has taken out of the residuals, by each row's leverage."""
        inverse, absorbed, seen, expected = np.linalg.inv(precision), 0.0, 0.0, 1e-300
        for terms, _, rows in chunks:
            residual, slope, _, scale = self._residuals(terms, rows, means)
            leverage = (slope * np.sum(terms * (inverse @ terms), axis=0)).clip(0, 1)
            absorbed += gram(terms, leverage * (slope * scale) ** 2 * rows.squares)
            seen += residual**2 @ rows.weights
            expected += ((1 - leverage) * (slope * scale) ** 2) @ rows.weights
        return np.asarray(absorbed * seen / expected)


def _representatives(values: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """So many rows, spread evenly by weight over the ranks of their values."""
    order = values.argsort()
    ends = weights[order].cumsum()
    return order[ends.searchsorted((np.arange(count) + 0.5) / count * ends[-1])]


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
