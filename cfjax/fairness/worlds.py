"""A table's rows in their other groups, in batches that a model can be called on."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from cfjax.fairness import methods
from cfjax.generators.tabular.fitted import Draw, Fitted
from cfjax.generators.tabular.rows import runs
from cfjax.tables.schema import Rows

Read = Callable[[pd.DataFrame], np.ndarray]

_BATCH_CELLS = 2_000_000


class Table(NamedTuple):
    """A frame, and what a schema read from it."""

    frame: pd.DataFrame
    rows: Rows

    @classmethod
    def read(cls, fitted: Fitted, frame: pd.DataFrame) -> "Table":
        """Reads a frame."""
        return cls(frame, fitted.schema.read(frame))

    def take(self, positions: np.ndarray) -> "Table":
        """Some of the rows, under their own index labels."""
        return Table(self.frame.iloc[positions], self.rows.take(positions))

    def become(self, fitted: Fitted, rows: Rows, *, centred: bool = False) -> "Table":
        """The same individuals with other cells."""
        return Table(fitted.schema.write(self.frame, self.rows, rows, centred=centred), rows)

    def relabelled(self, fitted: Fitted, to: np.ndarray, *, centred: bool = False) -> "Table":
        """The same cells, but for the attribute's."""
        return self.become(fitted, self.rows._replace(a=to), centred=centred)

    def moved(self, fitted: Fitted, to: np.ndarray, draw: Draw) -> "Table":
        """What the rows would have been in the groups `to`. See `Fitted.move`."""
        if fitted.edit:
            edited = fitted.edit(self.frame, fitted.schema.groups, self.rows.a, to)
            return Table.read(fitted, edited)
        return self.become(fitted, fitted.move(self.rows, to, draw))

    def batches(self, copies: int = 1) -> list[np.ndarray]:
        """Positions of few enough rows that so many copies of them fit in memory."""
        size = max(1, _BATCH_CELLS // (copies * self.frame.shape[1]))
        return np.split(np.arange(len(self.frame)), range(size, len(self.frame), size))


def average(fitted: Fitted, table: Table, read: Read) -> np.ndarray:
    """PCF's mean of `read` over each row's groups, and over the generator's fixed draws."""
    found, count, weights = [], fitted.num_groups, fitted.weights(table.rows)
    for batch in table.batches(math.ceil(fitted.draws / 4) * (count - 1)):  # most draws repeat
        groups = (table.rows.a[batch, None] + np.arange(count)) % count
        own, values, world, chances = _outcomes(fitted, table.take(batch), groups[:, 1:], read)
        means = np.add.reduceat(values * chances[:, None], runs(world)[0])
        values = np.hstack([own[:, None], means.reshape(len(batch), count - 1, -1)])
        found.append(methods.average(values, weights[batch[:, None], groups]))
    return np.concatenate(found)


def _outcomes(fitted: Fitted, table: Table, to: np.ndarray, read: Read) -> tuple[np.ndarray, ...]:
    """The values of the rows and their outcomes; and each outcome's place in `to`, and chance."""
    count, others = to.shape
    row = np.arange(count).repeat(others)
    if fitted.edit:
        moved = table.take(row).moved(fitted, to.ravel(), row).frame
        return read(table.frame), read(moved), np.arange(to.size), np.ones(to.size)
    world, rows, chances = fitted.outcomes(table.rows.take(row), to.ravel())
    # One call for the rows and all their outcomes, since a model's overhead may outweigh both.
    copies = table.take(np.append(np.arange(count), row[world]))
    frame = copies.become(fitted, Rows.join([table.rows, rows]), centred=True).frame
    return *np.split(read(frame), [count]), world, chances
