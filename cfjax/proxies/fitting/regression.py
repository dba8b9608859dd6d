"""What the fits of regressions share."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from cfjax._chunks import in_threads
from cfjax.proxies.data import Data, generator
from cfjax.proxies.mechanisms.base import place
from cfjax.proxies.mechanisms.basis import Terms
from cfjax.proxies.variables import Variable

_CELLS_AT_ONCE, _MOST_KEPT = 2**19, 2**24
_SHARP = 0.03  # the share of a number's variance that cubics leave
_ENOUGH, _ENOUGH_OF_A_LEVEL = 50_000, 500  # rows
# If rows have these columns, the correction is to a network, whose residuals and ranks they hold.
RESIDUALS, RANKS = "\0residuals", "\0ranks"
Chunk = tuple[np.ndarray, np.ndarray, Data]  # the terms, the cells and the rows


class Regression:
    """Learns a variable from its parents. A fit starts from the last one.

    Args:
        variable, parents: The columns.
        sample: Rows of equal weight with no gaps, which place the terms.
        rows: What the whole table is worth, which decides how many there are.
    """

    def __init__(
        self, variable: Variable, parents: Sequence[Variable], sample: Data, rows: float
    ) -> None:
        self.variable, self.parents = variable, parents
        causes, is_sharp = self.causes(sample), False
        if variable.numbers is None and parents:
            x = variable.standardise(variable.usual(sample.numbers[variable.name]))
            cubics = np.hstack(
                [np.vander(v.standardise(own), 4) for v, own in zip(parents, causes, strict=True)]
            )
            is_sharp = bool(np.var(x - cubics @ np.linalg.lstsq(cubics, x)[0]) < _SHARP)
        self.terms = Terms.of(parents, causes, rows, variable.column.size, is_sharp)

    def causes(self, data: Data) -> list[np.ndarray]:
        """The parents' numbers."""
        return [parent.usual(data.numbers[parent.name]) for parent in self.parents]

    def chunks(self, data: Data) -> "Chunks":
        """The rows' terms, which can be read several times."""
        return Chunks(self, data)


class Chunks:
    """A small table's terms are kept, and a large one's are computed again on each pass."""

    def __init__(self, regression: Regression, data: Data) -> None:
        self.regression, self.data, width = regression, data, len(regression.terms.roughness)
        self.size, self.kept = max(_CELLS_AT_ONCE // width, 1024), list[Chunk]()
        if width * len(data.weights) <= _MOST_KEPT:
            self.kept = list(self)

    def __iter__(self) -> Iterator[Chunk]:
        return iter(self.kept) if self.kept else map(self._chunk, self.data.chunks(self.size))

    def _chunk(self, data: Data) -> Chunk:
        own, x = self.regression, data.numbers[self.regression.variable.name]
        return own.terms.basis(own.causes(data), x.shape), own.variable.usual(x), data

    def total(self, sums: Callable[..., Sequence[np.ndarray]]) -> list[np.ndarray]:
        """Adds up what a function gives for each chunk."""
        found: Iterator = itertools.starmap(sums, self.kept)
        if not self.kept:
            found = in_threads(lambda x: sums(*self._chunk(x)), self.data.chunks(self.size))
        return list(functools.reduce(lambda a, b: [*map(np.add, a, b)], found))

    @functools.cached_property
    def thinned(self) -> "Chunks":
        """Enough of the rows for a second moment, reweighted. Rare levels keep all of theirs."""
        data, own = self.data, self.regression
        if len(data.weights) < 2 * _ENOUGH:
            return self
        chances = np.maximum(_ENOUGH / data.size * data.weights, 1e-3)
        for variable in (v for v in (own.variable, *own.parents) if v.numbers is not None):
            levels = place(data.numbers[variable.name], variable.numbers)
            chances = np.maximum(chances, _ENOUGH_OF_A_LEVEL / np.bincount(levels)[levels])
        kept = np.flatnonzero(generator().random(len(chances)) < chances)
        some, chances = data.take(kept), chances[kept].clip(max=1)
        return Chunks(own, Data(some.numbers, some.weights / chances, some.squares / chances))


def gram(terms: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """XᵀWX, by the symmetric product, which takes half the time."""
    scaled = terms * np.sqrt(weights)
    return scaled @ scaled.T
