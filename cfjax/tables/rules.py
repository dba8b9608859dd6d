"""What holds between the columns of every row. Each rule works on a dict of columns' numbers.

A *derivation* gives some columns from others, so that a generator need not move them. It may
`split` new columns off a row for the generator to move in their place, and `join` puts the moved
row together. A *constraint* only says whether it `holds`.
"""

import dataclasses
import functools
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
from scipy.interpolate import PchipInterpolator

from cfjax.tables import association, scales

Columns = dict[str, np.ndarray]


class Derivation:
    """Gives the columns `outputs` from the columns `inputs`."""

    name: str
    noise_size = 0

    @property
    def inputs(self) -> tuple[str, ...]:
        raise NotImplementedError

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.name,)

    def split(self, columns: Columns, noise: np.ndarray) -> Columns:
        """The inputs that the table lacks. `noise` has `noise_size` uniform numbers a row."""
        return {}

    def join(self, old: Columns, new: Columns, to: np.ndarray, noise: np.ndarray) -> Columns:
        """The outputs of rows that were `old`, whose inputs in the groups `to` are in `new`."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Sum(Derivation):
    """name = offset + Σ weights·terms, to a multiple of `unit`.

    A new row that breaks the rule keeps its remainder. If `is_split`, the last term is no column of
    the table, but whatever makes up the sum, as a stay does between two dates. A term in
    `blanks` counts as 0 where the flag that it is paired with says that it is missing.
    """

    name: str
    terms: tuple[str, ...]
    weights: tuple[float, ...]
    offset: float
    unit: float
    is_split: bool = False
    blanks: tuple[tuple[str, str], ...] = ()

    @property
    def inputs(self) -> tuple[str, ...]:
        return (*self.terms, *(flag for _, flag in self.blanks))

    def split(self, columns: Columns, noise: np.ndarray) -> Columns:
        if not self.is_split:
            return {}
        rest = self._total(columns | {self.terms[-1]: np.zeros(())})
        return {self.terms[-1]: np.round((columns[self.name] - rest) / self.weights[-1], 9)}

    def join(self, old: Columns, new: Columns, to: np.ndarray, noise: np.ndarray) -> Columns:
        before, after = self._total(old), self._total(new)
        remainder = np.nan_to_num(old[self.name] - scales.round_to(before, self.unit))
        moved = scales.round_to(after + remainder, self.unit)
        stays = (before == after) & ~np.isnan(old[self.name])
        return {self.name: np.where(stays, old[self.name], moved)}

    @property
    def is_copy(self) -> bool:
        """Whether it repeats another column."""
        return (self.weights, self.offset) == ((1.0,), 0.0)

    def _total(self, columns: Columns) -> np.ndarray:
        columns = columns | {n: np.where(columns[f] == 1, 0, columns[n]) for n, f in self.blanks}
        parts = zip(self.weights, self.terms, strict=True)
        return sum((weight * columns[term] for weight, term in parts), np.array(self.offset))

    def __str__(self) -> str:
        if not set(self.weights) <= {1, -1} or self.offset:
            return f"{self.name} is linear in {', '.join(self.terms[:3])}" + ", …" * (
                len(self.terms) > 3
            )
        terms = sorted(zip(self.weights, self.terms, strict=True), key=lambda term: -term[0])
        text = " ".join(f"{'+' if weight > 0 else '−'} {term}" for weight, term in terms)
        return f"{self.name} = {text.removeprefix('+ ')}"


@dataclasses.dataclass(frozen=True)
class Lookup(Derivation):
    """A column that is a function of another: `values` at the nearest of the rising `knots`.

    With a `unit`, even of 0, the function is a curve through those points, rounded to it.
    With a `calendar` part, such as "month", it is a function of that part of a date.
    """

    name: str
    source: str
    knots: tuple[float, ...]
    values: tuple[float, ...]
    unit: float | None = None
    calendar: str = ""

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.source,)

    names = inputs  # as a constraint

    def join(self, old: Columns, new: Columns, to: np.ndarray, noise: np.ndarray) -> Columns:
        after = self(new[self.source])
        stays = (self(old[self.source]) == after) & ~np.isnan(old[self.name])
        return {self.name: np.where(stays, old[self.name], after)}

    def holds(self, columns: Columns) -> np.ndarray:
        source, own = columns[self.source], columns[self.name]
        return np.isnan(source + own) | np.isclose(self(source), own, rtol=1e-3, atol=0)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        knots, x = np.array(self.knots), calendar_part(x, self.calendar) if self.calendar else x
        if self.unit is None:
            return np.array(self.values)[np.searchsorted((knots[1:] + knots[:-1]) / 2, x)]
        curve, inside = PchipInterpolator(knots, self.values), x.clip(knots[0], knots[-1])
        return scales.round_to(curve(inside) + curve(inside, nu=1) * (x - inside), self.unit)

    def __str__(self) -> str:
        return f"{self.name} follows from {self.source}"


@dataclasses.dataclass(frozen=True)
class OneHot(Derivation):
    """Flags of which one is on, or unless `is_full` none. `name` is its place among them."""

    name: str
    names: tuple[str, ...]
    is_full: bool

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.name,)

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.names

    def split(self, columns: Columns, noise: np.ndarray) -> Columns:
        flags = np.column_stack([columns[name] for name in self.names])
        place = np.where(flags.any(axis=1), flags.argmax(axis=1), len(self.names))
        return {self.name: np.where(self.holds(columns), place, -1.0)}

    def join(self, old: Columns, new: Columns, to: np.ndarray, noise: np.ndarray) -> Columns:
        place = new[self.name]
        return {n: np.where(place < 0, old[n], place == i) for i, n in enumerate(self.names)}

    def holds(self, columns: Columns) -> np.ndarray:
        flags = np.column_stack([columns[name] for name in self.names])
        count = flags.sum(axis=1)
        return np.all(flags >= 0, axis=1) & ((count == 1) | (count == int(self.is_full)))

    def __str__(self) -> str:
        amount = "exactly" if self.is_full else "at most"
        return f"{amount} one of {self.names[0]} … {self.names[-1]} is on"


@dataclasses.dataclass(frozen=True)
class Support:
    """How often each group has each of a column's `values`. No moved row gets one that it lacks."""

    name: str
    values: tuple[float, ...]
    counts: tuple[tuple[int, ...], ...]
    is_ordered: bool

    @functools.cached_property
    def _absent(self) -> np.ndarray:
        return association.absent(np.array(self.counts))

    def lacks(self, x: np.ndarray, to: np.ndarray) -> np.ndarray:
        """A mask of the cells that cannot occur in the groups `to`."""
        place = np.searchsorted(self.values, x).clip(max=len(self.values) - 1)
        return (self.values[0] <= x) & (x <= self.values[-1]) & self._absent[place, to]

    def mend(self, x: np.ndarray, to: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Gives such cells the nearest value that can; or with no order, a draw from the group."""
        values, wrong, x = np.array(self.values), self.lacks(x, to), x.copy()
        if self.is_ordered:
            gaps = np.where(self._absent.T[to[wrong]], np.inf, abs(x[wrong, None] - values))
            x[wrong] = values[gaps.argmin(axis=1)]
        else:
            x[wrong] = values[draw(np.array(self.counts).T[to[wrong]], noise[wrong])]
        return x


@dataclasses.dataclass(frozen=True)
class Order:
    """The first column is never above the second, nor equal to it if `is_strict`."""

    names: tuple[str, str]
    is_strict: bool

    def holds(self, columns: Columns) -> np.ndarray:
        low, high = (columns[name] for name in self.names)
        return ~(low >= high if self.is_strict else low > high)

    def __str__(self) -> str:
        return (" < " if self.is_strict else " ≤ ").join(self.names)


@dataclasses.dataclass(frozen=True)
class Range:
    """A derived column stays between the ends that it had in fit."""

    names: tuple[str]
    low: float
    high: float

    def holds(self, columns: Columns) -> np.ndarray:
        return ~((columns[self.names[0]] < self.low) | (columns[self.names[0]] > self.high))


@dataclasses.dataclass(frozen=True)
class Exclusion:
    """The `pairs` of two columns' levels that never occur together."""

    names: tuple[str, str]
    pairs: tuple[tuple[int, int], ...]

    def holds(self, columns: Columns) -> np.ndarray:
        first, second = (columns[name] for name in self.names)
        return ~np.isin(first * 2**20 + second, np.array(self.pairs) @ [2**20, 1])


Constraint = Order | Range | Exclusion | Lookup | OneHot


def ancestors(derived: Mapping[str, Derivation], names: Iterable[str]) -> set[str]:
    """These columns, and all that they follow from. `derived` has each derived column's rule."""
    found, fresh = set(), set(names)
    while fresh:
        found |= fresh
        fresh = {x for name in fresh & derived.keys() for x in derived[name].inputs} - found
    return found


def calendar_part(seconds: np.ndarray, part: str) -> np.ndarray:
    """The month, the day of the week or the like, under pandas's name for it."""
    return np.asarray(getattr(pd.to_datetime(seconds.round(), unit="s"), part), float)


def draw(weights: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """For each row of weights, a place in proportion to them, by a uniform number."""
    below = np.cumsum(weights, axis=-1)
    return np.sum(below[..., :-1] <= noise[:, None] * below[..., -1:], axis=-1)
