"""Runs a triangular flow on many draws of each row, a column at a time, in NumPy.

A network sees only the step or the level of a discrete column, so draws share it until their cells
differ. They form a tree: its roots are the distinct rows, and each discrete column splits its
branches. The networks run once for each branch, and only the comparison with the noise runs for
each draw. The rows are those of the flow's own `abduct` and `generate`.
"""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special

from cfjax import _compilation
from cfjax._chunks import in_chunks
from cfjax.generators.tabular import couplings
from cfjax.generators.tabular.rows import runs
from cfjax.generators.triangular import TriangularFlow
from cfjax.nn import causal, monotone, ordered
from cfjax.nn.masked import Weights
from cfjax.nn.ordered import Curves
from cfjax.nn.training import Params
from cfjax.tables import Layout

_INSIDE = 1e-3  # keeps a value off the edges of its step
_MOST_NATS = 80  # a share beyond this would overflow


class Mechanisms(NamedTuple):
    """A fitted flow, taken apart.

    Attributes:
        layout, num_groups: The flow's.
        curves: Those of the ordered columns.
        networks: For each affected column, causes first, a function from `inputs` to its heads.
        orders: The categories that keep their ranks, with the order of each one's levels. The
            others keep their Gumbel noise.
        hurdles: The columns in steps that are hurdles. The others keep their ranks.
    """

    layout: Layout
    num_groups: int
    curves: Curves
    networks: dict[str, Any]
    orders: dict[str, np.ndarray]
    hurdles: tuple[str, ...]

    @classmethod
    def of(cls, flow: TriangularFlow, params: Params) -> "Mechanisms":
        """Those of a flow that has networks."""
        curves, weights = jax.tree.map(_on_host, _unpack(flow, params))
        order = flow.order or [column.name for column in flow.layout.columns if column.affected]
        networks = {name: Weights(*(x[k] for x in weights)) for k, name in enumerate(order)}
        return cls(flow.layout, flow.num_groups, curves, networks, {}, ())


def inputs(layout: Layout, groups: int, curves: Curves, x: np.ndarray, a: np.ndarray) -> np.ndarray:
    """What the networks see of some rows."""
    numeric, seen = layout.mask("continuous"), x.copy()
    seen[:, numeric], scores = ordered.inputs(curves, x[:, numeric])
    return np.hstack([seen, scores, np.eye(groups)[a]])


def move(
    flow: Mechanisms,
    x: np.ndarray,
    a: np.ndarray,
    moved: np.ndarray,
    to: np.ndarray,
    noise: np.ndarray,
) -> None:
    """Fills in the affected coordinates of `moved`: the rows `x`, in the groups `to`.

    The draws of a row should be side by side, or they share nothing.
    """
    layout, curves, cells = flow.layout, flow.curves, [*x.T]
    columns = {c.name: (c, span) for c, span in zip(layout.columns, layout.slices, strict=True)}
    ordinal = [name for name, (column, _) in columns.items() if column.kind == "continuous"]
    for name, knots in zip(ordinal, curves.knots, strict=True):
        column, span = columns[name]
        if column.edges:
            cells[span.start] = knots[1:-1].searchsorted(x[:, span.start], "right")
    roots, root = runs(a, to, *cells, *moved.T[~layout.affected])
    old = inputs(layout, flow.num_groups, curves, x[roots], a[roots])
    new = inputs(layout, flow.num_groups, curves, moved[roots], to[roots])
    leaders, branch = roots, root  # one draw of each branch, and each draw's branch

    for turn, (name, network) in enumerate(flow.networks.items(), 1):
        (column, span), curve = columns[name], None
        before, after, at = network(old), network(new), span.start
        if column.kind != "continuous":
            p, q = (_chances(heads[:, : column.size]) for heads in (before, after))
            chances = p.take(root, 1), q.take(branch, 1)
            found = _level(*chances, x[:, span], noise[:, span], flow.orders.get(name))
            moved[:, span] = (found == np.arange(len(p))[-column.size :, None]).T
        else:
            curve = Curves(*(leaf[ordinal.index(name)] for leaf in curves))
            rows = cells[at][leaders], a[leaders], before[root[leaders]], to[leaders], after
            if name in flow.hurdles:
                p = _step_chances(curve, a[roots], before)
                q = _step_chances(curve, to[leaders], after)
                moved[:, at], found = _jump(
                    curve, p.take(root, 1), q.take(branch, 1), x[:, at], cells[at]
                )
            elif column.edges:
                moved[:, at], found = _step(curve, _cuts(curve, *rows), branch, x[:, at], cells[at])
            else:
                moved[:, at], found = _smooth(curve, *rows)[branch], 0 * branch
        if turn < len(flow.networks):
            parent, (leaders, branch) = branch, _split(branch, found)
            new = new.take(parent[leaders], 0)
            if curve is None:
                new[:, span] = moved[leaders, span]
            else:
                score = layout.size + ordinal.index(name)
                new[:, at], new[:, score] = ordered.inputs(curve, moved[leaders, at])


def codes(flow: Mechanisms, x: np.ndarray, a: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Noise that gives the rows, as the flow's own `abduct` draws it."""
    layout, seen = flow.layout, inputs(flow.layout, flow.num_groups, flow.curves, x, a)
    heads = np.zeros((len(x), len(owners := causal.owners(layout))))
    for place, column in enumerate(layout.columns):
        if column.name in flow.networks:
            heads[:, owners == place] = flow.networks[column.name](seen)[:, : sum(owners == place)]
    return in_chunks(functools.partial(_abduct, layout, flow.curves), heads, x, noise, a)


def _split(branch: np.ndarray, found: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A branch for each level or step that is found in each: one of its draws, and each draw's."""
    keys = branch * (int(found.max()) + 1) + found
    table = np.full(keys.max() + 1, -1, np.int32)
    table[keys] = np.arange(len(keys))
    leaders = table[used := np.flatnonzero(table >= 0)]
    table[used] = np.arange(len(used))
    return leaders, table.take(keys).astype(int)


def _chances(logits: np.ndarray) -> np.ndarray:
    """Of shape (levels, rows). A flag's one logit is that of its second level."""
    logits = np.vstack([0 * logits.T, logits.T]) if logits.shape[1] == 1 else logits.T
    odds = np.exp(np.maximum(logits - logits.max(axis=0), -_MOST_NATS))
    return odds / odds.sum(axis=0)


def _level(
    p: np.ndarray, q: np.ndarray, x: np.ndarray, noise: np.ndarray, order: np.ndarray | None
) -> np.ndarray:
    """Each draw's new level, from its cell `x`. A category with an `order` keeps its rank."""
    if x.shape[1] == 1:
        return couplings.flag(p, q, 1 * (x[:, 0] > 0.5), noise[:, 0])
    if order is None:
        return couplings.gumbel(p, q, x.argmax(axis=1), noise.T)
    return order[couplings.ordered(p[order], q[order], x[:, order].argmax(axis=1), noise[:, 0])]


def _step_chances(curve: Curves, a: np.ndarray, heads: np.ndarray) -> np.ndarray:
    """Of shape (steps, rows)."""
    z = _noise(curve, curve.heights.T[1 : curve.last + 1].take(a, 1), a, heads)
    return np.diff(special.expit(z), axis=0, prepend=0, append=1)


def _jump(
    curve: Curves, p: np.ndarray, q: np.ndarray, x: np.ndarray, old: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """As `_step`, for a hurdle."""
    knots, widths = curve.knots, np.diff(curve.knots)
    share = ((x - knots[old]) / widths[old]).clip(_INSIDE, 1 - _INSIDE)
    step = couplings.hurdle(p, q, old.clip(max=curve.last), share)
    return knots[step] + share * widths[step], step


def _noise(curve: Curves, heights: np.ndarray, a: np.ndarray, heads: np.ndarray) -> np.ndarray:
    """The noise at which rows of the groups `a` reach some heights, with the rows last."""
    z = (heights - heads[:, 0]) / ordered.scale(heads[:, 1])
    if np.any(curve.shapes != (1, 0)):  # a regression's noise has no skew
        z = monotone.skew(z, *curve.shapes.T.take(a, 1))[0]
    return z.clip(-_MOST_NATS, _MOST_NATS)


def _step(
    curve: Curves, cuts: np.ndarray, branch: np.ndarray, x: np.ndarray, old: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each draw's new coordinate and step, from its place in the `old` step and its cuts."""
    knots, widths = curve.knots, np.diff(curve.knots)
    share = ((x - knots[old]) / widths[old]).clip(_INSIDE, 1 - _INSIDE)
    step = np.zeros(len(x), np.int16)
    for cut in cuts[1:-1]:
        step += share >= cut.take(branch)
    low, high = cuts[step, branch], cuts[step + 1, branch]
    width = np.maximum(high - low, np.finfo(float).tiny)
    share = ((share - low).clip(0, width) / width).clip(_INSIDE, 1 - _INSIDE)
    return knots.take(step) + share * widths.take(step), step


def _cuts(
    curve: Curves, step: np.ndarray, a: np.ndarray, old: np.ndarray, to: np.ndarray, new: np.ndarray
) -> np.ndarray:
    """Where the edges fall in the new group, as shares of the old step's probability.

    The old step runs from 0 to 1. A draw's place in any step is linear in its share. The shape is
    (edges, branches).
    """
    low, high = _noise(curve, curve.heights[a, step + np.arange(2)[:, None]], a, old)
    low, high = np.where(step == 0, -np.inf, low), np.where(step >= curve.last, np.inf, high)
    z = _noise(curve, curve.heights.T[: curve.last + 2].take(to, 1), to, new)
    z[0], z[-1] = -np.inf, np.inf
    side = np.where(low > 0, -1, 1)  # chances near 1 are taken from the other end, for precision
    start, end = special.expit(side * low), special.expit(side * np.maximum(high, low + 1e-6))
    return (1 / (1 + np.exp(-side * z)) - start) / (end - start)


def _smooth(
    curve: Curves, x: np.ndarray, a: np.ndarray, old: np.ndarray, to: np.ndarray, new: np.ndarray
) -> np.ndarray:
    """The new value of a smooth column."""
    height = monotone.interpolate(x, curve.knots, curve.heights[a])
    z = monotone.skew((height - old[:, 0]) / ordered.scale(old[:, 1]), *curve.shapes[a].T)[0]
    height = new[:, 0] + ordered.scale(new[:, 1]) * monotone.unskew(z, *curve.shapes[to].T)
    return monotone.interpolate(height, curve.heights[to], curve.knots)


def _on_host(leaf: jax.Array) -> np.ndarray:
    return np.asarray(leaf, float if leaf.dtype.kind == "f" else int)


@functools.partial(_compilation.jit, static=1)
def _unpack(flow: TriangularFlow, params: Params) -> tuple[Curves, Weights]:
    """The curves, and each network's weights."""
    bound = flow.bind(params)
    return bound._curves(), bound.networks.apart()[0]


_abduct = _compilation.jit(causal.abduct, static=1)
