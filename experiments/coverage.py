"""Does the audit's 95% interval cover the true total effect? Small simulated tables.

python -m experiments.coverage
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

import cfjax
from cfjax.fairness.auditing.effect import Effect
from cfjax.fairness.auditing.measures import Population
from cfjax.fairness.auditing.subject import Subject
from cfjax.fairness.models import Outputs
from cfjax.fairness.worlds import Table
from cfjax.generators.tabular.estimator import seed_of
from experiments._common import flags, output
from experiments._common.flags import flag
from experiments._common.job import Job, start

SUMMARY = output.Summary(("design",), ("covered", "width"))
_POPULATION = 400_000


class Design(NamedTuple):
    """A kind of table, and a model to audit on it.

    Attributes:
        columns: From the rows' groups, six columns of normal noise and a column `z`, the others.
        model: From rows to predictions.
        shares: The groups' chances.
        confounding: How far apart the groups' `z` lies. If not 0, `z` is an unaffected column.
    """

    columns: Callable[..., dict[str, np.ndarray]]
    model: Callable[[pd.DataFrame], pd.Series]
    shares: tuple[float, ...] = (0.5, 0.5)
    confounding: float = 0.0


def _shift(size: float) -> Callable[..., dict[str, np.ndarray]]:
    return lambda a, u, z: {"x": size * a + u[0], "w": 0.5 * u[0] + u[1]}


DESIGNS = {
    "none": Design(_shift(0), lambda rows: rows["x"]),
    "shift": Design(_shift(0.25), lambda rows: rows["x"]),
    "large": Design(_shift(1.5), lambda rows: rows["x"] + rows["w"] + rows["a"], (0.7, 0.3)),
    "classifier": Design(
        lambda a, u, z: {"x": a + u[0], "w": 0.5 * a + 0.5 * u[0] + u[1], "v": u[2]},
        lambda rows: special.expit(rows["x"] + 0.5 * rows["w"] + 0.5 * rows["v"] - 0.6),
    ),
    "spread": Design(lambda a, u, z: {"x": 0.2 * a + (1 + 0.25 * a) * u[0]}, lambda r: r["x"]),
    "skewed": Design(lambda a, u, z: {"x": np.exp(0.2 * a + 0.5 * u[0])}, lambda r: r["x"]),
    "unaffected": Design(
        lambda a, u, z: {"x": 0.25 * a + 0.7 * z + u[0], "z": z},
        lambda rows: rows["x"] + rows["z"],
        confounding=0.8,
    ),
    "three_groups": Design(_shift(0.25), lambda rows: rows["x"], (0.55, 0.3, 0.15)),
    "rounded": Design(
        lambda a, u, z: {"x": np.round(2.5 * a + 10 * u[0]), "w": u[1]}, lambda r: r["x"] / 10
    ),
    "steps": Design(
        lambda a, u, z: {"x": 0.67 * a + u[0]} | {f"w{i}": u[i] for i in range(1, 6)},
        lambda rows: 1.0 * (rows.drop(columns="a") > 0.3).sum(axis=1),
    ),
    "flag": Design(lambda a, u, z: {"x": u[0] + 0.65 * a > 0.3, "w": u[1]}, lambda r: 1.0 * r["x"]),
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The flags."""

    designs: tuple[str, ...] = flag(
        tuple(DESIGNS)[:-1], "The kinds of table. flag trains networks, and is slow.", DESIGNS
    )
    tables: int = flag(20, "The number of tables of each kind.", minimum=1)
    rows: int = flag(400, "The rows in each.", minimum=100)
    seed: int = flag(0, "Seeds the tables and the audits.", minimum=0)
    out: str = flag("results/coverage", "The folder to write to.")


def simulate(rng: np.random.Generator, design: Design, rows: int) -> list[pd.DataFrame]:
    """A table, and then the same individuals in each group."""
    a, u = rng.choice(len(design.shares), rows, p=design.shares), rng.normal(size=(6, rows))
    z = design.confounding * a + rng.normal(size=rows)
    groups = [a, *(np.full(rows, group) for group in range(len(design.shares)))]
    return [pd.DataFrame({"a": group, **design.columns(group, u, z)}) for group in groups]


@functools.cache
def _true_effect(name: str) -> float:
    design = DESIGNS[name]
    table, *worlds = simulate(np.random.default_rng(0), design, _POPULATION)
    changes = np.array([abs(design.model(world) - design.model(table)) for world in worlds])
    shares = np.array(design.shares)
    return float(np.mean(shares @ changes / (1 - shares[table["a"]])))


def measure(design: Design, frame: pd.DataFrame, random_state: int) -> dict[str, object]:
    """What `audit` reports of the total effect, without the work for its other figures."""
    unaffected = ["z"] if design.confounding else []
    generator = cfjax.CounterfactualGenerator("a", unaffected=unaffected, random_state=random_state)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        fitted = generator.fit(frame)._fitted
    model = Subject.on(Outputs.of(design.model, frame), frame)
    rows = Population.of(fitted, Table.read(fitted, frame))
    effect = Effect.measure(seed_of(random_state), model, rows, generator, fitted, fresh=True)
    value, (low, high) = effect.answer(0)
    figures = {"effect": value, "low": low, "high": high, "lower_bound": effect.least(0)}
    return {"method": generator.method_, **figures}


def _solve(run: Settings, job: Job) -> pd.DataFrame:
    def step(name: str, index: int) -> pd.DataFrame:
        rng = np.random.default_rng([run.seed, list(DESIGNS).index(name), index])
        frame = simulate(rng, DESIGNS[name], run.rows)[0]
        found = measure(DESIGNS[name], frame, int(rng.integers(2**30)))
        return pd.DataFrame([{"design": name, "seed": index, "truth": _true_effect(name), **found}])

    results = job.table(step, ((name, i) for name in run.designs for i in range(run.tables)))
    return results.assign(
        covered=results.eval("low <= truth <= high"), width=results.eval("high - low")
    )


def _report(results: pd.DataFrame) -> str:
    table = results.groupby("design", sort=False).agg(
        truth=("truth", "mean"),
        effect=("effect", "mean"),
        spread=("effect", "std"),
        width=("width", "median"),
        covered=("covered", "mean"),
    )
    covered, valid = results["covered"], results.eval("lower_bound <= truth")
    return (
        f"{table.to_string(float_format='{:.3f}'.format)}\n\n"
        f"The interval covers the truth in {covered.sum()} of {len(results)} tables "
        f"({covered.mean():.1%} ± {covered.sem():.1%}), and the lower bound holds in {valid.sum()}."
    )


def main(run: Settings) -> None:
    """Writes `results.csv` and `settings.json`."""
    with start(run, run.out) as job:
        results = _solve(run, job)
        print(f"\n{_report(results)}")
        results.to_csv(job.folder / "results.csv", index=False)
        output.write_settings(job.folder, run, {})


if __name__ == "__main__":
    flags.run(main, Settings)
