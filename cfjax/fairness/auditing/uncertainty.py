"""How much of an effect could be chance, in the rows or in the generator's fit."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from cfjax.fairness.auditing.measures import Sample
from cfjax.fairness.models import Outputs
from cfjax.generators.tabular.fitted import Fitted
from cfjax.generators.tabular.regressions import Regressions
from cfjax.generators.tabular.rows import resample
from cfjax.tables.rules import draw
from cfjax.tables.schema import Rows

_REFITS, _PERMUTATIONS = (30, 5), (10, 3)  # for a fit in closed form, and for a trained one


def is_trained(fitted: Fitted) -> bool:
    """Whether it is fitted by iteration and drops faint effects, and so is slow to fit again."""
    slow = (isinstance(x, Regressions) or x.training for x in fitted.generators)
    return bool(fitted.causal) or any(slow)


class FitError(NamedTuple):
    """What chance in a generator's fit does to the effect, overall and then in each group.

    The effect is a mean of absolute changes, which misleads a plain bootstrap twice. Near 0, refits
    whose changes differ in sign give like effects, so their spread is too small. And noise in the
    changes never cancels, so the effect is too large: about √(true effect² + noise²).

    Attributes:
        reach: Half the width of a 95% interval, of shape (1 + groups, outputs).
        noise: The effect that the fit's noise would give by itself.
    """

    reach: np.ndarray
    noise: np.ndarray


def fit_error(
    rng: np.random.Generator, sample: Sample, model: Outputs, fitted: Fitted, rows: Rows
) -> FitError:
    """From generators fitted to bootstrap samples of the `rows` that `fitted` was fitted to."""
    a, own = sample.table.rows.a, model(sample.table.frame)

    def means(values: np.ndarray) -> np.ndarray:
        by_group = (values[a == group].mean(axis=0) for group in range(fitted.num_groups))
        return np.array([sample.mean(values)[0], *by_group])

    change = model(sample.moved(fitted).frame) - own
    usual = pd.DataFrame(change).groupby([a, sample.to]).transform("mean").to_numpy()
    direction, results = np.sign(np.where(change == 0, usual, change)), []
    for seed in rng.integers(2**30, size=_REFITS[is_trained(fitted)]):
        refit = fitted.refit(rows.take(resample(rng, rows.a)), int(seed))
        new = model(sample.moved(refit).frame) - own
        results.append([means(model.distance(new)), means(model.total(new * direction))])
    spread = np.std(results, axis=0, ddof=1).max(axis=0)
    excess = np.mean(results, axis=0)[0] ** 2 - means(model.distance(change)) ** 2
    return FitError(spread * stats.t.ppf(0.975, len(results) - 1), np.maximum(excess, 0) ** 0.5)


def intervals(effects: np.ndarray, a: np.ndarray, error: FitError) -> list[pd.DataFrame]:
    """For each output, 95% intervals for the chance in the rows and in the fit."""
    parts = [effects, *(effects[a == group] for group in range(a.max() + 1))]
    means = np.array([part.mean(axis=0) for part in parts])
    by_rows = np.array([stats.sem(part) * stats.t.ppf(0.975, len(part) - 1) for part in parts])
    reach = np.hypot(by_rows, error.reach)
    low = np.sqrt(np.maximum(means - reach, error.noise) ** 2 - error.noise**2)
    figures = np.transpose([means, low, means + reach])
    return [pd.DataFrame(x, columns=["effect", "low", "high"]) for x in figures]


def permuted(
    rng: np.random.Generator, sample: Sample, model: Outputs, fitted: Fitted, rows: Rows
) -> np.ndarray:
    """The effects that noise alone gives. A model that was given is fitted to no noise."""
    if fitted.causal and fitted.causal.is_given:
        return np.zeros((2, len(model.parts)))
    deals = _PERMUTATIONS[is_trained(fitted)]
    return np.array([_deal(rng, sample, model, fitted, rows) for _ in range(deals)])


def _deal(
    rng: np.random.Generator, sample: Sample, model: Outputs, fitted: Fitted, rows: Rows
) -> np.ndarray:
    """The effect by the same fit to groups dealt at random. The model still sees the real ones."""
    # A graph's mechanisms do not adjust for all the columns that stay, so its deal ignores them.
    weights = fitted.weights(rows)
    dealt = draw(rng.permutation(weights) if fitted.causal else weights, rng.random(len(weights)))
    dealt[rng.permutation(len(dealt))[: 2 * fitted.num_groups]] = (
        np.arange(2 * fitted.num_groups) // 2
    )
    # The levels that a real group lacks say nothing of a dealt one.
    encoding = dataclasses.replace(fitted.schema.encoding, supports=())
    null = dataclasses.replace(fitted, schema=dataclasses.replace(fitted.schema, encoding=encoding))
    null = null.refit(Rows(rows.numbers, dealt), sample.seed)
    table = sample.table
    moved = table.become(null, Rows(sample.moved(null).rows.numbers, table.rows.a))
    return sample.mean(model.distance(model(moved.frame) - model(table.frame)))[0]
