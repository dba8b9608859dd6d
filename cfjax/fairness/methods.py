"""Ways to train a predictor, or to repair one, so that the group makes no difference to it.

`dummy`, `erm` and `cda` give a model of rows and groups, `model(x, a)`. The others need each new
row's counterfactuals too, and give `model(counterfactuals)`. Classifiers give probabilities.

The formulas at the end take NumPy's arrays too, and serve the estimators over tables as well.
"""

from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.typing import ArrayLike

from cfjax._checks import check_finite, check_groups, check_share, is_traced
from cfjax.fairness.predictors import Predictor
from cfjax.generators import Counterfactuals
from cfjax.generators.base import indicators
from cfjax.tables.scales import Array

Model = Callable[[jax.Array, jax.Array], jax.Array]
FairModel = Callable[[Counterfactuals], jax.Array]


def dummy(y: jax.Array) -> Model:
    """Predicts the mean label for everyone: perfectly fair, and useless.

    Args:
        y: The training labels.

    Returns:
        A function from rows and their groups to predictions.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from cfjax import fairness
        >>> fairness.dummy(jnp.array([1.0, 3.0]))(jnp.zeros((2, 1)), jnp.array([0, 1])).tolist()
        [2.0, 2.0]
    """
    y = jnp.asarray(y, float)
    check_finite("y", y)
    return lambda x, a: jnp.full(len(x), y.mean())


def erm(
    key: jax.Array,
    predictor: Predictor,
    x: jax.Array,
    a: jax.Array,
    y: jax.Array,
    *,
    num_groups: int = 2,
) -> Model:
    """Empirical risk minimisation: φ(x, a), with no regard to fairness.

    Args:
        key: For the predictor's training.
        predictor: The learner.
        x: The training rows, of shape (rows, size).
        a: The index of each row's group.
        y: Their labels.
        num_groups: How many groups there are.

    Returns:
        A function from rows and their groups to predictions.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from cfjax import fairness
        >>> x, a = jnp.array([[1.0], [1], [2], [2]]), jnp.array([0, 1, 0, 1])
        >>> model = fairness.erm(jax.random.key(0), fairness.Linear(), x, a, y=x[:, 0] + 2 * a)
        >>> model(x, a).round().tolist()
        [1.0, 3.0, 2.0, 4.0]
    """

    def inputs(x: jax.Array, a: jax.Array) -> jax.Array:
        x, a = jnp.asarray(x, float), jnp.asarray(a)
        if x.ndim != 2 or a.shape != x.shape[:1]:
            raise ValueError(
                "expected x of shape (rows, size) and a of shape (rows,); "
                f"got {x.shape} and {a.shape}"
            )
        check_groups(a, num_groups)
        check_finite("x", x)
        return jnp.column_stack([x, indicators(a, num_groups)])

    predict = predictor.fit(key, inputs(x, a), y)
    return lambda x, a: predict(inputs(x, a))


def cda(
    key: jax.Array, predictor: Predictor, rows: Counterfactuals, y: jax.Array, *, share: float = 1.0
) -> Model:
    """Counterfactual data augmentation: ERM on the rows and on their counterfactuals.

    A random `share` of the rows is added again in each other group, with its label unchanged.
    This assumes that the label should not depend on the group, and guarantees nothing.

    Args:
        key: Chooses the rows, and starts the predictor's training.
        predictor: The learner.
        rows: The training rows, with their counterfactuals.
        y: Their labels.
        share: The share of the rows that are added.

    Returns:
        A function from rows and their groups to predictions.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from cfjax import fairness
        >>> from cfjax.generators import Counterfactuals
        >>> u, a = jnp.array([[-1.0], [-1], [1], [1]]), jnp.array([0, 1, 0, 1])
        >>> x, worlds = u + 2 * a[:, None], jnp.stack([u, u + 2], axis=1)[:, None]
        >>> rows = Counterfactuals(x, a, u, worlds)
        >>> model = fairness.cda(jax.random.key(0), fairness.Linear(), rows, y=x[:, 0] + 1)
        >>> model(x, a).round().tolist()
        [1.0, 1.0, 3.0, 3.0]

    References:
        Zhou, Bai and Inouye, *Improving Practical Counterfactual Fairness with Limited Causal
        Knowledge*, 2024.
    """
    check_share("share", share)
    y = jnp.asarray(y)
    num_rows, draws, num_groups, _ = rows.worlds.shape
    if y.shape != (num_rows,):
        raise ValueError(f"expected y of shape ({num_rows},); got {y.shape}")
    chosen = jnp.arange(num_rows)
    if share < 1:
        chosen = jax.random.permutation(jax.random.fold_in(key, 0), num_rows)
    row, to = augment(jnp.asarray(rows.a), chosen[: round(share * num_rows)], num_groups)
    x = jnp.asarray(rows.worlds)[row, row % draws, to].at[:num_rows].set(rows.x)
    return erm(key, predictor, x, to, y[row], num_groups=num_groups)


def cfe(key: jax.Array, predictor: Predictor, rows: Counterfactuals, y: jax.Array) -> FairModel:
    """Predicts from the exogenous noise alone: φ(û).

    Fair if the generator infers the same û for an individual in every group.

    Args:
        key: For the predictor's training.
        predictor: The learner.
        rows: The training rows, with their counterfactuals.
        y: Their labels.

    Returns:
        A function from new rows' `Counterfactuals` to predictions.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from cfjax import fairness
        >>> from cfjax.generators import Counterfactuals
        >>> u, a = jnp.array([[-1.0], [-1], [1], [1]]), jnp.array([0, 1, 0, 1])
        >>> x, worlds = u + 2 * a[:, None], jnp.stack([u, u + 2], axis=1)[:, None]
        >>> rows = Counterfactuals(x, a, u, worlds)
        >>> model = fairness.cfe(jax.random.key(0), fairness.Linear(), rows, y=x[:, 0] + 1)
        >>> model(rows).round().tolist()
        [1.0, 1.0, 3.0, 3.0]

    References:
        Kusner, Loftus, Russell and Silva, *Counterfactual Fairness*, 2017.
    """
    predict = predictor.fit(key, rows.features, y)
    return lambda rows: predict(rows.features)


def cfr(key: jax.Array, predictor: Predictor, rows: Counterfactuals, y: jax.Array) -> FairModel:
    """Predicts from a fair representation: φ(û, the mean of x̂ over groups).

    Fair if the generator gives the same û and the same rows for an individual in every group.

    Args:
        key: For the predictor's training.
        predictor: The learner.
        rows: The training rows, with their counterfactuals.
        y: Their labels.

    Returns:
        A function from new rows' `Counterfactuals` to predictions.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from cfjax import fairness
        >>> from cfjax.generators import Counterfactuals
        >>> u, a = jnp.array([[-1.0], [-1], [1], [1]]), jnp.array([0, 1, 0, 1])
        >>> x, worlds = u + 2 * a[:, None], jnp.stack([u, u + 2], axis=1)[:, None]
        >>> rows = Counterfactuals(x, a, u, worlds)
        >>> model = fairness.cfr(jax.random.key(0), fairness.Linear(), rows, y=x[:, 0] + 1)
        >>> model(rows).round().tolist()
        [1.0, 1.0, 3.0, 3.0]

    References:
        Zuo, Khalili and Zhang, *Counterfactually Fair Representation*, 2023.
    """

    def inputs(rows: Counterfactuals) -> jax.Array:
        worlds = rows.worlds.mean(axis=1).swapaxes(0, 1)
        return representation(rows.features, worlds, len(worlds))

    predict = predictor.fit(key, inputs(rows), y)
    return lambda rows: predict(inputs(rows))


def pcf(model: Model, weights: ArrayLike) -> FairModel:
    """Post-processes any trained model: Σₐ P(a)·φ(x̂ₐ, a).

    With true counterfactuals this is exactly fair. If also the group is independent of the noise,
    a row determines its noise, and φ is E[Y | x, a], no fair predictor has a lower squared error
    or cross-entropy.

    Args:
        model: φ, from rows and groups to one number or vector for each row.
        weights: P(a), the groups' shares in the training data. Never take them from the rows being
            scored, or a prediction would depend on the other rows.

    Returns:
        A function from new rows' `Counterfactuals` to predictions.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from cfjax import fairness
        >>> from cfjax.generators import Counterfactuals
        >>> u, a = jnp.array([[-1.0], [-1], [1], [1]]), jnp.array([0, 1, 0, 1])
        >>> x, worlds = u + 2 * a[:, None], jnp.stack([u, u + 2], axis=1)[:, None]
        >>> rows = Counterfactuals(x, a, u, worlds)
        >>> fairness.pcf(lambda x, a: x[:, 0], weights=[0.5, 0.5])(rows).tolist()
        [0.0, 0.0, 2.0, 2.0]

    References:
        Zhou, Bai and Inouye, *Improving Practical Counterfactual Fairness with Limited Causal
        Knowledge*, 2024.

        Zhou, Liu, Bai, Gao, Kocaoglu and Inouye, *Counterfactual Fairness by Combining Factual
        and Counterfactual Predictions*, 2024.
    """
    # `value_counts` lists the groups by size.
    shares = jnp.asarray(weights.sort_index() if isinstance(weights, pd.Series) else weights)
    if shares.ndim != 1:
        raise ValueError(f"expected weights of shape (groups,); got {shares.shape}")
    check_share("weights", shares)
    if not is_traced(shares) and not np.isclose(np.sum(np.asarray(shares)), 1, atol=1e-4):
        raise ValueError(f"weights must sum to 1; got {weights}")

    def fair(rows: Counterfactuals) -> jax.Array:
        num_rows, draws, num_groups, size = rows.worlds.shape
        if shares.shape != (num_groups,):
            raise ValueError(f"expected {num_groups} weights, one per group; got {shares.shape}")
        groups = jnp.tile(jnp.arange(num_groups), num_rows * draws)
        predictions = jnp.asarray(model(rows.worlds.reshape(-1, size), groups))
        check_finite("the model's output on the counterfactual rows", predictions)
        predictions = predictions.reshape(num_rows, draws, num_groups, *predictions.shape[1:])
        return average(predictions.mean(axis=1), shares[None])

    return fair


def pcf_crm(key: jax.Array, predictor: Predictor, rows: Counterfactuals, y: jax.Array) -> FairModel:
    """PCF over a model trained by CDA, which has seen rows like those that PCF will show it.

    Args:
        key: For the predictor's training.
        predictor: The learner.
        rows: The training rows, with their counterfactuals.
        y: Their labels.

    Returns:
        A function from new rows' `Counterfactuals` to predictions.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from cfjax import fairness
        >>> from cfjax.generators import Counterfactuals
        >>> u, a = jnp.array([[-1.0], [-1], [1], [1]]), jnp.array([0, 1, 0, 1])
        >>> x, worlds = u + 2 * a[:, None], jnp.stack([u, u + 2], axis=1)[:, None]
        >>> rows = Counterfactuals(x, a, u, worlds)
        >>> model = fairness.pcf_crm(jax.random.key(0), fairness.Linear(), rows, y=x[:, 0] + 1)
        >>> model(rows).round().tolist()
        [1.0, 1.0, 3.0, 3.0]

    References:
        Zhou, Liu, Bai, Gao, Kocaoglu and Inouye, *Counterfactual Fairness by Combining Factual
        and Counterfactual Predictions*, 2024.
    """
    return pcf(cda(key, predictor, rows, y), group_shares(rows))


def mix(fair: jax.Array, unfair: jax.Array, strength: ArrayLike) -> jax.Array:
    """Trades fairness for accuracy: strength·fair + (1 − strength)·unfair, on predictions.

    Args:
        fair: A fair model's predictions.
        unfair: Another model's, of the same shape.
        strength: From 0 to 1.

    Returns:
        The mixed predictions.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from cfjax import fairness
        >>> fairness.mix(jnp.array([1.0]), jnp.array([3.0]), strength=0.25).tolist()
        [2.5]

    References:
        Zhou, Liu, Bai, Gao, Kocaoglu and Inouye, *Counterfactual Fairness by Combining Factual
        and Counterfactual Predictions*, 2024.
    """
    check_share("strength", strength)
    fair, unfair = jnp.asarray(fair), jnp.asarray(unfair)
    if fair.shape != unfair.shape:
        raise ValueError(f"expected predictions of one shape; got {fair.shape} and {unfair.shape}")
    return blend(fair, unfair, jnp.asarray(strength))


def group_shares(rows: Counterfactuals) -> jax.Array:
    """The share of the rows in each group."""
    return jnp.bincount(rows.a, length=rows.worlds.shape[2]) / len(rows.a)


def average(predictions: Array, weights: Array) -> Array:
    """PCF's Σₐ P(a)·φ(x̂ₐ, a). The first two axes of both arguments are the rows and the groups."""
    return (predictions.T * weights.T).sum(axis=-2).T


def blend(fair: Array, unfair: Array, strength: Array | float) -> Array:
    """The formula of `mix`."""
    return strength * fair + (1 - strength) * unfair


def augment(a: Array, chosen: Array, num_groups: int) -> tuple[Array, Array]:
    """CDA's examples, as rows and groups: every row in its own, then the chosen in each other."""
    xp = a.__array_namespace__()
    others = (a[chosen, None] + xp.arange(1, num_groups)) % num_groups
    rows = xp.concat([xp.arange(len(a)), xp.repeat(chosen, num_groups - 1)])
    return rows, xp.concat([a, others.ravel()])


def representation(features: Array, worlds: Iterable[Array], num_groups: int) -> Array:
    """CFR's inputs: the features, beside the mean of the rows as they are in each group."""
    return features.__array_namespace__().column_stack([features, sum(worlds) / num_groups])
