"""Chooses which noise to solve for, so that exact evidence holds.

Conditioning on k equalities fixes k coordinates, the pivots, and weighs each unit by their density
over the Jacobian. One choice of pivots may not reach every unit: max(x₁, x₂) = 1 needs x₁ for some
and x₂ for the others. So the Jacobian is probed at random units, and choices are added until each
of those is reached.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cfjax.inference.noise import marginals
from cfjax.inference.noise.space import Space
from cfjax.scm.program import Constants
from cfjax.scm.structure import Values

_PROBES, _CHOICES = 1024, 6


class Pivots(NamedTuple):
    """The equalities to solve, and for each choice, the coordinate that solves each of them."""

    equalities: tuple[int, ...] = ()
    choices: tuple[tuple[int, ...], ...] = ((),)
    complete: bool = True  # whether the choices reach every probe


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


def probe(
    space: Space, constants: Constants, rows: tuple[int, ...], columns: tuple[int, ...]
) -> np.ndarray:
    """The Jacobian at random units of random queries of a batch."""
    picks = [x[np.arange(_PROBES) * max(1, len(x) // _PROBES) % len(x)] for x in constants]
    return np.nan_to_num(np.asarray(_probe(space, rows, columns, picks), np.float64))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _probe(
    space: Space, rows: tuple[int, ...], columns: tuple[int, ...], constants: Constants
) -> jax.Array:
    # The other coordinates can only switch between regimes, which may be rare.
    scales = np.where(np.isin(np.arange(len(space.coordinates)), columns), 1.5, 5.0)

    def one(key: jax.Array, constants: Constants) -> jax.Array:
        point = space.start(key, jax.random.normal(key, scales.shape) * scales)
        return jacobian(space, point, constants, rows, columns)

    return jax.vmap(one)(jax.random.split(jax.random.key(0), _PROBES), constants)


def choose(jacobians: np.ndarray, rows: tuple[int, ...], columns: tuple[int, ...]) -> Pivots:
    """Leaves out equalities that follow from earlier ones, and prefers late coordinates."""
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
    return Pivots(
        tuple(rows[row] for row in solvable),
        tuple(tuple(columns[column] for column in choice) for choice in choices[:_CHOICES]),
        complete and len(choices) <= _CHOICES,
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
