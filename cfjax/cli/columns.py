"""What a column of text means, and how to spell new cells as it does."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from cfjax.cli import dates, numbers
from cfjax.cli.grids import Grid
from cfjax.cli.options import Options

# Among numbers, flags or dates these are missing. Among text they are labels.
_GAPS = (
    *("?", ".", "na", "n/a", "nan", "nat", "null", "none", "<na>", r"\n"),
    *("#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"),
)


@dataclasses.dataclass(frozen=True)
class Column:
    """A column of a file.

    Attributes:
        kind: What it holds. A code is a number with zeros before it.
        text: Its cells, exactly as the file has them.
        values: What they mean.
        format: Spells values that the file lacks.
    """

    kind: Literal["label", "flag", "number", "code", "date"]
    text: pd.Series
    values: pd.Series
    format: Callable[[pd.Series], pd.Series] = lambda values: values.astype(str)

    def spell(self, values: pd.Series) -> pd.Series:
        """Any values, each as the file most often spells it."""
        codes, distinct = pd.factorize(values)
        known, blank = self._spellings
        text = known.reindex(distinct).to_numpy(object, copy=True)
        if (new := pd.isna(text)).any():
            text[new] = self.format(pd.Series(distinct[new]))
        return pd.Series(np.append(text, blank)[codes], values.index, dtype="str")

    def rewrite(self, values: pd.Series) -> pd.Series:
        """The text of the file's own rows, now that they hold these values."""
        same = values.eq(self.values).fillna(False) | (values.isna() & self.values.isna())
        return self.text if same.all() else self.text.mask(~same, self.spell(values[~same]))

    @functools.cached_property
    def _spellings(self) -> tuple[pd.Series, str]:
        codes = pd.factorize(self.text)[0]
        rows = np.unique(codes, return_index=True)[1][(-np.bincount(codes)).argsort(kind="stable")]
        text, values = self.text.iloc[rows], self.values.iloc[rows]
        first = values.notna() & ~values.duplicated()
        return text[first].set_axis(values[first]), next(iter(text[values.isna()]), "")


class Habits(NamedTuple):
    """What one file shows, and a second file of the same columns may leave in doubt."""

    decimal: str | None = None
    date_orders: frozenset[str] = frozenset()
    labels: frozenset[str] = frozenset()


def read(grid: Grid, options: Options, known: Habits) -> tuple[dict[str, Column], Habits]:
    """Each column, indexed by line. What one leaves in doubt, the others may settle."""
    cells = {name: text.str.strip() for name, text in grid.cells.items()}
    cells = {name: text.mask(text.isin(["", *options.missing])) for name, text in cells.items()}
    given = {
        name: text[text.notna() & ~text.str.lower().isin(_GAPS)]
        for name, text in cells.items()
        if name not in {*options.text, *known.labels}
    }
    never_dates = {*options.sensitive, options.target}
    readings = {
        n: dates.readings(text, options) for n, text in given.items() if n not in never_dates
    }
    orders = {order for found in readings.values() if len(found) == 1 for order in found}
    orders |= {dates.order_of(options.date_format)} if options.date_format else known.date_orders
    plain = [text.drop_duplicates() for name, text in given.items() if not readings.get(name)]
    decimal = numbers.decimal_mark(plain, options, grid.sep, known.decimal)

    columns = {}
    for name, text in grid.cells.items():
        column = None
        if found := readings.get(name):
            values, layout = dates.choose(given[name], found, orders)
            spell = functools.partial(dates.spell, layout=layout)
            column = Column("date", text, values.reindex(text.index), spell)
        elif name in given and len(given[name]):
            column = _flags_or_numbers(text, given[name], decimal, options)
        elif cells[name].isna().all():
            column = Column("number", text, pd.Series(np.nan, text.index, name=name))
        columns[name] = column or Column("label", text, cells[name].str.normalize("NFC"))
    labels = frozenset(name for name, column in columns.items() if column.kind == "label")
    return columns, Habits(decimal, frozenset(orders), labels)


def _flags_or_numbers(
    text: pd.Series, given: pd.Series, decimal: str, options: Options
) -> Column | None:
    if (lower := given.str.lower()).isin(["true", "false"]).all():
        return Column("flag", text, (lower == "true").reindex(text.index))
    if not (is_number := numbers.are_numbers(given, decimal, options)).all():
        numbers.refuse_if_numeric(given, is_number)
        return None
    if (values := numbers.parse(given, decimal, options)) is None:
        return None
    if len(given) < len(text) and values.dtype.kind != "f" and values.abs().max() > 2**53:
        values = values.convert_dtypes()  # floats would round them
    padded = given[given.str.fullmatch(r"0\d+")].str.len()
    spell = functools.partial(numbers.spell, decimal=decimal, width=min(padded, default=0))
    return Column("code" if len(padded) else "number", text, values.reindex(text.index), spell)
