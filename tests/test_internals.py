"""What cfjax assumes of JAX, XLA and numpyro. After an upgrade, look here first."""

import inspect
import types

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax._src import distributed
from jax._src.lib import _jax
from numpyro import handlers
from numpyro.contrib.control_flow import cond, scan

from cfjax import _internals

OPTIONS = [name for name, x in vars(_internals).items() if name.isupper() and isinstance(x, dict)]


def under(transformation, function):
    """What `function` gives while a transformation traces."""
    results = []
    transformation(lambda x: (results.append(function()), x.sum())[1])(np.ones(2, np.float32))
    return results[0]


def test_untraced_computes_at_once():
    def total():
        with _internals.untraced():
            return float(jnp.add(1, 2))

    assert under(jax.jit, total) == 3


@pytest.mark.parametrize("transformation", [jax.jit, jax.vmap, jax.grad])
def test_is_tracing(transformation):
    assert under(transformation, _internals.is_tracing)
    assert not _internals.is_tracing()


@pytest.mark.parametrize("name", OPTIONS)
def test_xla_knows_the_options(name):
    options = _internals.compiler_options(getattr(_internals, name))
    assert jax.jit(lambda x: x @ x.sum(0), compiler_options=options)(np.ones((1, 3))) == 3


def test_compiler_options_are_for_the_outermost_jit():
    options = {"no_such_option": True}
    assert under(jax.jit, lambda: _internals.compiler_options(options)) is None
    assert _internals.compiler_options(None) is None
    if passed := _internals.compiler_options(options):  # so the test above can fail
        with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_option"):
            jax.jit(jnp.negative, compiler_options=passed)(1)


@pytest.mark.parametrize("function", [jax.lax.exp, jax.nn.relu, lambda x: jax.lax.top_k(x, 1)])
def test_apply(function):
    """One result, a custom derivative, and several results."""
    x = np.array([-1, 2], np.float32)
    (step,) = jax.make_jaxpr(function)(x).eqns
    np.testing.assert_array_equal(_internals.apply(step, x), jax.tree.leaves(function(x)))


def test_function_name():
    traced = jax.make_jaxpr(jnp.logaddexp)(1.0, 2.0).jaxpr
    while traced.eqns[0].primitive.name != "custom_jvp_call":
        traced = traced.eqns[0].params["jaxpr"].jaxpr
    assert _internals.function_name(traced.eqns[0].params["call_jaxpr"].jaxpr) == "logaddexp"


def test_prune():
    traced = jax.make_jaxpr(lambda x, y: (jax.lax.sin(x), jax.lax.cos(y)))(1.0, 2.0)
    part, used = _internals.prune(traced.jaxpr, [False, True])
    assert ([step.primitive.name for step in part.eqns], used) == (["cos"], [False, True])


def test_wait_for_all_processes(monkeypatch):
    """Real processes meet in `test_devices.py`."""
    assert distributed.global_state.client is None
    _internals.wait_for_all_processes()
    assert "barrier_id: str, timeout_in_ms" in inspect.getdoc(
        _jax.DistributedRuntimeClient.wait_at_barrier
    )
    waits = []
    client = types.SimpleNamespace(wait_at_barrier=lambda _, timeout: waits.append(timeout))
    monkeypatch.setattr(distributed.global_state, "client", client)
    _internals.wait_for_all_processes()
    assert waits == [np.iinfo(np.int32).max]


def test_numpyro_handlers():
    with handlers.trace(), (inner := handlers.block()):
        assert _internals.numpyro_handlers()[1:] == [inner]
    assert not _internals.numpyro_handlers()


def sites(model):
    """The sample sites, as a handler sees them."""
    seen = {}

    class Watch(numpyro.primitives.Messenger):
        def process_message(self, site):
            if site["type"] == "sample":
                seen[site["name"]] = site

    Watch(handlers.seed(model, 0))()
    return seen


def draw(name):
    return numpyro.sample(name, dist.Normal())


def test_is_in_control_flow():
    def model():
        draw("plain")
        scan(lambda *_: (None, draw("scanned")), None, None, length=2)
        cond(True, lambda _: draw("chosen"), lambda _: draw("chosen"), None)

    found = {name: _internals.is_in_control_flow(site) for name, site in sites(model).items()}
    assert found == {"plain": False, "scanned": True, "chosen": True}


def test_is_intervened_on():
    found = sites(handlers.do(lambda: draw("x") + draw("y"), {"x": 1.0}))
    assert [name for name, site in found.items() if _internals.is_intervened_on(site)] == ["x"]
