"""A range that holds the truth, for variables of any kind.

The variables that a query reads, each in its world, are its *leaves*. They are cut into bins, and a
linear program ranges over every joint law of the bins that agrees with each law that the data
identify. A leaf also equals its factual value wherever its intervention came about by itself. Those
are the bounds of Fréchet, and of Manski (1990).
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import jax
import numpy as np
from scipy import sparse, special

from cfjax import _compilation
from cfjax.inference import replicates
from cfjax.proxies import identification
from cfjax.proxies.data import generator
from cfjax.proxies.design import Design
from cfjax.proxies.linear_programs.polytope import Extremes, Polytope, spread
from cfjax.proxies.linear_programs.question import Question
from cfjax.proxies.model import Proxy
from cfjax.proxies.partial_id import intervals
from cfjax.scm import SCM, Var
from cfjax.scm.binding import Binder, Bound
from cfjax.scm.program import COMPARISONS, Program

_CELLS, _MOST_BINS, _MOST_LEAVES, _MOST_CELLS = 12_000, 100, 8, 200_000
_REPLICATES, _REPLICATE_DRAWS = 24, 20_000
_FAR = 1e4  # times the greatest finite cost, for an infinite one


def add_factual(binder: Binder, design: Design) -> None:
    """Adds the node of every variable in the factual world, which `extremes` may need."""
    for name in design.graph.variables:
        binder.node(Var(name))


def extremes(key: jax.Array, proxy: Proxy, question: Question, draws: int) -> Extremes:
    """The laws are the proxy's, and their error is that of its fit."""
    query, design, program = question.query, proxy._design, question.query.unfolded
    leaves, ties = _leaves(design, question)
    groups = [[*map(leaves.index, group)] for group in _identified(design, query, leaves)]

    def sample(model: SCM, count: int) -> np.ndarray:
        own, constants = dataclasses.replace(program, model=model), [x for x, _ in query.constants]
        return np.array(_sample(tuple(leaves), count, own, key, constants), float)

    drawn = sample(proxy.bare(), draws)
    bins = _bins(design, query, leaves, drawn, {leaves[at] for group in groups for at in group})
    if math.prod(shape := [len(low) for low, _ in bins]) > _MOST_CELLS:
        raise ValueError("the query reads too many variables or thresholds for a range")
    cells, given, targets = _cells(question, dict(zip(leaves, bins, strict=True)), ties)

    def margins(levels: np.ndarray) -> sparse.csr_array:
        """For each unit or cell, its place in the joint law of each identified set."""
        count, blocks = levels.shape[1], [sparse.csr_array((0, levels.shape[1]))]
        for sizes, own in (([shape[at] for at in group], levels[group]) for group in groups):
            places = np.ravel_multi_index(tuple(own), sizes), np.arange(count)
            blocks.append(sparse.csr_array((np.ones(count), places), (math.prod(sizes), count)))
        return sparse.vstack(blocks, "csr")

    def law(values: np.ndarray) -> np.ndarray:
        levels = [high[:-1].searchsorted(x) for (_, high), x in zip(bins, values, strict=True)]
        return margins(np.array(levels)).sum(axis=1) / values.shape[1]

    def change(row: int, count: int, base: np.ndarray) -> np.ndarray:
        other = replicates.changed(grounds.model.bare(), grounds.errors or {}, row)
        return (law(sample(other, count)) - base) / replicates.STEP

    grounds, chances = proxy._grounds([query]), law(drawn)
    few = law(sample(grounds.model.bare(), _REPLICATE_DRAWS))
    shift = (change(1, draws, few) - change(0, draws, few)) / 2
    errors = np.array([change(2 + row, _REPLICATE_DRAWS, few) for row in range(_REPLICATES)])
    rng = generator(key)
    errors += rng.normal(size=errors.shape) * np.sqrt((chances + 1 / draws) / draws)
    totals, corrected = sparse.csr_array(np.ones((1, len(given)))), chances + shift
    laws, distance = Polytope(totals, margins(cells), corrected, errors).nearest()
    low, high = (_lowest(laws, sign * x, given) for sign, x in zip((1, -1), targets, strict=True))
    conflict = 0.0  # the correction alone may leave a few chances below 0
    if question.assumed is not None and distance.value:
        conflict = distance.value / spread(errors @ distance.slopes)
    return Extremes(np.array([low[0], 0 - high[0]]), np.array([low[1], high[1]]), None, conflict)


def _cells(
    question: Question, bins: dict[int, intervals.Interval], ties: list[tuple]
) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """The cells that a unit may be in, their evidence, and its product with the target's ends.

    A cell in which the evidence may hold, and may not, comes twice.
    """
    query, program = question.query, question.query.unfolded
    cells = np.indices([len(low) for low, _ in bins.values()]).reshape(len(bins), -1)
    levels = dict(zip(bins, cells, strict=True))
    known = {leaf: (low[levels[leaf]], high[levels[leaf]]) for leaf, (low, high) in bins.items()}
    forced = [value for *_, world in ties for _, value in world]
    found = intervals.evaluate(query, known, [*question.roots, *forced])
    allowed = np.ones(cells.shape[1], bool)
    if question.assumed is not None:
        allowed &= found[question.assumed][1] > 0
    for leaf, factual, world in ties:
        held = [end == found[value][0] for own, value in world for end in known[own]]
        allowed &= ~np.all(held, axis=0) | (levels[leaf] == levels[factual])
    must, may = (np.broadcast_to(x, allowed.shape) > 0 for x in found[program.given])
    kept = np.r_[np.flatnonzero(allowed & may), np.flatnonzero(allowed & ~must)]
    given = 1.0 * (np.arange(len(kept)) < np.sum(allowed & may))
    ends = (np.broadcast_to(x, allowed.shape)[kept] for x in found[program.target])
    return cells[:, kept], given, [np.where(given, x, 0) for x in ends]


def _lowest(laws: Polytope, costs: np.ndarray, given: np.ndarray) -> tuple[float, float]:
    is_finite = np.isfinite(costs)
    far = _FAR * (abs(costs[is_finite]).max(initial=0) or 1)
    if (found := laws.lowest(costs.clip(-far, far), given)) is None:
        return costs[given > 0].min(initial=np.inf), 0.0  # exact evidence has no mass in any bin
    if found.law[~is_finite].sum() > 1e-9:
        return -np.inf, 0.0
    if not is_finite.all():  # they have no mass, and would only cost precision
        found = laws.lowest(np.where(is_finite, costs, 0), given) or found
    return found.value, spread(laws.errors @ found.slopes)


def _leaves(design: Design, question: Question) -> tuple[list[int], list[tuple]]:
    """With each tie of a leaf to its factual value: those two, and what its world sets to what."""
    query, program, ties = question.query, question.query.unfolded, []
    equations = {i for i, node in enumerate(program.nodes) if node.op == "equation"}
    above = program.ancestors(question.roots, equations)
    leaves = sorted(
        equations & {*question.roots, *(x for i in above for x in program.nodes[i].args)}
    )
    if len(leaves) > _MOST_LEAVES:
        raise ValueError(
            f"a range can read up to {_MOST_LEAVES} variables or worlds; got {len(leaves)}"
        )
    factual = {program.nodes[i].detail: i for i in sorted(equations) if _is_factual(program, i)}
    are_discrete = all(design[program.nodes[leaf].detail].numbers is not None for leaf in leaves)
    for leaf in list(leaves):
        name, sources = program.nodes[leaf].detail, set[tuple[str, int]]()
        for node in (x for x in program.ancestors([leaf]) if x in equations):
            sources |= identification.parent_nodes(design.graph, program, node).items()
        forced = [(x, at) for x, at in sources if program.nodes[at].op != "equation"]
        is_plain = len({x for x, _ in sources}) == len(sources) and all(
            program.nodes[at].op == "constant" and design[x].numbers is not None for x, at in forced
        )
        is_plain &= all(program.nodes[at].detail == x for x, at in sources.difference(forced))
        wanted = are_discrete or any(identification.joint_obstacles(design.graph, query, [leaf]))
        more = [*dict.fromkeys([*leaves, factual[name], *(factual[x] for x, _ in forced)])]
        if forced and is_plain and wanted and len(more) <= _MOST_LEAVES:
            leaves = more
            ties.append((leaf, factual[name], [(factual[x], at) for x, at in forced]))
    return leaves, ties


def _is_factual(program: Program, node: int) -> bool:
    """Whether no intervention reaches it."""
    nodes, equations = program.nodes, program.structure.equations
    own = (nodes[i] for i in program.ancestors([node]) if nodes[i].op != "noise")
    return all(
        op == "equation" and tuple(nodes[x].detail for x in args) == equations[name].inputs
        for op, args, name in own
    )


def _identified(design: Design, query: Bound, leaves: Sequence[int]) -> list[tuple[int, ...]]:
    """The largest sets of leaves whose joint law the data identify."""
    found: list[tuple[int, ...]] = []
    for size in range(len(leaves), 0, -1):
        for group in itertools.combinations(leaves, size):
            is_new = not any({*group} <= {*other} for other in found)
            if is_new and not any(identification.joint_obstacles(design.graph, query, group)):
                found.append(group)
    return found


def _bins(
    design: Design, query: Bound, leaves: Sequence[int], values: np.ndarray, known: set[int]
) -> list[intervals.Interval]:
    """The ends of each leaf's bins, which one variable shares in all its worlds."""
    program = query.unfolded
    names = [program.nodes[leaf].detail for leaf in leaves]
    sizes = [math.inf if design[x].values is None else len(design[x].values) for x in names]  # type: ignore[arg-type]
    count = max(
        n for n in range(2, _MOST_BINS + 1) if n == 2 or np.minimum(sizes, n).prod() <= _CELLS
    )
    shares, found = special.ndtr(np.linspace(-3, 3, count - 1) * min(count / 20, 1)), {}
    for name in dict.fromkeys(names):
        own = [leaf for leaf, x in zip(leaves, names, strict=True) if x == name]
        drawn, levels = values[np.equal(names, name)], design[name].values
        edges = [*np.quantile(drawn, shares, method="lower")]
        for op, args, _ in program.nodes:
            for other in (program.nodes[x] for x in args if op in COMPARISONS and {*args} & {*own}):
                if other.op == "constant":
                    edge = float(query.constants[other.detail[0]][0])
                    edges += [np.nextafter(edge, -np.inf), edge]
        if levels is None:
            ends = (drawn.min(), drawn.max()) if known.issuperset(own) else (-np.inf, np.inf)
            high = np.unique([*edges, max(ends[1], *edges)])
            found[name] = np.r_[min(ends[0], high[0]), np.nextafter(high[:-1], np.inf)], high
        else:
            levels = np.sort(levels.astype(program.structure.types[name].dtype).astype(float))
            place = np.unique(levels if len(levels) <= count else edges).searchsorted(levels)
            found[name] = (
                levels[np.diff(place, prepend=-1) > 0],
                levels[np.diff(place, append=-1) != 0],
            )
    return [found[name] for name in names]


@functools.partial(_compilation.jit, static=2)
def _sample(
    leaves: tuple[int, ...], count: int, program: Program, key: jax.Array, constants: list
) -> list[jax.Array]:
    def unit(noise: dict) -> list[jax.Array]:
        return [*map(program.evaluate(noise, constants, leaves).get, leaves)]  # type: ignore[list-item]

    return jax.vmap(unit)(program.model.sample_noise(key, (count,)))
