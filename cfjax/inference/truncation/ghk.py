"""Maps standard normals to a unit in a stratum, and its weight.

Each normal gives its coordinate's quantile within what the conditions allow, as in Genz's method
for Gaussian boxes. The weight is the product of the masses allowed, and its mean over standard
normals is the stratum's probability. A proposal therefore works on the normals, and needs to know
nothing of thin intervals, bounded noise or exact evidence.
"""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from cfjax import _linalg
from cfjax._recursion import Call, recurse
from cfjax.inference.noise.space import Space
from cfjax.inference.statistics.outcome import Outcome, judge
from cfjax.inference.truncation import pivots, strata, univariate
from cfjax.inference.truncation.strata import Step, Stratum
from cfjax.inference.truncation.univariate import Function
from cfjax.scm.program import Constants, Program
from cfjax.scm.structure import Values


class Draw(NamedTuple):
    """A weighted unit."""

    outcome: Outcome
    hit: jax.Array
    log_weight: jax.Array  # if it is a hit
    violations: jax.Array  # how far each condition is from holding
    error: jax.Array  # the relative error of the weight
    doubt: jax.Array  # the share of the exact evidence's solutions that may have been missed
    noise: Values


def draw(stratum: Stratum, key: jax.Array, normals: jax.Array, constants: Constants) -> Draw:
    """The unit at `normals`. The key is for noise that has no coordinates."""
    space, program = stratum.space, stratum.space.program
    point = space.start(key, normals)
    known: dict[int, jax.Array] = {}
    log_weight = error = doubt = jnp.zeros(())
    loose = program.find("==", "!=") if strata.exact_evidence(space) else []
    solved = dict.fromkeys(
        strata.continuous_equalities(space, loose, ("==", "!=")), jnp.array(False)
    )
    for place, step in enumerate(stratum.steps):
        later = [c for s in stratum.steps[place:] for c in s.coordinates]
        known = program.evaluate(space.noise(point), constants, settled(space, step, later), known)
        truths, margins = conditions(space, step, point, known, constants)
        laws, z = [space.marginal(c) for c in step.coordinates], normals[step.coordinates[0]]
        if step.solves:
            start = jnp.stack([space.get(point, c) for c in step.coordinates])
            result = univariate.solve(laws, z, start, margins)  # type: ignore[arg-type]
        else:
            result = univariate.truncate(laws[0], z, truths, margins)
        for coordinate, value in zip(step.coordinates, jnp.atleast_1d(result.value), strict=True):
            point = space.put(point, coordinate, value)
        if step.solves:
            solved |= dict.fromkeys(step.conditions, jnp.asarray(result.solved))
        log_weight += result.log_mass
        error, doubt = error + result.error, jnp.maximum(doubt, result.doubt)

    outcome, values = judge(program, space.noise(point), constants, solved)
    holds = [jnp.array([values[node] for node in term], bool).all() for term in stratum.terms]
    hit = holds[stratum.terms.index(stratum.term)] & (log_weight > -jnp.inf)
    # Strata that overlap share a unit equally.
    log_weight += _log_share(stratum, point, constants) - jnp.log(jnp.maximum(sum(holds), 1))
    violations = jnp.array([recurse(_violation(program, values, x)) for x in stratum.term], float)
    doubt = jnp.maximum(doubt, not stratum.pivots.complete)
    hit &= outcome.culprit < 0
    # Truncation to what an overflow gave says nothing of what the unit should weigh.
    log_weight = jnp.where(outcome.culprit >= len(program.nodes), 0, log_weight)
    return Draw(outcome, hit, log_weight, violations, error, doubt, space.noise(point))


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
        moved = point
        for coordinate, value in zip(step.coordinates, u if u.ndim else [u], strict=True):
            moved = space.put(moved, coordinate, value)
        return program.evaluate(space.noise(moved), constants, wanted, known)

    def margins(u: jax.Array) -> list[jax.Array]:
        wanted = others if step.solves else bounds
        values = evaluate(u, [side for node in wanted for side in program.nodes[node].args])
        return [program.margin(values, node) for node in wanted]

    def truths(u: jax.Array) -> list[jax.Array]:
        values = evaluate(u, bounds + others)
        return [values[node] for node in bounds + others]

    return truths, margins


def _log_share(stratum: Stratum, point: Values, constants: Constants) -> jax.Array:
    """Choices of pivots share a unit in proportion to their squared Jacobians."""
    rows, choices, _ = stratum.pivots
    if len(choices) == 1:
        return jnp.zeros(())
    columns = sorted(set().union(*choices))
    slopes = pivots.jacobian(stratum.space, point, constants, rows, columns)
    blocks = (slopes[:, [columns.index(c) for c in choice]] for choice in choices)
    sizes = [jnp.log(abs(x[0, 0])) if len(rows) == 1 else _linalg.slogdet(x)[1] for x in blocks]
    return jax.nn.log_softmax(2 * jnp.fmax(jnp.stack(sizes), -1e4))[choices.index(stratum.choice)]


def _violation(program: Program, values: dict[int, jax.Array], event: int) -> Call[jax.Array]:
    op, args, _ = program.nodes[event]
    if op in ("&", "|"):
        parts = []
        for arg in args:
            parts.append((yield _violation(program, values, arg)))
        return (jnp.sum if op == "&" else jnp.min)(jnp.array(parts, float))
    distance = jnp.nan_to_num(abs(program.margin(values, event)), nan=jnp.inf)
    return jnp.where(
        values[event], 0, jnp.where(distance > 0, distance, 1 if op == "!=" else 1e-30)
    )
