"""Do the error bars cover the exact answer? Gaussian tails, and random multi-world queries.

python -m experiments.calibration
"""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from scipy import stats

import cfjax
from experiments._common import flags, output, plots
from experiments._common.flags import flag
from experiments._common.job import Job, start
from experiments._problems import gaussian

_TAILS = 10.0 ** -np.arange(3, 13, 3)
_VAGUE = 1e-3  # a reference with a larger relative error cannot grade an estimate
SUMMARY = output.Summary(("study",), ("covered", "reliable"))


@dataclasses.dataclass(frozen=True)
class Settings:
    """The flags."""

    models: int = flag(30, "The number of random linear-Gaussian models.", minimum=1)
    queries: int = flag(10, "The number of random queries on each.", minimum=1)
    shapes: int = flag(1, "The shapes of query on each, each with that many queries.", minimum=1)
    method: str = flag("auto", "With learned, each model gets a proposal.", ["auto", "learned"])
    draws: int = flag(10_000, "The draws for each of those queries.", minimum=2)
    noises: tuple[int, ...] = flag((1, 2, 5, 20), "Noises summed in each tail.", minimum=1)
    seed: int = flag(0, "Seeds the models, the queries and the draws.", minimum=0)
    out: str = flag("results/calibration", "The folder to write to.")


def _tails(noises: int) -> gaussian.Problem:
    """P(Y₁ > t + 1, Y₀ > t), where Y is X plus the last of a chain of partial sums."""
    noise = {f"u{i}": dist.Normal() for i in range(noises)} | {"ux": dist.Bernoulli(0.5)}
    inputs = {f"s{i}": [f"s{i - 1}"] * (i > 0) + [f"u{i}"] for i in range(noises)}
    inputs |= {"x": ["ux"], "y": ["x", f"s{noises - 1}"]}
    model = cfjax.SCM(noise, {name: (x, lambda *terms: sum(terms)) for name, x in inputs.items()})
    y, t = cfjax.Var("y"), stats.norm.isf(_TAILS) * noises**0.5
    event = (y.do(x=1) > t + 1) & (y.do(x=0) > t)
    return gaussian.Problem(model, event, 2, lambda: np.array([_TAILS, 0 * _TAILS]))


def _problems(run: Settings) -> Iterator[tuple[str, list[gaussian.Problem]]]:
    """For each model, its study and its problems."""
    for noises in run.noises if run.method == "auto" else ():
        yield "tail", [_tails(noises)]
    rng = np.random.default_rng(run.seed)
    for _ in range(run.models):
        size, worlds = int(rng.integers(3, 7)), int(rng.integers(2, 5))
        yield "random", gaussian.problems(rng, run.queries, size, worlds, run.shapes)


def _ask(key: jax.Array, problem: gaussian.Problem, **options: Any) -> pd.DataFrame:  # noqa: ANN401
    estimate = cfjax.probability(key, problem.model, problem.event, **options)
    (exact, error), (low, high) = problem.reference(), estimate.interval
    noises = sum(not law.is_discrete for law in problem.model.noise.values())
    columns = {"noises": noises, "worlds": problem.worlds, "exact": exact, "exact_error": error}
    for field in ("value", "stderr", "ess", "hit_rate", "method", "reliable", "reason"):
        columns[field] = getattr(estimate, field)
    return pd.DataFrame(columns | {"covered": (low <= exact) & (exact <= high)})


def _solve(run: Settings, job: Job) -> pd.DataFrame:
    models = list(_problems(run))

    def step(index: int) -> pd.DataFrame:
        (study, problems), options = models[index], {}
        if study == "random":
            options = {"num_samples": run.draws, "method": run.method}
        if run.method == "learned":
            key = jax.random.fold_in(jax.random.key(run.seed + 1), index)
            model, worlds = problems[0].model, problems[0].worlds
            options["proposal"] = cfjax.fit_proposal(key, model, worlds=worlds)
        places = itertools.count(sum(len(earlier) for _, earlier in models[:index]))
        keys = (jax.random.fold_in(jax.random.key(run.seed), place) for place in places)
        table = pd.concat(_ask(next(keys), problem, **options) for problem in problems)
        return table.assign(study=study, model=index)[["study", "model", *table]]

    results = job.table(step, ((index,) for index in range(len(models))))
    results = results.eval("error = value / exact - 1")
    return results.assign(vague_reference=results["exact_error"] > _VAGUE * results["exact"])


def _report(results: pd.DataFrame) -> str:
    tails, random = (results[results["study"] == study] for study in ("tail", "random"))
    table = tails.pivot(index="noises", columns="exact", values="error")
    trusted = random[random["reliable"]]
    covered, vague = trusted["covered"], trusted["vague_reference"]
    errors = trusted["error"][~vague].abs()
    every = random["error"][~random["vague_reference"]].abs()
    first = (
        f"Gaussian tails, relative error:\n{table.to_string(float_format='{:+.2%}'.format)}\n"
        f"{tails['reliable'].sum()} of {len(tails)} are reliable.\n\n"
    )
    return (first if len(tails) else "") + (
        f"{len(random)} random queries, with probabilities from {random['exact'].min():.0e} to "
        f"{random['exact'].max():.0e}: {len(trusted)} are reliable.\n"
        f"Their 95% intervals cover the exact answer {covered.mean():.1%} ± {covered.sem():.1%} "
        f"of the time.\nRelative error: median {errors.median():.2%}, largest {errors.max():.2%}. "
        f"This and the plot leave out {vague.sum()} where SciPy's own error is over {_VAGUE:.1%}."
        f"\nWith the flagged ones, the median is {every.median():.2%}, and "
        f"{(every < 0.1).mean():.1%} are within 10%."
    )


def _plot(path: Path, results: pd.DataFrame) -> None:
    figure, (ax,) = plots.panels("Errors in standard errors: 95% should be in the band", 1, 1)
    ax.axhspan(-1.96, 1.96, color="grey", alpha=0.15, linewidth=0)
    labels = results["study"].where(results["reliable"], "flagged")
    for colour, (label, part) in zip(plots.COLOURS, results.groupby(labels), strict=False):
        scores = (part["value"] - part["exact"]) / part["stderr"]
        ax.scatter(part["exact"], scores, s=12, color=colour, label=label)
    ax.set(xscale="log", xlabel="exact probability", ylabel="(estimate − exact) / standard error")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path)


def main(run: Settings) -> None:
    """Writes `results.csv`, `errors.png` and `settings.json`."""
    with start(run, run.out) as job:
        results = _solve(run, job)
        print(f"\n{_report(results)}")
        results.to_csv(job.folder / "results.csv", index=False)
        _plot(job.folder / "errors.png", results[~results["vague_reference"]])
        output.write_settings(job.folder, run, {})


if __name__ == "__main__":
    flags.run(main, Settings)
