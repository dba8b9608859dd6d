"""The README's picture: counterfactual rows, a repair, and a rare counterfactual.

python -m experiments.overview
"""

import dataclasses

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats
from sklearn.linear_model import LinearRegression

import cfjax
from experiments._common import flags, output, plots
from experiments._common.flags import flag
from experiments._common.job import start

_ORANGE, _BLUE, _SIMULATED = plots.COLOURS[3], plots.COLOURS[2], 1_000_000
SUMMARY = output.Summary(("threshold",), ("estimate", "exact"))


@dataclasses.dataclass(frozen=True)
class Settings:
    """The flags."""

    out: str = flag("results/overview", "The folder to write to.")


def _fairness(rows: Axes, predictions: Axes) -> None:
    law = cfjax.datasets.law()
    X = law[["lsat", "ugpa"]].assign(white=law["race"] == "White")
    model = LinearRegression().fit(X, law["zfya"])
    fair = cfjax.PCF(model, sensitive="white").fit(X)
    some = X[~X["white"]].sample(14, random_state=0)
    moved = fair.generator_.counterfactual(some, to=True)
    change = moved[["lsat", "ugpa"]] - some[["lsat", "ugpa"]]
    arrows = {"angles": "xy", "scale_units": "xy", "scale": 1, "width": 0.004, "color": "#999999"}
    rows.quiver(some["lsat"], some["ugpa"], change["lsat"], change["ugpa"], **arrows)  # type: ignore[arg-type]
    rows.scatter(some["lsat"], some["ugpa"], 16, _ORANGE, label="a student who is not white")
    rows.scatter(moved["lsat"], moved["ugpa"], 16, _BLUE, label="had they been white")
    rows.set(title="Learn each row in another group", xlabel="LSAT score", ylabel="grade average")
    rows.margins(y=0.05)
    rows.set_ylim(top=rows.get_ylim()[1] + 0.45)

    grid = np.linspace(-1.3, 1, 200)
    for style, name, found in (
        (":", "as trained", model.predict(X)),
        ("-", "PCF", fair.predict(X)),
    ):
        predictions.plot([], [], style, color="black", label=name)
        for colour, own in ((_ORANGE, ~X["white"]), (_BLUE, X["white"])):
            predictions.plot(grid, stats.gaussian_kde(found[own], 0.25)(grid), style, color=colour)
    predictions.set(title="Audit any model, and repair it", xlabel="predicted grade", yticks=[])


def _rare(ax: Axes) -> pd.DataFrame:
    scm = cfjax.SCM(
        noise={"ux": dist.Bernoulli(0.5), "uy": dist.Normal()},
        equations={"x": lambda ux: ux, "y": lambda x, uy: x + uy},
    )
    y, key, cuts = cfjax.Var("y"), jax.random.key(0), np.arange(1.0, 8)
    found = [cfjax.probability(key, scm, (y.do(x=1) > t + 1) & (y.do(x=0) > t)) for t in cuts]
    draws = np.asarray(scm.sample(key, _SIMULATED, do={"x": 0})["y"])
    results = pd.DataFrame({"threshold": cuts, "estimate": [float(x.value) for x in found]})
    results = results.assign(exact=stats.norm.sf(cuts), simulated=(draws > cuts[:, None]).mean(1))
    ax.semilogy(cuts, results["exact"], color="#999999", label="exact")
    ax.plot(cuts, results["estimate"], "o", color=_BLUE, markersize=5, label="cfjax")
    seen = results[results["simulated"] > 0]
    label = "a million simulations"
    ax.plot(seen["threshold"], seen["simulated"], "s", color=_ORANGE, ms=9, mfc="none", label=label)
    ax.set(title="Answer rare counterfactuals", xlabel="threshold t")
    ax.set(ylabel="P(Y₁ > t + 1, Y₀ > t)")
    return results.assign(seed=0)


def main(run: Settings) -> None:
    """Writes `overview.png`, the last panel's `results.csv`, and `settings.json`."""
    with start(run, run.out) as job:
        figure = Figure(figsize=(11, 2.9), dpi=110, layout="constrained")
        axes = figure.subplots(1, 3)
        _fairness(*axes[:2])
        _rare(axes[2]).to_csv(job.folder / "results.csv", index=False)
        for ax, place in zip(axes, ("upper left", "upper left", "lower left"), strict=True):
            ax.spines[["top", "right"]].set_visible(False)
            ax.legend(frameon=False, loc=place, fontsize=9)
        figure.savefig(job.folder / "overview.png")
        output.write_settings(job.folder, run, {})


if __name__ == "__main__":
    flags.run(main, Settings)
