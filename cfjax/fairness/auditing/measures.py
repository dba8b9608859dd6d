"""How much a model's predictions change when rows move to other groups."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from cfjax.fairness import worlds
from cfjax.fairness.models import Outputs
from cfjax.fairness.worlds import Table
from cfjax.generators.tabular.fitted import Fitted
from cfjax.generators.tabular.rows import stratified
from cfjax.tables.schema import Rows

STRENGTHS = np.linspace(0, 1, 6)


def distance(change: np.ndarray) -> np.ndarray:
    """The size of a change; for class probabilities, the mass that moves between classes."""
    return abs(change) if change.ndim == 1 else abs(change).sum(axis=1) / 2


def _other_groups(rng: np.random.Generator, a: np.ndarray, groups: int, rounds: int) -> np.ndarray:
    """For each round, another group for each row. A row visits the other groups in turn."""
    steps = (rng.integers(groups - 1, size=len(a)) + np.arange(rounds)[:, None]) % (groups - 1)
    return (a + 1 + steps) % groups


def row_effects(
    rng: np.random.Generator, model: Outputs, fitted: Fitted, table: Table
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's prediction, its mean one in other groups, and its mean distance to those."""
    # Every other group once, up to a point; on a table that is not huge, 4 draws or more.
    others, wanted = (
        fitted.num_groups - 1,
        4 if fitted.draws > 1 and len(table.frame) <= 50_000 else 1,
    )
    rounds, parts = min(8, others * math.ceil(wanted / others)), []
    for batch in table.batches():
        part = table.take(batch)
        targets = _other_groups(rng, part.rows.a, fitted.num_groups, rounds)
        own = model(part.frame)
        moved = [
            model(part.become(fitted, fitted.move(part.rows, to, rng)).frame) for to in targets
        ]
        parts.append((own, np.mean(moved, axis=0), np.mean([distance(v - own) for v in moved], 0)))
    own, elsewhere, effects = (np.concatenate(values) for values in zip(*parts, strict=True))
    return own, elsewhere, effects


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
        to = _other_groups(rng, a, fitted.num_groups, 1)[0]
        return cls(table.take(positions), positions, weights, to, seed)

    def mean(self, values: np.ndarray) -> tuple[float, float]:
        """The table's mean of a value, and its standard error."""
        mean = self.weights @ values
        return float(mean), float(np.linalg.norm(self.weights * (values - mean)))

    def moved(self, fitted: Fitted) -> Table:
        """The rows in their other groups."""
        rows = fitted.move(self.table.rows, self.to, np.random.default_rng(self.seed))
        return self.table.become(fitted, rows)

    def effects(self, model: Outputs, fitted: Fitted) -> np.ndarray:
        """How far each row's prediction moves."""
        return distance(model(self.moved(fitted).frame) - model(self.table.frame))

    def by_column(self, model: Outputs, fitted: Fitted) -> pd.DataFrame:
        """Shares the effect among the columns, by Shapley values from one random order a row."""
        rng, schema, before = np.random.default_rng(self.seed), fitted.schema, self.table.rows
        moved, last = self.moved(fitted), model(self.table.frame)
        direction = np.sign(model(moved.frame) - last).reshape(len(last), -1) / last.ndim
        places = [place for place, field in enumerate(schema.fields) if field.affected]
        count = len(places) + 1  # the attribute itself comes last
        turns = rng.permuted(np.tile(np.arange(count), (len(last), 1)), axis=1)
        credit = np.zeros(turns.shape)
        for turn in range(count):
            done = np.zeros(before.numbers.shape, bool)
            done[:, places] = turns[:, :-1] <= turn
            numbers = np.where(done, moved.rows.numbers, before.numbers)
            rows = Rows(numbers, np.where(turns[:, -1] <= turn, self.to, before.a))
            now = model(self.table.become(fitted, rows).frame)
            credit[turns == turn] = np.sum(
                (now - last).reshape(direction.shape) * direction, axis=1
            )
            last = now
        names = [*(schema.fields[place].name for place in places), schema.groups.title]
        shares = pd.DataFrame(map(self.mean, credit.T), names, ["effect", "stderr"])
        return shares.rename_axis("column").sort_values("effect", ascending=False)

    def trade_off(
        self, model: Outputs, repair: Fitted, graders: dict[str, Fitted], truth: np.ndarray
    ) -> pd.DataFrame:
        """The error and the effect of PCF by `repair` at each strength, as each grader sees it."""

        def mixtures(frame: pd.DataFrame) -> list[np.ndarray]:
            table, plain = Table.read(repair, frame), model(frame)
            weights = repair.weights(table.rows)
            fair = worlds.average(repair, table, lambda part: model(part.frame), weights)
            return [strength * fair + (1 - strength) * plain for strength in STRENGTHS]

        own, records = mixtures(self.table.frame), []
        errors = [self._error(predictions, truth[self.positions]) for predictions in own]
        for name, grader in graders.items():
            others = mixtures(self.moved(grader).frame)
            for strength, error, here, there in zip(STRENGTHS, errors, own, others, strict=True):
                records.append((name, strength, *error, *self.mean(distance(there - here))))
        columns = ["graded_by", "strength", "error", "error_stderr", "effect", "effect_stderr"]
        return pd.DataFrame(records, columns=columns)

    def _error(self, predictions: np.ndarray, truth: np.ndarray) -> tuple[float, float]:
        if predictions.ndim == 2:
            return self.mean(predictions.argmax(axis=1) != truth)
        squared, stderr = self.mean((predictions - truth) ** 2)
        return squared**0.5, stderr / (2 * squared**0.5 or 1)
