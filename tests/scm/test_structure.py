"""A model is a pytree, and equal structures share code that goes with the last of them."""

import gc
import pickle
import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

from cfjax import SCM, Var, _compilation, probability
from experiments._common.resources import compilations

SCALE = {"now": 1.0}


def outcome(u, slope):
    return SCALE["now"] * slope * u


def make(slope=1.0, loc=0.0):
    return SCM({"u": dist.Normal(loc, 1)}, {"y": outcome}, params={"slope": slope})


def test_the_leaves_are_the_parameters_and_the_structure_is_compared_by_value():
    first, second = make(2.0, 3), make(5.0, 7)
    assert sorted(jax.tree.leaves(first)) == [1, 2, 3]
    assert jax.tree.structure(first) == jax.tree.structure(second)
    middle = jax.tree.map(lambda a, b: (a + b) / 2, first, second)
    assert (middle.params["slope"], middle.noise["u"].loc) == (3.5, 5)


def test_other_numbers_cause_no_new_trace(key):
    chex.clear_trace_counter()
    draw = jax.jit(chex.assert_max_traces(lambda m: m.sample(key, 3)["y"], n=1))
    first = make()
    np.testing.assert_allclose(draw(first.with_params(slope=2)), 2 * draw(first))
    np.testing.assert_allclose(draw(make(1.0, 4.0)), 4 + draw(first), rtol=1e-6)


def test_a_model_pickles_and_keeps_its_code(key):
    model = make(3.0)
    expected = model.sample(key, 3)["y"]
    with compilations() as compiled:
        np.testing.assert_array_equal(
            pickle.loads(pickle.dumps(model)).sample(key, 3)["y"], expected
        )
    assert not compiled


def test_a_function_that_reads_a_changed_global_is_another_structure(key, monkeypatch):
    first = make()
    before = first.sample(key, 3)["y"]
    monkeypatch.setitem(SCALE, "now", 10.0)
    np.testing.assert_allclose(make().sample(key, 3)["y"], 10 * before, rtol=1e-6)


def test_so_is_one_whose_inner_jit_holds_other_arrays(key, monkeypatch):
    equations = {"y": lambda u: jax.jit(lambda x: (SCALE["now"] * np.ones(2)) @ x)(u)}
    first = SCM({"u": dist.Normal(np.ones(2))}, equations)
    before = first.sample(key, 3)["y"]
    monkeypatch.setitem(SCALE, "now", 10.0)
    after = SCM(first.noise, equations).sample(key, 3)["y"]
    np.testing.assert_allclose(after, 10 * before, rtol=1e-5)


def test_so_is_one_that_differs_only_in_float64(key, monkeypatch):
    equations, models = {"y": lambda u: u > 1 - SCALE["now"]}, []
    for chance in (1e-8, 1e-10):
        monkeypatch.setitem(SCALE, "now", chance)
        models.append(SCM({"u": dist.Uniform()}, equations))
        assert probability(key, models[-1], Var("y") == 1).value == pytest.approx(chance, 1e-4, 0)


def test_a_model_cannot_be_changed_or_leave_its_domains():
    model = SCM({"u": dist.Bernoulli(0.5)}, {"y": lambda u, k: k * u}, {"y": [0, 1]}, {"k": 1})
    with pytest.raises(ValueError, match="read-only"):
        model.params["k"][...] = 2
    with pytest.raises(ValueError, match="takes the value 2"):
        model.with_params(k=2)


def test_parameters_may_be_trees_and_laws_need_not_be(key):
    class Shifted(dist.Normal):
        def __init__(self, shift):
            super().__init__()
            self.shift = shift

        def sample(self, key, sample_shape=()):
            return self.shift + super().sample(key, sample_shape)

    layer = {"weights": np.ones(2), "bias": 1.0}
    model = SCM(
        {"u": Shifted(50)}, {"y": lambda u, f: f["weights"] * u + f["bias"]}, params={"f": layer}
    )
    drawn = model.with_params(f=layer | {"bias": -50}).sample(key, 1000)["y"]
    assert abs(drawn.mean()) < 4 / 1000**0.5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"slop": 1}, "a parameter must be one of slope"),
        ({"slope": [1, 2]}, r"has shape \(\); got shape \(2,\)"),
        ({"slope": np.nan}, "is NaN"),
        ({"slope": "steep"}, "must hold numbers"),
    ],
)
def test_bad_parameters_are_refused(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make().with_params(**change)


def test_leaves_that_a_law_forbids_are_refused(key):
    with pytest.raises(ValueError, match="outside what its noise's law allows"):
        probability(key, jax.tree.map(lambda x: x - 2, make()), Var("y") > 0)


def test_compiled_code_is_freed_with_its_model(key):
    def live():
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    def ask(shift):
        model = SCM({"u": dist.Normal()}, {"y": lambda u: jnp.tanh(u) + shift})
        assert probability(key, model, Var("y") > shift + 0.99, num_samples=500).reliable
        return weakref.ref(model.structure)

    ask(0)
    before, structure = live(), ask(1)
    assert (live(), structure()) == (before, None)


def test_the_least_recently_used_code_goes(monkeypatch):
    monkeypatch.setattr(_compilation, "_PROGRAMS", pool := _compilation._Pool(2))
    scale = _compilation.jit(lambda factor, x: factor * x, static=1)
    assert [int(scale(factor, 1)) for factor in (1, 2, 1, 3)] == [1, 2, 1, 3]
    assert [key[1] for key, _ in pool.unowned] == [(1,), (3,)]
