"""The main job's figures, which have a row for each sensitive attribute."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from experiments._common import plots

_MEANINGS = {
    "oracle": "the truth",
    "shift": "shifted means",
    "cvae": "a conditional VAE",
    "ild": "a latent causal model",
    "dummy": "a constant",
    "erm": "ignores fairness",
    "cfe": "reads the noise",
    "cfr": "noise and mean row",
    "cda": "augments the data",
    "pcf": "averages erm over groups",
    "pcf_crm": "the same for cda",
}
_TE = "TE: mean change in a prediction if {} changed"


def error_vs_te(sweeps: pd.DataFrame, setting: str, task: str) -> Figure:
    """Every method, and beside it a closer look at PCF's path from ERM to full strength."""
    tables, has_path = sweeps.groupby("sensitive", sort=False), "pcf" in set(sweeps["method"])
    title = f"{setting}: lower left is better, and bars are standard errors"
    figure, axes = plots.panels(title, len(tables), columns := 1 + has_path)
    figure.set_figwidth(5 * columns + 2.8)
    for row, (sensitive, table) in enumerate(tables):
        every, *close = own = axes[row * columns :][:columns]
        legend = plots.trade_off(every, table.query("share == 1 and strength == 1"), task)
        every.set_title(f"{sensitive}: every method" + ", and PCF's path" * has_path, loc="left")
        for ax in close:
            _paths(every, table, spread=False)
            _price(ax, table, task)
            ax.set_title(f"{sensitive}: PCF's path, by strength", loc="left")
            ax.sharey(axes[1])
        for ax in own:
            ax.set_xlabel(_TE.format(sensitive))
    _legend(figure, legend)
    return figure


def te_by_method(results: pd.DataFrame, setting: str) -> Figure:
    """The TE of all rows and of each group's, with the methods apart."""
    tables = results.groupby("sensitive", sort=False)
    title = f"{setting}: lower is fairer, and bars are standard errors"
    figure, axes = plots.panels(title, len(tables), len(plots.EFFECTS))
    figure.set_figwidth(14)
    cells = [(*table, effect) for table in tables for effect in plots.EFFECTS]
    for ax, (sensitive, table, effect) in zip(axes, cells, strict=True):
        plots.by_method(ax, table, effect)
        ax.set_title(str(sensitive), loc="left")
    _legend(figure, plots.legend(results))
    return figure


def _price(ax: Axes, sweeps: pd.DataFrame, task: str) -> None:
    """The error is measured from the path's start on each split, so the split's luck cancels."""
    runs = sweeps[sweeps["method"] == "pcf"].sort_values("strength", kind="stable")
    start = runs.groupby(["generator", "seed"])["error"].transform("first")
    added = runs.assign(error=runs["error"] - start)
    _paths(ax, added, spread=True)
    first = added[added["generator"] == added["generator"].iloc[0]]
    points = first.groupby("strength")[["te", "error"]].mean()
    style: dict = {"xytext": (-2, -7), "textcoords": "offset points", "ha": "right", "va": "top"}
    for strength, point in points.iterrows():
        ax.annotate(f"{strength:g}", (point["te"], point["error"]), **style)
    base = "ERM's" if (least := points.index[0]) == 0 else f"that at strength {least:g}"
    ax.set_ylabel(f"{plots.ERRORS[task]} added to {base}")
    ax.margins(0.08, 0.12)
    if least == 0 < points["te"].iloc[0] and (learned := added["generator"] != "oracle").any():
        text = _verdict(added[learned], task)
        ax.text(0.97, 0.97, text, ha="right", va="top", transform=ax.transAxes)


def _verdict(added: pd.DataFrame, task: str) -> str:
    """What full strength does, as a range over the generators."""
    means = added.groupby(["strength", "generator"])[["te", "error"]].mean()

    def span(values: pd.Series, style: str) -> str:
        return " to ".join(dict.fromkeys(format(x, style) for x in (values.min(), values.max())))

    left, cost = means.loc[1, "te"] / means.loc[0, "te"], means.loc[1, "error"]
    return (
        f"With learned counterfactuals, strength 1\nleaves {span(left, '.0%')} of the TE, and "
        f"adds\n{span(cost, 'z.3f')} to the {plots.ERRORS[task]}."
    )


def _paths(ax: Axes, sweeps: pd.DataFrame, *, spread: bool) -> None:
    """A line through PCF's strengths for each generator."""
    colours = plots.colours(sweeps)
    for generator, runs in sweeps[sweeps["method"] == "pcf"].groupby("generator", sort=False):
        points = runs.groupby("strength")[["te", "error"]]
        mean, sem = points.mean(), points.sem().fillna(0)
        bars: dict = {"xerr": sem["te"], "yerr": sem["error"], "marker": "o"} if spread else {}
        style: dict = {"color": colours[str(generator)], "lw": 1.2, "elinewidth": 0.7, "ms": 4}
        ax.errorbar(mean["te"], mean["error"], **bars, **style)


def _legend(figure: Figure, handles: list[Line2D]) -> None:
    """Says what the names mean, with the generators' colours apart from the methods' shapes."""
    for handle in handles:
        if (name := str(handle.get_label())) in _MEANINGS:
            handle.set_label(f"{name}: {_MEANINGS[name]}")
    sources = [handle for handle in handles if handle.get_marker() == "None"]
    methods = [handle for handle in handles if handle not in sources]
    entries = [Line2D([], [], ls="", label="Method"), *methods]
    if sources:
        entries += [Line2D([], [], ls="", label="\nCounterfactuals"), *sources]
    legend = figure.legend(handles=entries, loc="outside right center", frameon=False)
    for entry, text in zip(entries, legend.get_texts(), strict=True):
        text.set_fontweight("normal" if entry in handles else "bold")
