"""Reads a user's graph, in whatever form it comes."""

import contextlib
import io
import itertools
import os
import re
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from graphlib import CycleError
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np
import pandas as pd

from cfjax.proxies import dagitty
from cfjax.proxies.dagitty import Parsed
from cfjax.scm.graph import Graph, topological_order
from cfjax.tables.schema import names_of

if TYPE_CHECKING:  # it is slow to import, and most tables come with no graph
    import networkx as nx

Pairs = Iterable[Sequence[Hashable]]
GraphLike: TypeAlias = Union[
    Mapping[Hashable, Hashable | Iterable[Hashable]],
    "nx.DiGraph",
    Graph,
    str,
    os.PathLike,
    Pairs,
    np.ndarray,
    pd.DataFrame,
]

_EFFECTS = ("to", "target", "effect", "child")  # names for an edge's second column
_DIRECTIONS = {"forward": "->", "back": "<-", "both": "<->", "none": "--"}  # as DOT has them


def read(graph: GraphLike, confounded: Pairs, columns: Sequence[str]) -> Graph:
    """The graph over the columns that it names. Nodes marked as hidden become confounding."""
    import networkx as nx

    nodes, hidden, links = _parse(graph, columns)
    edges, pairs = nx.DiGraph(), [names_of(pair) for pair in confounded or ()]
    edges.add_nodes_from(nodes)
    for a, arrow, b in links:
        if arrow == "--":
            raise ValueError(f"the edge between {a!r} and {b!r} needs a direction, or two heads")
        pairs += [[a, b]] * (arrow == "<->")
        edges.add_edges_from({"->": [(a, b)], "<-": [(b, a)]}.get(arrow, []))
    for pair in pairs:
        if len(set(pair)) != 2 or len(pair) != 2:
            raise ValueError(
                f"confounded must list pairs of two columns, such as [('x', 'y')]; got {pair}"
            )
        edges.add_nodes_from(pair)
    if unknown := [name for name in edges if name not in columns and name not in hidden]:
        known = ", ".join(map(repr, columns[:30])) + ", …" * (len(columns) > 30)
        raise ValueError(
            f"the graph's node {unknown[0]!r} is not a column; the table has {known}. "
            "Mark a hidden cause as latent, or give it as a pair in confounded="
        )
    if both := [name for name in columns if name in hidden]:
        raise ValueError(f"the graph marks {both[0]!r} as latent, but it is a column: drop one")
    try:
        order = topological_order(
            [*(x for x in columns if x in edges), *sorted(hidden)], edges.edges
        )
    except CycleError as error:
        cycle = error.args[1]
        advice = ". For a hidden common cause, use confounded=" * (len(cycle) == 3)
        raise ValueError(f"the graph has a cycle, {' → '.join(cycle)}{advice}") from None
    # Each node stands for the nearest columns that it reaches (Verma and Pearl, 1990).
    reach = {name: {name} for name in order}
    for name in (name for name in reversed(order) if name in hidden):
        reach[name] = set().union(*(reach[child] for child in edges[name]))
    shared = [reach[a] | reach[b] for a, b in pairs] + [reach[name] for name in hidden]
    both_ways = {
        x for names in shared for x in itertools.combinations(sorted(names, key=order.index), 2)
    }
    direct = {(a, x) for a, b in edges.edges if a not in hidden for x in reach[b]}
    order = tuple(name for name in order if name not in hidden)
    return Graph(order, tuple(sorted(direct)), tuple(sorted(both_ways)))


def _parse(graph: Any, columns: Sequence[str]) -> Parsed:  # noqa: ANN401
    import networkx as nx

    if isinstance(graph, os.PathLike):
        graph = Path(graph).read_text(encoding="utf-8-sig")
    if isinstance(graph, str):
        return _from_text(graph)
    if isinstance(graph, Graph | nx.Graph):
        return _from_networkx(graph.to_networkx() if isinstance(graph, Graph) else graph)
    if isinstance(graph, Mapping):
        edges = [(cause, "->", str(name)) for name in graph for cause in names_of(graph[name])]
        return Parsed([*map(str, graph)], set(), edges)
    if (matrix := _as_matrix(graph, columns)) is not None:
        causes, effects = np.nonzero(matrix.to_numpy(float))
        pairs = zip(matrix.index[causes], matrix.columns[effects], strict=True)
        return Parsed([*matrix], set(), [(a, "->", b) for a, b in pairs])
    if not np.iterable(graph):
        raise TypeError(
            "graph must be a dict from each column to its parents, text, a list of edges, an "
            f"adjacency matrix or a networkx DiGraph; got {type(graph).__name__}"
        )
    rows = graph
    if isinstance(graph, pd.DataFrame):
        is_reversed = graph.shape[1] == 2 and str(graph.columns[0]).lower() in _EFFECTS
        rows = graph.iloc[:, :: -1 if is_reversed else 1].itertuples(index=False)
    return Parsed([], set(), [edge for row in rows for edge in _edges(row)])


def _edges(row: Any) -> list[tuple[str, str, str]]:  # noqa: ANN401
    """From "a -> b", (a, b), or those two with an arrow between or after them."""
    if isinstance(row, str) and (edges := dagitty.parse(row).edges):
        return edges
    parts = names_of(row)
    if len(parts) == 2:
        return [(parts[0], "->", parts[1])]
    for at in (1, 2) if len(parts) == 3 else ():
        if parts[at] in dagitty.ARROWS:
            return [(parts[0], parts[at], parts[3 - at])]
    raise ValueError(f"an edge must be like ('x', 'y'), or ('x', '<->', 'y'); got {row!r}")


def _as_matrix(graph: Any, columns: Sequence[str]) -> pd.DataFrame | None:  # noqa: ANN401
    """With names on both axes, if it is a matrix. Edges run from its rows to its columns."""
    if isinstance(graph, pd.DataFrame):
        graph = graph.rename(index=str, columns=str)
        if (
            len(graph) != graph.shape[1]
            or graph.select_dtypes(["number", "bool"]).shape != graph.shape
        ):
            return None
        if set(graph.index) != set(graph.columns):
            if [*graph.index] != [*map(str, range(len(graph)))]:
                raise ValueError("an adjacency matrix needs the same names on its rows and columns")
            graph = graph.set_axis(graph.columns)
        if graph.isna().any(axis=None):
            raise ValueError(
                "the adjacency matrix has missing entries: put 0 where there is no edge"
            )
        return graph
    if not isinstance(graph, np.ndarray | list) or not all(np.ndim(row) == 1 for row in graph):
        return None
    if not len(graph) or any(len(row) != len(graph) for row in graph):
        return None
    matrix = np.asarray(graph)
    # Two edges between columns that have numbers for names are square too.
    if matrix.dtype.kind not in "biuf" or (
        len(matrix) == 2 and (len(columns) > 2 or matrix.trace())
    ):
        return None
    if len(matrix) != len(columns):
        raise ValueError(
            f"the adjacency matrix is for {len(matrix)} variables, but the table has "
            f"{len(columns)} columns. Give it as a DataFrame, with their names"
        )
    return _as_matrix(pd.DataFrame(matrix, columns, columns), columns)


def _from_text(text: str) -> Parsed:
    import networkx as nx

    bare = re.sub(r'"(?:[^"\\]|\\.)*"|//.*|#.*|/\*[\s\S]*?\*/', " ", text)
    if re.search(r"\bgraph\s*\[", bare) and "{" not in bare:
        try:
            graph = nx.parse_gml(text, label="label" if re.search(r"\blabel\b", bare) else None)
        except nx.NetworkXError as error:
            raise ValueError(f"the graph's GML cannot be read: {error}") from None
        return _from_networkx(graph)
    if re.match(r"\s*(strict\s+)?(di)?graph\b[^;>]*{", bare, re.IGNORECASE) and "<-" not in bare:
        return _from_dot(text)
    if not any(mark in bare for mark in ("{", *dagitty.ARROWS)):
        raise ValueError(
            f"the graph {text[:60]!r} is not DOT, dagitty or GML. For a file, give a pathlib.Path"
        )
    return dagitty.parse(text)


def _from_dot(text: str) -> Parsed:
    import pydot

    # It prints its errors, and calls pyparsing by names that are deprecated.
    quiet = warnings.catch_warnings(action="ignore", category=DeprecationWarning)
    with quiet, contextlib.redirect_stdout(io.StringIO()) as complaint:
        graphs = pydot.graph_from_dot_data(text)
    if not graphs or len(graphs) > 1:
        cause = " ".join(complaint.getvalue().splitlines()[-1:]) or "it must hold one graph"
        raise ValueError(f"the graph's DOT cannot be read: {cause}")
    found = Parsed([], set(), [])

    def names(end: Any, arrow: str) -> list[str]:  # noqa: ANN401
        if isinstance(end, Mapping):  # several nodes in braces
            return walk(end, arrow)
        return [
            end[1 : end.rindex('"')].replace('\\"', '"') if end[0] == '"' else end.split(":")[0]
        ]

    def walk(part: Mapping, usual: str) -> list[str]:
        kinds = ("nodes", "edges", "subgraphs")
        items, named = [x for kind in kinds for each in part[kind].values() for x in each], []
        for item in sorted(items, key=lambda x: x["sequence"]):
            marks = {name: str(x).strip('"') for name, x in item["attributes"].items()}
            arrow = _DIRECTIONS.get(marks.get("dir", ""), usual)
            if item["type"] == "edge":
                first, second = (names(end, usual) for end in item["points"])
                found.edges.extend((a, arrow, b) for a in first for b in second)
                named += first + second
            elif item["type"] != "node":
                named += walk(item, usual)
            elif item["name"] == "edge":
                usual = arrow
            elif item["name"] not in ("node", "graph"):
                named += (own := names(item["name"], usual))
                found.hidden.update(own if _is_hidden(marks) else ())
        return named

    found.nodes.extend(
        walk(graphs[0].obj_dict, "->" if graphs[0].get_type() == "digraph" else "--")
    )
    return found


def _from_networkx(graph: "nx.Graph") -> Parsed:
    usual = "->" if graph.is_directed() else "--"
    edges = [(str(a), _DIRECTIONS.get(x, usual), str(b)) for a, b, x in graph.edges(data="dir")]
    edges += [(str(a), "<->", str(b)) for a, b in graph.graph.get("confounded", ())]
    hidden = {str(name) for name, marks in graph.nodes(data=True) if _is_hidden(marks)}
    return Parsed([*map(str, graph)], hidden, edges)


def _is_hidden(marks: Mapping[str, object]) -> bool:
    """As dagitty and DoWhy mark such a node."""
    no = ("no", "false", "0")
    return str(marks.get("observed")).lower() in no or str(marks.get("latent", 0)).lower() not in no
