"""The total effect by one generator, with its interval and the bound that it must respect."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from cfjax.fairness.auditing import bound, measures, uncertainty
from cfjax.fairness.auditing.bound import Bound
from cfjax.fairness.auditing.measures import RowEffects, Sample
from cfjax.fairness.models import Outputs
from cfjax.fairness.worlds import Table
from cfjax.generators.tabular.estimator import CounterfactualGenerator, sample_to_fit
from cfjax.generators.tabular.fitted import Fitted
from cfjax.tables.schema import names_of


class Effect(NamedTuple):
    """What a generator finds in a table.

    Attributes:
        each: The figures for each row.
        sample: The rows on which generators are compared.
        intervals: For each output, the effect and its interval, overall and then by group.
        bound: What no true effect is under. None where the assumptions give no bound.
    """

    each: RowEffects
    sample: Sample
    intervals: list[pd.DataFrame]
    bound: Bound | None

    @classmethod
    def measure(
        cls,
        seed: int,
        model: Outputs,
        table: Table,
        generator: CounterfactualGenerator,
        fitted: Fitted,
        *,
        fresh: bool,
    ) -> "Effect":
        """Measures with the generator's own fit or a rival's. A `fresh` one saw this table."""
        rng, own = np.random.default_rng(seed), generator._fitted
        each = measures.row_effects(rng, model, fitted, table)
        sample = Sample.draw(rng, fitted, table, seed)
        rows = sample_to_fit(seed, own.schema, table.rows)
        # A generator that was fitted to other rows is as uncertain as their number makes it.
        scale = (len(rows.a) / generator._rows[0]) ** 0.5 if fitted is own else 1.0
        centre = fitted if fresh else fitted.refit(rows, seed)
        reach, noise = uncertainty.fit_error(rng, sample, model, centre, rows)
        error = uncertainty.FitError(scale * reach, scale * noise)
        intervals = uncertainty.intervals(each.total, table.rows.a, error)
        if names_of(generator.allowed) or (own.causal and not own.causal.is_comparable):
            return cls(each, sample, intervals, None)
        found = bound.lower_bound(seed, model, own, table, each.own)
        if (
            uncertainty.is_trained(fitted)
            and not fitted.causal
            and found.rows >= generator._rows[0]
        ):
            # A flow's lasso drops a faint effect from every refit alike, so they cannot show it.
            for interval, plausible in zip(intervals, found.plausible, strict=True):
                interval.loc[0, "high"] = max(interval.loc[0, "high"], plausible)
        return cls(each, sample, intervals, found)

    def refutes(self, k: int, effect: float) -> bool:
        """Whether this effect on output `k` is clearly under the bound."""
        return self.bound is not None and bool(self.bound.refutes(np.asarray(effect))[k])

    def least(self, k: int) -> float:
        """The bound for output `k`."""
        return 0.0 if self.bound is None else float(self.bound.value[k])

    def answer(self, k: int) -> tuple[float, tuple[float, float]]:
        """The effect on output `k`, and its interval. The bound replaces one that it refutes."""
        (effect, low, high), least = map(float, self.intervals[k].iloc[0]), self.least(k)
        if self.refutes(k, effect):
            return least, (least, np.inf)
        if self.bound is not None and least > effect:
            return effect, (effect, max(high, float(self.bound.plausible[k])))
        return effect, (max(low, least), high)
