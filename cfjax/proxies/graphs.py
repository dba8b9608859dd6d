"""Reads a user's graph."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from graphlib import CycleError
from typing import TYPE_CHECKING, TypeAlias, Union

from cfjax.scm.graph import Graph, topological_order
from cfjax.tables.schema import names_of

if TYPE_CHECKING:  # it is slow to import, and most tables come with no graph
    import networkx as nx

GraphLike: TypeAlias = Union[Mapping[Hashable, Hashable | Iterable[Hashable]], "nx.DiGraph", Graph]
Pairs = Iterable[Sequence[Hashable]]


def read(graph: GraphLike, confounded: Pairs, columns: Sequence[str]) -> Graph:
    """The graph over the columns that it names."""
    edges = _edges(graph)
    pairs = [names_of(pair) for pair in (*edges.graph.get("confounded", ()), *(confounded or ()))]
    for pair in pairs:
        if len(set(pair)) != 2 or len(pair) != 2:
            raise ValueError(
                f"confounded must list pairs of two columns, such as [('x', 'y')]; got {pair}"
            )
        edges.add_nodes_from(pair)
    if unknown := [name for name in edges if name not in columns]:
        known = ", ".join(map(repr, columns[:30])) + ", …" * (len(columns) > 30)
        raise ValueError(
            f"the graph's node {unknown[0]!r} is not a column; the table has {known}. "
            "Give a hidden cause as a pair in confounded="
        )
    try:
        order = topological_order([name for name in columns if name in edges], edges.edges)
    except CycleError as error:
        raise ValueError(f"the graph has a cycle, {' → '.join(error.args[1])}") from None
    ordered = {tuple(sorted(pair, key=order.index)) for pair in pairs}
    return Graph(order, tuple(sorted(edges.edges)), tuple(sorted(ordered)))  # type: ignore[arg-type]


def _edges(graph: GraphLike) -> "nx.DiGraph":
    import networkx as nx

    if isinstance(graph, Graph):
        return graph.to_networkx()
    if isinstance(graph, nx.DiGraph):
        return nx.DiGraph(nx.relabel_nodes(graph, str))
    if not isinstance(graph, Mapping):
        raise TypeError(
            "graph must be a dict from each column to its parents, or a networkx DiGraph; "
            f"got {type(graph).__name__}"
        )
    return nx.DiGraph({str(name): names_of(causes) for name, causes in graph.items()}).reverse()
