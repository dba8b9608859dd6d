"""Reads and writes the command's tables: Parquet if the name says so, and otherwise CSV."""

import csv
import itertools
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from cfjax.cli.dialect import Dialect
from cfjax.tables.schema import check_size

_CHUNK_ROWS, _TITLE_ROWS = 50_000, 30
_SEPARATORS = {",": ",", ";": "';'", "\t": "tab", "|": "'|'"}


def is_parquet(path: Path) -> bool:
    """Whether the name asks for Parquet."""
    return path.suffix.lower() in (".parquet", ".pq")


def read(path: Path, dialect: Dialect, expected: Sequence[str]) -> pd.DataFrame:
    """A table that should have one of the `expected` columns, which helps to find its header."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file")
    try:
        return _read_parquet(path) if is_parquet(path) else _read_csv(path, dialect, expected)
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {dialect.encoding.removesuffix('-sig')} text; save it as CSV in UTF-8, "
            "or name its encoding, as in --encoding=cp1252 or --encoding=utf-16"
        ) from error
    except (ValueError, pa.ArrowException) as error:
        raise ValueError(f"{path}: {error}") from error


def _read_parquet(path: Path) -> pd.DataFrame:
    metadata = pq.read_metadata(path)
    check_size(metadata.num_rows, metadata.num_columns)
    table = pd.read_parquet(path)
    return table if _has_labels(table) else table.set_axis(pd.RangeIndex(1, len(table) + 1))


def _has_labels(table: pd.DataFrame) -> bool:
    return any(table.index.names) or not isinstance(table.index, pd.RangeIndex)


def _read_csv(path: Path, dialect: Dialect, expected: Sequence[str]) -> pd.DataFrame:
    with path.open("rb") as file:
        check_size(sum(block.count(b"\n") for block in iter(lambda: file.read(2**22), b"")) - 1, 0)
    with path.open(encoding=dialect.encoding, newline="") as file:
        _check_header(
            list(itertools.islice(file, dialect.skip_rows + _TITLE_ROWS)), dialect, expected
        )
        file.seek(0)
        records = _records(itertools.islice(file, dialect.skip_rows, None), dialect)
        header = next(records)[1]
        check_size(0, len(header))
        chunks = []
        while chunk := dict(itertools.islice(records, _CHUNK_ROWS)):
            chunks.append(pd.DataFrame(chunk.values(), list(chunk), dtype="str"))
    if not chunks:
        raise ValueError("there is a header, but no rows")
    columns = []
    for name, (place, cells) in zip(header, pd.concat(chunks).items(), strict=True):
        stripped = cells.str.strip().rename(name.strip() or f"Unnamed: {place}")
        if not stripped.equals(cells):
            warnings.warn("Spaces around the cells were removed.", stacklevel=1)
        if name.strip() or (stripped != "").any():
            columns.append(dialect.parse(stripped))
    table = pd.concat(columns, axis=1)
    return table.set_axis(pd.RangeIndex(1, len(table) + 1))


def _records(lines: Iterator[str], dialect: Dialect) -> Iterator[tuple[int, list[str]]]:
    """The header and then each row that is not blank, with the number of its last line."""
    reader = csv.reader(lines, delimiter=dialect.sep, skipinitialspace=True, strict=True)
    width, line = None, dialect.skip_rows
    try:
        for cells in reader:
            line = dialect.skip_rows + reader.line_num
            if "".join(cells).strip():
                width = width or len(cells)
                if len(cells) < width or "".join(cells[width:]).strip():
                    raise ValueError(
                        f"line {line} has {len(cells)} cells, but the header has {width}; a cell "
                        f"that holds {dialect.sep!r} must be in quotes"
                    )
                yield line, cells[:width]
    except csv.Error as error:
        raise ValueError(f"line {line + 1}: {error}; check the quotes there") from error


def _check_header(lines: list[str], dialect: Dialect, expected: Sequence[str]) -> None:
    """If the header is elsewhere, or split otherwise, says which flags would find it."""

    def names(line: str, sep: str) -> list[str]:
        return [name.strip().strip('"') for name in line.split(sep)]

    def is_header(line: str, sep: str) -> bool:
        found = [name for name in names(line, sep) if name]
        return len(found) > 1 and not set(found).isdisjoint(expected)

    first = next(
        (line for line in lines[dialect.skip_rows :] if any(names(line, dialect.sep))), None
    )
    if first is None:
        raise ValueError("there is no header, and there are no rows")
    if "\0" in first:
        raise UnicodeError
    if is_header(first, dialect.sep):
        return
    for (skip, line), (sep, word) in itertools.product(enumerate(lines), _SEPARATORS.items()):
        if is_header(line, sep):
            flags = [f"--sep={word}"] * (sep != dialect.sep) + [f"--skip-rows={skip}"] * (
                line != first
            )
            raise ValueError(
                f"the header seems to be line {skip + 1}, with {sep!r} between its cells; pass "
                + " ".join(flags)
            )


def write(frame: pd.DataFrame, file: BinaryIO, path: Path, dialect: Dialect) -> None:
    """Writes a table. In a CSV, text that a spreadsheet would run gets an apostrophe before it."""
    if is_parquet(path):
        frame.to_parquet(file, index=_has_labels(frame))
        return
    if _has_labels(frame):
        frame = frame.reset_index()
    frame.apply(_for_csv).rename(columns=_defuse).to_csv(
        file,
        index=False,
        sep=dialect.sep,
        decimal=dialect.decimal,
        date_format=dialect.date_format,
        lineterminator="\r\n",  # so that a cell with either character is quoted
    )


def _for_csv(column: pd.Series) -> pd.Series:
    if pd.api.types.is_float_dtype(column):
        present = column.dropna()
        return (
            column.astype("Int64")
            if ((present % 1 == 0) & (present.abs() < 2**53)).all()
            else column
        )
    return column.astype(object).map(_defuse) if column.dtype.kind in "OSU" else column


def _defuse(cell: object) -> object:
    risky = isinstance(cell, str) and (
        cell[:1] in ("\t", "\r") or cell.lstrip()[:1] in tuple("=+-@")
    )
    return f"'{cell}" if risky and not re.fullmatch(r"[+-][\d.,]+", str(cell)) else cell
