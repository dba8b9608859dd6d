"""A table's rows in their other groups, in batches that a model can be called on."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from cfjax.generators.tabular.fitted import Fitted
from cfjax.generators.tabular.rows import runs
from cfjax.tables.schema import Rows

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

    def become(self, fitted: Fitted, rows: Rows) -> "Table":
        """The same individuals with other cells."""
        return Table(fitted.schema.write(self.frame, self.rows, rows), rows)

    def batches(self, copies: int = 1) -> list[np.ndarray]:
        """Positions of few enough rows that so many copies of them fit in memory."""
        size = max(1, _BATCH_CELLS // (copies * self.frame.shape[1]))
        return np.split(np.arange(len(self.frame)), range(size, len(self.frame), size))


def average(
    fitted: Fitted, table: Table, function: Callable[[Table], np.ndarray], weights: np.ndarray
) -> np.ndarray:
    """Σₐ weights[a]·E function(the row in group a), over the generator's fixed draws."""
    parts = []
    for batch in table.batches(math.ceil(fitted.draws / 4)):  # most draws repeat another
        own, chances = table.take(batch), weights[batch]
        total = function(own).T * chances[np.arange(len(batch)), own.rows.a]
        for step in range(1, fitted.num_groups):
            row, moved, shares = fitted.outcomes(own.rows, (own.rows.a + step) % fitted.num_groups)
            values = function(own.take(row).become(fitted, moved)).T
            total += np.add.reduceat(values * shares * chances[row, moved.a], runs(row)[0], axis=-1)
        parts.append(total.T)
    return np.concatenate(parts)
