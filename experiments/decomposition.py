"""Do the intervals of the gap's direct, indirect and spurious parts cover the true ones?

python -m experiments.decomposition
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from cfjax.fairness.auditing import decomposition, recorded
from cfjax.fairness.auditing.measures import Population
from cfjax.fairness.auditing.subject import Subject
from cfjax.fairness.models import Outputs
from cfjax.fairness.worlds import Table
from cfjax.generators.tabular.fitted import Fitted
from cfjax.tables.schema import Schema
from experiments._common import flags, output
from experiments._common.flags import flag
from experiments._common.job import start

SUMMARY = output.Summary(("design", "source", "part"), ("covered", "error"))
_POPULATION = 1_000_000


class Design(NamedTuple):
    """Equations for the group's logit given z and v, for w, and for the mean score.

    The first two columns are unaffected, and `u` is w's noise.
    """

    logit: Callable
    mediator: Callable
    score: Callable
    decides: bool = False  # whether the score is the chance of a decision


DESIGNS = {
    "linear": Design(
        lambda z, v: 0.8 * z - 0.5 * v,
        lambda a, z, v, u: 0.7 * a + 0.5 * z + u,
        lambda a, z, v, w: 0.5 * a + w + 0.8 * z - 0.4 * v,
    ),
    "curved": Design(
        lambda z, v: np.sin(2 * z) + 0.6 * z * v - 0.3,
        lambda a, z, v, u: a * (0.5 + v) + np.tanh(2 * z) + u,
        lambda a, z, v, w: 0.4 * a * w + np.sin(w) + 0.5 * w + np.cos(2 * z) + z * v,
    ),
    "counts": Design(
        lambda z, v: 0.6 * v - 0.6 * z,
        lambda a, z, v, u: np.floor(np.exp(0.5 * a + 0.2 * z + 0.8 * u)),
        lambda a, z, v, w: special.expit(0.4 * a + np.log1p(w) - 0.8 * z + 0.3 * v - 1),
        decides=True,
    ),
    "minority": Design(
        lambda z, v: 0.7 * z - 3,
        lambda a, z, v, u: 1.0 * (0.8 * a + 0.4 * v + u > 0.5),
        lambda a, z, v, w: special.expit(1.2 * w - 0.5 * a + 0.7 * z),
        decides=True,
    ),
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The flags."""

    designs: tuple[str, ...] = flag(tuple(DESIGNS), "The kinds of table.", DESIGNS)
    tables: int = flag(25, "The number of tables of each kind.", minimum=1)
    rows: int = flag(2000, "The rows in each.", minimum=500)
    out: str = flag("results/decomposition", "The folder to write to.")


def simulate(
    rng: np.random.Generator, design: Design, rows: int
) -> tuple[pd.DataFrame, np.ndarray]:
    """A table, and its mediator's noise."""
    z, u, v = *rng.normal(size=(2, rows)), 1.0 * (rng.random(rows) < 0.4)
    a = 1 * (rng.random(rows) < special.expit(design.logit(z, v)))
    return pd.DataFrame({"a": a, "z": z, "v": v, "w": design.mediator(a, z, v, u)}), u


@functools.cache
def true_parts(name: str) -> dict[str, float]:
    """Those of group 1's gap to group 0."""
    design = DESIGNS[name]
    frame, u = simulate(np.random.default_rng(0), design, _POPULATION)
    (a, z, v, w), first = frame.to_numpy().T, frame["a"].to_numpy() == 0
    own = design.score(a, z, v, w)
    gap = own[~first].mean() - own[first].mean()
    direct = (design.score(1, z, v, w) - own)[first].mean()
    both = (design.score(1, z, v, design.mediator(1, z, v, u)) - own)[first].mean()
    return dict(zip(decomposition.PARTS, (gap, direct, both - direct, gap - both), strict=True))


def measure(model: object, frame: pd.DataFrame, seed: int) -> pd.Series:
    """What `audit` reports of the parts, without the work for its other figures."""
    schema = Schema.infer(frame, ["a"], ["z", "v"])
    rows = schema.read(frame)
    fitted = Fitted.start(seed, schema, rows, np.bincount(rows.a))
    population = Population.of(fitted, Table(frame, rows))
    if isinstance(model, np.ndarray):
        subject = Subject.on(recorded.outputs(model), frame)
        subject = recorded.StandIn.learn(seed, subject, fitted, population)
    else:
        subject = Subject.on(Outputs.of(model, frame), frame)
    observed, reference = subject.observed(subject(frame)), schema.groups.named(0)
    return decomposition.decompose(seed, subject, fitted, population, observed, reference)[0].iloc[
        0
    ]


def main(run: Settings) -> None:
    """Writes `results.csv` and `settings.json`."""

    def step(name: str, seed: int) -> pd.DataFrame:
        design, rng = DESIGNS[name], np.random.default_rng([1 + seed, list(DESIGNS).index(name)])
        frame, records = simulate(rng, design, run.rows)[0], []

        def model(rows: pd.DataFrame) -> np.ndarray:
            return design.score(*rows.to_numpy().T)

        noisy = model(frame) + rng.normal(size=run.rows)
        noisy = rng.random(run.rows) < model(frame) if design.decides else noisy
        for source, subject in {"model": model, "records": noisy}.items():
            found = measure(subject, frame, seed)
            for part, truth in true_parts(name).items():
                covered = found[f"{part}_low"] - 1e-9 <= truth <= found[f"{part}_high"] + 1e-9
                figures = truth, found[part] - truth, found[f"{part}_stderr"], covered
                records.append((name, source, part, seed, *figures))
        columns = "design", "source", "part", "seed", "truth", "error", "stderr", "covered"
        return pd.DataFrame(records, columns=columns)

    with start(run, run.out) as job:
        results = job.table(step, ((name, i) for name in run.designs for i in range(run.tables)))
        results.to_csv(job.folder / "results.csv", index=False)
        output.write_settings(job.folder, run, {})
        table = results.groupby(list(SUMMARY.by), sort=False).agg(
            truth=("truth", "mean"),
            bias=("error", "mean"),
            spread=("error", "std"),
            stderr=("stderr", "mean"),
            covered=("covered", "mean"),
        )
        print(table.to_string(float_format="{:.3f}".format))
        for (source, part), covered in results.groupby(["source", "part"], sort=False)["covered"]:
            print(f"From the {source}, {part}: covered in {covered.sum()} of {len(covered)}.")


if __name__ == "__main__":
    flags.run(main, Settings)
