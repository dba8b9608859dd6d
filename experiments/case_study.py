"""Fair models of a real table, with their errors and effects, and an audit page.

python -m experiments.case_study --table=law
"""

import dataclasses
from collections.abc import Iterator

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import train_test_split

import cfjax
from cfjax.tables.rules import draw
from experiments._baselines import kusner
from experiments._common import flags, output
from experiments._common.flags import flag
from experiments._common.job import Tables, start

_GRADED_ROWS = 3_000
SUMMARY = output.Summary(("method",), ("error", "te"))


@dataclasses.dataclass(frozen=True)
class Settings:
    """The flags."""

    table: str = flag("law", "The table.", ["law", "adult"])
    seeds: int = flag(5, "The number of random 80/20 splits.", minimum=1)
    out: str = flag(None, "The folder to write to. By default results/case_study/<table>.")


def _trial(table: str, seed: int) -> Iterator[tuple]:
    """Gives the unfair model's audit arguments, and then each method's name, error and effect."""
    estimator: BaseEstimator
    if table == "law":
        frame = cfjax.datasets.law().drop(columns="first_pf")
        y, sensitive, unaffected = frame.pop("zfya"), ["race", "sex"], []
        order, estimator = ["ugpa", "lsat"], LinearRegression()
    else:
        frame = cfjax.datasets.adult()
        y, sensitive = frame.pop("income") == ">50K", ["sex"]
        unaffected = ["age", "race", "native_country"]
        order = ["education_num", "education", "marital_status", "relationship", "workclass"]
        order += ["occupation", "hours_per_week", "capital_gain", "capital_loss", "fnlwgt"]
        estimator = HistGradientBoostingClassifier(random_state=seed)
    train, test, y_train, y_test = train_test_split(frame, y, test_size=0.2, random_state=seed)
    generator = cfjax.CounterfactualGenerator(sensitive, unaffected=unaffected, random_state=seed)
    grader = clone(generator).set_params(order=order).fit(train)
    generator.fit(train)

    def predictor(model: BaseEstimator) -> kusner.Predictor:
        return model.predict if table == "law" else lambda rows: model.predict_proba(rows)[:, 1]

    if table == "law":
        methods = kusner.fit(train, y_train)
    else:
        unaware = clone(estimator).fit(train.drop(columns="sex"), y_train)
        methods = {
            "Full": predictor(clone(estimator).fit(train, y_train)),
            "Unaware": lambda rows: predictor(unaware)(rows.drop(columns="sex")),
            "CDA": predictor(cfjax.CDA(estimator, generator=generator).fit(train, y_train)),
        }
    for method in (cfjax.CFE, cfjax.CFR):
        methods[method.__name__] = predictor(
            method(estimator, generator=generator).fit(train, y_train)
        )
    for name, base in (("PCF", "Full"), ("PCF-CRM", "CDA")):
        if base in methods:
            methods[name] = cfjax.PCF(methods[base], generator=generator).fit(train).predict

    yield methods["Full"], test, y_test, generator
    graded = test[:_GRADED_ROWS]
    moved = _moved(np.random.default_rng(seed), grader, graded)
    for name, predict in methods.items():
        own = predict(test)
        error = (
            np.sqrt(np.mean((own - y_test) ** 2))
            if table == "law"
            else np.mean((own > 0.5) != y_test)
        )
        yield name, error, np.mean(abs(predict(moved) - own[:_GRADED_ROWS]))


def _moved(
    rng: np.random.Generator, grader: cfjax.CounterfactualGenerator, rows: pd.DataFrame
) -> pd.DataFrame:
    """Each row in one of its other groups, drawn in proportion to their sizes."""
    worlds = [grader.counterfactual(rows, to=group) for group in grader.groups_]
    others = np.array(
        [(world[grader.sensitive] != rows[grader.sensitive]).any(axis=1) for world in worlds]
    )
    chosen = draw(others.T * np.sum(~others, axis=1), rng.random(len(rows)))
    return pd.concat(world[chosen == g] for g, world in enumerate(worlds)).loc[rows.index]


def main(run: Settings) -> None:
    """Writes `results.csv` and the first split's `audit.html`, and prints the means."""
    with start(run, run.out or f"results/case_study/{run.table}") as job:

        def split(seed: int) -> Tables:
            (model, test, y_test, generator), *scores = _trial(run.table, seed)
            records = [(seed, *score) for score in scores]
            tables = {"results": pd.DataFrame(records, columns=["seed", "method", "error", "te"])}
            if seed == 0:
                report = cfjax.audit(model, test, y_test, generator=generator)
                report.to_html(page)
                tables["audit"] = pd.DataFrame(
                    [(str(report), page.read_bytes())], columns=["text", "html"]
                )
            return tables

        page = job.folder / "audit.html"
        tables = job.tables(split, ((seed,) for seed in range(run.seeds)))
        results, (report, html) = tables["results"], tables["audit"].iloc[0]
        page.write_bytes(html)
        results.to_csv(job.folder / "results.csv", index=False)
        output.write_settings(job.folder, run, {})
        print(report, output.summary(results, ["method"], ["error", "te"]), sep="\n\n")
        print("te is graded by a triangular flow in a plausible order, which no method used.")
        if run.table == "law":
            print("Published errors:", ", ".join(f"{k} {v}" for k, v in kusner.PUBLISHED.items()))


if __name__ == "__main__":
    flags.run(main, Settings)
