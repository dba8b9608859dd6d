"""cfjax's speed beside its peers', and how its time and memory grow.

python -m experiments.benchmark
"""

import dataclasses
import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

import cfjax
from experiments._common import flags, output, resources
from experiments._common.flags import flag
from experiments._common.job import start
from experiments._studies import cold_start, graph_speed, peers, scaling

# Each comparison's function, its arguments and the packages that it needs.
_COMPARISONS: dict[str, tuple[Callable[..., peers.Rows], tuple, tuple[str, ...]]] = {
    "cvae": (peers.cvae, (), ("torch",)),
    "rare": (peers.rare_event, (), ("pyro",)),
    "proposal": (peers.proposal, (), ()),
    "small_graph": (graph_speed.compare, (2_000, 3), ("dowhy",)),
    "graph": (graph_speed.compare, (10**6, 7), ("dowhy",)),
    "pcf_continuous": (peers.pcf, ("chain",), ()),
    "pcf_mixed": (peers.pcf, ("payroll",), ()),
    "cold_start": (cold_start.first_answers, (), ()),
    "other_models": (cold_start.other_models, (), ()),
}
_SIZES: dict[str, tuple[int, ...]] = {
    "rows": (10**4, 10**5, 10**6),
    "columns": (10, 30),
    "variables": (4, 20, 100),
    "worlds": (1, 3, 10),
    "queries": (10, 1000),
    "trained_queries": (1000, 100_000),
    "draws": (10**6, 10**8),
}
_PARTS = (*_COMPARISONS, *_SIZES)
SUMMARY = output.Summary(("part", "size", "way"), ("seconds", "setup_seconds"))


@dataclasses.dataclass(frozen=True)
class Settings:
    """The flags."""

    part: tuple[str, ...] = flag(_PARTS, "What to measure.", _PARTS)
    size: tuple[int, ...] = flag(None, "In place of each growing part's own sizes.", minimum=1)
    out: str = flag("results/benchmark", "The folder to write to.")


def _measure(part: str, size: int | None) -> pd.DataFrame:
    if size is None:
        function, arguments, _ = _COMPARISONS[part]
        table = pd.DataFrame(function(*arguments))
        return table.assign(ratio=table["seconds"] / table["seconds"][0])
    work = getattr(scaling, part)(size)
    with cfjax.sharded():
        result, cost = resources.timed(work)
    record: dict[str, Any] = {"way": "cfjax", "size": size, **cost}
    record["peak_mib"] = resources.peak_mib()
    if isinstance(result, cfjax.Estimate):
        error = np.median(result.stderr / result.value)
        record |= {"reliable": np.mean(result.reliable), "relative_stderr": error}
        record["value"] = np.median(result.value)
    return pd.DataFrame([record])


def _step(part: str, size: int | None) -> pd.DataFrame:
    table = resources.apart(_measure, part, size)
    table.insert(0, "part", part)
    return table


def main(run: Settings) -> None:
    """Writes `results.csv` and `settings.json`. Each comparison or size starts cold."""
    if run.size and not set(run.part) & set(_SIZES):
        raise ValueError(f"--size needs a --part that grows: {', '.join(_SIZES)}")
    needed = (name for part in run.part if part in _COMPARISONS for name in _COMPARISONS[part][2])
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        raise ValueError(
            f"these parts need {', '.join(missing)}: install the extra 'peers', or choose a --part"
        )
    cases = [
        (p, size) for p in run.part for size in (run.size or _SIZES[p] if p in _SIZES else [None])
    ]
    with start(run, run.out) as job:
        results = job.table(_step, cases)
        for part, table in results.groupby("part", sort=False):
            shown = table.drop(columns="part").dropna(axis=1, how="all")
            print(
                f"\n{part}\n{shown.to_string(index=False, float_format='{:.4g}'.format, na_rep='')}"
            )
        print(
            "\nseconds: once compiled. setup_seconds: what the first call takes besides, and any "
            "training of a proposal. ratio: seconds over the first row's."
        )
        results.to_csv(job.folder / "results.csv", index=False)
        output.write_settings(job.folder, run, {}, resources.apart(output.devices))


if __name__ == "__main__":
    flags.run(main, Settings, delegates=True)
