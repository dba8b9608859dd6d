"""Moves dense rows along the one axis on which two groups differ.

Hundreds of columns leave too few rows to match covariances: such a map is mostly noise. The groups'
means are known well. So a row is either shifted by their difference, or mirrored in the plane
halfway between them, which moves it as far as it shows its group. A sentence with three pronouns
then moves further than a sentence with one.
"""

import itertools
from typing import NamedTuple

import numpy as np
from sklearn.decomposition import PCA

SKETCH = 256  # rows that stand for a covariance
_MOST_AXES, _MOST_CELLS = 256, 8_000_000
_RIDGE = 3.0  # on the discriminant, in mean variances
_MOST_SHRUNK, _BANDS = 0.1, 4 * 2 ** np.arange(6)
_APART, _EXCESS = 3.0, 1.25
# The squared size of what the axis misses of a true counterfactual, over that of the move. With
# this much, sentence encoders show about the effect that PCF really leaves.
_SCATTER = 1.0


class Space(NamedTuple):
    """The covariance of standardised rows within their groups.

    Attributes:
        axes: Its leading principal axes, of shape (axes, columns).
        variances: Along each, and last, along any other direction.
    """

    axes: np.ndarray
    variances: np.ndarray

    @classmethod
    def fit(cls, rng: np.random.Generator, residuals: np.ndarray) -> "Space":
        """Rows overstate the variances along their own axes, so those come from a split in half."""
        size = residuals.shape[1]
        rows = residuals[rng.permutation(len(residuals))[: _MOST_CELLS // size]]
        first, second = rows[::2], rows[1::2]
        with np.errstate(invalid="ignore"):  # rows may not vary at all
            pca = PCA(min(_MOST_AXES, *first.shape), iterated_power=2, random_state=0)
            variances = np.mean((second @ pca.fit(first).components_.T) ** 2, axis=0, dtype=float)
            axes = np.ascontiguousarray(pca.fit(rows).components_, np.float32)
        rest = (size * np.mean(second**2, dtype=float) - variances.sum()) / max(size - len(axes), 1)
        return cls(axes, np.maximum(np.append(variances, rest), 1e-9))

    @property
    def counts(self) -> np.ndarray:
        """How many directions each of the `variances` stands for."""
        return np.append(np.ones(len(self.axes)), self.axes.shape[1] - len(self.axes))

    @property
    def total(self) -> float:
        """The sum of the variances in all directions."""
        return float(self.counts @ self.variances)

    @property
    def precision(self) -> np.ndarray:
        """The inverse of the `variances`, with a ridge."""
        return 1 / (self.variances + _RIDGE * self.total / self.axes.shape[1])

    def squares(self, vector: np.ndarray) -> np.ndarray:
        """A vector's squared length along each axis, and in the rest."""
        along = (self.axes @ vector.astype(np.float32)).astype(float) ** 2
        return np.append(along, max(vector @ vector - along.sum(), 0))

    def scaled(self, vector: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """The vector with each of those parts multiplied by its factor."""
        along = (self.axes @ vector.astype(np.float32)) * (factors[:-1] - factors[-1])
        return factors[-1] * vector + along.astype(np.float32) @ self.axes

    def discriminant(self, gap: np.ndarray, error: float = 0.0) -> np.ndarray:
        """Weights under which the true gap is 1, if this one has `error` times a row's variance."""
        signal = self.precision @ (self.squares(gap) - error * self.counts * self.variances)
        return self.scaled(gap, self.precision) / signal if signal > 0 else 0 * gap

    def noise_in(self, vector: np.ndarray, error: float) -> np.ndarray:
        """What to take off an estimate: in each band of axes, half of its share of noise."""
        band = np.searchsorted(_BANDS, np.arange(len(self.variances)), "right")
        noise = np.bincount(band, error * self.counts * self.variances)
        shares = noise / np.maximum(np.bincount(band, self.squares(vector)), 1e-30)
        return self.scaled(vector, np.minimum(shares / 2, _MOST_SHRUNK)[band])


def sketch(rng: np.random.Generator, residuals: np.ndarray) -> np.ndarray:
    """Random sums of rows, which standard normal weights turn into noise like them."""
    weights = rng.standard_normal((SKETCH, len(residuals)), np.float32)
    return (weights @ residuals / (SKETCH * len(residuals)) ** 0.5).astype(np.float32)


class Axes(NamedTuple):
    """The groups' means, and how rows go between them.

    Attributes:
        means: Of shape (groups, columns), at the mean of the covariates.
        errors: Their covariance, of shape (groups, groups), as a multiple of a row's.
        noise: A `sketch` of a row's own.
        doubt: How far shrinking the covariates' slopes has moved the means.
        reflects: A mask of the pairs of groups between which rows are mirrored, and not shifted.
    """

    means: np.ndarray
    errors: np.ndarray
    noise: np.ndarray
    doubt: np.ndarray
    reflects: np.ndarray

    @classmethod
    def fit(
        cls, rng: np.random.Generator, x: np.ndarray, a: np.ndarray, covariates: np.ndarray
    ) -> tuple["Axes", Space, np.ndarray]:
        """Shifts, by a regression on the groups and the covariates; its space; and its residuals.

        A model that was trained on these rows has learned the noise in the labels' slopes, and so
        responds too little to a gap from which all of those are taken. Shrinking them by their
        share of noise would undo that, but would overstate the gap for any other model. So they
        are shrunk half as far, and by a tenth at most.
        """
        member = np.eye(a.max() + 1)[a]
        averaging, centred = member / member.sum(axis=0), covariates - covariates.mean(axis=0)
        offsets = averaging.T @ centred
        basis, sizes, turn = np.linalg.svd(centred - member @ offsets, full_matrices=False)
        basis, offsets = basis[:, (kept := sizes > 1e-3)], offsets @ turn[kept].T / sizes[kept]
        inputs = np.hstack([member, basis]).astype(x.dtype)
        fitted = np.hstack([averaging, basis]).T.astype(x.dtype) @ x
        residuals = x - inputs @ fitted
        residuals *= (len(x) / max(len(x) - inputs.shape[1], 1)) ** 0.5
        space, (means, slopes) = Space.fit(rng, residuals), np.split(fitted, [member.shape[1]])
        doubt = offsets @ np.reshape([space.noise_in(own, 1.0) for own in slopes], slopes.shape)
        errors = averaging.T @ averaging + offsets @ offsets.T
        means, shifts = means - offsets @ slopes + doubt, np.zeros(errors.shape, bool)
        return cls(means, errors, sketch(rng, residuals), doubt, shifts), space, residuals

    def supported(self, space: Space, residuals: np.ndarray) -> np.ndarray:
        """The pairs of groups for which the data support a reflection.

        The groups must lie well apart on their axis, and rows must vary more along it than along
        others. Otherwise a row's place on it is noise, which a reflection would double.
        """
        weights = space.counts * space.precision**2
        usual, found = weights @ space.variances / weights.sum(), np.zeros_like(self.reflects)
        rows = residuals[:: 1 + residuals.size // _MOST_CELLS]
        for pair in itertools.combinations(range(len(self.means)), 2):
            dual = space.discriminant(*self._gap(*pair))
            variance = np.mean((rows @ dual.astype(rows.dtype)) ** 2)
            found[pair] = _EXCESS * usual * (dual @ dual) < variance < _APART**-2
        return found | found.T

    @property
    def noise_size(self) -> int:
        """How many standard normal numbers scatter a row."""
        return self.means.shape[1]

    def move(
        self, space: Space, x: np.ndarray, pair: tuple[int, int], normal: np.ndarray | None
    ) -> np.ndarray:
        """Rows of one group in another. `normal` scatters them, as true ones are scattered."""
        gap, error = self._gap(*pair)
        steps = np.ones(len(x), x.dtype)
        if self.reflects[pair]:
            dual = space.discriminant(gap, error)
            middle = dual @ self.means[list(pair)].mean(axis=0)
            steps = 2 * (middle - x @ dual.astype(x.dtype))
        moved = x + np.outer(steps.astype(x.dtype), gap.astype(x.dtype))
        if normal is not None:
            moved += normal * (steps * (_SCATTER * np.mean(gap**2)) ** 0.5)[:, None]
        return moved

    def redrawn(self, rng: np.random.Generator, size: float) -> "Axes":
        """As it might have been from other rows, with its error multiplied by `size`."""
        normal = rng.multivariate_normal(np.zeros(len(self.errors)), self.errors, SKETCH).T
        means = self.means + size * (normal @ self.noise + rng.normal() * self.doubt)
        return self._replace(means=means, errors=self.errors * (1 + size**2))

    def dealt(self, rng: np.random.Generator) -> "Axes":
        """As it would have been if the groups were dealt at random."""
        nothing, shifts = 0 * self.means, np.zeros_like(self.reflects)
        return self._replace(means=nothing, doubt=nothing, reflects=shifts).redrawn(rng, 1.0)

    def _gap(self, source: int, target: int) -> tuple[np.ndarray, float]:
        contrast = np.eye(len(self.means))[target] - np.eye(len(self.means))[source]
        return self.means[target] - self.means[source], float(contrast @ self.errors @ contrast)
