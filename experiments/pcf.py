"""Compares counterfactually fair methods on a simulation with true counterfactuals.

python -m experiments.pcf --dataset=law
"""

import dataclasses
from pathlib import Path
from typing import Any, get_args

import jax
import numpy as np
import pandas as pd

from cfjax import datasets, fairness, generators
from cfjax._checks import check_choice, check_share
from cfjax.datasets.published import PAPER_GENERATORS, Protocol
from cfjax.datasets.semisynthetic import default_amplification
from cfjax.fairness.comparison import BASELINES, METHODS, Compare
from cfjax.fairness.predictors import Predict
from cfjax.generators.registry import GENERATORS
from experiments import _flags, _job, _output, _plots
from experiments._flags import flag

# Each dataset's task, and a toy dataset's form.
_DATASETS: dict[str, tuple[Any, Any]] = {
    "law": ("regression", None),
    "adult": ("classification", None),
    "toy_linear": ("regression", "linear"),
    "toy_cubic": ("regression", "cubic"),
    "toy_linear_binary": ("classification", "linear"),
    "toy_cubic_binary": ("classification", "cubic"),
}
_PREDICTORS = {"regression": ("ridge", "linear", "mlp"), "classification": ("logistic", "mlp")}
SUMMARY = _output.Summary(("dataset", "method", "generator"), ("error", "te", "te0", "te1"))


@dataclasses.dataclass(frozen=True)
class Settings:
    """The flags. None is a default that depends on the others."""

    dataset: str = flag("law", "The simulation.", _DATASETS)
    generator: tuple[str, ...] = flag(
        None,
        "Sources of counterfactuals. By default oracle,shift,cvae,ild.",
        ["oracle", *GENERATORS],
    )
    method: tuple[str, ...] = flag(None, "Methods. By default all.", METHODS)
    predictor: str = flag(
        None,
        "The learner. By default ridge or logistic, and mlp under --protocol=resampled. "
        "exact is the toy data's E[Y | x, a].",
        ["ridge", "linear", "logistic", "mlp", "exact"],
    )
    seeds: int = flag(5, "The number of random splits.", minimum=1)
    out: str = flag(None, "The folder to write to. By default results/pcf/DATASET.")
    protocol: str = flag(
        "shared",
        "Whether a pair of true rows shares its noise. resampled is the later paper's set-up.",
        get_args(Protocol),
    )
    amplify: float = flag(
        None, "Added to Law's affected columns in group 1. By default 0, or 2 if resampled."
    )
    settings: str = flag(
        None, "The generators' settings. By default ours, or paper if resampled.", ["ours", "paper"]
    )
    compare: str = flag("labels", "What a classifier's TE compares.", get_args(Compare))
    strengths: tuple[float, ...] = flag((0.0, 0.2, 0.4, 0.6, 0.8), "Mixtures with ERM to sweep.")
    shares: tuple[float, ...] = flag((0.5,), "Shares of augmented rows to sweep for cda.")
    simulation_seed: int = flag(0, "Fits another true model, and draws another table.", minimum=0)


@dataclasses.dataclass(frozen=True)
class _Exact:
    """A predictor that ignores its training data, and is the toy data's E[Y | x, a]."""

    dataset: str

    def fit(self, key: jax.Array, inputs: jax.Array, y: jax.Array) -> Predict:
        task, form = _DATASETS[self.dataset]
        return lambda new: datasets.toy_predictor(form, task)(new[:, :1], new[:, 1])


def resolve(given: Settings) -> Settings:
    """Fills in the open defaults, and refuses flags that do not go together."""
    task, toy = _DATASETS[given.dataset]
    resampled, exact = given.protocol == "resampled", given.predictor == "exact"
    later_estimator = ("dcevae",) if resampled and given.dataset == "adult" else ()
    defaults: dict[str, Any] = {
        "generator": ("oracle", "shift", "cvae", *later_estimator, "ild"),
        "method": ("dummy", "erm", "pcf") if exact else METHODS,
        "predictor": "mlp" if resampled else _PREDICTORS[task][0],
        "out": f"results/pcf/{given.dataset}",
        "amplify": default_amplification(given.dataset, given.protocol),
        "settings": "paper" if resampled else "ours",
    }
    run = dataclasses.replace(
        given, **{name: value for name, value in defaults.items() if getattr(given, name) is None}
    )
    where = f"with --dataset={run.dataset}"
    check_choice(f"--predictor {where}", run.predictor, _PREDICTORS[task] + ("exact",) * bool(toy))
    if toy:
        check_choice(f"--protocol {where}", run.protocol, ["shared"])
        check_choice(f"--settings {where}", run.settings, ["ours"])
    if run.amplify and run.dataset != "law":
        raise ValueError("--amplify applies to --dataset=law alone")
    for name in run.method if exact else ():
        check_choice("--method with --predictor=exact", name, defaults["method"])
    for name in run.generator:
        if run.settings == "paper":
            valid = ["oracle", "shift", *PAPER_GENERATORS]
            check_choice("--generator with --settings=paper", name, valid)
        if run.dataset == "adult":
            valid = ["oracle", *(g for g in GENERATORS if g not in ("ild_flow", "transport"))]
            check_choice(f"--generator {where}", name, valid)
    check_share("--strengths", np.array(run.strengths))
    check_share("--shares", np.array(run.shares))
    return run


def _simulate(key: jax.Array, run: Any) -> datasets.Simulation:  # noqa: ANN401
    task, form = _DATASETS[run.dataset]
    label = "fitting the true model"
    if run.dataset == "law":
        return datasets.law_sim(key, protocol=run.protocol, amplify=run.amplify, progress=label)
    if run.dataset == "adult":
        return datasets.adult_sim(key, protocol=run.protocol, progress=label)
    return datasets.toy(key, form, task)


def _generator(name: str, run: Any, simulation: datasets.Simulation) -> Any:  # noqa: ANN401
    if name == "oracle":
        return name
    if run.settings == "paper" and name in PAPER_GENERATORS:
        return datasets.paper_generator(name, simulation.layout, run.dataset, run.protocol)
    return generators.make(name, simulation.layout)


def _predictor(run: Settings) -> fairness.Predictor:
    predictors: dict[str, fairness.Predictor] = {
        "ridge": fairness.Ridge(),
        "linear": fairness.Linear(),
        "logistic": fairness.Logistic(),
        "mlp": fairness.MLP(_DATASETS[run.dataset][0]),
        "exact": _Exact(run.dataset),
    }
    return predictors[run.predictor]


def _plot(path: Path, results: pd.DataFrame, run: Settings) -> None:
    title = f"{run.dataset} with {run.predictor}: lower is better, and bars are standard errors"
    figure, (first, *others) = _plots.panels(title, 2, 2)
    legend = _plots.trade_off(first, results, _DATASETS[run.dataset][0])
    for ax, effect in zip(others, _plots.EFFECTS, strict=True):
        _plots.by_method(ax, results, effect)
    figure.legend(handles=legend, loc="outside right center", frameon=False)
    figure.savefig(path)


def main(settings: Settings) -> None:
    """Writes `results.csv`, `sweeps.csv`, `error_vs_te.png` and `settings.json`."""
    run = resolve(settings)
    simulation_key, benchmark_key = jax.random.split(jax.random.key(run.simulation_seed))
    with _job.start(run, run.out) as job:
        simulation, predictor = _simulate(simulation_key, run), _predictor(run)
        sources = {name: _generator(name, run, simulation) for name in run.generator}
        baselines = tuple(method for method in run.method if method in BASELINES)
        others = tuple(method for method in run.method if method not in BASELINES)

        def score(generators: tuple[str, ...], methods: tuple[str, ...]) -> pd.DataFrame:
            return fairness.benchmark(
                benchmark_key,
                simulation,
                {name: sources[name] for name in generators},
                methods=methods,
                predictor=predictor,
                seeds=run.seeds,
                strengths=sorted({*run.strengths, 1.0}),
                shares=sorted({*run.shares, 1.0}),
                compare=run.compare,  # type: ignore[arg-type]
                progress=True,
            )

        steps = [((), baselines), *(((name,), others) for name in run.generator)]
        sweeps = job.table(score, [step for step in steps if step[1]], together=True)
        sweeps.insert(0, "dataset", run.dataset)
        results = sweeps.query("share == 1 and strength == 1").drop(columns=["share", "strength"])
        print(f"\n{_output.summary(results, ['generator', 'method'], SUMMARY.metrics)}")
        print("The seeds split one simulated table; --simulation_seed draws another.")
        results.to_csv(job.folder / "results.csv", index=False)
        sweeps.to_csv(job.folder / "sweeps.csv", index=False)
        _plot(job.folder / "error_vs_te.png", results, run)
        _output.write_settings(job.folder, run, sources | {"predictor": predictor})


if __name__ == "__main__":
    _flags.run(main, Settings)
