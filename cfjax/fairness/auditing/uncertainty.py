"""How much of an effect could be chance, in the rows or in the generator's fit."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from cfjax.fairness.auditing.measures import Population, Sample
from cfjax.fairness.auditing.subject import Subject
from cfjax.fairness.models import Outputs
from cfjax.generators.tabular.fitted import Fitted
from cfjax.generators.tabular.paired import Paired
from cfjax.generators.tabular.regressions import Regressions
from cfjax.tables.rules import draw
from cfjax.tables.schema import Rows

FEW_ROWS = 30
REFITS, PERMUTATIONS = (30, 5), (10, 3)  # usually, and where each is slow or is paid for


def is_trained(fitted: Fitted) -> bool:
    """Whether it is fitted by iteration and drops faint effects, and so is slow to fit again."""
    designs = (x for x in fitted.generators if not isinstance(x, Paired))
    slow = (isinstance(x, Regressions) or x.training for x in designs)
    return bool(fitted.causal) or any(slow)


class FitError(NamedTuple):
    """What chance in a generator's fit does to the effect: overall, by group, and then by pair.

    The effect is a mean of absolute changes, which misleads a plain bootstrap twice. Near 0, refits
    whose changes differ in sign give like effects, so their spread is too small. And noise in the
    changes never cancels, so the effect is too large: about √(true effect² + noise²).

    Attributes:
        reach: Half the width of a 95% interval, of shape (1 + groups + groups², outputs).
        noise: The effect that the fit's noise would give by itself.
        scatter: What it may miss, since true counterfactuals stray from a regression's.
    """

    reach: np.ndarray
    noise: np.ndarray
    scatter: np.ndarray


def fit_error(
    rng: np.random.Generator,
    pairs: Sample,
    population: Population,
    model: Subject,
    fitted: Fitted,
    rows: Rows,
    own: np.ndarray,
    change: np.ndarray,
    scale: float,
) -> FitError:
    """From generators fitted to bootstrap samples of the `rows` that `fitted` was fitted to.

    `own` has the model's numbers for the population, and `change` how `fitted` moves the pairs'.
    The real generator's error is `scale` times that of a fit to these rows.
    """

    def means(values: np.ndarray) -> np.ndarray:
        each = pairs.by_pair(values)[0]
        overall = np.tensordot(population.pairs, each, 2)
        return np.vstack([overall, np.einsum("gh,ghk->gk", population.others, each), *each])

    usual = pairs.by_pair(change)[0][pairs.table.rows.a, pairs.to]
    direction, results = np.sign(np.where(change == 0, usual, change)), []
    is_static = model.resampled(rng) is model
    effect = scattered = means(model.distance(change))
    if fitted.edit and is_static:
        return FitError(*3 * [0 * effect])
    if fitted.can_scatter:
        scattered = means(model.distance(pairs.changes(model, fitted.scattered(), own)))
    is_slow = is_trained(fitted) or not is_static or bool(population.ration)
    for seed in rng.integers(2**30, size=REFITS[is_slow]):
        refit = fitted.redrawn(rng, rows, int(seed), 1 / scale)
        other = model.resampled(rng)
        new = other(pairs.moved(refit).frame) - (
            own[pairs.positions] if other is model else other(pairs.table.frame)
        )
        results.append([means(model.distance(new)), means(model.total(new * direction))])
    spread = np.std(results, axis=0, ddof=1).max(axis=0)
    excess = np.mean(results, axis=0)[0] ** 2 - effect**2
    reach = spread * stats.t.ppf(0.975, len(results) - 1)
    return FitError(scale * reach, scale * excess.clip(0) ** 0.5, (scattered - effect).clip(0))


def few_rows(sizes: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """The least reach, by group and by pair, for predictions with this standard deviation.

    Resampling a few rows cannot show what a group is like, so its mean may lie anywhere near.
    """
    own = np.where(sizes < FEW_ROWS, stats.t.ppf(0.975, sizes) / sizes**0.5, 0)
    return np.outer(np.r_[0, own, np.hypot.outer(own, own).ravel()], spread)


def intervals(
    means: np.ndarray, stderrs: np.ndarray, sizes: np.ndarray, error: FitError
) -> list[pd.DataFrame]:
    """For each output, 95% intervals for the chance in so many rows and in the fit."""
    reach = np.hypot(stderrs * stats.t.ppf(0.975, sizes - 1)[:, None], error.reach)
    low = np.sqrt(np.maximum(means - reach, error.noise) ** 2 - error.noise**2)
    figures = np.transpose([means, low, means + reach + error.scatter])
    return [pd.DataFrame(x, columns=["effect", "low", "high"]) for x in figures]


def permuted(
    rng: np.random.Generator,
    sample: Sample,
    model: Outputs,
    fitted: Fitted,
    rows: Rows,
    own: np.ndarray,
    *,
    is_paid: bool,
) -> np.ndarray:
    """The effects that noise alone gives. What was given, or seen in pairs, is fitted to none."""
    if fitted.is_given or fitted.source == "pairs":
        return np.zeros((2, len(model.parts)))
    deals = PERMUTATIONS[is_trained(fitted) or is_paid]
    moved = (model(_deal(rng, sample, fitted, rows)) for _ in range(deals))
    return np.array([sample.mean(model.distance(x - own[sample.positions]))[0] for x in moved])


def _deal(rng: np.random.Generator, sample: Sample, fitted: Fitted, rows: Rows) -> pd.DataFrame:
    """The sample as moved by the same fit to groups dealt at random, but in its real groups."""
    # A graph's mechanisms do not adjust for all the columns that stay, so its deal ignores them.
    weights = fitted.weights(rows)
    dealt = draw(rng.permutation(weights) if fitted.causal else weights, rng.random(len(weights)))
    dealt[rng.permutation(len(dealt))[: 2 * fitted.num_groups]] = (
        np.arange(2 * fitted.num_groups) // 2
    )
    # The levels that a real group lacks say nothing of a dealt one.
    encoding = dataclasses.replace(fitted.schema.encoding, supports=())
    null = dataclasses.replace(fitted, schema=dataclasses.replace(fitted.schema, encoding=encoding))
    null = null.refit(rows._replace(a=dealt), sample.seed)
    if null.embedding:
        null = dataclasses.replace(null, embedding=null.embedding.dealt(rng), scatters=False)
    table = sample.table
    return table.become(null, sample.moved(null).rows._replace(a=table.rows.a)).frame
