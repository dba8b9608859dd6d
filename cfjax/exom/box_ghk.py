"""The GHK sampler for any box of a model: it truncates each coordinate in causal order.

A bound is enforced at the last coordinate that it depends on. That varies with what is forced, so
each coordinate has every bound that could fall to it, and the box switches them on.

A unit is a vector of positions. A position is a coordinate's standard normal; or, for one with
levels to weigh, a place in (−1, 1), which the levels share evenly. Units are in the last axis.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cfjax import _compilation
from cfjax.inference.batching.box_program import Template, scalar_dependence
from cfjax.inference.noise import marginals
from cfjax.inference.noise.space import Space
from cfjax.inference.truncation import ghk, univariate
from cfjax.inference.truncation.strata import Step
from cfjax.scm import Box, boxes
from cfjax.scm.structure import Values


class Pieces(NamedTuple):
    """A union of intervals for each unit, with shape (pieces, units)."""

    starts: jax.Array
    ends: jax.Array


Allowed = Pieces | jax.Array  # the latter is the log mass of each level, with shape (levels, units)
Known = dict[int, jax.Array]
# From a state, a coordinate, the positions so far and what is allowed: the next state, the
# coordinate's position, and anything to record.
Choose = Callable[[Any, jax.Array, jax.Array, Allowed], tuple[Any, jax.Array, Any]]


class Plan(NamedTuple):
    """Flags for each scalar and each coordinate."""

    depends: np.ndarray  # under some intervention
    may_be_last: np.ndarray
    noises: np.ndarray  # for each variable and coordinate, whether the equation takes its noise


@_compilation.planned
def plan(form: Template) -> Plan:
    """What the model alone says."""
    space, model = form.space, form.program.model
    owners, size = boxes.owners(model), len(space.coordinates)
    on, _ = scalar_dependence(model)
    depends = np.array([np.isin(np.arange(size), list(x)) for x in on])
    noises = boxes.uses(model, tuple(x.noise for x in space.coordinates))
    # A scalar always depends on its equation's own noise. Only what is drawn later, and reaches it
    # through variables that have no later noise of their own, can take over.
    index, parents = np.arange(size), boxes.uses(model, model.variables)
    own = depends & noises[owners]
    last = index == np.where(own, index, -1).max(axis=1, keepdims=True, initial=-1)
    for scalar, owner in enumerate(owners):
        inherited = last[parents[owner][owners]].any(axis=0) & depends[scalar]
        last[scalar] |= inherited & (index > index[own[scalar]].max(initial=-1))
    return Plan(depends, last & np.array([*map(space.can_truncate, range(size))], bool), noises)


def assign(form: Template, box: Box) -> tuple[jax.Array, jax.Array]:
    """The coordinate that enforces each scalar's bounds, or −1; and which ones must look ahead."""
    model, (depends, may_be_last, noises) = form.program.model, plan(form)
    reached = boxes.ancestry(model, box.forced) @ (noises & ~box.forced[..., None])
    needs = reached[:, boxes.owners(model)] & depends & box.bounded[..., None]
    index = np.arange(depends.shape[1])
    last = jnp.where(needs, index, -1).max(axis=-1, keepdims=True, initial=-1)
    enforces = (index == last) & may_be_last
    return jnp.where(enforces.any(axis=-1), last[..., 0], -1), (needs & ~enforces).any(axis=(0, 1))


def levels(space: Space, coordinate: int) -> int:
    """How many levels are weighed. A law with too many is steered by its standard normal."""
    if not (space.is_discrete(coordinate) and space.can_truncate(coordinate)):
        return 0
    return space.laws[space.coordinates[coordinate].noise].marginal.values.shape[1]  # type: ignore[union-attr]


def level_at(position: jax.Array, count: int) -> jax.Array:
    """The level of `count` that has a position."""
    return ((position + 1) * count / 2).astype(int)


def position_of(level: jax.Array, count: int) -> jax.Array:
    """The inverse of `level_at`."""
    return (2 * level + 1) / count - 1


def locate(space: Space, normals: jax.Array) -> jax.Array:
    """The positions of the unit that `Space.start` gives for some standard normals."""
    positions = list(normals)
    for index, z in enumerate(normals):
        if count := levels(space, index):
            positions[index] = position_of((space.marginal(index).edges < z).sum(), count)  # type: ignore[union-attr]
    return jnp.array(positions)


def _point(space: Space, key: jax.Array, positions: jax.Array) -> Values:
    """One unit's scalars of noise. The key is for noise that has no coordinates."""
    found = space.start(key, positions)
    for index, position in enumerate(positions):
        if count := levels(space, index):
            found = space.put(found, index, space.marginal(index).values[level_at(position, count)])  # type: ignore[union-attr]
    return found


def noise(space: Space, key: jax.Array, positions: jax.Array) -> Values:
    """One unit's noise, as the model takes it."""
    return space.noise(_point(space, key, positions))


def error(space: Space, positions: jax.Array, lengths: jax.Array) -> jax.Array:
    """The relative error of one unit's weight, given the lengths of the pieces that it is in."""
    total = jnp.zeros(())
    for index, (x, length) in enumerate(zip(positions, lengths, strict=True)):
        if not space.is_discrete(index):
            law: Any = space.marginal(index)
            # Any law but a normal rounds the pieces' ends once more, to make positions of them.
            blur = 0.0 if isinstance(law, marginals.Normal) else 2 * (1 + abs(x)) / length
            total += univariate.edge_error(law, law.from_normal(x), True, blur)
    return total


def scan(
    form: Template,
    box: Box,
    enforcers: jax.Array,
    keys: jax.Array,
    choose: Choose,
    state: Any,  # noqa: ANN401
) -> tuple[jax.Array, Any, dict[tuple[int, ...], Any]]:
    """Chooses the coordinates of a unit for each key.

    Neighbours whose options have one shape make a run, which is one loop. So `choose` is compiled
    once for each run, however many coordinates there are.

    Returns:
        The positions, the last state, and for each run the records of its coordinates.
    """
    size, model = len(form.space.coordinates), form.program.model
    types = [model.structure.types[name] for name in model.variables]
    kinds = zip(form.variables.flat, itertools.cycle(types))
    known = {int(node): jnp.zeros((len(keys), *x.shape), x.dtype) for node, x in kinds}
    positions, records = jnp.zeros((size, len(keys))), dict[tuple[int, ...], Any]()
    steps = [jax.jit(jax.vmap(x, (0, 0, 1), (0, -1))) for x in _steps(form, box, enforcers)]
    shapes = [step.eval_shape(keys, known, positions)[1] for step in steps]
    for _, group in itertools.groupby(range(size), shapes.__getitem__):
        run = tuple(group)

        def advance(carry: tuple, index: jax.Array, run: tuple[int, ...] = run) -> tuple:
            known, positions, state = carry
            branches = [steps[coordinate] for coordinate in run]
            known, allowed = jax.lax.switch(index - run[0], branches, keys, known, positions)
            state, chosen, record = choose(state, index, positions, allowed)
            return (known, positions.at[index].set(chosen), state), record

        carry = (known, positions, state)
        (known, positions, state), records[run] = jax.lax.scan(advance, carry, jnp.array(run))
    return positions, state, records


def _steps(form: Template, box: Box, enforcers: jax.Array) -> list[Callable]:
    """For each coordinate, what one unit allows it, and the variables that are by then settled."""
    space, constants, size = form.space, form.constants(box), len(form.space.coordinates)
    finite = jnp.stack([box.low > -np.inf, box.high < np.inf], axis=-1)

    def allow(
        step: Step,
        active: jax.Array,
        ready: set[int],
        wanted: set[int],
        key: jax.Array,
        known: Known,
        positions: jax.Array,
    ) -> tuple[Known, Allowed]:
        (coordinate,), unit = step.coordinates, _point(space, key, positions)
        old = {node: known[node] for node in ready}
        settled = form.program.evaluate(space.noise(unit), constants, wanted, old)
        known = known | {node: settled[node].astype(known[node].dtype) for node in wanted}
        truths, margins = ghk.conditions(space, step, unit, settled, constants)
        truths, margins = _switch(truths, active, True), _switch(margins, active, 1.0)
        law: Any = space.marginal(coordinate)
        if levels(space, coordinate):
            return known, univariate.levels(law, truths)
        if not step.conditions:
            return known, Pieces(*jnp.array([[-np.inf], [np.inf]]))
        found = univariate.region(law, truths, margins)
        return known, Pieces(law.to_normal(found.starts), law.to_normal(found.ends))

    steps, ready = list[Callable](), set[int]()
    for coordinate, scalars in enumerate(plan(form).may_be_last.T):
        step = Step((coordinate,), tuple(form.conditions[:, scalars].ravel().tolist()), False)
        active = (finite & (enforcers == coordinate)[..., None])[:, scalars].ravel()
        settled = ghk.settled(space, step, range(coordinate, size))
        wanted = settled.intersection(form.variables.ravel().tolist()) - ready
        steps.append(functools.partial(allow, step, active, ready, wanted))
        ready = ready | wanted
    return steps


def _switch(function: univariate.Function, active: jax.Array, off: float) -> univariate.Function:
    return lambda u: [jnp.where(active[i], x, off) for i, x in enumerate(function(u))]
