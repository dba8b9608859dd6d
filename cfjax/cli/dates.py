"""Dates as text, in the ordinary spellings. Whether the day or the month is first is no guess."""

import contextlib
import datetime
import itertools
from typing import NamedTuple

import pandas as pd
from pandas.tseries.api import guess_datetime_format

from cfjax.cli.options import Options, where

_ISO = r"\d{4}-\d\d-\d\d"
_LIKE_A_DATE = (
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|\d\d[-.]\d\d[-.]\d\d"
    r"|\d\d?[- ]?[A-Za-z]{3,9}[- ]?\d\d(\d\d)?|[A-Za-z]{3,9} \d\d?,? \d{4})([ T]\d\d?:\d\d.*)?"
)
_PLAIN = (
    *(f"%Y{gap}%m{gap}%d" for gap in "-/."),
    *(f"%d{gap}{month}{gap}{year}" for gap in ("-", " ", "") for month in ("%b", "%B")
      for year in ("%Y", "%y")),
    *(f"{month} %d{comma} %Y" for month in ("%b", "%B") for comma in (",", "")),
)  # fmt: skip
_ORDERS = {
    "day": [f"%d{gap}%m{gap}{year}" for gap in "/.-" for year in ("%Y", "%y")],
    "month": [f"%m{gap}%d{gap}{year}" for gap in "/.-" for year in ("%Y", "%y")],
    "year": ["%y-%m-%d"],
}
_TIMES = (
    *("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p"),
    *(" %H:%M %z", " %H:%M:%S %z", " %H:%M:%S%z"),
)


class Reading(NamedTuple):
    """A column's dates, with NaT for a cell that is none, and the format to write more in."""

    dates: pd.Series
    layout: str


def readings(cells: pd.Series, options: Options) -> dict[str, Reading]:
    """The ways to read a column as dates, by what comes first; none if it holds no dates."""
    named = cells.name in options.dates
    if not named and (cells.empty or cells.str.fullmatch(_LIKE_A_DATE).mean() < 0.9):
        return {}
    if layout := options.date_format:
        given = Reading(_parse(cells, layout), layout)
        if named or given.dates.notna().all():
            return _whole(cells, {order_of(layout): given})
    if cells.str.match(_ISO).mean() >= 0.9 and (iso := _iso(cells)).dates.notna().all():
        return dict.fromkeys(_ORDERS, iso)
    found = {order: _read(cells, [*_PLAIN, *days]) for order, days in _ORDERS.items()}
    share = max(reading.dates.notna().mean() for reading in found.values())
    if named and share < 1:
        found["year"] = _iso(cells)  # as in 20240131 or 2024-01
    return _whole(cells, found) if named or share >= 0.5 else {}


def order_of(layout: str) -> str:
    """What a format puts first."""
    return {"%d": "day", "%m": "month"}.get(layout[:2], "year")


def choose(cells: pd.Series, found: dict[str, Reading], orders: set[str]) -> Reading:
    """The one reading; or the one in the order that the table's other dates are known to have."""
    first, *others = [found[order] for order in found if order in orders] or found.values()
    for other in others:
        if (differs := other.dates != first.dates).any():
            raise ValueError(
                f"{where(cells[differs])}, and no date shows whether the day comes first; pass "
                f"--date-format={first.layout!r} or --date-format={other.layout!r}"
            )
    return first


def spell(dates: pd.Series, layout: str) -> pd.Series:
    """Dates as text."""
    text = dates.dt.strftime(layout)
    return text.str.replace(r"([+-]\d\d)(\d\d)$", r"\1:\2", regex=True) if "%z" in layout else text


def _whole(cells: pd.Series, found: dict[str, Reading]) -> dict[str, Reading]:
    if whole := {order: one for order, one in found.items() if one.dates.notna().all()}:
        return whole
    odd = cells[min((one.dates.isna() for one in found.values()), key=sum)]
    raise ValueError(
        f"{where(odd)}, which is not a date like the others; pass their format, as in "
        f"--date-format=%d/%m/%Y, or --missing={odd.iloc[0][:60]!r}, or --text={cells.name!r}"
    )


def _iso(cells: pd.Series) -> Reading:
    dates = _parse(cells.str.replace(" UTC", "Z"), "ISO8601")
    fullest = cells[dates.notna()].sort_values(key=lambda text: text.str.len()).tail(1)
    layout = next(filter(None, map(guess_datetime_format, fullest)), "%Y-%m-%d %H:%M:%S")
    return Reading(dates, layout)


def _read(cells: pd.Series, days: list[str]) -> Reading:
    """Reads each cell in the first format that fits, of those that fit a few cells of its shape."""
    rows, codes, cells = cells.index, pd.factorize(cells)[0], cells.drop_duplicates()
    shapes = cells.str.replace(r"\d", "0", regex=True).str.replace("[A-Za-z]", "a", regex=True)
    examples, fitting = cells.groupby(shapes).head(2).head(100), []
    for layout in map("".join, itertools.product(days, _TIMES)):
        for example in examples:
            with contextlib.suppress(ValueError):
                datetime.datetime.strptime(example, layout)
                fitting.append(layout)
    layouts = sorted(dict.fromkeys(fitting), key=fitting.count, reverse=True) or days[:1]
    dates = _parse(cells, layouts[0])
    for layout in layouts[1:]:
        dates = dates.combine_first(_parse(cells[dates.isna()], layout))
    return Reading(dates.reindex(cells.index).take(codes).set_axis(rows), layouts[0])


def _parse(cells: pd.Series, layout: str) -> pd.Series:
    zoned = bool(cells.str.contains(r":\d\d(?:\.\d+)? ?(?:Z|[+-]\d\d)").any())
    dates = pd.to_datetime(cells, format=layout, errors="coerce", utc=zoned)
    now = pd.Timestamp.now("UTC" if zoned else None)
    if "%y" in layout and dates.max() > now + pd.DateOffset(years=20):  # 55 is 1955, not 2055
        return dates.mask(dates > now, dates - pd.DateOffset(years=100))
    return dates
