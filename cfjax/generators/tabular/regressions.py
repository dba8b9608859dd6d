"""A triangular flow whose mechanisms are regressions. It fits in NumPy, with no compiling."""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy import special
from threadpoolctl import threadpool_limits

from cfjax.generators.tabular import branching
from cfjax.generators.tabular.branching import Mechanisms
from cfjax.generators.tabular.likelihoods import Levels, Likelihood, Steps
from cfjax.generators.tabular.selection import Source, Terms, select
from cfjax.nn import causal
from cfjax.nn.ordered import Curves
from cfjax.nn.training import Params
from cfjax.tables import Layout

MOST_ROWS, MOST_COORDINATES = 10_000, 200  # beyond these, networks are as quick
_SEGMENTS, _OFTEN = 32, 0.4


class _Regression(NamedTuple):
    terms: Terms
    weights: np.ndarray

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return self.terms(inputs) @ self.weights


@dataclasses.dataclass(frozen=True)
class Regressions:
    """Assumes what a `TriangularFlow` does.

    Attributes:
        layout, num_groups, order, spared: As for a `TriangularFlow`.
        coupling: "gumbel" is a `TriangularFlow`'s. By "ordered", a category keeps its rank, with
            its levels in the order of the groups that they go with. By "hurdle", a count that is
            often at its least first passes that or not. See `couplings`.
    """

    layout: Layout
    num_groups: int
    order: tuple[str, ...]
    spared: tuple[str, ...] = ()
    coupling: str = "gumbel"

    @property
    def noise_size(self) -> int:
        return 0 if self.layout.moves_continuously else self.layout.size

    @threadpool_limits.wrap(1, "blas")  # on such small matrices, threads take twice as long
    def fit(self, x: np.ndarray, a: np.ndarray) -> Params:
        """The parameters, from rows in the layout."""
        curves = self._bare_curves(x)
        inputs = branching.inputs(self.layout, self.num_groups, curves, x, a)
        names, ordinal = [c.name for c in self.layout.columns], causal.numbers(self.layout).tolist()
        sources = [
            Source.of(inputs, np.arange(span.start, span.stop), column.kind == "continuous")
            for column, span in zip(self.layout.columns, self.layout.slices, strict=True)
        ]
        group = Source.of(inputs, inputs.shape[1] - np.arange(self.num_groups) - 1, False)
        causes = [
            group,
            *(s for s, name in zip(sources, names, strict=True) if name not in self.order),
        ]
        found = []
        for name in self.order:
            cells = x[:, self.layout.slices[place := names.index(name)]]
            likelihood: Likelihood = Levels(cells)
            if place in ordinal:
                curve = curves.take(ordinal.index(place))
                inner = curve.knots[1 : curve.last + 1 if curve.last >= 0 else -1]
                likelihood = Steps(inner.searchsorted(cells[:, 0], "right"), a, len(inner) + 1)
            terms, weights, extras = select(inputs, causes, likelihood, name in self.spared)
            if isinstance(likelihood, Steps):
                curve.heights[:], weights = likelihood.in_flow(extras, weights, curve.knots)
            found.append({"terms": terms._asdict(), "weights": weights, "order": _order(cells, a)})
            causes.append(sources[place])
        return {"curves": curves._asdict(), "columns": tuple(found)}

    def mechanisms(self, params: Params) -> Mechanisms:
        """The parameters as `branching` runs them."""
        fits = dict(zip(self.order, params["columns"], strict=True))
        networks = {
            name: _Regression(Terms(**x["terms"]), x["weights"]) for name, x in fits.items()
        }
        orders = {name: x["order"] for name, x in fits.items() if self.coupling == "ordered"}
        stepped = (c for c in self.layout.columns if c.edges and self.coupling == "hurdle")
        hurdles = tuple(column.name for column in stepped if special.ndtr(column.edges[1]) > _OFTEN)
        curves = Curves(**params["curves"])
        return Mechanisms(self.layout, self.num_groups, curves, networks, orders, hurdles)

    def _bare_curves(self, x: np.ndarray) -> Curves:
        """Each ordered column's knots: the edges of its steps, or quantiles. Noise is logistic."""
        columns = [self.layout.columns[place] for place in causal.numbers(self.layout)]
        points = max([_SEGMENTS + 1, *(len(column.edges) for column in columns)])
        shares, knots = np.linspace(0, 1, points), np.empty((len(columns), points))
        cells = x[:, self.layout.mask("continuous")].T
        for own, column, values in zip(knots, columns, cells, strict=True):
            if edges := column.edges:
                own[:] = np.r_[edges, edges[-1] + np.arange(1, points - len(edges) + 1)]
            else:
                own[:] = np.quantile(values, shares) + 1e-3 * (shares - 0.5)
        last = np.array([len(column.edges) - 2 for column in columns], int)
        heights = np.repeat(knots[:, None], self.num_groups, axis=1)
        return Curves(knots, last, heights, np.tile([1.0, 0.0], (*heights.shape[:2], 1)))


def _order(cells: np.ndarray, a: np.ndarray) -> np.ndarray:
    """A category's levels, along the first axis on which their mixes of groups differ."""
    if cells.shape[1] == 1:
        return np.arange(2)
    counts = cells.T @ np.eye(a.max() + 1)[a] + 0.5
    sizes = counts.sum(axis=1, keepdims=True)
    mixes = counts / sizes - counts.sum(axis=0) / counts.sum()
    return np.argsort(mixes @ np.linalg.svd(mixes * sizes**0.5, full_matrices=False)[2][0])
