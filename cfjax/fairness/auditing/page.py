"""A report as one HTML page. No text of the user's reaches a plot, and the template escapes it."""

import base64
import io
from typing import Any

import jinja2
import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from cfjax.fairness.auditing import words

_COLOURS, _MARKERS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7"), "osD^"
_MOST_COLUMNS = 15


def render(audit: dict[str, Any], parts: list[dict[str, Any]], *, show_index: bool) -> str:
    """The page, from the figures and the words of an audit, and of each of the model's outputs."""
    loader = jinja2.PackageLoader(__package__)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    formats = {"cell": _cell, "name": words.name, "share": words.share, "ratio": _ratio}
    environment.filters.update(formats)
    environment.globals.update(formats)
    return environment.get_template("page.html").render(
        audit=audit,
        parts=parts,
        show_index=show_index,
        most_columns=_MOST_COLUMNS,
        low_overlap=words.LOW_OVERLAP,
        histogram=_histogram,
        curve=_trade_off,
    )


def _cell(value: object) -> str:
    if isinstance(value, tuple | list):
        return ", ".join(map(_cell, value)) or "none"
    if pd.isna(value):
        return "–"
    if isinstance(value, float | np.floating):
        return f"{value:,.4g}" if -1e3 < value < 1e3 else f"{value:,.0f}"
    return str(value)


def _ratio(value: float) -> str:
    return "–" if np.isnan(value) else "∞" if np.isinf(value) else f"{value:.2f}"


def _axes() -> Axes:
    axes = Figure(figsize=(7.2, 3.1), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    axes.set_axisbelow(True)
    return axes


def _embed(axes: Axes) -> str:
    axes.legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0)
    buffer = io.BytesIO()
    with mpl.rc_context({"svg.hashsalt": "cfjax"}):  # the same report gives the same bytes
        axes.figure.savefig(buffer, format="svg", metadata={"Date": None})  # type: ignore[union-attr]
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def _histogram(effects: np.ndarray, weights: np.ndarray) -> str:
    axes, top = _axes(), 1.05 * np.quantile(effects, 0.995) or 1.0
    weights = weights / weights.sum()
    axes.hist(np.minimum(effects, top), bins=50, range=(0, top), weights=weights, color=_COLOURS[0])
    axes.axvline(min(weights @ effects, top), color=_COLOURS[1], label="mean")
    axes.set(xlabel="change in a row's prediction (the last bar holds all larger ones)")
    axes.set(ylabel="share of rows")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _embed(axes)


def _trade_off(trade_off: pd.DataFrame, classifier: bool) -> str:
    axes, curves = _axes(), trade_off.groupby("graded_by", sort=False)
    for (name, curve), colour, marker in zip(curves, _COLOURS, _MARKERS, strict=False):
        axes.errorbar(
            curve["effect"],
            curve["error"],
            xerr=2 * curve["effect_stderr"],
            color=colour,
            marker=marker,
            markersize=4,
            elinewidth=0.7,
            label=f"graded by {name}",
        )
    for point in curve.iloc[[0, -1]].itertuples():
        place = point.effect, point.error
        axes.annotate(
            f"strength {point.strength:g}", place, (0, 8), textcoords="offset points", ha="center"
        )
    axes.margins(x=0.12, y=0.3)
    axes.set(xlabel="effect that remains", xlim=(0, None))
    axes.set(ylabel="share misclassified" if classifier else "root mean squared error")
    return _embed(axes)
