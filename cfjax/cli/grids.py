"""The header and the cells of a CSV file or a workbook, as text. No row is ever dropped."""

import csv
import datetime
import io
import itertools
import statistics
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook

from cfjax.cli.options import Options
from cfjax.tables.cells import fold
from cfjax.tables.schema import check_size

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_CHUNK_ROWS, _TOP_LINES = 50_000, 200

Record = tuple[int, list[str]]  # the number of a row's first line, and its cells


class Grid(NamedTuple):
    """A table of text.

    Attributes:
        header: The names, as the file has them.
        cells: Indexed by line, with the names that pandas would give the columns.
        sep: What separates the cells.
        dates: The places of the columns that a workbook holds as dates.
    """

    header: list[str]
    cells: pd.DataFrame
    sep: str = ","
    dates: Sequence[int] = ()


def read_csv(path: Path, options: Options) -> Grid:
    """Reads text, which is compressed if its name says so."""
    with io.TextIOWrapper(pa.input_stream(path), options.encoding, newline="") as file:
        lines = itertools.chain([file.readline().removeprefix("\ufeff")], file)
        top = list(itertools.islice(lines, options.skip_rows, options.skip_rows + _TOP_LINES))
        first, seps = options.skip_rows + 1, options.sep or ",;\t|"
        headers = {
            sep: _find_header(list(_records(top, sep, first, strict=False)), options.headings)
            for sep in seps
        }
        # With no header, the first line is split so that an error can list its columns.
        sep = max(seps, key=lambda sep: (len(headers[sep][1]), "".join(top[:1]).count(sep)))
        start = headers[sep][0] or first
        _mention_title(first, start, any(line.strip() for line in top[: start - first]))
        return _grid(_records(itertools.chain(top[start - first :], lines), sep, start), sep)


def read_workbook(path: Path, options: Options) -> Grid:
    """Reads the one sheet that has the sensitive column."""
    try:
        with CalamineWorkbook.from_path(path) as book:
            if options.sheet and options.sheet not in book.sheet_names:
                raise ValueError(f"there is no sheet {options.sheet!r}; it has {book.sheet_names}")
            sheets = {
                name: book.get_sheet_by_name(name, load_merged_cells=False).to_python(
                    skip_empty_area=False
                )
                for name in ([options.sheet] if options.sheet else book.sheet_names)
            }
    except CalamineError as error:
        raise ValueError(f"it is not a workbook that can be read: {error}") from error
    first = options.skip_rows + 1
    headers = {
        name: _find_header(list(_rows(rows[: first + _TOP_LINES], first)), options.headings)
        for name, rows in sheets.items()
    }
    found = [name for name in sheets if headers[name][0]] or list(sheets)[:1]
    if len(found) > 1:
        raise ValueError(f"the sheets {found} each hold a table; pass --sheet={found[0]!r}")
    rows, start = sheets[found[0]], headers[found[0]][0] or first
    _mention_title(first, start, any(map(any, rows[first - 1 : start - 1])))
    dates = [
        place
        for place, column in enumerate(zip(*rows[start:], strict=True))
        if any(isinstance(cell, datetime.date) for cell in column)
    ]
    return _grid(_rows(rows, start), ",")._replace(dates=dates)


def _records(lines: Iterable[str], sep: str, first: int, strict: bool = True) -> Iterator[Record]:
    """Spaces after a separator are part of the cell, as in pandas, unless quotes follow them."""
    lines, ahead = itertools.tee(lines)
    top = "".join(itertools.islice(ahead, _TOP_LINES))
    del ahead  # or it would hold every line
    spaced = sep == " " or f'{sep} "' in top or f'{sep}  "' in top
    reader, line = csv.reader(lines, delimiter=sep, skipinitialspace=spaced, strict=strict), first
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        if strict:
            raise ValueError(f"line {line}: {error}; check the quotes there") from error


def _rows(rows: Sequence[Sequence[object]], first: int) -> Iterator[Record]:
    for line, row in enumerate(rows[first - 1 :], first):
        cells = [str(c).removesuffix(".0") if isinstance(c, float) else str(c) for c in row]
        if "".join(cells).strip():
            yield line, cells


def _find_header(records: list[Record], headings: Sequence[str]) -> Record:
    """The first row that has one of the headings and is wider than a title, or else line 0."""
    wanted, names = set(map(fold, headings)), [list(map(fold, cells)) for _, cells in records]
    widths = [len(row) - [bool(name) for name in reversed(row)].index(True) for row in names]
    found = [place for place, row in enumerate(names) if wanted.intersection(row)]
    wide = [place for place in found if widths[place] >= statistics.median_low(widths[place:])]
    if not found:
        return 0, []
    place = (wide or found)[0]
    below_rows = sum(all(row) and len(row) == len(names[place]) > 2 for row in names[:place]) > 1
    is_label = place > 0 and (below_rows or sum(other > place for other in found) > 1)
    return (0, []) if is_label else (records[place][0], names[place][: widths[place]])


def _mention_title(first: int, start: int, has_text: bool) -> None:
    if has_text:
        lines = f"Line {first} is" if start == first + 1 else f"Lines {first} to {start - 1} are"
        warnings.warn(f"{lines} above the header, and left out.", stacklevel=1)


def _grid(records: Iterator[Record], sep: str) -> Grid:
    if not (header := next(records, (0, []))[1]):
        raise ValueError("there is no header, and there are no rows")
    width, named = len(header), max(place for place, name in enumerate(header, 1) if name.strip())

    def fitted(line: int, cells: list[str]) -> list[str]:
        if len(cells) < named or "".join(cells[width:]).strip():
            raise ValueError(
                f"line {line} has {len(cells)} cells, but the header has {named}; delete it if it "
                f"is a total or a note, and put in quotes any cell that holds {sep!r}"
            )
        return cells[:width] + [""] * (width - len(cells))

    chunks: list[pd.DataFrame] = []
    check_size(0, named, dense=True)
    while chunk := {n: fitted(n, cells) for n, cells in itertools.islice(records, _CHUNK_ROWS)}:
        chunks.append(pd.DataFrame(chunk.values(), list(chunk), dtype="str"))
        check_size(sum(map(len, chunks)), named, dense=True)
    if not chunks:
        raise ValueError("there is a header, but no rows")
    cells = pd.concat(chunks)
    while width > named and not cells[width - 1].str.strip().any():
        width -= 1
    names = pandas_names([name.strip() for name in header[:width]])
    return Grid(header[:width], cells.iloc[:, :width].set_axis(names, axis=1), sep)


def pandas_names(header: Sequence[str]) -> list[str]:
    """The names that `pd.read_csv` gives, with `age.1` for a second `age`."""
    line = pd.DataFrame([header]).to_csv(header=False, index=False, quoting=csv.QUOTE_ALL)
    return list(pd.read_csv(io.StringIO(line), nrows=0))
