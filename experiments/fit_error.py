"""Whether a proxy's intervals and ranges hold the truth, on simulations and on the NSW trial.

python -m experiments.fit_error
"""

import dataclasses
import itertools
import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import cfjax
from cfjax import effects
from experiments._common import flags, output
from experiments._common.flags import flag
from experiments._common.job import start
from experiments._problems import confounded, studies

_DRAWS, _SLACK = 40_000, 1e-4
_COVARIATES = ["age", "educ", "black", "hisp", "marr", "nodegree", "re74", "re75"]
_FILES = [f"causaldata/{x}_mixtape/{x}_mixtape.dta" for x in ("nsw", "cps")]
_TRIAL = 1794  # the NSW's difference in means
SUMMARY = output.Summary(("part", "case", "query"), ("holds",))


@dataclasses.dataclass(frozen=True)
class Settings:
    """The flags."""

    part: tuple[str, ...] = flag(
        ("coverage", "ranges"), "What to measure.", ["coverage", "ranges", "nsw"]
    )
    study: tuple[str, ...] = flag(
        ("linear", "curved", "mixed"), "The simulations.", studies.STUDIES
    )
    rows: tuple[int, ...] = flag((300, 10_000), "Their sizes.", minimum=50)
    gaps: tuple[str, ...] = flag(("no", "yes"), "Whether cells are missing.", ["no", "yes"])
    tables: int = flag(12, "The number of tables for each simulation and size.", minimum=2)
    models: int = flag(200, "The number of random discrete models.", minimum=1)
    data: str = flag("", "For 'nsw', the folder that the package causaldata is in.")
    out: str = flag("results/fit_error", "The folder to write to.")


def _record(case: str, query: str, found: cfjax.Estimate, truth: float) -> dict:
    numbers = {"value": found.value, "stderr": found.stderr, "error": found.value - truth}
    holds = found.interval[0] <= truth <= found.interval[1]
    return {"case": case, "query": query, **numbers, "holds": holds, "reliable": found.reliable}


def _coverage(study: str, rows: int, gaps: str, seed: int) -> list[dict]:
    rng = np.random.default_rng([seed, rows, gaps == "yes", [*studies.STUDIES].index(study)])
    key, frame = jax.random.key(seed), studies.table(study, rows, gaps == "yes", rng)
    ask = key, cfjax.fit_scm(key, frame, studies.GRAPH), "x", "y"
    found = [effect(*ask, num_samples=_DRAWS) for effect in (effects.ate, effects.ett)]
    found.append(effects.nde(*ask, "m", num_samples=_DRAWS))
    case = f"{rows:,} rows" + ", with gaps" * (gaps == "yes")
    truths = studies.truth(study)._asdict().items()
    return [
        _record(case, name.upper(), x, truth) | {"study": study}
        for x, (name, truth) in zip(found, truths, strict=True)
    ]


def _ranges(seed: int) -> list[dict]:
    model, key, records = confounded.draw(np.random.default_rng(seed)), jax.random.key(seed), []
    frame, counts = model.counts()
    proxy = cfjax.fit_scm(key, frame, model.graph, sample_weight=counts)
    for name, query, given, truth in model.queries():
        found = cfjax.bounds(key, proxy, query, given)
        error = max(found.low - truth, truth - found.high, 0)
        verdict = {"error": error, "holds": error < _SLACK, "reliable": found.reliable}
        records.append(
            {"case": found.method, "query": name, "value": found.high - found.low} | verdict
        )
    return records


def _nsw(path: str) -> list[dict]:
    """LaLonde (1986), as sampled by Dehejia and Wahba (1999)."""
    trial, survey = (pd.read_stata(Path(path, x)).drop(columns="data_id") for x in _FILES)
    key, graph = jax.random.key(0), {"treat": _COVARIATES, "re78": ["treat", *_COVARIATES]}
    cases = {
        "the trial": (trial[["treat", "re78"]], "treat -> re78", effects.ate),
        "the trial, with its covariates": (trial, graph, effects.ate),
        "with the CPS's controls": (
            pd.concat([trial.query("treat == 1"), survey]),
            graph,
            effects.ett,
        ),
    }
    return [
        _record(
            case,
            effect.__name__.upper(),
            effect(key, cfjax.fit_scm(key, *data), "treat", "re78"),
            _TRIAL,
        )
        for case, (*data, effect) in cases.items()
    ]


def _step(part: str, case: tuple) -> pd.DataFrame:
    measure = {"coverage": _coverage, "ranges": _ranges, "nsw": _nsw}[part]
    return pd.DataFrame(measure(*case)).assign(part=part)  # type: ignore[operator]


def _summary(part: str, table: pd.DataFrame) -> pd.DataFrame:
    if part == "nsw":
        return table.set_index(["case", "query"])[["value", "stderr", "holds", "reliable"]]
    if part == "ranges":
        named = {"count": ("holds", "size"), "holds": ("holds", "mean"), "worst": ("error", "max")}
        return table.groupby("case").agg(
            **named, width=("value", "mean"), reliable=("reliable", "mean")
        )
    # Each study's errors are put in the units of its own mean stderr, so that they can be pooled.
    unit = table.groupby(["study", "case", "query"])["stderr"].transform("mean")
    table, parts = table.assign(square=(table["error"] / unit) ** 2, all="all"), []
    for by in ("case", "study", "query", "all"):
        groups = table.groupby(by, sort=False)
        figures = {"intervals": groups.size(), "coverage": groups["holds"].mean()}
        figures["width over need"] = groups["square"].mean() ** -0.5
        parts.append(pd.DataFrame(figures | {"reliable": groups["reliable"].mean()}))
    return pd.concat(parts)


def main(run: Settings) -> None:
    """Writes `results.csv` and `settings.json`, and prints a table for each part."""
    if "nsw" in run.part and not Path(run.data, _FILES[0]).is_file():
        raise ValueError(
            "'nsw' needs --data=DIR, after: pip install --no-deps --target=DIR causaldata"
        )
    cases = {
        "coverage": [*itertools.product(run.study, run.rows, run.gaps, range(run.tables))],
        "ranges": [(seed,) for seed in range(run.models)],
        "nsw": [(run.data,)],
    }
    with start(run, run.out) as job, warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # of doubts, which `reliable` shows
        results = job.table(_step, [(part, case) for part in run.part for case in cases[part]])  # type: ignore[attr-defined]
        results.to_csv(job.folder / "results.csv", index=False)
        output.write_settings(job.folder, run, {})
        for part, table in results.astype({"holds": bool}).groupby("part", sort=False):
            print(f"\n{part}\n{_summary(part, table).to_string(float_format='{:.4g}'.format)}")


if __name__ == "__main__":
    flags.run(main, Settings)
