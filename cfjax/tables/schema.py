"""What a table's columns are, learned once and then used to read and write any of its rows."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from cfjax.tables import fields
from cfjax.tables.fields import Field
from cfjax.tables.groups import Groups
from cfjax.tables.layout import Layout

MOST_ROWS, MOST_COLUMNS, MOST_COORDINATES = 10_000_000, 500, 2_000


class Rows(NamedTuple):
    """Rows of a table as numbers, one for each field, and the index of each one's group."""

    numbers: np.ndarray
    a: np.ndarray

    def take(self, positions: np.ndarray | slice) -> "Rows":
        """Some of the rows."""
        return Rows(self.numbers[positions], self.a[positions])


@dataclasses.dataclass(frozen=True)
class Schema:
    """A table's groups, its modelled columns by name, and why the others are carried unchanged."""

    groups: Groups
    fields: tuple[Field, ...]
    carried: dict[str, str]

    @classmethod
    def infer(
        cls, frame: pd.DataFrame, sensitive: Sequence[str], unaffected: Collection[str]
    ) -> "Schema":
        """Learns the schema of a table."""
        columns = by_name(frame, sensitive=sensitive, unaffected=unaffected)
        check_size(*frame.shape)
        if frame.empty:
            raise ValueError("the table has no rows")
        if both := set(sensitive) & set(unaffected):
            raise ValueError(f"{both.pop()!r} cannot be both sensitive and unaffected")
        groups = Groups.infer([columns[name] for name in sensitive])
        a = groups.read([columns[name] for name in sensitive])
        found = {
            name: fields.infer(columns[name], a, affected=name not in unaffected)
            for name in sorted(columns.keys() - set(sensitive))
        }
        modelled = tuple(field for field in found.values() if isinstance(field, Field))
        if (size := sum(field.column.size for field in modelled)) > MOST_COORDINATES:
            raise ValueError(
                f"the table has {size:,} numeric columns and levels in all, and the most is "
                f"{MOST_COORDINATES:,}; merge rare levels"
            )
        return cls(groups, modelled, {n: why for n, why in found.items() if isinstance(why, str)})

    @property
    def unmodelled(self) -> dict[str, str]:
        """The carried columns that vary, and so may hold something about the group."""
        blank = fields.EMPTY, fields.CONSTANT
        return {name: why for name, why in self.carried.items() if why not in blank}

    @property
    def layout(self) -> Layout:
        """The coordinates of a row. There must be an affected field."""
        return Layout([field.column for field in self.fields])

    def read(self, frame: pd.DataFrame) -> Rows:
        """Finds the columns by name, and checks their cells."""
        columns = by_name(frame, fit=[*self.groups.names, *(field.name for field in self.fields)])
        numbers = np.empty((len(frame), len(self.fields)))
        for place, field in enumerate(self.fields):
            numbers[:, place] = field.read(columns[field.name])
        return Rows(numbers, self.groups.read([columns[name] for name in self.groups.names]))

    def write(self, frame: pd.DataFrame, before: Rows, after: Rows) -> pd.DataFrame:
        """The frame that was read as `before`, with the cells that differ in `after` replaced."""
        columns = by_name(frame.reset_index(drop=True))
        for place, field in enumerate(self.fields):
            numbers = before.numbers[:, place], after.numbers[:, place]
            columns[field.name] = field.write(columns[field.name], *numbers)
        if np.any(before.a != after.a):
            for place, name in enumerate(self.groups.names):
                columns[name] = self.groups.write(place, columns[name], after.a)
        return pd.DataFrame(columns).set_axis(frame.columns, axis=1).set_axis(frame.index)

    def encode(self, rows: Rows, noise: np.ndarray, *, fitting: bool = False) -> np.ndarray:
        """A coordinate or a level for each field, with NaN for missing cells."""
        x = np.empty_like(rows.numbers)
        for place, field in enumerate(self.fields):
            x[:, place] = field.encode(rows.numbers[:, place], noise[:, place], fitting=fitting)
        return x

    def expand(self, x: np.ndarray) -> np.ndarray:
        """Makes the levels of `encode` one-hot, which gives rows in the `layout`."""
        sizes = [field.column.size for field in self.fields]
        parts = (
            v[:, None] == np.arange(n) if n > 1 else v for v, n in zip(x.T, sizes, strict=True)
        )
        return np.column_stack([x[:, :0], *parts])

    def decode(self, x: np.ndarray, before: Rows) -> np.ndarray:
        """The numbers of rows in the `layout`, which came from `before`."""
        parts = zip(self.fields, self.layout.slices, before.numbers.T, strict=True)
        return np.column_stack([field.decode(x[:, span], old) for field, span, old in parts])


def by_name(frame: pd.DataFrame, **needed: Collection[str]) -> dict[str, pd.Series]:
    """A frame's columns by the text of their names. Each keyword lists names that must be there."""
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(
            "X must be a pandas DataFrame that includes the sensitive column; got "
            f"{type(frame).__name__}. In a Pipeline, use set_output(transform='pandas')"
        )
    columns = {str(name): column for name, column in frame.items()}
    if len(columns) < frame.shape[1]:
        names = pd.Index(map(str, frame.columns))
        raise ValueError(
            f"the table has more than one column named {names[names.duplicated()][0]!r}"
        )
    for source, names in needed.items():
        if lacking := [name for name in names if name not in columns]:
            origin = "was there in fit" if source == "fit" else f"{source} names"
            known = ", ".join(map(repr, list(columns)[:30])) + ", …" * (len(columns) > 30)
            raise ValueError(
                f"the table has no column {lacking[0]!r}, which {origin}; it has {known}"
            )
    return columns


def check_size(rows: int, columns: int) -> None:
    """Refuses a table beyond the limits."""
    if rows > MOST_ROWS:
        raise ValueError(f"the table has more than {MOST_ROWS:,} rows, the limit; take a sample")
    if columns > MOST_COLUMNS:
        raise ValueError(f"the table has {columns:,} columns, and the limit is {MOST_COLUMNS}")


def names_of(columns: object) -> list[str]:
    """One column's name, or several, as a list of text."""
    several = pd.api.types.is_list_like(columns)
    return [] if columns is None else [str(name) for name in (columns if several else [columns])]  # type: ignore[attr-defined]
