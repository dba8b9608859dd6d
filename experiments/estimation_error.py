"""Replaces the true latent and the true decoder by estimates.

This is Figure 3 of *Improving Practical Counterfactual Fairness with Limited Causal Knowledge*.

python -m experiments.estimation_error
"""

import dataclasses
import functools
from pathlib import Path
from typing import get_args

import jax
import pandas as pd
from matplotlib.axes import Axes

from cfjax.datasets.published import Dataset
from cfjax.datasets.semisynthetic import Truth, make_truth
from experiments._common import flags, output, plots
from experiments._common.flags import flag
from experiments._common.job import start
from experiments._studies.estimation_error import PANELS, estimation_error

_TITLES = {
    "a": "(a) Estimating the latent",
    "b": "(b) Estimating the decoder",
    "c": "(c) Estimating both",
    "d": "(d) CDA by share of rows added",
}
SUMMARY = output.Summary(("dataset", "generator", "share", "method"), ("error", "te", "te0", "te1"))


@dataclasses.dataclass(frozen=True)
class Settings:
    """The flags."""

    dataset: tuple[Dataset, ...] = flag(("law", "adult"), "The simulations.", get_args(Dataset))
    seeds: int = flag(5, "The number of random splits.", minimum=1)
    out: str = flag("results/estimation_error", "The folder to write to.")
    simulation_seed: int = flag(0, "Fits another true model, and draws another table.", minimum=0)


def _draw_shares(ax: Axes, results: pd.DataFrame, task: str) -> None:
    """ERM is CDA with no rows added."""
    runs = results[results["generator"].isin(PANELS["d"]) & (results["method"] == "cda")]
    runs = pd.concat([results[results["method"] == "erm"].assign(share=0.0), runs])
    by_share = runs.groupby("share")[["te", "error"]]
    mean, spread = by_share.mean(), by_share.sem().fillna(0)
    ax.errorbar(mean["te"], mean["error"], spread["error"], spread["te"], "s-", elinewidth=0.7)
    for share, point in mean.iterrows():
        place = (point["te"], point["error"])
        ax.annotate(f"{share:g}", place, xytext=(5, 6), textcoords="offset points")
    ax.set(xlabel="TE", ylabel=plots.ERRORS[task])


def _plot(path: Path, results: pd.DataFrame, dataset: str, task: str) -> None:
    figure, axes = plots.panels(f"{dataset}: * is true, ^ is estimated", 2, 2)
    figure.set_figwidth(13)
    for ax, (panel, sources) in zip(axes, PANELS.items(), strict=True):
        ax.set_title(_TITLES[panel])
        if panel == "d":
            _draw_shares(ax, results, task)
            continue
        shown = results[results["generator"].isin(["none", *sources]) & (results["share"] == 1)]
        legend = plots.trade_off(ax, shown, task)
        ax.legend(handles=legend, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    figure.savefig(path)


def main(settings: Settings) -> None:
    """Writes `results.csv`, a plot for each dataset and `settings.json`."""
    simulation_key, study_key = jax.random.split(jax.random.key(settings.simulation_seed))

    @functools.cache
    def truth(dataset: Dataset) -> Truth:
        return make_truth(simulation_key, dataset, progress=f"fitting the true {dataset}")

    def study(dataset: Dataset) -> pd.DataFrame:
        estimator = truth(dataset).model.rows
        frame = estimation_error(
            study_key, truth(dataset), estimator, seeds=settings.seeds, progress=True
        )
        frame.insert(0, "dataset", dataset)
        return frame

    with start(settings, settings.out) as job:
        results = job.table(study, ((name,) for name in settings.dataset), together=True)
        for dataset, frame in results.groupby("dataset"):
            _plot(job.folder / f"{dataset}.png", frame, dataset, truth(dataset).simulation.task)
        models: dict[str, object] = {name: truth(name).model.rows for name in settings.dataset}
        shown = results[(results["share"] == 1) | results["generator"].isin(PANELS["d"])]
        by = ["dataset", "generator", "method", "share"]
        print(f"\n{output.summary(shown, by, SUMMARY.metrics)}")
        results.to_csv(job.folder / "results.csv", index=False)
        output.write_settings(job.folder, settings, models)


if __name__ == "__main__":
    flags.run(main, Settings)
