"""Folds the like terms of a long sum, & or | into operations on vectors.

Compiling takes about a tenth of a second for each term, so thousands cannot stay apart. Terms are
alike if they differ only in their indices, their numbers and their scalar variables.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from cfjax._arrays import module_of
from cfjax._recursion import Call, recurse
from cfjax.scm.builder import Builder
from cfjax.scm.program import Node

_LONG_SUM = 32
_LONG_EVENT = 256  # the estimators can enforce a part of an event only while it stays apart
_ELEMENTWISE = {"+", "-", "*", "/", "**", "power", "negative", "abs", "<", "<=", "&", "|"}


def fold(builder: Builder, roots: Sequence[int]) -> list[int]:
    """Adds nodes that compute the same as `roots`, and gives those."""
    folder, nodes = _Folder(builder), list(builder.nodes)
    uses = Counter([*roots, *(arg for node in nodes for arg in node.args)])
    sums = {i for i, node in enumerate(nodes) if node.op in ("+", "-") and not builder.shapes[i]}
    partial = {arg for i in sums for arg in nodes[i].args if arg in sums and uses[arg] == 1}
    new: list[int] = []
    for index, node in enumerate(nodes):
        args = tuple(new[arg] for arg in node.args)
        terms = _terms(nodes, index, partial) if index in sums and index not in partial else {}
        if sum(map(len, terms.values())) > _LONG_SUM:
            new.append(folder.total({sign: [new[x] for x in terms[sign]] for sign in terms}))
        elif node.op in ("&", "|") and len(args) > _LONG_EVENT:
            new.append(builder.join(node.op, folder.counts(node.op, args)))
        else:
            new.append(builder.add(node._replace(args=args), builder.shapes[index]))
    return [new[root] for root in roots]


def _terms(nodes: Sequence[Node], root: int, partial: set[int]) -> dict[str, list[int]]:
    """What a sum adds, and what it subtracts."""
    terms, pending = dict[str, list[int]]({"+": [], "-": []}), [("+", root)]
    while pending:
        sign, top = pending.pop()
        if top == root or top in partial:
            op, (left, right), _ = nodes[top]
            pending += [("+" if op == sign else "-", right), (sign, left)]
        else:
            terms[sign].append(top)
    return terms


class _Folder:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.forms: list[int] = []  # for each node, the first one that is like it
        self.first: dict[Hashable, int] = {}

    def total(self, terms: dict[str, list[int]]) -> int:
        """The sum of signed terms."""
        (_, total), *rest = ((x, self.sum(group)) for x in terms for group in self.alike(terms[x]))
        for sign, part in rest:
            total = self.builder.add(Node(sign, (total, part)))
        return total

    def counts(self, op: str, parts: Sequence[int]) -> list[int]:
        """For each kind of part, the event that all of that kind hold, or that any does."""
        events = []
        for group in self.alike(parts):
            if len(group) > _LONG_SUM:
                least = np.array(len(group) if op == "&" else 1, self.builder.real)
                count = self.sum(group)
                group = [self.builder.compare("<=", self.builder.constant(least, (), None), count)]
            events += group
        return events

    def sum(self, group: Sequence[int]) -> int:
        if len(group) == 1:
            return group[0]
        return self.builder.add(Node("sum", (recurse(self.vector(group)),)))

    def alike(self, terms: Iterable[int]) -> Iterable[list[int]]:
        for index in range(len(self.forms), len(self.builder.nodes)):
            self.forms.append(self.first.setdefault(self.form(index), index))
        groups = defaultdict(list)
        for term in terms:
            groups[self.forms[term]].append(term)
        return groups.values()

    def form(self, index: int) -> Hashable:
        op, args, detail = node = self.builder.nodes[index]
        if _is_elementwise(node):
            return op, detail, tuple(self.forms[arg] for arg in args)
        if op == "index":
            return op, args
        if op == "constant":
            return op, detail[2]
        if op == "equation":
            return op, self.builder.types[detail].dtype, self.builder.discrete[index]
        return index

    def vector(self, group: Sequence[int]) -> Call[int]:
        """A node whose elements are some scalar nodes that are alike."""
        builder, shape = self.builder, (len(group),)
        nodes = [builder.nodes[index] for index in group]
        if _is_elementwise(first := nodes[0]):
            args = []
            for column in zip(*(node.args for node in nodes), strict=True):
                args.append((yield self.vector(column)))
            return builder.add(first._replace(args=tuple(args)), shape)
        if first.op == "index":
            size = builder.shapes[first.args[0]]
            places = (np.ravel_multi_index(np.ravel(x.detail), size, "wrap") for x in nodes)
            return builder.add(Node("take", first.args, tuple(map(int, places))), shape)
        if first.op == "constant":
            values = [builder.constants[x.detail[0]][0] for x in nodes]
            own = module_of(values)
            return builder.constant(own.stack(own.broadcast_arrays(*values), axis=-1), shape, None)
        if len(set(group)) == 1:
            return builder.add(Node("fit", (group[0],), (shape, False)), shape)
        return builder.add(Node("stack", tuple(group)), shape)


def _is_elementwise(node: Node) -> bool:
    """An equality that is not of discrete sides may be exact evidence, which is solved for."""
    return node.op in _ELEMENTWISE or (node.op in ("==", "!=") and node.detail)
