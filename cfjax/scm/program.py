"""A query bound to a model: a list of operations from noise to answer.

A variable is one node for all the worlds that do not differ upstream of it, so the cost is linear
in the number of worlds. Numbers are kept apart, as constants, so queries of one shape share a
program and its compilations.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cfjax._arrays import Array
from cfjax.scm.model import SCM
from cfjax.scm.structure import Structure, Values

COMPARISONS = ("<", "<=", "==", "!=")
Constants = Sequence[jax.Array | np.ndarray]


class Node(NamedTuple):
    """An operation on earlier nodes. Events compare scalars, and no node negates."""

    op: str
    args: tuple[int, ...] = ()
    detail: Any = None


def _real(x: jax.Array) -> jax.Array:
    return x.astype(jnp.result_type(float))


def _number(x: jax.Array) -> jax.Array:
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(jnp.result_type(int))


def _product(whole: bool, a: jax.Array, b: jax.Array) -> jax.Array:
    """Integers soon overflow, so they stay integers only where they may become an index."""
    return _number(a) * _number(b) if whole else _real(a) * _real(b)


# Each takes the node's detail, and then its arguments.
OPERATIONS: dict[str, Callable[..., Array]] = {
    "+": lambda _, a, b: _number(a) + _number(b),
    "-": lambda _, a, b: _number(a) - _number(b),
    "*": _product,
    "/": lambda _, a, b: _real(a) / _real(b),
    "**": lambda _, a, b: _real(a) ** _real(b),
    "power": lambda exponent, a: _real(a) ** exponent,
    "negative": lambda _, a: -_number(a),
    "abs": lambda _, a: abs(_number(a)),
    "sum": lambda _, a: a.sum(),
    "index": lambda index, a: a[index],
    "take": lambda places, a: a.ravel()[np.array(places)],
    "stack": lambda _, *scalars: jnp.stack(scalars),
    "fit": lambda to, a: jnp.broadcast_to(_real(a) if to[1] else a, to[0]),
    "&": lambda _, *events: functools.reduce(operator.and_, events, np.True_),
    "|": lambda _, *events: functools.reduce(operator.or_, events),
}


def equal(a: Array, b: Array, resolution: float = 0.0) -> Array:
    """Two floats are equal if only their last bits differ, so that 0.1 + 0.2 is 0.3."""
    if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in (a, b)):
        return a == b
    gap, eps = abs(a - b), max(resolution, float(jnp.finfo(a.dtype).eps))
    return (a == b) | ((gap < 2 * eps * abs(a)) & (gap < 2 * eps * abs(b)))


def operate(op: str, detail: Any, *inputs: Array, resolution: float = 0.0) -> Array:  # noqa: ANN401
    """A query's operation. Between discrete sides ties have mass, so `<` finds those of `==`."""
    if op not in COMPARISONS:
        return OPERATIONS[op](detail, *inputs)
    a, b = inputs
    if op == "<":
        return (a < b) & ~equal(a, b, resolution) if detail else a < b
    if op == "<=":
        return (a <= b) | equal(a, b, resolution) if detail else a <= b
    return equal(a, b, resolution) if op == "==" else ~equal(a, b, resolution)


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["model"],
    meta_fields=["nodes", "target", "given", "joint", "resolution"],
)
@dataclasses.dataclass(frozen=True)
class Program:
    """Asks for the mean of the node `target` over the units where the node `given` holds."""

    model: SCM
    nodes: tuple[Node, ...]
    target: int
    given: int  # a conjunction of nothing, if there is no evidence
    joint: int | None  # both, if the target is an event
    resolution: float = 0.0  # an epsilon for `equal`, if it is to be coarser than the floats' own

    @property
    def structure(self) -> Structure:
        return self.model.structure

    def __hash__(self) -> int:
        return self._hash  # caches ask once for each comparison

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.model, self.nodes, self.target, self.given))

    def ancestors(self, wanted: Iterable[int], known: Iterable[int] = ()) -> list[int]:
        """The nodes that must be computed to get `wanted` from `known`, in order."""
        needed, pending, known = set[int](), list(wanted), set(known)
        while pending:
            if (top := pending.pop()) not in needed and top not in known:
                needed.add(top)
                pending += self.nodes[top].args
        return sorted(needed)

    def find(self, *ops: str) -> list[int]:
        """The nodes that do one of `ops`, and that the answer needs."""
        needed = self.ancestors([self.target, self.given])
        return [index for index in needed if self.nodes[index].op in ops]

    @functools.cached_property
    def noises(self) -> list[str]:
        """The noises that the query uses."""
        return [self.nodes[index].detail for index in self.find("noise")]

    @property
    def has_evidence(self) -> bool:
        """Whether anything is given."""
        return self.nodes[self.given][:2] != ("&", ())

    def parts(self, *events: int) -> list[int]:
        """Some events, and those that they are made of."""
        found, pending = set[int](), list(events)
        while pending:
            if (top := pending.pop()) not in found:
                found.add(top)
                pending += () if self.nodes[top].op in COMPARISONS else self.nodes[top].args
        return sorted(found)

    def conjuncts(self, event: int) -> tuple[int, ...]:
        """The events that must all hold for it to."""
        op, args, _ = self.nodes[event]
        return args if op == "&" else (event,)

    def conditions(self, event: int) -> list[int]:
        """The comparisons that an event is made of."""
        return [index for index in self.parts(event) if self.nodes[index].op in COMPARISONS]

    def evaluate(
        self,
        noise: Values,
        constants: Constants,
        wanted: Iterable[int],
        known: Mapping[int, jax.Array] | None = None,
        adjust: Callable[[int, jax.Array], jax.Array] = lambda _, value: value,
    ) -> dict[int, jax.Array]:
        """For one unit, the nodes `wanted` and their ancestors, each passed through `adjust`."""
        values, equations, params = dict(known or {}), self.structure.equations, self.model.params
        for index in self.ancestors(wanted, values):
            op, args, detail = self.nodes[index]
            inputs = (values[arg] for arg in args)
            if op == "noise":
                value = noise[detail]
            elif op == "constant":
                value = jnp.asarray(constants[detail[0]])
            elif op == "equation":
                value = equations[detail].faithful(*inputs, params=params)
            elif op == "forcible":  # an equation that its first argument may swap for its second
                equation = equations[detail].faithful
                value = jnp.where(next(inputs), next(inputs), equation(*inputs, params=params))
            else:
                value = operate(op, detail, *inputs, resolution=self.resolution)
            values[index] = adjust(index, jnp.asarray(value))
        return values

    def margin(self, values: Mapping[int, jax.Array], comparison: int) -> jax.Array:
        """A comparison's right side less its left: positive where an inequality holds."""
        left, right = self.nodes[comparison].args
        return _real(values[right]) - _real(values[left])
