"""What a table's columns are, learned once and then used to read and write any of its rows."""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from cfjax.tables import block, cells, kinds, planning
from cfjax.tables.block import Block
from cfjax.tables.encoding import Encoding
from cfjax.tables.fields import Field
from cfjax.tables.groups import Groups
from cfjax.tables.layout import Layout
from cfjax.tables.rules import Columns

MOST_ROWS, MOST_COLUMNS, MOST_COORDINATES = 10_000_000, 500, 2_000
_MOST_SEARCHED = 100_000  # rows, for rules


class Rows(NamedTuple):
    """Rows of a table as numbers, one for each field or part, and the index of each one's group.

    The work on them goes by column, so `numbers` is best kept in Fortran order. `vectors` has the
    cells of the table's embedding, and in most tables no column.
    """

    numbers: np.ndarray
    a: np.ndarray
    vectors: np.ndarray

    @classmethod
    def join(cls, parts: Iterable["Rows"]) -> "Rows":
        """One after another."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, positions: np.ndarray) -> "Rows":
        """The rows at these positions, which are no mask."""
        numbers = self.numbers.T.take(positions, axis=1).T
        return Rows(numbers, self.a[positions], self.vectors[positions])


@dataclasses.dataclass(frozen=True)
class Schema:
    """What was learned of a table's columns.

    Attributes:
        groups: The sensitive columns, and their labels.
        fields: The modelled columns, by name.
        carried: Why each other column is carried unchanged.
        encoding: The parts of the fields that a generator moves, and the rules for the rest.
        block: The columns of an embedding, which are no fields.
    """

    groups: Groups
    fields: tuple[Field, ...]
    carried: dict[str, str]
    encoding: Encoding
    block: Block = dataclasses.field(default_factory=Block)

    @classmethod
    def infer(
        cls,
        frame: pd.DataFrame,
        sensitive: Sequence[str],
        unaffected: Collection[str] | None,
        quantities: Collection[str] = (),
        distinct: np.ndarray | None = None,
        fewer_bands: int | None = 0,
    ) -> "Schema":
        """Learns a table's columns, but not yet its rules.

        Args:
            frame: The table.
            sensitive: The attribute's columns.
            unaffected: The columns that it cannot change. None means those set at birth.
            quantities: Columns whose numbers are known to be no codes.
            distinct: The table's `distinct_rows`, if they are at hand.
            fewer_bands: Than usual, for a continuous attribute. None leaves it uncut.
        """
        columns = by_name(frame, sensitive=sensitive, unaffected=unaffected or ())
        check_size(*frame.shape)
        if frame.empty:
            raise ValueError("the table has no rows")
        if both := set(sensitive) & set(unaffected or ()):
            raise ValueError(f"{both.pop()!r} cannot be both sensitive and unaffected")
        attribute = [columns[name] for name in sensitive]
        groups = Groups.infer(attribute, fewer_bands)
        a = groups.read(attribute)
        distinct = distinct_rows(frame) if distinct is None else distinct

        def infer(name: str) -> Field | str:
            kind = functools.partial(
                kinds.infer, columns[name], a, distinct=distinct, quantity=name in quantities
            )
            found = kind(affected=name not in (unaffected or ()))
            if unaffected is not None or isinstance(found, str):
                return found
            at_birth = kinds.is_set_at_birth(found, columns[name], attribute)
            return kind(affected=False) if at_birth else found

        found = {name: infer(name) for name in sorted(columns.keys() - set(sensitive))}
        fields = tuple(field for field in found.values() if isinstance(field, Field))
        carried = {name: why for name, why in found.items() if isinstance(why, str)}
        return cls(groups, fields, carried, Encoding(fields))

    def with_rules(
        self, table: pd.DataFrame | Rows, order: Sequence[str] = (), nodes: Collection[str] = ()
    ) -> "Schema":
        """The same, with the rules of a frame or its distinct rows. See `planning.plan`."""
        rows = table if isinstance(table, Rows) else self.read(table).take(distinct_rows(table))
        if len(rows.a) > _MOST_SEARCHED:  # a sample, with every level of every column
            labelled = [x for x, f in zip(rows.numbers.T, self.fields, strict=True) if f.labels]
            firsts = [np.flatnonzero(~pd.Series(x).duplicated()) for x in (rows.a, *labelled)]
            sample = np.random.default_rng(0).choice(len(rows.a), _MOST_SEARCHED, replace=False)
            rows = rows.take(np.unique(np.concatenate([sample, *firsts])))
        encoding, held = planning.plan(self.fields, self.columns(rows), rows.a, order, nodes)
        if (size := sum(part.column.size for part in encoding.parts)) > MOST_COORDINATES:
            raise ValueError(
                f"the table has {size:,} numeric columns and levels in all, and the most is "
                f"{MOST_COORDINATES:,}; merge rare levels"
            )
        fields = (
            dataclasses.replace(f, affected=False) if f.name in held else f for f in self.fields
        )
        return dataclasses.replace(self, fields=tuple(fields), encoding=encoding)

    @property
    def unmodelled(self) -> dict[str, str]:
        """The carried columns that vary, and so may hold something about the group."""
        blank = kinds.EMPTY, kinds.CONSTANT
        return {name: why for name, why in self.carried.items() if why not in blank}

    @property
    def parts(self) -> tuple[Field, ...]:
        """What a generator sees."""
        return self.encoding.parts

    @property
    def layout(self) -> Layout:
        """The coordinates of the parts. There must be an affected one."""
        return self.encoding.layout

    def read(self, frame: pd.DataFrame) -> Rows:
        """Finds the columns by name, and checks their cells."""
        needed = [*self.groups.names, *(field.name for field in self.fields)]
        columns = by_name(self.block.rest(frame), fit=needed)
        numbers = np.empty((len(frame), len(self.fields)), order="F")
        for place, field in enumerate(self.fields):
            numbers[:, place] = field.read(columns[field.name])
        a = self.groups.read([columns[name] for name in self.groups.names])
        return Rows(numbers, a, self.block.read(frame))

    def write(
        self, frame: pd.DataFrame, before: Rows, after: Rows, *, centred: bool = False
    ) -> pd.DataFrame:
        """The frame that was read as `before`, with the cells that differ in `after` replaced.

        A continuous attribute keeps its rank within its band, unless it is `centred` there.
        """
        columns = by_name((rest := self.block.rest(frame)).reset_index(drop=True))
        old, new = self.columns(before), self.columns(after)
        columns |= self.groups.write(columns, before.a, after.a, centred=centred)
        for field in self.fields:
            columns[field.name] = field.write(columns[field.name], old[field.name], new[field.name])
        rest = pd.DataFrame(columns, copy=False).set_axis(rest.columns, axis=1)
        return self.block.write(frame, rest.set_axis(frame.index), after.vectors)

    def columns(self, rows: Rows) -> Columns:
        """The fields' numbers by name."""
        return dict(zip((field.name for field in self.fields), rows.numbers.T, strict=True))

    def parts_of(self, rows: Rows, rng: np.random.Generator | None = None) -> np.ndarray:
        """The numbers of the rows' parts, in a random draw or else in the median one."""
        shape = len(rows.a), self.encoding.noise_size
        noise = np.full(shape, 0.5) if rng is None else rng.random(shape)
        return stack(self.encoding.split(self.columns(rows), noise), self.parts, len(rows.a))

    def far(self, rows: Rows) -> list[str]:
        """The columns in which over 1% of the cells lie well beyond the range seen in fit."""
        found = []
        for field, x in zip(self.fields, rows.numbers.T, strict=True):
            if field.scale is not None and not field.labels:
                low, high = field.scale.low, field.scale.high
                if np.sum(abs(x - x.clip(low, high)) > (high - low) / 4) > len(x) / 100:
                    found.append(field.name)
        return found


def stack(columns: Columns, fields: Sequence[Field], count: int) -> np.ndarray:
    """The numbers of some fields, of shape (rows, fields)."""
    return np.array([columns[field.name] for field in fields], float).reshape(len(fields), count).T


def distinct_rows(frame: pd.DataFrame) -> np.ndarray:
    """The rows that are no copy of another. Where rows could be equal by chance, all of them."""
    plain = [cells.dense(column) for _, column in frame.items() if cells.form_of(column)]
    if len(plain) < 3:
        return np.arange(len(frame))
    first = ~pd.concat(plain, axis=1, ignore_index=True).duplicated().to_numpy()
    copies = not first.all() and any(c.nunique() > 0.9 * first.sum() for c in plain)
    return np.flatnonzero(first) if copies else np.arange(len(frame))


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


def check_size(rows: int, columns: int, *, dense: bool = False) -> None:
    """Refuses a table beyond the limits. Some of the columns may be `dense`, as an embedding's."""
    if rows > MOST_ROWS:
        raise ValueError(f"the table has more than {MOST_ROWS:,} rows, the limit; take a sample")
    if columns > MOST_COLUMNS + dense * block.MOST_COLUMNS:
        raise ValueError(
            f"the table has {columns:,} columns, and the limit is {MOST_COLUMNS}"
            + f", beside {block.MOST_COLUMNS:,} dense ones" * dense
        )


def names_of(columns: object) -> list[str]:
    """One column's name, or several, as a list of text."""
    several = pd.api.types.is_list_like(columns)
    return [] if columns is None else [str(name) for name in (columns if several else [columns])]  # type: ignore[attr-defined]
