"""Random discrete models with hidden causes, small enough to list every unit."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from cfjax.scm import Event, Graph, Quantity, Var

_STATES = 4  # of each noise
Query = tuple[str, Quantity, Event | None, float]  # a name, a target, evidence and the true answer


@dataclasses.dataclass(frozen=True)
class Model:
    """Each variable looks up its level by its parents, and then by its noises."""

    graph: Graph
    tables: dict[str, np.ndarray]
    noises: dict[str, list[np.ndarray]]  # each unit's
    chances: np.ndarray

    def solve(self, **do: int) -> Mapping[str, np.ndarray]:
        """Every unit's variables."""
        found: dict[str, np.ndarray] = {}
        for name in self.graph.variables:
            inputs = *(found[parent] for parent in self.graph.parents(name)), *self.noises[name]
            found[name] = self.tables[name][inputs] * (name not in do) + do.get(name, 0)
        return found

    def counts(self) -> tuple[pd.DataFrame, pd.Series]:
        """Its exact law, as the counts of a trillion units."""
        cells = pd.DataFrame(self.solve()).assign(count=self.chances * 1e12)
        cells = cells.groupby(list(self.graph.variables), as_index=False).sum().round()
        return cells.drop(columns="count"), cells["count"]

    def queries(self) -> Iterator[Query]:
        """The effects of x on y, and the probabilities of causation."""
        x, y, seen = Var("x"), Var("y"), self.solve()
        low, high = self.solve(x=0)["y"], self.solve(x=1)["y"]
        gain, both = y.do(x=1) - y.do(x=0), (y.do(x=1) == 1) & (y.do(x=0) == 0)
        for name, target, given, values, holds in (
            ("ATE", gain, None, high - low, True),
            ("ETT", gain, x == 1, high - low, seen["x"] == 1),
            ("PNS", both, None, (high == 1) & (low == 0), True),
            (
                "PN",
                y.do(x=0) == 0,
                (x == 1) & (y == 1),
                low == 0,
                (seen["x"] == 1) & (seen["y"] == 1),
            ),
        ):
            if (weights := self.chances * holds).any():
                yield name, target, given, float(np.average(values, weights=weights))


def draw(rng: np.random.Generator) -> Model:
    """Three or four variables, one perhaps with three levels, and one to three hidden causes."""
    names = ["z", "x", "m", "y"]
    names = names if rng.random() < 0.5 else [x for x in names if x != rng.choice(["z", "m"])]
    names = [x for x in "zxmy" if x in names]
    pairs = list(itertools.combinations(names, 2))
    edges = {pair for pair in pairs if rng.random() < 0.5} | {("x", names[names.index("x") + 1])}
    edges |= {(names[-2], "y")}
    confounded = [pairs[at] for at in rng.permutation(len(pairs))[: rng.integers(1, 4)]]
    graph = Graph(tuple(names), tuple(sorted(edges)), tuple(sorted(confounded)))
    sizes = dict.fromkeys(names, 2) | {str(rng.choice(names)): int(rng.integers(2, 4))}
    sources = [*confounded, *((name,) for name in names)]
    units = np.indices([_STATES] * len(sources)).reshape(len(sources), -1)
    chances = np.prod([rng.dirichlet(np.ones(_STATES))[own] for own in units], axis=0)
    noises = {x: [u for u, own in zip(units, sources, strict=True) if x in own] for x in names}
    shapes = {
        x: [*(sizes[p] for p in graph.parents(x)), *[_STATES] * len(noises[x])] for x in names
    }
    model = Model(
        graph, {x: rng.integers(sizes[x], size=shapes[x]) for x in names}, noises, chances
    )
    has_all = all(len(np.unique(x)) == sizes[name] for name, x in model.solve().items())
    return model if has_all else draw(rng)
