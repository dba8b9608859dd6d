"""Checks a query against a model, and turns it into a program."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from cfjax._arrays import Array, module_of
from cfjax._checks import check_choice, is_traced
from cfjax._recursion import Call, recurse
from cfjax.scm import domains
from cfjax.scm.builder import Builder, Shape
from cfjax.scm.folding import fold
from cfjax.scm.model import SCM
from cfjax.scm.program import Node, Program
from cfjax.scm.query import Event, Quantity

_OPPOSITES = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}
_World = frozenset[tuple[str, int]]  # the node forced on each variable


class Bound(NamedTuple):
    """A program, its constants with their shapes in one query, and the batch's shape."""

    program: Program
    constants: list[tuple[Array, Shape]]
    shape: Shape
    origins: dict[int, tuple[str, _World]]  # the first variable and world that each node stood for
    unfolded: Program  # with each term of a long sum or event apart
    valid: Array = True  # for each query, whether its traced numbers pass the checks on known ones

    def expand(self, shape: Shape) -> list[Array]:
        """The constants, with a row for each query of a batch of that shape."""
        whole = ((module_of(x).broadcast_to(x, shape + unit), unit) for x, unit in self.constants)
        return [x.reshape(-1, *unit) for x, unit in whole]


def bind(model: SCM, target: Quantity, given: Event | None) -> Bound:
    """The program for the mean of `target`, given `given`."""
    binder = Binder(model)
    evidence = binder.join("&", [] if given is None else [binder.node(given)])
    node = binder.node(target)
    if shape := binder.shapes[node]:
        raise ValueError(f"{target!r} has shape {shape}: ask for one element, as in {target!r}[0]")
    return binder.bound(node, evidence, isinstance(target, Event))


def broadcast(what: str, shapes: list[Shape]) -> Shape:
    """The shape that `shapes` broadcast to."""
    try:
        return np.broadcast_shapes(*set(shapes))
    except ValueError:
        listed = " and ".join(map(str, sorted(set(shapes) - {()})))
        raise ValueError(f"{what} must have shapes that broadcast; got {listed}") from None


class Binder(Builder):
    """Builds the nodes that queries stand for."""

    def __init__(self, model: SCM) -> None:
        super().__init__(model)
        self.origins: dict[int, tuple[str, _World]] = {}
        self.worlds: dict[_World, dict[str, int]] = {}
        self.names = dict.fromkeys([*model.structure.paths, *model.variables])
        self.asked: list[Quantity] = []
        self.forcing = False  # whether the node at hand is a value in `do`
        self.apart = False  # whether an event at hand is taken element by element

    def bound(self, target: int, given: int, is_event: bool = False) -> Bound:
        """The program for some of the nodes."""
        batches = [value.shape[: value.ndim - len(unit)] for value, unit in self.constants]
        shape = broadcast("the arrays in a query", batches)
        forms = [fold(self, [target, given]), [target, given]]
        joints = [self.join("&", x[::-1]) if is_event else None for x in forms]
        program, unfolded = (
            Program(self.model, tuple(self.nodes), x[0], x[1], joint)
            for x, joint in zip(forms, joints, strict=True)
        )
        return Bound(program, self.constants, shape, self.origins, unfolded, self.valid)

    def variable(self, name: str, world: _World) -> int:
        structure, equations = self.model.structure, self.model.structure.equations
        if name in structure.paths:
            steps = tuple(self.variable(x, world) for x in structure.paths[name])
            return self.add(Node("stack", steps), (len(steps), *self.shapes[steps[0]]))
        check_choice("a variable", name, self.names)
        forced = self.worlds[world] = self.worlds.get(world) or dict(world)
        pending = [name]  # a stack of our own, since a chain can be deeper than Python's
        while pending:
            top = pending.pop()
            shape = self.types[top].shape
            if top in forced:
                self.memo[top, world] = forced[top]
            elif top not in equations:
                self.memo[top, world] = self.add(Node("noise", (), top), shape)
            elif missing := [p for p in equations[top].inputs if (p, world) not in self.memo]:
                pending += [top, *reversed(missing)]
            else:
                args = tuple(self.memo[parent, world] for parent in equations[top].inputs)
                self.memo[top, world] = self.add(Node("equation", args, top), shape)
        self.origins.setdefault(self.memo[name, world], (name, world))
        return self.memo[name, world]

    def node(self, query: Quantity) -> int:
        """The node of a query, in the factual world."""
        self.asked.append(query)  # parts are remembered by their ids, which must not be reused
        return recurse(self.quantity(query, frozenset()))

    def world(self, query: Quantity, outer: _World) -> Call[_World]:
        forced, structure = dict(outer), self.model.structure
        do = dict(zip(query._detail, query._args[1:], strict=True))
        for name, value in structure.in_order(do).items():
            check_choice("a variable in do", name, self.names)
            path = structure.paths.get(name, ())
            kind = self.types[first := structure.first(name)]
            kind = kind.update(shape=(len(path), *kind.shape)) if path else kind
            if not isinstance(value, Quantity):
                array, levels = structure.force(first, value), structure.levels.get(first)
                if path and array.ndim and array.shape == kind.shape[1:]:  # one step's vector
                    array = module_of(array).broadcast_to(array, kind.shape)
                key = (name, array.shape, id(value) if is_traced(value) else array.tobytes())
                if key not in self.memo:
                    self.memo[key] = self.constant(array, kind.shape, name, levels)
                forced |= self.steps(name, self.memo[key])
                continue
            self.check_labels(name, _name(value))
            before, self.forcing, self.apart = (self.forcing, self.apart), True, bool(path)
            node, (self.forcing, self.apart) = (yield self.quantity(value, outer)), before
            if self.shapes[node] not in ((), kind.shape):
                raise ValueError(
                    f"do({name}=...) needs shape {kind.shape}; {value!r} has {self.shapes[node]}"
                )
            if kind.dtype == bool and not isinstance(value, Event) and _name(value) != name:
                raise ValueError(f"{name} is true or false: force it to an event, as {name} == 0")
            to = (kind.shape, bool(jnp.issubdtype(kind.dtype, jnp.floating)))
            same = _name(value) == name
            same &= self.shapes[node] == kind.shape
            node = node if same else self.add(Node("fit", (node,), to), kind.shape)
            forced |= self.steps(name, node)
        return frozenset(forced.items())

    def steps(self, name: str, node: int) -> dict[str, int]:
        """What forcing a node on a variable or a path forces on each variable."""
        path = self.model.structure.paths.get(name, ())
        return dict(zip(path, self.split(node), strict=True)) if path else {name: node}

    def split(self, node: int) -> list[int]:
        """The node of each step. Those of a constant are constants."""
        (steps, *unit), (op, _, detail) = self.shapes[node], self.nodes[node]
        if op == "constant" and ("split", node) not in self.memo:
            value = self.constants[detail[0]][0]
            rows = module_of(value).moveaxis(value, -1 - len(unit), 0)
            parts = tuple(self.constant(row, tuple(unit), None) for row in rows)
            self.memo["split", node] = self.add(Node("stack", parts), self.shapes[node])
        return [self.index(self.memo.get(("split", node), node), (t,)) for t in range(steps)]

    def by_step(self, args: tuple[int, ...], shape: Shape) -> list[tuple[int, ...]]:
        """An operation's arguments at each step, if it takes a whole path."""
        whole = [x for x in args if len(self.shapes[x]) == len(shape)]
        if not shape or all(self.nodes[x].op != "stack" for x in whole):
            return []
        if any(self.shapes[x] != shape for x in whole):
            return []
        return list(
            zip(*(self.split(x) if x in whole else [x] * shape[0] for x in args), strict=True)
        )

    def index(self, node: int, index: Shape) -> int:
        """An element of a path is its variable, which spares the other steps."""
        if self.nodes[node].op == "stack":
            node, index = self.nodes[node].args[index[0]], index[1:]
        shape = self.shapes[node][len(index) :]
        return self.add(Node("index", (node,), index), shape) if index else node

    def quantity(self, query: Quantity, world: _World) -> Call[int]:
        """A part that a query uses again, as `near` does, is bound once."""
        if (key := (id(query), world, self.forcing, self.apart)) not in self.memo:
            bind = self.event if isinstance(query, Event) else self.number
            self.memo[key] = self.stack((yield bind(query, world)))
        return self.memo[key]

    def stack(self, nodes: int | np.ndarray) -> int:
        """One node for an array of them."""
        if not isinstance(nodes, np.ndarray) or not nodes.ndim:
            return int(nodes)
        return self.add(Node("stack", tuple(map(self.stack, nodes))), nodes.shape)

    def levels(self, name: str | None) -> domains.Levels:
        structure = self.model.structure
        return structure.levels.get(structure.first(name or ""), {})

    def check_labels(self, first: str | None, second: str | None) -> None:
        """Two variables meet as their codes, so a label that they share must have one code."""
        others = self.levels(second)
        for label, code in self.levels(first).items():
            if others.get(label, code) != code:
                raise ValueError(
                    f"{label!r} has the code {code} in {first}, and {others[label]} in {second}: "
                    "take one label at a time, or list them in one order"
                )

    def number(self, query: Quantity, world: _World) -> Call[int]:
        op, detail = query._op, query._detail
        if op == "var":
            return self.variable(detail, world)
        if op == "do":
            return (yield self.quantity(_first(query), (yield self.world(query, world))))
        before, self.apart = self.apart, self.apart or op in ("sum", "index")
        (args, shape), self.apart = (yield self.operands(query, world)), before
        if op == "index" and not (shape and -shape[0] <= detail < shape[0]):
            raise ValueError(f"{_first(query)!r} has shape {shape}, and so no element {detail}")
        if op == "index":
            return self.index(args[0], (detail,))
        detail, steps = self.forcing if op == "*" else detail, self.by_step(args, shape)
        if op == "sum" and len(steps) > 1:
            terms = (self.add(Node(op, x)) if shape[1:] else x[0] for x in steps)
            return functools.reduce(lambda *pair: self.add(Node("+", pair)), terms)
        if op != "sum" and steps:
            op, args = "stack", tuple(self.add(Node(op, x, detail), shape[1:]) for x in steps)
        return self.add(
            Node(op, args, None if op == "stack" else detail), () if op == "sum" else shape
        )

    def operands(self, query: Quantity, world: _World) -> Call[tuple[tuple[int, ...], Shape]]:
        """The nodes of an operation's arguments, and the shape of its result."""
        bound: list[int | Array] = []
        for x in query._args:
            bound.append((yield self.quantity(x, world)) if isinstance(x, Quantity) else x)
        shapes = [self.shapes[x] for x in bound if isinstance(x, int)]
        shape = broadcast(f"the sides of {query!r}", shapes) if len(set(shapes)) > 1 else shapes[0]
        other = next(x for x in query._args if isinstance(x, Quantity))
        levels = self.levels(_name(other))
        if isinstance(query, Event):
            self.check_labels(*map(_name, query._args))

        def constant(value: Array) -> int:
            member = query._op in ("==", "!=")
            if is_traced(value):  # an integer stays one, whatever its size
                value = value.astype(self.real if value.dtype.kind == "f" else self.whole)
                return self.constant(value, shape, other, levels if member else None)
            value = domains.encode(other, levels, value, member=member)
            whole = value.dtype.kind != "f" and not isinstance(query, Event)
            whole = whole and abs(value.astype(float)).max() < 2**15  # far from overflow
            dtype = self.whole if whole or self.needs_integer(query, value) else self.real
            with np.errstate(over="ignore"):
                return self.constant(value.astype(dtype), shape, other)

        return tuple(x if isinstance(x, int) else constant(x) for x in bound), shape

    def needs_integer(self, query: Quantity, value: np.ndarray) -> bool:
        """Whether it is a threshold so large that a float would take its neighbours for it."""
        size = abs(value.astype(float)).max()
        large = 2 / jnp.finfo(self.real).eps <= size <= jnp.iinfo(self.whole).max
        return isinstance(query, Event) and value.dtype.kind != "f" and bool(large)

    def event(self, query: Quantity, world: _World, negated: bool = False) -> Call[np.ndarray]:
        """Moves negations down to the comparisons. Gives a node for each element, if `apart`."""
        op = query._op
        if op == "do":
            return (yield self.event(_first(query), (yield self.world(query, world)), negated))
        if op == "~":
            return (yield self.event(_first(query), world, not negated))
        if op in ("all", "any"):
            before, self.apart = self.apart, True
            nodes, self.apart = (yield self.event(_first(query), world, negated)), before
            return self.gather((op == "all") != negated, nodes)
        if op in ("&", "|"):
            parts = []
            for x in _chain(query):
                parts.append((yield self.event(x, world, negated)))
            shape = broadcast(f"the parts of {op}", [x.shape for x in parts])
            cells = np.stack([np.broadcast_to(x, shape) for x in parts], -1).reshape(-1, len(parts))
            return np.reshape([self.gather((op == "&") != negated, x) for x in cells], shape)
        args, shape = yield self.operands(query, world)
        is_path = any(self.nodes[x].op == "stack" for x in args)
        if op == "!=" and is_path and not self.apart:
            raise ValueError(f"{query!r} could mean every step or some step: add .all() or .any()")
        nodes = self.comparisons(_OPPOSITES[op] if negated else op, args, shape)
        return nodes if self.apart or not shape else self.gather((op != "!=") != negated, nodes)

    def gather(self, every: bool, nodes: np.ndarray) -> np.ndarray:
        """The event that all of some events hold, or that any does."""
        return np.array(self.join("&" if every else "|", nodes.ravel().tolist()))

    def comparisons(self, op: str, args: tuple[int, ...], shape: Shape) -> np.ndarray:
        """The node of each element's."""
        if op in (">", ">="):
            op, args = op.replace(">", "<"), args[::-1]
        if not shape:
            return np.array(self.compare(op, *args))
        steps = self.by_step(args, shape)
        unit = shape[bool(steps) :]
        parts = [
            self.compare(op, *(self.element(side, unit, index) for side in sides))
            for sides in steps or [args]
            for index in np.ndindex(unit)
        ]
        return np.reshape(parts, shape)

    def element(self, node: int, shape: Shape, index: Shape) -> int:
        if not self.shapes[node]:
            return node
        if self.shapes[node] != shape:
            node = self.add(Node("fit", (node,), (shape, False)), shape)
        return self.index(node, index)


def _first(query: Quantity) -> Quantity:
    first = query._args[0]
    assert isinstance(first, Quantity)
    return first


def _chain(event: Quantity) -> Iterator[Quantity]:
    """The parts of a & b & c, or of a | b | c, however it is bracketed."""
    pending = [event]
    while pending:
        if (top := pending.pop())._op == event._op:
            pending += [x for x in top._args[::-1] if isinstance(x, Quantity)]
        else:
            yield top


def _name(query: Quantity | Array) -> str | None:
    """The variable that a query stands for in some world, if it does no arithmetic."""
    if not isinstance(query, Quantity):
        return None
    while query._op in ("do", "index"):
        query = _first(query)
    return query._detail if query._op == "var" else None
