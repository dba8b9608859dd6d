"""Compares counterfactually fair methods on a simulation with true counterfactuals.

python -m experiments.pcf --dataset=law
"""

import dataclasses
import functools
from pathlib import Path
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from cfjax import datasets, fairness, generators
from cfjax._checks import check_choice, check_share
from cfjax.datasets.published import PAPER_GENERATORS, Protocol
from cfjax.datasets.semisynthetic import Sensitive, default_amplification, real_arrays
from cfjax.fairness.comparison import BASELINES, METHODS, Compare
from cfjax.fairness.predictors import Predict
from cfjax.generators.registry import GENERATORS
from experiments._common import flags, output
from experiments._common.flags import flag
from experiments._common.job import start
from experiments._studies import pcf_plots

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
SUMMARY = output.Summary(
    ("dataset", "sensitive", "method", "generator"), ("error", "te", "te0", "te1")
)


@dataclasses.dataclass(frozen=True)
class Settings:
    """The flags. None is a default that depends on the others."""

    dataset: str = flag("law", "The simulation.", _DATASETS)
    sensitive: tuple[str, ...] = flag(
        None,
        "The attributes, each with a simulation of its own. By default sex,race on Law, and sex "
        "on Adult or if resampled.",
        get_args(Sensitive),
    )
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
        "Whether a pair of true rows shares its noise. resampled is the set-up of "
        "'Counterfactual Fairness by Combining Factual and Counterfactual Predictions'.",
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
    dcevae = ("dcevae",) if resampled and given.dataset == "adult" else ()
    both = given.dataset == "law" and not resampled
    defaults: dict[str, Any] = {
        "sensitive": ("group",) if toy else ("sex", "race") if both else ("sex",),
        "generator": ("oracle", "shift", "cvae", *dcevae, "ild"),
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
    if toy and given.sensitive:
        raise ValueError("--sensitive applies to --dataset=law and adult alone")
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


def _simulate(key: jax.Array, run: Any, sensitive: Any) -> datasets.Simulation:  # noqa: ANN401
    task, form = _DATASETS[run.dataset]
    label = f"fitting the true model for {sensitive}"
    common = {"sensitive": sensitive, "protocol": run.protocol, "progress": label}
    if run.dataset == "law":
        law = datasets.law_sim(key, amplify=run.amplify, **common)
        return law if sensitive == "sex" else _padded(law)
    if run.dataset == "adult":
        return datasets.adult_sim(key, **common)
    return datasets.toy(key, form, task)


def _padded(law: datasets.Simulation) -> datasets.Simulation:
    """Gives race's simulation the layout of sex's, so that nothing need be compiled for it again.

    They differ only in the unaffected first column, where a flag now takes two of eight levels.
    """
    layout, _ = real_arrays("law", "sex")

    def pad(rows: jax.Array) -> jax.Array:
        levels = jax.nn.one_hot(rows[..., 0].astype(int), layout.columns[0].size)
        return jnp.concatenate([levels, rows[..., 1:]], axis=-1)

    worlds, oracle_worlds = jax.tree.map(pad, (law.worlds, law.oracle_worlds))
    return law.replace(layout=layout, worlds=worlds, oracle_worlds=oracle_worlds)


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


def _plot(folder: Path, results: pd.DataFrame, sweeps: pd.DataFrame, run: Settings) -> None:
    setting, task = f"{run.dataset} with {run.predictor}", _DATASETS[run.dataset][0]
    pcf_plots.error_vs_te(sweeps, setting, task).savefig(folder / "error_vs_te.png")
    pcf_plots.te_by_method(results, setting).savefig(folder / "te_by_method.png")


def main(settings: Settings) -> None:
    """Writes `results.csv`, `sweeps.csv`, two plots and `settings.json`."""
    run = resolve(settings)
    simulation_key, benchmark_key = jax.random.split(jax.random.key(run.simulation_seed))
    with start(run, run.out) as job:
        simulation = functools.cache(functools.partial(_simulate, simulation_key, run))
        predictor = _predictor(run)
        baselines = tuple(method for method in run.method if method in BASELINES)
        others = tuple(method for method in run.method if method not in BASELINES)

        def sources(sensitive: str, names: tuple[str, ...]) -> dict[str, Any]:
            return {name: _generator(name, run, simulation(sensitive)) for name in names}

        def score(sensitive: str, names: tuple[str, ...], methods: tuple[str, ...]) -> pd.DataFrame:
            table = fairness.benchmark(
                benchmark_key,
                simulation(sensitive),
                sources(sensitive, names),
                methods=methods,
                predictor=predictor,
                seeds=run.seeds,
                strengths=sorted({*run.strengths, 1.0}),
                shares=sorted({*run.shares, 1.0}),
                compare=run.compare,  # type: ignore[arg-type]
                progress=True,
            )
            table.insert(0, "sensitive", sensitive)
            return table

        steps = [((), baselines), *(((name,), others) for name in run.generator)]
        cases = [(sensitive, *step) for sensitive in run.sensitive for step in steps if step[1]]
        sweeps = job.table(score, cases, together=True)
        sweeps.insert(0, "dataset", run.dataset)
        results = sweeps.query("share == 1 and strength == 1").drop(columns=["share", "strength"])
        print(f"\n{output.summary(results, ['sensitive', 'generator', 'method'], SUMMARY.metrics)}")
        print("The seeds split one simulated table; --simulation_seed draws another.")
        results.to_csv(job.folder / "results.csv", index=False)
        sweeps.to_csv(job.folder / "sweeps.csv", index=False)
        _plot(job.folder, results, sweeps, run)
        models = sources(run.sensitive[0], run.generator) | {"predictor": predictor}
        output.write_settings(job.folder, run, models)


if __name__ == "__main__":
    flags.run(main, Settings)
