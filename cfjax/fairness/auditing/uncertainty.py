"""How much of an effect could be chance, in the rows or in the generator's fit."""

import numpy as np
import pandas as pd
from scipy import stats

from cfjax.fairness.auditing.measures import Sample
from cfjax.fairness.models import Outputs
from cfjax.generators.tabular import check
from cfjax.generators.tabular.fitted import Fitted
from cfjax.generators.tabular.rows import resample
from cfjax.tables.schema import Rows

_REFITS, _PERMUTATIONS = (30, 5), (10, 3)  # for a fit in closed form, and for a trained one


def _is_trained(fitted: Fitted) -> bool:
    return bool(fitted.causal) or any(generator.training for generator in fitted.generators)


def refits(
    rng: np.random.Generator, sample: Sample, model: Outputs, fitted: Fitted, rows: Rows
) -> np.ndarray:
    """The effect overall and in each group, by generators fitted to bootstrap samples."""
    results, a = [], sample.table.rows.a
    for seed in rng.integers(2**30, size=_REFITS[_is_trained(fitted)]):
        refit = fitted.refit(rows.take(resample(rng, rows.a)), int(seed))
        effects = sample.effects(model, refit)
        by_group = (effects[a == group].mean(axis=0) for group in range(fitted.num_groups))
        results.append([sample.mean(effects)[0], *by_group])
    return np.array(results)


def intervals(effects: np.ndarray, a: np.ndarray, refitted: np.ndarray) -> pd.DataFrame:
    """95% intervals, overall and then by group, for the chance in the rows and in the fit."""
    parts = [effects, *(effects[a == group] for group in range(a.max() + 1))]
    means, sizes = np.array([part.mean() for part in parts]), np.array([len(p) for p in parts])
    by_rows = np.array([stats.sem(part) for part in parts]) * stats.t.ppf(0.975, sizes - 1)
    by_fit = refitted.std(axis=0, ddof=1) * stats.t.ppf(0.975, len(refitted) - 1)
    reach = np.hypot(by_rows, by_fit)
    return pd.DataFrame(
        {"effect": means, "low": np.maximum(means - reach, 0), "high": means + reach}
    )


def permuted(
    rng: np.random.Generator, sample: Sample, model: Outputs, fitted: Fitted, rows: Rows
) -> np.ndarray:
    """The effects that noise alone gives. A model that was given is fitted to no noise."""
    if fitted.causal and fitted.causal.is_given:
        return np.zeros((2, len(model.parts)))
    deals = _PERMUTATIONS[_is_trained(fitted)]
    return np.array([_deal(rng, sample, model, fitted, rows) for _ in range(deals)])


def _deal(
    rng: np.random.Generator, sample: Sample, model: Outputs, fitted: Fitted, rows: Rows
) -> np.ndarray:
    """The effect by the same fit to groups dealt at random. The model still sees the real ones."""
    # A graph's mechanisms do not adjust for all the columns that stay, so its deal ignores them.
    weights = fitted.weights(rows)
    dealt = check.choose_groups(rng, rng.permutation(weights) if fitted.causal else weights)
    dealt[rng.permutation(len(dealt))[: 2 * fitted.num_groups]] = (
        np.arange(2 * fitted.num_groups) // 2
    )
    null = fitted.refit(Rows(rows.numbers, dealt), sample.seed)
    table = sample.table
    moved = table.become(null, Rows(sample.moved(null).rows.numbers, table.rows.a))
    return sample.mean(model.distance(model(moved.frame) - model(table.frame)))[0]
