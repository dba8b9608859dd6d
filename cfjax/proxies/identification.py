"""Whether the data and the graph alone decide a query.

The test is sufficient, so a few queries that it doubts are identified after all.
"""

from collections import defaultdict
from typing import NamedTuple

from cfjax.scm import Graph
from cfjax.scm.program import Program


class Obstacles(NamedTuple):
    """The variables that keep a query from being identified.

    Attributes:
        coupled: Those that it needs jointly under different values of their parents.
        confounded: Those whose response to their parents is hidden by confounding.
    """

    coupled: frozenset[str] = frozenset()
    confounded: frozenset[str] = frozenset()


def obstacles(graph: Graph, program: Program) -> Obstacles:
    """Tests each term of a sum apart, since their means add up however they are coupled."""
    coupled, confounded = set[str](), set[str]()
    for term in _terms(program, program.target):
        uses = copies(program, [term, program.given])
        coupled |= {name for name, nodes in uses.items() if len(nodes) > 1}
        for district in graph.subgraph(uses).districts:
            (whole,) = (d for d in graph.districts if district[0] in d)
            agree = len(district) == 1 or _one_world(graph, program, {v: uses[v] for v in district})
            if not (agree and _identify(graph, district, whole)):
                confounded |= set(district)
    return Obstacles(frozenset(coupled), frozenset(confounded))


def copies(program: Program, wanted: list[int]) -> dict[str, list[int]]:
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


def _terms(program: Program, node: int) -> list[int]:
    op, args, _ = program.nodes[node]
    scales = [program.nodes[arg].op == "constant" for arg in args]
    if op in ("+", "-", "negative") or (op == "*" and any(scales)) or (op == "/" and scales[1]):
        return [term for arg in args for term in _terms(program, arg)]
    return [node]


def _one_world(graph: Graph, program: Program, uses: dict[str, list[int]]) -> bool:
    """Whether some variables all see the same value of each of their parents, and of each other."""
    seen = {name: nodes[0] for name, nodes in uses.items()}
    inputs = (parent_nodes(graph, program, node) for nodes in uses.values() for node in nodes)
    return all(seen.setdefault(p, node) == node for each in inputs for p, node in each.items())


def _identify(graph: Graph, part: list[str], whole: list[str]) -> bool:
    """Whether one district's factor follows from that of a larger one (Tian and Pearl, 2003)."""
    ancestors = graph.subgraph(whole).ancestry(part)
    if len(ancestors) in (len(part), len(whole)):
        return len(ancestors) == len(part)
    (nearer,) = (d for d in graph.subgraph(ancestors).districts if part[0] in d)
    return _identify(graph, part, nearer)
