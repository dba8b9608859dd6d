"""Accuracy and fairness, each with its standard error over the rows."""

from typing import NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cfjax._checks import check_bits, check_choice, check_finite, check_groups, is_traced
from cfjax.datasets.simulation import Task
from cfjax.generators import Counterfactuals
from cfjax.tables.scales import Array


class Metric(NamedTuple):
    """A measurement. Its standard error covers the choice of test rows, not the training.

    Attributes:
        value: The mean over the rows, or for an RMSE its root.
        stderr: Its standard error.

    Examples:
        >>> from cfjax import fairness
        >>> value, stderr = fairness.error([0.9, 0.9], [1, 0], "classification")
        >>> print(f"{value:.1f} ± {stderr:.1f}")
        0.5 ± 0.5
    """

    value: jax.Array
    stderr: jax.Array


def error(predictions: ArrayLike, y: ArrayLike, task: Task = "regression") -> Metric:
    """The RMSE, or the share misclassified when probabilities are cut at one half.

    Args:
        predictions: One number, or the probability of class 1, for each row.
        y: The labels. A classifier's are 0 or 1.
        task: "regression" or "classification".

    Returns:
        The value, and its standard error.

    Examples:
        >>> from cfjax import fairness
        >>> float(fairness.error([2.0, -2.0], [0.0, 0.0]).value)
        2.0
    """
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
        return mean(jnp.abs(labels(predictions) - y), jnp.ones_like(y))
    return rmse(predictions, y, jnp.ones_like(y))


def total_effect(predictions: ArrayLike, a: ArrayLike, group: int | None = None) -> Metric:
    """TE: the mean of |ŷ(x, a) − ŷ(xₐ′, a′)| over rows and each row's other groups.

    Args:
        predictions: Of shape (rows, groups): the whole pipeline's prediction on each individual's
            true row in each group. With a generator's own counterfactuals in their place, PCF
            scores 0 by construction, which says nothing.
        a: Each row's real group.
        group: Restricts the mean to the rows really in this group, which gives TE₀ and TE₁.

    Returns:
        The value, and its standard error.

    Examples:
        >>> from cfjax import fairness
        >>> float(fairness.total_effect([[0.0, 1.0], [5.0, 2.0]], a=[0, 1]).value)
        2.0

    References:
        Zhou, Bai and Inouye, *Improving Practical Counterfactual Fairness with Limited Causal
        Knowledge*, 2024.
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
    return mean(effects, jnp.ones_like(effects) * (group is None or a == group))


def counterfactual_error(estimate: Counterfactuals, truth: Counterfactuals) -> Metric:
    """The squared error of the generated rows, averaged over coordinates, rows and other groups.

    Args:
        estimate: A generator's counterfactuals, with any number of draws.
        truth: The true ones of the same rows, with one draw.

    Returns:
        The value, and its standard error.

    Examples:
        >>> import jax.numpy as jnp
        >>> from cfjax import fairness
        >>> from cfjax.generators import Counterfactuals
        >>> u, a = jnp.array([[-1.0], [-1], [1], [1]]), jnp.array([0, 1, 0, 1])
        >>> x, worlds = u + 2 * a[:, None], jnp.stack([u, u + 2], axis=1)[:, None]
        >>> rows = Counterfactuals(x, a, u, worlds)
        >>> unmoved = rows._replace(worlds=jnp.stack([x, x], axis=1)[:, None])
        >>> float(fairness.counterfactual_error(unmoved, truth=rows).value)
        4.0
    """
    shapes = [(len(rows.x), *rows.worlds.shape[2:]) for rows in (estimate, truth)]
    if shapes[0] != shapes[1] or truth.worlds.shape[1] != 1:
        raise ValueError(
            "expected the same rows and groups, and one draw of the truth; "
            f"got worlds of shape {estimate.worlds.shape} and {truth.worlds.shape}"
        )
    check_finite("the estimate", estimate.worlds)
    by_group = jnp.mean(jnp.asarray(estimate.worlds - truth.worlds) ** 2, axis=(1, 3))
    return mean(by_group.sum(axis=1) / (by_group.shape[1] - 1), jnp.ones(len(by_group)))


def labels(probabilities: jax.Array) -> jax.Array:
    """Cuts probabilities at one half. NaN stays NaN, so that a failure cannot pass for class 0."""
    return jnp.where(jnp.isnan(probabilities), jnp.nan, probabilities > 0.5)


def mean(values: Array, weights: Array) -> Metric:
    """The weighted mean over the first axis, in NumPy or JAX."""
    count, total = (weights > 0).sum(), weights.sum()
    if not is_traced(count) and count < 2:
        raise ValueError(f"a metric needs at least 2 rows; got {count}")
    value = (values.T * weights).sum(axis=-1).T / total
    squares = (((values - value).T * weights) ** 2).sum(axis=-1).T
    return Metric(value, (squares * count / (count - 1)) ** 0.5 / total)


def rmse(predictions: Array, y: Array, weights: Array) -> Metric:
    """The root of the weighted mean squared error, with a standard error by the delta method."""
    squared = mean((predictions - y) ** 2, weights)
    root = squared.value**0.5
    return Metric(root, squared.stderr / (2 * root + (root == 0)))
