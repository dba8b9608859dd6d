"""Joins a sweep's results into one table, with a plot for each metric."""

import pandas as pd
from matplotlib.figure import Figure

from cfjax._files import replacing
from experiments._common import output, plots
from launch import sweep
from launch.folder import Folder, Plan


def gather(folder: Folder) -> str:
    """Writes `results.csv`, `table.csv` and the plots from the finished jobs. Gives the table."""
    if not (finished := folder.having("finished")):
        raise ValueError(f"no job has finished: {folder.report()}")
    files = {index: folder.job(index) / "results.csv" for index in finished}
    parts = {i: pd.read_csv(file) for i, file in files.items()}
    results = pd.concat(parts, names=["index"]).reset_index("index").reset_index(drop=True)
    results, varied = _with_flags(results, folder.plan)
    summary: output.Summary = sweep.experiment(folder.plan.experiment).SUMMARY
    by = [name for name in (*varied, *summary.by) if name in results]
    by = list(dict.fromkeys(by[::-1]))[::-1]  # the last of `summary.by` stays last
    labels = [results[name].astype(object).fillna("").astype(str) for name in by]
    groups = results[list(summary.metrics)].astype(float).groupby(labels, sort=False)
    table = groups.agg(["mean", "sem"]).set_axis(
        [f"{metric}{end}" for metric in summary.metrics for end in ("", "_stderr")], axis=1
    )
    table = table.assign(repeats=groups.size()).reset_index()
    for name, frame in (("results", results), ("table", table)):
        with replacing(folder.path / f"{name}.csv") as file:
            frame.to_csv(file, index=False)
    shown = [name for name in by if table[name].nunique() > 1] or by[-1:]
    for metric in summary.metrics:
        title = f"{metric}, from {len(finished)} of {len(folder.plan.jobs)} jobs"
        with replacing(folder.path / f"{metric}.png") as file:
            _plot(table, shown, metric, title).savefig(file)
    return (
        f"{table.to_string(index=False, float_format='{:.4g}'.format, na_rep='?')}\n\n"
        f"Means over the repeats, with standard errors. Wrote the tables and plots to {folder.path}"
    )


def _with_flags(results: pd.DataFrame, plan: Plan) -> tuple[pd.DataFrame, list[str]]:
    """Adds a column for each flag that varies, unless the results have it already."""
    flags, varied = pd.DataFrame(plan.jobs).fillna("default"), list[str]()
    for name in flags.columns[flags.nunique() > 1]:
        values = results["index"].map(flags[name])
        if name in results and (results[name].astype(str) != values).any():
            name = f"{name}_flag"
        if name not in results:
            results.insert(1 + len(varied), name, values)
        varied.append(name)
    return results, varied


def _plot(table: pd.DataFrame, by: list[str], metric: str, title: str) -> Figure:
    """A band for each setting, in which the last of `by` gives the colours if they suffice."""
    coloured = len(by) > 1 and table[by[-1]].nunique() <= len(plots.COLOURS)
    rows = by[:-1] if coloured else by
    bands, names = pd.factorize(table[rows].agg(", ".join, axis=1))
    figure, (ax,) = plots.panels(f"{title}: mean ± standard error", 1, 1)
    figure.set_size_inches(9, min(1.5 + 0.25 * len(names) + 0.05 * len(table), 100))
    groups = table.groupby(table[by[-1]] if coloured else 0 * bands, sort=False)
    for place, (label, part) in enumerate(groups):
        heights = bands[part.index] + 0.7 * ((place + 0.5) / len(groups) - 0.5)
        style = {"fmt": "o", "ms": 4, "color": plots.COLOURS[place], "label": label}
        ax.errorbar(part[metric], heights, xerr=part[f"{metric}_stderr"].fillna(0), **style)
    ax.set_yticks(range(len(names)), names)
    ax.set(xlabel=metric, ylabel=", ".join(rows), ylim=(len(names) - 0.5, -0.5))
    if coloured:
        figure.legend(title=by[-1], loc="outside right center", frameon=False)
    return figure
