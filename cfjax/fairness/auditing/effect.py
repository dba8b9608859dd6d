"""The total effect by one generator, with its interval and the bound that it must respect."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from cfjax.fairness import metrics
from cfjax.fairness.auditing import bound, measures, uncertainty
from cfjax.fairness.auditing.bound import Bound
from cfjax.fairness.auditing.measures import Population, RowEffects, Sample
from cfjax.fairness.auditing.subject import Subject
from cfjax.fairness.auditing.truth import Grade
from cfjax.fairness.auditing.uncertainty import FitError
from cfjax.generators.tabular.estimator import CounterfactualGenerator
from cfjax.generators.tabular.fitted import Fitted


class Effect(NamedTuple):
    """What a generator finds in a table.

    Attributes:
        each: The figures for each row.
        sample: The rows on which generators are compared.
        pairs: The rows on which pairs of groups are, and `changes` has how their numbers rise.
        intervals: For each output, the effect and its interval: overall, by group, then by pair.
        reach: The part of their half-widths that the fit gives.
        bound: What no true effect is under. None where the assumptions give no bound.
        grade: The effect on true pairs beside the generator's, if there are any.
    """

    each: RowEffects
    sample: Sample
    pairs: Sample
    changes: np.ndarray
    intervals: list[pd.DataFrame]
    reach: np.ndarray
    bound: Bound | None
    grade: Grade | None = None

    @classmethod
    def measure(
        cls,
        seed: int,
        model: Subject,
        population: Population,
        generator: CounterfactualGenerator,
        fitted: Fitted,
        *,
        fresh: bool,
        grade: Grade | None = None,
    ) -> "Effect":
        """Measures with the generator's own fit or a rival's. A `fresh` one saw this table."""
        rng, own, weights = np.random.default_rng(seed), generator._fitted, population.weights
        each = measures.row_effects(rng, model, fitted, population)
        sample = Sample.draw(rng, fitted, population, seed)
        pairs = Sample.of_pairs(rng, population, seed)
        rows = population.to_fit(seed, own)
        # A generator that was fitted to other rows is as uncertain as their number makes it, and
        # unequal weights make rows worth fewer.
        scale = (len(rows.a) / generator._rows[0]) ** 0.5 if fitted is own else 1.0
        scale *= np.mean(weights**2) ** 0.5
        scale = scale if fitted.moves_parts or not fitted.embedding else 1.0  # it knows its error
        centre = fitted if fresh else fitted.refit(rows, seed)
        changes = pairs.changes(model, fitted, each.own)
        numbers = each.own, changes if centre is fitted else pairs.changes(model, centre, each.own)
        reach, noise, scatter = uncertainty.fit_error(
            rng, pairs, population, model, centre, rows, *numbers, scale
        )
        observed, sizes = model.observed(each.own), np.bincount(population.table.rows.a)
        is_learned = fitted.moves and not fitted.is_given
        spread = model.total(observed.std(axis=0)) * (is_learned or observed is not each.own)
        reach = np.maximum(reach, uncertainty.few_rows(sizes, spread))
        means = _means(population, model.total(each.size), pairs.by_pair(model.distance(changes)))
        counts = np.r_[sizes.sum(), sizes, sizes.repeat(len(sizes))]
        scatter[0] *= grade is None  # true pairs measure it
        intervals = uncertainty.intervals(*means, counts, FitError(reach, noise, scatter))
        for part, interval in zip(model.parts, intervals, strict=True):
            interval["high"] = interval["high"].clip(upper=np.inf if part.is_number else 1)
        if grade or not bound.applies(generator):  # true pairs need none of its assumptions
            return cls(each, sample, pairs, changes, intervals, reach, None, grade)
        found = bound.lower_bound(seed, model, own, population, observed)
        if (
            uncertainty.is_trained(fitted)
            and not fitted.causal
            and found.rows >= generator._rows[0]
        ):
            # A flow drops a faint effect from every refit alike, so they cannot show it.
            for interval, plausible in zip(intervals, found.plausible, strict=True):
                interval.loc[0, "high"] = max(interval.loc[0, "high"], plausible)
        return cls(each, sample, pairs, changes, intervals, reach, found)

    def refutes(self, k: int, effect: float) -> bool:
        """Whether this effect on output `k` is clearly under the bound."""
        return self.bound is not None and bool(self.bound.refutes(np.asarray(effect))[k])

    def is_refuted(self, k: int) -> bool:
        """Whether the generator's own is."""
        return self.refutes(k, self.intervals[k].iloc[0, 0])

    def least(self, k: int) -> float:
        """The bound for output `k`."""
        return 0.0 if self.bound is None else float(self.bound.value[k])

    def answer(self, k: int) -> tuple[float, tuple[float, float]]:
        """The effect on output `k`, and its interval. The bound replaces one that it refutes."""
        (effect, low, high), least = map(float, self.intervals[k].iloc[0]), self.least(k)
        if self.grade:
            return self.grade.corrected(k, effect, (low, high))
        if self.refutes(k, effect):
            return least, (least, np.inf)
        if self.bound is not None and least > effect:
            return effect, (effect, max(high, float(self.bound.plausible[k])))
        return effect, (max(low, least), high)


def _means(
    population: Population, effects: np.ndarray, by_pair: tuple[np.ndarray, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The effects and their standard errors: overall, by group, and by pair."""
    a, weights, count = population.table.rows.a, population.weights, len(population.others)
    masks = [np.ones(len(a), bool), *(a == group for group in range(count))]
    means, stderrs = np.stack([metrics.mean(effects[x], weights[x]) for x in masks], axis=1)
    return np.vstack([means, *by_pair[0]]), np.vstack([stderrs, *by_pair[1]])
