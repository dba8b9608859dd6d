"""The figures by group that reviewers know, with 95% intervals. They need no generator."""

import numpy as np
import pandas as pd
from scipy import stats

from cfjax.fairness import metrics

_Z = stats.norm.isf(0.025)


def group_metrics(
    a: np.ndarray,
    weights: np.ndarray,
    predictions: np.ndarray,
    selected: np.ndarray | None,
    should: np.ndarray | None,
    base: int | None,
) -> tuple[pd.DataFrame, int | None]:
    """A row for each group, by its index, and the group that the impact ratios divide by.

    Args:
        a: Each row's group.
        weights: Each row's weight.
        predictions: One number for each row.
        selected: Whether each row gets the positive decision, if there are decisions.
        should: Whether its true label is the positive one, if that is known.
        base: That group. By default, the one that is selected most often.
    """
    sizes = np.bincount(a)
    means, stderrs = np.transpose(
        [metrics.mean(predictions, weights * (a == g)) for g in range(len(sizes))]
    )
    reach = stderrs * stats.t.ppf(0.975, sizes - 1)
    found = {"mean_prediction": np.array([means, means - reach, means + reach])}
    if selected is not None:
        found["selection_rate"] = rates = _rates(a, weights, selected)
        base = _most_selected(a, weights, rates[0]) if base is None else base
        found["impact_ratio"] = _ratios(rates, base)
        if should is not None:
            found["true_positive_rate"] = _rates(a, weights * should, selected)
            found["false_positive_rate"] = _rates(a, weights * ~should, selected)
    columns = {
        name + suffix: values
        for name, figures in found.items()
        for suffix, values in zip(("", "_low", "_high"), figures, strict=True)
    }
    return pd.DataFrame({"size": sizes, **columns}), base


def _most_selected(a: np.ndarray, weights: np.ndarray, rates: np.ndarray) -> int:
    """Of the groups with 2% of the people, as a tiny one's rate says little; else the largest."""
    shares = np.bincount(a, weights) / weights.sum()
    return int(np.where(shares >= min(0.02, shares.max()), rates, -1).argmax())


def _rates(a: np.ndarray, weights: np.ndarray, hits: np.ndarray) -> np.ndarray:
    """Each group's share of hits, and Wilson's interval for the rows that it is worth."""
    total, squares = np.bincount(a, weights), np.bincount(a, weights**2)
    with np.errstate(all="ignore"):
        rate, pull = np.bincount(a, weights * hits) / total, _Z**2 * squares / total**2
        reach = np.sqrt(pull * rate * (1 - rate) + pull**2 / 4)
        low, high = ((rate + pull / 2 + sign * reach) / (1 + pull) for sign in (-1, 1))
    return np.array([rate, np.nan_to_num(low).clip(0, 1), np.nan_to_num(high, nan=1).clip(0, 1)])


def _ratios(rates: np.ndarray, base: int) -> np.ndarray:
    """The rates over one of them. The interval joins theirs on the log scale (Zou and Donner)."""
    (rate, low, high), (under, least, most) = rates, rates[:, base]
    with np.errstate(all="ignore"):
        down = np.hypot(np.log(rate / low), np.log(most / under))
        up = np.hypot(np.log(high / rate), np.log(under / least))
        ends = rate / under * np.exp([-down, up])
        found = np.vstack(
            [rate / under, np.where(rate * under > 0, ends, [low / most, high / least])]
        )
    found[:, base] = 1 if under else np.nan
    return found
