"""Searches for the causal order of continuous columns.

If each column is a function of its causes plus independent noise, then with few exceptions, such as
linear functions of Gaussian noise, no other order fits as well (Hoyer et al., 2009; Immer et al.,
2023). The search scores orders with additive regressions, which take a millisecond each.
"""

import functools
from collections.abc import Collection, Sequence

import numpy as np
from scipy import linalg, special, stats

_TRENDS = np.array([0, -0.3, 0.3, -0.6, 0.6, -1, 1])
_BUMPS = np.linspace(-2, 2, 6)


class Orders:
    """Scores the orders of the columns `x`, given the groups `a` and other regressors."""

    def __init__(self, x: np.ndarray, context: np.ndarray, a: np.ndarray) -> None:
        rows, self.size = x.shape
        scores = special.ndtri((stats.rankdata(x, axis=0) - 0.5) / rows)
        self.groups = np.eye(a.max() + 1)[a].T[1:]
        bumps = np.exp(-((scores[..., None] - _BUMPS) ** 2) / 1.3)
        terms = np.concatenate([x[..., None], scores[..., None], bumps], axis=-1)
        self.terms = terms.shape[-1]
        self.fixed = context.shape[1] + len(self.groups)
        self.inputs = np.vstack([context.T, self.groups, terms.reshape(rows, -1).T])
        self.scores = scores.T
        self.gram = self.inputs @ self.inputs.T + 0.1 * np.eye(len(self.inputs))
        self.targets, self.log_slopes = zip(*map(_units, x.T, scores.T), strict=True)
        self.cross = [self.inputs @ target.T for target in self.targets]
        self.cost = functools.cache(self._cost)

    def _cost(self, column: int, causes: frozenset[int]) -> float:
        return self._regress(column, causes)[0]

    def _regress(self, column: int, causes: Collection[int]) -> tuple[float, np.ndarray]:
        """The entropy of a column given its causes, in nats, and its noise."""
        blocks = np.array(sorted(causes), int)
        used = np.r_[
            : self.fixed,
            (self.fixed + blocks[:, None] * self.terms + np.arange(self.terms)).ravel(),
        ]
        cross, rows = self.cross[column][used], self.inputs.shape[1]
        weights = linalg.solve(
            self.gram[np.ix_(used, used)], cross, assume_a="pos", check_finite=False
        )
        variances = np.maximum(1 - np.sum(weights * cross, axis=0) / rows, 1e-9)
        best = np.argmin(np.log(variances) / 2 - self.log_slopes[column])
        full = np.zeros(len(self.inputs))
        full[used] = weights[:, best]
        fitted = full @ self.inputs
        residual = self.targets[column][best] - fitted

        # What the additive fit leaves: the groups' own slopes, and then a changing spread.
        slopes = (self.groups[:, None] * np.vstack([self.scores[blocks], fitted])).reshape(-1, rows)
        residual -= _project(
            np.vstack([self.groups, self.scores[blocks], fitted, slopes]), residual
        )
        size = abs(residual) + 1e-9
        spread = _project(np.vstack([self.groups, np.tanh(self.scores[blocks] / 1.5)]), size)
        spread = np.maximum(spread, 0.3 * size.mean())
        noise = residual / spread
        return _entropy(noise) + np.log(spread).mean() - self.log_slopes[column][best], noise

    def noise(self, order: Sequence[int]) -> np.ndarray:
        """Every column's noise under an order. In the true one, they are independent."""
        return np.column_stack([self._regress(c, order[:i])[1] for i, c in enumerate(order)])

    def total(self, order: Sequence[int]) -> float:
        """The entropy of a row under an order, in nats."""
        return sum(self.cost(column, frozenset(order[:i])) for i, column in enumerate(order))

    def improve(self, order: Sequence[int]) -> list[int]:
        """Moves one column at a time to its best place, until none gains."""
        order, before = list(order), np.inf
        while (now := self.total(order)) < before - 1e-3:
            before = now
            for column in list(order):
                rest = [other for other in order if other != column]
                order = min(
                    ([*rest[:i], column, *rest[i:]] for i in range(self.size)), key=self.total
                )
        return order


def _units(x: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rising maps of a column, from itself to a logarithm, and their mean log-slopes."""
    rank = np.argsort(x)
    log_slopes = _TRENDS[:, None] * scores[rank]
    heights = np.cumsum(np.diff(x[rank], prepend=x.min()) * np.exp(log_slopes), axis=1)
    spreads = heights.std(axis=1) + 1e-12
    heights = (heights - heights.mean(axis=1, keepdims=True)) / spreads[:, None]
    return heights[:, np.argsort(rank)], log_slopes.mean(axis=1) - np.log(spreads)


def _project(inputs: np.ndarray, target: np.ndarray) -> np.ndarray:
    inputs = inputs - inputs.mean(axis=1, keepdims=True)
    gram = inputs @ inputs.T + 0.1 * np.eye(len(inputs))
    return np.linalg.solve(gram, inputs @ target) @ inputs + target.mean()


def _entropy(values: np.ndarray) -> float:
    """By the spacings of the sorted values, up to a constant that depends on their number."""
    values, step = np.sort(values), int(len(values) ** 0.5)
    padded = np.pad(values, step, mode="edge")
    return np.log(padded[2 * step :] - padded[: -2 * step] + 1e-9).mean()
