"""Events as arrays: reading them from queries, and drawing them for training."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

from cfjax import SCM, Var, exom
from cfjax.exom import processes
from cfjax.exom.amortized import events
from cfjax.inference.batching.box_program import read, template
from cfjax.scm import Box, boxes
from cfjax.scm.binding import bind
from tests.helpers import assert_mean

pytestmark = pytest.mark.usefixtures("unoptimised")

x, w, y = map(Var, "xwy")
MODEL = SCM(
    {"ux": dist.Bernoulli(0.5), "uw": dist.Bernoulli(0.5), "uy": dist.Normal()},
    {
        "x": lambda ux: ux,
        "w": lambda x, uw: 0.1 * x + 0.2 * uw,
        "y": lambda x, w, uy: jnp.maximum(jnp.log(w) + x + uy, 0),
    },
)


@pytest.mark.parametrize(
    "event",
    [
        *(w < 0.3, w >= 0.3, w <= 0.2, w > 0.1, w == 0.3, x > 0, ~(x >= 1), y > 0, y <= 0),
        (y.do(x=0) < 0.5) & (x == 1) & y.do(x=0).between(0.1, 2) & (x.do(x=0) < 1),
        w.do(x=-3) < -0.2,  # where y is NaN
    ],
    ids=repr,
)
def test_a_box_holds_the_same_units_as_its_query(event):
    rng, form, bound = np.random.default_rng(0), template(MODEL, 2), bind(MODEL, event, None)
    noise = {"ux": rng.integers(2, size=500), "uw": rng.integers(2, size=500)}
    noise["uy"] = 2 * rng.normal(size=500)
    box = Box(*(part[0] for part in read(form, bound, bound.program.target, ())))
    constants, target = [value for value, _ in bound.constants], bound.program.target
    expected = jax.vmap(lambda u: bound.program.evaluate(u, constants, [target])[target])(noise)
    assert 0 < expected.mean() < 1
    np.testing.assert_array_equal(jax.jit(form.holds)(noise, box), expected)


def test_a_training_unit_is_a_draw_from_the_model_given_its_event(key):
    """So its quantile within the event is uniform, whatever the kind of event."""
    model, rng = SCM({"u": dist.Uniform()}, {"x": lambda u: u}), np.random.default_rng(0)
    u, pool = rng.random(40_000), rng.random((10_000, 1))
    around = jax.jit(events.around, static_argnums=(1, 3))
    box = jax.device_get(around(key, model, {"u": u}, 1, 0.01, pool, np.array([0.3])))
    low, high = box.low.ravel(), box.high.ravel()
    quantiles = (u - low.clip(0)) / (high.clip(max=1) - low.clip(0))
    for kind in (high - low < 0.021, low == -np.inf, (high - low > 0.1) & (high - low < np.inf)):
        assert kind.sum() > 2000
        assert_mean(quantiles[kind, None] ** np.array([1, 2]), [1 / 2, 1 / 3])


def test_the_bernoulli_process_has_the_papers_rates(key):
    _, box = jax.device_get(processes.examples(key, MODEL, exom.Bernoulli(2), 4000))
    forced = box.forced.reshape(-1, 3)
    assert not forced.all(axis=1).any()
    assert_mean(forced, 0.2 * 2 / 3)
    # Unobserved: not by chance, not the one that is always observed, and not forced.
    assert_mean(~box.bounded.reshape(-1, 3), 0.25 * 2 / 3 * (1 - 0.2 * 2 / 3))
    np.testing.assert_array_equal(box.low[box.forced], box.values[box.forced])


@pytest.mark.parametrize(
    ("name", "worlds", "terms"), [("ate", 1, 2), ("ett", 2, 3), ("nde", 2, 2), ("ctf_de", 3, 3)]
)
def test_an_effects_process_picks_its_terms_evenly(key, name, worlds, terms):
    pattern = jax.jit(exom.Effect(name), static_argnums=(1, 2))(key, MODEL, 1000)
    forced, values, observed = jax.device_get(pattern)
    shapes = np.hstack([forced, observed, forced * values * [1, 0, 0]]).reshape(1000, -1)
    _, kinds = np.unique(shapes, axis=0, return_inverse=True)
    assert forced.shape[1] == worlds
    assert_mean(np.eye(terms)[kinds], 1 / terms)
    assert len(set(values[..., 1][forced[..., 1]])) == (4 if "de" in name else 0)


def test_closure_finds_the_longest_path():
    for size in range(1, 11):
        paths = boxes.closure(np.eye(size, k=1, dtype=bool))
        np.testing.assert_array_equal(paths, np.triu(np.ones((size, size), bool)))
