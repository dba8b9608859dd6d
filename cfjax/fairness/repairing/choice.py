"""Grades predictors on held-out rows, and finds the most accurate mixture that is fair enough."""

import itertools
from typing import NamedTuple

import numpy as np
from scipy import optimize

from cfjax.fairness import examples, models
from cfjax.fairness.models import Output


class Exam(NamedTuple):
    """One output of every predictor.

    Attributes:
        part: The output.
        own: Its numbers for the held-out rows, of shape (predictors, rows, numbers).
        changes: How far they rise in other groups: (predictors, graders, rows, draws, numbers).
        targets: The model's own numbers for the rows.
    """

    part: Output
    own: np.ndarray
    changes: np.ndarray
    targets: np.ndarray

    def effects(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A mixture's total effect by each grader, and its standard error."""
        sizes = abs(_mix(weights, self.changes)).sum(axis=-1) / (1 if self.part.is_number else 2)
        rows = sizes.mean(axis=-1)
        return rows.mean(axis=-1), rows.std(axis=-1) / rows.shape[-1] ** 0.5

    def departure(self, weights: np.ndarray) -> float:
        """The root mean square of a mixture's difference from the model."""
        return float(np.sqrt(np.mean((_mix(weights, self.own) - self.targets) ** 2)))

    def flip_rate(self, weights: np.ndarray) -> float:
        """The greatest share of a classifier's decisions that a grader finds to differ."""
        if (rule := self.part.rule) is None:
            return np.nan
        own = _mix(weights, self.own)[:, None]
        before, after = (
            (x @ rule.utilities).argmax(-1) for x in (own, own + _mix(weights, self.changes))
        )
        return float((before != after).mean(axis=(1, 2)).max())

    def error(self, weights: np.ndarray, truth: np.ndarray) -> float:
        """A mixture's RMSE, or the share of its decisions that are wrong."""
        found, rule = _mix(weights, self.own), self.part.rule
        found = models.squeeze(found) if rule is None else rule.decide(found @ rule.utilities)
        return float(examples.error(found, truth, np.ones(len(truth)))[0])

    def best(self, max_effect: float) -> np.ndarray:
        """The mixture of one or two predictors that departs least, with an effect in bounds.

        Every grader must find it a standard error under `max_effect`. The last predictor has no
        effect, so there is always one.
        """

        def excess(weights: np.ndarray) -> float:
            return float(np.max(sum(self.effects(weights))) - max_effect * (1 + 1e-9))

        singles = np.eye(len(self.own))
        meets = np.array([excess(single) <= 0 for single in singles])
        found = [*singles[meets]]
        for fair, unfair in itertools.product(singles[meets], singles[~meets]):

            def between(
                share: float, fair: np.ndarray = fair, unfair: np.ndarray = unfair
            ) -> np.ndarray:
                return fair + share * (unfair - fair)

            if self.departure(unfair) < min(map(self.departure, singles[meets])):
                share = optimize.brentq(lambda x: excess(between(x)), 0, 1, xtol=1e-4)
                found.append(between(max(share - 2e-4, 0)))
        return min(found, key=self.departure)


def _mix(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    return sum(weights[k] * values[k] for k in np.flatnonzero(weights))  # type: ignore[return-value]
