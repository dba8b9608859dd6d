"""How much a model's predictions change when rows move to other groups.

Every figure has a last axis with one entry for each of the model's outputs.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from cfjax.fairness import examples, methods, metrics, worlds
from cfjax.fairness.models import Outputs
from cfjax.fairness.worlds import Read, Table
from cfjax.generators.tabular import procedure
from cfjax.generators.tabular.fitted import Fitted
from cfjax.generators.tabular.rows import stratified
from cfjax.tables import frames, rules
from cfjax.tables.schema import Rows

STRENGTHS = np.linspace(0, 1, 6)
MOST_ROUNDS, _PAIRED_ROWS = 8, 5_000
_MOST_LEARNED_ROWS, _MOST_LEARNED_CELLS = 50_000, 5_000_000
_MOST_SAMPLED_CELLS = 1_500_000  # of an embedding


class Population(NamedTuple):
    """The audited rows.

    Attributes:
        table: The rows.
        weights: How many people each stands for, over the mean of that.
        others: How much each group counts for a row of each group: in proportion to its size. A
            row's own counts only if it is a band, since a new number may fall in the same one.
        labels: Their true labels, if those are known.
        ration: If the model's calls are limited, the rows that each further sample may have.
    """

    table: Table
    weights: np.ndarray
    others: np.ndarray
    labels: np.ndarray | None = None
    ration: int | None = None

    @classmethod
    def of(
        cls,
        fitted: Fitted,
        table: Table,
        weights: np.ndarray | None = None,
        labels: np.ndarray | None = None,
    ) -> "Population":
        """By default, the rows count alike."""
        weights = np.ones(len(table.frame)) if weights is None else weights / weights.mean()
        sizes = np.bincount(table.rows.a, weights, fitted.num_groups)
        others = sizes * (1 - np.eye(len(sizes)) * (not fitted.schema.groups.bands))
        return cls(table, weights, others / (others.sum(axis=1, keepdims=True) + 1e-300), labels)

    def most(self, usual: int) -> int:
        """The rows of a sample: fewer than usual for a wide embedding, or under a budget."""
        wide = _MOST_SAMPLED_CELLS // max(self.table.rows.vectors.shape[1], 1)
        return min(usual, max(wide, 500), self.ration or usual)

    @property
    def pairs(self) -> np.ndarray:
        """The share of the total effect that goes from each group to each other."""
        sizes = np.bincount(self.table.rows.a, self.weights, len(self.others))
        return sizes[:, None] * self.others / sizes.sum()

    def mean(self, values: np.ndarray) -> np.ndarray:
        """The weighted mean over the rows."""
        return self.weights @ values / len(values)

    def by_group(self, values: np.ndarray) -> np.ndarray:
        """That of one number for each row, in each group."""
        a = self.table.rows.a
        return np.bincount(a, self.weights * values) / np.bincount(a, self.weights)

    def to_fit(self, seed: int, fitted: Fitted) -> Rows:
        """Rows of equal weight, as a generator's stages would be fitted to."""
        rows, y = self.labelled(seed, fitted)
        return procedure.comparable(fitted, rows, y if fitted.source == "labels" else None)

    def labelled(self, seed: int, fitted: Fitted) -> tuple[Rows, np.ndarray | None]:
        """Rows of equal weight, as many as a generator takes, and their labels."""
        copies, rows = frames.repeats(self.weights), self.table.rows
        chosen = copies[procedure.positions_to_fit(seed, fitted.schema, rows.a[copies])]
        return rows.take(chosen), None if self.labels is None else self.labels[chosen]

    def to_learn(self, seed: int, fitted: Fitted) -> np.ndarray:
        """The positions of as many rows as a regression needs, and of all in a small group."""
        width = 4 * sum(part.column.size for part in fitted.schema.parts) + 1
        width += self.table.rows.vectors.shape[1]
        size = min(_MOST_LEARNED_ROWS, max(_MOST_LEARNED_CELLS // width, 5_000))
        return stratified(np.random.default_rng(seed), self.table.rows.a, size)


def _visits(
    rng: np.random.Generator, weights: np.ndarray, a: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Another group for each row, and its weight, in each round. Many are sampled evenly."""
    if len(weights) - 1 > MOST_ROUNDS:
        places = (rng.random(len(a)) + np.arange(MOST_ROUNDS)[:, None]) / MOST_ROUNDS
        return [(rules.draw(weights[a], x), np.full(len(a), 1 / MOST_ROUNDS)) for x in places]
    targets = ((a + step) % len(weights) for step in range(1, len(weights)))
    return [(to, weights[a, to]) for to in targets]


class RowEffects(NamedTuple):
    """What happens to each of the model's numbers for each row, on average over its other groups.

    Attributes:
        own: The number for the row as it is.
        change: How far it rises.
        size: How far it moves, up or down.
        direct: The same when only the attribute changes.
    """

    own: np.ndarray
    change: np.ndarray
    size: np.ndarray
    direct: np.ndarray


def sees_attribute(model: Outputs, fitted: Fitted) -> bool:
    """Whether it is given a sensitive column. A stand-in for records names none, and sees all."""
    return not model.columns or bool({*map(str, model.columns)} & {*fitted.schema.groups.names})


def row_effects(
    rng: np.random.Generator, model: Outputs, fitted: Fitted, population: Population
) -> RowEffects:
    """Moves every row. On a table that is not huge, discrete cells take 4 draws or more."""
    table, parts, is_aware = population.table, [], sees_attribute(model, fitted)
    wanted = 4 if fitted.draws > 1 and len(table.frame) <= 50_000 and not population.ration else 1
    draws = math.ceil(wanted / (fitted.num_groups - 1))
    for batch in table.batches(draws + 1):
        part, terms = table.take(batch), []
        own, copies = model(part.frame), table.take(np.tile(batch, draws))
        for to, share in _visits(rng, population.others, part.rows.a):
            moved = copies.moved(fitted, np.tile(to, draws), rng)
            changes = model(moved.frame).reshape(-1, *own.shape) - own
            direct = model(part.relabelled(fitted, to).frame) - own if is_aware else 0 * own
            figures = changes.mean(axis=0), abs(changes).mean(axis=0), abs(direct)
            terms.append([share[:, None] * x for x in figures])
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
    def draw(
        cls, rng: np.random.Generator, fitted: Fitted, population: Population, seed: int
    ) -> "Sample":
        """Fewer rows where PCF needs more calls of the model for each."""
        size = np.clip(100_000 // (fitted.draws * (fitted.num_groups - 1)), 1000, 10_000)
        table, weights = population.table, population.weights
        positions = stratified(rng, table.rows.a, population.most(size))
        a, own = table.rows.a[positions], weights[positions]
        own = own * (np.bincount(table.rows.a, weights) / np.bincount(a, own))[a] / len(weights)
        to = rules.draw(population.others[a], rng.random(len(a)))
        return cls(table.take(positions), positions, own, to, seed)

    @classmethod
    def of_pairs(cls, rng: np.random.Generator, population: Population, seed: int) -> "Sample":
        """Rows of every group for each other group, however small. A row may serve several."""
        a, shares, found = population.table.rows.a, population.pairs, []
        members = [np.flatnonzero(a == group) for group in range(len(shares))]
        size = population.most(_PAIRED_ROWS)
        least = max(size // (len(shares) ** 2 - len(shares)), 2 if population.ration else 8)
        for group, to in itertools.permutations(range(len(shares)), 2):
            count = min(max(least, round(size * shares[group, to])), len(members[group]))
            weights = population.weights[rows := rng.choice(members[group], count, replace=False)]
            found.append((rows, shares[group, to] * weights / weights.sum(), np.full(count, to)))
        positions, weights, targets = map(np.concatenate, zip(*found, strict=True))
        return cls(population.table.take(positions), positions, weights, targets, seed)

    def by_pair(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Means and their standard errors, of shape (groups, groups, ...), and 0 with no rows."""
        count = self.to.max() + 1
        pair = self.table.rows.a * count + self.to
        shares = self.weights / np.bincount(pair, self.weights)[pair]
        mean = sparse.csr_array((shares, (pair, np.arange(len(pair)))), (count**2, len(pair)))
        sizes, means = np.bincount(pair, minlength=count**2)[:, None].clip(2), mean @ values
        stderrs = np.sqrt(mean.power(2) @ (values - means[pair]) ** 2 * sizes / (sizes - 1))
        return means.reshape(count, count, -1), stderrs.reshape(count, count, -1)

    def mean(self, values: np.ndarray) -> np.ndarray:
        """The table's mean of some values, and its standard error, stacked."""
        return np.array(metrics.mean(values, self.weights))

    def moved(self, fitted: Fitted) -> Table:
        """The rows in their other groups."""
        return self.table.moved(fitted, self.to, np.random.default_rng(self.seed))

    def changes(self, model: Outputs, fitted: Fitted, own: np.ndarray) -> np.ndarray:
        """How far the model's numbers rise from their `own`, which are for the whole table."""
        return model(self.moved(fitted).frame) - own[self.positions]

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
        score = functools.partial(examples.error, weights=self.weights)
        truth = [labels[self.positions] for labels in truth]
        errors = [np.transpose([*map(score, model.decisions(x), truth)]) for x in merits]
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
