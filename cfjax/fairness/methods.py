"""Ways to train a predictor, or to repair one, so that the group makes no difference to it.

`dummy`, `erm` and `cda` give a model of rows and groups, `model(x, a)`. The others need each new
row's counterfactuals too, and give `model(counterfactuals)`. Classifiers give probabilities.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.typing import ArrayLike

from cfjax._checks import check_finite, check_groups, check_share, is_traced
from cfjax.fairness.predictors import Predictor
from cfjax.generators import Counterfactuals
from cfjax.generators.base import indicators

Model = Callable[[jax.Array, jax.Array], jax.Array]
FairModel = Callable[[Counterfactuals], jax.Array]


def dummy(y: jax.Array) -> Model:
    """Predicts the mean label for everyone: perfectly fair, and useless."""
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
    """Empirical risk minimisation: φ(x, a), with no regard to fairness."""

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
    """
    check_share("share", share)
    y = jnp.asarray(y)
    num_rows, draws, num_groups, _ = rows.worlds.shape
    if y.shape != (num_rows,):
        raise ValueError(f"expected y of shape ({num_rows},); got {y.shape}")
    chosen = jnp.arange(num_rows)
    if share < 1:
        chosen = jax.random.permutation(jax.random.fold_in(key, 0), num_rows)
    chosen = chosen[: round(share * num_rows), None]
    others = (rows.a[chosen] + jnp.arange(1, num_groups)) % num_groups
    added = rows.worlds[chosen, chosen % draws, others]
    return erm(
        key,
        predictor,
        jnp.concatenate([rows.x, added.reshape(-1, rows.x.shape[1])]),
        jnp.concatenate([rows.a, others.ravel()]),
        jnp.concatenate([y, jnp.broadcast_to(y[chosen], others.shape).ravel()]),
        num_groups=num_groups,
    )


def cfe(key: jax.Array, predictor: Predictor, rows: Counterfactuals, y: jax.Array) -> FairModel:
    """Predicts from the exogenous noise alone: φ(û) (Kusner et al., 2017).

    Fair if the generator infers the same û for an individual in every group.
    """
    predict = predictor.fit(key, rows.features, y)
    return lambda rows: predict(rows.features)


def cfr(key: jax.Array, predictor: Predictor, rows: Counterfactuals, y: jax.Array) -> FairModel:
    """Predicts from a fair representation: φ(û, the mean of x̂ over groups) (Zuo et al., 2023).

    Fair if the generator gives the same û and the same rows for an individual in every group.
    """

    def representation(rows: Counterfactuals) -> jax.Array:
        return jnp.column_stack([rows.features, rows.worlds.mean(axis=(1, 2))])

    predict = predictor.fit(key, representation(rows), y)
    return lambda rows: predict(representation(rows))


def pcf(model: Model, weights: ArrayLike) -> FairModel:
    """Post-processes any trained model: Σₐ P(a)·φ(x̂ₐ, a) (Zhou, Bai and Inouye, 2024).

    With true counterfactuals this is exactly fair. If also the group is independent of the noise,
    a row determines its noise, and φ is E[Y | x, a], no fair predictor has a lower squared error
    or cross-entropy.

    Args:
        model: φ, from rows and groups to one number or vector for each row.
        weights: P(a), the groups' shares in the training data. Never take them from the rows being
            scored, or a prediction would depend on the other rows.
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
        return jnp.einsum("ng...,g->n...", predictions.mean(axis=1), shares, precision="highest")

    return fair


def pcf_crm(key: jax.Array, predictor: Predictor, rows: Counterfactuals, y: jax.Array) -> FairModel:
    """PCF over a model trained by CDA, which has seen rows like those that PCF will show it."""
    return pcf(cda(key, predictor, rows, y), group_shares(rows))


def mix(fair: jax.Array, unfair: jax.Array, strength: ArrayLike) -> jax.Array:
    """Trades fairness for accuracy: strength·fair + (1 − strength)·unfair, on predictions."""
    check_share("strength", strength)
    fair, unfair = jnp.asarray(fair), jnp.asarray(unfair)
    if fair.shape != unfair.shape:
        raise ValueError(f"expected predictions of one shape; got {fair.shape} and {unfair.shape}")
    return jnp.multiply(strength, fair) + jnp.subtract(1, strength) * unfair


def group_shares(rows: Counterfactuals) -> jax.Array:
    """The share of the rows in each group."""
    return jnp.bincount(rows.a, length=rows.worlds.shape[2]) / len(rows.a)
