"""How a column of levels goes with the groups, from their table of counts."""

import numpy as np
import pandas as pd
from scipy import special

_CHANCE = 0.01
_UNSEEN_SHARE = 0.02


def counts(levels: np.ndarray, a: np.ndarray, size: int = 0, groups: int = 0) -> np.ndarray:
    """The rows at each level in each group. Cells that are NaN or negative are left out."""
    known = levels >= 0
    size, groups = size or int(levels[known].max()) + 1, groups or int(a.max()) + 1
    cells = levels[known].astype(int) * groups + a[known]
    return np.bincount(cells, minlength=size * groups).reshape(size, groups)


def bins(numbers: np.ndarray, count: int) -> np.ndarray:
    """Each number's bin, of at most `count` with about as many rows each. NaN stays NaN."""
    ranks = pd.Series(numbers).rank(
        method="dense" if pd.Series(numbers).nunique() <= count else "min"
    )
    return ((ranks - 1) * count // ranks.max()).rank(method="dense").to_numpy() - 1


def _chi_square(table: np.ndarray) -> tuple[float, int]:
    table = table[table.any(axis=1)][:, table.any(axis=0)]
    expected = np.outer(table.sum(axis=1), table.sum(axis=0) / table.sum())
    return np.sum((table - expected) ** 2 / expected), (len(table) - 1) * (table.shape[1] - 1)


def differs(table: np.ndarray, chance: float = _CHANCE) -> bool:
    """Whether the groups differ by more than they would with this probability."""
    statistic, freedom = _chi_square(table)
    return bool(freedom and special.chdtrc(freedom, statistic) < chance)


def strength(table: np.ndarray) -> float:
    """Cramér's V², less what chance gives: 0 if the level says nothing of the group, 1 if all."""
    statistic, freedom = _chi_square(table)
    most = table.sum() * (table.any(axis=0).sum() - 1)
    return float((statistic - freedom) / max(most - freedom, 1))


def is_nested(table: np.ndarray) -> bool:
    """Whether each of many levels keeps to one group, as a person does."""
    strays = table.sum() - table.max(axis=1).sum()
    return bool(len(table) >= 20 and strays <= 0.005 * table.sum() and differs(table))


def is_rough(table: np.ndarray) -> bool:
    """Whether neighbouring levels differ in their groups nearly as much as distant ones do."""
    table = table[:, table.sum(axis=0) >= 0.08 * table.sum(axis=0).max()]  # rare groups are noise
    table = table[table.any(axis=1)]
    sizes, overall = table.sum(axis=1), table.sum(axis=0) / table.sum()
    shares, weights = table / sizes[:, None], 1 / (1 / sizes[1:] + 1 / sizes[:-1])
    if not (freedom := len(weights) * (len(overall) - 1)):
        return False
    excess = weights @ np.sum(np.diff(shares, axis=0) ** 2 / overall, axis=1) - freedom
    return bool(
        excess > 6 * np.sqrt(3 * freedom) and excess > (_chi_square(table)[0] - freedom) / 3
    )


def absent(table: np.ndarray) -> np.ndarray:
    """A mask of the levels that a group never has, unless it may only have too few rows to."""
    sizes = table.sum(axis=0)
    log_chance = table.sum(axis=1, keepdims=True) * np.log1p(-sizes / (table.sum() + 1))
    # Good and Turing's estimate of the chance that the group's next row has a new level.
    complete = (table == 1).sum(axis=0) + 1 <= _UNSEEN_SHARE * sizes
    return (table == 0) & (sizes > 0) & (complete | (log_chance < np.log(_CHANCE / len(table))))
