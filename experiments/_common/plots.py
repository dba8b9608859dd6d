"""Plots of error against total effect."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

MARKERS = {"dummy": "X", "erm": "*", "cda": "s", "cfe": "^", "cfr": "D", "pcf": "o", "pcf_crm": "P"}
# Okabe and Ito's colours, which readers with any colour vision can tell apart.
COLOURS = (
    "#009E73",
    "#E69F00",
    "#0072B2",
    "#D55E00",
    "#CC79A7",
    "#56B4E9",
    "#999933",
    "#882255",
    "#777777",
)
EFFECTS = {"te": "TE", "te0": "TE₀ (group 0)", "te1": "TE₁ (group 1)"}
ERRORS = {"regression": "RMSE", "classification": "misclassification rate"}


def panels(title: str, rows: int, columns: int) -> tuple[Figure, list[Axes]]:
    """A figure and its axes, row by row."""
    figure = Figure(figsize=(4.4 * columns + 1.4, 3.9 * rows + 0.4), dpi=130, layout="constrained")
    figure.suptitle(title)
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for ax in axes:
        ax.grid(alpha=0.25)
        ax.locator_params(axis="x", nbins=5)
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def trade_off(ax: Axes, results: pd.DataFrame, task: str) -> list[Line2D]:
    """Draws a point for each generator (colour) and method (shape), and returns a legend."""
    colour = colours(results)
    for (generator, method), runs in results.groupby(["generator", "method"], sort=False):
        _point(ax, runs["te"], runs["error"], str(method), colour[str(generator)])
    ax.set(xlabel="TE", ylabel=ERRORS[task])
    return legend(results)


def legend(results: pd.DataFrame) -> list[Line2D]:
    """The generators' colours, and then the methods' shapes."""
    named = colours(results).items()
    by_colour = [Line2D([], [], color=c, lw=4, label=n) for n, c in named if n != "none"]
    by_shape = [
        Line2D([], [], marker=MARKERS[name], color="black", mfc="none", ls="", label=name)
        for name in results["method"].unique()
    ]
    return by_colour + by_shape


def by_method(ax: Axes, results: pd.DataFrame, effect: str) -> None:
    """Gives each method a band of its own, which separates points that `trade_off` piles up."""
    colour, methods = colours(results), results["method"].unique().tolist()
    for band, method in enumerate(methods):
        runs = results[results["method"] == method].groupby("generator", sort=False)[effect]
        for place, (generator, values) in enumerate(runs):
            height = pd.Series([band + 0.7 * ((place + 0.5) / len(runs) - 0.5)])
            _point(ax, values, height, method, colour[str(generator)], size=5)
    ax.set_yticks(range(len(methods)), methods)
    ax.set(xlabel=EFFECTS[effect], ylim=(len(methods) - 0.5, -0.5))


def colours(results: pd.DataFrame) -> dict[str, str]:
    """Each generator's colour."""
    generators = [name for name in results["generator"].unique() if name != "none"]
    return dict(zip(generators, COLOURS, strict=False)) | {"none": "black"}


def _point(ax: Axes, x: pd.Series, y: pd.Series, method: str, colour: str, size: int = 8) -> None:
    xerr, yerr = (values.sem() if len(values) > 1 else None for values in (x, y))
    size += 4 * (method == "erm")  # a star looks smaller than it is
    ax.errorbar(
        x.mean(),
        y.mean(),
        yerr,
        xerr,
        markersize=size,
        elinewidth=0.7,
        marker=MARKERS[method],
        color=colour,
        mfc="none",
    )
