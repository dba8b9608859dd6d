"""Long processes: how long an answer takes, and whether its interval covers the exact one.

python -m experiments.processes --part=speed
"""

import dataclasses
import functools
import time
from collections.abc import Callable

import jax
import pandas as pd

import cfjax
from experiments._common import flags, output, resources
from experiments._common.flags import flag
from experiments._common.job import start
from experiments._problems import networks, processes
from experiments._problems.processes import Question

SUMMARY = output.Summary(("part", "problem", "steps"), ("covered", "reliable", "seconds"))
_DRAWS = 2**15  # for the cost of a draw, and for coverage


def _network(coupling: networks.Coupling, seed: int, steps: int) -> Question:
    return Question(*networks.question(seed, coupling))


# Each has its usual number of steps. Sampling is forced on the last three, which are discrete.
_PROBLEMS: dict[str, tuple[Callable[[int, int], Question], int]] = {
    "linear": (processes.hidden_state, 100),
    "nonlinear": (functools.partial(processes.hidden_state, linear=False), 100),
    "epidemic": (processes.epidemic, 30),
    "outbreak": (processes.outbreak, 30),
    "rare": (processes.far_walk, 50),
    "two_tails": (functools.partial(processes.far_walk, both_sides=True), 50),
    "decisions": (processes.decisions, 20),
    "gumbel_network": (functools.partial(_network, "gumbel"), 0),
    "ordered_network": (functools.partial(_network, "ordered"), 0),
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The flags."""

    part: str = flag("coverage", "What to measure.", ["coverage", "speed"])
    problem: tuple[str, ...] = flag(tuple(_PROBLEMS), "The problems.", tuple(_PROBLEMS))
    models: int = flag(100, "For coverage, the random models of each.", minimum=1)
    seed: int = flag(0, "That of the first model.", minimum=0)
    out: str = flag("results/processes", "The folder to write to.")


def _ask(question: Question, seed: int, draws: int | None = None) -> dict:
    """With a number of draws, it samples."""
    is_event, began = isinstance(question.target, cfjax.scm.Event), time.perf_counter()
    ask: Callable[..., cfjax.Estimate] = cfjax.probability if is_event else cfjax.expectation
    found = ask(
        jax.random.key(seed),
        *question[:3],
        num_samples=draws,
        method="sequential" if draws else "auto",
    )
    (low, high), seconds = found.interval, time.perf_counter() - began
    record = {x: getattr(found, x) for x in ("value", "stderr", "method", "reliable")}
    record |= {"exact": question.answer, "covered": low <= question.answer <= high}
    return record | {"stderr_in_sd": found.stderr / question.deviation, "seconds": seconds}


def _speed(name: str, seed: int) -> dict:
    """A first answer; and then the cost of a draw, for a path ten times as long too."""
    make, steps = _PROBLEMS[name]
    record = _ask(make(seed, steps), seed)
    if name not in ("rare", "two_tails"):  # whose draws depend on how rare the event is
        for column, length in (("draw_us", steps), ("long_draw_us", 10 * steps)):
            question = make(seed, length)
            seconds = min(_ask(question, seed, _DRAWS)["seconds"] for _ in range(3))
            record[column] = 1e6 * seconds / _DRAWS
    return record


def main(run: Settings) -> None:
    """Writes `results.csv`, and prints it or its summary."""

    def speed(name: str) -> pd.DataFrame:
        return pd.DataFrame([resources.apart(_speed, name, run.seed)]).assign(problem=name)

    def coverage(name: str) -> pd.DataFrame:
        (make, steps), seeds = _PROBLEMS[name], range(run.seed, run.seed + run.models)
        return pd.DataFrame(_ask(make(x, steps), x, _DRAWS) for x in seeds).assign(problem=name)

    # The epidemic has no exact answer, and a network no steps.
    left_out = "network" if run.part == "speed" else "epidemic"
    if not (names := [(name,) for name in run.problem if left_out not in name]):
        raise ValueError(f"--part={run.part} leaves out {', '.join(run.problem)}")
    with start(run, run.out) as job:
        results = job.table(speed if run.part == "speed" else coverage, names)
        results = results.assign(part=run.part, steps=[_PROBLEMS[x][1] for x in results["problem"]])
        results.to_csv(job.folder / "results.csv", index=False)
        output.write_settings(job.folder, run, {})
        if run.part == "coverage":
            trusted = results["covered"].where(results["reliable"]).astype(float)
            share = f"{trusted.mean():.1%} ± {trusted.sem():.1%}"
            print(f"Of {trusted.count()} reliable answers, {share} cover.")
            results = (
                results.assign(covered=trusted)
                .groupby("problem", sort=False)[["reliable", "covered"]]
                .mean()
            )
        else:
            results = results.drop(columns=["part", "covered"]).set_index("problem")
        print(results.to_string(float_format="{:.4g}".format))


if __name__ == "__main__":
    flags.run(main, Settings)
