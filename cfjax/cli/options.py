"""What the user says about a file, where the file cannot say it itself."""

import codecs
import dataclasses
from collections.abc import Sequence

import pandas as pd

from cfjax.tables.cells import fold


@dataclasses.dataclass(frozen=True)
class Options:
    """The flags of the same names. None leaves a choice to the file.

    `columns` has every column that is used. The others are kept as text, whatever they hold.
    """

    sensitive: Sequence[str]
    target: str | None = None
    columns: Sequence[str] | None = None
    sep: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    encoding: str = "utf-8"
    skip_rows: int = 0
    sheet: str | None = None
    missing: Sequence[str] = ()
    text: Sequence[str] = ()
    dates: Sequence[str] = ()
    date_format: str | None = None

    def __post_init__(self) -> None:
        if self.sep is not None and (len(self.sep) != 1 or self.sep in '"\r\n'):
            raise ValueError(f"--sep must be one character, or 'tab'; got {self.sep!r}")
        if self.decimal and self.decimal == self.thousands:
            raise ValueError("--decimal and --thousands must differ")
        if self.skip_rows < 0:
            raise ValueError(f"--skip-rows cannot be negative; got {self.skip_rows}")
        codecs.lookup(self.encoding)

    @property
    def headings(self) -> Sequence[str]:
        """Names that tell the header from other rows."""
        return self.sensitive or self.columns or ()


def resolve(name: str, known: Sequence[str]) -> str:
    """The one known name that this is, but for case and spacing; or else the name as it is."""
    found = [other for other in known if fold(str(other)) == fold(name)]
    return found[0] if len(found) == 1 else name


def where(cells: pd.Series) -> str:
    """Points to the first of these cells, which are indexed by line."""
    return f"line {cells.index[0]}: column {cells.name!r} has {cells.iloc[0][:60]!r}"
