"""Gives a function the derivatives of its values, whatever it tells autodiff.

`stop_gradient`, `custom_jvp` and `custom_vjp` can give any derivative, as a straight-through
estimator does. A density needs the true one, and so does telling a mass from a density.
"""

import functools
from collections.abc import Callable, Sequence

import jax
from jax.extend import core

from cfjax import _internals, _linalg
from cfjax.scm import invertible, jaxprs

Function = Callable[..., jax.Array]
_RULES = ("stop_gradient", "custom_jvp_call", "custom_vjp_call")
# A solver's steps, or bits, do not have their result's derivative, so a rule around them stays.
# The estimators cannot bound these, and so never call exact evidence through them reliable.
_OPAQUE = ("while", "scan", "bitcast_convert_type", "pure_callback", "ffi_call")


def faithful(function: Function) -> Function:
    """The same function, traced once for each type of input, and safe under `vmap`."""

    def call(*args: object) -> jax.Array:
        closed = plain(jax.make_jaxpr(function)(*args))
        return core.jaxpr_as_fun(_linalg.serialised(closed))(*jax.tree.leaves(args))[0]

    return jax.jit(call, inline=True)


def plain(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """A traced function without its rules, if it still has a derivative then."""
    steps = jaxprs.walk(closed.jaxpr, into=lambda step: not invertible.is_marked(step))
    if not any(jaxprs.name_of(step) in _RULES for step in steps):
        return closed
    return found if _is_differentiable(found := _without_rules(closed)) else closed


def _without_rules(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
    return jax.make_jaxpr(lambda *args: jaxprs.replay(closed, _step, args))(*closed.in_avals)


def _step(step: core.JaxprEqn, *inputs: jax.Array) -> Sequence[jax.Array]:
    name, inner = jaxprs.name_of(step), jaxprs.callee(step)
    if name == "stop_gradient":
        return inputs
    if name in ("cond", "scan", "while"):
        bodies = {k: v for k, v in step.params.items() if k == "branches" or k.endswith("jaxpr")}
        step = step.replace(params=step.params | jax.tree.map(_without_rules, bodies))
    if inner is None or name == "logaddexp" or invertible.is_marked(step):
        return _internals.apply(step, *inputs)
    if name == "custom_jvp_call" and any(
        x.primitive.name in _OPAQUE for x in jaxprs.walk(inner.jaxpr)
    ):
        return _internals.apply(step, *inputs)
    return jaxprs.replay(inner, _step, inputs)


def _is_differentiable(closed: core.ClosedJaxpr) -> bool:
    """Not where a rule shields what has no derivative in JAX, such as a callback."""
    linearise = functools.partial(jax.linearize, core.jaxpr_as_fun(closed))
    try:
        jax.eval_shape(lambda *args: linearise(*args)[0], *closed.in_avals)
    except (NotImplementedError, TypeError, ValueError):
        return False
    return True
