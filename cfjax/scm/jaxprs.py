"""Replays a traced function, one primitive at a time."""

import hashlib
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from cfjax import _internals

# The primitives that only call a function, and the parameter that holds it.
_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "checkpoint": "jaxpr", "closed_call": "call_jaxpr"}
_CALLS |= {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
# The parameters that hold custom derivatives, which are new closures at each trace.
_DERIVATIVES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}
_DIGESTS = weakref.WeakKeyDictionary[Any, bytes]()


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


def walk(
    jaxpr: core.Jaxpr, into: Callable[[core.JaxprEqn], bool] = lambda _: True
) -> Iterator[core.JaxprEqn]:
    """Every primitive, in calls, branches and loops too."""
    for step in jaxpr.eqns:
        yield step
        for inner in core.jaxprs_in_params(step.params) if into(step) else ():
            yield from walk(inner, into)


def digest(traced: core.ClosedJaxpr | core.Jaxpr) -> bytes:
    """Of all that a traced function computes, with its constants."""
    if traced not in _DIGESTS:
        closed = isinstance(traced, core.ClosedJaxpr)
        jaxpr, found = traced.jaxpr if closed else traced, hashlib.sha256()  # type: ignore[union-attr]
        for value in traced.consts if closed else ():  # type: ignore[union-attr]
            is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
            found.update(np.asarray(jax.random.key_data(value) if is_key else value).tobytes())
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        places = {var: place for place, var in enumerate(inputs)}

        def name(x: Any) -> object:  # noqa: ANN401
            if isinstance(x, core.Literal):
                return np.asarray(x.val, x.aval.dtype).tobytes(), x.aval  # type: ignore[attr-defined]
            return places.setdefault(x, len(places))

        steps = [
            (x.primitive.name, spell(x.params), [*map(name, x.invars)], [*map(name, x.outvars)])
            for x in jaxpr.eqns
        ]
        found.update(repr([[x.aval for x in inputs], steps, [*map(name, jaxpr.outvars)]]).encode())
        _DIGESTS[traced] = found.digest()
    return _DIGESTS[traced]


def spell(value: Any) -> Hashable:  # noqa: ANN401
    """A primitive's parameters, so that they are equal if it computes the same values."""
    if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
        return digest(value)
    if isinstance(value, dict):
        return tuple((name, spell(x)) for name, x in value.items() if name not in _DERIVATIVES)
    return tuple(map(spell, value)) if isinstance(value, tuple | list) else value
