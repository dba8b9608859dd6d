"""Fits a district of confounded discrete variables as tables that reproduce their counts.

A hidden cause with finitely many states gives any law that the graph allows (Zhang, Tian and
Bareinboim, 2022), and EM finds the likeliest.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cfjax.proxies.data import Data
from cfjax.proxies.design import Design
from cfjax.proxies.fitting.tables import STATES, Tally, cells, table
from cfjax.proxies.mechanisms.saturated import Table, cuts

ROUNDS, BRIEF = 3000, 300  # at most


class _Factor(NamedTuple):
    """A member's table, or a hidden cause's law. It has axes for replicates, rows and states."""

    rows: np.ndarray  # one-hot: for each of the district's cells, its row
    states: np.ndarray  # one-hot: for each joint state of the hidden causes, its own state
    levels: int  # of the member, which are its rows' last digit; or 0 for a hidden cause

    def normalised(self, sums: np.ndarray) -> np.ndarray:
        apart = sums.reshape(len(sums), -1, self.levels or 1, sums.shape[-1])
        return (apart / apart.sum(axis=2 if self.levels else 3, keepdims=True)).reshape(sums.shape)


class DistrictFit:
    """The members' tables, and the laws of their hidden causes."""

    def __init__(
        self,
        design: Design,
        district: Sequence[str],
        tables: Sequence[Data],
        rng: np.random.Generator,
        rounds: int = ROUNDS,
    ) -> None:
        self.design, self.district = design, district
        self.tally = Tally.of(design, design.family(district), tables)
        self.counts, hidden = self.tally.counts.mean(axis=0), design.hidden(district)
        self.states = min(STATES[len(hidden)], self.counts.size)
        shapes = self.counts.shape, (self.states,) * len(hidden)
        self.factors = [
            _Factor(
                _one_hot(shapes[0], np.isin(self.tally.names, design.family([name]))),
                _one_hot(shapes[1], np.isin(hidden, design.hidden([name]))),
                design.sizes([name])[0],
            )
            for name in district
        ]
        self.factors += [
            _Factor(np.ones((self.counts.size, 1)), _one_hot(shapes[1], hidden == at), 0)
            for at in hidden
        ]
        sizes = ((1, x.rows.shape[1], x.states.shape[1]) for x in self.factors)
        laws = [
            x.normalised(rng.gamma(0.5, size=size) + (1e-3 if x.levels else 10))
            for x, size in zip(self.factors, sizes, strict=True)
        ]
        self.laws, self.chances = self._climb(laws, self.counts.reshape(1, -1), rounds, 1e-8)

    @property
    def mechanisms(self) -> dict[str, Table]:
        return self._tables([law[0] for law in self.laws])

    def misfit(self) -> tuple[float, int]:
        """Twice the log-likelihood that it loses to the counts, and their degrees of freedom."""
        names, counts, best, freedom = self.tally.names, self.counts + 1e-9, 0.0, 0
        for name in self.district:
            given = self.design.blanket(name)
            apart = tuple(at for at, x in enumerate(names) if x not in (*given, name))
            joint = counts.sum(axis=apart, keepdims=True)
            best += np.sum(joint * np.log(joint / joint.sum(axis=names.index(name), keepdims=True)))
            freedom += int(cells(self.design, given)) * (self.design.sizes([name])[0] - 1)
        return max(2 * float(best - counts.ravel() @ np.log(self.chances[0])), 0), freedom

    def replicates(
        self, rng: np.random.Generator, count: int, share: float
    ) -> list[dict[str, Table]]:
        """The fit, and then fits to counts a `share` of the way to so many posterior draws."""
        drawn = self.tally.draws(rng, count, 1 / cells(self.design, self.district))
        counts = (self.counts + share * (drawn - self.counts)).reshape(count, -1)
        laws = [np.repeat(law, count, axis=0) for law in self.laws]
        laws, _ = self._climb(laws, counts, BRIEF, 2e-4 / self.counts.sum() ** 0.5)
        return [self.mechanisms, *(self._tables(each) for each in zip(*laws, strict=True))]

    def _climb(
        self, laws: list[np.ndarray], counts: np.ndarray, rounds: int, settled: float
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """Gives the laws, and each cell's chance if its outside parents were forced."""
        before = 0.0
        for _ in range(rounds):
            spread = (x.rows @ law @ x.states.T for x, law in zip(self.factors, laws, strict=True))
            joint: np.ndarray = math.prod(spread)  # type: ignore[assignment]
            chances = joint.sum(axis=-1) + 1e-300
            if abs(chances - before).max() < settled:
                break
            joint, before = joint * (counts / chances)[..., None], chances
            laws = [x.normalised(x.rows.T @ (joint @ x.states) + 1e-12) for x in self.factors]
        return laws, chances

    def _tables(self, laws: Sequence[np.ndarray]) -> dict[str, Table]:
        design, found = self.design, {}
        edges = [cuts(law.ravel()) for law in laws[len(self.district) :]]
        states = dict(zip(design.hidden(self.district), edges, strict=True))
        for name, law in zip(self.district, laws, strict=False):
            own, parents = [states[at] for at in design.hidden([name])], design.graph.parents(name)
            law = law.reshape(*design.sizes([*parents, name]), *[self.states] * len(own))
            found[name] = table(design, name, parents, np.moveaxis(law, len(parents), -1), own)
        return found


def _one_hot(shape: tuple[int, ...], kept: np.ndarray) -> np.ndarray:
    """For each cell of an array, its cell among those of the `kept` axes."""
    sizes, places = np.array(shape)[kept], np.indices(shape).reshape(len(shape), -1)[kept]
    return np.eye(sizes.prod())[np.ravel_multi_index(tuple(places), tuple(sizes))]
