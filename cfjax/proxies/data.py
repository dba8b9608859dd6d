"""The rows that a proxy is fitted to."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

OBSERVED = "\0"  # before a variable's name, it names the column that says where it had a cell
_FEWEST_DRAWN, _ENOUGH_TO_THIN = 10, 100


def generator(key: jax.Array | None = None) -> np.random.Generator:
    """NumPy's random numbers for a key. They are not those that a user's table drew by its seed."""
    words = np.asarray([] if key is None else jax.random.key_data(key), np.uint32)
    return np.random.default_rng([0xCF1A, *words])


class Data(NamedTuple):
    """Each variable's numbers, with NaN in the gaps.

    Attributes:
        numbers: As the variables' fields read them.
        weights: They sum to the number of independent rows that the table is worth.
        squares: What each row adds to a variance: its weight if that is a count, or else its
            weight squared.
    """

    numbers: Mapping[str, np.ndarray]
    weights: np.ndarray
    squares: np.ndarray

    @classmethod
    def of(cls, numbers: Mapping[str, np.ndarray], counts: np.ndarray | None = None) -> "Data":
        """Rows that each stand for one unit, or for `counts` of them."""
        weights = np.ones(len(next(iter(numbers.values())))) if counts is None else counts
        return cls(numbers, weights, weights)

    @classmethod
    def surveyed(cls, numbers: Mapping[str, np.ndarray], weights: np.ndarray) -> "Data":
        """One unit in each row, whose weights are scaled to Kish's effective size."""
        weights = weights / weights.max()
        weights = weights * weights.sum() / np.sum(weights**2)
        return cls(numbers, weights, weights**2)

    @property
    def size(self) -> float:
        """How many independent rows it is worth."""
        return float(self.weights.sum())

    def columns(self, names: Sequence[str]) -> list[np.ndarray]:
        """The numbers of some variables."""
        return [self.numbers[name] for name in names]

    def take(self, rows: np.ndarray | slice) -> "Data":
        """Some of the rows."""
        numbers = {name: x[rows] for name, x in self.numbers.items()}
        return Data(numbers, self.weights[rows], self.squares[rows])

    def chunks(self, size: int) -> Iterator["Data"]:
        """The rows, so many at a time."""
        return (self.take(np.s_[at : at + size]) for at in range(0, len(self.weights), size))

    def sample(self, rng: np.random.Generator, most: int) -> "Data":
        """Rows of equal weight and the same law, in a random order.

        A survey's rows are thinned, since a copy of a row would pass for a second unit.
        """
        weights = self.weights
        if np.any(weights != self.squares) and self.size >= _ENOUGH_TO_THIN:
            rows = np.flatnonzero(rng.random(len(weights)) * np.quantile(weights, 0.99) < weights)
        elif np.all(weights == 1):
            rows = np.arange(len(weights))
        else:
            rows = rng.choice(
                len(weights), int(np.clip(self.size, _FEWEST_DRAWN, most)), p=weights / self.size
            )
        return Data.of(self.take(rng.permutation(rows)[:most]).numbers)
