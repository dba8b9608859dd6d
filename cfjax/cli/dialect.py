"""How a CSV file spells its cells, and what they then mean. Anything in doubt is an error."""

import dataclasses
import re
from collections.abc import Sequence

import pandas as pd

_NOT_A_NUMBER = ("na", "n/a", "nan", "null", "none", "#n/a", "<na>")
_NUMBER = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"
_DRESSED_NUMBER = r"[-+−($€£¥ ]*\d+([., '’\u00a0\u202f]\d+)*[-%)$€£¥ \u00a0]*"
_DOTTED_DATE_OR_ADDRESS = r"\d+\.\d{1,2}\.\d+|\d+(\.\d+){3}"


@dataclasses.dataclass(frozen=True)
class Dialect:
    """The flags of the same names."""

    sep: str = ","
    decimal: str = "."
    thousands: str = ""
    encoding: str = "utf-8-sig"
    skip_rows: int = 0
    missing: Sequence[str] = ()
    text: Sequence[str] = ()
    dates: Sequence[str] = ()
    date_format: str | None = None

    def __post_init__(self) -> None:
        if len(self.sep) != 1 or self.sep in '"\r\n':
            raise ValueError(f"--sep must be one character, or 'tab'; got {self.sep!r}")
        if self.decimal == self.thousands:
            raise ValueError("--decimal and --thousands must differ")
        if self.skip_rows < 0:
            raise ValueError(f"--skip-rows cannot be negative; got {self.skip_rows}")

    def parse(self, cells: pd.Series) -> pd.Series:
        """A column of text, indexed by line number, as dates, flags, numbers or text."""
        cells = cells.mask(cells.isin(["", *self.missing]))
        if cells.name in self.text:
            return cells
        lower = cells.str.lower()
        given = cells[cells.notna() & ~lower.isin(_NOT_A_NUMBER)]
        if cells.name in self.dates:
            return self._dates(given).reindex(cells.index)
        if given.empty:
            return cells
        if lower[given.index].isin(["true", "false"]).all():
            return (lower[given.index] == "true").reindex(cells.index)
        digits = self._undress(given)
        is_number = digits.str.fullmatch(_NUMBER)
        if is_number.all():
            is_code = given.str.fullmatch(r"0\d+|\d{16,}").any()  # it would not survive as a number
            return cells if is_code else _numbers(digits).reindex(cells.index)
        self._refuse_if_numeric(given, is_number)
        return cells

    def _undress(self, cells: pd.Series) -> pd.Series:
        if self.thousands:
            mark, point = re.escape(self.thousands), re.escape(self.decimal)
            grouped = cells.str.fullmatch(rf"[+-]?\d{{1,3}}({mark}\d{{3}})+({point}\d*)?")
            cells = cells.mask(grouped, cells.str.replace(self.thousands, ""))
        if self.decimal != ".":  # swapped, so that a stray point is no number
            cells = cells.str.translate(str.maketrans(self.decimal + ".", "." + self.decimal))
        return cells

    def _dates(self, cells: pd.Series) -> pd.Series:
        zoned = bool(cells.str.contains(r":\d\d(?:\.\d+)?(?:Z|[+-]\d\d)").any())
        layout = self.date_format or "ISO8601"
        dates = pd.to_datetime(cells, format=layout, errors="coerce", utc=zoned)
        if dates.isna().any():
            raise ValueError(
                f"{_where(cells[dates.isna()])}, which is not a date in the format "
                f"{self.date_format or 'YYYY-MM-DD'}; give yours, as in --date-format=%d/%m/%Y"
            )
        return dates

    def _refuse_if_numeric(self, cells: pd.Series, is_number: pd.Series) -> None:
        """Numbers that were read as labels would give a wrong result with no sign of it."""
        dressed = cells.str.fullmatch(_DRESSED_NUMBER) & ~cells.str.fullmatch(
            _DOTTED_DATE_OR_ADDRESS
        )
        numeric, odd = is_number | dressed, cells[~is_number]
        few_words = cells[~numeric].nunique() <= 3 and cells[numeric].nunique() > 10
        if numeric.mean() < 0.9 and not few_words:
            return
        if (marked := odd[dressed[~is_number]]).empty:
            fix = f"if it means a missing value, pass --missing={odd.iloc[0]!r}"
        elif marked.str.fullmatch(r"[+-]?[\d., '’\u00a0\u202f]+").all():
            odd = marked
            fix = "say how numbers are written, as in --decimal=',' or --thousands=','"
        else:
            odd, fix = marked, "save the column as plain numbers, with no units or other signs"
        raise ValueError(
            f"{_where(odd)}, among numbers; {fix}. If the column holds labels, pass "
            f"--text={cells.name!r}"
        )


def _numbers(digits: pd.Series) -> pd.Series:
    whole = digits.str.fullmatch(r"[+-]?\d{1,15}").all()
    return digits.astype(float).astype(int if whole else float)


def _where(cells: pd.Series) -> str:
    return f"line {cells.index[0]}: column {cells.name!r} has {cells.iloc[0][:60]!r}"
