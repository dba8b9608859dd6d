"""Finds the queries that float32 would answer wrongly, with no trace of it in the draws.

Float32 has no number within 6e-8 of 1, so a uniform noise has no tail there, and `1 - 1e-8` is 1.
A query that tells apart values so near a bound is answered in float64.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from cfjax._chunks import in_chunks
from cfjax.inference.batching.batch import WIDTH, Batch
from cfjax.inference.noise import discretisation, marginals
from cfjax.inference.noise.space import Space
from cfjax.scm.binding import Bound
from cfjax.scm.program import COMPARISONS, Constants, Program

_SINGLE = np.dtype(np.float32)
# Distances from a bound, as shares of its size. Float32 is good to 0.1% as far as the second.
_LADDER = np.logspace(-3, -15, 13)
_DEEPEST = marginals.REACH - 1  # nearer the end of a table, that end may be no bound of its law
_PROBES, _WIDE = 128, 5.0
_JUMP = 0.01  # as a share of what the quantity varies by among the probes


def is_single() -> bool:
    """Whether JAX computes in float32."""
    return jnp.result_type(float) == _SINGLE


def has_bounded_noise(program: Program) -> bool:
    """Whether any noise is continuous to the estimators, and does not cover the whole line."""
    model = program.model
    for name in program.noises:
        support = model.noise[name].support
        while isinstance(support, constraints.independent):
            support = support.base_constraint
        if not (
            support.is_discrete
            or support == constraints.real
            or discretisation.find(model, name, _SINGLE)
        ):
            return True
    return False


def has_coarse_cells(program: Program) -> bool:
    """Whether float32 confuses some of the numbers that a noise is compared with."""
    return any(discretisation.are_coarse(program.model, name) for name in program.noises)


def with_single_ties(query: Bound) -> Bound:
    """The model's tables may hold float32, so what would be equal in it stays equal."""
    resolution = float(np.finfo(_SINGLE).eps)
    return query._replace(program=dataclasses.replace(query.program, resolution=resolution))


def needs_double(batch: Batch) -> np.ndarray:
    """For each query, which must be bound and asked about in float64, whether it needs that."""
    if has_coarse_cells(batch.program):
        return np.ones(len(batch.keys), bool)
    space, rng = Space(batch.program), np.random.default_rng(0)
    shape = (_PROBES, len(space.coordinates))
    wide = np.arange(_PROBES) % 2 == 1  # these reach rare regimes
    normals = rng.normal(size=shape) * np.where(wide, _WIDE, 1)[:, None]
    moved = rng.random(shape) < max(shape[1], 2) ** -rng.random((_PROBES, 1))
    upper = rng.random(shape) < rng.choice([0, 0.5, 1], (_PROBES, 1))
    probe = functools.partial(_approach, space, normals, moved, upper)
    queries = np.arange(len(batch.keys))
    return in_chunks(lambda *x: _changes(probe(*x), wide), batch.constants, queries, size=WIDTH)


def _edges(law: marginals.Marginal) -> np.ndarray:
    """For each scalar, whether it has mass right next to its lower bound, and its upper one."""
    if isinstance(law, marginals.Table):
        values, normals = np.asarray(law.values), np.asarray(law.normals)
        ends, bulk = values[:, [0, -1]], np.where(abs(normals) < 0.5, values, np.nan)
        size = np.maximum(abs(ends), (np.nanmax(bulk, axis=1) - np.nanmin(bulk, axis=1))[:, None])
        near = abs(values[:, None] - ends[..., None]) < _LADDER[1] * size[..., None]
        return (near & (abs(normals[:, None]) < _DEEPEST)).any(axis=-1)
    return np.full((len(law[0]), 2), isinstance(law, marginals.Uniform))


@functools.partial(jax.jit, static_argnums=0)
def _approach(
    space: Space,
    normals: jax.Array,
    moved: jax.Array,
    upper: jax.Array,
    constants: Constants,
    queries: jax.Array,
) -> list[jax.Array]:
    """The comparisons' margins and the target, as some of each probe's scalars near a bound."""
    program, comparisons = space.program, space.program.find(*COMPARISONS)

    def unit(flags: tuple, distance: ArrayLike, constants: Constants) -> list[jax.Array]:
        (normals, moved, upper), used = flags, 0
        point = space.start(jax.random.key(0), normals)
        for name, law in space.laws.items():
            edges, own = _edges(law.marginal), np.s_[used : used + point[name].size]
            used += point[name].size
            if edges.any():
                near = jax.vmap(_near, (0, 0, None))(law.marginal, upper[own], distance)
                where = moved[own] & jnp.where(upper[own], edges[:, 1], edges[:, 0])
                point[name] = jnp.where(where, near, point[name].ravel()).reshape(law.shape)
        values = program.evaluate(space.noise(point), constants, [program.given, program.target])
        return [*(program.margin(values, x) for x in comparisons), values[program.target]]

    ladder = jax.vmap(unit, (None, 0, None))
    probes = jax.vmap(lambda flags, constants: ladder(flags, _LADDER, constants), (0, None))
    return jax.vmap(probes, (None, 0), axis_size=len(queries))((normals, moved, upper), constants)


def _near(law: marginals.Marginal, upper: jax.Array, distance: ArrayLike) -> jax.Array:
    low, high = law.bounds()
    bound = jnp.where(upper, high, low)
    size = jnp.maximum(abs(bound), marginals.spread(law))  # type: ignore[arg-type]
    gap = jnp.minimum(distance * size, (high - low) / 2)
    return jnp.where(upper, high - gap, low + gap)


def _changes(found: list[jax.Array], wide: np.ndarray) -> np.ndarray:
    """Whether a comparison turns, or anything jumps. A logarithm's even steps are no jump."""
    changes = np.zeros(len(found[0]), bool)
    for place, array in enumerate(found):  # its axes are of queries, probes and distances
        x = np.asarray(array, float).reshape(*array.shape[:3], -1)
        steps, ordinary = np.nan_to_num(abs(np.diff(x, axis=2))), x[:, ~wide, 1:]
        start = np.nan_to_num(ordinary[:, :, :1])
        scale = np.median(abs(start - np.median(start, 1, keepdims=True)), 1, keepdims=True)
        floor = _JUMP * scale + 1e-9 * abs(x[:, :, 2:])
        changes |= (steps[:, :, 1:] > floor + 2 * steps[:, :, :-1]).any(axis=(1, 2, 3))
        if place < len(found) - 1:
            changes |= np.any((ordinary > 0).any(axis=2) & (ordinary < 0).any(axis=2), axis=(1, 2))
    return changes
