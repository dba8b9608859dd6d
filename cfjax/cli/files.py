"""Reads and writes the command's tables. A cell that did not change is written as it was."""

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from pandas.api.types import infer_dtype, is_float_dtype

from cfjax.cli import columns, grids, numbers
from cfjax.cli.columns import Column, Habits
from cfjax.cli.options import Options, resolve
from cfjax.tables.schema import by_name, check_size

_PARQUET = (".parquet", ".pq")
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_TOTAL = r"(?i)(grand |sub-?)?totals?\b|(sum|summe|gesamt|all|overall|average|mean)\W*$"


@dataclasses.dataclass(frozen=True)
class Source:
    """A table, and how its file had it.

    Attributes:
        table: The values. Rows are numbered from 1, unless a Parquet file labels them.
        habits: What a second file of the same columns may rely on.
        columns: A CSV file's or a workbook's columns.
        header: What their header calls them.
        sep: What separates the cells.
        true_dates: The columns that the user or a workbook calls dates.
        arrow: A Parquet file's own columns.
    """

    table: pd.DataFrame
    habits: Habits
    columns: dict[str, Column] = dataclasses.field(default_factory=dict)
    header: dict[str, str] = dataclasses.field(default_factory=dict)
    sep: str = ","
    true_dates: frozenset[str] = frozenset()
    arrow: dict[str, pa.ChunkedArray] = dataclasses.field(default_factory=dict)


def read(path: Path, options: Options, like: Source | None = None) -> Source:
    """Reads a file of the kind that its name says, and perhaps as another one was read."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file")
    try:
        if path.suffix.lower() in _PARQUET:
            return _from_parquet(path, options)
        reader = grids.read_workbook if path.suffix.lower() in grids.WORKBOOKS else grids.read_csv
        return _from_grid(reader(path, options), options, like.habits if like else Habits())
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {options.encoding} text; name its encoding, as in --encoding=cp1252 or "
            "--encoding=utf-16. If it is not text, its name must end in .parquet, .xlsx or .gz"
        ) from error
    except (ValueError, OSError, pa.ArrowException) as error:
        raise ValueError(f"{path}: {error}") from error


def _from_grid(grid: grids.Grid, options: Options, known: Habits) -> Source:
    names = list(grid.cells)
    unused = set(names) - {resolve(name, names) for name in options.columns or names}
    options = dataclasses.replace(
        options,
        sensitive=[resolve(name, names) for name in options.sensitive],
        target=options.target and resolve(options.target, names),
        text=[*unused, *(resolve(name, names) for name in options.text)],
        dates=[resolve(name, names) for name in options.dates],
    )
    by_name(grid.cells, **{"--sensitive": options.sensitive})
    _check_rows(grid.cells, options)
    found, habits = columns.read(grid, options, known)
    rows = pd.RangeIndex(1, len(grid.cells) + 1)
    found = {
        name: dataclasses.replace(
            one, text=one.text.set_axis(rows), values=one.values.set_axis(rows)
        )
        for name, one in found.items()
    }
    return Source(
        pd.DataFrame({name: column.values for name, column in found.items()}),
        habits,
        found,
        dict(zip(names, grid.header, strict=True)),
        grid.sep,
        frozenset([*options.dates, *(names[place] for place in grid.dates)]),
    )


def _check_rows(cells: pd.DataFrame, options: Options) -> None:
    """Points to a row that is in no group, as a row of totals is not."""
    for name in options.sensitive:
        groups = cells[name].str.strip()
        alone = (groups == groups.iloc[-1]).sum() == 1
        if alone and cells.iloc[-1].str.strip().str.match(_TOTAL).any() and len(cells) > 2:
            raise ValueError(f"the last row, line {cells.index[-1]}, looks like totals; delete it")
        if len(blank := groups[groups == ""]):
            raise ValueError(
                f"line {blank.index[0]}: the sensitive column {name!r} has a missing value, and "
                f"{len(blank):,} in all; delete a row of totals, units or notes, and give every "
                "other row a group"
            )


def _from_parquet(path: Path, options: Options) -> Source:
    with path.open("rb") as stream, pq.ParquetFile(stream) as file:
        check_size(file.metadata.num_rows, len(file.schema_arrow), dense=True)
        arrow = file.read()
    table = arrow.to_pandas().rename(columns=str)
    stored = {name: arrow[name] for name in table if name in arrow.column_names}
    for name, cells in stored.items():
        rounded = pa.types.is_integer(cells.type) and is_float_dtype(table[name])
        if rounded and table[name].abs().max() >= 2**53:
            kind = pd.UInt64Dtype() if cells.type == pa.uint64() else pd.Int64Dtype()
            table[name] = kind.__from_arrow__(cells)
    if not _has_labels(table):
        table = table.set_axis(pd.RangeIndex(1, len(table) + 1))
    labels = frozenset(name for name, cells in table.items() if infer_dtype(cells) == "string")
    return Source(
        table, Habits(options.decimal, labels=labels), sep=options.sep or ",", arrow=stored
    )


def _has_labels(table: pd.DataFrame) -> bool:
    return any(table.index.names) or not isinstance(table.index, pd.RangeIndex)


def check_writable(path: Path) -> None:
    """Refuses a name that promises a format which `write` does not give."""
    if path.suffix.lower() in (*grids.WORKBOOKS, ".zip", ".xz"):
        raise ValueError(f"--out can be a .csv, .tsv, .csv.gz or .parquet file; got {path}")


def write(frame: pd.DataFrame, source: Source, file: BinaryIO, path: Path) -> None:
    """Writes the source's rows, whose cells may have changed, and whose columns may be more."""
    if path.suffix.lower() in _PARQUET:
        pq.write_table(_arrow(frame, source), file)
        return
    if _has_labels(frame):
        frame = frame.reset_index()
    text = {name: _defused(_text(cells, source)) for name, cells in frame.items()}
    pd.DataFrame({name: cells.array for name, cells in text.items()}).to_csv(
        file,
        header=list(_defused(pd.Series([source.header.get(name, str(name)) for name in frame]))),
        index=False,
        sep="\t" if ".tsv" in path.suffixes else source.sep,
        compression=_COMPRESSIONS.get(path.suffix.lower()),
        lineterminator="\r\n",  # so that a cell with either character is quoted
    )


def _arrow(frame: pd.DataFrame, source: Source) -> pa.Table:
    frame = frame.copy()
    for name, column in source.columns.items():
        if column.kind in ("label", "code"):
            frame[name] = column.rewrite(frame[name]).mask(frame[name].isna())
    for name in _nested(source):
        frame[name] = None
    table = pa.Table.from_pandas(frame, preserve_index=_has_labels(frame))
    for name, cells in source.arrow.items():
        if name not in _nested(source) and not frame[name].equals(source.table[name]):
            new = table[name]
            with contextlib.suppress(pa.ArrowException):  # unless the type cannot hold them
                new = new.cast(cells.type)
            cells = new
        table = table.set_column(table.column_names.index(name), name, cells)
    return table


def _nested(source: Source) -> list[str]:
    """The columns of lists, maps and records, which are never modelled."""
    return [name for name, cells in source.arrow.items() if pa.types.is_nested(cells.type)]


def _text(cells: pd.Series, source: Source) -> pd.Series:
    if cells.name in source.columns:
        return source.columns[cells.name].rewrite(cells)
    if cells.name in _nested(source):
        nested = source.arrow[cells.name].to_pylist()
        text = pd.Series(
            [json.dumps(x, ensure_ascii=False, default=str) for x in nested], cells.index
        )
    elif is_float_dtype(cells):
        text = numbers.spell(cells, source.habits.decimal or ".")
    else:
        text = cells.astype(str)
    return text.mask(cells.isna(), "").astype("str")


def _defused(text: pd.Series) -> pd.Series:
    """Puts an apostrophe before text that a spreadsheet would run."""
    risky = text.str.match("[\t\r]|[\\s\u00a0]*[-=+@]")
    number = text.str.fullmatch(" *[-+]([\\d.,'’ \u00a0\u202f]+([eE][-+]?\\d+)?)? *")
    return text.mask(risky & ~number, "'" + text)
