"""Runs a proxy's mechanisms, of whatever kind, on rows of numbers."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from cfjax.proxies.design import Design
from cfjax.proxies.mechanisms.base import Causes, Runnable, Score
from cfjax.proxies.mechanisms.labels import Labels
from cfjax.proxies.mechanisms.neural import Neural, Runner
from cfjax.proxies.mechanisms.ordered import Ordered
from cfjax.proxies.mechanisms.saturated import Table

Mechanism = Ordered | Labels | Table | Neural
Mechanisms = dict[str, Mechanism]
Numbers = Mapping[str, np.ndarray]
POINTS = 256  # that stand for a district's continuous hidden causes
_AT_ONCE = 2**17  # pairs of a row and a point


@dataclasses.dataclass(frozen=True)
class Runs:
    """Some mechanisms. Rows hold a hidden cause under its place in the design's `latents`."""

    design: Design
    mechanisms: Mapping[str, Mechanism]
    owner: Any = None

    def __getitem__(self, name: str) -> Runnable:
        own = self.mechanisms[name]
        return Runner(self.design, name, own, self.owner) if isinstance(own, Neural) else own

    def inputs(self, name: str) -> list[str | int]:
        """A variable's parents, and then its hidden causes."""
        return [*self.design.graph.parents(name), *self.design.hidden([name]).tolist()]

    def causes(self, name: str, rows: Mapping) -> Causes:
        """Their numbers in some rows."""
        return [rows[cause] for cause in self.inputs(name)]

    def points(self, district: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Values of a district's hidden causes, one in each row, and their log-probabilities."""
        hidden, edges = self.design.hidden(district), dict[str | int, np.ndarray]()
        if isinstance(self.mechanisms[district[0]], Neural):
            points = special.ndtri(spread_out(POINTS, len(hidden)))
            return points, np.full(len(points), -np.log(len(points)))
        for name in district if len(hidden) else ():
            edges |= dict(zip(self.inputs(name), self.mechanisms[name].edges, strict=True))  # type: ignore[union-attr]
        ends = [np.r_[edges[at][0] - 1, edges[at], edges[at][-1] + 1] for at in hidden]
        masses = [np.diff(special.ndtr(edges[at]), prepend=0, append=1) for at in hidden]
        points = np.array([*itertools.product(*((x[1:] + x[:-1]) / 2 for x in ends))])
        return points, np.log(np.prod([*itertools.product(*masses)], axis=1).clip(1e-300))

    def posterior(
        self, district: Sequence[str], rows: Numbers, uniform: Numbers
    ) -> tuple[np.ndarray, dict[str, Score]]:
        """Each row's log-probabilities of the `points`, and each cell's score given the earlier."""
        points, prior = self.points(district)
        count, hidden, parts = len(rows[district[0]]), self.design.hidden(district).tolist(), []
        used = {*district, *(p for name in district for p in self.design.graph.parents(name))}
        for start in range(0, count, size := _AT_ONCE // max(len(points), 16)):
            some = np.arange(start, min(start + size, count))
            each = some.repeat(len(points))
            cells: dict = {name: rows[name][each] for name in used}
            cells |= dict(zip(hidden, np.tile(points, (len(some), 1)).T, strict=True))
            logs, scores = np.tile(prior, (len(some), 1)), []
            for name in district:
                own = self[name].score(self.causes(name, cells), cells[name], uniform[name][each])
                joint = logs + own.log_likelihood.reshape(logs.shape)
                total = functools.reduce(np.logaddexp, joint.T)
                surprise = own.surprise.reshape(*logs.shape, -1)
                scores += [total, np.einsum("rp,rpk->rk", np.exp(logs), surprise)]
                logs = joint - total[:, None]
            parts.append([logs, *scores])
        logs, *scores = map(np.concatenate, zip(*parts, strict=True))
        return logs, {name: Score(*scores[2 * i : 2 * i + 2]) for i, name in enumerate(district)}

    def scores(self, rows: Numbers, uniform: Numbers) -> dict[str, Score]:
        """Those of every variable that has a mechanism."""
        districts = (names for names in self.design.graph.districts if names[0] in self.mechanisms)
        return {
            n: x for names in districts for n, x in self.posterior(names, rows, uniform)[1].items()
        }


def spread_out(count: int, size: int) -> np.ndarray:
    """So many points, spread evenly over the unit cube of `size` dimensions."""
    if not size:
        return np.empty((1, 0))
    from scipy.stats import qmc  # which is slow to import

    return qmc.Sobol(size, scramble=False).random(count) + 0.5 / count


def uniforms(rng: np.random.Generator, design: Design, name: str, count: int) -> np.ndarray:
    """What a mechanism takes as `uniform` for so many rows."""
    return rng.uniform(1e-6, 1 - 1e-6, (count, design[name].column.size))
