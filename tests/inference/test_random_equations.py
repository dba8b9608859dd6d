"""Bounds and estimators against plain simulation, on equations written at random.

`CFJAX_SEEDS=100:200 pytest tests/test_random_equations.py` tries other seeds.
"""

import os

import jax
import numpy as np
import numpyro.distributions as dist
import pytest

from cfjax import SCM, Var, fit_proposal, probability
from cfjax.inference.jaxpr import intervals
from cfjax.nn import Training
from cfjax.scm.tape import Tape
from tests.inference.random_equations import function, write

pytestmark = pytest.mark.usefixtures("unoptimised")
SEEDS = range(*map(int, os.environ.get("CFJAX_SEEDS", "0:2").split(":")))
DRAWS = 200_000
# The laws of u and v, and the estimators that can answer for them.
SETTINGS = [
    (dist.Normal(), dist.Normal(0, 1.5), ["rejection", "importance"]),
    (dist.Binomial(9, 0.4), dist.DiscreteUniform(0, 9), ["exact", "importance"]),
]


@pytest.mark.parametrize("seed", SEEDS)
def test_bounds_hold_every_value(seed):
    rng = np.random.default_rng(seed)
    sources = [write(rng, kind, 3) for kind in "FBBI" * 3]
    equations = [function(source) for source in sources]
    centres, widths = rng.normal(0, 2, (2, 400, 1)), 10 ** rng.uniform(-3, 1, (2, 400, 1))
    points = (centres + widths * rng.random((2, 400, 40))).astype(np.float32)

    def box(u, v):
        tape = Tape(lambda u, v: [f(u, v) for f in equations], u[0], v[0])
        bounds = intervals.enclose(tape, [intervals.Interval(x.min(), x.max()) for x in (u, v)])
        return bounds, [jax.vmap(f)(u, v) for f in equations]

    found = jax.device_get(jax.jit(jax.vmap(box, out_axes=-1))(*points))
    for source, (low, high, valid, nan), values in zip(sources, *found, strict=True):
        values = values.astype(float)
        slack = 1e-4 * (1 + np.where(np.isfinite(values), abs(values), 0))
        inside = (low <= values + slack) & (values - slack <= high)
        inside &= ~nan.low if nan else True
        holds = np.where(np.isnan(values), nan.high if nan else False, inside)
        # XLA's `erf` and the like wobble in their last bit, which a jump can magnify.
        assert np.mean(holds | ~valid) > 0.999, (source, np.mean(holds | ~valid))


def problem(seed, u, v):
    """A model whose flag `y` may hide NaN; and the chance of each value, by simulation."""
    rng = np.random.default_rng(seed)
    noise = [x.sample(jax.random.key(i), (DRAWS,)) for i, x in enumerate((u, v), 1)]
    inputs = "0.37 * u - 1.51, 0.43 * v - 2.03" if u.is_discrete else "u, v"
    while True:
        source = f"(lambda u, v: {write(rng, 'B', 4)})({inputs})"
        flags = np.asarray(jax.jit(jax.vmap(function(source)))(*noise))
        if 0.001 < flags.mean() < 0.999:
            model = SCM({"u": u, "v": v}, {"y": function(source)})
            return source, model, np.array([1 - flags.mean(), flags.mean()])


def assert_agree(key, source, model, simulated, **options):
    """A rare value may be flagged, but no answer that is called reliable may be wrong."""
    for value, chance in enumerate(simulated):
        estimate = probability(key, model, Var("y") == value, num_samples=8000, **options)
        stderr = np.hypot(estimate.stderr, np.sqrt(simulated.prod() / DRAWS))
        right = abs(estimate.value - chance) < 4.5 * stderr
        assert right if estimate.reliable else chance < 0.02, (source, estimate, chance)


@pytest.mark.parametrize("seed", SEEDS[::2])
@pytest.mark.parametrize(("u", "v", "methods"), SETTINGS, ids=["continuous", "discrete"])
@pytest.mark.long
def test_estimators_agree_with_simulation(key, seed, u, v, methods):
    case = problem(seed, u, v)
    for method in methods:
        assert_agree(key, *case, method=method)


@pytest.mark.long
@pytest.mark.parametrize("seed", SEEDS[::2])
def test_a_learned_proposal_agrees_with_simulation(key, seed):
    source, model, simulated = problem(seed, *SETTINGS[0][:2])
    proposal = fit_proposal(key, model, training=Training(epochs=1, steps_per_epoch=20))
    assert_agree(key, source, model, simulated, proposal=proposal)
