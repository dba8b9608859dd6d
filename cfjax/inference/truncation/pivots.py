"""Chooses which noise to solve for, so that exact evidence holds.

Conditioning on k equalities fixes k coordinates, the pivots, and weighs each unit by their density
over the Jacobian. One choice of pivots may not reach every unit: max(x₁, x₂) = 1 needs x₁ for some
and x₂ for the others. So the Jacobian is probed at random units, and choices are added until each
of those is reached. Traced numbers cannot be probed beforehand, so arbitrary ones stand in,
and the choices are checked when the numbers are known.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from cfjax import _compilation, _internals, _linalg
from cfjax._arrays import Array, Tree
from cfjax._checks import is_traced
from cfjax.inference.noise import marginals
from cfjax.inference.noise.dependence import dependence
from cfjax.inference.noise.space import Space
from cfjax.scm.program import Constants
from cfjax.scm.structure import Values

_PROBES, _CHOICES = 1024, 6


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Pivots:
    """The equalities to solve, and for each choice, the coordinate that solves each of them."""

    equalities: tuple[int, ...] = ()
    choices: tuple[tuple[int, ...], ...] = ((),)
    complete: bool = True  # whether the choices reach every probe
    guessed: bool = False  # whether other numbers stood in for traced ones


def jacobian(
    space: Space, point: Values, constants: Constants, rows: Sequence[int], columns: Sequence[int]
) -> jax.Array:
    """The derivatives of comparisons' margins, by coordinates in units of their spread."""

    def margins(steps: jax.Array) -> jax.Array:
        moved = point
        for step, column in zip(steps, columns, strict=True):
            step *= marginals.spread(space.marginal(column))  # type: ignore[arg-type]
            moved = space.put(moved, column, space.get(point, column) + step)
        values = space.program.evaluate(space.noise(moved), constants, rows)
        return jnp.stack([space.program.margin(values, row) for row in rows])

    return jax.jacfwd(margins)(jnp.zeros(len(columns)))


def log_determinants(
    space: Space, pivots: Pivots, point: Values, constants: Constants
) -> jax.Array:
    """Of the Jacobian, for each choice."""
    rows, columns = pivots.equalities, sorted(set().union(*pivots.choices))
    slopes = jacobian(space, point, constants, rows, columns)
    blocks = (slopes[:, [columns.index(c) for c in choice]] for choice in pivots.choices)
    return jnp.stack(
        [jnp.log(abs(x[0, 0])) if len(rows) == 1 else _linalg.slogdet(x)[1] for x in blocks]
    )


def _columns(space: Space, rows: tuple[int, ...]) -> tuple[int, ...]:
    """The coordinates that move some equalities smoothly."""
    columns = frozenset[int]().union(*(dependence(space).smoothly[row] for row in rows))
    return tuple(sorted(columns - {len(space.coordinates)}))


def _points(space: Space, columns: tuple[int, ...]) -> Values:
    """Random units. The other coordinates can only switch between regimes, which may be rare."""
    scales = np.where(np.isin(np.arange(len(space.coordinates)), columns), 1.5, 5.0)
    normals = np.random.default_rng(0).normal(0, scales, (_PROBES, len(scales)))
    keys = jax.random.split(jax.random.key(0), _PROBES) if space.opaque else None
    return jax.vmap(space.start)(keys, jnp.asarray(normals))


def probe(space: Space, constants: Constants, rows: tuple[int, ...]) -> np.ndarray:
    """The Jacobian at random units of random queries of a batch."""
    if not _columns(space, rows):
        return np.zeros((1, len(rows), 0))
    space, constants = _stand_in((space, constants))
    picks = [x[np.arange(_PROBES) * max(1, len(x) // _PROBES) % len(x)] for x in constants]
    with _internals.untraced():
        return np.nan_to_num(np.asarray(_probe(rows, space, picks), np.float64))


def _stand_in(tree: Tree) -> Tree:
    """Floats rise from leaf to leaf, as a law's bounds must. Integers count from 1."""
    rng, (leaves, form) = np.random.default_rng(0), jax.tree.flatten(tree)
    for place, x in enumerate(leaves):
        if is_traced(x):
            real = 0.5 + (place + np.sort(rng.random(x.size))) / len(leaves)
            whole = (np.arange(x.size) + 1) % max((*x.shape[-1:], 2))
            leaves[place] = (
                (real if x.dtype.kind == "f" else whole).reshape(x.shape).astype(x.dtype)
            )
    return jax.tree.unflatten(form, leaves)


@functools.partial(_compilation.jit, static=1, options=_internals.QUICK)
def _probe(rows: tuple[int, ...], space: Space, constants: Constants) -> jax.Array:
    one = functools.partial(jacobian, space, rows=rows, columns=_columns(space, rows))
    return jax.vmap(one)(_points(space, _columns(space, rows)), constants)


def reach_all(space: Space, pivots: Pivots, key: Array, constants: Constants) -> jax.Array:
    """Whether some choice reaches each probe at which every equality has a slope."""
    rows, columns = pivots.equalities, _columns(space, pivots.equalities)

    def is_reached(point: Values) -> jax.Array:
        slopes = jnp.nan_to_num(jacobian(space, point, constants, rows, columns))
        reached = log_determinants(space, pivots, point, constants) > -jnp.inf
        return reached.any() | ~(slopes != 0).any(axis=1).all()

    return jax.vmap(is_reached)(_points(space, columns)).all()


def choose(space: Space, constants: Constants, rows: tuple[int, ...]) -> Pivots:
    """Leaves out equalities that follow from earlier ones, and prefers late coordinates."""
    if not rows:
        return Pivots()
    jacobians, columns = probe(space, constants, rows), _columns(space, rows)
    _, first, counts = np.unique(jacobians != 0, axis=0, return_index=True, return_counts=True)
    regimes = jacobians[first[np.argsort(-counts)]]
    found = [_eliminate(matrix, 1e-6) for matrix in regimes]
    solvable = max(map(list, found), key=len)
    choices: list[list[int]] = []
    complete = True
    for matrix, pivots in zip(regimes, found, strict=True):
        reached = (_eliminate(matrix[np.ix_(solvable, choice)], 0) for choice in choices)
        if set(pivots) - set(solvable):
            complete = False
        elif list(pivots) == solvable and all(len(x) < len(solvable) for x in reached):
            choices.append(list(pivots.values()))
    for row in (row for place, row in enumerate(rows) if place not in solvable):
        if len(space.coordinates) in dependence(space).smoothly[row]:
            raise ValueError(
                f"exact evidence cannot be solved for the noise {', '.join(space.opaque)}, "
                "whose law can only be sampled. Give an interval with near or between"
            )
    return Pivots(
        tuple(rows[row] for row in solvable),
        tuple(tuple(columns[column] for column in choice) for choice in choices[:_CHOICES]),
        complete and len(choices) <= _CHOICES,
        bool(solvable) and is_traced(space, constants),
    )


def _eliminate(matrix: np.ndarray, floor: float) -> dict[int, int]:
    """Gaussian elimination: the last usable column for each row that has one."""
    matrix, sizes, pivots = matrix.copy(), abs(matrix), {}
    floors = floor * sizes.max(axis=1, initial=0)
    for index, row in enumerate(matrix):
        (usable,) = np.nonzero(abs(row) > np.maximum(1e-4 * sizes[index], floors[index]))
        if usable.size:
            pivots[index] = column = int(usable[-1])
            factors = matrix[index + 1 :, [column]] / row[column]
            matrix[index + 1 :] -= factors * row
            sizes[index + 1 :] += abs(factors) * sizes[index]
    return pivots
