"""`Metered`: a slow or paid function of a table, which is asked once about each row."""

import dataclasses
import functools
import hashlib
import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas as pd
import pyarrow as pa
from tqdm.auto import tqdm

from cfjax._files import replacing
from cfjax.tables import cells, frames
from cfjax.tables.frames import TableLike

_METHODS = "predict", "predict_proba"
_MOST_CELLS = 50_000_000  # of the answers in memory


class Metered:
    """Asks a slow or paid model in batches, never twice about a row, and keeps every answer.

    It stands in for the model, or for an `edit` function. Rows with the same cells get the same
    answer, whatever their index. If a batch fails, the earlier ones are kept.

    Args:
        model: An estimator, or a function from a table to something for each row.
        batch_size: The most rows in one request.
        max_calls: The most rows to ask about in all. Work that needs more is refused unsent.
        cache: A folder that keeps the answers across processes, under hashes of the rows. It cannot
            tell one model from another, so give each its own.
        progress: Shows a progress bar.

    Attributes:
        calls: How many rows it has asked about.

    Examples:
        >>> import cfjax, pandas as pd
        >>> model = cfjax.Metered(lambda rows: rows["text"].str.len(), batch_size=2)
        >>> model(pd.DataFrame({"text": ["she", "he", "she"]})).tolist(), model.calls
        ([3, 2, 3], 2)
    """

    def __init__(
        self,
        model: Any,  # noqa: ANN401
        *,
        batch_size: int = 64,
        max_calls: int | None = None,
        cache: str | os.PathLike[str] | None = None,
        progress: bool = False,
    ) -> None:
        check_count("batch_size", batch_size)
        check_count("max_calls", max_calls)
        if isinstance(model, type) or not (callable(model) or hasattr(model, "predict")):
            raise TypeError(f"model must be a trained estimator or a function; got {model!r:.60}")
        self.model, self.batch_size, self.max_calls = model, batch_size, max_calls
        self.cache, self.progress, self.calls = cache, progress, 0
        self._stores: dict[str, _Store] = {}
        if cache is not None:
            Path(cache).expanduser().mkdir(parents=True, exist_ok=True)

    def __call__(self, rows: TableLike, *arguments: object) -> Any:  # noqa: ANN401
        return self._ask("", rows, *arguments)

    def __getattr__(self, name: str) -> Any:  # noqa: ANN401
        """The model's own attributes, such as `classes_`."""
        if name == "model" or (name.startswith("_") and name != "__sklearn_tags__"):
            raise AttributeError(name)
        found = getattr(self.model, name)
        return functools.partial(self._ask, name) if name in _METHODS else found

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stores": {}}  # an edit's answers are people's rows

    def __repr__(self) -> str:
        return f"Metered({self.model!r})"

    @property
    def left(self) -> float:
        """How many more rows it may ask about."""
        return np.inf if self.max_calls is None else self.max_calls - self.calls

    @property
    def kept(self) -> int:
        """How many answers it holds."""
        return sum(len(store.answers) for store in self._stores.values())

    def _ask(self, method: str, rows: TableLike, *arguments: object) -> Any:  # noqa: ANN401
        ask: Callable = getattr(self.model, method) if method else self.model
        if (frame := frames.as_pandas(rows)).empty:
            return ask(rows, *arguments)
        store, keys = self._store(method, arguments, frame.columns), _keys(frame)
        store.forget_failures()
        new = np.flatnonzero(~keys.duplicated() & ~keys.isin(store.answers.index))
        if len(new) > self.left:
            raise ValueError(
                f"this needs {len(new):,} more calls, and {self.calls:,} of max_calls="
                f"{self.max_calls:,} are made. Their answers are kept: raise max_calls to go on"
            )
        quiet = not (self.progress and len(new))
        with tqdm(total=len(new), desc="Asking", unit="row", leave=False, disable=quiet) as bar:
            for start in range(0, len(new), self.batch_size):
                part = frame.iloc[batch := new[start : start + self.batch_size]]
                answer = ask(frames.own_copy(part, rows), *arguments)
                self.calls += len(batch)
                found = _as_frame(answer, part).set_axis(keys[batch])
                store.add(found, _failures(found, part))
                bar.update(len(batch))
        return store.give(keys, frame.index)

    def _store(self, *question: object) -> "_Store":
        *words, columns = question
        text = repr([words, [*map(str, columns)]])  # type: ignore[call-overload]
        name = hashlib.sha256(text.encode()).hexdigest()[:16]
        if name not in self._stores or self._stores[name].answers.size > _MOST_CELLS:
            folder = None if self.cache is None else Path(self.cache).expanduser()
            self._stores[name] = _Store.open(folder, name)
        return self._stores[name]


def check_count(name: str, count: object) -> None:
    """Refuses a limit that is neither None nor a positive whole number."""
    if count is not None and not (isinstance(count, int | np.integer) and count > 0):
        raise ValueError(f"{name} must be a whole number, 1 or more; got {count!r}")


@dataclasses.dataclass
class _Store:
    """The answers to one question, by the rows' keys. On disk, each batch is a Parquet file."""

    folder: Path | None
    name: str
    batches: list[pd.DataFrame]
    failed: list[int] = dataclasses.field(default_factory=list)

    @classmethod
    def open(cls, folder: Path | None, name: str) -> "_Store":
        files = [] if folder is None else sorted(folder.glob(f"{name}-*.parquet"))
        return cls(folder, name, [pd.read_parquet(file) for file in files])

    @property
    def answers(self) -> pd.DataFrame:
        if len(self.batches) > 1:
            joined, form = pd.concat(self.batches), self.batches[-1].attrs
            self.batches = [joined[~joined.index.duplicated()]]
            self.batches[0].attrs = form
        return self.batches[0] if self.batches else pd.DataFrame()

    def add(self, batch: pd.DataFrame, failed: np.ndarray) -> None:
        if self.batches and self.batches[0].attrs != batch.attrs:
            raise ValueError(
                f"the answers changed in form, from {self.batches[0].attrs} to {batch.attrs}"
            )
        self.batches.append(batch)
        self.failed += batch.index[failed].tolist()
        if self.folder is None:
            return
        try:
            with replacing(self.folder / f"{self.name}-{secrets.token_hex(8)}.parquet") as file:
                batch[~failed].to_parquet(file)
        except pa.ArrowException as error:
            raise ValueError(
                "a cache needs answers of one type, such as all numbers, with NaN for a failure. "
                "These are kept in memory only"
            ) from error

    def forget_failures(self) -> None:
        if self.failed:
            self.batches, self.failed = [self.answers.drop(self.failed)], []

    def give(self, keys: pd.Index, index: pd.Index) -> Any:  # noqa: ANN401
        """In the form that they came in."""
        found, form = self.answers.loc[keys], self.answers.attrs
        if "names" in form:
            found.attrs = {}
            return found.set_axis(form["names"], axis=1).set_axis(index)
        array = found.to_numpy(copy=True)
        if "widths" in form:
            return np.hsplit(array, np.cumsum(form["widths"])[:-1])
        return array.reshape(len(array), *form["shape"])


def _in_order(answer: Any, rows: pd.DataFrame) -> Any:  # noqa: ANN401
    """Answers that have the rows' own labels in another order are put back in theirs."""
    if not isinstance(answer, pd.Series | pd.DataFrame) or len(answer) != len(rows):
        return answer
    own, index = answer.index, rows.index
    if own.equals(index) or own.equals(pd.RangeIndex(len(own))) or not index.isin(own).all():
        return answer
    if not index.is_unique:
        raise ValueError(
            "the answers are in another order than their rows, whose index labels repeat; keep the "
            "order, or give X a unique index"
        )
    return answer.loc[index]


def _failures(answers: pd.DataFrame, rows: pd.DataFrame) -> np.ndarray:
    """A mask of the answers that are missing. An edit may empty a cell, but not a text."""
    gaps, names = answers.isna().to_numpy(), pd.Index(answers.attrs.get("names", []))
    if not len(names) or not names.isin(rows.columns).all():
        return gaps.any(axis=1)
    return np.asarray(frames.lost_texts(rows[names], gaps).any(axis=1))


def _as_frame(answer: Any, rows: pd.DataFrame) -> pd.DataFrame:  # noqa: ANN401
    """A row for each that was asked about, with what restores its form in `attrs`."""
    form: dict[str, list]
    answer, index = _in_order(answer, rows), rows.index
    if hasattr(answer, "columns"):
        found = frames.as_pandas(answer)
        form = {"names": [*map(cells.plain, found.columns)]}
    elif isinstance(answer, list | tuple) and len(answer) and np.ndim(answer[0]) == 2:
        found, form = pd.DataFrame(np.hstack(answer)), {"widths": [len(x[0]) for x in answer]}
    else:
        array = np.asarray(answer)
        found = pd.DataFrame(array.reshape(len(array), -1) if array.size and array.ndim else [])
        form = {"shape": list(array.shape[1:])}
    if len(found) != len(index):
        raise ValueError(
            f"expected one answer for each row; got {len(found)} for a batch of {len(index)}"
            + frames.TEXT_HINT * (len(found) == rows.shape[1])
        )
    found = found.set_axis([*map(str, range(found.shape[1]))], axis=1)
    found.attrs = form
    return found


def _keys(frame: pd.DataFrame) -> pd.Index:
    """A hash of each row's cells. pandas would take a list or an array by its abridged text."""
    if all(isinstance(x, np.dtype) and x.kind == "f" for x in set(frame.dtypes)):
        rows = pd.Series([*map(bytes, np.ascontiguousarray(frame.to_numpy(float)))], dtype=object)
        return pd.Index(pd.util.hash_pandas_object(rows, index=False))
    plain = frame.copy(deep=False)
    for place in np.flatnonzero(frame.dtypes == np.dtype(object)):
        if pd.api.types.infer_dtype(column := frame.iloc[:, place]) != "string":
            plain.isetitem(place, column.map(joblib.hash).array)
    return pd.Index(pd.util.hash_pandas_object(plain, index=False))
