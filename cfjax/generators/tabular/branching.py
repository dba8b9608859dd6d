"""Runs a triangular flow on many draws of each row, a column at a time.

A network sees only the step or the level of a discrete column, so draws share it until their cells
differ. They form a tree: its roots are the distinct rows, and each discrete column splits its
branches. The networks run once for each branch, and only the comparison with the noise runs for
each draw. The rows are those of the flow's own `abduct` and `generate`.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cfjax import _compilation
from cfjax._chunks import in_chunks
from cfjax.generators.tabular.rows import runs
from cfjax.generators.triangular import TriangularFlow
from cfjax.nn import causal, monotone, observation, ordered
from cfjax.nn.masked import Weights
from cfjax.nn.ordered import Curves
from cfjax.nn.training import Params
from cfjax.tables import Column, Layout

_BRANCHES, _DRAWS = 4096, 32_768  # in a compiled call, if they are narrow
_INSIDE = 1e-3  # keeps a value off the edges of its step
_MOST_NATS = 80  # a share beyond this would overflow


def move(
    flow: TriangularFlow,
    params: Params,
    x: np.ndarray,
    a: np.ndarray,
    moved: np.ndarray,
    to: np.ndarray,
    noise: np.ndarray,
) -> None:
    """Fills in the affected coordinates of `moved`: the rows `x`, in the groups `to`.

    The draws of a row should be side by side, or they share nothing.
    """
    layout, (curves, networks, outputs) = flow.layout, jax.device_get(_unpack(flow, params))
    columns = {c.name: (c, span) for c, span in zip(layout.columns, layout.slices, strict=True)}
    ordinal = [name for name, (column, _) in columns.items() if column.kind == "continuous"]
    curve_of, cells = {name: curves.take(k) for k, name in enumerate(ordinal)}, [*x.T]
    for name, (column, span) in columns.items():
        if column.edges:
            cells[span.start] = curve_of[name].knots[1:-1].searchsorted(x[:, span.start], "right")
    roots, root = runs(a, to, *cells, *moved.T[~layout.affected])
    inputs = _each(_inputs, layout, flow.num_groups, curves, size=_length(_BRANCHES, layout.size))
    old, new = inputs(x[roots], a[roots]), inputs(moved[roots], to[roots])
    order = flow.order or [column.name for column in layout.columns if column.affected]
    leaders, branch = roots, root  # one draw of each branch, and each draw's branch

    for turn, name in enumerate(order):
        (column, span), curve = columns[name], curve_of.get(name)
        weights = jax.tree.map(operator.itemgetter(turn), networks)
        network = _each(_network, weights, size=_length(_BRANCHES, layout.size))
        before, after, at = network(old), network(new), span.start
        if curve is None:
            kind = Layout([Column("", column.kind, levels=[""] * len(column.levels))])
            logits = before[:, : column.size].take(root, 0), after[:, : column.size].take(branch, 0)
            level = _each(_level, kind, size=_length(_DRAWS, 8 * column.size))
            moved[:, span], found = level(*logits, x[:, span], noise[:, span])
        else:
            rows = cells[at][leaders], a[leaders], before[root[leaders]], to[leaders], after
            if column.edges:
                count = 8 * -(-len(column.edges) // 8)  # so that most columns share a program
                cuts = _each(_cuts, count, curve)(*rows)
                moved[:, at], found = _step(curve, cuts, branch, x[:, at], cells[at])
            else:
                moved[:, at], found = _each(_smooth, curve)(*rows)[branch], 0
        if name != order[-1]:
            parent, (leaders, branch) = branch, _split(branch, found)
            new, seen = new.take(parent[leaders], 0), moved[leaders, span]
            seen = seen if curve is None else _each(_seen, curve)(seen[:, 0])
            new[:, outputs[turn, : seen.shape[1]]] = seen


def _split(branch: np.ndarray, found: np.ndarray | int) -> tuple[np.ndarray, np.ndarray]:
    """A branch for each level or step that is found in each: one of its draws, and each draw's."""
    keys = branch * (np.max(found) + 1) + found
    table = np.full(keys.max() + 1, -1, np.int32)
    table[keys] = np.arange(len(keys))
    leaders = table[used := np.flatnonzero(table >= 0)]
    table[used] = np.arange(len(used))
    return leaders, table.take(keys).astype(int)


def _step(
    curve: Curves, cuts: np.ndarray, branch: np.ndarray, x: np.ndarray, old: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each draw's new coordinate and step, from its place in the `old` step and its cuts."""
    knots, widths = curve.knots, np.diff(curve.knots)
    share = ((x.astype(cuts.dtype) - knots[old]) / widths[old]).clip(_INSIDE, 1 - _INSIDE)
    step = np.zeros(len(x), np.int16)
    for cut in cuts.T[1 : curve.last + 1]:
        step += share >= cut.take(branch)
    places = branch * cuts.shape[1] + step
    low, high = cuts.take(places), cuts.take(places + 1)
    width = np.maximum(high - low, np.finfo(cuts.dtype).tiny)
    share = ((share - low).clip(0, width) / width).clip(_INSIDE, 1 - _INSIDE)
    return knots.take(step) + share * widths.take(step), step


def _length(most: int, width: int) -> int:
    """How many rows of this width to give a compiled call."""
    return max(1024, most // -(-width // 32))


def _each(function: Callable, *shared: Any, size: int = _BRANCHES) -> Callable:  # noqa: ANN401
    """The function of any number of rows, which follow its `shared` arguments."""
    return functools.partial(in_chunks, functools.partial(function, *shared), size=size)


@functools.partial(_compilation.jit, static=1)
def _unpack(flow: TriangularFlow, params: Params) -> tuple[Curves, Weights, np.ndarray]:
    """The curves, each network's weights, and the places of its outputs."""
    bound = flow.bind(params)
    return bound._curves(), *bound.networks.apart()


@functools.partial(_compilation.jit, static=2)
def _inputs(layout: Layout, groups: int, curves: Curves, x: jax.Array, a: jax.Array) -> jax.Array:
    return jnp.hstack([causal.inputs(layout, curves, x), jax.nn.one_hot(a, groups)])


@functools.partial(_compilation.jit, static=1)
def _level(
    layout: Layout, before: jax.Array, after: jax.Array, x: jax.Array, noise: jax.Array
) -> tuple[jax.Array, jax.Array]:
    new = observation.emit(layout, after, observation.posterior_residual(layout, before, x, noise))
    return new, (new @ jnp.arange(1, layout.size + 1)).astype(int)


@functools.partial(_compilation.jit, static=1)
def _cuts(count: int, curve: Curves, *rows: jax.Array) -> jax.Array:
    """Where the first `count` knots fall in the new group, as shares of the old step's probability.

    The old step runs from 0 to 1. A draw's place in any step is linear in its share.
    """

    def heights(a: jax.Array, heads: jax.Array) -> jax.Array:
        return (curve.heights[a] - heads[0]) / ordered._scale(heads[1])

    def one(
        step: jax.Array, a: jax.Array, old: jax.Array, to: jax.Array, new: jax.Array
    ) -> jax.Array:
        ends = monotone.ends(heights(a, old), step)
        low, high = ordered._interval(*ends, curve.shapes[a], None, step, curve.last)
        z = monotone.skew(heights(to, new)[:count], *curve.shapes[to])[0]
        z = jnp.where(np.arange(len(z)) > curve.last, jnp.inf, z).at[0].set(-jnp.inf)
        between = monotone.log_mass(jnp.minimum(low, z), jnp.maximum(low, z))
        log_share = jnp.minimum(between - monotone.log_mass(low, high), _MOST_NATS)
        return jnp.sign(z - low) * jnp.exp(log_share)

    return jax.vmap(one)(*rows)


@_compilation.jit
def _smooth(curve: Curves, *rows: jax.Array) -> jax.Array:
    """The new value of a smooth column."""
    curves = jax.tree.map(lambda leaf: leaf[None], curve)

    def one(x: jax.Array, a: jax.Array, old: jax.Array, to: jax.Array, new: jax.Array) -> jax.Array:
        z = ordered.noise(curves, False, x[None], a, old[:1], old[1:2])[0]
        return ordered.value(curve, False, z[0], to, new[0], new[1])

    return jax.vmap(one)(*rows)


@_compilation.jit
def _seen(curve: Curves, x: jax.Array) -> jax.Array:
    return jnp.column_stack(ordered.inputs(curve, x))


_network = _compilation.jit(Weights.__call__)
