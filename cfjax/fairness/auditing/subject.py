"""What an audit looks at: a model's numbers, and the decisions that follow from them."""

import dataclasses
import numbers
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from cfjax.fairness import models
from cfjax.fairness.decisions import Rule, places, votes
from cfjax.fairness.models import Output, Outputs
from cfjax.fairness.worlds import Table
from cfjax.generators.tabular.fitted import Fitted


class Decision(NamedTuple):
    """How one output is decided.

    Attributes:
        labels: What can be decided. For a number, 1 means that it reaches the threshold.
        positive: The place of the label that counts as being selected.
        threshold: None if the model decides by its own rule.
    """

    labels: np.ndarray
    positive: int
    threshold: float | None

    @property
    def label(self) -> object:
        """The positive label."""
        return self.labels.tolist()[self.positive]

    def should_select(self, truth: np.ndarray) -> np.ndarray:
        """Whether each row's true label is the positive one."""
        if truth.dtype == float and not are_bits(truth):
            if np.ptp(1 * (reaches := truth >= self.threshold)) == 0:
                raise ValueError(
                    f"every y, such as {truth[0]:g}, lies on one side of the threshold, so it does "
                    "not say who should reach it. Pass y as True and False, or as 1 and 0"
                )
            truth = reaches
        return places(truth, self.labels) == self.positive


@dataclasses.dataclass(frozen=True, kw_only=True)
class Subject(Outputs):
    """A model's outputs, and then one more for each that is decided: 1 for the label chosen.

    So whatever is measured of an effect is also measured of the decisions that flip.

    Attributes:
        base: The model, with any threshold in place of its own rule.
        decided: The decision of each output that has one, by the output's place.
    """

    base: Outputs
    decided: dict[int, Decision]

    @classmethod
    def on(
        cls,
        base: Outputs,
        frame: pd.DataFrame,
        truths: list[np.ndarray] | None = None,
        threshold: float | None = None,
        positive: object = None,
    ) -> Self:
        """Finds how each output is decided on these rows."""
        if threshold is not None and not (
            isinstance(threshold, numbers.Real) and np.isfinite(threshold)
        ):
            raise ValueError(f"threshold must be a number; got {threshold!r}")
        has_numbers = any(part.is_number for part in base.parts)
        values = base.split(base(frame if has_numbers else frame.iloc[:1000]))
        decided, parts = {}, list(base.parts)
        for k, (part, own) in enumerate(zip(base.parts, values, strict=True)):
            if decision := _decision(part, own, truths[k] if truths else None, threshold, positive):
                decided[k] = decision
                if truths:
                    decision.should_select(truths[k])  # refuses now what it would refuse later
                if threshold is not None and not part.is_number:
                    parts[k] = part._replace(
                        rule=Rule.at(decision.labels, threshold, decision.positive)
                    )
        if threshold is not None:
            base = dataclasses.replace(base, parts=tuple(parts), decides=False)
        more = [Output(k, len(x.labels), Rule.likeliest(x.labels)) for k, x in decided.items()]
        fields = base.model, base.columns, base.template, (*base.parts, *more)
        return cls(*fields, base=base, decided=decided)

    def __call__(self, frame: pd.DataFrame) -> np.ndarray:
        values = self.base(frame)
        return np.hstack([values, *self.votes(frame, values)])

    def votes(self, frame: pd.DataFrame, values: np.ndarray) -> list[np.ndarray]:
        """For each decided output, a mask of the label that these numbers give."""
        found, each = [], self.base.decisions(self.base.merits(frame, values))
        for k, decision in self.decided.items():
            own = each[k]
            if self.parts[k].rule is None:
                own = own.argmax(axis=1) if own.ndim == 2 else 1 * (own >= decision.threshold)
            found.append(votes(own, decision.labels))
        return found

    def focused(self, frame: pd.DataFrame, a: np.ndarray) -> Self:
        """Of over two classes, the positive one becomes that in which the groups differ most."""
        decided = dict(self.decided)
        for k in (k for k in decided if self.parts[k].size > 2):
            means = pd.DataFrame(self.base.split(self.base(frame))[k]).groupby(a).transform("mean")
            decided[k] = decided[k]._replace(positive=int(means.var().argmax()))
        return dataclasses.replace(self, decided=decided)

    def flips(self, k: int) -> int | None:
        """The place of the output that holds the decisions on output `k`."""
        return len(self.base.parts) + list(self.decided).index(k) if k in self.decided else None

    def shown(self, values: np.ndarray, k: int) -> np.ndarray:
        """The one number that stands for an output: itself, or its positive label's."""
        part, own = self.parts[k], self.split(values)[k]
        if part.is_number:
            return own[:, 0]
        count = len(self.base.parts)
        return own[:, self.decided[k if k < count else [*self.decided][k - count]].positive]

    def observed(self, predictions: np.ndarray) -> np.ndarray:
        """What each audited row really got, given what a call gives it."""
        return predictions

    def resampled(self, rng: np.random.Generator) -> Self:
        """As it might have been, had other rows been drawn. A model owes nothing to them."""
        return self

    def as_if(self, fitted: Fitted, table: Table, positions: np.ndarray, to: int) -> np.ndarray:
        """The expected numbers of some of the audited rows, if only their attribute changed."""
        return self(table.take(positions).relabelled(fitted, np.full(len(positions), to)).frame)

    def unexplained(self) -> np.ndarray | None:
        """What each audited row got, less what its cells predict. A model's cells explain all."""
        return None


def _decision(
    part: Output,
    values: np.ndarray,
    truth: np.ndarray | None,
    threshold: float | None,
    positive: object,
) -> Decision | None:
    if part.is_number:
        stands_for_class = (
            truth is not None and are_bits(truth) and models.are_probabilities(values)
        )
        threshold = (
            0.5 if threshold is None and (stands_for_class or are_bits(values)) else threshold
        )
        if threshold is None:
            if positive is not None:
                raise ValueError("positive needs a threshold, since the predictions are numbers")
            return None
    elif threshold is not None:
        if part.size != 2:
            raise ValueError(f"threshold needs a number or two classes; there are {part.size}")
        if not 0 <= threshold <= 1:
            raise ValueError(f"threshold must be a probability, from 0 to 1; got {threshold}")
    classes = np.arange(max(part.size, 2)) if part.classes is None else part.classes
    place = len(classes) - 1
    if positive is not None and (place := places(np.array([positive], object), classes)[0]) < 0:
        raise ValueError(f"positive must be one of {classes.tolist()}; got {positive!r}")
    labels = classes if part.rule is None or threshold is not None else part.rule.labels
    return Decision(labels, int(place), None if threshold is None else float(threshold))


def are_bits(values: np.ndarray) -> bool:
    """Whether every value is 0 or 1."""
    return bool(np.isin(values, (0, 1)).all())
