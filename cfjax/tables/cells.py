"""Reads a pandas column of any dtype as numbers, and writes numbers back in that dtype."""

import decimal
from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd
from pandas.api import types

Label = str | int | float | bool
Form = Literal["number", "date", "duration", "label"]

_FORMS: dict[str, Form] = {
    **dict.fromkeys(("integer", "floating", "mixed-integer-float", "decimal"), "number"),
    **dict.fromkeys(("datetime64", "datetime", "date"), "date"),
    **dict.fromkeys(("timedelta64", "timedelta"), "duration"),
    **dict.fromkeys(("string", "boolean", "categorical"), "label"),
}
_EPOCH, _SECOND = pd.Timestamp(0).as_unit("s"), pd.Timedelta(1, "s").as_unit("s")


def form_of(column: pd.Series) -> Form | None:
    """What a column holds, or None for objects that cfjax could not write back."""
    inferred = types.infer_dtype(column.dropna())
    if inferred.startswith("mixed") and inferred not in _FORMS:
        plain = all(isinstance(cell, Label | np.number | np.bool_) for cell in column.dropna())
        return "label" if plain else None
    return _FORMS.get(inferred)


def plain(label: object) -> Label:
    """A label as JSON can hold it. A category of another type, such as an interval, is its text."""
    label = label.item() if isinstance(label, np.generic) else label
    return label if isinstance(label, Label) else str(label)


def read_labels(column: pd.Series, labels: Sequence[Label]) -> np.ndarray:
    """Each cell's place among `labels`, or NaN."""
    places = {label: place for place, label in enumerate(labels)}
    codes, found = pd.factorize(column)
    spellings = {str(label): label for label in labels}
    for label in map(plain, found):
        if label not in places and str(label) in spellings:
            raise ValueError(
                f"column {column.name!r} has {label!r}, where in fit it had "
                f"{spellings[str(label)]!r}; give it the same dtype"
            )
    return np.array([*(places.get(plain(label), np.nan) for label in found), np.nan])[codes]


def read_numbers(column: pd.Series, form: Form) -> np.ndarray:
    """Floats, with NaN for missing cells. Times are seconds, on the column's own clock."""
    if column.isna().all():
        return np.full(len(column), np.nan)
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object)
    if form_of(column) != form:
        raise ValueError(
            f"column {column.name!r} held {form}s in fit, but now has dtype {column.dtype} and "
            f"values such as {plain(column.dropna().iloc[0])!r}"
        )
    if form == "date":
        column = pd.to_datetime(column).dt.tz_localize(None) - _EPOCH
    if form != "number":
        column = pd.to_timedelta(column) / _SECOND
    numbers = column.to_numpy(float, na_value=np.nan)
    if count := np.isinf(numbers).sum():
        raise ValueError(f"column {column.name!r} has {count} infinite values")
    return numbers


def label_cells(labels: Sequence[Label], like: pd.Series) -> pd.Series:
    """Labels in the dtype of `like`, which gains any category that it lacks."""
    if isinstance(like.dtype, pd.CategoricalDtype):
        known = {plain(category): category for category in like.cat.categories}
        lacking = [label for label in labels if label not in known]
        dtype = like.iloc[:0].cat.add_categories(lacking).dtype if lacking else like.dtype
        return pd.Series([known.get(label, label) for label in labels], dtype=dtype)
    return _cast(pd.Series(labels, dtype=object), like)


def number_cells(numbers: np.ndarray, form: Form, like: pd.Series) -> pd.Series:
    """The inverse of `read_numbers`, in the dtype of `like`."""
    sample = like.dropna().iloc[0]
    if form == "number":
        if isinstance(sample, decimal.Decimal):
            return _cast(pd.Series([decimal.Decimal(str(x)) for x in numbers], dtype=object), like)
        whole = types.is_integer(sample) and np.all(numbers % 1 == 0)
        return _cast(
            pd.Series(numbers.astype(int) if whole and like.dtype == object else numbers), like
        )
    cells = pd.Series(np.round(numbers * 1e6).astype("timedelta64[us]"))
    if form == "date":
        cells = cells + _EPOCH
        if not hasattr(sample, "tzinfo"):
            cells = cells.dt.date
        elif sample.tzinfo is not None:
            cells = cells.dt.tz_localize(
                sample.tzinfo, ambiguous=False, nonexistent="shift_forward"
            )
    return _cast(cells, like)


def splice(column: pd.Series, cells: pd.Series, positions: np.ndarray) -> pd.Series:
    """Takes `positions` from the column followed by the new cells, and numbers the rows from 0."""
    both = pd.concat([column.astype(cells.dtype), cells], ignore_index=True)
    return both.take(positions).reset_index(drop=True)


def _cast(cells: pd.Series, like: pd.Series) -> pd.Series:
    """Keeps the dtype of `like`, unless that would change a value."""
    if isinstance(like.dtype, pd.CategoricalDtype):
        return cells.astype(object)
    if types.is_integer_dtype(like.dtype):
        limits = np.iinfo(getattr(like.dtype, "numpy_dtype", like.dtype))
        values = cells.to_numpy(float)
        if np.any((values % 1 != 0) | (values < limits.min) | (values > limits.max)):
            return cells.astype(float if isinstance(like.dtype, np.dtype) else "Float64")
    return cells.astype(like.dtype)
