"""One modelled column: how its cells become numbers, and those become coordinates."""

import dataclasses
import re

import numpy as np
import pandas as pd

from cfjax.tables import cells, scales
from cfjax.tables.layout import Column

MOST_LEVELS = 100
EMPTY, CONSTANT = "it is empty", "it is constant"


@dataclasses.dataclass(frozen=True)
class Field:
    """A column that a generator models.

    Attributes:
        name: The column's name, as text.
        form: What its cells hold.
        labels: Its levels, if it holds labels. A cell's number is then its place among them.
        scale: How the numbers become coordinates, if they are ordered.
        affected: Whether the sensitive attribute may change it.
    """

    name: str
    form: cells.Form
    labels: tuple[cells.Label, ...]
    scale: scales.Smooth | scales.Grid | None
    affected: bool

    @property
    def column(self) -> Column:
        """The column as a generator sees it."""
        if self.scale is not None:
            return Column(self.name, affected=self.affected, edges=getattr(self.scale, "edges", ()))
        if len(self.labels) == 2:
            return Column(self.name, "binary", affected=self.affected)
        levels = [str(label) for label in self.labels]
        return Column(self.name, "categorical", levels=levels, affected=self.affected)

    def read(self, column: pd.Series) -> np.ndarray:
        """The cells' numbers. A missing cell, or a label not seen in fit, is NaN."""
        if self.form == "label":
            return cells.read_labels(column, self.labels)
        return cells.read_numbers(column, self.form)

    def encode(self, numbers: np.ndarray, noise: np.ndarray, *, fitting: bool) -> np.ndarray:
        """One coordinate for each number, or the level itself. NaN stays NaN."""
        if self.scale is None:
            return numbers
        if isinstance(self.scale, scales.Smooth) and (fitting or not self.affected):
            return self.scale.standardise(numbers)
        noise = noise if self.affected else np.full_like(noise, 0.5)
        x = self.scale.encode(numbers.clip(self.scale.low, self.scale.high), noise)
        return np.where(np.isnan(numbers), np.nan, x)

    def decode(self, x: np.ndarray, before: np.ndarray) -> np.ndarray:
        """The numbers at the coordinates `x`, for cells that held `before`."""
        if not self.affected:
            return before
        if self.scale is None:
            numbers = x.argmax(axis=1) if x.shape[1] > 1 else x[:, 0]
        else:
            numbers = self.scale.decode(x[:, 0])
            stays = np.zeros(len(numbers), bool)
            if isinstance(self.scale, scales.Grid):
                stays = self.scale.nearest(numbers) == self.scale.nearest(before)
            excess = before - before.clip(self.scale.low, self.scale.high)
            numbers = np.where(stays, before, numbers + excess)
        return np.where(np.isnan(before), np.nan, numbers)

    def write(self, column: pd.Series, before: np.ndarray, numbers: np.ndarray) -> pd.Series:
        """The column, with new cells where its numbers have changed."""
        changed, positions = (numbers != before) & ~np.isnan(before), np.arange(len(column))
        if not changed.any():
            return column.reset_index(drop=True)
        if self.form == "label":
            which, distinct = pd.factorize(numbers[changed], sort=True)
            new = cells.label_cells([self.labels[int(i)] for i in distinct], column)
        else:
            new = cells.number_cells(numbers[changed], self.form, column)
            which = np.arange(len(new))
        positions[changed] = len(column) + which
        return cells.splice(column, new, positions)


def infer(column: pd.Series, a: np.ndarray, *, affected: bool) -> Field | str:
    """The field that models a column of rows in the groups `a`, or the reason why none can."""
    name, present = str(column.name), column.dropna()
    if present.empty:
        return EMPTY
    if (form := cells.form_of(column)) is None:
        return f"it holds {type(present.iloc[0]).__name__} objects"
    if form == "number":
        cells.read_numbers(present, form)  # refuses infinity
    if (count := present.nunique()) == 1:
        return CONSTANT
    if count == len(present) >= 20 and _is_identifier(present, form):
        return "it looks like an identifier"

    if form == "label" and getattr(column.dtype, "ordered", False) and count > 2:
        labels = tuple(map(cells.plain, present.cat.remove_unused_categories().cat.categories))
        scale = scales.choose(cells.read_labels(present, labels), ranks=True)
        return Field(name, form, labels, scale, affected)
    if form == "label" or (count == 2 and form == "number" and column.dtype != object):
        if count > MOST_LEVELS:
            return f"it has {count:,} levels, and the most is {MOST_LEVELS}"
        labels = tuple(sorted(map(cells.plain, present.unique()), key=str))
        return Field(name, "label", labels, None, affected)
    choose = scales.choose if affected else scales.smooth
    values = scales.usual(cells.read_numbers(present, form), a[column.notna().to_numpy()])
    return Field(name, form, (), choose(values, times=form != "number"), affected)


def _is_identifier(distinct: pd.Series, form: cells.Form) -> bool:
    """Text that never repeats; or whole numbers that never do, and are dense or called an ID."""
    if form != "number":
        return form == "label" and not getattr(distinct.dtype, "ordered", False)
    numbers = cells.read_numbers(distinct, form)
    named = re.search(r"(^|[\W_])(id|ID|Id)$|[a-z](ID|Id)$", str(distinct.name))
    # By chance, so many whole numbers in this range would repeat.
    dense = np.ptp(numbers) < len(numbers) ** 2 / 20
    return bool(np.all(numbers % 1 == 0) and (named or dense))
