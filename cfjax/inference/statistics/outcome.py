"""Runs a program on one unit. Every estimator decides its hits here, by running the model."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cfjax.inference.jaxpr import overflow
from cfjax.scm.program import COMPARISONS, Constants, Program
from cfjax.scm.structure import Values

CLOSE = 16  # a comparison is close if its sides are within this many rounding errors
_LOGIC = (*COMPARISONS, "&", "|")


class Outcome(NamedTuple):
    """What a unit says about a query."""

    given: jax.Array
    value: jax.Array  # the target, as a float
    rounding: jax.Array  # the rounding error of `value`
    close: jax.Array  # positive if rounding in an inequality nearly changed the answer
    culprit: jax.Array  # −1, or the first node that is NaN; past the last node, that overflows


def judge(
    program: Program,
    noise: Values,
    constants: Constants,
    solved: Mapping[int, jax.Array] | None = None,
) -> tuple[Outcome, dict[int, jax.Array]]:
    """The outcome, and the value of each node.

    Args:
        program: The query.
        noise: The unit.
        constants: The query's numbers.
        solved: The equalities on continuous quantities, if the unit was made to meet exact
            evidence. Each holds if its entry is true, or if its sides are close.
    """
    values, errors = _evaluate(program, noise, constants)

    def is_close(node: int) -> jax.Array:
        error = sum(errors[side] for side in program.nodes[node].args)
        return abs(program.margin(values, node)) < CLOSE * error

    if solved:
        known = {i: x for i, x in values.items() if program.nodes[i].op not in _LOGIC}
        for node, held in solved.items():
            met = held | is_close(node) | (program.margin(values, node) == 0)
            known[node] = met if program.nodes[node].op == "==" else ~met
        values = program.evaluate(noise, constants, values, known)
    close, pinned = {}, {side for x in solved or () for side in program.nodes[x].args}
    for node in program.find("<", "<="):
        _, (left, right), discrete = program.nodes[node]
        sides = values[left], values[right]
        tied = program.equal(*sides) if discrete else program.margin(values, node) == 0
        # Of a density that is close, one part in CLOSE is in doubt. Of a mass, all of it is.
        is_mass = discrete or left in pinned or right in pinned
        close[node] = (is_close(node) & ~tied) * (CLOSE if is_mass else 1.0)

    given, value = values[program.given], values[program.target].astype(float)
    culprit = jnp.where(given & jnp.isinf(value), program.target, -1)
    evidence = set(program.ancestors([program.given]))
    for node in sorted(values, reverse=True):
        if values[node].dtype.kind == "f" and program.nodes[node].op != "constant":
            broken = jnp.isnan(values[node]).any() & (given | (node in evidence))
            culprit = jnp.where(broken, node, culprit)
    culprit = _overflow(program, noise, constants, given, culprit)
    doubt = _downstream(program, values, close)
    return Outcome(given, value, errors[program.target], doubt, culprit), values


def _overflow(
    program: Program, noise: Values, constants: Constants, given: jax.Array, culprit: jax.Array
) -> jax.Array:
    """The culprit, which is another if the answer rests on an integer overflow."""
    nodes = [*program.find("equation", "forcible"), program.given, program.target]

    def run() -> list[jax.Array]:
        values = program.evaluate(noise, constants, nodes)
        return [values[node] for node in nodes]

    marks = [False if x is None else x for x in overflow.find(run)]
    if marks[-2] is False and marks[-1] is False:
        return culprit
    first = jnp.array(nodes)[jnp.array(marks).argmax()]
    return jnp.where(marks[-2] | (given & marks[-1]), len(program.nodes) + first, culprit)


def _downstream(
    program: Program, values: Mapping[int, jax.Array], close: Mapping[int, jax.Array]
) -> jax.Array:
    """The closeness that reaches the answer. A part that is beyond doubt can decide & or |."""
    found = dict(close)
    for node in sorted(values):
        op, args, _ = program.nodes[node]
        if doubts := [found[x] for x in (node, *args) if x in found]:
            doubts = doubts if values[node].shape else [jnp.max(x) for x in doubts]
            found[node] = functools.reduce(jnp.maximum, doubts)
            for arg in args if op in ("&", "|") else ():
                decides = (values[arg] == (op == "|")) & (found.get(arg, 0) == 0)
                found[node] = jnp.where(decides, 0, found[node])
    return jnp.maximum(*(found.get(x, 0.0) for x in (program.given, program.target)))


def _evaluate(
    program: Program, noise: Values, constants: Constants
) -> tuple[dict[int, jax.Array], dict[int, jax.Array]]:
    """Each node's value and rounding error.

    Each float is nudged by half its last place, and the derivative carries that downstream. Each
    node's nudge has its own direction in a plane, so that two of them do not cancel.
    """

    def run(nudge: jax.Array) -> tuple[dict[int, jax.Array], dict[int, jax.Array]]:
        def adjust(node: int, value: jax.Array) -> jax.Array:
            if value.dtype.kind != "f":
                return value
            angle = math.pi * (3 - math.sqrt(5)) * node
            size = nudge[0] * math.cos(angle) + nudge[1] * math.sin(angle)
            return _nudged(value, size.astype(value.dtype))

        values = program.evaluate(noise, constants, [program.given, program.target], adjust=adjust)
        return {node: x for node, x in values.items() if x.dtype.kind == "f"}, values

    slopes, values = jax.jacfwd(run, has_aux=True)(np.zeros(2))
    errors = {node: jnp.zeros(()) for node in values}
    for node, slope in slopes.items():
        error = abs(slope[..., 0]) + abs(slope[..., 1])
        errors[node] = jnp.where(jnp.isfinite(error), error, 0)
    return values, errors


@jax.custom_jvp
def _nudged(value: jax.Array, size: jax.Array) -> jax.Array:
    return value


_nudged.defjvps(
    lambda tangent, *_: tangent,
    lambda size, value, *_: size * value * (jnp.finfo(value.dtype).eps / 2),
)


def blame(program: Program, culprit: int) -> str:
    """Says which node was not a number, or overflowed."""
    overflows, node = divmod(culprit, len(program.nodes))
    op, _, name = program.nodes[node]
    if overflows:
        where = f"the equation for {name!r}" if op in ("equation", "forcible") else "the query"
        return f"an integer overflows in {where}: compute in floats, or set jax_enable_x64"
    if op in ("equation", "forcible"):
        return f"the equation for {name!r} gave NaN or infinity"
    if op == "noise":
        return f"the noise {name!r} gave NaN: check its parameters"
    return f"the query's {op} gave NaN or infinity"
