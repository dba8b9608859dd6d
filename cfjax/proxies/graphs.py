"""Reads a user's graph, and finds what fitting and identification need of one."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import TypeAlias

import networkx as nx

from cfjax.scm import Graph
from cfjax.tables.schema import names_of

GraphLike: TypeAlias = Mapping[Hashable, Hashable | Iterable[Hashable]] | nx.DiGraph | Graph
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
    if not nx.is_directed_acyclic_graph(edges):
        cycle = [cause for cause, _ in nx.find_cycle(edges)]
        raise ValueError(f"the graph has a cycle, {' → '.join([*cycle, cycle[0]])}")
    order = tuple(nx.lexicographical_topological_sort(edges, key=columns.index))
    ordered = {tuple(sorted(pair, key=order.index)) for pair in pairs}
    return Graph(order, tuple(sorted(edges.edges)), tuple(sorted(ordered)))  # type: ignore[arg-type]


def _edges(graph: GraphLike) -> nx.DiGraph:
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


def parents(graph: Graph, name: str) -> list[str]:
    """In the order of the graph's variables."""
    causes = {cause for cause, effect in graph.edges if effect == name}
    return [other for other in graph.variables if other in causes]


def ancestry(graph: Graph, names: Collection[str], within: Collection[str]) -> set[str]:
    """Some variables, and their ancestors by paths that stay `within` others."""
    edges = graph.to_networkx().subgraph(within)
    return set(names).union(*(nx.ancestors(edges, name) for name in names))


def descendants(graph: Graph, sources: Collection[str], held: Collection[str] = ()) -> list[str]:
    """What the `sources` change, when the `held` variables stay as they are."""
    reached = set(sources)
    for name in graph.variables:
        if name not in held and reached.intersection(parents(graph, name)):
            reached.add(name)
    return [name for name in graph.variables if name in reached and name not in sources]


def districts(graph: Graph, within: Collection[str]) -> list[list[str]]:
    """Splits some variables into the sets that confounding among them connects."""
    links = nx.Graph(pair for pair in graph.confounded if set(pair) <= set(within))
    links.add_nodes_from(within)
    found = ([v for v in graph.variables if v in part] for part in nx.connected_components(links))
    return sorted(found)


def latents(graph: Graph) -> list[list[str]]:
    """The variables that each hidden cause acts on: a largest set of which every pair is named."""
    return sorted(map(sorted, nx.find_cliques(nx.Graph(list(graph.confounded)))))
