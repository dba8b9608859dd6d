"""How fast a model is sampled, and how memory grows with the number of draws.

python -m experiments.benchmark
"""

import dataclasses
import itertools
import time
from typing import Literal

import jax

import cfjax
from experiments import _flags, _output, _resources
from experiments._flags import flag

Method = Literal["rejection", "importance"]


@dataclasses.dataclass(frozen=True)
class Settings:
    """The flags."""

    scm: tuple[str, ...] = flag(("simpson_nlin",), "The models.", cfjax.scm.BENCHMARKS)
    method: tuple[Method, ...] = flag(
        ("rejection",), "The estimators.", ["rejection", "importance"]
    )
    draws: tuple[int, ...] = flag((10**6, 10**8), "The numbers of draws.", minimum=2)
    out: str = flag("results/benchmark", "The folder to write to.")


def _measure(name: str, method: Method, draws: int) -> dict[str, object]:
    """Times the chance that the last variable is above its median, which runs all its causes."""
    model, key = cfjax.scm.benchmark(name), jax.random.key(0)
    last = model.variables[-1]
    event = cfjax.Var(last) >= jax.numpy.median(model.sample(key, 1000)[last])

    def seconds(draws: int) -> tuple[float, cfjax.Estimate]:
        start = time.perf_counter()
        estimate = cfjax.probability(key, model, event, num_samples=draws, method=method)
        return time.perf_counter() - start, estimate

    (compiling, _), (running, estimate) = seconds(2), seconds(draws)
    return {
        "scm": name,
        "method": method,
        "draws": draws,
        "compile_seconds": compiling,
        "seconds": running,
        "million_per_second": draws / running / 1e6,
        "peak_mib": _resources.peak_mib(),
        "value": estimate.value,
        "stderr": estimate.stderr,
    }


def main(run: Settings) -> None:
    """Writes `results.csv` and `settings.json`. Each row has its own process, and so peak."""
    jobs = list(itertools.product(run.scm, run.method, run.draws))
    with _output.folder(run.out) as folder:
        results = _resources.each_apart(_measure, jobs)
        print(f"\n{results.to_string(index=False, float_format='{:.4g}'.format)}")
        results.to_csv(folder / "results.csv", index=False)
        _output.write_settings(folder, run, {})


if __name__ == "__main__":
    _flags.run(main, Settings)
