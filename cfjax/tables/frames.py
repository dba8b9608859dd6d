"""A user's table, from pandas, polars or NumPy, as a pandas DataFrame, and back."""

import contextlib
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

TableLike = Any  # a pandas or polars DataFrame, or a two-dimensional array

_MOST_REPEATED = 200_000  # rows


def as_pandas(table: TableLike) -> pd.DataFrame:
    """The same cells. An array's columns are named 0, 1 and so on."""
    if isinstance(table, pd.DataFrame):
        return table
    if _is_polars(table):
        return table.to_arrow().to_pandas(types_mapper=_exact_dtype)
    if sparse.issparse(table):
        raise TypeError("X cannot be a sparse matrix; pass X.toarray()")
    if (array := _as_array(table)).ndim != 2:
        raise ValueError(
            "X must be a pandas or polars DataFrame, or a two-dimensional array; got "
            f"{type(table).__name__} of shape {array.shape}. Reshape your data to a row each"
        )
    return pd.DataFrame(array).infer_objects()


def template(table: TableLike) -> TableLike:
    """A table with no rows, which serves `like` as well as the whole one."""
    if isinstance(table, pd.DataFrame):
        return pd.DataFrame()
    return table.clear() if _is_polars(table) else _as_array(table)[:0].copy()


def like(frame: pd.DataFrame, table: TableLike) -> TableLike:
    """The inverse of `as_pandas`: a table of the same kind, and the same dtypes if they suffice."""
    if isinstance(table, pd.DataFrame):
        return frame
    if _is_polars(table):
        import polars

        result = polars.DataFrame(pa.Table.from_pandas(frame, preserve_index=False))
        for name, dtype in table.schema.items():
            if name in result.columns and not (
                dtype.is_integer() and result[name].dtype.is_float()
            ):
                with contextlib.suppress(polars.exceptions.InvalidOperationError):
                    result = result.cast({name: dtype})
        return result
    dtype = _as_array(table).dtype
    return frame.to_numpy(dtype if dtype.kind in "fO" else None)


def check_weights(sample_weight: object, count: int) -> np.ndarray:
    """The weights of so many rows, as floats."""
    weights = np.asarray(sample_weight, float)
    if weights.shape != (count,):
        raise ValueError(f"X has {count} rows, but sample_weight has shape {weights.shape}")
    if not (np.isfinite(weights).all() and np.all(weights >= 0) and weights.any()):
        raise ValueError("sample_weight must be finite, not negative, and not all zero")
    return weights


def are_counts(weights: np.ndarray) -> bool:
    """Whether `repeats` gives each row exactly as often as its weight says."""
    return bool(np.all(weights % 1 == 0) and weights.sum() <= max(len(weights), _MOST_REPEATED))


def repeats(weights: np.ndarray) -> np.ndarray:
    """The positions of rows, each as often as its weight says.

    Weights that are fractions, or that sum to very many rows, are met by systematic resampling.
    """
    count = len(weights)
    total = weights.sum() if np.all(weights % 1 == 0) else max(weights.sum(), count)
    ends = np.cumsum(weights) * (min(total, max(count, _MOST_REPEATED)) / weights.sum())
    return np.repeat(np.arange(count), np.diff(np.floor(ends + 0.5), prepend=0).astype(int))


def _is_polars(table: TableLike) -> bool:
    return type(table).__module__.startswith("polars.dataframe")


def _as_array(table: TableLike) -> np.ndarray:
    array = np.asarray(table)
    mixed = array.dtype.kind == "U" and isinstance(table, list | tuple)  # keep its numbers
    return np.asarray(table, object) if mixed else array


def _exact_dtype(kind: pa.DataType) -> object:
    """For what pandas would round or turn into objects, the dtype that holds it as it is."""
    if pa.types.is_integer(kind):
        return pd.api.types.pandas_dtype(str(kind).capitalize().replace("Ui", "UI"))
    if pa.types.is_boolean(kind):
        return pd.BooleanDtype()
    return pd.ArrowDtype(kind) if pa.types.is_nested(kind) else None
