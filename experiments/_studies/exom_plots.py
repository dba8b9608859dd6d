"""The plots of `experiments.exom`."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd

from experiments._common import plots

_METRICS = {"ll": "LL, the mean log q of q's draws", "esp": "ESP", "fr": "FR", "ess": "ESS"}
_LEAST_RATIO = 1e-4


def draw(folder: Path, results: pd.DataFrame, events: pd.DataFrame, curves: pd.DataFrame) -> None:
    """Every plot that the runs allow."""
    _accuracy(folder / "accuracy.png", events)
    if len(curves):
        _convergence(folder / "convergence.png", curves)
    for factor in ("mask", "reduction"):
        published = results[results[factor] != ""]
        if published[factor].nunique() > 1:
            _ablation(folder / f"{factor}.png", published, factor)


def _labels(table: pd.DataFrame, columns: list[str]) -> pd.Series:
    """Names each row by those of the columns that vary, and always by the first."""
    varied = [x for x in columns if x == columns[0] or table[x][table[x] != ""].nunique() > 1]
    table = table.assign(worlds="K = " + table["worlds"].astype(str))
    return table[varied].agg(lambda row: ", ".join(filter(None, row)), axis=1)


def _accuracy(path: Path, events: pd.DataFrame) -> None:
    events = events[(events["seed"] == 0) & (events["reference"] > 0)]
    groups = events.groupby(_labels(events, ["method", "mask", "reduction"]), sort=False)
    title = "Each event's estimate against its reference"
    figure, axes = plots.panels(title, -(-len(groups) // 3), min(len(groups), 3))
    for ax, (label, part) in zip(axes, groups, strict=False):
        ratios = (part["value"] / part["reference"]).clip(lower=_LEAST_RATIO)
        ax.scatter(part["reference"], ratios, s=5, alpha=0.4, color=plots.COLOURS[2], linewidth=0)
        ax.axhline(1, color="black", linewidth=0.6, zorder=0)
        ax.set(title=label, xscale="log", yscale="log", ylim=(_LEAST_RATIO / 2, 100))
        ax.set(xlabel="reference", ylabel=f"estimate ÷ reference, at least {_LEAST_RATIO}")
    for ax in axes[len(groups) :]:
        ax.remove()
    figure.savefig(path)


def _convergence(path: Path, curves: pd.DataFrame) -> None:
    curves = curves.assign(label=_labels(curves, ["method", "mask", "reduction"]))
    pairs = itertools.product(["-", "--", ":", "-."], plots.COLOURS)
    styles = dict(zip(curves["label"].unique(), itertools.cycle(pairs)))
    groups = curves.groupby(["scm", "worlds"], sort=False)
    figure, axes = plots.panels("Convergence, with a line for each seed", len(groups), 3)
    lines = {}
    for ax, (((scm, worlds), part), metric) in zip(
        axes, itertools.product(groups, ["ll", "esp", "fr"]), strict=True
    ):
        for (label, _), run in part.groupby(["label", "seed"], sort=False):
            style, colour = styles[label]
            (lines[label],) = ax.plot(run["steps"], run[metric], f".{style}", color=colour)
        ax.set(title=f"{scm}, K = {worlds}", xscale="log", xlabel="steps", ylabel=_METRICS[metric])
        if metric != "ll":
            ax.set_ylim(-0.03, 1.03)
    figure.legend(lines.values(), lines, loc="outside right upper", frameon=False)
    figure.savefig(path)


def _ablation(path: Path, results: pd.DataFrame, factor: str) -> None:
    others = [x for x in ("scm", "worlds", "method", "mask", "reduction") if x != factor]
    results = results.assign(label=_labels(results, others))
    steps = " or ".join(f"{x:,}" for x in results["steps"].unique())
    figure, axes = plots.panels(f"The effect of the {factor}, after {steps} steps", 1, 3)
    labels, levels = results["label"].unique(), results[factor].unique()
    for ax, metric in zip(axes, ["esp", "fr", "ess"], strict=True):
        for index, (level, colour) in enumerate(zip(levels, plots.COLOURS, strict=False)):
            values = results[results[factor] == level].groupby("label", sort=False)[metric]
            places, width = np.arange(len(labels)), 0.8 / len(levels)
            places = places + (index + 0.5) * width - 0.4
            ax.bar(places, values.mean(), width, yerr=values.sem(), color=colour, label=level)
        ax.set_xticks(range(len(labels)), labels, rotation=30 * (len(labels) > 3))
        ax.set_ylabel(_METRICS[metric])
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path)
