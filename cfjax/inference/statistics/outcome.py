"""Runs a program on units. Every estimator decides its hits here, by running the model."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cfjax import _arrays, _compilation
from cfjax._arrays import Array
from cfjax.inference.jaxpr import overflow
from cfjax.scm.program import COMPARISONS, Constants, Program, equal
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
    program: Program, count: int, noise: Values, constants: Constants, solved: Mapping[int, Array]
) -> tuple[Outcome, dict[int, Array], dict[int, Array]]:
    """The outcomes of some units; and for each part of the query's events, its truth and margin.

    Args:
        program: The query.
        count: The number of units.
        noise: The units.
        constants: The query's numbers.
        solved: The equalities on continuous quantities, if the units were made to meet exact
            evidence. Each holds where its entry is true, or where its sides are close.
    """
    noise = _arrays.barrier({name: noise[name] for name in program.noises})
    outcome, truths, margins = _arrays.fetch(_judge(count, program, noise, constants, solved))
    parts, comparisons = _parts(program)
    return (
        outcome,
        dict(zip(parts, truths, strict=True)),
        dict(zip(comparisons, margins, strict=True)),
    )


def _parts(program: Program) -> tuple[list[int], list[int]]:
    parts = program.parts(program.given, *[program.target] * (program.joint is not None))
    return parts, [node for node in parts if program.nodes[node].op in COMPARISONS]


@functools.partial(_compilation.jit, static=1)
def _judge(
    count: int, program: Program, noise: Values, constants: Constants, solved: Mapping[int, Array]
) -> tuple[Outcome, jax.Array, jax.Array]:
    def one(noise: Values, solved: Mapping[int, Array]) -> tuple[Outcome, jax.Array, jax.Array]:
        outcome, values = _unit(program, noise, constants, solved)
        parts, comparisons = _parts(program)
        margins = [program.margin(values, node) for node in comparisons]
        return outcome, jnp.array([values[node] for node in parts]), jnp.array(margins)

    return jax.vmap(one, out_axes=(0, 1, 1), axis_size=count)(noise, solved)


def _unit(
    program: Program, noise: Values, constants: Constants, solved: Mapping[int, jax.Array]
) -> tuple[Outcome, dict[int, jax.Array]]:
    """One unit's outcome, and the value of each node."""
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
    close, pinned = {}, {side for x in solved for side in program.nodes[x].args}
    for node in program.find("<", "<="):
        _, (left, right), discrete = program.nodes[node]
        sides = values[left], values[right]
        tied = equal(*sides, program.resolution) if discrete else program.margin(values, node) == 0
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
    """Each node's value; and the rounding errors of the target, and of each comparison's sides.

    Each float is nudged by half its last place, and the derivative carries that downstream. Each
    node's nudge has its own direction in a plane, so that two of them do not cancel.
    """
    sides = (side for node in program.find(*COMPARISONS) for side in program.nodes[node].args)
    wanted = {program.target, *sides}

    def run(*nudges: jax.Array) -> tuple[dict[int, jax.Array], dict[int, jax.Array]]:
        def adjust(node: int, value: jax.Array) -> jax.Array:
            angle = math.pi * (3 - math.sqrt(5)) * node
            return _nudged(angle, value, *nudges) if value.dtype.kind == "f" else value

        values = program.evaluate(noise, constants, [program.given, program.target], adjust=adjust)
        return {node: values[node] for node in wanted if values[node].dtype.kind == "f"}, values

    along = functools.partial(jax.jvp, run, (0.0, 0.0), has_aux=True)
    _, slopes, values = jax.vmap(along, out_axes=(None, 0, None))(tuple(np.eye(2)))
    errors = dict.fromkeys(wanted, jnp.zeros(()))
    for node, slope in slopes.items():
        error = abs(slope).sum(axis=0)  # XLA would copy the whole derivative for each slice
        errors[node] = jnp.where(jnp.isfinite(error), error, 0)
    return values, errors


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _nudged(angle: float, value: jax.Array, *nudges: jax.Array) -> jax.Array:
    return value


@_nudged.defjvp
def _nudged_jvp(angle: float, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    (value, *_), (slope, x, y) = primals, tangents
    size = float(jnp.finfo(value.dtype).eps) / 2
    nudge = x * (size * math.cos(angle)) + y * (size * math.sin(angle))
    return value, slope + nudge.astype(value.dtype) * value
