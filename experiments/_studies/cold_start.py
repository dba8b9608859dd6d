"""What a first answer costs: in a new Python, and then for another model."""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

import cfjax
from experiments._common.resources import compilations

_IMPORTS = "import jax, jax.numpy as jnp, numpyro.distributions as dist\n"
_BASELINE = """
@jax.jit
def simulate(key):
    uz, ux, uy = (dist.Normal().sample(k, (100_000,)) for k in jax.random.split(key, 3))
    x = 0.8 * uz + ux
    return (jnp.tanh(x) + 0.5 * uz + uy > 1).mean()
assert 0.1 < float(simulate(jax.random.key(0))) < 0.9
"""
_QUERY = """
import cfjax
model = cfjax.SCM(
    {{"uz": dist.Normal(), "ux": dist.Normal(), "uy": dist.Normal()}},
    {{
        "z": lambda uz: uz,
        "x": lambda z, ux: 0.8 * z + ux,
        "y": lambda x, z, uy: jnp.tanh(x) + 0.5 * z + uy,
    }},
)
x, y = cfjax.Var("x"), cfjax.Var("y")
assert cfjax.probability(jax.random.key(0), model, {}).reliable
"""
SCRIPTS = {
    "plain simulation in JAX": _IMPORTS + _BASELINE,
    "a common event": _IMPORTS + _QUERY.format("y > 1"),
    "a rare event": _IMPORTS + _QUERY.format("(y > 7) & (y.do(x=0.0) > 6)"),
    "exact evidence": _IMPORTS + _QUERY.format("y.do(x=0.0) > 1, given=y == 2"),
}


def first_answers(repeats: int = 7) -> Iterator[dict[str, object]]:
    """The median seconds of each script. They take turns, so that a slow spell falls on all."""
    rounds = [[_seconds(script) for script in SCRIPTS.values()] for _ in range(repeats)]
    for way, seconds in zip(SCRIPTS, zip(*rounds, strict=True), strict=True):
        yield {"way": way, "seconds": statistics.median(seconds)}


def _seconds(script: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", script], check=True)
    return time.perf_counter() - start


def other_models() -> Iterator[dict[str, object]]:
    """Asks one rare query of a model, and then of others that differ in a coefficient."""
    noise = {"ux": dist.Normal(), "uy": dist.Normal()}
    equations: dict = {"x": lambda ux: ux, "y": lambda x, uy, slope: slope * jnp.tanh(x) + uy}
    first = cfjax.SCM(noise, equations, params={"slope": 1.0})
    models = {
        "the first model": first,
        "with_params": first.with_params(slope=2.0),
        "built again": cfjax.SCM(noise, equations, params={"slope": 3.0}),
    }
    for way, model in models.items():
        start = time.perf_counter()
        with compilations() as compiled:
            cfjax.probability(jax.random.key(0), model, cfjax.Var("y") > 8)
        yield {"way": way, "seconds": time.perf_counter() - start, "compilations": len(compiled)}
