"""Grades a generator on true counterfactual pairs, by what the model makes of both."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from cfjax.fairness.models import Outputs
from cfjax.fairness.worlds import Table
from cfjax.generators.tabular import pairs
from cfjax.generators.tabular.fitted import Fitted
from cfjax.generators.tabular.pairs import Twins

_ROWS = "true effect", "generator's effect", "difference", "generator's miss"
_CLEAR = 0.995  # the quantile beyond which a difference is no chance


def halves(twins: Twins) -> tuple[Twins | None, Twins]:
    """Pairs to learn from, if there are enough to spare, and pairs to be graded on."""
    if (count := len(twins.own)) < 2 * pairs.FEWEST:
        return None, twins
    return twins.take(np.arange(0, count, 2)), twins.take(np.arange(1, count, 2))


class Grade(NamedTuple):
    """Means over held-out pairs, of shape (figures, outputs), with their standard errors.

    The figures are the model's true effect, the effect by the generator, the difference, and how
    far the prediction for the generated row lies from that for the true one.
    """

    means: np.ndarray
    stderrs: np.ndarray
    size: int

    @classmethod
    def measure(cls, seed: int, model: Outputs, fitted: Fitted, twins: Twins) -> "Grade":
        """Moves each pair's real row to its twin's group."""
        own, other = (Table.read(fitted, frame) for frame in twins)
        moved = own.moved(fitted, other.rows.a, np.random.default_rng(seed))
        before, truth, guess = (model(table.frame) for table in (own, other, moved))
        true, generated = (model.distance(x - before) for x in (truth, guess))
        figures = np.array([true, generated, true - generated, model.distance(guess - truth)])
        size = len(before)
        return cls(figures.mean(axis=1), figures.std(axis=1, ddof=1) / size**0.5, size)

    def corrects(self, k: int) -> bool:
        """Whether the generator's effect on output `k` is clearly not the true one."""
        limit = stats.t.ppf(_CLEAR, self.size - 1) * self.stderrs[2, k] + 1e-6 * self.means[0, k]
        return bool(abs(self.means[2, k]) > limit)

    def corrected(
        self, k: int, effect: float, interval: tuple[float, float]
    ) -> tuple[float, tuple[float, float]]:
        """The effect and its interval, given the difference that the pairs show."""
        centre, reach = (
            effect + self.means[2, k],
            stats.t.ppf(0.975, self.size - 1) * self.stderrs[2, k],
        )
        below, above = np.hypot(np.subtract(interval, effect), reach)
        low, high = float(max(centre - below, 0)), float(max(centre, 0) + above)
        if self.corrects(k):
            return float(max(centre, 0)), (low, high)
        return effect, (min(low, interval[0]), max(high, interval[1]))

    def table(self, k: int) -> pd.DataFrame:
        """The figures of one output."""
        columns = {"effect": self.means[:, k], "stderr": self.stderrs[:, k], "pairs": self.size}
        return pd.DataFrame(columns, pd.Index(_ROWS, name="figure"))
