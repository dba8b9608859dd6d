"""`Repair` beside PCF and the methods for group parity, by true total effect and error.

python -m experiments.repair
"""

import dataclasses
import importlib.util
import itertools
import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import cfjax
from experiments._baselines import parity
from experiments._common import flags, output
from experiments._common.flags import flag
from experiments._common.job import start
from experiments._problems import discrete, tables

TASKS = "regression", "classification"
SUMMARY = output.Summary(("task", "table", "method"), ("te", "rmse"))


@dataclasses.dataclass(frozen=True)
class Settings:
    """The flags."""

    table: tuple[str, ...] = flag(tuple(discrete.HELD_OUT), "The tables.", discrete.TABLES)
    task: tuple[str, ...] = flag(TASKS, "classification cuts the label at its median.", TASKS)
    share: float = flag(0.2, "max_effect, as a share of the model's true total effect.", minimum=0)
    rows: int = flag(None, "Training rows. By default each table's own number.", minimum=100)
    test_rows: int = flag(10_000, "The individuals on whom the truth is measured.", minimum=100)
    seeds: int = flag(3, "The number of samples of each table.", minimum=1)
    out: str = flag("results/repair", "The folder to write to.")


def _effect(values: np.ndarray, a: np.ndarray) -> float:
    """From each individual's value in every group. Other groups count by their sizes."""
    shares = np.bincount(a) / len(a)
    return float(np.mean(shares @ abs(values - values[a, np.arange(len(a))]) / (1 - shares[a])))


def _score(values: np.ndarray, test: tables.Simulated, y: np.ndarray, decides: bool) -> dict:
    """For a classifier, values that `decides` are chances of the decision, and others are cut."""
    a, rows = test.a, np.arange(len(test.a))

    def gap(own: np.ndarray, among: np.ndarray | slice = np.s_[:]) -> float:
        return float(np.ptp(pd.Series(own[among]).groupby(a[among]).mean()))

    found = {"te": _effect(values, a), "rmse": np.sqrt(np.mean((values[a, rows] - y) ** 2))}
    if y.dtype != bool:
        return found | {"gap": gap(values[a, rows])}
    chosen = values if decides else 1.0 * (values > 0.5)
    own = chosen[a, rows]
    return found | {
        "flip_rate": _effect(chosen, a),
        "wrong": np.mean(abs(own - y)),
        "gap": gap(own),
        "odds_gap": max(gap(own, y), gap(own, ~y)),
    }


def _trial(run: Settings, task: str, name: str, seed: int) -> Iterator[dict]:
    recipe, rng = discrete.TABLES[name], np.random.default_rng(seed)
    train, test = (
        tables.simulate(recipe, rng, n) for n in (run.rows or recipe.rows, run.test_rows)
    )
    frame, classifies = train.observed, task == "classification"
    y, truth = (x.y > np.median(train.y) if classifies else x.y for x in (train, test))
    labels = OneHotEncoder(sparse_output=False), make_column_selector(dtype_exclude="number")
    kind = HistGradientBoostingClassifier if classifies else HistGradientBoostingRegressor
    trees = kind(max_iter=60, max_leaf_nodes=8, early_stopping=False, random_state=0)
    model = make_pipeline(make_column_transformer(labels, remainder="passthrough"), trees)

    def numbers(fitted: cfjax.PCF | cfjax.Repair) -> parity.Predictor:
        return (lambda rows: fitted.predict_proba(rows)[:, 1]) if classifies else fitted.predict

    def everywhere(predict: parity.Predictor) -> np.ndarray:
        return np.array([predict(world) for world in test.worlds])

    values = {"model": everywhere(numbers(model.fit(frame, y)))}
    limit = run.share * _effect(values["model"], test.a)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # the truth will tell
        generator = cfjax.CounterfactualGenerator("group", random_state=seed).fit(frame)
    values["PCF"] = pcf = everywhere(numbers(cfjax.PCF(model, generator=generator).fit(frame)))
    claims = {}
    for method, unaware in {"Repair": False, "Repair, unaware": True}.items():
        fair = cfjax.Repair(
            model, max_effect=limit, generator=generator, unaware=unaware, random_state=seed
        )
        values[method], claims[method] = everywhere(numbers(fair.fit(frame))), fair.effect_
    # This one is told the truth, so that it has exactly the repair's effect.
    kept = min(_effect(values["Repair"], test.a) / _effect(pcf, test.a), 1)
    values["PCF, shrunk"] = pcf.mean() + kept * (pcf - pcf.mean())
    values["quantiles"] = everywhere(parity.quantiles(numbers(model), frame))
    drawn = parity.fairlearn(model, frame, 1 * y) if classifies else {}
    for method, own in (values | {name: everywhere(f) for name, f in drawn.items()}).items():
        score = _score(own, test, truth, method in drawn)
        yield {"method": method, "limit": limit, "claimed": claims.get(method), **score}


def main(run: Settings) -> None:
    """Writes `results.csv` and `settings.json`, and prints the means."""
    if "classification" in run.task and not importlib.util.find_spec("fairlearn"):
        raise ValueError("--task=classification needs Fairlearn: pip install fairlearn")
    with start(run, run.out) as job:

        def trial(task: str, name: str, seed: int) -> pd.DataFrame:
            names = {"task": task, "table": name, "seed": seed}
            return pd.DataFrame(names | record for record in _trial(run, task, name, seed))

        results = job.table(trial, itertools.product(run.task, run.table, range(run.seeds)))
        results["te_over_limit"] = results["te"] / results["limit"]
        results.to_csv(job.folder / "results.csv", index=False)
        output.write_settings(job.folder, run, {})
        for task, runs in results.groupby("task", sort=False):
            figures = runs.dropna(axis=1).filter(
                ["te_over_limit", "rmse", "flip_rate", "wrong", "gap", "odds_gap"]
            )
            print(f"\n{task}\n{output.summary(runs, ['table', 'method'], list(figures))}")
            means = figures.groupby(runs["method"], sort=False).mean()
            print(f"\nOver all the tables:\n{means.to_string(float_format='{:.3f}'.format)}")
        print("gap: the range of the groups' mean predictions, or of their selection rates.")
        print("odds_gap: the greater range of their true and of their false positive rates.")


if __name__ == "__main__":
    flags.run(main, Settings)
