"""Grades a generator on true counterfactual pairs, by what the model makes of both."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from cfjax.fairness import metrics
from cfjax.fairness.auditing.measures import Population
from cfjax.fairness.models import Outputs
from cfjax.fairness.worlds import Table
from cfjax.generators.tabular import pairs
from cfjax.generators.tabular.fitted import Fitted
from cfjax.generators.tabular.pairs import Twins

_ROWS = "true effect", "generator's effect", "difference", "generator's miss"


def halves(twins: Twins) -> tuple[Twins | None, Twins]:
    """Pairs to learn from, if there are enough to spare, and pairs to be graded on."""
    if (count := len(twins.own)) < 2 * pairs.FEWEST:
        return None, twins
    return twins.take(np.arange(0, count, 2)), twins.take(np.arange(1, count, 2))


class Grade(NamedTuple):
    """What held-out pairs show.

    Attributes:
        means, stderrs: Of shape (figures, outputs). The figures are the model's true effect, the
            effect by the generator, the difference, and how far the prediction for the generated
            row lies from that for the true one.
        missed: For each of the model's numbers, the true mean change less the generator's; and the
            same for its size.
        share: That of the total effect which goes between groups that the pairs have.
        size: The number of pairs.
    """

    means: np.ndarray
    stderrs: np.ndarray
    missed: np.ndarray
    share: float
    size: int

    @classmethod
    def measure(
        cls,
        seed: int,
        model: Outputs,
        fitted: Fitted,
        population: Population,
        twins: Twins,
        weights: np.ndarray,
    ) -> "Grade":
        """Moves each pair's real row, which has a weight, to its twin's group."""
        own, other = Table.read(fitted, twins.own), Table.read(fitted, twins.other)
        moved = own.moved(fitted, other.rows.a, np.random.default_rng(seed))
        before, size = model(own.frame), len(weights)
        truth, guess = model(other.frame) - before, model(moved.frame) - before
        true, generated = model.distance(truth), model.distance(guess)
        figures = true, generated, true - generated, model.distance(guess - truth)
        means, stderrs = np.stack([metrics.mean(x, weights) for x in figures], axis=1)
        # A few pairs may all agree by chance, while three in as many rows do not (rule of three).
        typical = np.maximum(true, generated).max(axis=0)
        stderrs[2] = np.hypot(stderrs[2], 1.5 * typical / size)
        missed = np.average([truth - guess, abs(truth) - abs(guess)], axis=1, weights=weights)
        ends = np.unique(own.rows.a), np.unique([own.rows.a, other.rows.a])
        share = population.pairs[ends[0]][:, ends[1]].sum()
        return cls(means, stderrs, share * missed, float(share), size)

    def corrects(self, k: int) -> bool:
        """Whether the generator's effect on output `k` is clearly not the true one."""
        return bool(abs(self.means[2, k]) > stats.t.ppf(0.975, self.size - 1) * self.stderrs[2, k])

    def corrected(
        self, k: int, effect: float, interval: tuple[float, float]
    ) -> tuple[float, tuple[float, float]]:
        """The effect and its interval, given the difference that the pairs show."""
        centre = effect + self.share * self.means[2, k]
        reach = stats.t.ppf(0.975, self.size - 1) * self.stderrs[2, k]
        below, above = np.hypot(np.subtract(interval, effect), reach)
        low, high = float(max(centre - below, 0)), float(max(centre, 0) + above)
        if self.corrects(k):
            return float(max(centre, 0)), (low, high)
        return effect, (min(low, interval[0]), max(high, interval[1]))

    def table(self, k: int) -> pd.DataFrame:
        """The figures of one output."""
        columns = {"effect": self.means[:, k], "stderr": self.stderrs[:, k], "pairs": self.size}
        return pd.DataFrame(columns, pd.Index(_ROWS, name="figure"))
