"""Law-Sim and Adult-Sim: simulations from a VAE fitted to the real table."""

import functools
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import stats

from cfjax import _compilation
from cfjax._checks import check_choice, check_finite
from cfjax.datasets import real
from cfjax.datasets.published import Dataset, Protocol, paper_generator
from cfjax.datasets.simulation import Simulation, Task, observe
from cfjax.datasets.simulator import Simulator
from cfjax.generators.operations import uniform_noise
from cfjax.nn import observation
from cfjax.nn.training import Params, train
from cfjax.tables import Column, Layout

Sensitive = Literal["sex", "race"]


class Truth(NamedTuple):
    """A simulation, with the fitted model that made it."""

    simulation: Simulation
    model: Simulator
    params: Params


def law_sim(
    key: jax.Array,
    *,
    sensitive: Sensitive = "sex",
    protocol: Protocol = "shared",
    amplify: float | None = None,
    progress: str | None = None,
) -> Simulation:
    """Law-Sim. Sex or race affects LSAT and UGPA, but not the other of the two. The label is ZFYA.

    Args:
        key: Fits the true model and draws the rows.
        sensitive: "sex" (0 female, 1 male), as in the papers, or "race" (1 White, 0 any other).
        protocol: "shared" infers u from the real rows, draws the group from its marginal, and
            gives a pair all of its noise in common. "resampled" follows the second paper below:
            u from the prior, the real groups, and new observation noise in each world.
        amplify: Adds this much to both affected columns in group 1. By default it is 0 under
            "shared" and 2 under "resampled".
        progress: The label of a progress bar.

    Returns:
        A `Simulation` with a row for each real one.

    Examples:
        This finds the shapes alone. Call it directly to train the true model and draw the rows.

        >>> import jax
        >>> from cfjax import datasets
        >>> simulation = jax.eval_shape(datasets.law_sim, jax.random.key(0))
        >>> simulation.task, simulation.y.shape
        ('regression', (21791,))

    References:
        Zhou, Bai and Inouye, *Improving Practical Counterfactual Fairness with Limited Causal
        Knowledge*, 2024.

        Zhou, Liu, Bai, Gao, Kocaoglu and Inouye, *Counterfactual Fairness by Combining Factual and
        Counterfactual Predictions*, 2024.
    """
    return make_truth(key, "law", protocol, amplify, progress, sensitive).simulation


def adult_sim(
    key: jax.Array,
    *,
    sensitive: Sensitive = "sex",
    protocol: Protocol = "shared",
    progress: str | None = None,
) -> Simulation:
    """Adult-Sim. Sex or race affects six flags, but nothing else set at birth. The label is income.

    Args:
        key: Fits the true model and draws the rows.
        sensitive: "sex" or "race", as for `law_sim`.
        protocol: As for `law_sim`. Under "resampled" the true model is a DCEVAE.
        progress: The label of a progress bar.

    Returns:
        A `Simulation` with a row for each real one.

    Examples:
        This finds the shapes alone. Call it directly to train the true model and draw the rows.

        >>> import jax
        >>> from cfjax import datasets
        >>> simulation = jax.eval_shape(datasets.adult_sim, jax.random.key(0))
        >>> simulation.task, simulation.y.shape
        ('classification', (48842,))

    References:
        Zhou, Bai and Inouye, *Improving Practical Counterfactual Fairness with Limited Causal
        Knowledge*, 2024.

        Zhou, Liu, Bai, Gao, Kocaoglu and Inouye, *Counterfactual Fairness by Combining Factual and
        Counterfactual Predictions*, 2024.
    """
    return make_truth(key, "adult", protocol, None, progress, sensitive).simulation


def make_truth(
    key: jax.Array,
    dataset: Dataset,
    protocol: Protocol = "shared",
    amplify: float | None = None,
    progress: str | None = None,
    sensitive: Sensitive = "sex",
) -> Truth:
    """Fits the true model to a real table, and simulates one row for each real one."""
    if amplify is None:
        amplify = default_amplification(dataset, protocol)
    check_finite("amplify", amplify)
    layout, data = real_arrays(dataset, sensitive)
    model = _simulator(layout, dataset, protocol)
    fit_key, draw_key = jax.random.split(key)
    params = train(fit_key, model, model.rows.training, data, progress=progress)
    return Truth(_simulate(model, protocol, draw_key, params, data, amplify), model, params)


def default_amplification(dataset: str, protocol: str) -> float:
    """The "resampled" protocol adds 2a on Law; nothing else is amplified."""
    return 2.0 if (dataset, protocol) == ("law", "resampled") else 0.0


def real_arrays(
    dataset: Dataset, sensitive: Sensitive = "sex"
) -> tuple[Layout, tuple[jax.Array, jax.Array, jax.Array]]:
    """The layout, and the rows, groups and labels, of a real table as the papers use it."""
    check_choice("sensitive", sensitive, get_args(Sensitive))
    if dataset == "law":
        frame = real.law().drop(columns="first_pf")
        y, race, white = frame.pop("zfya"), "race", frame["race"] == "White"
    else:
        frame = real.adult(binary=True)
        y, race, white = frame.pop("income") == ">50K", "white", frame["white"]
    frame["sex"] = frame["sex"] == "Male"
    a, column = (frame["sex"], "sex") if sensitive == "sex" else (white, race)
    at_birth = ["sex", race, "age_over_37", "born_in_us"]
    layout, x = _encode(frame.drop(columns=column), unaffected=at_birth)
    return layout, (jnp.asarray(x), jnp.asarray(a.to_numpy(int)), jnp.asarray(y.to_numpy(float)))


def _encode(frame: pd.DataFrame, unaffected: list[str]) -> tuple[Layout, np.ndarray]:
    """As the papers have it: numbers are only standardised, and no column follows from another."""
    columns, blocks = [], []
    for name, cells in frame.items():
        column = functools.partial(Column, name, affected=name not in unaffected)
        if cells.dtype == float:
            columns.append(column("continuous"))
            blocks.append(stats.zscore(cells))
        elif cells.dtype == bool:
            columns.append(column("binary"))
            blocks.append(cells)
        else:
            columns.append(column("categorical", levels=cells.cat.categories))
            blocks.append(pd.get_dummies(cells))
    return Layout(columns), np.column_stack(blocks).astype(float)


def _simulator(layout: Layout, dataset: Dataset, protocol: Protocol) -> Simulator:
    name = "dcevae" if (dataset, protocol) == ("adult", "resampled") else "cvae"
    rows = paper_generator(name, layout, dataset, protocol)
    if dataset == "law":
        return Simulator(rows, Column("zfya"), (3,), "row" if protocol == "shared" else "outputs")
    if protocol == "shared":
        return Simulator(rows, Column("income", "binary"), (7,), fairness=0.15)
    return Simulator(rows, Column("income", "binary"), (100,), "group")


@functools.partial(_compilation.jit, static=2)
def _simulate(
    model: Simulator,
    protocol: Protocol,
    key: jax.Array,
    params: Params,
    data: tuple[jax.Array, jax.Array, jax.Array],
    amplify: float,
) -> Simulation:
    latent_key, group_key, row_key, label_key, oracle_key = jax.random.split(key, 5)
    (x, a, _), layout, true = data, model.rows.layout, model.bind(params)
    if protocol == "shared":
        u = true.infer_latent(latent_key, *data)
        a = jax.random.bernoulli(group_key, a.mean(), a.shape).astype(a.dtype)
    else:
        u = jax.random.normal(latent_key, (len(x), model.rows.latent_size))

    def decode(key: jax.Array, group: int) -> jax.Array:
        key = key if protocol == "shared" else jax.random.fold_in(key, group)
        residual = observation.prior_residual(layout, uniform_noise(key, x.shape), scale=1.0)
        return true.row(u, jnp.full_like(a, group), residual) + amplify * group * layout.affected

    worlds, again = (jnp.stack([decode(k, 0), decode(k, 1)], 1) for k in (row_key, oracle_key))
    y = true.outcome(u, observe(worlds, a), a, uniform_noise(label_key, a.shape))
    task: Task = "regression" if model.label.kind == "continuous" else "classification"
    return Simulation(layout, task, worlds, a, y, u, None if protocol == "shared" else again)
