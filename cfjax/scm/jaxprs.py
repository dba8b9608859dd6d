"""Replays a traced function, one primitive at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend import core

from cfjax import _internals

# The primitives that only call a function, and the parameter that holds it.
_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "checkpoint": "jaxpr", "closed_call": "call_jaxpr"}
_CALLS |= {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


def replay(
    closed: core.ClosedJaxpr,
    rule: Callable[..., Sequence[Any]],
    args: Sequence[Any],
    lift: Callable[[Any], Any] = lambda value: value,
) -> list[Any]:
    """The outputs, with `rule(primitive, *inputs)` for each primitive and `lift` on constants."""
    jaxpr, values = closed.jaxpr, [*map(lift, closed.consts), *args]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], values, strict=True))

    def read(atom: Any) -> Any:  # noqa: ANN401
        literal = isinstance(atom, core.Literal)
        return lift(np.asarray(atom.val, atom.aval.dtype)) if literal else known[atom]

    for step in jaxpr.eqns:
        known.update(zip(step.outvars, rule(step, *map(read, step.invars)), strict=True))
    return [read(x) for x in jaxpr.outvars]


def callee(step: core.JaxprEqn) -> core.ClosedJaxpr | None:
    """The function that a primitive calls, if that is all it does."""
    if (name := step.primitive.name) not in _CALLS:
        return None
    inner = step.params[_CALLS[name]]
    return inner if isinstance(inner, core.ClosedJaxpr) else core.ClosedJaxpr(inner, [])


def name_of(step: core.JaxprEqn) -> str:
    """A primitive's name; or for `logaddexp`, whose parts hide that it rises, the function's."""
    name, inner = step.primitive.name, callee(step)
    if inner and name == "custom_jvp_call" and _internals.function_name(inner.jaxpr) == "logaddexp":
        return "logaddexp"
    return name


def walk(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Every primitive, in calls, branches and loops too."""
    for step in jaxpr.eqns:
        yield step
        for inner in core.jaxprs_in_params(step.params):
            yield from walk(inner)
