"""A lower bound on the total effect, from the predictions alone.

Given the unaffected columns, the rows of one group, moved to another, are distributed as that
group's own. However they are paired, their predictions then move by at least the Wasserstein-1
distance between the two groups' predictions.

To condition on columns that may be continuous, it subtracts what they predict, which changes no
conditional distance, and weights two groups' rows so that their columns are alike. The distance
within any strata of those rows is then at most the mean conditional one, because it is convex.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, stats
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LogisticRegression, Ridge

from cfjax.fairness.auditing.measures import group_weights
from cfjax.fairness.models import Outputs
from cfjax.fairness.worlds import Table
from cfjax.generators.tabular.fitted import Fitted
from cfjax.tables.schema import by_name

_MOST_ROWS, _FEWEST_ROWS, _DRAWS, _BANDS = 20_000, 5, 64, 4
_RISK = 0.025  # that chance gives more than is allowed for, were it normal
_OVERLAP = 0.1, 0.25  # rows fade out as a group's chance falls to these shares of its usual one


class Bound(NamedTuple):
    """For each output, the bound, and how much was taken off it for chance."""

    value: np.ndarray
    chance: np.ndarray

    def refutes(self, effect: np.ndarray) -> np.ndarray:
        """Whether an effect is clearly under the bound."""
        return effect < 0.95 * self.value - self.chance / 2


class _Column(NamedTuple):
    """An unaffected column: numbers, or the codes of its levels."""

    numbers: np.ndarray
    has_levels: bool

    @property
    def bands(self) -> np.ndarray:
        """Its levels, or its quartiles."""
        x = self.numbers
        if not self.has_levels and len(np.unique(x)) > 2 * _BANDS:
            x = np.where(np.isnan(x), -1, np.digitize(x, np.nanquantile(x, _shares(_BANDS))))
        return np.unique(x, return_inverse=True)[1]

    @property
    def basis(self) -> sparse.csr_array:
        """What a linear model sees of it: its levels, or a line with kinks."""
        x, gaps = self.numbers, np.isnan(self.numbers)
        if self.has_levels or gaps.all():
            return sparse.csr_array((np.ones(len(x)), (np.arange(len(x)), self.bands)))
        x = np.nan_to_num((x - np.nanmean(x)) / (np.nanstd(x) or 1))
        kinks = abs(x[:, None] - np.quantile(x, _shares(6)))
        return sparse.csr_array(np.column_stack([x, kinks, gaps]))


def lower_bound(
    seed: int, model: Outputs, fitted: Fitted, table: Table, predictions: np.ndarray
) -> Bound:
    """The distance between the groups, with the weights of the total effect, less chance."""
    rng, weights = np.random.default_rng(seed), group_weights(table.rows.a)
    chosen = rng.permutation(len(predictions))[:_MOST_ROWS]
    a, y, given = table.rows.a[chosen], predictions[chosen], _given(fitted, table.take(chosen))
    sizes, spread = np.bincount(a, minlength=len(weights)), y.std(axis=0)
    chances = np.tile(sizes / len(a), (len(a), 1))
    if given and len(a) >= 4 * _FEWEST_ROWS:
        y, chances = _adjust(seed, given, y, a[:, None] == np.arange(len(weights)))
    choices, found = _stratifications(given, len(a)), np.zeros((2, y.shape[1]))
    allowance = stats.norm.isf(_RISK / len(choices))
    for first, second in itertools.combinations(np.flatnonzero(sizes >= _FEWEST_ROWS), 2):
        rows = np.flatnonzero((a == first) | (a == second))
        side, pair = (a[rows] == second).astype(int), chances[rows][:, [first, second]]
        counts = np.array([weights[first, second], weights[second, first]])
        within = pair / pair.sum(axis=1, keepdims=True) / (np.bincount(side) / len(side))
        overlap = np.interp(within.min(axis=1), _OVERLAP, (0, 1))
        balance = overlap * (pair @ counts) / pair[np.arange(len(side)), side]
        mass = overlap * counts[side] / len(a)
        tried = np.array(
            [_distance(rng, y[rows], side, s[rows], balance, mass, allowance) for s in choices]
        )
        found += tried[tried[:, 0].argmax(axis=0), :, np.arange(y.shape[1])].T
    value = np.where(found[0] > 1e-3 * spread, found[0], 0)  # the rest is the regression's error
    return Bound(model.total(value), model.total(found[1]))


def _shares(parts: int) -> np.ndarray:
    return np.arange(1, parts) / parts


def _given(fitted: Fitted, table: Table) -> list[_Column]:
    """Levels are read from the cells, so that those not seen in fit stay apart."""
    cells = by_name(table.frame)
    return [
        _Column(1.0 * pd.factorize(cells[field.name])[0], True)
        if field.labels
        else _Column(numbers, False)
        for field, numbers in zip(fitted.schema.fields, table.rows.numbers.T, strict=True)
        if not field.affected
    ]


def _stratifications(given: list[_Column], rows: int) -> list[np.ndarray]:
    """None, each column, and all together. Strata reveal effects whose signs would cancel."""
    bands = [column.bands for column in given]
    joint = [np.unique(bands, axis=1, return_inverse=True)[1].ravel()] if len(bands) > 1 else []
    return [np.zeros(rows, int), *bands, *joint]


def _adjust(
    seed: int, given: list[_Column], y: np.ndarray, member: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The predictions less what the columns explain, and each group's chance given the columns."""
    basis, spread = sparse.hstack([c.basis for c in given], format="csr"), y.std(axis=0) + 1e-300
    logistic = LogisticRegression(solver="newton-cg", max_iter=1000, tol=1e-3)
    guesses = logistic.fit(basis, member.argmax(axis=1)).predict_proba(basis)
    basis = sparse.hstack([basis, sparse.csr_array(guesses)], format="csr")
    targets = np.column_stack([(y - y.mean(axis=0)) / spread, member])
    linear = Ridge(1e-3, solver="lsqr", tol=1e-8).fit(basis, targets).predict(basis)
    inputs = np.column_stack([*(column.numbers for column in given), linear])
    forest = RandomForestRegressor(
        40,
        min_samples_leaf=max(5, round(len(y) ** 0.5 / 4)),
        max_features=0.5,
        oob_score=lambda *_: 0.0,
        random_state=seed,
    )
    inputs = (pd.DataFrame(inputs).rank() - 1).fillna(-1)  # trees round to float32
    expected = linear + forest.fit(inputs, targets - linear).oob_prediction_
    (means, chances), left = np.hsplit(expected, [y.shape[1]]), targets - expected
    # The means hold the groups' own effect, through their chances. That part is put back.
    effects = np.linalg.lstsq(left[:, y.shape[1] :], left[:, : y.shape[1]], rcond=1e-4)[0]
    return y - spread * (means - chances @ effects), chances.clip(1e-6, 1)


def _distance(
    rng: np.random.Generator,
    y: np.ndarray,
    side: np.ndarray,
    strata: np.ndarray,
    balance: np.ndarray,
    mass: np.ndarray,
    allowance: float,
) -> np.ndarray:
    """The distance between two groups in each column of `y`, less chance; and that chance.

    Args:
        rng: For the draws of chance.
        y: The rows' predictions.
        side: Each row's group, 0 or 1.
        strata: Each row's stratum. One that lacks either group counts for nothing.
        balance: Weights that make the groups alike within a stratum.
        mass: The share of the total effect that each row stands for.
        allowance: How many standard deviations of chance to take off, beyond its mean.
    """
    cells, count = 2 * strata + side, 2 * strata.max() + 2
    enough = np.bincount(cells, balance > 0, count).reshape(-1, 2).min(axis=1) >= _FEWEST_ROWS
    kept = np.flatnonzero(enough[strata] & (balance > 0))
    if not len(kept):
        return np.zeros((2, y.shape[1]))
    kept = kept[np.argsort(strata[kept], kind="stable")]
    y, strata, cells, balance = y[kept], strata[kept], cells[kept], balance[kept]
    scale = np.bincount(strata, mass[kept])[strata] * (2 * side[kept] - 1)

    def signed(weights: np.ndarray) -> np.ndarray:
        """Weights that sum to a stratum's mass in one group, and to minus that in the other."""
        return scale * weights / np.bincount(cells, weights)[cells]

    real, draws = signed(balance), range(_DRAWS)
    # Shuffling is exact if the groups are alike, and the bootstrap allows for unequal spreads.
    shuffled = [real[np.argsort(strata + rng.random(len(y)))] for _ in draws]
    resampled = [signed(balance * rng.exponential(size=len(y))) - real for _ in draws]
    areas = np.array([*_areas(y, strata, np.array([real, *shuffled, *resampled]))]).T
    noise = areas[1:].reshape(2, _DRAWS, -1)
    chance = np.max(noise.mean(axis=1) + allowance * noise.std(axis=1, ddof=1), axis=0)
    return np.array([np.maximum(areas[0] - chance, 0), chance])


def _areas(y: np.ndarray, strata: np.ndarray, signed: np.ndarray) -> Iterator[np.ndarray]:
    """For each column, the area between the groups' distribution functions, over all strata."""
    for column in y.T:
        order = np.lexsort((column, strata))
        widths = np.diff(column[order]) * (np.diff(strata[order]) == 0)
        yield abs(np.cumsum(signed[:, order], axis=1)[:, :-1]) @ widths
