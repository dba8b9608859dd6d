"""A table's rows in their other groups, in batches that a model can be called on."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from cfjax.generators.tabular.fitted import Fitted, hashes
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
    draws, others, parts = fitted.draws, fitted.num_groups - 1, []
    for batch in table.batches(draws * others):
        own = table.take(batch)
        row, step, draw = np.indices((len(batch), others, draws)).reshape(3, -1)
        to = (own.rows.a[row] + 1 + step) % fitted.num_groups
        moved = fitted.move(own.rows.take(row), to, draw)
        first, which = _distinct(moved, draws)
        values = function(own.take(row[first]).become(fitted, moved.take(first)))[which]
        values = values.T * weights[batch[row], to] / draws
        total = values.reshape(*values.shape[:-1], len(batch), -1).sum(axis=-1)
        parts.append((total + function(own).T * weights[batch, own.rows.a]).T)
    return np.concatenate(parts)


def _distinct(rows: Rows, draws: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows that repeat no earlier one in their run of draws, and each row's place in those."""
    if draws == 1:
        return (every := np.arange(len(rows.a))), every
    keys = hashes(rows).reshape(-1, draws)
    twin = (keys[..., None] == keys[:, None]).argmax(axis=-1)
    is_first = twin == np.arange(draws)
    places = is_first.cumsum().reshape(twin.shape) - 1
    return np.flatnonzero(is_first), np.take_along_axis(places, twin, axis=1).ravel()
