"""A continuous attribute, such as age, as bands of about equal size."""

import dataclasses

import numpy as np
import pandas as pd

from cfjax.tables import cells, names
from cfjax.tables.names import says

_FEW_VALUES, _MANY_VALUES, _QUANTILES = 20, 100, 360
_ROWS_EACH = 100


@dataclasses.dataclass(frozen=True)
class Bands:
    """The bands of one column.

    Attributes:
        labels: Each band's range, in words.
        cuts: The least value of each band but the first.
        quantiles: Values of the column at evenly spaced ranks.
    """

    labels: tuple[str, ...]
    cuts: tuple[float, ...]
    quantiles: tuple[float, ...]

    @classmethod
    def infer(cls, column: pd.Series, most: int, fewer: int = 0) -> "Bands | None":
        """At `most` so many bands, less `fewer`. None for labels, or for what may be codes."""
        if cells.form_of(column) != "number":
            return None
        name, numbers = str(column.name), cells.read_numbers(column, "number")
        values, counts = np.unique(numbers, return_counts=True)
        if len(values) <= _FEW_VALUES or says(names.CODE, name) or says(names.KEY, name):
            return None
        named = says(names.QUANTITY, name) or names.birth_trait(name) == "age"
        if not (named or np.any(values % 1) or counts.min() < 2 or len(values) > _MANY_VALUES):
            return None
        ranks = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
        quantiles = np.quantile(numbers, ranks, method="inverted_cdf")
        count = max(np.clip(len(numbers) // _ROWS_EACH, 3, most) - fewer, 2)
        if not len(higher := quantiles[quantiles > quantiles[0]]):
            return None
        # A lowest value that is very common has a band to itself.
        cuts = np.unique(quantiles[np.arange(1, count) * _QUANTILES // count].clip(higher[0]))
        ends = [(part[0], part[-1]) for part in np.split(values, values.searchsorted(cuts))]
        for decimals in range(2, 20):  # as few as tell the bands apart
            text = {x: np.format_float_positional(x, decimals, trim="-") for x in np.ravel(ends)}
            if len({text[low] for low, _ in ends}) == len(ends):
                break
        labels = (" to ".join(dict.fromkeys(text[x] for x in pair)) for pair in ends)
        return cls(tuple(labels), tuple(cuts.tolist()), tuple(quantiles.tolist()))

    def places(self, numbers: np.ndarray) -> np.ndarray:
        """Each number's band."""
        return np.searchsorted(self.cuts, numbers, "right")

    def label(self, value: cells.Label) -> cells.Label:
        """A number's band. Anything else is taken as a band's label already."""
        return value if isinstance(value, str) else self.labels[self.places(np.array(value))]

    def move(self, numbers: np.ndarray, to: np.ndarray, *, centred: bool) -> np.ndarray:
        """The numbers at the same rank in the bands `to`, or if `centred`, those bands' medians."""
        quantiles, own = np.array(self.quantiles), self.places(numbers)
        starts = np.r_[0, quantiles.searchsorted(self.cuts), len(quantiles)]
        sizes = np.diff(starts)
        rank = (quantiles.searchsorted(numbers) + quantiles.searchsorted(numbers, "right")) / 2
        share = 0.5 if centred else ((rank - starts[own]) / sizes[own]).clip(0, 1 - 1e-9)
        moved = quantiles[starts[to] + (share * sizes[to]).astype(int)]
        return moved if centred else np.where(to == own, numbers, moved)
