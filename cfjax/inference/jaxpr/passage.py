"""How a tape's first argument, a noise, passes to its outputs while the others stay fixed."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from cfjax.inference.jaxpr import trends
from cfjax.scm.counts import COUNT
from cfjax.scm.invertible import MARK
from cfjax.scm.tape import ELEMENTWISE, SEARCH, STEPS, SUMS, Slot, Step, Tape

_OWN = -1  # each element has a direction of its own
_LOOPS = ("while", "scan")


class Course(NamedTuple):
    """That of a value that the noise reaches.

    Attributes:
        affine: Whether it is so in the noise.
        way: If it is monotone in each element of the noise, a label for its direction, and a sign.
            Values with equal ways move together. The label 0 is the noise's own.
        guessed: Whether that takes a loop to be monotone.
    """

    affine: bool
    way: tuple[int, int] | None
    guessed: bool = False


class Passage(NamedTuple):
    """What holds whatever the numbers.

    Attributes:
        courses: For each output; None if the noise does not reach it.
        gates: The places of monotone steps with discrete results, or of an argmax, such that the
            noise reaches the outputs through those alone. None if it has another path.
        elementwise: Whether no element of the noise meets another before the gates.
    """

    courses: list[Course | None]
    gates: tuple[int, ...] | None
    elementwise: bool


def trace(tape: Tape) -> Passage:
    """Follows the noise to the outputs, and then only as far as the gates."""
    labels, places = itertools.count(1), {id(step): i for i, step in enumerate(tape.steps)}
    start = [Course(True, (0, 1)), *[None] * (len(tape.inputs) - 1)]
    gates, mixes = list[int](), list[int]()

    def through(step: Step, *inputs: Course | None) -> list[Course | None]:
        return [_course(step, inputs, next(labels)) if any(inputs) else None] * len(step.outputs)

    def up_to_gates(step: Step, *inputs: Course | None) -> list[Course | None]:
        first, *_ = found = through(step, *inputs)
        if first is None:
            return found
        sure = all(x.way and not x.guessed for x in inputs if x)
        if sure and (
            step.name == "argmax" or (is_discrete(step) and first.way and not first.guessed)
        ):
            gates.append(places[id(step)])
            return [None] * len(found)
        same = step.name in (*ELEMENTWISE, MARK, "copy", "erf_inv")
        if not (same and step.outputs[0].shape == tape.inputs[0].shape):
            mixes.append(places[id(step)])
        return found

    escapes = any(tape.run(up_to_gates, start, lambda _: None))
    return Passage(
        tape.run(through, start, lambda _: None), None if escapes else (*gates,), not mixes
    )


def is_smooth(tape: Tape, inputs: Sequence[bool]) -> list[bool]:
    """Whether each output may have a derivative by some of the arguments."""

    def rule(step: Step, *flags: bool) -> list[bool]:
        return [any(flags) and not is_discrete(step, x) for x in step.outputs]

    return tape.run(rule, inputs, lambda _: False)


def is_discrete(step: Step, output: Slot | None = None) -> bool:
    """Whether an output, by default the first, only moves in jumps."""
    is_float = jnp.issubdtype((output or step.outputs[0]).dtype, jnp.floating)
    return not is_float or (step.name in STEPS and step.name != "stop_gradient")


def _course(step: Step, inputs: Sequence[Course | None], label: int) -> Course:
    moving, out = [x for x in inputs if x], step.outputs[0]
    affine = all(x.affine for x in moving) and step.is_linear([x is not None for x in inputs])
    guessed, way = any(x.guessed for x in moving), None
    if all(x.way for x in moving):
        signs = _signs(step, inputs)
        ways = {
            (x.way[0], x.way[1] * s) for x, s in zip(inputs, signs, strict=False) if x and x.way
        }
        (first, sign), *others = ways
        apart = step.name not in SUMS and not step.name.startswith(("reduce", "dot"))
        if sign and not others and (first != _OWN or (apart and len(moving) == 1)):
            way = first, sign
        elif affine or _has_unknown_sign(step, inputs):
            scalar = len(moving) == 1 and first != _OWN
            scalar &= all(not x.shape for x, y in zip(step.inputs, inputs, strict=True) if not y)
            way = (label if scalar else _OWN), 1
        elif step.name in _LOOPS:
            way, guessed = (_OWN, 1), True
    return Course(affine, (label, 1) if way and way[0] == _OWN and not out.shape else way, guessed)


def _signs(step: Step, inputs: Sequence[Course | None]) -> list[int]:
    if step.name in (COUNT, MARK):
        return [1] + [0] * len(inputs)
    if step.name == SEARCH:  # a binary search rises with its query, whatever the array
        return [0, 1]
    if step.name == "select_n":
        return [0] + [1] * len(inputs)
    if step.name in ("gather", "dynamic_slice"):
        return [1] + [0] * len(inputs)
    if step.name in ("and", "or", "not", "reduce_and", "reduce_or"):
        return [(-1 if step.name == "not" else 1) * (step.outputs[0].dtype == bool)] * len(inputs)
    return trends.signs(step)


def _has_unknown_sign(step: Step, inputs: Sequence[Course | None]) -> bool:
    """Whether it is monotone in its one moving input, in a direction that the others decide."""
    first, *rest = inputs
    if step.name == "select_n":
        return (len(rest) == 2 and not any(rest)) if first else True
    return (step.name == "mul" and not all(inputs)) or (step.name == "div" and not any(rest))
