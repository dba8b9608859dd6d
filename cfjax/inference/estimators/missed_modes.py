"""Looks for what a sample can miss without a trace: a piece of the event, or a rare large value.

No statistic of the draws shows a region that they never reached, so each check here draws in some
other way. None can prove that nothing was missed.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from cfjax import _arrays, _compilation, _internals
from cfjax._arrays import Array, xp
from cfjax.inference.batching.batch import CHUNK, Batch
from cfjax.inference.estimators import cross_entropy, mixture
from cfjax.inference.estimators.mixture import Mixture
from cfjax.inference.jaxpr import intervals
from cfjax.inference.noise import levels, marginals, normal
from cfjax.inference.noise.dependence import dependence, needs
from cfjax.inference.noise.marginals import REACH
from cfjax.inference.noise.space import Space
from cfjax.inference.statistics import moments
from cfjax.inference.statistics.moments import Summary
from cfjax.inference.statistics.outcome import CLOSE
from cfjax.inference.truncation import ghk, interval_union
from cfjax.inference.truncation.strata import Step, Stratum
from cfjax.scm.program import Constants
from cfjax.scm.structure import Values
from cfjax.scm.tape import Tape

Proposals = Sequence[tuple[Stratum, Mixture | None]]
Scouts = tuple[Array, Array]  # adapted normals, and the log of the prior mass that each stands for
_SWEEP = 64  # points along each axis
_SEARCHES = 4  # for each step of inequalities, and each coordinate upstream of it
# An equality has a search for each of these, in standard deviations. A thin regime shows when it
# solves the equality within one and ordinary units do not. Their densities are e⁵ apart.
_LIMITS = np.sqrt(np.arange(6, REACH**2, 10))
_ROOMY = 5  # from this many coordinates on, wide draws no longer cover the space
_WIDE = 4.0


def missed_mass(
    batch: Batch, stratum: Stratum, proposal: Mixture | None, draws: int, summary: Summary
) -> Array:
    """The mass that `draws` draws are unlikely to have met, as a share of what they found."""
    space = batch.space
    if proposal is None or (
        not space.opaque and _is_log_concave(space, stratum.term, stratum.adapted)
    ):
        return xp.zeros(len(batch))
    # If pieces outnumber a mixture's components, a second fit finds some that it lacks.
    second = (
        cross_entropy.adapt(batch.stream(0), stratum) if len(stratum.adapted) >= _ROOMY else None
    )
    ceiling = summary.log_mass + xp.log(float(draws) / xp.sqrt(summary.ess))
    found = batch.map(Partial(_scout, space, stratum), proposal, second, summary.log_mass, ceiling)
    return xp.where(summary.log_mass > -np.inf, xp.minimum(found, 1), 0)


def _is_log_concave(space: Space, conditions: Sequence[int], coordinates: Sequence[int]) -> bool:
    """Whether these coordinates meet a polytope under a log-concave law, which has one peak."""
    return dependence(space).affine.issuperset(conditions) and all(
        space.family(c) in (marginals.Normal, marginals.Uniform)
        for c in needs(space, conditions)
        if c in coordinates or not space.is_discrete(c)
    )


def _scout(
    space: Space,
    stratum: Stratum,
    key: Array,
    constants: Constants,
    proposal: Mixture,
    second: Mixture | None,
    log_mass: Array,
    log_ceiling: Array,
) -> Array:
    """The most that any kind of scout finds."""
    keys, adapted = [_arrays.fork(key, use) for use in range(4, 8)], stratum.adapted
    scouts = [_sweep(keys[0], len(adapted))]
    if any(map(space.is_discrete, adapted)):  # rare levels come one by one, and together
        share = np.resize([1, 1 / sum(map(space.is_discrete, adapted))], CHUNK)
        points = levels.sample(space, adapted, keys[1], share)
        scouts.append((points, levels.log_ratios(space, adapted, points, share) - math.log(CHUNK)))
    if second is not None:
        points = mixture.sample(keys[2], second, CHUNK)
        scouts.append((points, mixture.log_ratios(second, points) - math.log(CHUNK)))
    if routes := _routes(space, stratum):
        bases = _arrays.normal(keys[3], (len(routes), stratum.size))
        scouts.append(_arrays.fetch(_search(stratum, space, key, bases, constants)))
    points, log_masses = _arrays.barrier(tuple(map(xp.concatenate, zip(*scouts, strict=True))))
    weights = cross_entropy.log_weights(space, stratum, key, constants, points)
    proposed = weights + mixture.log_ratios(proposal, points)
    found = moments.unseen(proposed, log_ceiling, weights + log_masses - log_mass)
    kinds = xp.split(found, np.cumsum([len(x) for x, _ in scouts[:-1]], dtype=int))
    return xp.array([kind.sum() for kind in kinds]).max()


def _sweep(key: Array, size: int) -> Scouts:
    """Pushes each coordinate of an ordinary unit across its range, which finds any broad piece."""
    count = size * _SWEEP
    places = (np.arange(count) % _SWEEP + _arrays.uniform(_arrays.fork(key, 0), (count,))) / _SWEEP
    z, on_axis = REACH * (2 * places - 1), np.arange(count)[:, None] // _SWEEP == np.arange(size)
    points = xp.where(on_axis, z[:, None], _arrays.normal(key, (count, size)))
    return points, normal.log_density(z) + math.log(2 * REACH / _SWEEP)


def _routes(space: Space, stratum: Stratum) -> list[tuple[int, int, int]]:
    """For each search: a step, a coordinate that may hide a thin piece, and one of `_LIMITS`."""
    found, program = dependence(space), space.program

    def is_plain(step: Step, coordinate: int) -> bool:
        if space.is_discrete(coordinate) and space.can_truncate(coordinate):
            return True
        if _is_log_concave(space, step.conditions, [coordinate]):
            return True
        if any(program.nodes[node].op not in ("<", "<=") for node in step.conditions):
            return False
        sides = zip(*(found.trends[node] for node in step.conditions), strict=True)
        return not all(
            any(space.coordinates[coordinate].noise in x for x in side) for side in sides
        )

    return [
        (place, coordinate, rung)
        for place, step in enumerate(stratum.steps)
        for coordinate in sorted(needs(space, step.conditions))
        if coordinate not in step.coordinates and not is_plain(step, coordinate)
        for rung in range(len(_LIMITS) if step.solves else _SEARCHES)
    ][:CHUNK]


def _is_met(
    space: Space, step: Step, point: Values, constants: Constants, limit: jax.Array
) -> jax.Array:
    """Whether a step's conditions hold, or for equalities, have a solution within ±`limit`."""
    program = space.program
    if not step.solves:
        values = program.evaluate(space.noise(point), constants, step.conditions)
        return jnp.stack([values[node] for node in step.conditions]).all()

    def sign(node: int, pivot: int, z: jax.Array) -> jax.Array:
        moved = space.put(point, pivot, space.marginal(pivot).from_normal(z))
        values = program.evaluate(space.noise(moved), constants, program.nodes[node].args)
        return program.margin(values, node) > 0

    pairs = zip(step.conditions, step.coordinates, strict=True)
    return jnp.stack([sign(*pair, -limit) != sign(*pair, limit) for pair in pairs]).all()


@functools.partial(_compilation.jit, static=1, options=_internals.QUICK)
def _search(
    stratum: Stratum, space: Space, key: Array, bases: Array, constants: Constants
) -> Scouts:
    """Finds every piece, however thin, that one coordinate can reach from an ordinary unit."""
    routes = np.array(_routes(space, stratum))
    places = sorted(set(routes[:, 0]))

    def one(key: jax.Array | None, route: jax.Array, base: jax.Array) -> Scouts:
        on_axis, limit = jnp.arange(len(base)) == route[1], jnp.asarray(_LIMITS)[route[2]]

        def holds(point: Values) -> list[jax.Array]:
            result = jnp.array(True)
            for place in places:
                met = _is_met(space, stratum.steps[place], point, constants, limit)
                result &= met | (route[0] != place)
            return [result]

        def unit(z: jax.Array) -> Values:
            return space.start(key, jnp.where(on_axis, z, base))

        def test(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
            ends = (jax.tree.leaves(unit(z)) for z in (a, b))
            box = [intervals.Interval(*pair) for pair in zip(*ends, strict=True)]
            return intervals.decide(tape, box)[0]

        zero, reach = jnp.zeros(()), jnp.array(REACH)
        tape = Tape(holds, unit(zero))
        found = interval_union.search(test, -reach, reach, zero + 1)
        prior = marginals.Normal(zero, zero + 1)
        z, log_mass, _ = interval_union.draw(prior, base[route[1]], *found)
        hit = holds(unit(z))[0] & (log_mass > -jnp.inf)
        normals = jnp.where(on_axis & hit, z, base)
        return normals[np.array(stratum.adapted)], jnp.where(hit, log_mass, -jnp.inf)

    keys = jax.random.split(_arrays.jax_key(key), len(routes)) if space.opaque else None
    points, log_masses = jax.vmap(one)(keys, jnp.array(routes), bases)
    # Inequalities' searches are alike, so they are averaged. An equality's may be alone in a find.
    return points, log_masses - np.log(
        [1 if stratum.steps[x].solves else _SEARCHES for x in routes[:, 0]]
    )


def missed_mean(batch: Batch, proposals: Proposals, summary: Summary) -> Array:
    """What rare units add to the target's mean, where their values dwarf those of the sample."""
    parts = ((Partial(_far_values, batch.space, stratum), x) for stratum, x in proposals)
    return sum(batch.map(function, proposal, summary) for function, proposal in parts)


def _far_values(
    space: Space,
    stratum: Stratum,
    key: Array,
    constants: Constants,
    proposal: Mixture | None,
    summary: Summary,
) -> Array:
    """In each unit, a few of the normals that are not adapted reach far into their tails."""
    normals, log_ratios = cross_entropy.propose(stratum, key, proposal)
    free = np.isin(
        np.arange(stratum.size), () if proposal is None else stratum.adapted, invert=True
    )
    share = free * min(0.5, 2 / max(free.sum(), 1))
    normals *= xp.where(_arrays.uniform(_arrays.fork(key, 3), normals.shape) < share, _WIDE, 1)
    gains = normal.log_density(normals / _WIDE) - math.log(_WIDE) - normal.log_density(normals)
    log_ratios -= xp.logaddexp(xp.log1p(-share), xp.log(share) + gains).sum(axis=1)
    units = ghk.draw(space, stratum, _arrays.fork(key, 2), normals, constants).weighted

    value, gaps = units.outcome.value, abs(units.outcome.value - summary.mean)
    rounding = (
        summary.rounding + units.outcome.rounding + jnp.finfo(space.precision).eps * abs(value)
    )
    # One draw this far out would have carried a tenth of the sample's variance.
    far = units.hit & (gaps > summary.deviation * xp.sqrt(summary.ess / 10) + CLOSE * rounding)
    return xp.where(far, xp.exp(units.log_weight + log_ratios - summary.log_mass) * gaps, 0).mean()
