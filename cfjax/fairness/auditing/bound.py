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
from scipy import stats

from cfjax.fairness.auditing import conditioning
from cfjax.fairness.auditing.measures import Population
from cfjax.fairness.models import Outputs
from cfjax.generators.tabular.estimator import CounterfactualGenerator
from cfjax.generators.tabular.fitted import Fitted
from cfjax.tables.schema import names_of

_MOST_ROWS, _FEWEST_ROWS, _DRAWS = 20_000, 5, 64
_MOST_CELLS = 20_000_000
_STEPS = -3, -2, -1, 1, 2, 3  # to a row's neighbours
_RISK = 0.025  # that chance gives more than is allowed for, were it normal
_OVERLAP = 0.1, 0.25  # rows fade out as a group's chance falls to these shares of its usual one


class Bound(NamedTuple):
    """What the predictions alone say, for each output.

    Attributes:
        value: The bound.
        slack: An effect that is more than this under the bound is clearly under it.
        plausible: The distance plus chance. The rows cannot rule out an effect of this size.
        rows: How many rows these rest on.
    """

    value: np.ndarray
    slack: np.ndarray
    plausible: np.ndarray
    rows: int

    def refutes(self, effect: np.ndarray) -> np.ndarray:
        """Whether an effect is clearly under the bound."""
        return effect < self.value - self.slack


def applies(generator: CounterfactualGenerator) -> bool:
    """Whether the groups' predictions can differ only by the effect that it measures."""
    return not names_of(generator.allowed) and generator._fitted.is_comparable


def most_rows(population: Population) -> int:
    """How many rows it takes."""
    return min(_MOST_ROWS, _MOST_CELLS // population.table.frame.shape[1])


def lower_bound(
    seed: int, model: Outputs, fitted: Fitted, population: Population, predictions: np.ndarray
) -> Bound:
    """The distance between the groups, with the weights of the total effect, less chance."""
    rng, table, weights = np.random.default_rng(seed), population.table, population.others
    chosen = rng.permutation(len(predictions))
    if np.ptp(people := population.weights):  # thinning leaves a plain sample of the population
        chosen = chosen[rng.random(len(chosen)) * people.max() < people[chosen]]
    chosen = chosen[: most_rows(population)]
    if given := conditioning.columns(fitted, table.take(chosen)):
        chosen = chosen[conditioning.side_by_side(given)]
    each = model.split(np.arange(predictions.shape[1]))  # of two classes, one says it all
    places = np.concatenate([x[[1, 1]] if len(x) == 2 else x for x in each])
    used, column = np.unique(places, return_inverse=True)
    table, y = table.take(chosen), predictions[chosen][:, used]
    a, given = table.rows.a, conditioning.columns(fitted, table)
    sizes, spread = np.bincount(a, minlength=len(weights)), y.std(axis=0)
    chances = np.tile(sizes / len(a), (len(a), 1))
    large = np.flatnonzero(sizes >= _FEWEST_ROWS)
    if given and len(large) > 1:
        hints = [] if population.ration else conditioning.hints(rng, model, fitted, table.frame)
        member = a[:, None] == np.arange(len(weights))
        y, chances = conditioning.adjust(seed, given, hints, y, member)
    choices, found = conditioning.stratifications(given, len(a)), np.zeros((3, y.shape[1]))
    allowance = stats.norm.isf(_RISK / len(choices))
    for first, second in itertools.combinations(large, 2):
        rows = np.flatnonzero((a == first) | (a == second))
        side, pair = (a[rows] == second).astype(int), chances[rows][:, [first, second]]
        counts = np.array([weights[first, second], weights[second, first]])
        within = pair / pair.sum(axis=1, keepdims=True) / (np.bincount(side) / len(side))
        overlap = np.interp(within.min(axis=1), _OVERLAP, (0, 1))
        balance = overlap * (pair @ counts) / pair[np.arange(len(side)), side]
        mass = overlap * counts[side] / len(a)
        found_in = (
            _distance(rng, y[rows], side, s[rows], balance, mass, allowance) for s in choices
        )
        distance, chance = np.stack([*found_in], axis=1)
        best = (distance - chance).argmax(axis=0), np.arange(y.shape[1])
        excess = np.maximum(distance - chance, 0)[best]
        found += excess, chance[best] * (excess > 0), distance[0] + chance[0]
    found[0] *= found[0] > 1e-3 * spread  # less than that is the regression's error
    value, chance, plausible = model.total(found[:, column])
    slack = chance / 4 + value / 20 + model.total(spread[column]) / 50
    return Bound(value, slack, plausible, len(a))


def _distance(
    rng: np.random.Generator,
    y: np.ndarray,
    side: np.ndarray,
    strata: np.ndarray,
    balance: np.ndarray,
    mass: np.ndarray,
    allowance: float,
) -> np.ndarray:
    """The distance between two groups in each column of `y`, and how much chance may give.

    Args:
        rng: For the draws of chance.
        y: The rows' predictions, with rows that are alike side by side.
        side: Each row's group, 0 or 1.
        strata: Each row's stratum. One that lacks either group counts for nothing.
        balance: Weights that make the groups alike within a stratum.
        mass: The share of the total effect that each row stands for.
        allowance: How many standard deviations of chance to allow, beyond its mean.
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
    # Neighbours' groups show what the unaffected columns still explain, whatever its form.
    start, size = np.searchsorted(strata, strata), np.bincount(strata)[strata]
    swapped = [real[start + (np.arange(len(y)) - start + step) % size] for step in _STEPS]
    areas = np.array([*_areas(y, strata, np.array([real, *shuffled, *resampled, *swapped]))]).T
    noise, left = areas[1 : -len(_STEPS)].reshape(2, _DRAWS, -1), areas[-len(_STEPS) :]
    usual = np.maximum(noise.mean(axis=1), left.mean(axis=0))
    chance = np.max(usual + allowance * noise.std(axis=1, ddof=1), axis=0)
    return np.array([areas[0], chance])


def _areas(y: np.ndarray, strata: np.ndarray, signed: np.ndarray) -> Iterator[np.ndarray]:
    """For each column, the area between the groups' distribution functions, over all strata."""
    for column in y.T:
        order = np.lexsort((column, strata))
        widths = np.diff(column[order]) * (np.diff(strata[order]) == 0)
        yield abs(np.cumsum(signed[:, order], axis=1)[:, :-1]) @ widths
