"""What every experiment writes and prints."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import pandas as pd

import cfjax


class Summary(NamedTuple):
    """How to read an experiment's `results.csv`: rows that agree in `by` are repeats."""

    by: tuple[str, ...]
    metrics: tuple[str, ...]


def devices() -> dict[str, object]:
    """What this process computes on."""
    return {"device": jax.devices()[0].device_kind, "devices": jax.device_count()}


def write_settings(
    path: Path, settings: object, models: dict[str, object], used: dict[str, object] | None = None
) -> None:
    """Records the flags, the settings of the models under test, and what ran them.

    `used` is a child process's `devices()`, if children did the work.
    """
    record = {
        "flags": dataclasses.asdict(settings),  # type: ignore[call-overload]
        "models": {name: _describe(model) for name, model in models.items()},
        "versions": {"cfjax": cfjax.__version__, "jax": jax.__version__},
        **(used or devices()),
        "processes": jax.process_count(),
    }
    (path / "settings.json").write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def _describe(model: object) -> object:
    if not dataclasses.is_dataclass(model):
        return model
    names = (
        f.name for f in dataclasses.fields(model) if f.name not in ("layout", "parent", "name")
    )
    return {"type": type(model).__name__} | {n: _describe(getattr(model, n)) for n in names}


def summary(results: pd.DataFrame, by: Sequence[str], metrics: Sequence[str]) -> str:
    """A table of each metric's mean over the seeds, with its standard error."""

    def cell(values: pd.Series) -> str:
        spread = f"{values.sem():.4f}" if len(values) > 1 else "?"
        return f"{values.mean():.4f} ± {spread}"

    table = results.groupby(list(by), sort=False)[list(metrics)].agg(cell)
    seeds = results["seed"].nunique()
    note = f"Mean ± standard error over {seeds} seeds." if seeds > 1 else "One seed: no error bars."
    return f"{table.reset_index().to_string(index=False)}\n\n{note}"
