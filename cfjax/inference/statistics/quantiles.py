"""Quantiles of a listed law, and of weighted draws."""

import numpy as np

from cfjax import _arrays
from cfjax.inference.statistics import reasons
from cfjax.inference.statistics.diagnostics import Answers
from cfjax.inference.statistics.estimate import Z95


def _at(values: np.ndarray, totals: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """A total that equals a level may have been rounded to just under it."""
    places = np.searchsorted(totals, levels - 1e-12 * np.minimum(levels, 1))
    return values[np.minimum(places, len(values) - 1)].astype(float)


def exact(values: np.ndarray, log_masses: np.ndarray, levels: np.ndarray) -> Answers:
    """Of a law whose masses need not add up to 1."""
    order, log_total, none = np.argsort(values), _arrays.logsumexp(log_masses), 0 * levels
    found = _at(values[order], np.exp(log_masses[order] - log_total).cumsum(), levels)
    answers = Answers.of("exact", found, none, none + np.inf, none + np.exp(log_total))
    return answers.fail(none + log_total == -np.inf, reasons.IMPOSSIBLE)


def sampled(
    method: str,
    values: np.ndarray,
    log_weights: np.ndarray,
    family: np.ndarray,
    levels: np.ndarray,
    draws: int,
) -> Answers:
    """The interval holds the quantiles at the ends of an interval for the share below the estimate.

    Draws of one family count as one.
    """
    none, order = 0 * levels, np.argsort(values)
    if not len(values):
        return Answers.of(method, none, none, none, none).fail(none == 0, reasons.UNREACHED)
    values, family = values[order], np.unique(family, return_inverse=True)[1][order]
    weights = np.exp(log_weights[order] - _arrays.logsumexp(log_weights))
    totals, shares = weights.cumsum(), np.bincount(family, weights)
    found, errors, tails = _at(values, totals, levels), [], []
    for level, end in zip(levels, np.searchsorted(totals, levels), strict=True):
        below = np.bincount(family[: end + 1], weights[: end + 1], len(shares))
        errors.append(np.linalg.norm(below - level * shares))
        tail = below if level < 0.5 else np.bincount(family[end:], weights[end:], 1)
        tails.append(np.nan_to_num(tail.sum() ** 2 / (tail @ tail)))
    low, high = (_at(values, totals, levels + x * np.array(errors)) for x in (-Z95, Z95))
    # Between the steps of a discrete law, an interval must reach the neighbour that is in doubt.
    is_step = np.searchsorted(values, found, "right") - np.searchsorted(values, found) > 0.5 * len(
        values
    ) * np.array(errors)
    width = np.where(is_step, np.maximum(found - low, high - found), (high - low) / 2)
    ess = none + 1 / (shares @ shares)
    answers = Answers.of(method, found, width / Z95, ess, none + len(values) / draws)
    return answers.flag(np.array(tails) < reasons.LEAST_ESS, reasons.FEW)
