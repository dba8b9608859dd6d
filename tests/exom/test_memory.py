"""A model takes with it all that was compiled for its proposals and proxies."""

import gc
import weakref
from pathlib import Path

import numpyro.distributions as dist
import pandas as pd
import pytest

import cfjax

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("unoptimised")]


def with_a_proposal(key):
    model = cfjax.SCM({"u": dist.Normal()}, {"y": lambda u, b: u + b}, params={"b": 1.0})
    brief = cfjax.nn.Training(epochs=1, steps_per_epoch=2)
    proposal = cfjax.fit_proposal(key, model, worlds=1, training=brief)
    cfjax.probability(key, model, cfjax.Var("y") > 5, proposal=proposal, num_samples=1000)
    return model


def with_rows(key):
    proxy = cfjax.load(Path(__file__).parents[1] / "saved" / "proxy_v1.safetensors")
    row = pd.DataFrame({"price": [99.0], "shop": "a", "visits": 2, "sales": 6.0, "stock": -20.0})
    cfjax.counterfactual(key, proxy, row, {"sales": 8})
    return proxy


@pytest.mark.parametrize("use", [with_a_proposal, with_rows])
def test_compiled_code_is_freed_with_its_model(key, use):
    cache = weakref.ref(use(key).structure.cache)
    gc.collect()
    assert cache() is None
