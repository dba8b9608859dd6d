"""A column with too many levels to learn one by one, such as a postcode or an employer.

Each level belongs to a latent class, whose levels share their mix of groups: a multinomial mixture,
fitted by EM, with as many classes as BIC supports. A generator moves a row's class. If that
changes, the row takes a level of the new class, as often as the new group has it. A level's few
rows thus count for what they are worth, and a code that has nothing to do with the group stays.
"""

import dataclasses
import functools

import numpy as np
import pandas as pd
from scipy import special

from cfjax.tables import association
from cfjax.tables.rules import Columns, Derivation, draw

_MOST_CLASSES, _STARTS, _STEPS = 12, 3, 200


@dataclasses.dataclass(frozen=True)
class Code(Derivation):
    """Gives a level from its class and its stratum.

    Attributes:
        name: The column.
        affected: If not, a level's class is its median one, so that it is the same in every draw.
        class_name: The column of classes, or "" if there is one class.
        stratum_name: The column of strata, or "" if there are none.
        counts: The rows of each level in each group.
        prior: The classes' shares of the levels.
        mixes: The groups' shares in each class.
        strata: For each level, something known of it that is moved too, such as a postcode's city.
        fences: A row keeps to the levels with the same number here, which unaffected columns set.
    """

    name: str
    affected: bool
    class_name: str
    stratum_name: str
    counts: tuple[tuple[int, ...], ...]
    prior: tuple[float, ...]
    mixes: tuple[tuple[float, ...], ...]
    strata: tuple[int, ...]
    fences: tuple[int, ...]

    noise_size = 2

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.class_name, self.stratum_name)))

    @functools.cached_property
    def _tables(self) -> tuple[np.ndarray, ...]:
        counts, prior, mixes = (np.array(v) for v in (self.counts, self.prior, self.mixes))
        posterior = special.softmax(np.log(prior) + counts @ np.log(mixes).T, axis=1)
        return counts, posterior, association.absent(counts)

    def split(self, columns: Columns, noise: np.ndarray) -> Columns:
        x = columns[self.name]
        level = np.where(x >= 0, x, 0).astype(int)
        found = {
            self.class_name: draw(
                self._tables[1][level], noise[:, 0] if self.affected else np.full(len(x), 0.5)
            ),
            self.stratum_name: np.array(self.strata)[level],
        }
        return {name: np.where(x >= 0, found[name], x) for name in self.inputs}

    def join(self, old: Columns, new: Columns, to: np.ndarray, noise: np.ndarray) -> Columns:
        (counts, posterior, absent), x = self._tables, old[self.name].copy()
        level, strata, fences = (
            np.where(x >= 0, x, 0).astype(int),
            *map(np.array, (self.strata, self.fences)),
        )
        leaves = np.isnan(x) | ((x >= 0) & absent[level, to] & self.affected)
        for name in self.inputs:
            leaves |= new[name] != old[name]
        keys = pd.DataFrame(
            {
                "group": to,
                "class": new.get(self.class_name, 0),
                "stratum": new.get(self.stratum_name, 0),
                "fence": np.where(x >= 0, fences[level], -1),
            }
        )[leaves].astype(int)
        for (group, kind, stratum, fence), rows in keys.groupby(list(keys)).groups.items():
            # A level that misses one of the wishes is taken only if none meets them all.
            weights = counts[:, group] + 1e-3 * counts.mean(axis=1) * ~absent[:, group] + 1e-12
            weights *= (posterior[:, kind] + 1e-6) * np.where(strata == stratum, 1, 1e-9)
            below = np.cumsum(weights * ((fences == fence) | (fence < 0)))
            x[rows] = np.searchsorted(below[:-1], noise[rows, 1] * below[-1], side="right")
        return {self.name: x}


def classes(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The prior and the mixes of the best number of classes, for counts by level and group."""
    patterns, repeats = np.unique(counts, axis=0, return_counts=True)
    rng, cost = np.random.default_rng(0), counts.shape[1] * np.log(len(counts)) / 2
    best = _expectation_maximisation(patterns, repeats, np.ones((len(patterns), 1)))
    for size in range(2, min(_MOST_CLASSES, len(patterns)) + 1):
        starts = (_start(rng, patterns, repeats, size) for _ in range(_STARTS))
        found = max(
            (_expectation_maximisation(patterns, repeats, s) for s in starts), key=lambda f: f[0]
        )
        if found[0] < best[0] + cost:
            break
        best = found
    order = np.argsort(best[2][:, 0])
    return best[1][order], best[2][order]


def _start(
    rng: np.random.Generator, counts: np.ndarray, repeats: np.ndarray, size: int
) -> np.ndarray:
    """Cuts the levels into equal parts along a random contrast of the groups."""
    overall = repeats @ counts / (repeats @ counts).sum()
    shares = (counts + overall) / (counts.sum(axis=1, keepdims=True) + 1)
    order = np.argsort(shares @ rng.normal(size=len(overall)))
    below = np.cumsum(repeats[order]) - repeats[order] * rng.random()
    return np.eye(size)[(below * size / repeats.sum()).astype(int)[np.argsort(order)]] + 0.01


def _expectation_maximisation(
    counts: np.ndarray, repeats: np.ndarray, posterior: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    """The log-likelihood, the prior and the mixes."""
    before = -np.inf
    for _ in range(_STEPS):
        weights = posterior * repeats[:, None] + 1e-9
        prior, mixes = weights.sum(axis=0) / weights.sum(), weights.T @ counts + 1e-3
        mixes /= mixes.sum(axis=1, keepdims=True)
        joint = np.log(prior) + counts @ np.log(mixes).T
        each = np.logaddexp.reduce(joint, axis=1)
        posterior, total = np.exp(joint - each[:, None]), repeats @ each
        if total < before + 1e-3:
            break
        before = total
    return total, prior, mixes
