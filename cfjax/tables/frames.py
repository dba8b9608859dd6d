"""A user's table, from pandas, polars or NumPy, as a pandas DataFrame, and back."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

TableLike = Any  # a pandas or polars DataFrame, or a two-dimensional array

TEXT_HINT = (
    ". If the model takes a list of texts, keep them in a column, and pass "
    "lambda rows: model.predict_proba(rows['text'])"
)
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
            + TEXT_HINT
            * (array.dtype.kind in "OU" and array.ndim == 1)
        )
    frame = pd.DataFrame(array, copy=False)
    return frame.infer_objects() if array.dtype == object else frame


def with_groups(frame: pd.DataFrame, groups: object, names: Sequence[str] = ()) -> pd.DataFrame:
    """The frame, and after its columns those of any `groups`, under these names or their own."""
    if groups is None:
        return frame
    if np.asarray(groups).ndim not in (1, 2):
        raise ValueError(f"groups must have each row's group; got {groups!r}")
    own = pd.DataFrame(align(frame, groups, "groups").reshape(len(frame), -1)).infer_objects()
    names = names or group_names(groups)
    if len(names) != own.shape[1]:
        raise ValueError(f"groups has {own.shape[1]} columns, but the attribute is {list(names)}")
    if both := set(names) & set(map(str, frame.columns.tolist())):
        raise ValueError(f"X has a column {both.pop()!r} already, so give no groups beside it")
    own = own.set_axis(list(names), axis=1)
    return pd.concat([frame.reset_index(drop=True), own], axis=1).set_axis(frame.index)


def group_names(groups: object) -> list[str]:
    """What an attribute is called that comes beside the table."""
    if len(shape := np.asarray(groups).shape) == 2:
        names = getattr(groups, "columns", range(shape[1]))
        return [x if isinstance(x, str) else f"group {x}" for x in names]
    name = getattr(groups, "name", None)
    return [name if name and isinstance(name, str) else "group"]


def align(table: TableLike, values: object, name: str = "y") -> np.ndarray:
    """A value for each row, in their order: by index if both have one, and else by position."""
    if values is None:
        raise ValueError("this requires y to be passed, but the target y is None")
    indexed = isinstance(table, pd.DataFrame) and isinstance(values, pd.Series | pd.DataFrame)
    if indexed and not (index := values.index).equals(table.index):  # type: ignore[attr-defined]
        if not (index.is_unique and table.index.is_unique and table.index.isin(index).all()):
            raise ValueError(
                f"X and {name} have different indexes, which cannot be aligned; pass "
                f"{name}.to_numpy() to match them by position"
            )
        values = values.loc[table.index]  # type: ignore[attr-defined]
    found = np.asarray(values.toarray() if sparse.issparse(values) else values)  # type: ignore[attr-defined]
    if found.shape[:1] != (rows := len(as_pandas(table)),):
        raise ValueError(f"X has {rows} rows, but {name} has shape {found.shape}")
    if count := pd.isna(found).sum():
        raise ValueError(f"{name} has {count} missing values (NaN)")
    return found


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


def own_copy(frame: pd.DataFrame, table: TableLike) -> TableLike:
    """As `like`, for a function that may change its argument."""
    found = like(frame, table)
    if isinstance(found, np.ndarray):
        return np.array(found, order="C")
    return found.copy() if isinstance(found, pd.DataFrame) else found


def lost_texts(before: pd.DataFrame, gaps: np.ndarray) -> np.ndarray:
    """A mask of the `gaps` in an edited table where there was text."""
    if not (lost := gaps & before.notna().to_numpy()).any():
        return lost
    return lost & np.array([pd.api.types.is_string_dtype(x.dropna()) for _, x in before.items()])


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
