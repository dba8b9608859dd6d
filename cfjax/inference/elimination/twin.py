"""A program as a network of discrete variables, in which the worlds share what they can.

Each node is a variable, whose levels are the values that it can take. A continuous noise is summed
out at once, which leaves the joint law of the choices that it makes in each world.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from cfjax._arrays import Array, module_of
from cfjax._checks import is_traced
from cfjax.inference.elimination import couplings
from cfjax.inference.host.choices import Choice
from cfjax.inference.host.runner import Runner, UnsuitedError
from cfjax.inference.noise import discretisation, marginals, space
from cfjax.scm.program import COMPARISONS

MOST_CELLS = 2**25  # in one array, which is a quarter of a gigabyte
_MOST_ROWS = 2**20  # that an equation is run on
_MOST_ELEMENTS = 16  # of a discrete noise


class CostError(UnsuitedError):
    """The model is discrete, but elimination would take too much."""


class Piece(NamedTuple):
    """A factor's variables, and how to make its logs, which waits until the cost is known."""

    variables: tuple[int, ...]
    make: Callable[[], np.ndarray]


class _Chosen(NamedTuple):
    """A choice in one world: its variable, and the options' law in each row of its parents."""

    variable: int
    parents: list[int]
    log_probabilities: np.ndarray
    options: np.ndarray  # those that are the variable's levels
    coupling: str


class Twin:
    """The variables that some queries need.

    Attributes:
        levels: The values of each variable.
        known: For the variables that each query fixes, its level.
    """

    def __init__(self, runner: Runner, constants: Sequence[Array], evidence: Sequence[int]) -> None:
        self.runner, self.nodes, self.constants = runner, runner.nodes, constants
        self.levels, self.known = dict[int, np.ndarray](), dict[int, Array]()
        self.evidence, self._tests = set(evidence), defaultdict[int, list[int]](list)
        self._pieces, self._chosen = defaultdict[int, list[Piece]](list), dict[int, _Chosen]()
        self._joints, self._spare = dict[tuple, Piece](), len(self.nodes)
        self._noise_of = dict[int, int]()
        for node in evidence:
            op, args, _ = self.nodes[node]
            free = [x for x in args if self.nodes[x].op != "constant"]
            if op in COMPARISONS and len(free) == 1:
                self._tests[free[0]].append(node)

    def pieces(self, nodes: Sequence[int]) -> list[Piece]:
        """The factors of some nodes, which come in order and with their ancestors."""
        groups, found = defaultdict[int, list[int]](list), []
        for node in nodes:
            if node not in self._pieces and self.nodes[node].op != "constant":
                self._add(node)
            found += self._pieces.get(node, [])
            if node in self._chosen:
                groups[self._noise_of[node]].append(node)
        for group in map(tuple, groups.values()):
            if group not in self._joints:
                self._joints[group] = self._joint([self._chosen[x] for x in group])
            found.append(self._joints[group])
        return found

    def ensure(self, node: int, candidates: np.ndarray | None = None) -> None:
        """Gives a constant its levels. A traced one can only be among some candidates."""
        if node in self.levels or self.nodes[node].op != "constant":
            return
        values = self.constants[self.nodes[node].detail[0]]
        if not is_traced(values):
            self.levels[node], self.known[node] = _distinct(values)
        elif candidates is None or values.ndim > 1:
            raise UnsuitedError("a traced number is no level of a table")
        else:
            self.levels[node] = candidates.astype(values.dtype)
            self.known[node] = abs(values[:, None] - self.levels[node]).argmin(axis=1)

    def _add(self, node: int) -> None:
        op, args, name = self.nodes[node]
        own, table = self._pieces[node], self.runner.table(node)
        if op == "noise":
            if (finite := _finite(self.runner, node)) is not None:
                self.levels[node] = finite[0]
                own.append(Piece((node,), lambda: finite[1]))
            return
        for x, values in zip(args, table.parents.values() if table else (), strict=False):
            self.ensure(x, values)
        for x in args:
            others = [self.runner.table(y) for y in args if op in ("==", "!=") and y != x]
            self.ensure(x, others[0].values if others and others[0] else None)
        noises = [x for x in dict.fromkeys(args) if x not in self.levels]
        if noises:
            choice = Choice(self.runner, node, noises[0]) if op == "equation" else None
            if choice is None or len(noises) > 1 or not choice.coupling:
                raise UnsuitedError(f"the noise {self.nodes[noises[0]].detail!r} is continuous")
            self._choose(node, choice)
        elif op in ("&", "|") and len(args) > 2:  # two at a time, or the factor would be vast
            join, last = np.logical_and if op == "&" else np.logical_or, args[0]
            for x in args[1:]:
                result, parents = node if x == args[-1] else self._variable(), [last, x]
                own.append(self._function(result, parents, join(*self._grid(parents).values())))
                last = result
        else:
            grid = self._grid(args)
            values, wrong = self.runner.apply(node, [grid[x] for x in args])
            if (wrong is not None and wrong.any()) or self.runner.is_close(node, grid).any():
                raise UnsuitedError("an integer may overflow, or rounding may decide a comparison")
            own.append(self._function(node, list(grid), values))
        if op == "equation" and np.isnan(self.levels[node]).any():
            raise UnsuitedError(f"the equation for {name!r} may give NaN")

    def _choose(self, node: int, choice: Choice) -> None:
        grid = self._grid(choice.inputs)
        logs, values = choice.options(grid)
        rows = math.prod(len(self.levels[x]) for x in grid)
        logs = np.broadcast_to(logs, (rows, logs.shape[1]))
        options = np.flatnonzero((logs > -np.inf).any(axis=0))
        is_plain = (values == values[:1]).all() and len(_distinct(values[0])[0]) == len(values[0])
        if is_plain:  # the options are the node's levels
            variable, options = node, options[self._restrict(node, values[0, options])]
        else:
            variable = self._variable()
            self.levels[variable] = options
            values = np.broadcast_to(values, (rows, *values.shape[1:]))[:, options]
            results = values.reshape(-1, *values.shape[2:])
            self._pieces[node].append(self._function(node, [*grid, variable], results))
        assert choice.coupling
        self._chosen[node] = _Chosen(variable, list(grid), logs, options, choice.coupling)
        self._noise_of[node] = choice.noise

    def _variable(self) -> int:
        self._spare += 1
        return self._spare

    def _grid(self, variables: Iterable[int]) -> dict[int, np.ndarray]:
        """A row for each combination of their levels."""
        sizes = {x: len(self.levels[x]) for x in variables}
        if (rows := math.prod(sizes.values())) > _MOST_ROWS:
            raise CostError(f"one step has {rows:,} combinations of inputs")
        found, inner = {}, rows
        for x, size in sizes.items():
            inner //= size
            found[x] = self.levels[x][np.arange(rows) // inner % size]
        return found

    def _function(self, variable: int, parents: list[int], values: np.ndarray) -> Piece:
        """A variable that takes these values on its parents' grid."""
        levels, index = _distinct(values)
        kept, shape = self._restrict(variable, levels), [len(self.levels[x]) for x in parents]
        index = np.broadcast_to(index, math.prod(shape)).reshape(*shape, 1)
        return Piece((*parents, variable), lambda: np.where(index == kept, 0.0, -np.inf))

    def _restrict(self, variable: int, levels: np.ndarray) -> np.ndarray:
        """Keeps the levels that some query's evidence allows, and gives their places."""
        allowed = np.broadcast_to(levels if variable in self.evidence else True, (1, len(levels)))
        for test in self._tests.get(variable, ()):
            args = self.nodes[test].args
            (other,) = set(args) - {variable}
            table = self.runner.table(variable) if self.nodes[test].op in ("==", "!=") else None
            self.ensure(other, table and table.values)  # type: ignore[arg-type]
            self.levels[variable] = levels
            grid = self._grid([other, variable])
            holds = self.runner.apply(test, [grid[x] for x in args])[0].reshape(-1, len(levels))
            allowed = allowed & module_of(self.known[other]).asarray(holds)[self.known[other]]
        if is_traced(allowed):
            self.levels[variable] = levels
            return np.arange(len(levels))
        kept = np.flatnonzero(allowed.any(axis=0))
        if not kept.size:  # so the evidence is impossible, which one level is enough to show
            kept = np.zeros(1, int)
        self.levels[variable] = levels[kept]
        if (allowed.sum(axis=1) <= 1).all():
            self.known[variable] = allowed[:, kept].argmax(axis=1)
        if variable in self.evidence and not allowed.any():
            self._pieces[variable].append(Piece((), lambda: np.array(-np.inf)))
        return kept

    def _joint(self, worlds: list[_Chosen]) -> Piece:
        parents = list(dict.fromkeys(x for world in worlds for x in world.parents))
        variables = (*parents, *(world.variable for world in worlds))
        if len({world.coupling for world in worlds}) > 1:
            raise UnsuitedError("one noise makes choices of two kinds")
        shape = [len(self.levels[x]) for x in variables]
        distinct = tuple(dict.fromkeys(variables))  # one choice may be a parent of another

        def make() -> np.ndarray:
            logs = self._couple(worlds, parents).reshape(shape)
            axes = map(distinct.index, variables)
            return logs if distinct == variables else np.einsum(logs, [*axes], range(len(distinct)))

        return Piece(distinct, functools.cache(make))

    def _couple(self, worlds: list[_Chosen], parents: list[int]) -> np.ndarray:
        """Each distinct combination of laws is worked out once."""
        if len(worlds) == 1:
            return worlds[0].log_probabilities[:, worlds[0].options]
        sizes = [len(self.levels[x]) for x in parents]
        size = max(x.log_probabilities.shape[1] for x in worlds)
        laws, codes = [], np.zeros(sizes, int)
        for world in worlds:
            logs, index = _distinct(world.log_probabilities)
            laws.append(np.pad(logs, [(0, 0), (0, size - logs.shape[1])], constant_values=-np.inf))
            index = index.reshape([len(self.levels[x]) for x in world.parents])
            index = index.transpose(np.argsort([parents.index(x) for x in world.parents]))
            shape = [n if x in world.parents else 1 for x, n in zip(parents, sizes, strict=True)]
            codes = codes * len(logs) + index.reshape(shape)
        combinations, index = np.unique(codes, return_inverse=True)
        taken = np.stack(np.meshgrid(*(x.options for x in worlds), indexing="ij"), -1)
        taken = taken.reshape(-1, len(worlds))
        is_gumbel = worlds[0].coupling == "gumbel" and size > 2
        winners = min(size, len(worlds)) if is_gumbel else 1
        work = (
            len(combinations) * len(taken) * len(worlds) * size * math.factorial(winners - 1) ** 2
        )
        if work > MOST_CELLS:
            raise CostError(f"one variable's law in {len(worlds)} worlds takes {work:,} cells")
        rows = zip(laws, np.unravel_index(combinations, [*map(len, laws)]), strict=True)
        logs = np.stack([law[row] for law, row in rows], axis=1).repeat(len(taken), axis=0)
        couple = couplings.gumbel if is_gumbel else couplings.ordered
        joint = couple(logs, np.tile(taken, (len(combinations), 1)))
        return joint.reshape(len(combinations), -1)[index.ravel()]


def _distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows, and each row's place among them."""
    if len(rows) == 1:
        return np.asarray(rows), np.zeros(1, int)
    return np.unique(rows, axis=0 if rows.ndim > 1 else None, return_inverse=True)


def _finite(runner: Runner, node: int) -> tuple[Array, Array] | None:
    """A noise's values and their log masses, if it has few, or meets only fixed thresholds."""
    model, name = runner.program.model, runner.nodes[node].detail
    if name in runner.structure.tables:
        return None
    law, kind = model.noise[name], runner.structure.types[name]
    if not law.is_discrete:
        users = sum(name in x.inputs for x in runner.structure.equations.values())
        cells = users > 1 and discretisation.find(model, name, kind.dtype)
        return (cells.values[0].astype(kind.dtype), cells.log_masses[0]) if cells else None
    found = space.decompose(law) if kind.size <= _MOST_ELEMENTS else None
    if not (found and found.finite and isinstance(own := found.marginal, marginals.Discrete)):
        raise UnsuitedError(f"the noise {name!r} cannot list its values")
    if own.values.shape[1] ** kind.size > _MOST_ROWS:
        raise UnsuitedError(f"the noise {name!r} has too many values")
    digits = np.indices([own.values.shape[1]] * kind.size).reshape(kind.size, -1)
    values, logs = (np.take_along_axis(np.asarray(x), digits, 1) for x in own[:2])
    kept = np.isfinite(logs).all(axis=0)
    return values.T.reshape(-1, *kind.shape).astype(kind.dtype)[kept], logs.sum(axis=0)[kept]
