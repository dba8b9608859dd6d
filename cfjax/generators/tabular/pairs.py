"""True counterfactual pairs: reads them, and grades a generator on them."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pandas as pd

from cfjax.generators.tabular.fitted import Fitted, hashes
from cfjax.tables import frames
from cfjax.tables.frames import TableLike
from cfjax.tables.schema import Rows, Schema

FEWEST = 10
_DRAWS = 8


class Twins(NamedTuple):
    """Rows of a table, what each truly is in another group, and where the rows lie in the table."""

    own: pd.DataFrame
    other: pd.DataFrame
    places: np.ndarray

    @classmethod
    def match(cls, frame: pd.DataFrame, pairs: TableLike, sensitive: list[str]) -> "Twins":
        """Finds each twin's row by its index label. With two groups, it need not name its own."""
        other = frames.as_pandas(pairs)
        if not isinstance(pairs, pd.DataFrame):
            if len(other) != len(frame):
                raise ValueError(
                    f"pairs has {len(other):,} rows and no index, so it must have one for each of "
                    f"X's {len(frame):,}. For fewer, pass pd.DataFrame(twins, index=rows)"
                )
            other = other.set_axis(frame.index)
        if len(other) < FEWEST:
            raise ValueError(f"pairs needs {FEWEST} rows or more; got {len(other)}")
        if len(strange := other.index.difference(frame.index, sort=False)):
            raise ValueError(
                f"a twin has the index label of its row, but X has no row {strange.tolist()[0]!r}"
            )
        places = np.flatnonzero(frame.index.isin(other.index))
        if isinstance(pairs, pd.DataFrame):
            if not (labels := frame.index[places]).is_unique:
                raise ValueError(
                    f"X has several rows labelled {labels[labels.duplicated()].tolist()[0]!r}, so "
                    "pairs cannot say which has the twin"
                )
            places = places[labels.get_indexer(other.index)]
        own = frame.iloc[places]
        is_attribute = frame.columns.map(str).isin(sensitive)
        if not hasattr(pairs, "columns") and other.shape[1] == np.sum(~is_attribute):
            other = other.set_axis(frame.columns[~is_attribute], axis=1)
        elif not hasattr(pairs, "columns") and other.shape[1] == frame.shape[1]:
            other = other.set_axis(frame.columns, axis=1)
        for name in frame.columns[is_attribute].difference(other.columns):
            if len(sensitive) > 1 or len(groups := frame[name].unique()) != 2:
                raise ValueError(f"pairs needs the column {name!r}, to say each twin's group")
            opposite = pd.Series(groups).iloc[1 * (own[name] == groups[0]).to_numpy(bool)]
            other = pd.concat([other, opposite.set_axis(other.index).rename(name)], axis=1)
        if len(lacking := frame.columns.difference(other.columns, sort=False)):
            raise ValueError(f"pairs must have X's columns, but lacks {lacking[0]!r}")
        return cls(own, other[frame.columns], places)

    def take(self, positions: np.ndarray) -> "Twins":
        """Some of the pairs."""
        return Twins(self.own.iloc[positions], self.other.iloc[positions], self.places[positions])

    def read(self, schema: Schema) -> "Pairs":
        """Their numbers."""
        own, other = schema.read(self.own), schema.read(self.other)
        if (same := own.a == other.a).any():
            raise ValueError(
                f"a twin must be in another group than its row, but {same.sum():,} of the "
                f"{len(same):,} are not, such as {self.other.index.tolist()[same.argmax()]!r}"
            )
        return Pairs(own, other)


class Pairs(NamedTuple):
    """The same, as a schema reads them."""

    own: Rows
    other: Rows

    @property
    def groups(self) -> np.ndarray:
        """Of shape (2, pairs)."""
        return np.array([self.own.a, self.other.a])

    @property
    def keys(self) -> np.ndarray:
        """A hash of each pair, which is the same from either side."""
        return hashes(self.own) + hashes(self.other)

    @property
    def changed(self) -> np.ndarray:
        """A mask of the fields that differ in some pair."""
        own, other = self.own.numbers, self.other.numbers
        return np.any((own != other) & ~(np.isnan(own) & np.isnan(other)), axis=0)

    def take(self, positions: np.ndarray) -> "Pairs":
        """Some of the pairs."""
        return Pairs(self.own.take(positions), self.other.take(positions))

    def errors(self, fitted: Fitted, seed: int) -> np.ndarray:
        """Each pair's squared distance from its generated rows, and between its own two rows.

        The columns are standardised, and a discrete one counts by its mean over some draws.
        """
        rng, found = np.random.default_rng(seed), np.zeros((2, len(self.own.a)))
        draws = range(_DRAWS if fitted.draws > 1 else 1)
        for source, target in (self, self[::-1]):
            truth = _place(fitted, target)
            moved = np.mean([_place(fitted, fitted.move(source, target.a, rng)) for _ in draws], 0)
            found += [np.sum((x - truth) ** 2, axis=1) for x in (moved, _place(fitted, source))]
        return found


def _place(fitted: Fitted, rows: Rows) -> np.ndarray:
    blind = rows._replace(a=np.zeros_like(rows.a))
    vectors = [fitted.embedding.units.standardise(rows.vectors)] if fitted.embedding else []
    return np.hstack([fitted.part_coordinates(blind, fitting=True), *vectors])


@dataclasses.dataclass(frozen=True)
class PairCheck:
    """How near a generator comes to true counterfactuals that it was not fitted to.

    Attributes:
        error: Its squared error, over that of leaving the rows as they are: 0 is exact.
        stderr: The standard error of that.
        pairs: Their number.
    """

    error: float
    stderr: float
    pairs: int

    @classmethod
    def of(cls, errors: np.ndarray) -> "PairCheck | None":
        """From what `Pairs.errors` gave. None if the twins differ in nothing that is modelled."""
        missed, whole = errors
        if not whole.any():
            return None
        ratio = missed.sum() / whole.sum()
        stderr = np.std(missed - ratio * whole, ddof=1) / len(whole) ** 0.5 / whole.mean()
        return cls(float(ratio), float(stderr), len(whole))

    def __str__(self) -> str:
        return (
            f"{self.error:.3f} ± {self.stderr:.3f} of the squared distance to the true rows, on "
            f"{self.pairs:,} held-out pairs"
        )
