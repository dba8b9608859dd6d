"""Exogenous Matching, its baselines and our proposal: hit rates, and errors against a reference.

python -m experiments.exom --scm=simpson_nlin --worlds=3 --method=exom_maf,cfjax
"""

import dataclasses
import functools
import itertools
import time
from collections.abc import Iterator
from typing import get_args

import jax
import numpy as np
import pandas as pd

import cfjax
from cfjax import exom
from cfjax.exom.paper.conditioner import Reduction
from cfjax.exom.paper.masks import Mask
from cfjax.inference.statistics.estimate import Z95
from cfjax.scm import Box
from experiments._baselines import reference
from experiments._baselines.reference import Estimates
from experiments._common import flags, output
from experiments._common.flags import flag
from experiments._common.job import Tables, start
from experiments._studies import exom_plots, proposals
from experiments._studies.proposals import FAILURE, TOLERANCE, Run

_WRONG = 4  # standard errors
SUMMARY = output.Summary(
    ("scm", "worlds", "mask", "reduction", "method"), ("esp", "fr", "ess", "ratio", "coverage")
)


@dataclasses.dataclass(frozen=True)
class Settings:
    """The flags."""

    scm: tuple[str, ...] = flag(("simpson_nlin",), "The models.", cfjax.scm.BENCHMARKS)
    worlds: tuple[int, ...] = flag((3,), "The numbers of worlds.", minimum=1)
    method: tuple[str, ...] = flag(
        ("cfjax",), "The methods.", ["rs", *proposals.PUBLISHED, "cfjax"]
    )
    mask: tuple[str, ...] = flag(("mb1",), "The published networks' masks.", get_args(Mask))
    reduction: tuple[str, ...] = flag(("attn",), "How they pool the worlds.", get_args(Reduction))
    steps: int | None = flag(None, "Training steps, in place of each method's own.", minimum=1)
    minutes: float = flag(10.0, "The most that ceis and nis may train for.", minimum=0.01)
    seeds: int = flag(1, "The number of runs of each method.", minimum=1)
    events: int = flag(1024, "The number of events.", minimum=2)
    draws: int = flag(1000, "A proposal's draws for each event.", minimum=2)
    rs_draws: int = flag(10**6, "The draws for rs, and to check the reference.", minimum=2)
    reference_draws: int = flag(2**14, "The reference's draws for each event.", minimum=2)
    out: str = flag("results/exom", "The folder to write to.")


def _runs(settings: Settings, scm: str, worlds: int) -> Iterator[Run]:
    for method, seed in itertools.product(settings.method, range(settings.seeds)):
        published = method in proposals.PUBLISHED
        for variant in itertools.product(settings.mask, settings.reduction) if published else [()]:
            yield Run(scm, worlds, method, seed, *variant)


def _measure(settings: Settings, run: Run, boxes: Box) -> tuple[Estimates, dict, list[dict]]:
    """The estimates, what they cost, and the convergence."""
    train_key, key = jax.random.split(jax.random.fold_in(jax.random.key(1), run.seed))
    model, start = cfjax.scm.benchmark(run.scm), time.perf_counter()
    if run.method == "rs":
        found = reference.rejection(key, model, boxes, settings.rs_draws)
        cost = {"train_seconds": 0.0, "answer_seconds": time.perf_counter() - start}
        return found, cost | {"steps": 0, "draws": settings.rs_draws}, []
    watcher = proposals.Watcher(model, boxes)
    process, budget = exom.Bernoulli(run.worlds), (settings.steps, settings.minutes)
    proposal = proposals.train(train_key, run, model, process, *budget, watcher)
    cost = {"train_seconds": time.perf_counter() - start - watcher.seconds}
    watcher(watcher.steps, proposal, last=True)
    found, cost["answer_seconds"] = proposals.answer(
        key, run, model, proposal, boxes, settings.draws
    )
    return found, cost | {"steps": watcher.steps, "draws": settings.draws}, watcher.history


def grade(events: pd.DataFrame) -> dict[str, float]:
    """The paper's three metrics, and five of accuracy. An event with no hit has no interval."""
    failed, known = events["hit_rate"] <= FAILURE, events[events["reference"] > 0]
    ratios, errors = known["value"] / known["reference"], known["value"] - known["reference"]
    stderrs = np.hypot(known["stderr"], known["reference_stderr"])
    covered = errors.abs() <= Z95 * stderrs
    return {
        "esp": events["hit_rate"].mean(),
        "fr": failed.mean(),
        "ess": events["ess"][~failed].mean() if not failed.all() else 0.0,
        "ratio": ratios.median(),
        "rel_error": (ratios - 1).abs().median(),
        "coverage": (covered & (known["hit_rate"] > 0)).mean(),
        "reliable": events["reliable"].mean(),
        "wrong": (known["reliable"] & (errors.abs() > _WRONG * stderrs)).mean(),
    }


def _prepare(settings: Settings, scm: str, worlds: int) -> tuple[Box, dict, dict]:
    """The events that every method gets, their reference, and how good that is."""
    keys, process = jax.random.split(jax.random.key(0), 3), exom.Bernoulli(worlds)
    boxes = exom.sample_boxes(
        keys[0], cfjax.scm.benchmark(scm), process, settings.events, TOLERANCE
    )
    boxes = jax.device_get(boxes)
    values, errors = reference.reference(keys[1], scm, boxes, settings.reference_draws)
    scores = reference.check(keys[2], scm, boxes, settings.reference_draws, settings.rs_draws)
    quality = {
        "median_error": np.median(errors[values > 0] / values[values > 0]),
        "not_found": np.count_nonzero(~(values > 0)),
        "checked": len(scores),
        "agree": np.count_nonzero(abs(scores) < Z95),
        "worst_z": abs(scores).max(initial=0),
    }
    return boxes, {"reference": values, "reference_stderr": errors}, quality


def _show(table: pd.DataFrame) -> str:
    return table.to_string(index=False, float_format="{:.4g}".format)


def main(settings: Settings) -> None:
    """Writes `results.csv`, the tables behind it, the plots and `settings.json`."""
    prepare = functools.cache(functools.partial(_prepare, settings))

    def step(run: Run) -> Tables:
        boxes, reference, quality = prepare(run.scm, run.worlds)
        (found, cost, history), name = _measure(settings, run, boxes), run._asdict()
        events = pd.DataFrame(name | found._asdict() | reference).rename_axis("event")
        first = {field: name[field] for field in Run._fields[:4]}
        tables = {
            "results": pd.DataFrame([first | grade(events) | cost | name]),
            "reference": pd.DataFrame([{"scm": run.scm, "worlds": run.worlds} | quality]),
            "events": events.reset_index(),
        }
        print(_show(tables["results"]), flush=True)
        return tables | ({"convergence": pd.DataFrame(history).assign(**name)} if history else {})

    with start(settings, settings.out) as job:
        cases = itertools.product(settings.scm, settings.worlds)
        tables = job.tables(step, ((run,) for case in cases for run in _runs(settings, *case)))
        tables["reference"] = tables["reference"].drop_duplicates(["scm", "worlds"])
        print(f"\nThe references, checked by rejection sampling:\n{_show(tables['reference'])}")
        print(f"\nThe results, over {settings.events} events:\n{_show(tables['results'])}")
        curves = tables.get("convergence", pd.DataFrame())
        tables["convergence"] = curves.reindex(columns=[*Run._fields, "steps", "ll", "esp", "fr"])
        for stem, table in tables.items():
            table.to_csv(job.folder / f"{stem}.csv", index=False)
        exom_plots.draw(job.folder, tables["results"], tables["events"], tables["convergence"])
        output.write_settings(job.folder, settings, {})


if __name__ == "__main__":
    flags.run(main, Settings)
