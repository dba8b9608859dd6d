"""How a query's comparisons depend on the noise, whatever the values of parameters and constants.

It is read from the equations' operations, and so never misses any dependence.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from cfjax._compilation import planned
from cfjax.inference.jaxpr import trends
from cfjax.inference.noise.space import Space
from cfjax.scm.program import COMPARISONS, Constants
from cfjax.scm.structure import Values
from cfjax.scm.tape import Tape


class Recording(NamedTuple):
    """A tape from the noise and all numbers to the margin of each comparison, and the target.

    Attributes:
        tape: The operations.
        outputs: The node behind each of its outputs.
        noises: The name of the noise in each of its first inputs.
        numbers: For each later input, its constant's index, or its parameter's or law's name.
    """

    tape: Tape
    outputs: list[int]
    noises: list[str]
    numbers: list[int | str]


class Dependence(NamedTuple):
    """Each field but `affine` has an entry for each comparison."""

    on: dict[int, frozenset[int]]  # the coordinates that it depends on
    smoothly: dict[int, frozenset[int]]  # one more than the last coordinate is the other noise
    trends: dict[int, trends.Trend]  # the noises that its margin may rise with, and fall with
    affine: frozenset[int]  # margins that are affine in the continuous noise, plus an offset


def owner(path: tuple) -> Any:  # noqa: ANN401
    """Whose a leaf is: the name of a parameter or noise, or else the index of a constant."""
    names = (x.key for x in path if isinstance(x, jax.tree_util.DictKey))
    return next(names, getattr(path[-1], "idx", None))


@planned
def record(space: Space) -> Recording:
    """Traces the query once."""
    program, types = space.program, space.structure.types
    comparisons = program.find(*COMPARISONS)

    def run(point: Values, constants: Constants, space: Space) -> list[jax.Array]:
        wanted = [*comparisons, program.target]
        values = space.program.evaluate(space.noise(point), constants, wanted)
        return [*(program.margin(values, node) for node in comparisons), values[program.target]]

    point = {name: types[name] for name in sorted(program.noises)}
    details = (node.detail for node in program.nodes if node.op == "constant")
    constants = [jax.ShapeDtypeStruct(shape, dtype) for _, shape, dtype in details]
    numbers = constants, jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, _type(x)), space)
    owners = [owner(path) for path, _ in jax.tree.leaves_with_path(numbers)]
    return Recording(Tape(run, point, *numbers), [*comparisons, program.target], [*point], owners)


def _type(array: np.ndarray) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(array.dtype)


@planned
def dependence(space: Space) -> Dependence:
    """Analyses the query once."""
    (tape, (*comparisons, _), noises, numbers), count = record(space), len(space.coordinates)
    laws = space.program.model.noise

    def sources(smooth: bool) -> dict[int, frozenset[int]]:
        masks = [np.zeros((math.prod(x.shape), count + 1), bool) for x in tape.inputs]
        named = dict(zip(noises, masks, strict=False))
        for column, (name, element) in enumerate(space.coordinates):
            named[name][element, column] = not (smooth and space.is_discrete(column))
        for name in space.opaque:
            named[name][:, count] = smooth and not laws[name].is_discrete
        inputs = [
            x.reshape(*slot.shape, count + 1) for x, slot in zip(masks, tape.inputs, strict=True)
        ]
        rows = (x.reshape(-1, count + 1) for x in tape.dependence(inputs, smooth=smooth))
        found = (frozenset(np.flatnonzero(x.any(axis=0)).tolist()) for x in rows)
        return dict(zip(comparisons, found, strict=False))

    if not comparisons or not noises:
        nothing = dict.fromkeys(comparisons, frozenset[int]())
        return Dependence(nothing, nothing, {}, frozenset())
    continuous = {x.noise for i, x in enumerate(space.coordinates) if not space.is_discrete(i)}
    degrees = [trends.AFFINE if name in continuous else trends.OFFSET for name in noises]
    affine = trends.is_affine(tape, degrees + [trends.CONSTANT] * len(numbers))
    found = trends.directions(tape, [{name} for name in noises] + [set()] * len(numbers))
    return Dependence(
        sources(False),
        sources(True),
        dict(zip(comparisons, found, strict=False)),
        frozenset(node for node, flag in zip(comparisons, affine, strict=False) if flag),
    )


def needs(space: Space, conditions: Iterable[int]) -> frozenset[int]:
    """The coordinates that some conditions depend on."""
    on = dependence(space).on
    return frozenset[int]().union(*(on[y] for x in conditions for y in space.program.conditions(x)))


def continuous_equalities(
    space: Space, nodes: Iterable[int], ops: tuple[str, ...] = ("==",)
) -> tuple[int, ...]:
    """Those of the nodes that equate quantities which continuous noise moves smoothly."""
    program = space.program
    unsure = [x for x in nodes if program.nodes[x].op in ops and not program.nodes[x].detail]
    return tuple(node for node in unsure if dependence(space).smoothly[node])


def exact_evidence(space: Space) -> tuple[int, ...]:
    """The continuous equalities of the evidence."""
    return continuous_equalities(space, space.program.conditions(space.program.given))


def loose_equalities(space: Space) -> tuple[int, ...]:
    """With exact evidence, each continuous == or != must allow for rounding."""
    ops = ("==", "!=")
    return (
        continuous_equalities(space, space.program.find(*ops), ops) if exact_evidence(space) else ()
    )
