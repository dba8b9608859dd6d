"""One rare event on simpson_nlin, for cfjax and for Pyro."""

import functools
import math
import operator
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import cfjax
from cfjax.scm import Event

HALF_WIDTH = 0.01
# In each world: what is forced, the variable that is seen, and its value, about the median.
WORLDS: tuple[tuple[dict[str, float], str, float], ...] = (
    ({}, "x3", 0.0),
    ({"x1": 1.0}, "x3", 1.25),
    ({"x2": 0.0}, "x4", 2.0),
)
_STEPS, _PARTICLES, _DRAWS, _CHUNK = 1000, 64, 2**23, 2**16


def event() -> Event:
    """The event, as a user of cfjax writes it."""
    parts = (cfjax.Var(name).do(**do).near(value, HALF_WIDTH) for do, name, value in WORLDS)
    return functools.reduce(operator.and_, parts)


def _gaps(u: Any) -> Any:  # noqa: ANN401
    """For a tensor of noises, how far each world's variable is from its value."""
    import torch

    gaps, (u1, u2, u3, u4) = [], u.unbind(-1)
    for do, name, value in WORLDS:
        x1 = torch.as_tensor(do.get("x1", u1))
        x2 = do.get("x2", torch.nn.functional.softplus(1 - x1) + math.sqrt(3 / 20) * u2)
        x3 = torch.as_tensor(2 * x2).tanh() + 1.5 * x1 - 1 + u3.tanh()
        gaps.append({"x3": x3, "x4": (x3 - 4) / 5 + 3 + u4 / math.sqrt(10)}[name] - value)
    return torch.stack(gaps, -1)


def in_pyro() -> Iterator[tuple[str, float, float, np.ndarray]]:
    """For each guide: its name, the seconds to fit it, the seconds for a draw, and some weights.

    The default guide is the prior. The other is fitted to the event by SVI, with each box softened
    to a normal of the same half-width, and then weighed against the true boxes.
    """
    import pyro
    import torch
    from pyro import distributions as dist
    from pyro.infer import SVI, Trace_ELBO, autoguide, importance

    def prior() -> torch.Tensor:
        return pyro.sample("u", dist.Normal(torch.zeros(4), 1).to_event(1))

    def softened() -> None:
        law = dist.Normal(_gaps(prior()), HALF_WIDTH).to_event(1)
        pyro.sample("near", law, obs=torch.zeros(len(WORLDS)))

    def model() -> None:
        pyro.factor("inside", (_gaps(prior()).abs() < HALF_WIDTH).all(-1).float().log())

    def weigh(guide: Callable) -> tuple[float, np.ndarray]:
        start, options = time.perf_counter(), {"num_samples": _CHUNK, "max_plate_nesting": 0}
        draw = functools.partial(importance.vectorized_importance_weights, model, guide, **options)
        with torch.no_grad(), pyro.validation_enabled(False):
            weights = torch.cat([draw()[0] for _ in range(_DRAWS // _CHUNK)]).double().exp()
        return (time.perf_counter() - start) / _DRAWS, weights.numpy()

    pyro.set_rng_seed(0)
    yield "Pyro, default guide", 0.0, *weigh(prior)
    start = time.perf_counter()
    guide = autoguide.AutoMultivariateNormal(softened, init_loc_fn=autoguide.init_to_mean)
    elbo = Trace_ELBO(_PARTICLES, max_plate_nesting=0, vectorize_particles=True)
    adam = pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.01 ** (1 / _STEPS)})
    svi = SVI(softened, guide, adam, elbo)
    with pyro.validation_enabled(False):
        for _ in range(_STEPS):
            svi.step()
    yield "Pyro, fitted guide", time.perf_counter() - start, *weigh(guide)
