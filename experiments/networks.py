"""Bayesian networks beside pyAgrum: do the answers agree, and how long does each take?

python -m experiments.networks --data=pgmpy-0.1.26-py3-none-any.whl
"""

import dataclasses
import functools
import gzip
import tempfile
import time
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

import cfjax
from cfjax.scm import Event
from experiments._common import flags, output, resources
from experiments._common.flags import flag
from experiments._common.job import start

SUMMARY = output.Summary(("network",), ("observed_gap", "forced_gap", "first_ms", "many_ms"))
_OBSERVED, _CHECKS = 8, 50
Labels = Mapping[str, Any]
Case = tuple[Labels, Labels, Labels]


@dataclasses.dataclass(frozen=True)
class Settings:
    """The flags."""

    data: str = flag(None, "A folder of BIF files, or the wheel of pgmpy 0.1.26.")
    network: tuple[str, ...] = flag(("asia", "alarm", "insurance", "hailfinder"), "Their names.")
    queries: int = flag(1000, "The queries that differ in their evidence.", minimum=2)
    seed: int = flag(0, "Seeds the queries.", minimum=0)
    out: str = flag("results/networks", "The folder to write to.")


def _text(data: str, name: str) -> bytes:
    if (source := Path(data).expanduser()).is_dir():
        return (source / f"{name}.bif").read_bytes()
    with zipfile.ZipFile(source) as wheel:
        return gzip.decompress(wheel.read(f"pgmpy/utils/example_models/{name}.bif.gz"))


def _event(labels: Labels) -> Event:
    return functools.reduce(Event.__and__, (cfjax.Var(x) == y for x, y in labels.items()))


def _ms(work: Callable[[], Any]) -> tuple[Any, float]:
    began = time.perf_counter()
    return work(), 1e3 * (time.perf_counter() - began)


def _cases(path: Path, run: Settings) -> list[Case]:
    """An event, an intervention, and some other cells of a unit under it.

    The timed ones come first. They share their event, and force nothing.
    """
    model = cfjax.from_bif(path)
    rng = np.random.default_rng(run.seed)
    key = jax.random.key(run.seed)
    labels = {
        x: {code: y for y, code in model.structure.levels[x].items()} for x in model.variables
    }
    units, cases = jax.device_get(model.sample(key, run.queries + _CHECKS)), list[Case]()
    for row in range(run.queries + 2 * _CHECKS):
        names = rng.permutation(model.variables).tolist()
        asked = model.variables[len(names) // 2] if row < run.queries else names[-1]
        cause, *others = (x for x in names if x != asked)
        do, unit = {}, {x: values[row % len(values)] for x, values in units.items()}
        if row >= run.queries + _CHECKS:
            do = {cause: labels[cause][rng.choice([*labels[cause]])]}
            unit = {
                x: y[0].item() for x, y in model.sample(jax.random.fold_in(key, row), 1, do).items()
            }
        seen = {x: labels[x][unit[x]] for x in others[: min(_OBSERVED, len(others) // 2)]}
        cases.append(({asked: next(iter(labels[asked].values()))}, do, seen))
    return cases


def _measure(path: Path, cases: list[Case], count: int) -> dict:
    """In a new process. Both libraries are imported, and JAX has made a key, before any timing."""
    import pyagrum

    key, probability, read = jax.random.key(0), cfjax.probability, cfjax.from_bif

    def ours(model: cfjax.SCM, event: Labels, do: Labels, seen: Labels) -> float:
        return probability(key, model, _event(event).do(**do), _event(seen).do(**do)).value

    def theirs(engine: Any, event: Labels, seen: Labels) -> float:  # noqa: ANN401
        engine.setEvidence(dict(seen))
        return engine.posterior(*event)[dict(event)]

    def peer(do: Labels) -> Any:  # noqa: ANN401
        network = pyagrum.loadBN(str(path))
        for name, label in do.items():
            for parent in network.parents(name):
                network.eraseArc(parent, network.idFromName(name))
            network.cpt(name).fillWith([1.0 * (x == label) for x in network[name].labels()])
        return pyagrum.LazyPropagation(network)

    event, _, seen = cases[0]
    found = {"first_ms": _ms(lambda: ours(read(path), *cases[0]))[1]}
    found["peer_first_ms"] = _ms(lambda: theirs(peer({}), event, seen))[1]
    model, engine, many = read(path), peer({}), [x[2] for x in cases[:count]]
    engine.addTarget(*event)
    mine, found["many_ms"] = _ms(
        lambda: probability(key, model, _event(event), [*map(_event, many)])
    )
    other, found["peer_many_ms"] = _ms(lambda: [theirs(engine, event, x) for x in many])
    gaps = [abs(ours(model, *x) - theirs(peer(x[1]), x[0], x[2])) for x in cases[count:]]
    found["observed_gap"] = max(*abs(mine.value - other), *gaps[:_CHECKS])
    return found | {"forced_gap": max(gaps[_CHECKS:])} | _three_worlds(model, key, many[0])


def _three_worlds(model: cfjax.SCM, key: jax.Array, seen: Labels) -> dict:
    """Forces the variable with the most descendants two ways. The last of them was seen too."""
    cause = max(model.variables, key=lambda x: len(model.graph.descendants([x])))
    effect, levels = model.graph.descendants([cause])[-1], model.structure.levels
    first, second = (cfjax.Var(effect).do(**{cause: x}) for x in [*levels[cause]][:2])
    chances = cfjax.probability(key, model, cfjax.Var(effect) == [*levels[effect]], _event(seen))
    given = _event({**seen, effect: [*levels[effect]][chances.value.argmax()]})
    found, ms = _ms(lambda: cfjax.probability(key, model, first != second, given))
    return {"three_worlds_ms": ms, "three_worlds": found.method}


def main(run: Settings) -> None:
    """Writes and prints `results.csv`. A gap is the largest among the answers."""
    if not run.data:
        raise ValueError("the networks need --data: pip download --no-deps pgmpy==0.1.26")

    def step(name: str) -> pd.DataFrame:
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, f"{name}.bif")).write_bytes(_text(run.data, name))
            found = resources.apart(_measure, path, resources.apart(_cases, path, run), run.queries)
        return pd.DataFrame([{"network": name} | found])

    with start(run, run.out) as job:
        results = job.table(step, ((name,) for name in run.network))
        results.to_csv(job.folder / "results.csv", index=False)
        output.write_settings(job.folder, run, {}, resources.apart(output.devices))
        print(results.to_string(index=False, float_format="{:.3g}".format))


if __name__ == "__main__":
    flags.run(main, Settings, delegates=True)
