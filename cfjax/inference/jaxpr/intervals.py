"""Interval arithmetic over a tape: bounds on each output, for all arguments in an interval.

The bounds may be loose but are never too tight, whatever the function. So what they rule out is
impossible, and truncating to the rest drops no mass even if a mechanism is not monotone.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from cfjax.inference.jaxpr import interval_rules as rules
from cfjax.inference.jaxpr import overflow
from cfjax.inference.jaxpr.interval_rules import Bounds, Interval, Rule, kind
from cfjax.scm.tape import ELEMENTWISE, Slot, Step, Tape

# Where these span the whole line, they may give NaN inside it: ∞ − ∞, or 0 · ∞.
_CANCELS = {"add", "cumsum", "dot_general", "mul", "reduce_sum", "sub"}
_TESTS = {"eq", "ge", "gt", "is_finite", "le", "lt", "ne"}
_KEEPS_NAN = ELEMENTWISE - {"pow", "select_n"} | {"asin", "atanh", "cosh", "erf_inv", "erfc"}


def enclose(tape: Tape, args: Sequence[Interval]) -> list[Interval]:
    """Bounds on the tape's outputs."""
    return tape.run(_step, args, lambda value: Interval(value, value))


def decide(tape: Tape, args: Sequence[Interval]) -> list[Bounds]:
    """For each of a query's conditions, whether it may hold somewhere, and whether all over.

    A NaN that gets as far as a condition is an error. It is not ruled out, so a draw reports it.
    """
    conditions = {x.number for x in tape.outputs if isinstance(x, Slot)}

    def step(step: Step, *inputs: Interval) -> list[Interval]:
        last = any(slot.number in conditions for slot in step.outputs)
        return _step(step, *(x._replace(nan=None) if last else x for x in inputs))

    bounds = tape.run(step, args, lambda value: Interval(value, value))
    return [(x.high | ~jnp.asarray(x.valid), x.low & x.valid) for x in bounds]


def is_tight(tape: Tape) -> bool:
    """Whether the bounds close in on each output as the arguments' intervals shrink."""
    return all(
        rules.find(step)
        or not any(isinstance(x, Slot) and x.dtype.kind == "f" for x in step.inputs)
        for step in tape.steps
    )


def _step(step: Step, *inputs: Interval) -> list[Interval]:
    rule = rules.find(step) or rules.unknown
    outputs = [Interval(*bounds) for bounds in rule(step, *inputs)]
    if any(x.nan for x in inputs):
        outputs = _with_nan(step, inputs, outputs)
    needed = inputs[:1] if rule is rules.select else inputs  # it knows which cases matter
    valid = functools.reduce(jnp.logical_and, (x.valid for x in needed))
    types = inputs[0].low.dtype, outputs[0].low.dtype
    if rule is not rules.unknown and overflow.can_wrap(step.name, *types):
        valid &= _fits(rule, step, inputs)

    def check(x: Interval) -> Interval:
        sound = x.low <= x.high if kind(x.low) in "fi" else True  # not if either is NaN
        if step.name in _CANCELS and kind(x.low) == "f":
            sound &= ~jnp.isnan(x.low + x.high)
        sound = (sound & x.valid) | (x.nan.low if x.nan else False)
        return x._replace(valid=valid & jnp.all(sound))

    return [check(x) for x in outputs]


def _fits(rule: Rule, step: Step, inputs: Sequence[Interval]) -> jax.Array:
    """Whether an operation's integers cannot overflow, which its bounds in floats show."""
    reals = [Interval(jnp.asarray(x.low, float), jnp.asarray(x.high, float)) for x in inputs]
    ((low, high, *_),) = reals if step.name == "convert_element_type" else rule(step, *reals)
    return jnp.all(overflow.fits(jnp.stack([low, high]), step.outputs[0].dtype))


def _with_nan(step: Step, inputs: Sequence[Interval], outputs: list[Interval]) -> list[Interval]:
    """Corrects bounds that were found as if no input could be NaN."""
    flags: list[Any] = [x.nan or _no_nan(x) for x in inputs]
    if step.name == "select_n" and len(inputs) == 3:
        ((low, high, _),) = rules.select(step, inputs[0], *flags[1:])
        return [outputs[0]._replace(nan=Interval(low, high))]
    if step.moves:

        def move(end: int) -> Sequence[jax.Array]:
            pairs = zip(inputs, flags, strict=True)
            return step.apply(
                *(f[end].astype(x.low.dtype) if kind(x.low) == "f" else x.low for x, f in pairs)
            )

        moved = zip(outputs, move(0), move(1), strict=True)
        return [x._replace(nan=Interval(low > 0, high > 0)) for x, low, high in moved]
    keeps = step.name in _KEEPS_NAN and step.params.get("y") != 0  # NaN ** 0 is 1
    if step.name in _TESTS or (keeps and kind(outputs[0].low) == "f"):
        (x,) = outputs
        own: list[Any] = [*(y.nan for y in inputs if y.nan), x.nan or _no_nan(x)]
        always, ever = (functools.reduce(jnp.logical_or, (f[end] for f in own)) for end in (0, 1))
        if step.name == "ne":
            return [x._replace(low=x.low | always, high=x.high | ever)]
        if step.name in _TESTS:
            return [x._replace(low=x.low & ~ever, high=x.high & ~always)]
        return [x._replace(nan=Interval(always, ever))]
    none = ~jnp.stack([jnp.any(x.high) for x in flags]).any()
    return [x._replace(valid=jnp.all(x.valid) & none) for x in outputs]


def _no_nan(x: Interval) -> Interval:
    never = jnp.zeros(jnp.shape(x.low), bool)
    return Interval(never, never)
