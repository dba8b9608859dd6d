"""Toy data with closed-form answers (Zhou et al., 2024)."""

from collections.abc import Callable
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

from cfjax._checks import check_choice
from cfjax.datasets.simulation import Simulation, Task, observe
from cfjax.tables import Layout

Form = Literal["linear", "cubic"]


def toy(
    key: jax.Array, form: Form = "linear", task: Task = "regression", *, rows: int = 100_000
) -> Simulation:
    """A ~ Bernoulli(0.7), X = wA + U, and T = X + U + e or X³ + U + e, with U, e ~ N(0, 1).

    Regression has w = 1 and Y = T. The best predictor then has RMSE 1, and TE 1 (linear) or 4
    (cubic). Exact PCF has TE 0, and RMSE √1.21 = 1.10 or √10.03 = 3.17. Classification has w = 2
    and Y ~ Bernoulli(σ(T)).

    Args:
        key: Draws the rows.
        form: "linear" or "cubic".
        task: "regression" or "classification".
        rows: How many to draw.

    Returns:
        A `Simulation` with one column.

    Examples:
        >>> import jax
        >>> from cfjax import datasets
        >>> worlds = datasets.toy(jax.random.key(0), rows=10).worlds
        >>> round(float((worlds[:, 1] - worlds[:, 0]).mean()), 3)
        1.0

    References:
        Zhou, Liu, Bai, Gao, Kocaoglu and Inouye, *Counterfactual Fairness by Combining Factual and
        Counterfactual Predictions*, 2024.
    """
    power, effect = _constants(form, task)
    group_key, latent_key, noise_key, label_key = jax.random.split(key, 4)
    a = jax.random.bernoulli(group_key, 0.7, (rows,)).astype(int)
    u = jax.random.normal(latent_key, (rows, 1))
    worlds = u[:, None] + effect * jnp.arange(2)[:, None]
    y = (observe(worlds, a) ** power + u)[:, 0] + jax.random.normal(noise_key, (rows,))
    if task == "classification":
        y = jax.random.bernoulli(label_key, jax.nn.sigmoid(y)).astype(float)
    return Simulation(Layout.continuous(1), task, worlds, a, y, u)


def toy_predictor(
    form: Form = "linear", task: Task = "regression"
) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """E[Y | x, a] on the toy data, as a function of rows and their groups.

    For classification this averages over e, which the authors' formula leaves out.

    Args:
        form: As for `toy`.
        task: As for `toy`.

    Returns:
        A function of `x`, of shape (rows, 1), and `a`, of shape (rows,).

    Examples:
        >>> import numpy as np
        >>> from cfjax import datasets
        >>> datasets.toy_predictor("cubic")(np.array([[2.0]]), np.array([1])).tolist()
        [9.0]
    """
    power, effect = _constants(form, task)
    nodes, weights = np.polynomial.hermite_e.hermegauss(20)

    def predict(x: jax.Array, a: jax.Array) -> jax.Array:
        mean = x[:, 0] ** power + x[:, 0] - effect * a
        if task == "regression":
            return mean
        return jax.nn.sigmoid(mean[:, None] + nodes) @ (weights / weights.sum())

    return predict


def _constants(form: Form, task: Task) -> tuple[int, int]:
    check_choice("form", form, get_args(Form))
    check_choice("task", task, get_args(Task))
    return (1 if form == "linear" else 3), (1 if task == "regression" else 2)
