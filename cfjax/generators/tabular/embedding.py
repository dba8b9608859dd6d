"""The part of a table's generator that moves its embedding."""

import warnings
from typing import NamedTuple

import numpy as np

from cfjax.generators.tabular.axes import Axes, Space
from cfjax.generators.tabular.paired import Links, move_rows

METHODS = "shift", "reflection"
_SAMPLED_ROWS, _SHOWN_AXES, _LEAST_SPREAD = 1_000, 32, 1e-30
_ALIKE = 10.0


class Units(NamedTuple):
    """Standardises vectors, and makes moved ones valid.

    Attributes:
        centre: Each column's mean.
        spread: Its standard deviation, or if that is near the median one, the median. So columns in
            one unit keep the geometry that models see.
        ends: Of shape (2, columns). A cell beyond them is a gross outlier, and is read as at them.
        signed: A mask of the columns that have negative cells.
        normalised: Whether all the vectors have one length.
    """

    centre: np.ndarray
    spread: np.ndarray
    ends: np.ndarray
    signed: np.ndarray
    normalised: np.ndarray

    @classmethod
    def fit(cls, rng: np.random.Generator, vectors: np.ndarray, a: np.ndarray) -> "Units":
        """From a sample, whose ends allow for groups that lie far from the rest."""
        firsts = np.unique(a, return_index=True)[1]
        sample = vectors[rng.permutation(len(vectors))[:_SAMPLED_ROWS]].astype(float)
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # empty columns
            quantile = np.nanquantile if np.isnan(sample).any() else np.quantile
            inner = np.vstack([quantile(sample, [0.01, 0.99], axis=0, method="nearest")])
            inner = np.nan_to_num(np.vstack([inner, vectors[firsts]]))
            low, high = inner.min(axis=0), inner.max(axis=0)
            reach = np.where(high > low, 10 * (high - low), np.inf)
            ends = np.array([low - reach, high + reach])
            centre, spread = (f(sample.clip(*ends), axis=0) for f in (np.nanmean, np.nanstd))
        lengths = np.linalg.norm(sample, axis=1)
        lengths = lengths[lengths > 0]
        normalised = len(lengths) and np.ptp(lengths) < 5e-3 * lengths.mean()
        spread = np.where(spread > 1e-12 * abs(centre), spread, 0.0)  # a constant never moves
        usual = np.median(spread[spread > 0]) if spread.any() else 0.0
        spread = np.where((usual / _ALIKE < spread) & (spread < usual * _ALIKE), usual, spread)
        signed = np.asarray((vectors < 0).any(axis=0))
        return cls(np.nan_to_num(centre), spread, ends, signed, np.array(bool(normalised)))

    def standardise(self, vectors: np.ndarray) -> np.ndarray:
        """In single precision, with 0 for a missing cell."""
        dtype = np.result_type(vectors.dtype, np.float32)
        x = vectors.clip(*self.ends.astype(dtype))
        x -= self.centre.astype(dtype)
        x /= np.where(self.spread > _LEAST_SPREAD, self.spread, np.inf).astype(dtype)
        x = np.ascontiguousarray(x, np.float32)
        x[np.isnan(x)] = 0
        return x

    def shifted(self, vectors: np.ndarray, change: np.ndarray) -> np.ndarray:
        """The vectors after a standardised change, with their dtype, signs and any fixed length."""
        moved = vectors + change * self.spread.astype(np.result_type(vectors.dtype, np.float32))
        if not self.signed.all():
            moved = np.where(self.signed, moved, np.maximum(moved, np.minimum(vectors, 0)))
        if self.normalised:
            old, new = (np.einsum("ij,ij->i", x, x, dtype=moved.dtype) for x in (vectors, moved))
            moved *= np.sqrt(np.divide(old, new, out=np.ones_like(old), where=new > 0))[:, None]
        if vectors.dtype.kind != "f":
            moved = moved.round().clip(np.iinfo(vectors.dtype).min, np.iinfo(vectors.dtype).max)
        return moved.astype(vectors.dtype, copy=False)


class Embedding(NamedTuple):
    """Moves the vectors by their groups' `axes`, or by `links` if it has learned from pairs."""

    units: Units
    space: Space
    axes: Axes
    links: Links | None = None

    @classmethod
    def fit(
        cls, seed: int, vectors: np.ndarray, a: np.ndarray, covariates: np.ndarray, method: str
    ) -> "Embedding":
        """Compares the groups at equal `covariates`, by one of the `METHODS` or by "auto"."""
        rng = np.random.default_rng(seed)
        units = Units.fit(rng, vectors, a)
        axes, space, residuals = Axes.fit(rng, units.standardise(vectors), a, covariates)
        if method == "auto":
            axes = axes._replace(reflects=axes.supported(space, residuals))
        elif method == "reflection":
            axes = axes._replace(reflects=~np.eye(len(axes.means), dtype=bool))
        return cls(units, space, axes)

    @classmethod
    def restore(cls, arrays: dict) -> "Embedding":
        """The inverse of `arrays`."""
        links = Links.restore(arrays["links"]) if "links" in arrays else None
        return cls(
            Units(**arrays["units"]), Space(**arrays["space"]), Axes(**arrays["axes"]), links
        )

    @property
    def arrays(self) -> dict:
        """A tree of them, to save."""
        found = {name: getattr(self, name)._asdict() for name in ("units", "space", "axes")}
        return found | ({"links": self.links.arrays} if self.links else {})

    @property
    def method(self) -> str:
        """Its name."""
        return "pairs" if self.links else METHODS[bool(self.axes.reflects.any())]

    @property
    def noise_size(self) -> int:
        """How many standard normal numbers scatter a row."""
        return (self.links or self.axes).noise_size

    def paired(self, seed: int, pairs: np.ndarray, groups: np.ndarray) -> "Embedding":
        """The same, moving as these vectors of shape (2, pairs, columns) do."""
        x = np.array([*map(self.units.standardise, pairs)])
        return self._replace(links=Links.fit(np.random.default_rng(seed), self.space, x, groups))

    def move(
        self, vectors: np.ndarray, a: np.ndarray, to: np.ndarray, normal: np.ndarray | None = None
    ) -> np.ndarray:
        """The vectors in other groups, `to`. A missing cell stays missing."""
        x = self.units.standardise(vectors)
        moved = move_rows(self.links or self.axes, self.space, x, (a, to), normal)
        return self.units.shifted(vectors, np.subtract(moved, x, out=moved))

    def codes(self, vectors: np.ndarray, a: np.ndarray) -> np.ndarray:
        """Each standardised row's mean over the groups."""
        x, count = self.units.standardise(vectors), len(self.axes.means)
        targets = (np.full_like(a, group) for group in range(count))
        moved = (move_rows(self.links or self.axes, self.space, x, (a, to)) for to in targets)
        return sum(moved, np.zeros_like(x)) / count

    def coordinates(self, vectors: np.ndarray) -> np.ndarray:
        """A few numbers of unit scale for each vector: where groups differ, then where rows do."""
        gaps = self.axes.means[1:] - self.axes.means[0]
        duals = [self.space.scaled(gap, self.space.precision) for gap in gaps]
        directions = np.vstack([*duals, self.space.axes[:_SHOWN_AXES]])
        within = np.array([self.space.squares(x) @ self.space.variances for x in directions])
        spread = np.sqrt(within + np.var(self.axes.means @ directions.T, axis=0)) + 1e-9
        return self.units.standardise(vectors) @ directions.T.astype(np.float32) / spread

    def principal(self, vectors: np.ndarray) -> np.ndarray:
        """The standardised vectors along all the principal axes that it knows."""
        return self.units.standardise(vectors) @ self.space.axes.T

    def redrawn(self, rng: np.random.Generator, size: float) -> "Embedding":
        """As it might have been from other rows or pairs, with its error multiplied by `size`."""
        if self.links:
            return self._replace(links=self.links.redrawn(rng, size))
        return self._replace(axes=self.axes.redrawn(rng, size))

    def dealt(self, rng: np.random.Generator) -> "Embedding":
        """As it would have been if the groups were dealt at random."""
        return self._replace(axes=self.axes.dealt(rng), links=None)
