"""Looks for what a sample can miss without a trace: a piece of the event, or a rare large value.

No statistic of the draws shows a region that they never reached, so each check here draws in some
other way. None can prove that nothing was missed.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import logsumexp

from cfjax.inference.estimators import cross_entropy
from cfjax.inference.estimators.cross_entropy import CHUNK, ROUNDS, Adapted
from cfjax.inference.jaxpr import intervals
from cfjax.inference.jaxpr.interpreter import Tape
from cfjax.inference.noise import marginals, normal
from cfjax.inference.noise.space import Space
from cfjax.inference.statistics.moments import Summary
from cfjax.inference.statistics.outcome import CLOSE
from cfjax.inference.truncation import interval_union, strata
from cfjax.inference.truncation.strata import Step, Stratum
from cfjax.scm.program import Constants
from cfjax.scm.structure import Values

_VISITS = 3  # a region that expects fewer draws than this may have had none
_SCOUTS = 4  # for each step of inequalities, and each coordinate upstream of it
# An equality has a scout for each of these, in standard deviations. A thin regime shows when it
# solves the equality within one and ordinary units do not. Their densities are e⁵ apart.
_LIMITS = np.sqrt(np.arange(6, marginals.REACH**2, 10))
_ROOMY = 5  # from this many coordinates on, wide draws no longer cover the space


def missed_mass(used: Adapted, draws: int, summary: Summary) -> np.ndarray:
    """The mass that `draws` draws are unlikely to have met, as a share of what they found."""
    log_mass, missed = summary.log_mass, np.full(len(summary.ess), -np.inf)
    if used.mixtures is not None and not strata.is_convex(used.stratum):
        missed, stratum, others = _along_axes(used, draws), used.stratum, []
        if len(stratum.adapted) >= _ROOMY:
            # If pieces outnumber a mixture's components, a second fit finds some that it lacks.
            others.append(cross_entropy.adapt(stratum, used.batch.stream(0)).draw(ROUNDS)[:2])
        if any(map(stratum.space.is_discrete, stratum.adapted)):
            others.append(_even_levels(stratum, used.batch.stream(2).keys))
        ceiling = log_mass + np.log(draws / np.sqrt(summary.ess))  # no draw weighed more
        for points, log_ratios in others:
            missed = np.maximum(missed, _unseen(used, points, log_ratios, ceiling))
    return np.where(log_mass > -np.inf, np.exp(np.minimum(missed - log_mass, 0)), 0)


def _log_weights(used: Adapted, points: jax.Array) -> np.ndarray:
    units = used.at(points)
    return np.where(units.hit, np.asarray(units.log_weight, np.float64), -np.inf)


def _unseen(
    used: Adapted, points: jax.Array, log_ratios: jax.Array, ceiling: np.ndarray
) -> np.ndarray:
    """The log mass that another proposal's chunk finds where log weights pass `ceiling`."""
    log_weights = _log_weights(used, points)
    unseen = log_weights + used.log_ratios(points) > ceiling[:, None]
    return logsumexp(np.where(unseen, log_weights + log_ratios, -np.inf), axis=1) - np.log(CHUNK)


@functools.partial(jax.jit, static_argnums=0)
def _even_levels(stratum: Stratum, keys: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A proposal in which all levels are equally likely, so that rare ones come together."""

    def one(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        normals, choosers = jax.random.normal(key, (2, len(stratum.adapted)))
        log_ratio = jnp.zeros(())
        for place, coordinate in enumerate(stratum.adapted):
            if isinstance(law := stratum.space.marginal(coordinate), marginals.Discrete):
                possible = law.log_masses > -jnp.inf
                level, _ = interval_union.choose(
                    choosers[place], jnp.where(possible, 0.0, -jnp.inf)
                )
                edge = jnp.where(level > 0, law.edges[level - 1], -jnp.inf)
                z = normal.advance(edge, law.log_masses[level] + normal.log_cdf(normals[place]))
                normals = normals.at[place].set(z)
                log_ratio += law.log_masses[level] + jnp.log(possible.sum())
        return normals, log_ratio

    return jax.vmap(lambda key: jax.vmap(one)(jax.random.split(key, CHUNK)))(keys)


def _along_axes(used: Adapted, draws: int) -> np.ndarray:
    """Finds every piece, however thin, that one coordinate can reach from an ordinary unit."""
    if not (routes := _routes(used.stratum)):
        return np.full(len(used.batch.keys), -np.inf)
    points, log_masses = _scout(used.stratum, used.batch.stream(1).keys, used.batch.constants)
    unseen = log_masses - used.log_ratios(points) < np.log(_VISITS / draws)
    found = np.where(unseen, log_masses + _log_weights(used, points), -np.inf)
    # Inequalities' scouts are alike, so they are averaged. An equality's may be alone in a find.
    shares = [1 if used.stratum.steps[place].solves else 1 / _SCOUTS for place, *_ in routes]
    return logsumexp(found[:, : len(routes)], axis=1, b=shares)


def _routes(stratum: Stratum) -> list[tuple[int, int, int]]:
    """For each scout: a step, another coordinate that it depends on, and an index of `_LIMITS`."""
    return [
        (place, coordinate, rung)
        for place, step in enumerate(stratum.steps)
        for coordinate in sorted(strata.needs(stratum.space, step.conditions))
        if coordinate not in step.coordinates
        for rung in range(len(_LIMITS) if step.solves else _SCOUTS)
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


@functools.partial(jax.jit, static_argnums=0)
def _scout(stratum: Stratum, keys: jax.Array, constants: Constants) -> tuple[jax.Array, jax.Array]:
    """A chunk of adapted normals that meet a step's conditions, and the mass along their axis."""
    space, routes = stratum.space, np.array(_routes(stratum))
    places = sorted(set(routes[:, 0]))

    def one(key: jax.Array, route: jax.Array, constants: Constants) -> tuple[jax.Array, jax.Array]:
        base, on_axis = jax.random.normal(key, (size,)), jnp.arange(size) == route[1]
        limit = jnp.asarray(_LIMITS, base.dtype)[route[2]]

        def holds(point: dict[str, jax.Array]) -> list[jax.Array]:
            result = jnp.array(True)
            for place in places:
                met = _is_met(space, stratum.steps[place], point, constants, limit)
                result &= met | (route[0] != place)
            return [result]

        def unit(z: jax.Array) -> dict[str, jax.Array]:
            return space.start(key, jnp.where(on_axis, z, base))

        def test(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
            ends = (jax.tree.leaves(unit(z)) for z in (a, b))
            box = [intervals.Interval(*pair) for pair in zip(*ends, strict=True)]
            return intervals.decide(tape, box)[0]

        zero, reach = jnp.zeros(()), jnp.array(marginals.REACH)
        tape = Tape(holds, unit(zero))
        found = interval_union.search(test, -reach, reach, zero + 1)
        z, log_mass, _ = interval_union.draw(
            marginals.Normal(zero, zero + 1), base[route[1]], *found
        )
        hit = holds(unit(z))[0] & (log_mass > -jnp.inf)
        normals = jnp.where(on_axis & hit, z, base)
        return normals[np.array(stratum.adapted)], jnp.where(hit, log_mass, -jnp.inf)

    def query(key: jax.Array, constants: Constants) -> tuple[jax.Array, jax.Array]:
        keys, spare = jax.random.split(key, len(routes)), (0, CHUNK - len(routes))
        points, log_masses = jax.vmap(one, (0, 0, None))(keys, jnp.array(routes), constants)
        padded = jnp.pad(log_masses, spare, constant_values=-jnp.inf)
        return jnp.pad(points, (spare, (0, 0))), padded

    size = len(space.coordinates)
    return jax.vmap(query)(keys, constants)


def missed_mean(used: list[Adapted], summary: Summary) -> np.ndarray:
    """What rare units add to the target's mean, where their values dwarf those of the sample."""
    # One draw this far out would have carried a tenth of the sample's variance.
    limit = summary.deviation * np.sqrt(summary.ess / 10) + CLOSE * summary.rounding
    missed = np.zeros(len(limit))
    for part in used:
        _, log_ratios, units = jax.device_get(part.draw(ROUNDS, wide=True))
        value, rounding = units.outcome.value, units.outcome.rounding
        gaps = abs(value - summary.mean[:, None])
        far = units.hit & (gaps > limit[:, None] + CLOSE * (rounding + np.spacing(abs(value))))
        log_weights = units.log_weight + log_ratios - summary.log_mass[:, None]
        missed += (np.exp(np.where(far, log_weights, -np.inf)) * np.where(far, gaps, 0)).mean(1)
    return missed
