"""Fits a logistic regression for a flag or a category."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy import special

from cfjax.proxies.data import Data
from cfjax.proxies.fitting import ridge
from cfjax.proxies.fitting.regression import RESIDUALS, Chunks, Regression, gram
from cfjax.proxies.mechanisms.labels import Labels
from cfjax.proxies.variables import Variable

_VARIANCE, _FEW_LEVELS = 25.0, 10
_MOST_WEIGHTS = 50_000
_SETTLED = 0.02  # nats for the whole table


class LabelFit(Regression):
    """Newton's method for each logit alone, with a search along the step."""

    def __init__(
        self, variable: Variable, parents: Sequence[Variable], sample: Data, rows: float
    ) -> None:
        super().__init__(variable, parents, sample, rows)
        shape = variable.column.size, len(self.terms.roughness)
        if np.prod(shape) > _MOST_WEIGHTS:
            raise ValueError(
                f"{variable.name!r} and its parents have too many levels between them: they need "
                f"{np.prod(shape):,} weights, and the most is {_MOST_WEIGHTS:,}. Merge some levels"
            )
        self.prior = ridge.Prior(self.terms, _VARIANCE, shape[0] <= _FEW_LEVELS)
        levels = sample.numbers[variable.name].astype(int)
        logs = np.log(np.bincount(levels, minlength=len(variable.field.labels)) + 0.5)
        self.mechanism = Labels(self.terms.basis, np.zeros(shape))
        self.mechanism.weights[:, 0] = np.diff(logs) if shape[0] == 1 else logs - logs.mean()

    def fit(self, data: Data, sweeps: int) -> Labels:
        """Stops early if it has converged."""
        chunks, weights = self.chunks(data), self.mechanism.weights
        for _ in range(sweeps):
            gradient, information, _ = self._moments(chunks, weights, is_exact=True)
            step = self.prior.step(weights, gradient, information) - weights
            trials = weights + np.array([0, 0.1, 0.3, 0.6, 1, 2])[:, None, None] * step
            gains = -np.sum(self.prior.precisions * trials**2, axis=(1, 2)) / 2
            for terms, x, rows in chunks:
                gains += [_log_likelihood(trial @ terms, x) @ rows.weights for trial in trials]
            weights = trials[gains.argmax()]
            if gains.max() - gains[0] < _SETTLED:
                break
        self.mechanism = dataclasses.replace(self.mechanism, weights=weights)
        return self.mechanism

    def replicates(
        self, tables: Sequence[Data], rng: np.random.Generator, count: int
    ) -> list[Labels]:
        """The corrected mechanism, and then so many that differ from the fit by its error."""
        weights = self.mechanism.weights
        sums = [self._moments(self.chunks(data), weights, is_exact=False) for data in tables]
        gradients, information, variance = map(np.array, zip(*sums, strict=True))
        wide = ridge.WIDE * self.terms.roughness / (4 * len(weights))
        precisions = np.minimum(self.prior.precisions, wide)
        correction = ridge.Correction.of(information.mean(axis=0), precisions)
        # Where the penalty is the same, the fit has already balanced it against the gradient.
        if RESIDUALS not in tables[0].numbers:
            gradients -= weights * np.where(precisions < wide, precisions, 0)
        errors = ridge.draws(
            ridge.normals(rng, count, weights.size), correction.covariance(variance.mean(axis=0))
        )
        moves = ridge.pooled(np.einsum("hij,thj->thi", correction.step, gradients), errors)
        return [dataclasses.replace(self.mechanism, weights=weights + move) for move in moves]

    def _moments(self, chunks: Chunks, weights: np.ndarray, is_exact: bool) -> list[np.ndarray]:
        """The gradient, the information, and the gradient's variance.

        Unless `is_exact`, a category's levels are independent Poisson counts, whose errors give
        the multinomial's once the chances are normalised.
        """

        def chances(terms: np.ndarray) -> np.ndarray:
            logits = weights @ terms
            return special.expit(logits) if len(weights) == 1 else special.softmax(logits, axis=0)

        def first(terms: np.ndarray, x: np.ndarray, rows: Data) -> list[np.ndarray]:
            seen = np.arange(max(len(weights), 2))[-len(weights) :, None] == x
            residuals = rows.numbers.get(RESIDUALS, (seen - chances(terms)).T)
            return [residuals.T * rows.weights @ terms.T]

        def second(terms: np.ndarray, _: np.ndarray, rows: Data) -> list[np.ndarray]:
            own = chances(terms)
            variances = own * (1 - own) if is_exact or len(weights) == 1 else own
            information = np.array([gram(terms, x * rows.weights) for x in variances])
            if is_exact or np.all(rows.squares == rows.weights):
                return [information, information]
            return [information, np.array([gram(terms, x * rows.squares) for x in variances])]

        return chunks.total(first) + chunks.thinned.total(second)


def _log_likelihood(logits: np.ndarray, x: np.ndarray) -> np.ndarray:
    if len(logits) == 1:
        return -np.logaddexp(0, (1 - 2 * x) * logits[0])
    logits = logits - logits.max(axis=0)
    return logits[x.astype(int), np.arange(len(x))] - np.log(np.exp(logits).sum(axis=0))
