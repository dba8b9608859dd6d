"""For each primitive, bounds on its outputs given bounds on its inputs, none of which is NaN."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cfjax.scm.tape import RISING, Step

Bounds = tuple[jax.Array, jax.Array]
Rule = Callable[..., Sequence[tuple]]  # gives the fields of an `Interval` for each output


class Interval(NamedTuple):
    """Elementwise bounds, with False < True. They say nothing unless `valid`.

    They leave out NaN. Where a value may be NaN, `nan` bounds whether it is.
    """

    low: jax.Array
    high: jax.Array
    valid: Any = True
    nan: "Interval | None" = None


def kind(x: Any) -> str:  # noqa: ANN401
    """NumPy's letter for the kind of an array."""
    return getattr(x.dtype, "kind", "?")  # a random key's dtype has none


def find(step: Step) -> Rule | None:
    """The rule for a step, if there is one."""
    name, source, target = step.name, kind(step.inputs[0]), kind(step.outputs[0])
    if name in ("and", "or", "reduce_and", "reduce_or", "not") and source != "b":
        return None  # on integers these work bit by bit
    if name == "convert_element_type":
        return _truth if target == "b" else _rising if target in "fi" else None
    if name == "select_n":
        return select if len(step.inputs) == 3 else None
    if target == "u" or (name == "div" and target != "f"):
        return None
    if name == "sort":
        return _rising if len(step.inputs) == 1 else None
    if step.moves or step.invertible or name in RISING or name in _ALSO_RISING:
        return _rising
    return _RULES.get(name)


def unknown(step: Step, *inputs: Interval) -> Sequence[tuple]:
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
    """Rises on a domain, and is NaN outside it."""
    (ends,) = _rising(step, Interval(jnp.clip(x.low, low, high), jnp.clip(x.high, low, high)))
    nan = Interval((x.high < low) | (x.low > high), (x.low < low) | (x.high > high))
    return [(*ends, True, nan)]


def _is_finite(step: Step, x: Interval) -> Sequence[tuple]:
    return [(jnp.isfinite(x.low) & jnp.isfinite(x.high), (x.low < math.inf) & (x.high > -math.inf))]


def _truth(step: Step, x: Interval) -> Sequence[tuple]:
    return [((x.low > 0) | (x.high < 0), (x.low != 0) | (x.high != 0))]


def _difference(step: Step, a: Interval, b: Interval) -> Sequence[tuple]:
    """Rises in `a` and falls in `b`."""
    return _rising(step, a, Interval(b.high, b.low))


def _less(step: Step, a: Interval, b: Interval) -> Sequence[tuple]:
    return _rising(step, Interval(a.high, a.low), b)


def _equal(step: Step, a: Interval, b: Interval) -> Sequence[tuple]:
    always = (a.low == b.high) & (a.high == b.low)
    ever = (a.low <= b.high) & (b.low <= a.high)
    if all(step.varying) and step.inputs[0] == step.inputs[1]:  # as in `isnan`
        always = ever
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
    low, high = jnp.where(reaches(crest + math.pi), -1, low), jnp.where(reaches(crest), 1, high)
    return [(low, high, jnp.isfinite(x.high - x.low))]


def select(step: Step, which: Interval, *cases: Interval) -> Sequence[tuple]:
    """Of two cases, only those that may be chosen need valid bounds."""

    def chosen(*ends: jax.Array) -> list[jax.Array]:
        return [jax.lax.select_n(choice, *ends) for choice in (which.low, which.high)]

    low = jnp.minimum(*chosen(*(x.low for x in cases)))
    high = jnp.maximum(*chosen(*(x.high for x in cases)))
    valid = chosen(*(jnp.broadcast_to(x.valid, low.shape) for x in cases))
    return [(low, high, valid[0] & valid[1])]


def _dot(step: Step, a: Interval, b: Interval) -> Sequence[tuple]:
    """Splits a factor by sign, so that each part's product is monotone."""
    if kind(step.outputs[0]) == "b":
        return _rising(step, a, b)
    dtype = jnp.promote_types(step.outputs[0].dtype, a.low.dtype)
    dimensions, flipped = step.params["dimension_numbers"], not step.varying[0]
    x, factor = (b, a) if flipped else (a, b)

    def dot(x: jax.Array, y: jax.Array) -> jax.Array:
        return jax.lax.dot_general(*((y, x) if flipped else (x, y)), dimensions)

    def parts(x: jax.Array) -> Bounds:
        return jnp.maximum(x, 0), jnp.maximum(-x, 0)

    low, high, least, most = (jnp.asarray(end, dtype) for end in (*x[:2], *factor[:2]))
    if not all(step.varying):
        up, down = parts(least)
        return [(dot(low, up) - dot(high, down), dot(high, up) - dot(low, down))]

    def lower(low: jax.Array, high: jax.Array) -> jax.Array:
        (low_up, low_down), (high_up, high_down) = parts(low), parts(high)
        (least_up, least_down), (most_up, most_down) = parts(least), parts(most)
        gain = dot(low_up, least_up) + dot(high_down, most_down)
        return gain - dot(high_up, least_down) - dot(low_down, most_up)

    return [(lower(low, high), -lower(-high, -low))]


def _argmax(step: Step, x: Interval) -> Sequence[tuple]:
    """From the first to the last place that may win."""
    (axis,), dtype = step.params["axes"], step.outputs[0].dtype
    may_win = x.high >= x.low.max(axis, keepdims=True)
    last = may_win.shape[axis] - 1 - jnp.flip(may_win, axis).argmax(axis)
    return [(may_win.argmax(axis).astype(dtype), last.astype(dtype))]


_ALSO_RISING = {"and", "or", "reduce_and", "reduce_or", "reduce_max", "reduce_min", "clamp"}
_ALSO_RISING |= {"cumlogsumexp", "cummax", "cummin"}
_RULES: dict[str, Rule] = {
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
    "is_finite": _is_finite,
    "dot_general": _dot,
    "argmax": _argmax,
}
