"""Fits a regression for a number: its units, its location, its scale and its noise."""

import copy
import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy import special

from cfjax.nn import monotone
from cfjax.proxies.data import Data
from cfjax.proxies.fitting import means, ridge, units
from cfjax.proxies.fitting.regression import Chunks, Regression, gram
from cfjax.proxies.mechanisms.base import between, place
from cfjax.proxies.mechanisms.ordered import SCORES, Ordered
from cfjax.proxies.variables import Variable

_VARIANCE = 100.0  # of a weight, for standardised heights
_ROUGHEST_SCALE, _REACH, _LEAST_SCALE = 70, 3.0, 1e-5
_CHOOSING_ROWS, _CHOOSING_SWEEPS, _PREFERENCE = 2_500, 6, 3.0  # the last in nats
_APART = 0.3  # the marks of the warps, in standard deviations
_SETTLED = 0.05  # nats for the whole table
_NEARLY, _EXPLAINED = 0.1, 0.9  # shares of the noise's variance, and of the heights'


class OrderedFit(Regression):
    """Fisher scoring for the location and the scale, in turn with the noise or the cuts.

    Attributes:
        scaling: The terms that the scale has.
        priors: The location's and the scale's.
        line: The units, or None if the cuts are learned.
        variance, kurtosis: The variances of the noise, and of its size over that size's mean.
        information: A row's, about its location.
    """

    mechanism: Ordered
    priors: tuple[ridge.Prior, ridge.Prior]
    line: units.Line | None
    variance, kurtosis, information = 1.0, 0.57, 1.0  # as for a normal

    def __init__(
        self, variable: Variable, parents: Sequence[Variable], sample: Data, rows: float
    ) -> None:
        super().__init__(variable, parents, sample, rows)
        self.scaling = np.flatnonzero(self.terms.roughness <= _ROUGHEST_SCALE)[:60]
        reach = -special.ndtri(np.clip(4 / rows, 0.003, 0.2))
        self.marks = np.linspace(-reach, reach, 1 + round(2 * reach / _APART))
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
        warps = np.zeros((len(self.marks), len(terms.roughness) - len(terms.basis.products)))
        trial.mechanism = Ordered(terms.basis, weights, limits, SCORES, *line, self.marks, warps)  # type: ignore[misc, call-arg]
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
            own, gradients = self.mechanism, chunks.total(self._gradients)
            informations, weights = chunks.thinned.total(self._informations), own.weights.copy()
            self.information = informations[0][0, 0] / chunks.data.size  # for each row
            step, size = _step(self.priors[0], weights[0], gradients[0], informations[0])
            weights[0] += step
            # While the residuals still shrink fast, they say nothing of the scale.
            if self.line is None or size * self.information < _NEARLY:
                old = weights[1, self.scaling]
                step, more = _step(self.priors[1], old, gradients[1], informations[1])
                weights[1, self.scaling] += step / max(1, 2 * more**0.5)  # a long one overshoots
            self.mechanism = dataclasses.replace(own, weights=weights)
            self._refresh(chunks.thinned)
            moved = self.mechanism.weights - own.weights
            moves = zip((moved[0], moved[1, self.scaling]), informations, strict=True)
            if sum(x @ information @ x for x, information in moves) / 2 < _SETTLED:
                break

    def _gradients(self, terms: np.ndarray, x: np.ndarray, rows: Data) -> list[np.ndarray]:
        (slope, _), (stretch, _) = self.scores(terms, x)
        both = np.array([slope, stretch]) * rows.weights @ terms.T
        return [both[0], both[1, self.scaling]]

    def _informations(self, terms: np.ndarray, x: np.ndarray, rows: Data) -> list[np.ndarray]:
        (_, mass), (_, size) = self.scores(terms, x)
        return [gram(terms, mass * rows.weights), gram(terms[self.scaling], size * rows.weights)]

    def scores(self, terms: np.ndarray, x: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """For the location and for the log-scale, each row's gradient and information."""
        location, scale = self.mechanism.heads(terms)
        if self.line is not None:
            z, even = (monotone.interpolate(x, *self.line) - location) / scale, np.ones(len(x))
            precision = 1 / (self.variance * scale**2)
            stretch = (abs(z) * (np.pi / 2) ** 0.5 - 1).clip(max=8) / self.kurtosis
            return [(z * scale * precision, precision), (stretch, even / self.kurtosis)]
        ends = np.clip((np.array(self.mechanism.interval(x)) - location) / scale, -30, 30)
        log_mass = between(ends[0], ends[1], np.full(len(x), 0.5))[1]
        densities = np.exp(-(ends**2) / 2 - log_mass) / (2 * np.pi) ** 0.5
        mean, square = (np.subtract(*(densities * ends**k)) for k in (0, 1))
        known = (mean**2 - square).clip(1e-4, 1)  # the share of the noise that the cell reveals
        return [(mean / scale, known / scale**2), (square, 2 * known)]

    def _refresh(self, chunks: Chunks) -> None:
        """Fits the noise, or the cuts, to the rows under the new heads."""
        own, data = self.mechanism, chunks.data
        parts = [(*own.heads(terms), x) for terms, x, _ in chunks]
        location, scale, x = map(np.concatenate, zip(*parts, strict=True))
        weights = own.weights.copy()
        if self.line is None:
            some = units.representatives(location, data.weights, 400)
            location, scale, centre = location[some], scale[some], location[some].mean()
            # The heights stay standardised, or they would drift. Unless the location explains
            # nearly all of them, that settles the scale.
            explained, rest = location.var(), np.mean(scale**2)
            total = 1.0 if explained < _EXPLAINED else explained + rest
            size = np.sqrt((1 - explained / total) / rest)
            weights[0, 0] -= centre
            weights[0] /= total**0.5
            masses = np.bincount(place(x, own.knots), data.weights, len(own.knots))
            change = {"heights": units.cuts((location - centre) / total**0.5, size * scale, masses)}
        else:
            z = (monotone.interpolate(x, *self.line) - location) / scale
            z /= max(1 - self.priors[0].freedom / data.size, 0.3) ** 0.5
            size = np.average(abs(z), weights=data.weights) * (np.pi / 2) ** 0.5
            size = max(size, _LEAST_SCALE / np.exp(own.weights[1, 0]))
            self.variance = max(np.average((z / size) ** 2, weights=data.weights), 1)
            self.kurtosis = np.clip(self.variance * np.pi / 2 - 1, 0.57, 8)
            change = {"noise": units.noise(z / size, data.weights)}
        weights[1, 0] += np.log(size)
        limits = weights[1, 0] + np.array([-_REACH, _REACH])
        self.mechanism = dataclasses.replace(own, weights=weights, limits=limits, **change)  # type: ignore[arg-type]

    def replicates(
        self, tables: Sequence[Data], rng: np.random.Generator, count: int
    ) -> list[Ordered]:
        """The corrected mechanism, and then so many that differ from the fit by its error."""
        return means.Equations(self, tables[0], rng).replicates(tables, rng, count)


def _step(
    prior: ridge.Prior, weights: np.ndarray, gradient: np.ndarray, information: np.ndarray
) -> tuple[np.ndarray, float]:
    """Newton's for one head, and the mean square by which it moves that head."""
    step = prior.step(weights[None], gradient[None], information[None])[0] - weights
    return step, float(step @ information @ step / information[0, 0])
