"""The range of a query over small discrete variables, by linear programming.

A unit is described by each variable's *response*: its level for every value of its parents (Balke
and Pearl, 1994). A model is a law over the responses of each district, and the data constrain that
law linearly. With one uncertain district the optimum is exact. With more, each is solved in turn.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, sparse

from cfjax import _compilation
from cfjax.proxies import diagnostics, identification
from cfjax.proxies.caveats import FEW_ROWS
from cfjax.proxies.design import Design, States
from cfjax.proxies.mechanisms import Mechanisms
from cfjax.proxies.model import Proxy
from cfjax.proxies.variables import nearest
from cfjax.scm.binding import Bound
from cfjax.scm.structure import Structure

_MOST_UNKNOWNS, _MOST_UNITS = 20_000, 1_000_000
_SAMPLES, _ROUNDS, _STARTS = 100_000, 20, 4
_LEAST_EVIDENCE = 1e-9


@dataclasses.dataclass(frozen=True)
class District:
    """Variables that share noise.

    Attributes:
        design: The proxy's.
        members: The variables.
        context: The nodes of the parents that they all have, and that are the same in all the
            query's worlds. Each value of these gets its own law, which keeps the responses few.
    """

    design: Design
    members: list[str]
    context: dict[str, int]

    def sizes(self, names: list[str]) -> list[int]:
        return [len(self.design[name].numbers) for name in names]  # type: ignore[arg-type]

    def varying(self, name: str) -> list[str]:
        return [parent for parent in self.design.graph.parents(name) if parent not in self.context]

    @property
    def outside(self) -> list[str]:
        """The parents that are not members, the context first."""
        parents = (parent for name in self.members for parent in self.design.graph.parents(name))
        return [p for p in dict.fromkeys([*self.context, *parents]) if p not in self.members]

    @property
    def counts(self) -> list[int]:
        """How many responses each member has. The exponent is capped where they are too many."""
        cases = (math.prod(self.sizes(self.varying(name))) for name in self.members)
        return [k ** min(n, 64) for k, n in zip(self.sizes(self.members), cases, strict=True)]

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of contexts and of joint responses."""
        return math.prod(self.sizes(list(self.context))), math.prod(self.counts)

    def place(self, names: list[str], levels: Mapping[str, np.ndarray]) -> np.ndarray:
        """One index for the levels of several variables."""
        if not names:
            return np.zeros((), int)
        return np.ravel_multi_index([levels[name] for name in names], self.sizes(names))

    def respond(self, name: str, joint: np.ndarray, levels: Mapping[str, np.ndarray]) -> np.ndarray:
        """A member's level, which is a digit of its own response."""
        own = np.unravel_index(joint, self.counts)[self.members.index(name)]
        (base,) = self.sizes([name])
        return own // base ** self.place(self.varying(name), levels) % base


class _Constraints(NamedTuple):
    matrix: sparse.csr_array
    chances: np.ndarray

    def minimise(self, costs: np.ndarray) -> np.ndarray:
        costs = costs / (abs(costs).max() or 1)
        result = optimize.linprog(costs, A_eq=self.matrix, b_eq=self.chances)
        if not result.success:
            raise FloatingPointError(f"the linear program for a range failed: {result.message}")
        return result.x.clip(0)


def districts(design: Design, query: Bound) -> list[District] | None:
    """The districts that a query uses, unless they are not discrete or have too many responses."""
    program, found = query.program, []
    uses = identification.copies(program, [program.target, program.given])
    for members in (names for names in design.graph.districts if uses.keys() & set(names)):
        nodes = [node for name in members for node in uses.get(name, ())]
        inputs = [identification.parent_nodes(design.graph, program, node) for node in nodes]
        context = {
            parent: node
            for parent, node in inputs[0].items()
            if all(parent in design.graph.parents(name) for name in members)
            and all(each[parent] == node for each in inputs)
            and set(nodes).isdisjoint(program.ancestors([node]))
        }
        found.append(district := District(design, members, context))
        if any(design[name].numbers is None for name in (*members, *district.outside)):
            return None
        cells = math.prod(district.sizes([*district.outside, *members]))
        if max(math.prod(district.shape), cells) > _MOST_UNKNOWNS:
            return None
    return found if math.prod(d.shape[1] for d in found) <= _MOST_UNITS else None


def extremes(key: jax.Array, proxy: Proxy, query: Bound, parts: list[District]) -> list[float]:
    """The least and the greatest value, or nothing if a parent is forced off its levels."""
    if (units := _units(query, parts)) is None:
        return []
    places, target, given = units
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    drawn = proxy.sample(key, _SAMPLES)
    constraints = [_constraints(proxy, district, drawn) for district in parts]

    def lowest(values: np.ndarray) -> float:
        """Dinkelbach's method for a ratio, which starts from the middle of each district's laws."""
        laws = [
            np.mean([c.minimise(rng.normal(size=c.matrix.shape[1])) for _ in range(4)], axis=0)
            for c in constraints
        ]

        def weights(skipped: int = -1) -> np.ndarray:
            factors = (law[at] for i, (law, at) in enumerate(zip(laws, places, strict=True)))
            return math.prod((f for i, f in enumerate(factors) if i != skipped), start=given)

        best = np.average(values, weights=weights()) if weights().any() else values.max() + 1
        for _ in range(_ROUNDS):
            before = best
            for i in rng.permutation(len(laws)):
                costs = np.bincount(places[i], weights(i) * (values - best), len(laws[i]))
                old, laws[i] = laws[i], constraints[i].minimise(costs)
                if weights().sum() > _LEAST_EVIDENCE:
                    best = min(best, np.average(values, weights=weights()))
                else:
                    laws[i] = old
            if best > before - 1e-9:
                break
        if best > values.max() + 0.5:
            raise ValueError("the evidence is impossible in every model that was tried")
        return float(best)

    return [sign * min(lowest(sign * target) for _ in range(_STARTS)) + 0.0 for sign in (1, -1)]


def _units(query: Bound, parts: list[District]) -> tuple[list, np.ndarray, np.ndarray] | None:
    """For each combination of responses: its unknown in each law, the target, and the evidence."""
    program, known = query.program, dict[int, np.ndarray]()
    count = math.prod(district.shape[1] for district in parts)
    joints = np.indices([district.shape[1] for district in parts]).reshape(len(parts), count)
    places, constants = list(joints), [value for value, _ in query.constants]

    def evaluate(node: int) -> np.ndarray:
        def one(known: dict[int, jax.Array]) -> jax.Array:
            return program.evaluate({}, constants, [node], known)[node]

        return known[node] if node in known else np.asarray(jax.vmap(one, axis_size=count)(known))  # type: ignore[arg-type]

    for node in program.find("equation"):
        name, levels = program.nodes[node].detail, {}
        ((i, district),) = ((i, d) for i, d in enumerate(parts) if name in d.members)
        design = district.design
        for parent, source in identification.parent_nodes(design.graph, program, node).items():
            values, which = np.unique(evaluate(source), return_inverse=True)
            levels[parent] = nearest(values, design[parent].values)[which]  # type: ignore[arg-type]
            if np.any(levels[parent] < 0):
                return None
        own = np.asarray(jnp.asarray(design[name].values))
        known[node] = own[district.respond(name, joints[i], levels)]
        places[i] = district.place(list(district.context), levels) * district.shape[1] + joints[i]
    target, given = (evaluate(node).astype(float) for node in (program.target, program.given))
    if not np.isfinite(target[given > 0]).all():
        raise ValueError("the quantity is not finite for some values of its variables")
    return places, np.where(given, target, 0), given


def _constraints(proxy: Proxy, district: District, drawn: Mapping[str, jax.Array]) -> _Constraints:
    """The responses must give the proxy's law, wherever enough rows have the outside parents."""
    design, outside, (contexts, count) = district.design, district.outside, district.shape
    chances = _factor(proxy, district)
    levels = {name: nearest(np.asarray(drawn[name]), design[name].values) for name in outside}  # type: ignore[arg-type]
    cases = np.broadcast_to(district.place(outside, levels), _SAMPLES)
    rows = np.bincount(cases, minlength=len(chances)) * proxy._findings.rows / _SAMPLES
    joint, blocks = np.arange(count), [sparse.kron(sparse.eye_array(contexts), np.ones((1, count)))]
    for case in itertools.compress(np.ndindex(*district.sizes(outside)), rows >= FEW_ROWS):
        levels = dict(zip(outside, np.array(case), strict=True))
        for name in district.members:
            levels[name] = district.respond(name, joint, levels)
        unknowns = district.place(list(district.context), levels) * count + joint
        cells = np.ones(count), (district.place(district.members, levels), unknowns)
        blocks.append(sparse.coo_array(cells, (chances.shape[1], contexts * count)))
    wanted = np.r_[np.ones(contexts), chances[rows >= FEW_ROWS].ravel()]
    return _Constraints(sparse.vstack(blocks, "csr"), wanted)


def _factor(proxy: Proxy, district: District) -> np.ndarray:
    """For each value of the outside parents, the members' joint law when those are forced."""
    design, names = district.design, [*district.outside, *district.members]
    grid = np.indices(district.sizes(names)).reshape(len(names), -1)
    states = {
        name: design[name].standardise(design[name].numbers[level])  # type: ignore[index]
        for name, level in zip(names, grid, strict=True)
    }
    members, total = tuple(district.members), np.ones(())
    for name, logs in _terms(design, members, proxy.structure, proxy._mechanisms, states).items():
        # Rounding must not break the constraints, so each conditional law is normalised again.
        chances = np.exp(np.asarray(logs, float)).reshape(*district.sizes(names), -1)
        total = total * chances / chances.sum(axis=names.index(name), keepdims=True)
    return total.mean(axis=-1).reshape(-1, math.prod(district.sizes(district.members)))


@functools.partial(_compilation.jit, static=2)
@functools.partial(jax.vmap, in_axes=(None, None, None, None, 0))
def _terms(
    design: Design, members: tuple[str, ...], owner: Structure, fitted: Mechanisms, states: States
) -> States:
    """Each member's log-likelihood, at each point of the hidden causes."""
    x = {name: design[name].encode(states[name], jnp.array(0.5)) for name in members}
    _, found = diagnostics.posterior(design, fitted, list(members), states, x)
    return {name: terms for name, (terms, _) in found.items()}
