"""Why the groups' predictions differ, in the standard fairness model of Plečko and Bareinboim.

The attribute acts on the prediction directly, and through the affected columns W. The unaffected
columns Z go with it for other reasons. With r the reference group and g another,

    direct            = E[ E[Y | g, Z, W] − Y | r ]
    direct + indirect = E[ E[Y | g, Z] − Y | r ]

and the rest of the gap is spurious. These need no coupling of worlds, and so no generator. Each
inner mean is a cross-fitted regression, corrected by its residuals in g, weighted to look like r.
That is right if either the regression or the weights are. A model at hand gives the first exactly.

A generator that rests on an edit, on pairs or on labels says that the groups also differ for other
reasons. Then direct + indirect is its own mean change of the reference group's rows.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from cfjax.fairness.auditing.effect import Effect
from cfjax.fairness.auditing.learners import CrossFitted, Inputs
from cfjax.fairness.auditing.measures import Population
from cfjax.fairness.auditing.subject import Subject
from cfjax.fairness.worlds import Table
from cfjax.generators.tabular.fitted import Fitted

PARTS = "gap", "direct", "indirect", "spurious"

_LEAST_CAP = 10  # on a row's weight, as a multiple of its group's usual one
_RANGED, _SHUFFLES = 2_000, 20


class _Mean(NamedTuple):
    """An estimate, each row's influence on it, and how far a lack of overlap leaves it unknown."""

    value: float
    influence: np.ndarray
    unknown: float = 0.0

    def __sub__(self, other: "_Mean") -> "_Mean":
        unknown = self.unknown + other.unknown
        return _Mean(self.value - other.value, self.influence - other.influence, unknown)


class _Balance(NamedTuple):
    """What makes a group's rows like the reference group's.

    Attributes:
        odds: A weight for each. They are capped, so that no one row speaks for a region that its
            group hardly visits.
        reach: The share of the reference group that they stand for.
        overlap: The same, or if it is less, the share that lies within the group's own range.
    """

    odds: np.ndarray
    reach: float
    overlap: float


def confounders(fitted: Fitted) -> list[str]:
    """The columns that the attribute does not reach. An allowed one is reached, though it stays."""
    reached: list[str] = []
    if fitted.causal:
        reached = fitted.causal.replay.abduction.graph.descendants(fitted.schema.groups.names)
    return [f.name for f in fitted.schema.fields if not f.affected and f.name not in reached]


def decompose(
    seed: int,
    subject: Subject,
    fitted: Fitted,
    population: Population,
    observed: np.ndarray,
    reference: int,
    effect: Effect | None = None,
) -> list[pd.DataFrame]:
    """For each of the model's outputs, a row for each group but the reference, by their indices.

    An `effect` gives the change that the attribute causes, in place of the groups' difference.
    """
    study = _Study(seed, subject, fitted, population, observed, reference, effect)
    groups = [group for group in range(fitted.num_groups) if group != reference]
    each = zip(*map(study.compare, groups), strict=True)
    return [pd.DataFrame(list(records), groups) for records in each]


@dataclasses.dataclass(frozen=True)
class _Study:
    seed: int
    subject: Subject
    fitted: Fitted
    population: Population
    observed: np.ndarray
    reference: int
    effect: Effect | None

    def compare(self, group: int) -> list[dict[str, float]]:
        """The parts of a group's gap in each output."""
        subject, chosen, a = self.subject, self._chosen, self.population.table.rows.a
        ours, theirs = (chosen[a[chosen] == g] for g in (self.reference, group))
        switched = subject.as_if(self.fitted, self.population.table, ours, group)
        unexplained, found = subject.unexplained(), []
        given = (
            self._balance(self._given, group)
            if not self.effect and self._given.cells.size
            else None
        )
        whole = None
        if unexplained is not None:
            whole = self._balance(Inputs.of(self.fitted, self._table.rows), group)
        overlap = min((balance.overlap for balance in (given, whole) if balance), default=1.0)
        for k in range(len(subject.base.parts)):
            y = subject.shown(self.observed, k)
            own, other = (np.flatnonzero(a == g) for g in (self.reference, group))
            gap = self._mean(other, y[other]) - self._mean(own, y[own])
            direct = self._mean(ours, subject.shown(switched, k) - y[ours])
            spurious = _Mean(0.0, np.zeros(len(a)))
            if whole and unexplained is not None:
                left = subject.shown(unexplained, k)[theirs]
                direct = self._corrected(direct, theirs, left, whole, y.std())
            if given:
                expected = self._expected(k, group)
                both = self._mean(ours, expected[chosen.searchsorted(ours)])
                left = y[theirs] - expected[chosen.searchsorted(theirs)]
                both = self._corrected(both, theirs, left, given, y.std())
                spurious = self._mean(theirs, y[theirs]) - both
            if self.effect:
                spurious = gap - self._moved(self.effect, k, group)
            parts = gap, direct, gap - direct - spurious, spurious
            uncertain = True, bool(whole), True, bool(given)
            figures = self._figures(parts, uncertain, y, min(len(own), len(other)))
            found.append(figures | {"overlap": overlap})
        return found

    def _moved(self, effect: Effect, k: int, group: int) -> _Mean:
        """The generator's mean change of the reference group's rows, and the error of its fit."""
        pairs, count = effect.pairs, self.fitted.num_groups
        own = np.flatnonzero((pairs.table.rows.a == self.reference) & (pairs.to == group))
        change = self._mean(pairs.positions[own], self.subject.shown(effect.changes, k)[own])
        error = effect.reach[1 + count * (1 + self.reference) + group, k] / 1.96
        return change._replace(unknown=float(error))

    def _figures(
        self, parts: tuple[_Mean, ...], uncertain: tuple[bool, ...], y: np.ndarray, size: int
    ) -> dict[str, float]:
        """A few rows may agree by chance, so two typical ones join the `uncertain` parts."""
        found = {name: part.value for name, part in zip(PARTS, parts, strict=True)}
        for name, part, few in zip(PARTS, parts, uncertain, strict=True):
            variance = part.influence @ part.influence + few * 2 * y.var() / size**2
            found[f"{name}_stderr"] = stderr = np.hypot(variance**0.5, part.unknown)
            reach = stderr * stats.t.ppf(0.975, size + 1)
            found |= {f"{name}_low": part.value - reach, f"{name}_high": part.value + reach}
        return found

    def _mean(self, rows: np.ndarray, values: np.ndarray, scale: np.ndarray | float = 1) -> _Mean:
        """The weighted mean of some rows' values. A row's influence is what leaving it out does."""
        shares = self.population.weights[rows] * scale
        shares, influence = shares / shares.sum(), np.zeros(len(self.observed))
        influence[rows] = shares * (values - shares @ values) / np.maximum(1 - shares, 0.1)
        return _Mean(shares @ values, influence)

    def _corrected(
        self,
        plain: _Mean,
        rows: np.ndarray,
        residuals: np.ndarray,
        balance: _Balance,
        spread: float,
    ) -> _Mean:
        """Adds a group's mean residual, as it would be among the reference group's rows."""
        value, influence, _ = self._mean(rows, residuals, balance.odds)
        more = plain.value + balance.reach * value, plain.influence + balance.reach * influence
        return _Mean(*more, (1 - balance.overlap) * spread)

    def _balance(self, inputs: Inputs, group: int) -> _Balance:
        a, weights = self._table.rows.a, self.population.weights[self._chosen]
        pair = np.flatnonzero((a == group) | (a == self.reference))
        inputs, weights, side = inputs.take(pair), weights[pair], 1 * (a[pair] == group)
        chances = CrossFitted(self.seed, inputs, np.eye(2)[side], weights, side)(inputs)
        odds = np.divide(*(chances.clip(1e-9) / np.bincount(side, weights)).T)
        cap = max(_LEAST_CAP, side.sum() ** 0.5)
        reach = float(np.average(np.minimum(cap / odds, 1), weights=weights * (1 - side)))
        inside = _in_range(np.random.default_rng(self.seed), inputs, side == 1)
        return _Balance(np.minimum(odds, cap)[side == 1], reach, min(reach, inside))

    def _expected(self, k: int, group: int) -> np.ndarray:
        """Each chosen row's mean output given its unaffected columns, were it in the group."""
        table = self._table
        return self._regressions[k](self._in_groups(np.full_like(table.rows.a, group)))[:, 0]

    def _in_groups(self, a: np.ndarray) -> Inputs:
        table = self._table
        moved = table.relabelled(self.fitted, a, centred=True)
        return self._given.with_attribute(self.fitted, moved)

    @functools.cached_property
    def _chosen(self) -> np.ndarray:
        return self.population.to_learn(self.seed, self.fitted)

    @functools.cached_property
    def _table(self) -> Table:
        return self.population.table.take(self._chosen)

    @functools.cached_property
    def _given(self) -> Inputs:
        return Inputs.of(self.fitted, self._table.rows, confounders(self.fitted))

    @functools.cached_property
    def _regressions(self) -> list[CrossFitted]:
        a, weights = self._table.rows.a, self.population.weights[self._chosen]
        inputs, outputs = self._in_groups(a), range(len(self.subject.base.parts))
        targets = (self.subject.shown(self.observed, k)[self._chosen, None] for k in outputs)
        return [CrossFitted(self.seed, inputs, y, weights, a) for y in targets]


def _in_range(rng: np.random.Generator, inputs: Inputs, is_group: np.ndarray) -> float:
    """The share of the other rows within a group's ranges and levels, over what chance would give.

    A few rows teach the weights little, but their range still shows where the group is not.
    """
    cells, others = np.nan_to_num(inputs.cells, nan=-np.inf), np.flatnonzero(~is_group)

    def share(span: np.ndarray, rows: np.ndarray) -> float:
        inside = (rows >= span.min(axis=0)) & (rows <= span.max(axis=0))
        for place in np.flatnonzero(inputs.labelled):
            inside[:, place] = np.isin(rows[:, place], span[:, place])
        return float(inside.all(axis=1).mean())

    size, rows = min(is_group.sum(), len(others) // 2), cells[rng.permutation(others)[:_RANGED]]
    usual = [share(cells[rng.choice(others, size, replace=False)], rows) for _ in range(_SHUFFLES)]
    return min(share(cells[is_group], rows) / max(np.quantile(usual, 0.1), 1e-9), 1.0)
