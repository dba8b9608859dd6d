"""Builds the nodes of a program."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from cfjax._arrays import Array, module_of
from cfjax._checks import is_traced
from cfjax.scm.domains import Levels
from cfjax.scm.model import SCM
from cfjax.scm.program import COMPARISONS, Node

Shape = tuple[int, ...]


class Builder:
    """Collects nodes, and gives equal ones the same index."""

    def __init__(self, model: SCM) -> None:
        self.model = model
        self.real, self.whole = jnp.result_type(float), jnp.result_type(int)
        self.types = model.structure.types
        self.nodes: list[Node] = []
        self.shapes: list[Shape] = []
        self.constants: list[tuple[Array, Shape]] = []
        self.valid: Array = True
        self.discrete: list[bool] = []  # whether each node certainly has masses alone
        self.memo: dict[Any, int] = {}

    def add(self, node: Node, shape: Shape = ()) -> int:
        if node not in self.memo:
            self.memo[node] = len(self.nodes)
            self.nodes.append(node)
            self.shapes.append(shape)
            self.discrete.append(self.is_discrete(node))
        return self.memo[node]

    def is_discrete(self, node: Node) -> bool:
        if node.op == "noise":
            return self.model.noise[node.detail].is_discrete
        if node.op in COMPARISONS or all(self.discrete[arg] for arg in node.args):
            return True
        return node.op == "equation" and (
            node.detail in self.model.structure.levels or self.types[node.detail].dtype.kind != "f"
        )

    def constant(
        self, value: Array, unit: Shape, role: object, levels: Levels | None = None
    ) -> int:
        """The last axes of `value` belong to the unit, and any others to the batch."""
        if value.ndim and value.shape[value.ndim - len(unit) :] != unit:
            raise ValueError(
                f"{role} has shape {unit}, so it needs a scalar or an array whose shape ends in "
                f"{unit}; got shape {value.shape}"
            )
        value = module_of(value).broadcast_to(value, unit) if unit and not value.ndim else value
        if is_traced(value):
            known = jnp.isin(value, np.array([*levels.values()])) if levels else ~jnp.isnan(value)
            self.valid &= known.all(range(value.ndim - len(unit), value.ndim))
        self.constants.append((value, unit))
        return self.add(Node("constant", (), (len(self.constants) - 1, unit, value.dtype)), unit)

    def compare(self, op: str, left: int, right: int) -> int:
        """Writes a bound on an absolute value as its two sides, which estimators can use."""
        for side, join in ((left, "&"), (right, "|")):
            if op in ("<", "<=") and self.nodes[side].op == "abs":
                (inner,) = self.nodes[side].args
                signs = (inner, self.add(Node("negative", (inner,))))
                pairs = ((x, right) if join == "&" else (left, x) for x in signs)
                return self.join(join, [self.compare(op, *pair) for pair in pairs])
        return self.add(Node(op, (left, right), self.discrete[left] and self.discrete[right]))

    def join(self, op: str, parts: list[int]) -> int:
        flat = (x for p in parts for x in (self.nodes[p].args if self.nodes[p].op == op else [p]))
        args = tuple(dict.fromkeys(flat))
        return args[0] if len(args) == 1 else self.add(Node(op, args))
