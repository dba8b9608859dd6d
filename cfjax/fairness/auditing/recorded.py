"""Recorded decisions or scores, and the stand-in that is learned for the model behind them."""

import dataclasses
import functools
from typing import Self

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype
from sklearn.metrics import r2_score, roc_auc_score

from cfjax.fairness.auditing.learners import CrossFitted, Inputs, Learner
from cfjax.fairness.auditing.measures import Population
from cfjax.fairness.auditing.subject import Subject
from cfjax.fairness.decisions import Rule, votes
from cfjax.fairness.models import Output, Outputs
from cfjax.fairness.worlds import Table
from cfjax.generators.tabular.fitted import Fitted
from cfjax.tables import cells

_MOST_LABELS = 20


def is_recorded(model: object) -> bool:
    """Whether this is a value for each row, and no model."""
    return not (callable(model) or hasattr(model, "predict")) and np.ndim(model) == 1  # type: ignore[arg-type]


def outputs(values: np.ndarray) -> Outputs:
    """The records as a model that can be asked about the whole table only."""
    if infer_dtype(values) in ("integer", "floating", "mixed-integer-float", "decimal"):
        if not np.isfinite(values := values.astype(float)).all():
            raise ValueError("the recorded scores have infinite values")
        return _Records(values[:, None], (), None, (Output(0),))
    folded = pd.Series([cells.fold(cells.plain(x)) for x in values.tolist()])
    spelt = pd.Series(values).groupby(folded).transform(lambda x: x.mode().iloc[0]).to_numpy()
    labels = np.array(sorted(set(spelt.tolist()), key=str), object)
    if not 2 <= len(labels) <= _MOST_LABELS:
        raise ValueError(
            f"the recorded decisions must be numbers, or have 2 to {_MOST_LABELS} labels; "
            f"they have {len(labels):,}"
        )
    part = Output(0, len(labels), Rule.likeliest(labels))
    return _Records(1.0 * votes(spelt, labels), (), None, (part,))


def without_records(
    frame: pd.DataFrame, decisions: object, values: np.ndarray, sensitive: list[str]
) -> pd.DataFrame:
    """The table, less any column with the records' name or cells. It would predict them all."""
    name, records = getattr(decisions, "name", None), pd.Series(values, frame.index).astype(str)

    def repeats(column: pd.Series) -> bool:
        return all(column.iloc[:n].astype(str).equals(records.iloc[:n]) for n in (10, None))

    same = [str(own) not in sensitive and (own == name or repeats(x)) for own, x in frame.items()]
    return frame.loc[:, ~np.array(same)]


class _Records(Outputs):
    def __call__(self, frame: pd.DataFrame) -> np.ndarray:
        return self.model[: len(frame)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class StandIn(Subject):
    """Predicts the records from the cells. For a decision, it gives each label's chance.

    The distance between two rows' chances is the least share of such people whose decisions differ,
    and is that share if what the table leaves out is the same in both groups, and acts alike.

    Attributes:
        fitted: Reads the rows.
        population: The audited rows.
        records: What they got.
        chosen: The positions of the rows that it learns from.
        seed: Fixes the learners.
    """

    fitted: Fitted
    population: Population
    records: np.ndarray
    chosen: np.ndarray
    seed: int

    @classmethod
    def learn(cls, seed: int, subject: Subject, fitted: Fitted, population: Population) -> Self:
        """For a subject whose model is records."""
        if fitted.edit and (texts := [*fitted.schema.unmodelled]):
            raise ValueError(
                f"no stand-in can be learned from the text in {texts[0]!r}: "
                "give the model, or the texts' embeddings"
            )
        if not np.ptp(records := subject(population.table.frame), axis=0).any():
            raise ValueError(
                "every row has the same recorded decision, so there is nothing to audit"
            )
        more: dict = {"fitted": fitted, "population": population, "records": records, "seed": seed}
        return cls(**vars(subject), **more, chosen=population.to_learn(seed, fitted))

    def __call__(self, frame: pd.DataFrame) -> np.ndarray:
        table = Table.read(self.fitted, frame)
        parts = (self._inputs(table.take(batch)) for batch in table.batches(16))
        return np.vstack([self._spread([f(x) for f in self._learners]) for x in parts])

    def observed(self, predictions: np.ndarray) -> np.ndarray:
        return self.records

    def resampled(self, rng: np.random.Generator) -> Self:
        # Random weights, since copies of a row would mislead the trees' held-out rows.
        weights = self.population.weights * rng.exponential(size=len(self.records))
        population = self.population._replace(weights=weights)
        return dataclasses.replace(self, population=population, seed=int(rng.integers(2**30)))

    def as_if(self, fitted: Fitted, table: Table, positions: np.ndarray, to: int) -> np.ndarray:
        part = table.take(positions).relabelled(fitted, np.full(len(positions), to))
        inputs, places = self._inputs(part), self.chosen.searchsorted(positions)
        return self._spread([learner(inputs, places) for learner in self._cross_fitted])

    def unexplained(self) -> np.ndarray:
        found = np.zeros_like(self.records)
        found[self.chosen] = self.records[self.chosen] - self._held_out
        return found

    @property
    def fidelity(self) -> dict[str, float]:
        """How well it predicts records that it has not seen."""
        weights, found = self.population.weights[self.chosen], {}
        records, guesses = self.records[self.chosen], self._held_out
        if self.parts[0].is_number:
            found["r2"] = r2_score(records[:, 0], guesses[:, 0], sample_weight=weights)
        if (k := self.flips(0)) is not None:
            own, guessed = (self.split(x)[k].argmax(axis=1) for x in (records, guesses))
            found["accuracy"] = np.average(own == guessed, weights=weights)
            found["commonest"] = np.bincount(own, weights).max() / weights.sum()
            if np.ptp(selected := self.shown(records, k)):
                found["auc"] = roc_auc_score(
                    selected, self.shown(guesses, k), sample_weight=weights
                )
        return {name: float(value) for name, value in found.items()}

    def _inputs(self, table: Table) -> Inputs:
        return Inputs.of(self.fitted, table.rows).with_attribute(self.fitted, table)

    @functools.cached_property
    def _lessons(self) -> list[tuple[Inputs, np.ndarray, np.ndarray]]:
        """What is learned: the scores, the decisions, or both."""
        inputs = self._inputs(self.population.table.take(self.chosen))
        targets = self.split(self.records[self.chosen])
        targets = targets[-1:] if self._only_decides else targets
        return [(inputs, y, self.population.weights[self.chosen]) for y in targets]

    @functools.cached_property
    def _only_decides(self) -> bool:
        """Whether the records say no more than the decisions do."""
        first, last = self.split(self.records)[0], self.split(self.records)[-1]
        return bool(self.decided) and np.array_equal(first, last[:, -first.shape[1] :])

    def _spread(self, learned: list[np.ndarray]) -> np.ndarray:
        if self._only_decides:
            return np.hstack([learned[0][:, -self.parts[0].size :], learned[0]])
        return np.hstack(learned)

    @functools.cached_property
    def _learners(self) -> list[Learner]:
        return [Learner(self.seed, *lesson) for lesson in self._lessons]

    @functools.cached_property
    def _cross_fitted(self) -> list[CrossFitted]:
        a = self.population.table.rows.a[self.chosen]
        return [CrossFitted(self.seed, *lesson, a) for lesson in self._lessons]

    @functools.cached_property
    def _held_out(self) -> np.ndarray:
        return self._spread([learner(self._lessons[0][0]) for learner in self._cross_fitted])
