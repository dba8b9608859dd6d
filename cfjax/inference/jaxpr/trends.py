"""Which outputs of a tape are certainly affine, or monotone. Those cannot hide a thin piece."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from cfjax.scm.tape import RISING, Slot, Step, Tape

# An offset is any function of the arguments that were given that degree.
CONSTANT, OFFSET, AFFINE, CURVED = range(4)
_RISING = RISING | {"clamp", "erf_inv", "log", "log1p", "reduce_max", "reduce_min", "sqrt"}
# For each input, whether the output rises with it.
_SIGNS = {"neg": [-1], "erfc": [-1], "sub": [1, -1], "gt": [1, -1], "ge": [1, -1]}
_SIGNS |= {"lt": [-1, 1], "le": [-1, 1]}


class Trend(NamedTuple):
    """The sources that a value may rise with, and those that it may fall with."""

    rises: frozenset = frozenset()
    falls: frozenset = frozenset()


def is_affine(tape: Tape, degrees: Sequence[int] | None = None) -> list[bool]:
    """For each output, whether it is affine in the arguments of that degree, plus an offset."""

    def rule(step: Step, *inputs: int) -> list[int]:
        keeps = max(inputs) < AFFINE or step.is_linear(inputs)
        return [max(inputs) if keeps else CURVED] * len(step.outputs)

    found = tape.run(rule, degrees or [AFFINE] * len(tape.inputs), lambda _: CONSTANT)
    return [degree < CURVED for degree in found]


def directions(tape: Tape, sources: Sequence[Collection]) -> list[Trend]:
    """Each output's trend, where each argument rises with its `sources`."""

    def rule(step: Step, *inputs: Trend) -> list[Trend]:
        rises, falls = set[object](), set[object]()
        for sign, (up, down) in zip(signs(step), inputs, strict=False):
            rises |= up if sign > 0 else down if sign < 0 else up | down
            falls |= down if sign > 0 else up if sign < 0 else up | down
        return [Trend(frozenset(rises), frozenset(falls))] * len(step.outputs)

    return tape.run(rule, [Trend(frozenset(x)) for x in sources], lambda _: Trend())


def signs(step: Step) -> list[int]:
    """For each input: 1 if the outputs rise with it, −1 if they fall, and 0 if they may do both."""
    name, count = step.name, len(step.inputs)
    if name in _SIGNS:
        return _SIGNS[name]
    if name in ("mul", "dot_general") or (name == "div" and not step.varying[1]):
        factors = [np.asarray(x, float) for x in step.inputs if not isinstance(x, Slot)]
        return [sum(int((x >= 0).all()) - int((x <= 0).all()) for x in factors)] * count
    odd = name == "integer_pow" and step.params["y"] > 0 and step.params["y"] % 2
    widens = name == "convert_element_type" and step.outputs[0].dtype.kind in "fi"
    return [int(name in _RISING or step.moves or step.invertible or odd or widens)] * count
