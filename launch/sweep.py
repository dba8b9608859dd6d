"""Reads a sweep: an experiment, the flags that all its jobs share, and grids of those that vary."""

import dataclasses
import importlib
import itertools
import pkgutil
import tomllib
from pathlib import Path
from types import ModuleType

from absl.flags import FlagValues

import cfjax
import experiments
from cfjax._checks import check_choice
from experiments._common import flags
from launch.folder import Plan

READY = {path.stem: path for path in sorted(Path(__file__).with_name("sweeps").glob("*.toml"))}


def experiment(name: str) -> ModuleType:
    """The module of an experiment that can be swept."""
    found = sorted(module.name for module in pkgutil.iter_modules(experiments.__path__))
    valid = [module for module in found if module[0] != "_" and module != "prepare_tables"]
    check_choice("experiment", name, valid)
    return importlib.import_module(f"experiments.{name}")


def read(source: str) -> Plan:
    """The jobs of a TOML file or a ready sweep, once every job's flags have been checked."""
    if source not in READY and not Path(source).is_file():
        raise ValueError(f"{source!r} is no file, nor a ready sweep: {', '.join(READY)}")
    try:
        return _plan(tomllib.loads(READY.get(source, Path(source)).read_text("utf-8-sig")))
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from error


def _plan(sweep: dict) -> Plan:
    for key in sweep:
        check_choice("a key", key, ["experiment", "flags", "grid"])
    module = experiment(sweep.get("experiment", ""))
    shared, grids = sweep.get("flags", {}), sweep.get("grid", {})
    grids = grids if isinstance(grids, list) else [grids]
    if not grids or not all(isinstance(table, dict) for table in (shared, *grids)):
        raise ValueError("flags and grid must be tables, headed [flags] and [[grid]]")
    names = [field.name for field in dataclasses.fields(module.Settings) if field.name != "out"]
    jobs, settings = [], []
    for grid in grids:
        for name in (*shared, *grid):
            check_choice("a flag", name, names)
        axes = [values if isinstance(values, list) else [values] for values in grid.values()]
        if not all(axes):
            raise ValueError("a grid has an empty list, and so no jobs")
        for values in itertools.product(*axes):
            chosen = shared | dict(zip(grid, values, strict=True))
            job = {name: _text(value) for name, value in chosen.items()}
            argv = ["", *(f"--{name}={text}" for name, text in job.items())]
            parsed = flags.parse(module.Settings, argv, FlagValues())
            full = getattr(module, "resolve", lambda same: same)(parsed)
            if full in settings:
                raise ValueError(f"two jobs have the same settings: {' '.join(argv[1:])}")
            jobs.append(job)
            settings.append(full)
    return Plan(sweep["experiment"], cfjax.__version__, jobs)


def _text(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
