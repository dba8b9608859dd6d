"""Splits an event into strata, and plans how to draw from each.

A stratum is a conjunction of conditions. Each condition is enforced when the last coordinate that
it depends on is drawn, so a bound on a sum, or on a variable with no noise of its own, is no
special case. A union gives a stratum for each alternative, so that none can be overlooked.
"""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np

from cfjax._recursion import Call, recurse
from cfjax.inference.jaxpr import intervals
from cfjax.inference.jaxpr.interpreter import Tape
from cfjax.inference.noise import marginals
from cfjax.inference.noise.space import Space
from cfjax.inference.truncation import pivots
from cfjax.inference.truncation.pivots import Pivots, choose
from cfjax.scm.program import COMPARISONS, Constants, Program
from cfjax.scm.structure import Values

_ALTERNATIVES = 16
_FAR = 1e3  # in standard deviations
Term = tuple[int, ...]


class Step(NamedTuple):
    """Truncates a coordinate to some conditions, or solves as many equalities as coordinates."""

    coordinates: tuple[int, ...]
    conditions: Term
    solves: bool


class Stratum(NamedTuple):
    """One alternative of an event, with one choice of pivots."""

    space: Space
    terms: tuple[Term, ...]  # all the alternatives
    term: Term
    pivots: Pivots
    choice: tuple[int, ...]
    steps: tuple[Step, ...]
    inert: frozenset[int]  # coordinates that no condition of another step depends on

    @property
    def adapted(self) -> list[int]:
        """The coordinates that the weight depends on."""
        return [c for c in range(len(self.space.coordinates)) if c not in self.inert]


class Dependence(NamedTuple):
    """For each comparison, the coordinates that it depends on at all, and smoothly."""

    on: dict[int, frozenset[int]]
    smoothly: dict[int, frozenset[int]]  # one more than the last coordinate is the other noise
    affine: frozenset[int]  # the comparisons whose margins are affine in all the noise


def _example(space: Space) -> tuple[Values, list[jax.ShapeDtypeStruct]]:
    normals = jax.ShapeDtypeStruct((len(space.coordinates),), jnp.result_type(float))
    constants = [node.detail for node in space.program.nodes if node.op == "constant"]
    point = jax.eval_shape(lambda z: space.start(jax.random.key(0), z), normals)
    return point, [jax.ShapeDtypeStruct(shape, dtype) for _, shape, dtype in constants]


@functools.lru_cache(maxsize=1024)
def dependence(space: Space) -> Dependence:
    """Reads the dependence from the equations' operations, and so never misses any."""
    program, count = space.program, len(space.coordinates)
    comparisons = program.find(*COMPARISONS)
    if not comparisons or not program.noises:
        nothing = dict.fromkeys(comparisons, frozenset[int]())
        return Dependence(nothing, nothing, frozenset())

    def margins(point: Values, constants: Constants) -> list[jax.Array]:
        values = program.evaluate(space.noise(point), constants, comparisons)
        return [program.margin(values, node) for node in comparisons]

    point, constants = _example(space)
    tape = Tape(margins, point, constants)

    def sources(smooth: bool) -> dict[int, frozenset[int]]:
        masks = {name: np.zeros((math.prod(x.shape), count + 1), bool) for name, x in point.items()}
        for column, (name, element) in enumerate(space.coordinates):
            masks[name][element, column] = not (smooth and space.is_discrete(column))
        for name in space.opaque:
            masks[name][:, count] = smooth and not program.model.noise[name].is_discrete
        inputs = [masks[name].reshape(*point[name].shape, -1) for name in sorted(point)]
        inputs += [np.zeros((*x.shape, count + 1), bool) for x in constants]
        rows = (x.reshape(-1, count + 1) for x in tape.dependence(inputs, smooth=smooth))
        found = (frozenset(np.flatnonzero(x.any(axis=0)).tolist()) for x in rows)
        return dict(zip(comparisons, found, strict=True))

    noise = [True] * len(point) + [False] * len(constants)
    affine = itertools.compress(comparisons, tape.affine(noise))
    return Dependence(sources(False), sources(True), frozenset(affine))


def needs(space: Space, conditions: Iterable[int]) -> frozenset[int]:
    """The coordinates that some conditions depend on."""
    on = (dependence(space).on[y] for x in conditions for y in space.program.conditions(x))
    return frozenset[int]().union(*on)


def is_convex(stratum: Stratum) -> bool:
    """Whether it is a polytope under a log-concave law, and so certainly has one peak."""
    space = stratum.space
    laws = (space.laws[space.coordinates[c].noise] for c in needs(space, stratum.term))
    return dependence(space).affine.issuperset(stratum.term) and all(
        isinstance(law.marginal, marginals.Normal | marginals.Uniform) for law in laws
    )


def continuous_equalities(
    space: Space, nodes: Iterable[int], ops: tuple[str, ...] = ("==",)
) -> Term:
    """Those of the nodes that equate quantities which continuous noise moves smoothly."""
    equalities = [node for node in nodes if space.program.nodes[node].op in ops]
    return tuple(node for node in equalities if dependence(space).smoothly[node])


def exact_evidence(space: Space) -> Term:
    """The continuous equalities of the evidence."""
    return continuous_equalities(space, space.program.conditions(space.program.given))


def probe(space: Space, constants: Constants, rows: Term) -> tuple[np.ndarray, Term]:
    """Random Jacobians of equalities, and the coordinates that their columns stand for."""
    columns = frozenset[int]().union(*(dependence(space).smoothly[row] for row in rows))
    ordered = tuple(sorted(columns - {len(space.coordinates)}))
    if not ordered:
        return np.zeros((1, len(rows), 0)), ordered
    return pivots.probe(space, constants, rows, ordered), ordered


def split(space: Space, event: int, constants: Constants) -> list[Stratum]:
    """The strata of an event, for a batch of queries."""
    terms, exact, strata = recurse(_alternatives(space.program, event)), exact_evidence(space), []
    for term in terms:
        pivots = Pivots()
        if rows := tuple(node for node in term if node in exact):
            jacobians, columns = probe(space, constants, rows)
            pivots = choose(jacobians, rows, columns)
            for row in set(rows) - set(pivots.equalities):
                if len(space.coordinates) in dependence(space).smoothly[row]:
                    raise ValueError(
                        f"exact evidence cannot be solved for the noise {', '.join(space.opaque)}, "
                        "whose law can only be sampled. Give an interval with near or between"
                    )
        for choice in pivots.choices:
            steps, inert = _plan(space, term, dict(zip(pivots.equalities, choice, strict=True)))
            strata.append(Stratum(space, terms, term, pivots, choice, steps, inert))
    return strata


def untruncated(space: Space, event: int) -> Stratum:
    """The whole event, with nothing enforced."""
    everything = frozenset(range(len(space.coordinates)))
    return Stratum(space, ((event,),), (event,), Pivots(), (), (), everything)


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


def _plan(
    space: Space, term: Term, pivots: dict[int, int]
) -> tuple[tuple[Step, ...], frozenset[int]]:
    program, uses = space.program, {node: needs(space, [node]) for node in term}
    # A pivot waits for all else that its equality depends on. Those that wait for each other are
    # solved together.
    waits = nx.DiGraph()
    waits.add_nodes_from(range(len(space.coordinates)))
    waits.add_edges_from((other, pivot) for row, pivot in pivots.items() for other in uses[row])
    groups = nx.condensation(waits)
    members = groups.nodes(data="members")
    order = nx.lexicographical_topological_sort(groups, key=lambda group: max(members[group]))

    steps, drawn = [], set[int]()
    # Whether a continuous equality holds is a matter of rounding, so it is left to the model.
    pending = [
        node
        for node in term
        if uses[node] and not continuous_equalities(space, program.conditions(node), ("==", "!="))
    ]
    for group in (members[index] for index in order):
        drawn |= group
        ready = tuple(node for node in pending if uses[node] <= drawn)
        pending = [node for node in pending if node not in ready]
        if rows := tuple(row for row, pivot in pivots.items() if pivot in group):
            steps.append(Step(tuple(pivots[row] for row in rows), rows, solves=True))
        elif ready and space.can_truncate(*group):
            steps.append(Step(tuple(group), ready, solves=False))
    own = {node: set(step.coordinates) for step in steps for node in step.conditions}
    active = set[int]().union(*(uses[node] - own.get(node, set()) for node in term))
    return tuple(steps), frozenset(drawn - active)


@functools.partial(jax.jit, static_argnums=0)
def is_empty(stratum: Stratum, constants: Constants) -> jax.Array:
    """For each query, whether bounds over the noise's whole support rule the stratum out."""
    space = stratum.space

    def one(constants: Constants) -> jax.Array:
        point = space.start(jax.random.key(0), jnp.zeros(len(space.coordinates)))

        def conditions(point: Values) -> list[jax.Array]:
            values = space.program.evaluate(space.noise(point), constants, stratum.term)
            return [values[node] for node in stratum.term]

        low, high = point, point
        for coordinate in range(len(space.coordinates)):
            law = space.marginal(coordinate)
            ends = law.bounds()
            if isinstance(law, marginals.Normal):  # at infinity a sum may be NaN
                ends = law.from_normal(jnp.array(-_FAR)), law.from_normal(jnp.array(_FAR))
            low, high = space.put(low, coordinate, ends[0]), space.put(high, coordinate, ends[1])
        box = [intervals.Interval(low[x], high[x], x in space.laws) for x in sorted(point)]
        return ~jnp.array(intervals.decide(Tape(conditions, point), box))[:, 0].all()

    return jax.vmap(one, axis_size=len(constants[0]) if constants else 1)(constants)
