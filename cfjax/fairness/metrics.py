"""Accuracy and fairness, each with its standard error over the rows."""

from typing import NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cfjax._checks import check_bits, check_choice, check_finite, check_groups, is_traced
from cfjax.datasets.simulation import Task
from cfjax.generators import Counterfactuals


class Metric(NamedTuple):
    """A measurement. Its standard error covers the choice of test rows, not the training."""

    value: jax.Array
    stderr: jax.Array


def error(predictions: ArrayLike, y: ArrayLike, task: Task = "regression") -> Metric:
    """The RMSE, or the share misclassified when probabilities are cut at one half."""
    check_choice("task", task, get_args(Task))
    predictions, y = jnp.asarray(predictions, float), jnp.asarray(y, float)
    if y.ndim != 1 or predictions.shape != y.shape:
        raise ValueError(
            f"expected predictions and y of shape (rows,); got {predictions.shape} and {y.shape}"
        )
    check_finite("predictions", predictions)
    check_finite("y", y)
    if task == "classification":
        check_bits("a classifier's labels", y)
        return _mean(jnp.abs(labels(predictions) - y))
    squared = _mean((predictions - y) ** 2)
    root = jnp.sqrt(squared.value)
    return Metric(root, squared.stderr / jnp.where(root > 0, 2 * root, 1))


def total_effect(predictions: ArrayLike, a: ArrayLike, group: int | None = None) -> Metric:
    """TE: the mean of |ŷ(x, a) − ŷ(xₐ′, a′)| over rows and each row's other groups.

    Args:
        predictions: Of shape (rows, groups): the whole pipeline's prediction on each individual's
            true row in each group. With a generator's own counterfactuals in their place, PCF
            scores 0 by construction, which says nothing.
        a: Each row's real group.
        group: Restricts the mean to the rows really in this group, which gives TE₀ and TE₁.
    """
    predictions, a = jnp.asarray(predictions, float), jnp.asarray(a)
    if predictions.ndim != 2 or predictions.shape[1] < 2 or a.shape != predictions.shape[:1]:
        raise ValueError(
            "expected predictions of shape (rows, groups) and a of shape (rows,); "
            f"got {predictions.shape} and {a.shape}"
        )
    check_groups(a, predictions.shape[1])
    check_finite("predictions", predictions)
    factual = jnp.take_along_axis(predictions, a[:, None], axis=1)
    effects = jnp.abs(predictions - factual).sum(axis=1) / (predictions.shape[1] - 1)
    return _mean(effects, None if group is None else a == group)


def counterfactual_error(estimate: Counterfactuals, truth: Counterfactuals) -> Metric:
    """The squared error of the generated rows, averaged over coordinates, rows and other groups."""
    shapes = [(len(rows.x), *rows.worlds.shape[2:]) for rows in (estimate, truth)]
    if shapes[0] != shapes[1] or truth.worlds.shape[1] != 1:
        raise ValueError(
            "expected the same rows and groups, and one draw of the truth; "
            f"got worlds of shape {estimate.worlds.shape} and {truth.worlds.shape}"
        )
    check_finite("the estimate", estimate.worlds)
    by_group = jnp.mean(jnp.asarray(estimate.worlds - truth.worlds) ** 2, axis=(1, 3))
    return _mean(by_group.sum(axis=1) / (by_group.shape[1] - 1))


def labels(probabilities: jax.Array) -> jax.Array:
    """Cuts probabilities at one half. NaN stays NaN, so that a failure cannot pass for class 0."""
    return jnp.where(jnp.isnan(probabilities), jnp.nan, probabilities > 0.5)


def _mean(values: jax.Array, where: jax.Array | None = None) -> Metric:
    count = len(values) if where is None else where.sum()
    if not is_traced(count) and count < 2:
        raise ValueError(f"a metric needs at least 2 rows; got {count}")
    return Metric(values.mean(where=where), values.std(where=where, ddof=1) / count**0.5)
