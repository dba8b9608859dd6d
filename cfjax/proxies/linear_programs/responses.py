"""The range of a query over a few discrete variables, by linear programming.

A model is a law over the responses of each district. A district is *settled* if all its laws that
fit the data give the query alike, and is otherwise *open*. With one open district, the range is
sharp. With several, their independence is relaxed to what is linear of it, which gives an outer
range, and solving each in turn gives an inner one.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from cfjax._checks import is_traced
from cfjax.proxies import identification
from cfjax.proxies.data import generator
from cfjax.proxies.fitting.findings import Fit
from cfjax.proxies.linear_programs import districts
from cfjax.proxies.linear_programs.districts import District
from cfjax.proxies.linear_programs.polytope import Extremes, Optimum, Polytope, spread
from cfjax.proxies.linear_programs.question import Question
from cfjax.proxies.variables import nearest
from cfjax.scm.binding import Bound
from cfjax.scm.program import operate

_MOST_UNITS, _FEW_UNITS = 1_000_000, 5_000
_ROUNDS, _STARTS, _SAME = 10, 3, 1e-5
IMPOSSIBLE = "the evidence is impossible in every model that fits the data"


def point_error(fit: Fit, query: Bound) -> float | None:
    """The standard error, if the counts leave one answer where the graph alone does not."""
    if query.shape or is_traced(query.constants):
        return None
    try:
        problem = Problem.of(fit, Question(query), generator(), _FEW_UNITS)
        found = problem.solve(with_inner=False) if problem else None
    except ValueError:  # the estimators name the cause
        return None
    if problem and found and np.ptp(found.ends) <= problem.tolerance:
        return float(found.stderrs.max())
    return None


class Problem:
    """A *unit* is a response of every district.

    Attributes:
        places: For each district, each unit's unknown in its law.
        target, given, broken: For each unit: the quantity times the evidence, the evidence, and
            whether it breaks the assumption.
        outcomes: For each arm of the experiments, each unit's row among all the arms' cells.
        has_empty_cells: Whether some combination of a district's levels has no rows.
    """

    has_empty_cells = False

    @classmethod
    def of(
        cls, fit: Fit, question: Question, rng: np.random.Generator, most: int = _MOST_UNITS
    ) -> "Problem | None":
        """None unless the variables are few and discrete, and only ever forced to their levels."""
        parts = districts.of(fit.design, question.query.unfolded, question.roots)
        if parts is None or math.prod(part.shape[1] for part in parts) > most:
            return None
        families = [set(part.design.family(part.members)) for part in parts]
        tallies = [next((x for x in fit.tallies if own <= {*x.names}), None) for own in families]
        if not all(tallies) or (units := _units(question, parts)) is None:
            return None
        polytopes = [part.polytope(x, rng) for part, x in zip(parts, tallies, strict=True)]  # type: ignore[arg-type]
        problem = cls(question, parts, polytopes, *units, rng)
        problem.has_empty_cells = not all(x.counts.all() for x in tallies)  # type: ignore[union-attr]
        return problem if math.prod(problem.shape) <= districts.MOST_UNKNOWNS else None

    def __init__(
        self,
        question: Question,
        parts: list[District],
        polytopes: list[Polytope],
        places: list[np.ndarray],
        values: dict[int, np.ndarray],
        rng: np.random.Generator,
    ) -> None:
        program, self.question, self.rng = question.query.unfolded, question, rng
        self.parts, self.polytopes, self.places = parts, polytopes, places
        self.given = values[program.given].astype(float)
        self.target = np.where(self.given, values[program.target], 0).astype(float)
        if not np.isfinite(self.target).all():
            raise ValueError("the quantity is not finite for some values of its variables")
        self.tolerance = _SAME * (abs(self.target).max() or 1)
        self.broken = 0 * self.given if question.assumed is None else 1.0 - values[question.assumed]
        self.outcomes, start = [], 0
        for tally, nodes in question.arms:
            design, own = parts[0].design, zip(tally.names, nodes, strict=True)
            levels = [nearest(values[node], design[name].values) for name, node in own]  # type: ignore[arg-type]
            self.outcomes.append(start + np.ravel_multi_index(levels, tally.squares.shape))
            start += tally.squares.size
        mixed = self.target / self.tolerance * _SAME + np.e * self.given + np.pi * self.broken
        mixed += sum(map(rng.random(start).take, self.outcomes))
        guesses = {i: rng.random(x.matrix.shape[1]) + 0.5 for i, x in enumerate(polytopes)}
        self.open = [i for i in guesses if self._slopes(i, self._costs(i, mixed, guesses)) is None]
        self.shape = [polytopes[i].matrix.shape[1] for i in self.open]

    def _weights(self, laws: dict[int, np.ndarray], skipped: int = -1) -> np.ndarray:
        factors = (law[self.places[i]] for i, law in laws.items() if i != skipped)
        return math.prod(factors, start=np.ones(len(self.given)))

    def _costs(self, i: int, values: np.ndarray, laws: dict[int, np.ndarray]) -> np.ndarray:
        """For each of one district's unknowns, the units' values under the others' laws."""
        size = self.polytopes[i].matrix.shape[1]
        return np.bincount(self.places[i], values * self._weights(laws, i), size)

    def _slopes(self, i: int, costs: np.ndarray) -> np.ndarray | None:
        """Those of costs·law in a district's chances, if the chances decide it."""
        own = self.polytopes[i]
        rows = sparse.vstack([own.matrix, own.totals]).T
        slopes = linalg.lsmr(rows, costs, atol=1e-12, btol=1e-12, maxiter=10 * rows.shape[1])[0]
        is_decided = abs(rows @ slopes - costs).max() <= _SAME * abs(costs).max() + 1e-12
        return slopes[: len(own.chances)] if is_decided else None

    def solve(self, with_inner: bool = True) -> Extremes:
        """The outer range, with its sampling error."""
        fitting, optima = (
            zip(*(x.nearest() for x in self.polytopes), strict=True) if self.parts else ((), ())
        )
        settled = {i: x.law for i, x in enumerate(optima) if i not in self.open}
        own = [self.places[i] for i in self.open]
        unknown = np.ravel_multi_index(own, self.shape) if own else np.zeros(len(self.given), int)
        weights, size = self._weights(settled), math.prod(self.shape)
        target, given, broken = (
            np.bincount(unknown, x * weights, size) for x in (self.target, self.given, self.broken)
        )
        joint = self._joint(unknown, weights, broken < 1e-9)

        def stderr(found: Optimum, values: np.ndarray | float) -> float:
            """The optimum's, through the open districts' chances and through the settled ones'."""
            errors = joint.errors @ found.slopes
            values = (values - sum(map(found.slopes.take, self.outcomes))) * found.law[unknown]
            for i in settled:
                slopes = self._slopes(i, self._costs(i, values, settled))
                errors += 0 if slopes is None else self.polytopes[i].errors @ slopes
            return spread(errors)

        near, distance = joint.nearest()
        conflicts = [
            x.value / spread(p.errors @ x.slopes)
            for x, p in zip(optima, self.polytopes, strict=True)
            if x.value
        ]
        conflicts += [distance.value / stderr(distance, 0)] if distance.value else []
        zeros, ends, stderrs = self._independence(fitting), [], []
        for sign in (1, -1):
            if (found := near.lowest(sign * target, given)) is None:
                raise ValueError(IMPOSSIBLE)
            values = (sign * self.target - found.value * self.given) / (given @ found.law)
            stderrs.append(stderr(found, values))
            tighter = None if zeros is None else near.lowest(sign * target, given, zeros)
            ends.append(sign * (tighter or found).value + 0.0)
        inner: tuple | None = tuple(ends)
        if len(self.open) > 1:
            is_plain = with_inner and self.question.assumed is None and not self.outcomes
            inner = self._in_turn(fitting, settled) if is_plain else None
        if any(len(self.parts[i].design.hidden(self.parts[i].members)) > 1 for i in self.open):
            inner = None  # such laws may tie together hidden causes that the graph keeps apart
        is_sharp = inner is not None and np.allclose(inner, ends, rtol=0, atol=self.tolerance)
        return Extremes(
            np.sort(ends), np.array(stderrs), inner, max(conflicts, default=0), is_sharp
        )

    def _joint(self, unknown: np.ndarray, weights: np.ndarray, allowed: np.ndarray) -> Polytope:
        """One law over all the open districts. The experiments' constraints come first."""
        tallies, blocks, chances, errors = [arm.tally for arm in self.question.arms], [], [], []
        for tally in tallies:
            chances.append(tally.counts.ravel() / tally.counts.sum())
            drawn = tally.draws(self.rng, districts.DRAWS, 1 / tally.squares.size)
            drawn = drawn.reshape(len(drawn), -1)
            errors.append(drawn / drawn.sum(axis=1, keepdims=True) - chances[-1])
        shape = sum(map(len, chances)), len(allowed)
        arms = (sparse.csr_array((weights, (rows, unknown)), shape) for rows in self.outcomes)
        blocks.append(sum(arms, sparse.csr_array(shape)))
        parts = [self.polytopes[i] for i in self.open]
        for own in parts:
            blocks.append(_kron([x.matrix if x is own else x.totals for x in parts]))
            ones = [np.ones(x.totals.shape[0]) for x in parts]
            counted = [
                np.arange(len(x.chances)) if x is own else y
                for x, y in zip(parts, ones, strict=True)
            ]
            rows = functools.reduce(np.kron, counted).astype(int)
            chances.append(own.chances[rows])
            errors.append(own.errors[:, rows])
        errors, totals = [np.empty((districts.DRAWS, 0)), *errors], _kron([x.totals for x in parts])
        return Polytope(
            totals, sparse.vstack(blocks, "csr"), np.r_[[], *chances], np.hstack(errors), allowed
        )

    def _independence(self, fitting: Sequence[Polytope]) -> sparse.csr_array | None:
        """Each open district has its chances whatever the others' responses are."""
        if len(self.open) < 2:
            return None
        blocks = []
        for i in self.open:
            own, first = fitting[i], fitting[i].totals[[0]]
            rows = sparse.vstack([own.matrix, own.totals])
            zeros = (
                rows
                - sparse.csr_array(np.r_[own.chances, np.ones(own.totals.shape[0])][:, None])
                @ first
            )
            sizes = zip(self.open, self.shape, strict=True)
            blocks.append(_kron([zeros if j == i else sparse.eye_array(size) for j, size in sizes]))
        return sparse.vstack(blocks, "csr")

    def _in_turn(self, fitting: Sequence[Polytope], settled: dict[int, np.ndarray]) -> tuple | None:
        """The ends that are reached by solving for one open district at a time."""

        def middle(own: Polytope) -> np.ndarray:
            evidence = own.totals[[0]].toarray()[0]
            corners = (own.lowest(self.rng.normal(size=len(evidence)), evidence) for _ in range(3))
            return np.mean([x.law for x in corners if x], axis=0)

        def descend(values: np.ndarray) -> float:
            laws, best = settled | {i: middle(fitting[i]) for i in self.open}, np.inf
            for _ in range(_ROUNDS):
                before = best
                for i in self.rng.permutation(self.open):
                    if found := fitting[i].lowest(
                        *(self._costs(i, x, laws) for x in (values, self.given))
                    ):
                        best, laws[i] = found.value, found.law
                if not best < before - self.tolerance:
                    break
            return best

        ends = [
            sign * min(descend(sign * self.target) for _ in range(_STARTS)) + 0.0
            for sign in (1, -1)
        ]
        return tuple(ends) if np.isfinite(ends).all() else None


def _kron(blocks: Sequence[sparse.sparray]) -> sparse.csr_array:
    return functools.reduce(
        functools.partial(sparse.kron, format="csr"), blocks, sparse.csr_array([[1.0]])
    )


def _units(question: Question, parts: list[District]) -> tuple[list, dict[int, np.ndarray]] | None:
    """For each unit, its unknown in each district's law, and the value of each node."""
    program, values = question.query.unfolded, dict[int, np.ndarray]()
    count = math.prod(district.shape[1] for district in parts)
    joints = np.indices([district.shape[1] for district in parts]).reshape(len(parts), count)
    places = list(joints)
    for node in program.ancestors(question.roots):
        op, args, detail = program.nodes[node]
        if op == "equation":
            ((i, district),) = ((i, d) for i, d in enumerate(parts) if detail in d.members)
            design, levels = district.design, {}
            for parent, source in identification.parent_nodes(design.graph, program, node).items():
                distinct, which = np.unique(values[source], return_inverse=True)
                levels[parent] = nearest(distinct, design[parent].values)[which]  # type: ignore[arg-type]
                if np.any(levels[parent] < 0):
                    return None
            own = design[detail].values.astype(program.structure.types[detail].dtype)  # type: ignore[union-attr]
            value = own[district.respond(detail, joints[i], levels)]
            places[i] = (
                district.place(list(district.context), levels) * district.shape[1] + joints[i]
            )
        elif op == "constant":
            value = question.query.constants[detail[0]][0]
        elif op != "noise":
            with np.errstate(all="ignore"):
                value = (
                    values[args[0]] if op == "fit" else operate(op, detail, *map(values.get, args))
                )
        values[node] = np.broadcast_to(0 if op == "noise" else value, count)
    return places, values
