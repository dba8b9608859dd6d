"""The GHK sampler: maps standard normals to units in a stratum, and their weights.

Each normal gives its coordinate's quantile within what the conditions allow, as in the method of
Geweke, Hajivassiliou and Keane for Gaussian boxes. The weight is the product of the masses allowed,
and its mean over standard normals is the stratum's probability. A proposal therefore works on the
normals, and needs to know nothing of thin intervals, bounded noise or exact evidence.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cfjax import _arrays, _compilation
from cfjax._arrays import Array, xp
from cfjax._recursion import Call, recurse
from cfjax.inference.noise import dependence
from cfjax.inference.noise.space import Space
from cfjax.inference.statistics.moments import Weighted
from cfjax.inference.statistics.outcome import judge
from cfjax.inference.truncation import pivots, univariate
from cfjax.inference.truncation.strata import Step, Stratum
from cfjax.inference.truncation.univariate import Function
from cfjax.scm.program import Constants, Program
from cfjax.scm.structure import Values


class Draws(NamedTuple):
    """Each array has a row for each unit."""

    weighted: Weighted
    violations: Array  # how far each condition is from holding
    shared: Array  # whether another alternative of the event holds too
    noise: Values


class Unit(NamedTuple):
    """A point of the noise's space, and how each step of a stratum came to it."""

    point: Values
    steps: list[univariate.Restricted]


def draw(space: Space, stratum: Stratum, key: Array, normals: Array, constants: Constants) -> Draws:
    """The units at `normals`. The key is for noise that has no coordinates."""
    return weigh(space, stratum, constants, *_transport(space, stratum, key, normals, constants))


def weigh(
    space: Space, stratum: Stratum, constants: Constants, noise: Values, solved: dict, totals: Array
) -> Draws:
    """Runs the model on what `totals` gave, to decide the hits."""
    program, count = space.program, totals.shape[1]
    outcome, truths, margins = judge(program, count, noise, constants, solved)
    log_weight, error, doubt = _arrays.fetch(totals)
    holds = [
        functools.reduce(xp.logical_and, (truths[x] for x in term), xp.ones(count, bool))
        for term in stratum.terms
    ]
    hit = holds[stratum.terms.index(stratum.term)] & (log_weight > -np.inf) & (outcome.culprit < 0)
    log_weight -= xp.log(xp.maximum(sum(holds), 1))  # strata that overlap share a unit equally
    # Truncation to what an overflow gave says nothing of what the unit should weigh.
    log_weight = xp.where(outcome.culprit >= len(program.nodes), 0, log_weight)
    violations = [recurse(violation(program, truths, margins, x)) for x in stratum.term]
    weighted = Weighted(outcome, hit, log_weight, error, doubt)
    return Draws(weighted, xp.reshape(xp.array(violations), (-1, count)).T, sum(holds) > 1, noise)


@_compilation.jit
def _transport(
    space: Space, stratum: Stratum, key: Array, normals: Array, constants: Constants
) -> tuple:
    found = units(space, stratum, key, _arrays.barrier(normals), constants)
    return totals(space, stratum, constants, found, len(normals))


def totals(space: Space, stratum: Stratum, constants: Constants, found: Unit, count: int) -> tuple:
    """The units' noise, the equalities that they solve, and their weights, errors and doubts."""

    def summarise(unit: Unit) -> tuple[Values, dict[int, jax.Array], jax.Array]:
        solved = dict.fromkeys(dependence.loose_equalities(space), jnp.array(False))
        log_weight, error = _log_share(space, stratum, unit.point, constants), jnp.zeros(())
        doubt = jnp.array(not stratum.pivots.complete, float)
        for step, result in zip(stratum.steps, unit.steps, strict=True):
            solved |= dict.fromkeys(
                step.conditions if step.solves else (), jnp.asarray(result.solved)
            )
            log_weight, error = log_weight + result.log_mass, error + result.error
            doubt = jnp.maximum(doubt, result.doubt)
        return space.noise(unit.point), solved, jnp.array([log_weight, error, doubt])

    return jax.vmap(summarise, out_axes=(0, 0, 1), axis_size=count)(found)


def units(space: Space, stratum: Stratum, key: Array, normals: Array, constants: Constants) -> Unit:
    """Takes a stratum's steps for each row of `normals`."""

    def one(key: jax.Array | None, normals: jax.Array) -> Unit:
        point, known, results = space.start(key, normals), dict[int, jax.Array](), []
        for place, step in enumerate(stratum.steps):
            later = [c for s in stratum.steps[place:] for c in s.coordinates]
            wanted = settled(space, step, later)
            known = space.program.evaluate(space.noise(point), constants, wanted, known)
            truths, margins = conditions(space, step, point, known, constants)
            laws, z = [space.marginal(c) for c in step.coordinates], normals[step.coordinates[0]]
            if step.solves:
                start = jnp.stack([space.get(point, c) for c in step.coordinates])
                results.append(univariate.solve(laws, z, start, margins))  # type: ignore[arg-type]
            else:
                results.append(univariate.truncate(laws[0], z, truths, margins))
            point = move(space, step, point, results[-1].value)
        return Unit(point, results)

    keys = jax.random.split(_arrays.jax_key(key), len(normals)) if space.opaque else None
    return jax.vmap(one)(keys, normals)


def move(space: Space, step: Step, point: Values, values: jax.Array) -> Values:
    """The point with a step's coordinates at other values. One coordinate may be a scalar."""
    for coordinate, value in zip(
        step.coordinates, values if values.ndim else [values], strict=True
    ):
        point = space.put(point, coordinate, value)
    return point


def settled(space: Space, step: Step, pending: Iterable[int]) -> set[int]:
    """The ancestors of a step's conditions that no pending coordinate reaches."""
    program, noises = space.program, {space.coordinates[c].noise for c in pending}
    ancestors, reached = program.ancestors(step.conditions), set[int]()
    for node in ancestors:
        op, args, detail = program.nodes[node]
        if (op == "noise" and detail in noises) or reached.intersection(args):
            reached.add(node)
    return set(ancestors) - reached


def conditions(
    space: Space, step: Step, point: Values, known: dict[int, jax.Array], constants: Constants
) -> tuple[Function, Function]:
    """The truths and the margins of a step's conditions, as functions of its coordinates."""
    program = space.program
    bounds = [node for node in step.conditions if program.nodes[node].op in ("<", "<=")]
    others = [node for node in step.conditions if node not in bounds]

    def evaluate(u: jax.Array, wanted: list[int]) -> dict[int, jax.Array]:
        return program.evaluate(space.noise(move(space, step, point, u)), constants, wanted, known)

    def margins(u: jax.Array) -> list[jax.Array]:
        wanted = others if step.solves else bounds
        values = evaluate(u, [side for node in wanted for side in program.nodes[node].args])
        return [program.margin(values, node) for node in wanted]

    def truths(u: jax.Array) -> list[jax.Array]:
        values = evaluate(u, bounds + others)
        return [values[node] for node in bounds + others]

    return truths, margins


def _log_share(space: Space, stratum: Stratum, point: Values, constants: Constants) -> jax.Array:
    """Choices of pivots share a unit in proportion to their squared Jacobians."""
    if len(choices := stratum.pivots.choices) == 1:
        return jnp.zeros(())
    sizes = pivots.log_determinants(space, stratum.pivots, point, constants)
    return jax.nn.log_softmax(2 * jnp.fmax(sizes, -1e4))[choices.index(stratum.choice)]


def violation(program: Program, truths: dict, margins: dict, event: int) -> Call[Array]:
    """How far each unit is from an event."""
    op, args, _ = program.nodes[event]
    if op in ("&", "|"):
        parts = [xp.zeros(len(truths[event]))] * (not args)
        for arg in args:
            parts.append((yield violation(program, truths, margins, arg)))
        return functools.reduce(xp.add if op == "&" else xp.minimum, parts)
    distance = xp.where(xp.isnan(margins[event]), np.inf, abs(margins[event]))
    return xp.where(truths[event], 0, xp.where(distance > 0, distance, 1 if op == "!=" else 1e-30))
