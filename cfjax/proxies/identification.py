"""Whether the graph and the law of the rows decide a query.

This is the algorithm of Correa, Lee and Bareinboim (2021) for nested and conditional
counterfactuals, which includes ID, ID* and IDC*. It runs on a query's program, where a *copy* is a
variable's equation at some values of its parents.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from typing import NamedTuple

import numpy as np

from cfjax._checks import is_traced
from cfjax.scm import Graph
from cfjax.scm.binding import Bound
from cfjax.scm.program import COMPARISONS, Program


class Obstacles(NamedTuple):
    """The variables that keep a query from being identified.

    Attributes:
        coupled: Those that it needs jointly under different values of their parents.
        confounded: Those whose response to their parents is hidden by confounding.
    """

    coupled: frozenset[str] = frozenset()
    confounded: frozenset[str] = frozenset()


def obstacles(graph: Graph, query: Bound, known: Collection[str] = ()) -> Obstacles:
    """Tests each term of a sum apart, since their means add up however they are coupled.

    The equations of the `known` variables were given, and not fitted.
    """
    program, found = query.unfolded, []
    evidence = _Worlds(graph, query, program.conjuncts(program.given), known)
    for term in _terms(program, program.target):
        given, nodes = evidence.relevant(term)
        whole = _Worlds(graph, query, [*given, *program.conjuncts(term)], known, evidence)
        found += [whole.obstacles(nodes), evidence.obstacles(nodes & {*program.ancestors(given)})]
    return Obstacles(*(frozenset().union(*parts) for parts in zip(*found, strict=True)))


def joint_obstacles(graph: Graph, query: Bound, nodes: Iterable[int]) -> Obstacles:
    """Those to the joint law of some nodes, with no evidence."""
    return _Worlds(graph, query, (), ()).obstacles(query.unfolded.ancestors(nodes))


class _Worlds:
    """Which nodes are one copy, or have one value, in the units where some events hold."""

    def __init__(
        self,
        graph: Graph,
        query: Bound,
        events: Collection[int],
        known: Collection[str],
        start: "_Worlds | None" = None,
    ) -> None:
        self.graph, self.program, self.events, self.known = graph, query.unfolded, events, known
        nodes = self.program.nodes
        self.observed: dict[int, Hashable] = dict(start.observed if start else {})
        numbers = {
            index: index if is_traced(x := query.constants[at[0]][0]) else np.float32(x).tobytes()
            for index, (op, _, at) in enumerate(nodes)
            if op == "constant"
        }
        for op, args, _ in (nodes[event] for event in events):
            for own, other in itertools.permutations(args) if op == "==" else ():
                if other in numbers and nodes[own].op == "equation":
                    self.observed[own] = ("number", numbers[other])
        self.copies: list[Hashable] = []
        self.values: list[Hashable] = []
        fixed, places = dict[Hashable, Hashable](), dict[Hashable, int]()
        for _ in range(len(self.observed) + 1):  # a value may merge copies, and so fix another
            before, self.copies, self.values = self.values, [], []
            for index, (op, args, detail) in enumerate(nodes):
                parts = op, repr(detail), *(self.values[arg] for arg in args)
                self.copies.append(copy := places.setdefault(parts, len(places)))
                if index in self.observed:
                    fixed.setdefault(copy, self.observed[index])
                value = ("number", numbers[index]) if index in numbers else fixed.get(copy, copy)
                self.values.append(self.values[args[0]] if op == "fit" else value)
            if self.values == before:
                break

    def relevant(self, term: int) -> tuple[list[int], set[int]]:
        """The events and the nodes that a term's law depends on, given all the events."""
        import networkx as nx

        program, links = self.program, nx.Graph()
        needed = program.ancestors([term, *self.events])
        links.add_nodes_from(needed)
        for index in needed:
            op, args, name = program.nodes[index]
            is_fitted = op == "equation" and name not in self.known
            args = args[: len(self.graph.parents(name))] if is_fitted else args
            links.add_edges_from((index, x) for x in args if not isinstance(self.values[x], tuple))
            if is_fitted:
                links.add_edge(index, name)
        links.add_edges_from(x for x in self.graph.confounded if all(name in links for name in x))
        is_fixed = isinstance(self.values[term], tuple)
        nodes = set() if is_fixed else nx.node_connected_component(links, term) & {*needed}
        return [x for x in self.events if not nodes.isdisjoint([x, *program.nodes[x].args])], nodes

    def obstacles(self, nodes: Iterable[int]) -> Obstacles:
        """Those to the joint law of some nodes, whose other inputs are fixed."""
        graph, program, uses = self.graph, self.program, defaultdict[str, dict](dict)
        for index in nodes:
            if (node := program.nodes[index]).op == "equation" and node.detail not in self.known:
                uses[node.detail][self.copies[index]] = index
        confounded = set[str]()
        for district in graph.subgraph(uses).districts:
            (whole,) = (names for names in graph.districts if district[0] in names)
            seen = defaultdict(set)
            for name, index in ((own, x) for own in district for x in uses[own].values()):
                for variable, source in (
                    parent_nodes(graph, program, index) | {name: index}
                ).items():
                    seen[variable].add(self.values[source])
            agree = len(district) == 1 or all(len(values) == 1 for values in seen.values())
            if not (agree and _identify(graph, district, whole)):
                confounded |= set(district)
        return Obstacles(frozenset(x for x in uses if len(uses[x]) > 1), frozenset(confounded))


def compared(queries: Iterable[Bound]) -> set[str]:
    """The variables whose whole law some targets ask about, unless one asks for their mean."""
    laws, means = set[str](), set[str]()
    for program in (query.unfolded for query in queries):
        equations = set(program.find("equation"))
        means |= {
            program.nodes[x].detail for x in _terms(program, program.target) if x in equations
        }
        above = program.ancestors([program.target], equations)
        tests = [x for x in above if program.nodes[x].op in (*COMPARISONS, "abs")]
        read = (x for node in program.ancestors(tests, equations) for x in program.nodes[node].args)
        laws |= {program.nodes[x].detail for x in read if x in equations}
    return laws - means


def copies(program: Program, wanted: Iterable[int]) -> dict[str, list[int]]:
    """The nodes that run each variable's equation, for the sake of the `wanted` ones."""
    found = defaultdict(list)
    for index in program.ancestors(wanted):
        if program.nodes[index].op == "equation":
            found[program.nodes[index].detail].append(index)
    return dict(found)


def parent_nodes(graph: Graph, program: Program, node: int) -> dict[str, int]:
    """What an equation's node takes for each of its parents."""
    _, args, name = program.nodes[node]
    return dict(zip(graph.parents(name), args, strict=False))


def _terms(program: Program, root: int) -> list[int]:
    found, pending = [], [root]
    while pending:
        op, args, _ = program.nodes[node := pending.pop()]
        scales = [program.nodes[arg].op == "constant" for arg in args]
        if op in ("+", "-", "negative") or (op == "*" and any(scales)) or (op == "/" and scales[1]):
            pending += args
        else:
            found.append(node)
    return list(dict.fromkeys(found))


def _identify(graph: Graph, part: list[str], whole: list[str]) -> bool:
    """Whether one district's factor follows from that of a larger one (Tian and Pearl, 2003)."""
    ancestors = graph.subgraph(whole).ancestry(part)
    if len(ancestors) in (len(part), len(whole)):
        return len(ancestors) == len(part)
    (nearer,) = (d for d in graph.subgraph(ancestors).districts if part[0] in d)
    return _identify(graph, part, nearer)
