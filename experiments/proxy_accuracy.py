"""How near proxies come to the models that made their data, and how long a fit takes.

python -m experiments.proxy_accuracy
"""

import dataclasses
import itertools
import time
import warnings
from collections.abc import Iterator

import jax
import numpy as np
import pandas as pd

import cfjax
from cfjax import effects
from cfjax.scm import SCM
from experiments._common import flags, output
from experiments._common.flags import flag
from experiments._common.job import start
from experiments._studies import proxies

_TEST_ROWS, _DRAWS = 10_000, 10**6
Records = Iterator[tuple[str, str, float]]  # a case, a measure and its value


def _speed(seed: int) -> Records:
    """Ten columns with three parents each. The first fit in a process includes compiling."""
    rng, columns, graph = np.random.default_rng(seed), dict[str, np.ndarray](), {}
    for name in "abcdefghij":
        graph[name] = list(columns)[-3:]
        causes = (rng.normal() * np.tanh(columns[parent]) for parent in graph[name])
        columns[name] = sum(causes, rng.normal(size=10_000))
    columns["j"] = rng.poisson(np.exp(columns["j"] / 3))
    columns["i"] = np.array(list("xyz"))[np.digitize(columns["i"], [-0.5, 0.5])]
    start = time.perf_counter()
    cfjax.fit_scm(jax.random.key(seed), pd.DataFrame(columns), graph)
    yield "10,000 rows by 10 columns", "seconds", time.perf_counter() - start


def _effects(seed: int) -> Records:
    def all_four(model: SCM) -> np.ndarray:
        names = jax.random.key(0), model, "x", "y"
        found = [effect(*names, num_samples=_DRAWS) for effect in (effects.ate, effects.ett)]
        found += [f(*names, "w", num_samples=_DRAWS) for f in (effects.nde, effects.ctf_de)]
        return np.array([estimate.value for estimate in found])

    model = cfjax.scm.benchmark("fairness")
    for method in ("auto", "adversarial"):
        errors = abs(all_four(proxies.fit(seed, model, 32_768, method)) - all_four(model))
        for effect, error in zip(proxies.EFFECTS, errors, strict=True):
            yield f"fairness, {method}", f"error in {effect}", error


def _units(seed: int) -> Records:
    for name in ("simpson_nlin", "triangle_nlin"):
        model, key = cfjax.scm.benchmark(name), jax.random.key(1000 + seed)
        proxy, rows = proxies.fit(seed, model, 20_000), proxies.table(key, model, _TEST_ROWS)
        errors = []
        for value in rows["x1"].quantile([0.25, 0.5, 0.75]):
            truth = pd.DataFrame(model.sample(key, _TEST_ROWS, do={"x1": value}))
            found = cfjax.counterfactual(key, proxy, rows, {"x1": value})
            errors.append(((found - truth) ** 2).mean() ** 0.5 / rows.std())
        for variable, error in pd.DataFrame(errors).drop(columns="x1").max().items():
            yield name, f"RMSE / sd of {variable}, at the worst quartile", error


def _ranges(seed: int) -> Records:
    """The bounds are those of Tian and Pearl (2000), at the true P(x, y)."""
    rng, key, y = np.random.default_rng(seed), jax.random.key(seed), cfjax.Var("y")
    joint = rng.dirichlet(np.full(4, 3)).reshape(2, 2)
    rows = pd.DataFrame(np.divmod(rng.choice(4, 20_000, p=joint.ravel()), 2), ["x", "y"]).T
    untreated, treated = joint[:, 1] / joint.sum(axis=1)
    for case, confounded, exact in (
        ("unconfounded", [], (max(0, treated - untreated), min(treated, 1 - untreated))),
        ("confounded", [("x", "y")], (0, np.trace(joint))),
    ):
        proxy = cfjax.fit_scm(key, rows, {"y": "x"}, confounded=confounded)
        found = cfjax.bounds(key, proxy, (y.do(x=1) == 1) & (y.do(x=0) == 0))
        yield case, "error in PNS's bounds", abs(np.subtract((found.low, found.high), exact)).max()
        found = cfjax.bounds(key, proxy, y.do(x=1) - y.do(x=0))
        yield case, "width of the ATE's range", found.high - found.low


_PARTS = {"speed": _speed, "effects": _effects, "units": _units, "ranges": _ranges}
SUMMARY = output.Summary(("case", "measure"), ("value",))


@dataclasses.dataclass(frozen=True)
class Settings:
    """The flags."""

    part: tuple[str, ...] = flag(tuple(_PARTS), "What to measure.", _PARTS)
    seeds: int = flag(5, "The number of tables for each case.", minimum=1)
    out: str = flag("results/proxy_accuracy", "The folder to write to.")


def _step(part: str, seed: int) -> pd.DataFrame:
    records = [(seed, *record) for record in _PARTS[part](seed)]
    return pd.DataFrame(records, columns=["seed", "case", "measure", "value"])


def main(settings: Settings) -> None:
    """Writes `results.csv` and `settings.json`, and prints the mean and the worst of the seeds."""
    with start(settings, settings.out) as job, warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # of poor fits, which the errors show
        if "speed" in settings.part:
            jax.config.update("jax_enable_compilation_cache", False)
        results = job.table(_step, itertools.product(settings.part, range(settings.seeds)))
        results.to_csv(job.folder / "results.csv", index=False)
        output.write_settings(job.folder, settings, {})
        table = results.groupby(["case", "measure"], sort=False)["value"].agg(
            ["mean", "sem", "max"]
        )
        print(table.to_string(float_format="{:.4f}".format))


if __name__ == "__main__":
    flags.run(main, Settings)
