"""PCF's true total effect with each generator, on simulated tables.

python -m experiments.generators
"""

import dataclasses
import functools
import importlib.util
import itertools
import warnings
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, SplineTransformer
from tqdm.auto import tqdm

import cfjax
from cfjax.generators.tabular.stages import METHODS
from experiments._baselines import dowhy
from experiments._common import flags, output, plots
from experiments._common.flags import flag
from experiments._common.job import start
from experiments._problems import table_models, tables

_BASELINES = ("shift", "quantile", "gaussian")
_ON_GRAPHS = ("true_order", "true_graph", "true_scm", "dowhy")
_TEST_ROWS = 4_000
SUMMARY = output.Summary(("table", "model", "generator"), ("te", "left", "rmse_ratio"))


@dataclasses.dataclass(frozen=True)
class Settings:
    """The flags."""

    table: tuple[str, ...] = flag(tuple(tables.TABLES), "The tables.", tables.TABLES)
    generator: tuple[str, ...] = flag(
        (*_BASELINES, "auto", "true_order"),
        "The generators. Those named true_ are told that much of a graph table, as is dowhy.",
        ["auto", *_ON_GRAPHS, *METHODS],
    )
    rows: int = flag(None, "Training rows. By default each table's own number.", minimum=100)
    seeds: int = flag(3, "The number of samples of each table.", minimum=1)
    out: str = flag("results/generators", "The folder to write to.")


def _models(codes: tuple[str, ...]) -> dict[str, Pipeline]:
    """A smooth model and a stepped one, since trees magnify small errors in a row."""

    def labelled(frame: pd.DataFrame) -> list[str]:
        return [*frame.select_dtypes(exclude="number"), *codes]

    labels = OneHotEncoder(sparse_output=False, handle_unknown="ignore"), labelled
    splines = SplineTransformer(
        n_knots=4, knots="quantile", extrapolation="linear", handle_missing="zeros"
    )
    return {
        "splines": make_pipeline(make_column_transformer(labels, remainder=splines), RidgeCV()),
        "trees": make_pipeline(
            make_column_transformer(labels, remainder="passthrough"),
            HistGradientBoostingRegressor(max_leaf_nodes=8, early_stopping=False, random_state=0),
        ),
    }


def _score(predictions: np.ndarray, test: tables.Simulated) -> dict[str, float]:
    """From the predictions on every individual's true row in every group."""
    own = predictions[test.a, np.arange(len(test.a))]
    effect = abs(predictions - own).sum(axis=0).mean() / (len(predictions) - 1)
    return {"te": effect, "rmse": np.sqrt(np.mean((own - test.y) ** 2))}


def _settings(method: str, name: str, train: tables.Simulated) -> dict:
    match method:
        case "true_order":
            return {"order": train.order}
        case "true_graph":
            return {"graph": table_models.graph(name)}
        case "true_scm":
            return {"scm": table_models.model(name)}
    return {"method": method}


def _trial(run: Settings, name: str, seed: int) -> Iterator[dict]:
    recipe, rng = tables.TABLES[name], np.random.default_rng(seed)
    train, test = (tables.simulate(recipe, rng, n) for n in (run.rows or recipe.rows, _TEST_ROWS))
    frame = train.observed
    models = {kind: model.fit(frame, train.y) for kind, model in _models(recipe.codes).items()}

    def everywhere(predict: Callable[[pd.DataFrame], np.ndarray]) -> np.ndarray:
        return np.array([predict(world) for world in test.worlds])

    for kind, model in models.items():
        unfair = everywhere(model.predict)
        oracle = np.broadcast_to(np.array(recipe.shares) @ unfair, unfair.shape)
        yield {"model": kind, "generator": "none", **_score(unfair, test)}
        yield {"model": kind, "generator": "oracle", **_score(oracle, test)}
    for method in run.generator:
        if method in _ON_GRAPHS and train.order is None:
            continue
        if method == "dowhy":
            try:
                move = dowhy.fit(frame, table_models.graph(name))
            except NotImplementedError as error:
                tqdm.write(f"On {name}, {error}.")
                continue
            shares = frame["group"].value_counts(normalize=True)
            for kind, model in models.items():
                predict = functools.partial(dowhy.pcf, move, model.predict, shares)
                yield {"model": kind, "generator": method, **_score(everywhere(predict), test)}
            continue
        settings = _settings(method, name, train)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # `auc` records it
            generator = cfjax.CounterfactualGenerator("group", random_state=seed, **settings)
            generator.fit(frame)
        found = {"used": generator.method_, "auc": generator.check_ and generator.check_.auc}
        for kind, model in models.items():
            fair = cfjax.PCF(model, generator=generator).fit(frame)
            score = _score(everywhere(fair.predict), test)
            if method == "auto" and name in tables.AWKWARD:
                truth = _score(np.array([model.predict(w) for w in train.worlds]), train)["te"]
                score["audited"] = (
                    cfjax.audit(model, frame, generator=generator).total_effect / truth
                )
            yield {"model": kind, "generator": method, **score, **found}


def _plot(results: pd.DataFrame) -> plots.Figure:
    figure, axes = plots.panels("The share of the true TE that PCF leaves", 1, 2)
    tables = results["table"].unique().tolist()
    learned = results[~results["generator"].isin(["none", "oracle"])]
    for ax, (kind, runs) in zip(axes, learned.groupby("model"), strict=True):
        groups = runs.groupby("generator", sort=False)
        for place, (generator, part) in enumerate(groups):
            left = part.groupby("table")["left"].agg(["mean", "sem"]).fillna(0)
            heights = left.index.map(tables.index) + 0.7 * ((place + 0.5) / len(groups) - 0.5)
            colour = plots.COLOURS[place % len(plots.COLOURS)]
            ax.errorbar(
                left["mean"],
                heights,
                xerr=left["sem"],
                fmt="o",
                ms=3.5,
                color=colour,
                label=generator,
            )
        ax.set_yticks(range(len(tables)), tables)
        ax.set(title=f"model: {kind}", xlim=(0, None), ylim=(len(tables) - 0.5, -0.5))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center")
    return figure


def main(run: Settings) -> None:
    """Writes `results.csv` and `generators.png`, and prints the means."""
    if "dowhy" in run.generator and not importlib.util.find_spec("dowhy"):
        raise ValueError("--generator=dowhy needs the extra: pip install 'cfjax[peers]'")
    with start(run, run.out) as job:

        def trial(name: str, seed: int) -> pd.DataFrame:
            half = next(title for title, tables in tables.SETS.items() if name in tables)
            names = {"half": half, "table": name, "seed": seed}
            return pd.DataFrame(names | record for record in _trial(run, name, seed))

        results = job.table(trial, itertools.product(run.table, range(run.seeds)))
        keys = ["table", "seed", "model"]
        for reference, metric, ratio in (("none", "te", "left"), ("oracle", "rmse", "rmse_ratio")):
            base = results[results["generator"] == reference].set_index(keys)[metric]
            results[ratio] = results[metric] / results.join(base.rename("base"), on=keys)["base"]
        results.to_csv(job.folder / "results.csv", index=False)
        output.write_settings(job.folder, run, {})
        _plot(results).savefig(job.folder / "generators.png")
        shown = results[results["generator"] != "oracle"]
        print(
            output.summary(
                shown, ["half", "table", "model", "generator"], ["te", "left", "rmse_ratio"]
            )
        )
        print("left: the TE over the unfair model's. rmse_ratio: the RMSE over oracle PCF's.")
        for name, runs in results[results["generator"] == "auto"].groupby("table", sort=False):
            print(f"On {name}, auto chose {', '.join(runs['used'].unique())}.")
            if name in tables.AWKWARD:
                low, high = runs["audited"].agg(["min", "max"])
                print(f"  The audit gave {low:.2f} to {high:.2f} times the true TE.")


if __name__ == "__main__":
    flags.run(main, Settings)
