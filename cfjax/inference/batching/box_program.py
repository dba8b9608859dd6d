"""One program for every box of a model, and the box that a query stands for."""

import dataclasses
import math

import jax
import numpy as np

from cfjax import _compilation
from cfjax._arrays import Array
from cfjax._checks import is_traced
from cfjax.inference.batching.batch import Batch
from cfjax.inference.noise.dependence import dependence
from cfjax.inference.noise.space import Space
from cfjax.scm import SCM, boxes
from cfjax.scm.binding import Binder, Bound
from cfjax.scm.boxes import Box
from cfjax.scm.program import Node, Program
from cfjax.scm.structure import Structure, Values

_TIE = 5  # in units of eps: a discrete float this far from a number no longer equals it


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Template:
    """The probability of a box, as a program whose constants say which box.

    It is static, numbers and all, since a proposal is fitted to a model's numbers.

    Attributes:
        space: The program, and its noise.
        variables: The node of each variable in each world.
        conditions: The nodes of each scalar's lower and upper bound in each world.
        smooth: Whether continuous noise moves each scalar smoothly. The others are discrete.
    """

    space: Space
    variables: np.ndarray
    conditions: np.ndarray
    smooth: np.ndarray

    @property
    def program(self) -> Program:
        return self.space.program

    @property
    def structure(self) -> Structure:
        return self.space.structure

    def constants(self, box: Box) -> list[Array]:
        """What the event does not depend on is forced, so that it cannot give NaN."""
        model, constants = self.program.model, []
        forced = box.forced | ~boxes.relevant(model, box)
        for world in range(len(self.variables)):
            for index, name in enumerate(model.variables):
                kind = model.structure.types[name]
                (scalars,) = np.nonzero(boxes.owners(model) == index)
                value = box.values[..., world, scalars].reshape(forced.shape[:-2] + kind.shape)
                constants += [forced[..., world, index], value.astype(kind.dtype)]
                constants += [x[..., world, i] for i in scalars for x in (box.low, box.high)]
        return constants

    def holds(self, noise: Values, box: Box) -> jax.Array:
        """Whether each of some units is in one box."""
        event, constants = self.program.target, self.constants(box)
        return jax.vmap(lambda u: self.program.evaluate(u, constants, [event])[event])(noise)

    def batch(self, keys: Array, box: Box, draws: int) -> Batch:
        """The queries for the probabilities of some boxes, to be drawn by a trained proposal."""
        return Batch(self.space, keys, self.constants(box), draws, {self.program.target: box})


def template(model: SCM, worlds: int) -> Template:
    """The template for boxes of that many worlds, in JAX's precision. The model is not traced."""

    def make() -> Template:
        return _build(model, worlds, np.array([bool(x) for x in scalar_dependence(model)[1]]))

    leaves, form = jax.tree.flatten(model)  # equal models share one, and so share its code
    numbers = tuple(np.asarray(x).tobytes() for x in leaves)
    return _compilation.cached(model, ("template", form, numbers, worlds), make)


def scalar_dependence(model: SCM) -> list[list[frozenset[int]]]:
    """The coordinates that each scalar may depend on at all, and then those that do so smoothly."""
    one = _build(model, 1, np.ones(len(boxes.owners(model)), bool))
    found = dependence(one.space)
    return [[x[node] for node in one.conditions[0, :, 0]] for x in (found.on, found.smoothly)]


def _build(model: SCM, worlds: int, smooth: np.ndarray) -> Template:
    binder, variables, conditions = Binder(model), [], []

    def constant(dtype: object, shape: tuple[int, ...] = ()) -> int:
        return binder.constant(np.zeros(shape, dtype), shape, None)

    for _ in range(worlds):
        nodes = {
            x: binder.add(Node("noise", (), x), model.structure.types[x].shape)
            for x in sorted(model.noise)
        }
        flags = iter(smooth)
        for name in model.variables:
            kind = model.structure.types[name]
            inputs = (nodes[x] for x in model.structure.equations[name].inputs)
            args = (constant(bool), constant(kind.dtype, kind.shape), *inputs)
            nodes[name] = binder.add(Node("forcible", args, name), kind.shape)
            variables.append(nodes[name])
            for index in np.ndindex(kind.shape):
                scalar, discrete = binder.element(nodes[name], kind.shape, index), not next(flags)
                sides = ((constant(binder.real), scalar), (scalar, constant(binder.real)))
                conditions += [binder.add(Node("<=", pair, discrete)) for pair in sides]
    event, nothing = binder.join("&", conditions), binder.join("&", [])
    program = Program(model, tuple(binder.nodes), event, nothing, event)
    arrays = np.reshape(variables, (worlds, -1)), np.reshape(conditions, (worlds, -1, 2))
    return Template(Space(program), *arrays, smooth)


def read(form: Template, bound: Bound, event: int, shape: tuple[int, ...]) -> Box | str:
    """An event as a box for each query of a batch of that shape, or what it has that no box can."""
    if is_traced(bound.constants):
        return "a traced threshold or intervention"
    model, nodes = form.program.model, bound.program.nodes
    owners, precision = boxes.owners(model), form.space.precision
    constants, shape = bound.expand(shape), (math.prod(shape), len(form.variables))
    values, low, high = (np.full((*shape, len(owners)), x, precision) for x in (0, -np.inf, np.inf))
    box = Box(np.zeros((*shape, len(model.variables)), bool), values, low, high)
    worlds: dict[object, int] = {}

    def locate(node: int) -> tuple[int, tuple[int, ...]]:
        if node in bound.origins or nodes[node].op != "index":
            return node, ()
        root, index = locate(nodes[node].args[0])
        return root, (*index, *np.atleast_1d(nodes[node].detail))

    def number(node: int, index: tuple[int, ...] = ()) -> np.ndarray:
        return constants[nodes[node].detail[0]][:, *index]

    for condition in nodes[event].args if nodes[event].op == "&" else [event]:
        op, args, _ = nodes[condition]
        if op not in ("<", "<=", "=="):
            return "a union or !="
        (left, i), (right, j) = map(locate, args)
        if flipped := left not in bound.origins:
            left, i, right, j = right, j, left, i
        if left not in bound.origins or nodes[right].op != "constant":
            return "a comparison that is not of one variable with a number"
        name, world = bound.origins[left]
        if world not in worlds:
            if len(worlds) == shape[1]:
                return f"more than the proposal's {shape[1]} worlds"
            worlds[world] = place = len(worlds)
            for target, node in world:
                if nodes[node].op != "constant":
                    return "an intervention that is not a number"
                index, value = model.variables.index(target), number(node).reshape(shape[0], -1)
                box.forced[:, place, index], values[:, place, owners == index] = True, value
                exact = np.array_equal(value, value.astype(precision))
                if not exact or value.dtype != model.structure.types[target].dtype:
                    return "an intervention that its variable's type cannot hold"
        kind = model.structure.types[name]
        scalar = np.flatnonzero(owners == model.variables.index(name)).reshape(kind.shape)[i]
        if op == "==" and form.smooth[scalar]:
            return "== on a continuous quantity"
        limit, where = number(right, j), np.s_[:, worlds[world], scalar]
        if op == "<":
            ties = kind.dtype.kind == "f" and not form.smooth[scalar]
            limit = _exclude(limit.astype(precision), 1 if flipped else -1, ties)
        if flipped or op == "==":
            low[where] = np.maximum(low[where], limit)
        if not flipped or op == "==":
            high[where] = np.minimum(high[where], limit)
    return box


def _exclude(limit: np.ndarray, direction: int, ties: bool) -> np.ndarray:
    """The nearest number on one side that does not count as equal. JAX has no denormal ones."""
    info, step = np.finfo(limit.dtype), abs(np.nextafter(limit, direction * np.inf) - limit)
    step = np.fmax(_TIE * info.eps * abs(limit) if ties else step, info.tiny)
    return np.where(np.isfinite(limit), limit + direction * step, limit)
