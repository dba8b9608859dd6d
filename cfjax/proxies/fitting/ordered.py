"""Fits a regression for a number: its units, its location, its scale and its noise."""

import copy
import dataclasses
from collections.abc import Sequence

import numpy as np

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
_SETTLED = 0.05  # nats for the whole table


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
            weights, gradients = own.weights.copy(), chunks.total(self._gradients)
            informations = chunks.thinned.total(self._informations)
            for head, at in enumerate((np.s_[:], self.scaling)):
                gradient, information = gradients[head], informations[head]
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
            self._refresh(chunks.thinned)
            if gain < _SETTLED:
                break

    def _gradients(self, terms: np.ndarray, x: np.ndarray, rows: Data) -> list[np.ndarray]:
        (slope, _), (stretch, _) = self.scores(terms, x)
        both = np.array([slope, stretch]) * rows.weights @ terms.T
        return [both[0], both[1, self.scaling]]

    def _informations(self, terms: np.ndarray, x: np.ndarray, rows: Data) -> list[np.ndarray]:
        (_, mass), (_, size) = self.scores(terms, x)
        return [gram(terms, mass * rows.weights), gram(terms[self.scaling], size * rows.weights)]

    def _typical(self, own: Ordered) -> float:
        return 0.1 * self.variance * np.exp(2 * own.weights[1, 0])

    def scores(self, terms: np.ndarray, x: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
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
            some = units.representatives(location, data.weights, 400)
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
        """The corrected mechanism, and then so many that differ from the fit by its error."""
        return means.Equations(self, tables[0], rng).replicates(tables, rng, count)
