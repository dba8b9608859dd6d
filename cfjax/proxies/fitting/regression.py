"""What the fits of regressions share."""

from collections.abc import Iterator, Sequence

import numpy as np

from cfjax.proxies.data import Data
from cfjax.proxies.mechanisms.basis import Terms
from cfjax.proxies.variables import Variable

_CELLS_AT_ONCE, _MOST_KEPT = 2**19, 2**23
# If rows have this column, it holds a network's residuals, and the correction is to that network.
RESIDUALS = "\0residuals"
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
        self.terms = Terms.of(parents, self.causes(sample), rows, variable.column.size)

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


def gram(terms: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """XᵀWX, by the symmetric product, which takes half the time."""
    scaled = terms * np.sqrt(weights)
    return scaled @ scaled.T
