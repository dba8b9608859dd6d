"""Scores fair methods and generators against a simulation's true counterfactuals."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from cfjax import _compilation, _linalg
from cfjax._checks import check_choice, check_share
from cfjax._devices import full_precision, over_rows
from cfjax.datasets import Simulation
from cfjax.datasets.simulation import Task
from cfjax.fairness import methods, metrics
from cfjax.fairness.predictors import Logistic, Predictor, Ridge
from cfjax.fairness.trials import Fitted, Oracle, Source, Trials, make_trials
from cfjax.generators import Counterfactuals, Generator
from cfjax.nn import DivergenceError

Compare = Literal["labels", "probabilities"]
Imagined = tuple[Counterfactuals, Counterfactuals]

BASELINES = ("dummy", "erm")
METHODS = (*BASELINES, "cfe", "cfr", "cda", "pcf", "pcf_crm")


@dataclasses.dataclass(frozen=True)
class Plan:
    """What to score with each source of counterfactuals. See `benchmark`."""

    methods: tuple[str, ...]
    predictor: Predictor
    strengths: tuple[float, ...] = (1.0,)
    shares: tuple[float, ...] = (1.0,)
    compare: Compare = "labels"

    def __post_init__(self) -> None:
        for name in ("methods", "strengths", "shares"):
            if not getattr(self, name):
                raise ValueError(f"{name} must not be empty")
        for method in self.methods:
            check_choice("method", method, METHODS)
        check_share("strengths", np.array(self.strengths))
        check_share("shares", np.array(self.shares))
        check_choice("compare", self.compare, get_args(Compare))

    def only(self, *methods: str) -> "Plan | None":
        """The part of the plan that runs these methods, if it has any."""
        chosen = tuple(method for method in methods if method in self.methods)
        return dataclasses.replace(self, methods=chosen) if chosen else None

    @property
    def runs(self) -> list[tuple[str, float]]:
        """Each method, with each share that applies to it."""
        return [(m, s) for m in self.methods for s in (self.shares if m == "cda" else (1.0,))]


def benchmark(
    key: jax.Array,
    simulation: Simulation,
    generators: Mapping[str, Generator | Literal["oracle"]],
    *,
    methods: Sequence[str] = METHODS,
    predictor: Predictor | None = None,
    seeds: int = 5,
    strengths: Sequence[float] = (1.0,),
    shares: Sequence[float] = (1.0,),
    compare: Compare = "labels",
    progress: bool = False,
) -> pd.DataFrame:
    """Runs each method with each generator on random splits of one simulation.

    TE reruns the whole pipeline, abduction included, on the true counterfactual row. The seeds
    share the simulation, so their spread shows the effect of splitting and training alone.

    Args:
        key: Draws the splits and starts the training.
        simulation: The data and the truth.
        generators: Unfitted generators by name. The value "oracle" stands for the truth.
        methods: Any of dummy, erm, cda, cfe, cfr, pcf and pcf_crm.
        predictor: By default `Ridge` to regress and `Logistic` to classify.
        seeds: The number of splits.
        strengths: Each method is mixed with ERM at each of these. 1 is the method alone.
        shares: CDA is run with each of these shares of augmented rows.
        compare: Whether a classifier's TE compares "labels", as the papers do, or "probabilities".
        progress: Shows progress bars.

    Returns:
        A row for each `generator`, `method`, `share`, `strength` and `seed`, with `error`, `te`,
        and `te0`, `te1` and so on by group. `dummy` and `erm` have the generator "none".

    Examples:
        >>> import jax
        >>> from cfjax import datasets, fairness
        >>> toy = datasets.toy(key := jax.random.key(0), rows=200)
        >>> scores = fairness.benchmark(key, toy, {"true": "oracle"}, methods=["pcf"], seeds=1)
        >>> scores["te"].round(3).tolist()
        [0.0]

    References:
        Zhou, Bai and Inouye, *Improving Practical Counterfactual Fairness with Limited Causal
        Knowledge*, 2024.

        Zhou, Liu, Bai, Gao, Kocaoglu and Inouye, *Counterfactual Fairness by Combining Factual
        and Counterfactual Predictions*, 2024.
    """
    predictor = predictor or default_predictor(simulation.task)
    if getattr(predictor, "task", simulation.task) != simulation.task:
        raise ValueError(f"{predictor} does not suit a {simulation.task} task")
    plan = Plan(tuple(methods), predictor, tuple(strengths), tuple(shares), compare)
    for name, generator in generators.items():
        if not isinstance(generator, Generator):
            check_choice(f"generator {name!r}, if not a Generator,", generator, ["oracle"])
        elif (generator.layout, generator.num_groups) != (simulation.layout, simulation.num_groups):
            raise ValueError(f"generator {name!r} must have the simulation's layout and num_groups")
    trials = make_trials(key, simulation, seeds)
    sources: dict[str, Source] = {}
    if set(methods) - set(BASELINES):
        if not generators:
            raise ValueError("every method but dummy and erm needs a generator")
        for name, generator in generators.items():
            label = f"fitting {name}" if progress else None
            sources[name] = (
                Oracle() if generator == "oracle" else Fitted.fit(generator, trials, label)
            )
    return evaluate(trials, sources, plan, progress)


def default_predictor(task: Task) -> Predictor:
    """The choice of Zhou, Bai and Inouye (2024)."""
    return Ridge() if task == "regression" else Logistic()


@full_precision()
def evaluate(
    trials: Trials, sources: Mapping[str, Source], plan: Plan, progress: bool = False
) -> pd.DataFrame:
    """Scores the plan's baselines once, and its other methods with each source."""
    frames = []
    if baselines := plan.only(*BASELINES):
        frames.append(
            _tabulate(trials, "none", None, dataclasses.replace(baselines, strengths=(1.0,)))
        )
    quiet = not progress or len(sources) < 2
    for name, source in tqdm(sources.items(), "scoring", unit="generator", disable=quiet):
        train, test = over_rows(_imagine, trials, source)
        # Only two methods read the features, whose width varies. Without them the others, which
        # are most of the work, compile once for all generators.
        if part := plan.only("cfe", "cfr"):
            frames.append(_tabulate(trials, name, (train, test), part))
        if part := plan.only("cda", "pcf", "pcf_crm"):
            train, test = (rows._replace(features=rows.a) for rows in (train, test))
            frames.append(_tabulate(trials, name, (train, test), part))
    return pd.concat(frames, ignore_index=True)


def _tabulate(trials: Trials, name: str, imagined: Imagined | None, plan: Plan) -> pd.DataFrame:
    scores = np.asarray(over_rows(functools.partial(_score, plan), trials, imagined))
    frame = pd.DataFrame(
        [
            (name, method, share, strength, seed, *scores[seed, run, mixture])
            for run, (method, share) in enumerate(plan.runs)
            for mixture, strength in enumerate(plan.strengths)
            for seed in range(len(scores))
        ],
        columns=["generator", "method", "share", "strength", "seed", "error", "te"]
        + [f"te{group}" for group in range(trials.test.num_groups)],
    )
    if not (finite := np.isfinite(frame[["error", "te"]]).all(axis=1)).all():
        failed = frame[~finite].iloc[0]
        raise DivergenceError(
            f"{failed.method} with generator {name} gave predictions that are not finite on seed "
            f"{failed.seed}; scale the columns or lower the learning rate"
        )
    return frame


@_compilation.jit
@jax.vmap
def _imagine(trial: Trials, source: Source) -> Imagined:
    """The counterfactuals of the training rows, and of the test rows as they are in each group."""

    def in_group(group: jax.Array) -> Counterfactuals:
        moved = trial.test.replace(a=jnp.full_like(trial.test.a, group))
        return source(trial.draw_key, moved, group + 1)

    groups = jnp.arange(trial.test.num_groups)
    return source(trial.draw_key, trial.train, groups[0]), jax.vmap(in_group)(groups)


@functools.partial(_compilation.jit, static=1)
@_linalg.serial
def _score(plan: Plan, trials: Trials, imagined: Imagined | None) -> jax.Array:
    """The metrics, of shape (seeds, runs, strengths, metrics)."""

    def score(trial: Trials, imagined: Imagined | None) -> jax.Array:
        unfair, predictions = _predict(plan, trial, imagined)

        def measure(fair: jax.Array, strength: jax.Array) -> jax.Array:
            return _measure(methods.mix(fair, unfair, strength), trial.test, plan.compare)

        return jax.vmap(jax.vmap(measure, (None, 0)), (0, None))(
            predictions, jnp.array(plan.strengths)
        )

    return jax.vmap(score)(trials, imagined)


def _predict(plan: Plan, trial: Trials, imagined: Imagined | None) -> tuple[jax.Array, jax.Array]:
    """ERM's predictions on the test rows in every group, and each run's."""
    key, predictor, train, test = trial.predictor_key, plan.predictor, trial.train, trial.test
    erm = methods.erm(key, predictor, train.x, train.a, train.y, num_groups=train.num_groups)

    def everywhere(model: methods.Model) -> jax.Array:
        groups = jnp.broadcast_to(jnp.arange(test.num_groups), test.worlds.shape[:2])
        return jax.vmap(model, 1, 1)(test.worlds, groups)

    if imagined is None:
        baselines = {"dummy": methods.dummy(train.y), "erm": erm}
        return everywhere(erm), jnp.stack([everywhere(baselines[m]) for m in plan.methods])

    rows, test_rows = imagined
    weights = methods.group_shares(rows)
    cda = functools.cache(lambda share: methods.cda(key, predictor, rows, train.y, share=share))
    fair = {
        "cfe": lambda: methods.cfe(key, predictor, rows, train.y),
        "cfr": lambda: methods.cfr(key, predictor, rows, train.y),
        "pcf": lambda: methods.pcf(erm, weights),
        "pcf_crm": lambda: methods.pcf(cda(1.0), weights),
    }
    predictions = [
        everywhere(cda(share)) if method == "cda" else jax.vmap(fair[method](), 0, 1)(test_rows)
        for method, share in plan.runs
    ]
    return everywhere(erm), jnp.stack(predictions)


def _measure(predictions: jax.Array, test: Simulation, compare: Compare) -> jax.Array:
    factual = jnp.take_along_axis(predictions, test.a[:, None], axis=1)[:, 0]
    if test.task == "classification" and compare == "labels":
        predictions = metrics.labels(predictions)
    groups = [None, *range(test.num_groups)]
    effects = [metrics.total_effect(predictions, test.a, group).value for group in groups]
    return jnp.stack([metrics.error(factual, test.y, test.task).value, *effects])
