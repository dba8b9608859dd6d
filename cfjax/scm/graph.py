"""A model's causal graph."""

import dataclasses
import graphlib
import heapq
import itertools
import os
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

from cfjax._checks import check_choice

if TYPE_CHECKING:  # these are slow to import, and a query does without
    import networkx as nx
    from matplotlib.figure import Figure

Names = str | Iterable[str]
Vertex = TypeVar("Vertex", bound=Hashable)


@dataclasses.dataclass(frozen=True)
class Graph:
    """Which variables cause which, and which share noise.

    Attributes:
        variables: The names, causes first.
        edges: Each pair (cause, effect).
        confounded: Each pair whose equations share a noise.
    """

    variables: tuple[str, ...]
    edges: tuple[tuple[str, str], ...]
    confounded: tuple[tuple[str, str], ...]

    def to_networkx(self) -> "nx.DiGraph":
        """The directed edges. The confounded pairs are in its `graph["confounded"]`."""
        import networkx as nx

        graph = nx.DiGraph(confounded=self.confounded)
        graph.add_nodes_from(self.variables)
        graph.add_edges_from(self.edges)
        return graph

    def d_separated(self, first: Names, second: Names, given: Names = ()) -> bool:
        """Whether the graph alone makes `first` independent of `second`, given `given`."""
        import networkx as nx

        sets = [{x} if isinstance(x, str) else set(x) for x in (first, second, given)]
        for name in set().union(*sets):
            check_choice("a variable", name, self.variables)
        for one, other in itertools.combinations(sets, 2):
            if both := one & other:
                raise ValueError(f"{min(both)!r} is in two of the sets, which must be disjoint")
        graph = self.to_networkx()
        graph.add_edges_from((pair, name) for pair in self.confounded for name in pair)
        return nx.is_d_separator(graph, *sets)

    def draw(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draws causes left of their effects, and confounding dashed. Saves to `path`, if given."""
        from cfjax.scm import drawing

        figure = drawing.draw(self.to_networkx())
        if path is not None:
            figure.savefig(path)
        return figure


def topological_order(
    vertices: Sequence[Vertex], edges: Iterable[tuple[Vertex, Vertex]]
) -> tuple[Vertex, ...]:
    """Causes first, and otherwise as listed. A `graphlib.CycleError` has a cycle in `args[1]`."""
    places = {vertex: place for place, vertex in enumerate(vertices)}
    sorter = graphlib.TopologicalSorter[Vertex](dict.fromkeys(vertices, ()))
    for cause, effect in edges:
        sorter.add(effect, cause)
    sorter.prepare()
    ready, order = list[int](), []
    while sorter.is_active():
        for vertex in sorter.get_ready():
            heapq.heappush(ready, places[vertex])
        order.append(vertices[heapq.heappop(ready)])
        sorter.done(order[-1])
    return tuple(order)
