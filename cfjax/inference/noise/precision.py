"""Finds the queries that float32 would answer wrongly, with no trace of it in the draws.

Float32 has no number within 6e-8 of 1, so a uniform noise has no tail there, and `1 - 1e-8` is 1.
A query that tells apart values so near a bound is answered in float64. Under a transformation
it cannot be, so it is probed in float32, up to the bound and just past it, and flagged.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from cfjax import _arrays, _compilation, _internals
from cfjax._arrays import Array, xp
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
    forms = (dataclasses.replace(x, resolution=resolution) for x in (query.program, query.unfolded))
    return query._replace(program=next(forms), unfolded=next(forms))


def edges(space: Space) -> np.ndarray:
    """For each coordinate, whether it has mass right next to its lower bound, and its upper one."""
    return np.vstack([np.zeros((0, 2), bool), *(_edges(x.marginal) for x in space.laws.values())])


def needs_double(space: Space, edges: Array, key: Array, constants: Constants) -> Array:
    """Whether a comparison turns, or anything jumps, as the noise nears its bounds."""
    changes, eps = False, max(1e-9, 4 * float(jnp.finfo(space.precision).eps))
    found = _arrays.fetch(_approach(space, edges, constants))
    for place, array in enumerate(found):  # its axes are of probes and distances
        x = array.astype(float).reshape(*array.shape[:2], -1)
        steps, ordinary = xp.nan_to_num(abs(xp.diff(x, axis=1))), x[::2, 1:]
        start = xp.nan_to_num(ordinary[:, 0])
        scale = xp.median(abs(start - xp.median(start, axis=0)), axis=0)
        floor = _JUMP * scale + eps * xp.minimum(abs(x[:, 2:]), abs(x[:, 1:-1]))
        changes |= (steps[:, 1:] > floor + 2 * steps[:, :-1]).any()  # a logarithm's are even
        if place < len(found) - 1:
            changes |= ((ordinary > 0).any(axis=1) & (ordinary < 0).any(axis=1)).any()
    return changes


def _edges(law: marginals.Marginal) -> np.ndarray:
    if isinstance(law, marginals.Table):
        values, normals = np.asarray(law.values), np.asarray(law.normals)
        ends, bulk = values[:, [0, -1]], np.where(abs(normals) < 0.5, values, np.nan)
        size = np.maximum(abs(ends), (np.nanmax(bulk, axis=1) - np.nanmin(bulk, axis=1))[:, None])
        near = abs(values[:, None] - ends[..., None]) < _LADDER[1] * size[..., None]
        return (near & (abs(normals[:, None]) < _DEEPEST)).any(axis=-1)
    return np.full((len(law[0]), 2), isinstance(law, marginals.Uniform))


@functools.partial(_compilation.jit, options=_internals.QUICK)
def _approach(space: Space, edges: jax.Array, constants: Constants) -> list[jax.Array]:
    """The comparisons' margins and the target, as some of each probe's scalars near a bound."""
    program, comparisons = space.program, space.program.find(*COMPARISONS)
    rng, shape = np.random.default_rng(0), (_PROBES, len(space.coordinates))
    normals = rng.normal(size=shape) * np.resize([1, _WIDE], (_PROBES, 1))  # for rare regimes
    moved = rng.random(shape) < max(shape[1], 2) ** -rng.random((_PROBES, 1))
    upper = rng.random(shape) < rng.choice([0, 0.5, 1], (_PROBES, 1))

    def unit(normals: Array, moved: Array, upper: Array, distance: Array) -> list[jax.Array]:
        point, used = space.start(None, normals), 0
        for name, law in space.laws.items():
            own, used = np.s_[used : used + point[name].size], used + point[name].size
            if isinstance(law.marginal, marginals.Uniform | marginals.Table):
                near = jax.vmap(_near, (0, 0, None))(law.marginal, upper[own], distance)
                point[name] = jnp.where(moved[own], near, point[name].ravel()).reshape(law.shape)
        values = program.evaluate(space.noise(point), constants, [program.given, program.target])
        return [*(program.margin(values, x) for x in comparisons), values[program.target]]

    ladder = jax.vmap(unit, (None, None, None, 0))
    moved &= jnp.where(upper, edges[:, 1], edges[:, 0])
    return jax.vmap(ladder, (0, 0, 0, None))(normals, moved, upper, _LADDER)


def _near(law: marginals.Marginal, upper: jax.Array, distance: Array) -> jax.Array:
    low, high = law.bounds()
    bound = jnp.where(upper, high, low)
    size = jnp.maximum(abs(bound), marginals.spread(law))  # type: ignore[arg-type]
    gap = jnp.minimum(distance * size, (high - low) / 2)
    if is_single():
        gap -= jnp.where(distance < 1e-11, 2 * np.finfo(_SINGLE).eps * abs(bound), 0)
    return jnp.where(upper, high - gap, low + gap)
