"""The columns of an embedding, which are found, read and written as one array."""

import dataclasses
import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from cfjax.tables import cells, names

FEWEST_COLUMNS, MOST_COLUMNS = 101, 4_096
_SAMPLED_ROWS, _FEWEST_VALUES, _TIED, _SKEWED = 1_000, 20, 0.15, 2.0


@dataclasses.dataclass(frozen=True)
class Block:
    """Dense numeric columns, too many to be modelled one by one.

    Attributes:
        names: Their names, as text. There are none in most tables.
        whole: Whether they hold integers, as a quantised embedding does.
    """

    names: tuple[str, ...] = ()
    whole: bool = False

    @classmethod
    def find(cls, frame: pd.DataFrame, spared: Collection[str], fewest: int, room: int) -> "Block":
        """The embedding among a table's columns, if it has one.

        Args:
            frame: The table.
            spared: Columns that are no part of it.
            fewest: How many columns make one.
            room: How many can be modelled one by one. Skewed or tied ones are, if they fit in that.
        """
        text, kinds = _text(frame), np.array([_kind(dtype) for dtype in frame.dtypes])
        whole = bool(np.sum(kinds == "i") > max(np.sum(kinds == "f"), FEWEST_COLUMNS - 1))
        places = np.flatnonzero((kinds == "fi"[whole]) & ~text.isin(spared))
        if len(places) < fewest or frame.empty:
            return cls()
        rows = np.random.default_rng(0).permutation(len(frame))[:_SAMPLED_ROWS]
        sample = frame.iloc[rows].iloc[:, places].to_numpy(float)
        varies, smooth, constant = _shapes(sample, whole)
        stems = text[places].map(lambda name: re.sub(r"\d+", "", name))
        own = [bool(names.birth_trait(stem) or names.says(names.KEY, stem)) for stem in stems]
        for dense in (smooth & ~np.array(own), varies & ~np.array(own)):
            # Numbered columns go together: a dead or a skewed unit, but no income beside them.
            counts = pd.Series(dense).groupby(stems).transform("sum").to_numpy()
            numbered = (counts >= FEWEST_COLUMNS) & (varies | constant)
            chosen = numbered if frame.shape[1] - numbered.sum() < FEWEST_COLUMNS else dense
            chosen = chosen | numbered
            if frame.shape[1] - chosen.sum() <= room:
                break
        if chosen.sum() > MOST_COLUMNS:
            raise ValueError(
                f"the table has {chosen.sum():,} dense columns, and the limit is {MOST_COLUMNS:,}"
            )
        return cls(tuple(text[places[chosen]]), whole) if chosen.sum() >= fewest else cls()

    @property
    def title(self) -> str:
        """What stands for all the columns in a list of them."""
        return f"the embedding ({len(self.names):,} columns)"

    def places(self, frame: pd.DataFrame) -> np.ndarray:
        """Where its columns lie in a frame."""
        text = _text(frame) if self.names else pd.Index([])
        if text.has_duplicates:
            repeated = text[text.duplicated()][0]
            raise ValueError(f"the table has more than one column named {repeated!r}")
        if np.any((found := text.get_indexer(self.names)) < 0):
            raise ValueError(
                f"the table has no column {self.names[found.argmin()]!r}, which was there in fit. "
                f"It has {np.sum(found >= 0):,} of the embedding's {len(found):,} columns"
            )
        return found

    def rest(self, frame: pd.DataFrame) -> pd.DataFrame:
        """The other columns."""
        return frame.iloc[:, self._others(frame)] if self.names else frame

    def read(self, frame: pd.DataFrame) -> np.ndarray:
        """Its cells, in their own dtype. A missing one is NaN."""
        if not self.names:
            return np.empty((len(frame), 0))
        own = frame.iloc[:, self.places(frame)]
        if (vectors := own.to_numpy()).dtype.kind not in "iuf":
            vectors = np.array([cells.read_numbers(x, "number") for _, x in own.items()]).T
        if vectors.dtype.kind != "f":
            return vectors if self.whole else vectors.astype(float)
        if (infinite := np.isinf(vectors)).any():
            place = infinite.any(axis=0).argmax()
            raise ValueError(
                f"column {self.names[place]!r} has {infinite[:, place].sum()} infinite values"
            )
        return vectors

    def write(self, frame: pd.DataFrame, rest: pd.DataFrame, vectors: np.ndarray) -> pd.DataFrame:
        """A frame like this one, from its other columns and the embedding."""
        if not self.names:
            return rest
        places = self.places(frame)
        own, dtypes = pd.DataFrame(vectors, copy=False), frame.dtypes.to_numpy()[places]
        other = {k: dtype for k, dtype in enumerate(dtypes) if dtype != vectors.dtype}
        if other := {k: x for k, x in other.items() if pd.api.types.is_float_dtype(x)}:
            own = own.astype(other)
        both = pd.concat([own, rest.reset_index(drop=True)], axis=1, ignore_index=True)
        both = both.iloc[:, np.argsort(np.r_[places, self._others(frame)])]
        return both.set_axis(frame.columns, axis=1).set_axis(frame.index)

    def _others(self, frame: pd.DataFrame) -> np.ndarray:
        return np.setdiff1d(np.arange(frame.shape[1]), self.places(frame))


def _text(frame: pd.DataFrame) -> pd.Index:
    return pd.Index([*map(str, frame.columns.tolist())], object)


def _kind(dtype: object) -> str:
    """Floats are "f", NumPy's integers "i", and the rest have no letter."""
    if pd.api.types.is_float_dtype(dtype):
        return "f"
    return "i" if isinstance(dtype, np.dtype) and dtype.kind in "iu" else ""


def _shapes(sample: np.ndarray, whole: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Masks of the columns with many values; of those that are also bell-shaped; and with one."""
    table = pd.DataFrame(sample).replace([np.inf, -np.inf], np.nan)
    values, rows = table.nunique().to_numpy(), table.count().to_numpy()
    fractional = (table % 1 > 0).any().to_numpy()
    varies = (
        (values > np.minimum(_FEWEST_VALUES, rows // 2)) if whole else fractional & (values > 2)
    )
    tied = table.eq(table.min()).sum().to_numpy() > np.maximum(_TIED * rows, 2)
    few = values <= np.minimum(_FEWEST_VALUES, rows // 2)
    return varies, varies & ~(tied | few | (abs(table.skew().to_numpy()) > _SKEWED)), values <= 1
