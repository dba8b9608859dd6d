"""Counts discrete variables, and fits one as a table that reproduces its counts."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from cfjax.proxies.data import Data
from cfjax.proxies.design import Design
from cfjax.proxies.fitting import ridge
from cfjax.proxies.mechanisms.base import place
from cfjax.proxies.mechanisms.saturated import LabelTable, StepTable, Table, cuts

MOST_CELLS, _MOST_CONFOUNDED_CELLS = 4096, 256
_FEW_CELLS, _ROWS_PER_CELL = 32, 10
STATES = {1: 48, 2: 10, 3: 5, 4: 4}  # of each hidden cause, by their number
_PRIOR = 1e-3  # rows, which give a law to a cell that has none


class Tally(NamedTuple):
    """How many rows have each combination of levels.

    Attributes:
        names: The variables, one for each of the last axes.
        counts: Its first axis is over the completions of a table with gaps.
        squares: As in `Data`, summed.
    """

    names: tuple[str, ...]
    counts: np.ndarray
    squares: np.ndarray

    @classmethod
    def of(cls, design: Design, names: Sequence[str], tables: Sequence[Data]) -> "Tally":
        """For variables that are all discrete."""
        shape, sums = design.sizes(names), []
        for data in tables:
            levels = [place(data.numbers[name], design[name].numbers) for name in names]
            cells = np.ravel_multi_index(levels, shape)
            sums.append([np.bincount(cells, x, math.prod(shape)) for x in data[1:]])
        counts, squares = np.array(sums).reshape(-1, 2, *shape).swapaxes(0, 1)
        return cls(tuple(names), counts, squares.mean(axis=0))

    def draws(self, rng: np.random.Generator, count: int, prior: float) -> np.ndarray:
        """Counts in proportion to the law's posterior, with so many rows added to each cell."""
        counts = self.counts[np.arange(count) % len(self.counts)]
        mean = self.counts.mean(axis=0)
        unit = np.divide(self.squares, mean, out=np.ones_like(mean), where=mean > 0)
        shares = special.ndtr(ridge.normals(rng, count, mean.size)).reshape(counts.shape)
        return unit * special.gammaincinv(counts / unit + prior, shares) + 1e-12


def cells(design: Design, names: Sequence[str]) -> float:
    """How many combinations of levels some variables have."""
    if any(design[name].numbers is None for name in names):
        return math.inf
    return math.prod(design.sizes(names))


def tallies(design: Design, tables: Callable[[list[str]], Sequence[Data]]) -> tuple[Tally, ...]:
    """For each district, the counts of as many members, with their parents, as are few enough."""
    found = []
    for district in design.graph.districts:
        members: list[str] = []
        for name in district:
            members += [name] * (cells(design, design.family([*members, name])) <= MOST_CELLS)
        found += [Tally.of(design, design.family(members), tables(members))] if members else []
    return tuple(found)


def suits(design: Design, district: Sequence[str], parents: Sequence[str], rows: float) -> bool:
    """Whether tables are the best fit: if the cells are few, or each has several rows."""
    count = cells(design, [*parents, *district])
    if len(district) > 1:
        return count <= _MOST_CONFOUNDED_CELLS and len(design.hidden(district)) in STATES
    most = np.clip(rows / _ROWS_PER_CELL, _FEW_CELLS, MOST_CELLS)
    return bool(count <= most or (not parents and count < math.inf))


class TableFit:
    """One variable's table, which is its counts."""

    def __init__(self, design: Design, name: str, parents: Sequence[str]) -> None:
        self.design, self.name, self.parents = design, name, parents

    def fit(self, data: Data, sweeps: int = 1, prior: float = _PRIOR) -> Table:
        """A cell's law leans to the whole column's by `prior` rows."""
        self.mechanism = self.pooled([data], prior)
        return self.mechanism

    def pooled(self, tables: Sequence[Data], prior: float = _PRIOR) -> Table:
        """The fit to several completions of one table."""
        return self._table(self._chances(self._tally(tables), prior))

    def replicates(
        self, tables: Sequence[Data], rng: np.random.Generator, count: int, share: float = 1
    ) -> list[Table]:
        """The fit, and then so many that lie a `share` of the way to draws from its posterior."""
        tally = self._tally(tables)
        drawn = tally.draws(rng, count, 1 / tally.counts.shape[-1])
        chances = self._chances(tally)
        drawn = chances + share * (drawn / drawn.sum(axis=-1, keepdims=True) - chances)
        return [*map(self._table, (chances, *drawn))]

    def _chances(self, tally: Tally, prior: float = _PRIOR) -> np.ndarray:
        counts = tally.counts.mean(axis=0)
        overall = counts.reshape(-1, counts.shape[-1]).sum(axis=0) + prior
        counts = counts + prior * overall / overall.sum()
        return counts / counts.sum(axis=-1, keepdims=True)

    def _tally(self, tables: Sequence[Data]) -> Tally:
        return Tally.of(self.design, [*self.parents, self.name], tables)

    def _table(self, counts: np.ndarray) -> Table:
        return table(self.design, self.name, self.parents, counts, [])


def table(
    design: Design, name: str, parents: Sequence[str], counts: np.ndarray, hidden: list[np.ndarray]
) -> Table:
    """From counts whose axes are the parents', those of causes with `hidden` edges, and its own."""
    levels = [np.asarray(design[parent].numbers, float) for parent in parents]
    edges = (*((x[1:] + x[:-1]) / 2 for x in levels), *hidden)
    chances, variable = counts / counts.sum(axis=-1, keepdims=True), design[name]
    if variable.column.size > 1 and edges:
        return LabelTable(edges, np.log(chances.clip(1e-15)))
    numbers = np.asarray(variable.numbers, float)
    return StepTable(edges, cuts(chances), numbers, variable.field.scale is None)
