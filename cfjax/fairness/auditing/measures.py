"""How much a model's predictions change when rows move to other groups.

Every figure has a last axis with one entry for each of the model's outputs.
"""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from cfjax.fairness import methods, metrics, worlds
from cfjax.fairness.models import Outputs
from cfjax.fairness.worlds import Read, Table
from cfjax.generators.tabular.fitted import Fitted
from cfjax.generators.tabular.rows import stratified
from cfjax.tables import rules
from cfjax.tables.schema import Rows

STRENGTHS = np.linspace(0, 1, 6)
_MOST_ROUNDS = 8


def group_weights(a: np.ndarray) -> np.ndarray:
    """How much each other group counts for a row of each group: in proportion to its size."""
    sizes = np.bincount(a)
    others = sizes * (1 - np.eye(len(sizes)))
    return others / others.sum(axis=1, keepdims=True)


def _visits(
    rng: np.random.Generator, weights: np.ndarray, a: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Another group for each row, and its weight, in each round. Many are sampled evenly."""
    if len(weights) - 1 > _MOST_ROUNDS:
        places = (rng.random(len(a)) + np.arange(_MOST_ROUNDS)[:, None]) / _MOST_ROUNDS
        return [(rules.draw(weights[a], x), np.full(len(a), 1 / _MOST_ROUNDS)) for x in places]
    targets = ((a + step) % len(weights) for step in range(1, len(weights)))
    return [(to, weights[a, to]) for to in targets]


class RowEffects(NamedTuple):
    """What happens to each row.

    Attributes:
        own: The model's numbers for the row as it is.
        elsewhere: Their mean over the other groups.
        total: The mean distance between the two.
        direct: The same when only the attribute changes.
    """

    own: np.ndarray
    elsewhere: np.ndarray
    total: np.ndarray
    direct: np.ndarray


def row_effects(
    rng: np.random.Generator, model: Outputs, fitted: Fitted, table: Table
) -> RowEffects:
    """Moves every row. On a table that is not huge, discrete cells take 4 draws or more."""
    weights, parts = group_weights(table.rows.a), []
    wanted = 4 if fitted.draws > 1 and len(table.frame) <= 50_000 else 1
    draws = math.ceil(wanted / (fitted.num_groups - 1))
    for batch in table.batches():
        part, terms = table.take(batch), []
        own = model(part.frame)
        for to, share in _visits(rng, weights, part.rows.a):
            rows = (fitted.move(part.rows, to, rng) for _ in range(draws))
            moved = np.array([model(part.become(fitted, new).frame) for new in rows])
            flipped = model(part.become(fitted, Rows(part.rows.numbers, to)).frame)
            changes = model.distance(moved - own).mean(axis=0), model.distance(flipped - own)
            terms.append([share[:, None] * x for x in (moved.mean(axis=0), *changes)])
        parts.append((own, *map(sum, zip(*terms, strict=True))))
    return RowEffects(*(np.concatenate(values) for values in zip(*parts, strict=True)))


class Sample(NamedTuple):
    """Rows that stand for the table, on which many generators are compared with the same draws.

    Attributes:
        table: The rows.
        positions: Where they lie in the whole table.
        weights: The share of the table that each stands for.
        to: One other group for each.
        seed: Fixes the draws.
    """

    table: Table
    positions: np.ndarray
    weights: np.ndarray
    to: np.ndarray
    seed: int

    @classmethod
    def draw(cls, rng: np.random.Generator, fitted: Fitted, table: Table, seed: int) -> "Sample":
        """Fewer rows where PCF needs more calls of the model for each."""
        size = np.clip(150_000 // (fitted.draws * (fitted.num_groups - 1)), 1000, 10_000)
        positions = stratified(rng, table.rows.a, size)
        a = table.rows.a[positions]
        weights = (np.bincount(table.rows.a) / np.bincount(a))[a] / len(table.frame)
        to = rules.draw(group_weights(table.rows.a)[a], rng.random(len(a)))
        return cls(table.take(positions), positions, weights, to, seed)

    def mean(self, values: np.ndarray) -> np.ndarray:
        """The table's mean of some values, and its standard error, stacked."""
        return np.array(metrics.mean(values, self.weights))

    def moved(self, fitted: Fitted) -> Table:
        """The rows in their other groups."""
        rows = fitted.move(self.table.rows, self.to, np.random.default_rng(self.seed))
        return self.table.become(fitted, rows)

    def effects(self, model: Outputs, fitted: Fitted) -> np.ndarray:
        """How far each row's prediction moves."""
        return model.distance(model(self.moved(fitted).frame) - model(self.table.frame))

    def by_column(self, model: Outputs, fitted: Fitted) -> list[pd.DataFrame]:
        """Shares the effect among the columns, by Shapley values from one random order a row."""
        rng, schema, before = np.random.default_rng(self.seed), fitted.schema, self.table.rows
        moved, last = self.moved(fitted), model(self.table.frame)
        direction = np.sign(model(moved.frame) - last)
        places = [place for place, field in enumerate(schema.fields) if field.affected]
        count = len(places) + 1  # the attribute itself comes last
        turns = rng.permuted(np.tile(np.arange(count), (len(last), 1)), axis=1)
        credit = np.zeros((*turns.shape, len(model.parts)))
        for turn in range(count):
            done = np.zeros(before.numbers.shape, bool)
            done[:, places] = turns[:, :-1] <= turn
            numbers = np.where(done, moved.rows.numbers, before.numbers)
            rows = Rows(numbers, np.where(turns[:, -1] <= turn, self.to, before.a))
            now = model(self.table.become(fitted, rows).frame)
            credit[turns == turn] = model.total((now - last) * direction)
            last = now
        names = [*(schema.fields[place].name for place in places), schema.groups.title]
        index = pd.Index(names, name="column")
        return [
            pd.DataFrame(shares, index, ["effect", "stderr"]).sort_values("effect", ascending=False)
            for shares in self.mean(credit).T
        ]

    def trade_off(
        self, model: Outputs, repair: Fitted, graders: dict[str, Fitted], truth: list[np.ndarray]
    ) -> list[pd.DataFrame]:
        """The error and the effect of PCF by `repair` at each strength, as each grader sees it."""

        def mixtures(frame: pd.DataFrame, read: Read) -> np.ndarray:
            table = Table.read(repair, frame)
            fair = worlds.average(repair, table, read)
            return methods.blend(fair, read(frame), STRENGTHS[:, None, None])

        def with_merits(frame: pd.DataFrame) -> np.ndarray:
            return np.hstack([values := model(frame), model.merits(frame, values)])

        width = sum(part.size for part in model.parts)
        own, merits = np.split(mixtures(self.table.frame, with_merits), [width], axis=-1)
        errors = [np.transpose([*map(self._error, model.decisions(x), truth)]) for x in merits]
        figures = [
            np.vstack([error, self.mean(model.distance(change))])
            for grader in graders.values()
            for error, change in zip(
                errors, mixtures(self.moved(grader).frame, model) - own, strict=True
            )
        ]
        index = pd.MultiIndex.from_product([[*graders], STRENGTHS], names=["graded_by", "strength"])
        columns = ["error", "error_stderr", "effect", "effect_stderr"]
        return [pd.DataFrame(x.T, index, columns).reset_index() for x in np.transpose(figures)]

    def _error(self, predictions: np.ndarray, truth: np.ndarray) -> np.ndarray:
        """The RMSE if the truth is floats, and otherwise the share of wrong decisions."""
        truth = truth[self.positions]
        if truth.dtype != float:
            decisions = predictions.argmax(axis=1) if predictions.ndim == 2 else predictions
            return self.mean(1.0 * (decisions.astype(object) != truth))
        return np.array(metrics.rmse(predictions, truth, self.weights))
