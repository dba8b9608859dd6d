"""Interval arithmetic over a tape: bounds on each output, for all arguments in an interval.

The bounds may be loose but are never too tight, whatever the function. So what they rule out is
impossible, and truncating to the rest drops no mass even if a mechanism is not monotone.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cfjax.inference.tape import RISING, Slot, Step, Tape

Bounds = tuple[jax.Array, jax.Array]


class Interval(NamedTuple):
    """Elementwise bounds, with False < True. They say nothing unless `valid`."""

    low: jax.Array
    high: jax.Array
    valid: Any = True


def enclose(tape: Tape, args: Sequence[Interval]) -> list[Interval]:
    """Bounds on the tape's outputs."""
    return tape.run(_step, args, lambda value: Interval(value, value))


def is_tight(tape: Tape) -> bool:
    """Whether the bounds close in on each output as the arguments' intervals shrink."""
    return all(
        _rule(step) or not any(isinstance(x, Slot) and x.dtype.kind == "f" for x in step.inputs)
        for step in tape.steps
    )


def _step(step: Step, *inputs: Interval) -> list[Interval]:
    rule = _rule(step) or _unknown
    outputs = [Interval(*bounds) for bounds in rule(step, *inputs)]
    valid = functools.reduce(jnp.logical_and, (x.valid for x in inputs))

    def check(x: Interval) -> Interval:
        ordered = jnp.all(x.low <= x.high) if _kind(x.low) in "fi" else True  # NaN, or overflow
        return x._replace(valid=valid & jnp.all(x.valid) & ordered)

    return [check(x) for x in outputs]


def _kind(x: Any) -> str:  # noqa: ANN401
    return getattr(x.dtype, "kind", "?")  # a random key's dtype has none


def _rule(step: Step) -> Callable[..., Sequence[tuple]] | None:
    name, source, target = step.name, _kind(step.inputs[0]), _kind(step.outputs[0])
    if name in ("and", "or", "reduce_and", "reduce_or", "not") and source != "b":
        return None  # on integers these work bit by bit
    if name == "convert_element_type":
        return _rising if source == "b" or target == "f" or source + target == "fi" else None
    if target == "u" or (name == "div" and target != "f"):
        return None
    if name == "sort":
        return _rising if len(step.inputs) == 1 else None
    if step.moves or step.invertible or name in RISING or name in _ALSO_RISING:
        return _rising
    return _RULES.get(name)


def _unknown(step: Step, *inputs: Interval) -> Sequence[tuple]:
    """Exact where no input varies, as for a table of a flag that is the same all over."""
    same = [jnp.all(x.low == x.high) for x in inputs if x.low is not x.high]
    outputs = step.apply(*(x.low for x in inputs))
    return [(x, x, jnp.array(same, bool).all()) for x in outputs]


def _rising(step: Step, *inputs: Interval) -> Sequence[tuple]:
    ends = (step.apply(*(x.low for x in inputs)), step.apply(*(x.high for x in inputs)))
    return list(zip(*ends, strict=True))


def _falling(step: Step, x: Interval) -> Sequence[tuple]:
    return _rising(step, Interval(x.high, x.low))


def _within(low: float, high: float, step: Step, x: Interval) -> Sequence[tuple]:
    """Rises on a domain, and is NaN outside it. That is reported when the model runs."""
    return _rising(step, Interval(jnp.clip(x.low, low, high), jnp.clip(x.high, low, high)))


def _difference(step: Step, a: Interval, b: Interval) -> Sequence[tuple]:
    """Rises in `a` and falls in `b`."""
    return _rising(step, a, Interval(b.high, b.low))


def _less(step: Step, a: Interval, b: Interval) -> Sequence[tuple]:
    return _rising(step, Interval(a.high, a.low), b)


def _equal(step: Step, a: Interval, b: Interval) -> Sequence[tuple]:
    always = (a.low == b.high) & (a.high == b.low)
    ever = (a.low <= b.high) & (b.low <= a.high)
    return [(always, ever) if step.name == "eq" else (~ever, ~always)]


def _hull(values: Sequence[jax.Array]) -> Bounds:
    return functools.reduce(jnp.minimum, values), functools.reduce(jnp.maximum, values)


def _corners(step: Step, a: Interval, b: Interval) -> Sequence[tuple]:
    """Monotone in each argument, in a direction that the other sets."""
    ends = [(x.low,) if x.low is x.high else (x.low, x.high) for x in (a, b)]
    valid: Any = True
    if step.name == "div":
        valid = (b.low > 0) | (b.high < 0)
    elif step.name == "pow":
        valid = a.low >= 0
    return [(*_hull([step.apply(x, y)[0] for x in ends[0] for y in ends[1]]), valid)]


def _even(step: Step, x: Interval) -> Sequence[tuple]:
    """Rises with |x|."""
    nearest = jnp.maximum(jnp.maximum(x.low, -x.high), 0)
    return _rising(step, Interval(nearest, jnp.maximum(-x.low, x.high)))


def _power(step: Step, x: Interval) -> Sequence[tuple]:
    exponent = step.params["y"]
    if exponent > 0:
        return _rising(step, x) if exponent % 2 else _even(step, x)
    return [(*_hull([step.apply(x.low)[0], step.apply(x.high)[0]]), (x.low > 0) | (x.high < 0))]


def _wave(step: Step, x: Interval) -> Sequence[tuple]:
    def reaches(phase: float) -> jax.Array:
        return jnp.ceil((x.low - phase) / math.tau) <= jnp.floor((x.high - phase) / math.tau)

    crest = math.pi / 2 * (step.name == "sin")
    low, high = _hull([step.apply(x.low)[0], step.apply(x.high)[0]])
    return [(jnp.where(reaches(crest + math.pi), -1, low), jnp.where(reaches(crest), 1, high))]


def _select(step: Step, which: Interval, *cases: Interval) -> Sequence[tuple]:
    if len(cases) > 2:
        return _unknown(step, which, *cases)
    lows, highs = (
        [step.apply(choice, *ends)[0] for choice in (which.low, which.high)]
        for ends in ([x.low for x in cases], [x.high for x in cases])
    )
    return [(_hull(lows)[0], _hull(highs)[1])]


def _dot(step: Step, a: Interval, b: Interval) -> Sequence[tuple]:
    (mid_a, radius_a), (mid_b, radius_b) = (
        ((x.high + x.low) / 2, (x.high - x.low) / 2) for x in (a, b)
    )
    if _kind(a.low) + _kind(b.low) != "ff":
        return _unknown(step, a, b)
    (middle,) = step.apply(mid_a, mid_b)
    radius = step.apply(abs(mid_a) + radius_a, radius_b)[0] + step.apply(radius_a, abs(mid_b))[0]
    return [(middle - radius, middle + radius)]


def _argmax(step: Step, x: Interval) -> Sequence[tuple]:
    """From the first to the last place that may win."""
    (axis,), dtype = step.params["axes"], step.outputs[0].dtype
    may_win = x.high >= x.low.max(axis, keepdims=True)
    last = may_win.shape[axis] - 1 - jnp.flip(may_win, axis).argmax(axis)
    return [(may_win.argmax(axis).astype(dtype), last.astype(dtype))]


_ALSO_RISING = {"and", "or", "reduce_and", "reduce_or", "reduce_max", "reduce_min", "clamp"}
_ALSO_RISING |= {"cumlogsumexp", "cummax", "cummin"}
_RULES: dict[str, Callable[..., Sequence[tuple]]] = {
    **dict.fromkeys(["neg", "not", "erfc"], _falling),
    **dict.fromkeys(["log", "sqrt"], functools.partial(_within, 0, math.inf)),
    **dict.fromkeys(["erf_inv", "atanh", "asin"], functools.partial(_within, -1, 1)),
    **dict.fromkeys(["sub", "gt", "ge"], _difference),
    **dict.fromkeys(["lt", "le"], _less),
    **dict.fromkeys(["eq", "ne"], _equal),
    **dict.fromkeys(["mul", "div", "pow"], _corners),
    **dict.fromkeys(["abs", "square", "cosh"], _even),
    **dict.fromkeys(["sin", "cos"], _wave),
    "log1p": functools.partial(_within, -1, math.inf),
    "integer_pow": _power,
    "select_n": _select,
    "dot_general": _dot,
    "argmax": _argmax,
}
