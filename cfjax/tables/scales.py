"""Maps an ordered column's values to a coordinate of unit scale, and any coordinate to a value."""

import dataclasses
from typing import TypeVar

import jax
import numpy as np
from scipy.special import ndtri

Array = TypeVar("Array", jax.Array, np.ndarray)

_MOST_VALUES, _MOST_STEPS = 256, 32
_HEAVY = 0.15  # one value with this share of the rows makes a column discrete
_UNITS = (86400, 3600, 60, 1, 0.1, 0.01, 0.001)


@dataclasses.dataclass(frozen=True)
class Smooth:
    """A column with few ties, standardised.

    Attributes:
        centre, spread: The mean and the standard deviation.
        low, high: The ends of the range.
        inner: Beyond these two values, all coordinates are squeezed into the range. Unlike
            clipping, that can be undone, so moving a row twice equals moving it once.
        unit: Every value is a multiple of this, unless it is 0.
    """

    centre: float
    spread: float
    low: float
    high: float
    inner: tuple[float, float]
    unit: float

    def standardise(self, values: np.ndarray) -> np.ndarray:
        """The coordinates to fit to, with no stretch at the ends."""
        return (values.clip(self.low, self.high) - self.centre) / self.spread

    def encode(self, values: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """The coordinates of values within the range."""
        ends, inside, room = self._ends(values := values.copy())
        used = abs(values[ends] - inside) / room
        stretched = np.divide(used, 1 - used, out=np.full_like(used, 3), where=used < 1)
        values[ends] = inside + np.sign(values[ends] - inside) * stretched * room
        return (values - self.centre) / self.spread

    def decode(self, x: np.ndarray) -> np.ndarray:
        """The values at some coordinates."""
        ends, inside, room = self._ends(values := x * self.spread + self.centre)
        beyond = values[ends] - inside
        values[ends] = inside + beyond * room / (room + abs(beyond))
        return self.round(values).clip(self.low, self.high)

    def round(self, values: np.ndarray) -> np.ndarray:
        """The nearest multiples of the unit."""
        return round_to(values, self.unit)

    def _ends(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The places of the values beyond `inner`, the end that each passes, and the room there."""
        low, high = self.inner
        ends = np.flatnonzero((values < low) | (values > high))
        room = np.where(values[ends] < low, low - self.low, self.high - high)
        return ends, values[ends].clip(low, high), np.maximum(room, 1e-12 * self.spread)


@dataclasses.dataclass(frozen=True)
class Grid:
    """A column with many ties. Each value owns an interval, in which noise places the row.

    Attributes:
        values: The values seen in fit, thinned if they are many.
        bounds: The ends of their intervals.
        edges: The bounds at which a generator should cut the column into steps. With none, the
            ties are mere rounding, and the coordinate is close to the standardised value.
    """

    values: tuple[float, ...]
    bounds: tuple[float, ...]
    edges: tuple[float, ...]

    @property
    def low(self) -> float:
        """The least value."""
        return self.values[0]

    @property
    def high(self) -> float:
        """The greatest value."""
        return self.values[-1]

    def nearest(self, values: np.ndarray) -> np.ndarray:
        """The place of each value's nearest on the grid."""
        grid = np.array(self.values)
        return np.searchsorted((grid[1:] + grid[:-1]) / 2, values)

    def encode(self, values: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """The coordinates of some values, given uniform noise."""
        return self.place(self.nearest(values), noise)

    def place(self, index: Array, noise: Array) -> Array:
        """The coordinates of the values at `index`, in NumPy or JAX."""
        bounds = index.__array_namespace__().asarray(self.bounds)
        return bounds[index] + (0.002 + 0.996 * noise) * (bounds[index + 1] - bounds[index])

    def decode(self, x: np.ndarray) -> np.ndarray:
        """The values at some coordinates."""
        return np.array(self.values)[np.searchsorted(self.bounds[1:-1], x)]


def round_to(values: np.ndarray, unit: float) -> np.ndarray:
    """The nearest multiples of a whole number or a power of ten. A `unit` of 0 changes nothing."""
    if unit >= 1:
        return np.round(values / unit) * unit
    return np.round(values, round(-np.log10(unit))) if unit else values


def usual(values: np.ndarray, a: np.ndarray) -> np.ndarray:
    """The values, with gross outliers moved to the ends of the rest. `a` holds their groups."""
    inside = np.ones(len(values), bool)
    for group in np.unique(a):  # a small group may lie far from the others
        own = values[a == group]
        if len(distinct := np.unique(own)) > 20:
            bottom, middle, top = np.quantile(distinct, [0.05, 0.5, 0.95], method="nearest")
            inside[a == group] = abs(own - middle) <= 30 * np.where(
                own < middle, middle - bottom, top - middle
            )
    ranked = np.sort(values[inside])
    if len(ranked) < 50 or len(distinct := np.unique(ranked)) < 6:
        return values.clip(ranked[0], ranked[-1])

    def end(last: np.ndarray) -> float:
        """Up to three rows beyond a wide gap are outliers too."""
        wide = abs(np.diff(last)) > abs(last[:-1] - np.median(distinct))
        return last[wide.argmax() if wide.any() else -1]

    return values.clip(end(ranked[3::-1]), end(ranked[-4:]))


def smooth(values: np.ndarray, *, times: bool = False) -> Smooth:
    """The scale of at least two distinct values."""
    distinct = np.unique(values)
    low, high, depth = distinct[0], distinct[-1], min(2, len(distinct) // 50)

    def divides(unit: float, some: np.ndarray) -> bool:
        error = abs(some - np.round(some / unit) * unit)
        return bool(np.all(error <= np.minimum(1e-6 * abs(some), 1e-3 * min(unit, 1))))

    likely = (unit for unit in _UNITS if (times or unit <= 1) and divides(unit, distinct[:100]))
    unit = next((unit for unit in likely if divides(unit, distinct)), 0)
    inner = float(distinct[depth]), float(distinct[-1 - depth])
    spread = (high - low) * np.std((values - low) / (high - low))  # squares could overflow
    return Smooth(float(values.mean()), float(spread), float(low), float(high), inner, unit)


def choose(
    values: np.ndarray, *, times: bool = False, ranks: bool = False, steps: int = 8
) -> Smooth | Grid:
    """A grid if the values are `ranks` or often tied, and otherwise a smooth scale.

    A grid is in steps if it has at most `steps` values, or a very common one.
    """
    scale, (distinct, counts) = smooth(values, times=times), np.unique(values, return_counts=True)
    top = counts.max() / len(values)
    few = len(distinct) <= min(_MOST_VALUES, len(values) / 4)
    if not (ranks or few or (top > 0.02 and counts.max() >= 5)):
        return scale
    stepped = top > _HEAVY or len(distinct) <= steps
    if len(distinct) > _MOST_VALUES:
        distinct = _thin(distinct, counts)
        counts = np.bincount(Grid(tuple(distinct), (), ()).nearest(values))
    mass = counts + 1e-4 * len(values)  # no interval is too thin for float32
    below = np.r_[0, np.cumsum(mass)] / mass.sum()
    if stepped:
        cuts = _cuts(mass / mass.sum())
        heights = ndtri(below[cuts].clip(5e-5, 1 - 5e-5))
    else:
        shares = np.r_[0, 0.002, 0.01, np.linspace(0.04, 0.96, 14), 0.99, 0.998, 1]
        cuts = np.unique(np.searchsorted(below, shares).clip(max=len(distinct)))
        x = scale.standardise(distinct) + 1e-3 * below[1:]
        padded = np.r_[2 * x[0] - x[1], x, 2 * x[-1] - x[-2]]
        heights = (padded[1:] + padded[:-1])[cuts] / 2
    bounds = np.interp(below, below[cuts], heights)
    return Grid(*(tuple(v.tolist()) for v in (distinct, bounds, heights[: None if stepped else 0])))


def _runs(counts: np.ndarray, heavy: np.ndarray, parts: int) -> np.ndarray:
    """Where runs of values start: each heavy value alone, and the rest in equal parts."""
    light = np.cumsum(counts * ~heavy)
    part = (light - counts * ~heavy) * parts // max(light[-1], 1e-12)
    return np.flatnonzero(np.r_[True, (np.diff(part) > 0) | heavy[1:] | heavy[:-1]])


def _thin(distinct: np.ndarray, counts: np.ndarray) -> np.ndarray:
    starts = _runs(counts, counts >= max(5, 0.01 * counts.sum()), _MOST_VALUES)
    return distinct[(starts + np.r_[starts[1:], len(distinct)] - 1) // 2]


def _cuts(shares: np.ndarray) -> np.ndarray:
    if len(shares) <= _MOST_STEPS:
        return np.arange(len(shares) + 1)
    return np.r_[_runs(shares, shares >= 0.025, _MOST_STEPS // 2), len(shares)]
