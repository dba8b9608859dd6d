"""A model's causal graph."""

import dataclasses
import functools
import graphlib
import heapq
import itertools
import os
from collections.abc import Collection, Hashable, Iterable, Sequence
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

    Examples:
        >>> from cfjax.scm import Graph
        >>> graph = Graph(("x", "m", "y"), edges=(("x", "m"), ("m", "y")), confounded=(("x", "y"),))
        >>> graph.descendants(["x"]), graph.districts
        (['m', 'y'], [['m'], ['x', 'y']])
        >>> graph.d_separated("x", "y", given="m")
        False

    References:
        Tian and Pearl, *A general identification condition for causal effects*, 2002.
    """

    variables: tuple[str, ...]
    edges: tuple[tuple[str, str], ...]
    confounded: tuple[tuple[str, str], ...]

    def parents(self, name: str) -> list[str]:
        """A variable's direct causes, in the order of `variables`."""
        return list(self._parents.get(name, ()))

    @functools.cached_property
    def _parents(self) -> dict[str, list[str]]:
        places, found = {name: i for i, name in enumerate(self.variables)}, dict[str, list]()
        for cause, effect in sorted(set(self.edges), key=lambda edge: places[edge[0]]):
            found.setdefault(effect, []).append(cause)
        return found

    def ancestry(self, names: Collection[str]) -> set[str]:
        """Some variables, with all their ancestors."""
        found = set(names)
        for name in reversed(self.variables):
            if name in found:
                found.update(self.parents(name))
        return found

    def descendants(self, sources: Collection[str], held: Collection[str] = ()) -> list[str]:
        """What the `sources` change, when the `held` variables stay as they are."""
        reached = set(sources)
        for name in self.variables:
            if name not in held and reached.intersection(self.parents(name)):
                reached.add(name)
        return [name for name in self.variables if name in reached and name not in sources]

    def subgraph(self, names: Collection[str]) -> "Graph":
        """Some variables, with the edges and the confounding among them."""
        return Graph(
            tuple(name for name in self.variables if name in names),
            tuple((a, b) for a, b in self.edges if a in names and b in names),
            tuple((a, b) for a, b in self.confounded if a in names and b in names),
        )

    @functools.cached_property
    def districts(self) -> list[list[str]]:
        """The sets of variables that confounding connects. Each has noise of its own."""
        import networkx as nx

        links = nx.Graph([*self.confounded, *((name, name) for name in self.variables)])
        return sorted(sorted(x, key=self.variables.index) for x in nx.connected_components(links))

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
