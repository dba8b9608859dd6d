"""Reads a pandas column of any dtype as numbers, and writes numbers back in that dtype."""

import datetime
import decimal
import re
import unicodedata
import zoneinfo
from collections.abc import Sequence
from typing import Literal, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types

Label = str | int | float | bool
Spelt = TypeVar("Spelt", str, Label)
Form = Literal["number", "date", "duration", "label"]

_FORMS: dict[str, Form] = {
    **dict.fromkeys(("integer", "floating", "mixed-integer-float", "decimal"), "number"),
    **dict.fromkeys(("datetime64", "datetime", "date"), "date"),
    **dict.fromkeys(("timedelta64", "timedelta"), "duration"),
    **dict.fromkeys(("string", "boolean", "categorical"), "label"),
}
_EPOCH, _SECOND = pd.Timestamp(0).as_unit("s"), pd.Timedelta(1, "s").as_unit("s")
_DATE_PATTERNS = {
    r"\d{4}-\d\d-\d\d": ["%Y-%m-%d"],
    r"\d{4}-\d\d-\d\d \d\d:\d\d.*": ["%Y-%m-%d %H:%M", "%Y-%m-%d %H:%M:%S"],
    r"\d{4}-\d\d-\d\dT.*": ["%Y-%m-%dT%H:%M:%S", "%Y-%m-%dT%H:%M:%SZ"],
    r"\d\d?/\d\d?/\d{4}": ["%m/%d/%Y", "%d/%m/%Y"],
    r"\d\d?\.\d\d?\.\d{4}": ["%d.%m.%Y"],
    r"(19|20)\d{6}": ["%Y%m%d"],
}


def dense(column: pd.Series) -> pd.Series:
    """The column, if it is sparse with every cell stored."""
    return column.sparse.to_dense() if isinstance(column.dtype, pd.SparseDtype) else column


def form_of(column: pd.Series) -> Form | None:
    """What a column holds, or None for objects that cfjax could not write back."""
    if isinstance(column.dtype, pd.ArrowDtype) and pa.types.is_dictionary(
        column.dtype.pyarrow_dtype
    ):
        return "label"
    inferred = types.infer_dtype(dense(column).dropna())
    if inferred.startswith("mixed") and inferred not in _FORMS:
        plain = all(isinstance(cell, Label | np.number | np.bool_) for cell in column.dropna())
        return "label" if plain else None
    return _FORMS.get(inferred)


def plain(label: object) -> Label:
    """A label as JSON can hold it. A category of another type, such as an interval, is its text."""
    label = label.item() if isinstance(label, np.generic) else label
    return label if isinstance(label, Label) else str(label)


def fold(label: Spelt) -> Spelt:
    """What the spellings of a label or a name share: they differ in case and in spacing."""
    if not isinstance(label, str):
        return label
    return " ".join(unicodedata.normalize("NFC", label).casefold().split())


def spellings(labels: Sequence[Label], counts: np.ndarray) -> list[list[int]]:
    """The places of the spellings of each label, the commonest first."""
    places: dict[Label, list[int]] = {}
    for place in np.argsort(-counts, kind="stable").tolist():
        places.setdefault(fold(labels[place]), []).append(place)
    return list(places.values())


def date_pattern(column: pd.Series) -> str:
    """The one format by which text or numbers with no gaps are all dates, or else ""."""
    if types.infer_dtype(column) in ("string", "integer", "floating"):
        for shape, patterns in _DATE_PATTERNS.items():
            if re.fullmatch(shape, str(column.iloc[0]).removesuffix(".0")):
                fitting = [each for each in patterns if _parse(column, each).notna().all()]
                return fitting[0] if len(fitting) == 1 else ""
    return ""


def _parse(column: pd.Series, pattern: str) -> pd.Series:
    text = column.astype(str).str.removesuffix(".0")
    return pd.to_datetime(text, format=pattern, errors="coerce")


def zone_of(column: pd.Series) -> str:
    """The time zone of dates with no gaps: "" if they have none, and UTC if they have several."""
    zones = {
        getattr(cell, "tzinfo", None) for cell in column[: None if column.dtype == object else 1]
    }
    if None in zones:
        if len(zones) > 1:
            raise ValueError(
                f"column {column.name!r} has dates with a time zone, and dates with none"
            )
        return ""
    zone = zones.pop()
    named = isinstance(zone, zoneinfo.ZoneInfo | datetime.timezone) or hasattr(zone, "zone")
    return str(zone) if named and not zones else "UTC"


def read_labels(column: pd.Series, labels: Sequence[Label]) -> np.ndarray:
    """Each cell's place among `labels`: −1 if it has none, and NaN if the cell is missing."""
    places = {label: place for place, label in enumerate(labels)}
    codes, found = dense(column).array.factorize()
    found = [*map(plain, np.asarray(found, object))]
    if strangers := [label for label in found if label not in places]:
        folded, texts = {fold(x): i for x, i in places.items()}, {str(x): x for x in labels}
        for label in strangers:
            if str(label) in texts:
                raise ValueError(
                    f"column {column.name!r} has {label!r}, where in fit it had "
                    f"{texts[str(label)]!r}; give it the same dtype"
                )
            places[label] = folded.get(fold(label), -1)
    return np.array([*map(places.get, found), np.nan])[codes]


def read_numbers(column: pd.Series, form: Form, zone: str = "", pattern: str = "") -> np.ndarray:
    """Floats, with NaN for missing cells. Dates are seconds on `zone`'s clock, or their own."""
    is_plain = isinstance(column.dtype, np.dtype) and column.dtype.kind in "iuf"
    if is_plain and form == "number" and not np.isinf(numbers := column.to_numpy(float)).any():
        return numbers
    if (column := dense(column)).isna().all():
        return np.full(len(column), np.nan)
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object)
    wrong = column.notna().to_numpy() & (form_of(column) != form)
    if pattern and wrong.any():
        column, text = _parse(column, pattern), column
        if (wrong := wrong & column.isna().to_numpy()).any():
            column = text
    if wrong.any():
        raise ValueError(
            f"column {column.name!r} held {form}s in fit, but now has dtype {column.dtype} and "
            f"values such as {plain(column[wrong].iloc[0])!r}"
        )
    if form == "date":
        if zone and zone_of(column.dropna()):
            column = pd.to_datetime(column, utc=True).dt.tz_convert(zone)
        column = pd.to_datetime(column).dt.tz_localize(None) - _EPOCH
    if form != "number":
        column = pd.to_timedelta(column) / _SECOND
    numbers = column.to_numpy(float, na_value=np.nan)
    if count := np.isinf(numbers).sum():
        raise ValueError(f"column {column.name!r} has {count} infinite values")
    return numbers


def exactly(numbers: np.ndarray, dtype: object) -> np.ndarray | None:
    """The numbers in a plain NumPy dtype, if it holds every one."""
    if not isinstance(dtype, np.dtype) or dtype.kind not in "biuf":
        return None
    with np.errstate(all="ignore"):
        cast = numbers.astype(dtype)
    return cast if np.array_equal(cast, numbers) else None


def label_cells(labels: Sequence[Label], like: pd.Series) -> pd.Series:
    """Labels in the dtype of `like`, which gains any category that it lacks."""
    if isinstance(like.dtype, pd.CategoricalDtype):
        known = {plain(category): category for category in like.cat.categories}
        lacking = [label for label in labels if label not in known]
        dtype = like.iloc[:0].cat.add_categories(lacking).dtype if lacking else like.dtype
        return pd.Series([known.get(label, label) for label in labels], dtype=dtype)
    return _cast(pd.Series(labels, dtype=object), like)


def number_cells(numbers: np.ndarray, like: pd.Series) -> pd.Series:
    """Numbers in the dtype of `like`."""
    sample = next(iter(like.dropna()), None)
    if isinstance(sample, decimal.Decimal):
        step = decimal.Decimal(1).scaleb(
            -getattr(getattr(like.dtype, "pyarrow_dtype", 0), "scale", 0)
        )
        exact = [decimal.Decimal(str(x)) for x in numbers]
        exact = exact if like.dtype == object else [x.quantize(step) for x in exact]
        return _cast(pd.Series(exact, dtype=object), like)
    whole = types.is_integer(sample) and np.all(numbers % 1 == 0)
    return _cast(
        pd.Series(numbers.astype(int) if whole and like.dtype == object else numbers), like
    )


def time_cells(
    seconds: np.ndarray, form: Form, like: pd.Series, rows: np.ndarray, zone: str, pattern: str
) -> pd.Series:
    """The inverse of `read_numbers`, for the cells of `like` in the mask `rows`."""
    cells = pd.Series(np.round(seconds * 1e6).astype("timedelta64[us]"))
    sample = next(iter(like.dropna()), None)
    if form == "duration":
        return _cast(cells, like)
    cells = cells + _EPOCH
    if pattern and not isinstance(sample, datetime.date):
        text = cells.dt.strftime(pattern)
        return _cast(text.astype(int) if types.is_number(sample) else text, like)
    if sample is not None and not hasattr(sample, "tzinfo"):
        return _cast(cells.dt.date, like)
    if own := zone if sample is None else sample.tzinfo:
        cells = cells.dt.tz_localize(zone or own, ambiguous=False, nonexistent="shift_forward")
        if like.dtype == object:  # each cell keeps its own zone
            zones = (getattr(cell, "tzinfo", None) or own for cell in like[rows])
            cells = pd.Series([*map(pd.Timestamp.tz_convert, cells, zones)], dtype=object)
    return _cast(cells, like)


def splice(column: pd.Series, cells: pd.Series, positions: np.ndarray) -> pd.Series:
    """Takes `positions` from the column followed by the new cells, where −1 is a missing cell."""
    both = pd.concat([dense(column).astype(cells.dtype), cells], ignore_index=True)
    spliced = (both.reindex if positions.min() < 0 else both.take)(positions).reset_index(drop=True)
    if isinstance(column.dtype, pd.SparseDtype):
        return spliced.astype(pd.SparseDtype(spliced.dtype, column.dtype.fill_value))
    return spliced


def _cast(cells: pd.Series, like: pd.Series) -> pd.Series:
    """Keeps the dtype of `like`, unless that would change a value."""
    if isinstance(like.dtype, pd.CategoricalDtype):
        return cells.astype(object)
    if cells.empty:
        return like.iloc[:0]
    numeric = types.infer_dtype(cells) in ("integer", "floating", "mixed-integer-float", "decimal")
    if types.is_float_dtype(like.dtype) and not numeric and like.isna().all():
        return cells  # pandas reads any column with no cell as floats
    if types.is_integer_dtype(like.dtype):
        limits = np.iinfo(getattr(like.dtype, "numpy_dtype", like.dtype))
        values = cells.to_numpy(float)
        if np.any((values % 1 != 0) | (values < limits.min) | (values > limits.max)):
            return cells.astype(float if isinstance(like.dtype, np.dtype) else "Float64")
    return cells.astype(like.dtype)
