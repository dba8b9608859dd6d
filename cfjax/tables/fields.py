"""One modelled column: how its cells become numbers, and those become coordinates."""

import dataclasses
import functools

import numpy as np
import pandas as pd

from cfjax.tables import cells, scales
from cfjax.tables.layout import Column
from cfjax.tables.scales import Array

MOST_LEVELS = 100  # that are learned one by one


@dataclasses.dataclass(frozen=True)
class Field:
    """A column that a generator models.

    Attributes:
        name: The column's name, as text.
        form: What its cells hold.
        labels: Its levels, if it holds labels. A cell's number is then its place among them, or
            −1 if it is none of them.
        scale: How the numbers become coordinates, if they are ordered.
        affected: Whether the sensitive attribute may change it.
        zone: The time zone on whose clock its dates are read, if they have one.
        pattern: How its dates are spelt, as for `strftime`, if they are text or numbers.
    """

    name: str
    form: cells.Form
    labels: tuple[cells.Label, ...]
    scale: scales.Smooth | scales.Grid | None
    affected: bool
    zone: str = ""
    pattern: str = ""

    @property
    def has_many_levels(self) -> bool:
        """Whether it has too many levels for a generator to see each."""
        return self.scale is None and len(self.labels) > MOST_LEVELS

    @property
    def values(self) -> np.ndarray | None:
        """Every number that it can take, unless it is smooth."""
        if isinstance(self.scale, scales.Smooth):
            return None
        return np.arange(len(self.labels)) if self.scale is None else np.array(self.scale.values)

    @property
    def whole(self) -> bool:
        """Whether it holds whole numbers, of a size that single precision counts exactly."""
        if (scale := self.scale) is None or max(-scale.low, scale.high) > 2**23:
            return False
        if isinstance(scale, scales.Smooth):
            return scale.unit >= 1
        return not np.mod(scale.values, 1).any()

    @functools.cached_property
    def column(self) -> Column:
        """The column as a generator sees it."""
        if self.scale is not None:
            return Column(self.name, affected=self.affected, edges=getattr(self.scale, "edges", ()))
        if len(self.labels) == 2:
            return Column(self.name, "binary", affected=self.affected)
        levels = [str(label) for label in self.labels]
        return Column(self.name, "categorical", levels=levels, affected=self.affected)

    def read(self, column: pd.Series) -> np.ndarray:
        """The cells' numbers. A missing cell is NaN."""
        if self.form == "label":
            return cells.read_labels(column, self.labels)
        return cells.read_numbers(column, self.form, self.zone, self.pattern)

    def encode(self, numbers: np.ndarray, noise: np.ndarray, *, fitting: bool) -> np.ndarray:
        """One coordinate for each number, or the level itself. What is not known is NaN."""
        if self.labels:
            numbers = np.where(numbers < 0, np.nan, numbers)
        if self.scale is None:
            return numbers
        if isinstance(self.scale, scales.Smooth) and (fitting or not self.affected):
            return self.scale.standardise(numbers)
        noise = noise if self.affected else np.full_like(noise, 0.5)
        x = self.scale.encode(numbers.clip(self.scale.low, self.scale.high), noise)
        return np.where(np.isnan(numbers), np.nan, x)

    def coordinates(self, level: Array, noise: Array) -> Array:
        """Those of the `values` at some places, in NumPy or JAX. `noise` breaks a grid's ties."""
        if isinstance(self.scale, scales.Grid):
            return self.scale.place(level, noise)[..., None]
        return 1.0 * (level[..., None] == np.arange(len(self.labels))[-self.column.size :])

    def level(self, x: Array) -> Array:
        """The inverse of `coordinates`."""
        if isinstance(self.scale, scales.Grid):
            return (x > np.array(self.scale.bounds[1:-1])).sum(axis=-1)
        return x.argmax(axis=-1) if self.column.size > 1 else x[..., 0].astype(int)

    def decode(self, x: np.ndarray, before: np.ndarray) -> np.ndarray:
        """The numbers at the coordinates `x`, for cells that held `before`."""
        if not self.affected:
            return before
        if self.scale is None:
            numbers = x.argmax(axis=1) if x.shape[1] > 1 else x[:, 0]
        else:
            numbers = self.scale.decode(x[:, 0])
            excess = before - before.clip(self.scale.low, self.scale.high)
            stays = isinstance(self.scale, scales.Grid) and numbers == self.snap(before)
            numbers = np.where(stays, before, numbers + excess)
        return np.where(before < 0, before, numbers) if self.labels else numbers

    def snap(self, numbers: np.ndarray) -> np.ndarray:
        """The nearest numbers that it can take, though a smooth column's may leave its range."""
        if isinstance(self.scale, scales.Grid):
            return np.array(self.scale.values)[self.scale.nearest(numbers)]
        return numbers.round() if self.scale is None else self.scale.round(numbers)

    def restore(self, numbers: np.ndarray) -> np.ndarray:
        """As `snap`, but numbers with decimals are not rounded, and NaN stays."""
        if isinstance(self.scale, scales.Smooth) and self.form == "number":
            return numbers.round() if self.whole else numbers
        return np.where(np.isnan(numbers), np.nan, self.snap(numbers))

    def between(self, old: np.ndarray, new: np.ndarray, share: float) -> np.ndarray:
        """The numbers at a share of the way from `old` to `new`. Levels have no way between."""
        if self.scale is None or not share:
            return old
        return np.where(old == new, old, self.snap(old + share * (new - old)))

    def write(self, column: pd.Series, before: np.ndarray, numbers: np.ndarray) -> pd.Series:
        """The column, with new cells where its numbers have changed."""
        gaps = np.isnan(numbers)
        emptied, changed = gaps & ~np.isnan(before), (numbers != before) & ~gaps
        if not (changed.any() or emptied.any()):
            return column
        if not emptied.any() and (new := self._as_they_are(numbers[changed], column)) is not None:
            array = column.array.copy()
            array[changed] = new
            return pd.Series(array, column.index, column.dtype, copy=False)
        dense, positions = cells.dense(column), np.where(emptied, -1, np.arange(len(column)))
        if self.form == "label":
            which, distinct = pd.factorize(numbers[changed], sort=True)
            new = cells.label_cells([self.labels[int(i)] for i in distinct], dense)
        elif self.form == "number":
            new, which = cells.number_cells(numbers[changed], dense), np.arange(changed.sum())
        else:
            new = cells.time_cells(
                numbers[changed], self.form, dense, changed, self.zone, self.pattern
            )
            which = np.arange(len(new))
        positions[changed] = len(column) + which
        return cells.splice(column, new, positions).set_axis(column.index)

    def _as_they_are(self, numbers: np.ndarray, like: pd.Series) -> np.ndarray | None:
        """New cells, if the commonest dtypes hold them with no cast. That is far quicker."""
        dtype = like.dtype
        if self.form == "label" and isinstance(dtype, pd.CategoricalDtype):
            known = {
                cells.plain(label): code for code, label in enumerate(dtype.categories.tolist())
            }
            codes = np.array([known.get(label, -1) for label in self.labels])[numbers.astype(int)]
            return pd.Categorical.from_codes(codes, dtype=dtype) if codes.min() >= 0 else None
        if self.form == "label":
            if isinstance(dtype, pd.StringDtype) and all(isinstance(x, str) for x in self.labels):
                return pd.array(self.labels, dtype).take(numbers.astype(int))
            if all(isinstance(x, int) and abs(x) < 2**53 for x in self.labels):
                return cells.exactly(np.array(self.labels)[numbers.astype(int)], dtype)
        return cells.exactly(numbers, dtype) if self.form == "number" else None
