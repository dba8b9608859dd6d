"""What every mechanism does with a table's rows, on the host.

`causes` has the numbers of the parents, in the graph's order, and then the hidden causes, which are
standard normal. `uniform` has a row for each unit, and a column for each of the variable's
coordinates. It places a unit among those that have the same cell.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from scipy import special

from cfjax._arrays import Array

Causes = Sequence[Array]


class Score(NamedTuple):
    """For each row, how a cell compares with its prediction."""

    log_likelihood: np.ndarray  # in the data's units
    surprise: np.ndarray  # its predicted quantile; or for each level, its count less its chance


class Runnable(Protocol):
    """A mechanism that runs on rows of numbers."""

    def score(self, causes: Causes, x: np.ndarray, uniform: np.ndarray) -> Score:
        """How likely the cells `x` are."""

    def draw(self, causes: Causes, uniform: np.ndarray) -> np.ndarray:
        """New cells."""

    def move(
        self, before: Causes, after: Causes, x: np.ndarray, uniform: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """What the cells `x` become with other causes, and the noise that they keep."""


def place(x: Array, rising: Array) -> Array:
    """The place of the nearest of some rising numbers."""
    return above(x, (rising[1:] + rising[:-1]) / 2)


def above(x: Array, cuts: Array) -> Array:
    """How many of some rising cuts, in the last axis, x is above."""
    if isinstance(x, np.ndarray) and isinstance(cuts, np.ndarray) and cuts.ndim == 1:
        return cuts.searchsorted(x)
    return (x[..., None] > cuts).sum(axis=-1)


def between(low: np.ndarray, high: np.ndarray, uniform: np.ndarray) -> tuple[np.ndarray, ...]:
    """A standard normal within an interval, and the logarithm of the interval's mass."""
    flip = low > -high  # Φ is precise below 0
    a, b = (special.log_ndtr(np.where(flip, -x, y)) for x, y in ((high, low), (low, high)))
    share, inside = np.where(flip, 1 - uniform, uniform), np.maximum(-np.expm1(a - b), 1e-12)
    u = special.ndtri_exp(b + np.log1p(-(1 - share) * inside))
    return np.where(flip, -u, u), b + np.log(inside)
