"""Splits an event into strata, and plans how to draw from each.

A stratum is a conjunction of conditions. Each condition is enforced when the last coordinate that
it depends on is drawn, so a bound on a sum, or on a variable with no noise of its own, is no
special case. A union gives a stratum for each alternative, so that none can be overlooked.
"""

import dataclasses
import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cfjax import _compilation, _internals
from cfjax._arrays import Array
from cfjax._recursion import Call, recurse
from cfjax.inference.jaxpr import intervals
from cfjax.inference.noise import marginals
from cfjax.inference.noise.dependence import continuous_equalities, exact_evidence, needs
from cfjax.inference.noise.space import Space
from cfjax.inference.truncation.pivots import Pivots, choose
from cfjax.scm.boxes import closure
from cfjax.scm.graph import topological_order
from cfjax.scm.program import Constants, Program
from cfjax.scm.structure import Values
from cfjax.scm.tape import Tape

_ALTERNATIVES = 16
_FAR = 1e3  # in standard deviations
Term = tuple[int, ...]


class Step(NamedTuple):
    """Truncates a coordinate to some conditions, or solves as many equalities as coordinates."""

    coordinates: tuple[int, ...]
    conditions: Term
    solves: bool


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Stratum:
    """The plan for one alternative of an event, with one choice of pivots. It holds no numbers."""

    terms: tuple[Term, ...]  # all the alternatives
    term: Term
    pivots: Pivots
    choice: tuple[int, ...]
    steps: tuple[Step, ...]
    adapted: tuple[int, ...]  # the coordinates that the weight depends on
    inert: tuple[int, ...]  # the others

    @property
    def size(self) -> int:
        """The number of coordinates."""
        return len(self.adapted) + len(self.inert)


def split(space: Space, event: int, constants: Constants) -> tuple[Stratum, ...]:
    """The strata of an event, for a batch of queries."""
    terms, exact, strata = recurse(_alternatives(space.program, event)), exact_evidence(space), []
    for term in terms:
        pivots = choose(space, constants, tuple(node for node in term if node in exact))
        for choice in pivots.choices:
            plan = _plan(space, term, tuple(zip(pivots.equalities, choice, strict=True)))
            strata.append(Stratum(terms, term, pivots, choice, *plan))
    return tuple(strata)


def untruncated(space: Space, event: int) -> Stratum:
    """The whole event, with nothing enforced."""
    term = space.program.nodes[event].args if space.program.nodes[event].op == "&" else (event,)
    return Stratum((term,), term, Pivots(), (), (), (), tuple(range(len(space.coordinates))))


def _alternatives(program: Program, event: int) -> Call[tuple[Term, ...]]:
    """The event as a union of conjunctions. A union that would make too many stays a condition."""
    op, args, _ = program.nodes[event]
    if op == "|":
        terms: tuple[Term, ...] = ()
        for arg in args:
            terms += yield _alternatives(program, arg)
        return terms if len(terms) <= _ALTERNATIVES else ((event,),)
    if op != "&":
        return ((event,),)
    terms = ((),)
    for arg in args:
        options = yield _alternatives(program, arg)
        options = options if len(terms) * len(options) <= _ALTERNATIVES else ((arg,),)
        terms = tuple((*term, *option) for term, option in itertools.product(terms, options))
    return tuple(dict.fromkeys(tuple(sorted(set(term))) for term in terms))


@_compilation.planned
def _plan(
    space: Space, term: Term, pairs: tuple[tuple[int, int], ...]
) -> tuple[tuple[Step, ...], tuple[int, ...], tuple[int, ...]]:
    """The steps, and the adapted and inert coordinates. `pairs` are equalities and their pivots."""
    program = space.program
    uses = {node: needs(space, [node]) for node in term}
    pivots = dict(pairs)
    # A pivot waits for all else that its equality depends on. Those that wait for each other are
    # solved together, as a group that is named by its last coordinate.
    chosen, leaders = list(pivots.values()), list(range(len(space.coordinates)))
    waits = closure(
        np.reshape([c in uses[x] for x in pivots for c in chosen], (len(pairs),) * 2) > 0
    )
    for place, pivot in enumerate(chosen):
        leaders[pivot] = max(itertools.compress(chosen, waits[place] & waits[:, place]))
    edges = {(leaders[other], leaders[pivot]) for row, pivot in pairs for other in uses[row]}
    order = topological_order(sorted(set(leaders)), ((a, b) for a, b in edges if a != b))

    steps, drawn = [], set[int]()
    # Whether a continuous equality holds is a matter of rounding, so it is left to the model.
    pending = [
        node
        for node in term
        if uses[node] and not continuous_equalities(space, program.conditions(node), ("==", "!="))
    ]
    for group in ({c for c, x in enumerate(leaders) if x == leader} for leader in order):
        drawn |= group
        ready = tuple(node for node in pending if uses[node] <= drawn)
        pending = [node for node in pending if node not in ready]
        if rows := tuple(row for row, pivot in pivots.items() if pivot in group):
            steps.append(Step(tuple(pivots[row] for row in rows), rows, solves=True))
        elif ready and space.can_truncate(*group):
            steps.append(Step(tuple(group), ready, solves=False))
    own = {node: set(step.coordinates) for step in steps for node in step.conditions}
    active = set[int]().union(*(uses[node] - own.get(node, set()) for node in term))
    return tuple(steps), tuple(sorted(active)), tuple(sorted(drawn - active))


@functools.partial(_compilation.jit, options=_internals.QUICK)
def is_empty(space: Space, stratum: Stratum, key: Array, constants: Constants) -> jax.Array:
    """Whether bounds over the noise's whole support rule the stratum out."""
    low = high = point = space.start(None, jnp.zeros(len(space.coordinates)))

    def conditions(point: Values) -> list[jax.Array]:
        values = space.program.evaluate(space.noise(point), constants, stratum.term)
        return [values[node] for node in stratum.term]

    for coordinate in range(len(space.coordinates)):
        law = space.marginal(coordinate)
        ends = law.bounds()
        if isinstance(law, marginals.Normal):  # at infinity a sum may be NaN
            ends = law.from_normal(jnp.array(-_FAR)), law.from_normal(jnp.array(_FAR))
        low, high = space.put(low, coordinate, ends[0]), space.put(high, coordinate, ends[1])
    box = [intervals.Interval(low[x], high[x], x in space.laws) for x in sorted(point)]
    return ~jnp.array(intervals.decide(Tape(conditions, point), box))[:, 0].all()
