"""Finds the values that rest on an integer overflow, which JAX lets wrap without a word.

Each integer operation is repeated in floats. A mark on what differs follows the values downstream,
so an overflow in a branch that is not taken does no harm. Unsigned integers of 32 bits or more are
left to wrap, as hashes and random bits need.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from cfjax import _internals
from cfjax._checks import is_traced
from cfjax.scm import jaxprs
from cfjax.scm.counts import COUNT
from cfjax.scm.invertible import is_marked
from cfjax.scm.tape import ELEMENTWISE, MOVES

_ARITHMETIC = {"abs", "add", "convert_element_type", "cumprod", "cumsum", "dot_general", "mul"}
_ARITHMETIC |= {"integer_pow", "neg", "reduce_prod", "reduce_sum", "scatter-add", "scatter-mul"}
_ARITHMETIC |= {"shift_left", "square", "sub"}
_LOGIC = {"and": False, "or": True}  # the value that decides each
_Outputs = tuple[list[jax.Array], jax.Array]  # of a branch or loop, and one mark for them all


class Marked(NamedTuple):
    """An array, and which elements rest on an overflow. None if none can."""

    value: Any
    wrong: Any = None
    size: float = math.inf  # a limit on its integers, which spares most operations their check

    @property
    def marks(self) -> jax.Array:
        wrong = False if self.wrong is None else self.wrong
        return jnp.broadcast_to(wrong, np.shape(self.value))


def find(function: Callable[[], Sequence[jax.Array]]) -> list[jax.Array | None]:
    """For each output, whether any of it rests on an overflow. None if none can."""
    closed = jax.make_jaxpr(function)()
    if not _is_at_risk(closed.jaxpr):
        return [None] * len(closed.out_avals)
    return [_any([x]) for x in jaxprs.replay(closed, _step, [], _lift)]


def can_wrap(name: str, source: np.dtype, target: np.dtype) -> bool:
    """Whether a primitive with that first input and that output can overflow."""
    if name not in _ARITHMETIC or not jnp.issubdtype(target, jnp.integer):
        return False
    if name == "convert_element_type" and np.can_cast(source, target):
        return False
    return target.kind == "i" or target.itemsize < 4


def fits(value: jax.Array, dtype: np.dtype) -> jax.Array:
    """Whether a float lies within an integer type's range, but for its fraction."""
    info = jnp.iinfo(dtype)
    return (jnp.trunc(value) >= float(info.min)) & (value < float(info.max + 1))


def _can_wrap(step: core.JaxprEqn) -> bool:
    name, ends = step.primitive.name, (*step.invars[:1], *step.outvars[:1])
    return name in _ARITHMETIC and can_wrap(name, *(x.aval.dtype for x in ends))  # type: ignore[attr-defined]


def _is_at_risk(jaxpr: core.Jaxpr) -> bool:
    return any(map(_can_wrap, jaxprs.walk(jaxpr)))


def _any(values: Sequence[Marked]) -> jax.Array | None:
    return _either([jnp.any(x.wrong) for x in values if x.wrong is not None])


def _either(marks: Sequence[Any]) -> jax.Array | None:
    marks = [x for x in marks if x is not None]
    return functools.reduce(jnp.logical_or, marks) if marks else None


def _step(step: core.JaxprEqn, *inputs: Marked) -> list[Marked]:
    if is_marked(step):  # the library's own functions do not overflow, but a count hides NaN
        outputs = _internals.apply(step, *(x.value for x in inputs))
        nans = [jnp.isnan(x.value).any() for x in inputs if step.params["name"] == COUNT]
        return [Marked(x, _either([_any(inputs), *nans])) for x in outputs]
    if inner := jaxprs.callee(step):
        return jaxprs.replay(inner, _step, inputs, _lift)
    name, values = step.primitive.name, [x.value for x in inputs]
    if name in _CONTROL and any(map(_is_at_risk, core.jaxprs_in_params(step.params))):
        outputs, wrong = _CONTROL[name](step, *values)
        return [Marked(x, _either([wrong, _any(inputs)])) for x in outputs]
    outputs = _internals.apply(step, *values)
    size, own = _size(step, inputs), None
    if _can_wrap(step) and not size <= -jnp.iinfo(outputs[0].dtype).min - 1:
        own = _wraps(step, values, outputs[0])
    inherited = _inherit(step, inputs)
    return [Marked(x, _either([own, old]), size) for x, old in zip(outputs, inherited, strict=True)]


def _lift(value: Any) -> Marked:  # noqa: ANN401
    known = not is_traced(value) and jnp.issubdtype(value.dtype, jnp.integer)
    size = float(abs(np.asarray(value, float)).max(initial=0)) if known else math.inf
    return Marked(value, size=size)


def _size(step: core.JaxprEqn, inputs: Sequence[Marked]) -> float:
    """A limit on the magnitude of a primitive's signed integers, from its inputs' limits."""
    name, sizes = step.primitive.name, [1 if x.value.dtype == bool else x.size for x in inputs]
    if not all(jnp.issubdtype(x.aval.dtype, jnp.signedinteger) for x in step.outvars):  # type: ignore[attr-defined]
        return math.inf
    if name in MOVES or name in ("convert_element_type", "max", "min", "select_n", "stop_gradient"):
        return max(sizes)
    if name == "dynamic_slice":
        return sizes[0]
    if name in ("add", "sub"):
        return sum(sizes)
    if name in ("mul", "dot_general", "reduce_sum"):
        return math.prod(max(x, 1) for x in sizes) * (
            1 if name == "mul" else np.size(inputs[0].value)
        )
    if name in ("argmax", "argmin"):
        return np.size(inputs[0].value)
    return max(step.params["shape"]) if name == "iota" else math.inf


def _inherit(step: core.JaxprEqn, inputs: Sequence[Marked]) -> Sequence[Any]:
    name, count = step.primitive.name, len(step.outvars)
    if all(x.wrong is None for x in inputs):
        return [None] * count
    if name in MOVES:
        return _internals.apply(step, *(x.marks for x in inputs))
    if name in ("gather", "dynamic_slice"):
        table, *indices = inputs
        if table.wrong is None:
            return [_any(indices)]
        marks = table.marks.astype(table.value.dtype)
        (picked,) = _internals.apply(step, marks, *(x.value for x in indices))
        return [_either([picked == 1, _any(indices)])]
    if name == "select_n":
        which, *cases = inputs
        return [which.marks | jax.lax.select_n(which.value, *(x.marks for x in cases))]
    if name in _LOGIC and inputs[0].value.dtype == bool:
        decides = [(x.value == _LOGIC[name]) & ~x.marks for x in inputs]
        return [(inputs[0].marks | inputs[1].marks) & ~decides[0] & ~decides[1]]
    if name in ELEMENTWISE:
        return [_either([x.wrong for x in inputs])]
    return [_any(inputs)] * count


def _wraps(step: core.JaxprEqn, inputs: Sequence[Any], result: jax.Array) -> jax.Array:
    """A wrap moves a result by its type's whole range, which no rounding of a float does."""
    name, params, reals = step.primitive.name, step.params, [jnp.asarray(x, float) for x in inputs]
    if jnp.issubdtype(inputs[0].dtype, jnp.floating):  # a cast, which stops at the range's end
        return ~fits(reals[0], result.dtype) & ~jnp.isnan(reals[0])
    if name == "convert_element_type":
        true = reals[0]
    elif name == "shift_left":
        true = reals[0] * 2 ** reals[1]
    elif name == "dot_general":
        true = jax.lax.dot_general(reals[0], reals[1], params["dimension_numbers"])
    elif name.startswith("scatter"):
        scatter = jax.lax.scatter_add if name == "scatter-add" else jax.lax.scatter_mul
        dimensions = params["dimension_numbers"]
        true = scatter(reals[0], inputs[1], reals[2], dimensions, mode=params["mode"])
    else:
        (true,) = _internals.apply(step, *reals)
    return abs(true - result) > jnp.iinfo(result.dtype).max / 2


def _call(closed: core.ClosedJaxpr, *args: jax.Array) -> _Outputs:
    outputs = jaxprs.replay(closed, _step, [*map(Marked, args)], _lift)
    return [x.value for x in outputs], Marked(0, _any(outputs)).marks


def _cond(step: core.JaxprEqn, index: jax.Array, *args: jax.Array) -> _Outputs:
    branches = [functools.partial(_call, x) for x in step.params["branches"]]
    return jax.lax.switch(index, branches, *args)


def _while(step: core.JaxprEqn, *args: jax.Array) -> _Outputs:
    params, first = step.params, step.params["cond_nconsts"]
    second = first + params["body_nconsts"]
    test = functools.partial(_call, params["cond_jaxpr"], *args[:first])

    def advance(state: tuple) -> tuple:
        carry, wrong = _call(params["body_jaxpr"], *args[first:second], *state[0])
        return carry, state[1] | wrong | test(*carry)[1]

    start = list(args[second:]), test(*args[second:])[1]
    return jax.lax.while_loop(lambda state: test(*state[0])[0][0], advance, start)


def _scan(step: core.JaxprEqn, *args: jax.Array) -> _Outputs:
    """Rows have one axis more outside the body. The parameters that count them vary with JAX."""
    body, length, reverse = (step.params[x] for x in ("jaxpr", "length", "reverse"))
    whole = sum(x.ndim == y.ndim for x, y in zip(args, body.in_avals, strict=True))
    carried = sum(x.aval.ndim == y.ndim for x, y in zip(step.outvars, body.out_avals, strict=True))  # type: ignore[attr-defined]
    fixed, start, rows = args[: whole - carried], list(args[whole - carried : whole]), args[whole:]

    def advance(carry: list, row: tuple) -> tuple:
        outputs, wrong = _call(body, *fixed, *carry, *row)
        return outputs[:carried], (outputs[carried:], wrong)

    found: tuple = jax.lax.scan(advance, start, rows, length, reverse)
    carry, (outputs, wrong) = found
    return [*carry, *outputs], wrong.any()


_CONTROL: dict[str, Callable] = {"cond": _cond, "while": _while, "scan": _scan}
