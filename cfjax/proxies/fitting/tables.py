"""Counts a district of discrete variables, and fits it as tables that reproduce the counts.

A hidden cause gets enough states to give any law that the graph allows (Zhang, Tian and
Bareinboim, 2022), and EM finds the likeliest.
"""

import math
from collections.abc import Sequence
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
_STATES = {1: 48, 2: 12, 3: 6, 4: 4}  # of each hidden cause, by their number
_PRIOR = 1e-3  # rows, which give a law to a cell that has none
_ROUNDS, _REPLICATE_ROUNDS = 3000, 300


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


def tallies(design: Design, tables: Sequence[Data]) -> tuple[Tally, ...]:
    """For each district, the counts of as many members, with their parents, as are few enough."""
    found = []
    for district in design.graph.districts:
        members: list[str] = []
        for name in district:
            members += [name] * (cells(design, design.family([*members, name])) <= MOST_CELLS)
        found += [Tally.of(design, design.family(members), tables)] if members else []
    return tuple(found)


def suits(design: Design, district: Sequence[str], parents: Sequence[str], rows: float) -> bool:
    """Whether tables are the best fit: if the cells are few, or each has several rows."""
    count = cells(design, [*parents, *district])
    if len(district) > 1:
        return count <= _MOST_CONFOUNDED_CELLS and len(design.hidden(district)) in _STATES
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
        return _table(self.design, self.name, self.parents, counts, [])


class DistrictFit:
    """The tables of confounded variables, and the laws of their hidden causes.

    Attributes:
        deviance: Twice the log-likelihood that they lose to the counts themselves.
        freedom: How many numbers those counts have.
    """

    def __init__(
        self,
        design: Design,
        district: Sequence[str],
        tables: Sequence[Data],
        rng: np.random.Generator,
    ) -> None:
        self.design, self.district, graph = design, district, design.graph
        self.tally = Tally.of(design, design.family(district), tables)
        names, counts = self.tally.names, self.tally.counts.mean(axis=0)
        hidden, levels = design.hidden(district), np.indices(counts.shape).reshape(len(names), -1)
        states = min(_STATES[len(hidden)], counts.size)
        # Arrays have axes for the replicates, the cells, and each hidden cause.
        self.axes = tuple(range(2, 2 + len(hidden)))
        self.families, laws = [], []
        for name in district:
            own = [names.index(x) for x in (*graph.parents(name), name)]
            shape = [counts.shape[at] for at in own]
            self.families.append((np.ravel_multi_index(tuple(levels[own]), shape), shape))
            sizes = np.where(np.isin(hidden, design.hidden([name])), states, 1)
            laws.append(rng.gamma(0.5, size=(1, math.prod(shape), *sizes)) + 1e-3)
        laws += [
            np.ones((1, 1, *(1 + (states - 1) * row))) for row in np.eye(len(hidden), dtype=int)
        ]
        counts = counts.reshape(1, -1) + 1e-6
        self.laws, chances = self._climb(self._normalised(laws), counts, _ROUNDS, 1e-9)
        best, self.freedom = np.zeros(counts.shape), 0
        for name in district:
            given = design.blanket(name)
            apart = tuple(at for at, x in enumerate(names) if x not in (*given, name))
            joint = counts.reshape(self.tally.squares.shape).sum(axis=apart, keepdims=True)
            shares = joint / joint.sum(axis=names.index(name), keepdims=True)
            best += np.broadcast_to(np.log(shares), self.tally.squares.shape).ravel()
            self.freedom += int(cells(design, given)) * (design.sizes([name])[0] - 1)
        self.deviance = float(2 * np.sum(counts * (best - np.log(chances))))

    @property
    def mechanisms(self) -> dict[str, Table]:
        return self._tables([law[0] for law in self.laws])

    def replicates(
        self, rng: np.random.Generator, count: int, share: float
    ) -> list[dict[str, Table]]:
        """The fit, and then fits to counts a `share` of the way to so many posterior draws."""
        prior = 1 / cells(self.design, self.district)
        counts = self.tally.draws(rng, count, prior).reshape(count, -1)
        counts = share * counts + (1 - share) * self.tally.counts.mean(axis=0).ravel()
        laws = [np.repeat(law, count, axis=0) for law in self.laws]
        laws, _ = self._climb(laws, counts, _REPLICATE_ROUNDS, 1e-4 / counts[0].sum() ** 0.5)
        return [self.mechanisms, *(self._tables(each) for each in zip(*laws, strict=True))]

    def _climb(
        self, laws: list[np.ndarray], counts: np.ndarray, rounds: int, settled: float
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """EM. Gives the laws, and each cell's chance if its outside parents were forced."""
        places = [at for at, _ in self.families] + [np.zeros(counts.shape[1], int)] * len(self.axes)
        members, before = (
            [np.eye(law.shape[1])[:, at] for law, at in zip(laws, places, strict=True)],
            0.0,
        )
        for _ in range(rounds):
            joint = math.prod(law[:, at] for law, at in zip(laws, places, strict=True))
            chances = joint.sum(axis=self.axes) + 1e-300  # type: ignore[attr-defined]
            if abs(chances - before).max() < settled:
                break
            joint, before = joint * np.expand_dims(counts / chances, self.axes), chances
            sums = []
            for law, member in zip(laws, members, strict=True):
                own = joint.sum(axis=tuple(at for at in self.axes if law.shape[at] == 1))
                sums.append((member @ own.reshape(*counts.shape, -1)).reshape(law.shape) + 1e-12)
            laws = self._normalised(sums)
        return laws, chances

    def _normalised(self, sums: list[np.ndarray]) -> list[np.ndarray]:
        laws = []
        for x, (_, shape) in zip(sums, self.families, strict=False):
            apart = x.reshape(len(x), -1, shape[-1], *x.shape[2:])
            laws.append((apart / apart.sum(axis=2, keepdims=True)).reshape(x.shape))
        return laws + [x / x.sum(axis=self.axes, keepdims=True) for x in sums[len(laws) :]]

    def _tables(self, laws: Sequence[np.ndarray]) -> dict[str, Table]:
        design, found = self.design, {}
        edges = [cuts(law.ravel()) for law in laws[len(self.district) :]]
        states = dict(zip(design.hidden(self.district), edges, strict=True))
        for name, law, (_, shape) in zip(self.district, laws, self.families, strict=False):
            own = [states[at] for at in design.hidden([name])]
            law = np.moveaxis(law.reshape(*shape, *(len(x) + 1 for x in own)), len(shape) - 1, -1)
            found[name] = _table(design, name, design.graph.parents(name), law, own)
        return found


def _table(
    design: Design, name: str, parents: Sequence[str], counts: np.ndarray, hidden: list[np.ndarray]
) -> Table:
    levels = [np.asarray(design[parent].numbers, float) for parent in parents]
    edges = (*((x[1:] + x[:-1]) / 2 for x in levels), *hidden)
    chances, variable = counts / counts.sum(axis=-1, keepdims=True), design[name]
    if variable.column.size > 1 and edges:
        return LabelTable(edges, np.log(chances.clip(1e-15)))
    numbers = np.asarray(variable.numbers, float)
    return StepTable(edges, cuts(chances), numbers, variable.field.scale is None)
