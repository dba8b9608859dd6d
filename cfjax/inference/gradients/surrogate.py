"""A unit's log weight and value, as functions whose derivatives are those of the GHK sampler.

The sampler finds the ends of an interval by search, which autodiff cannot follow. By the implicit
function theorem, an end at which the margin g is 0 moves by −δg / g′. The draw keeps its quantile
between the ends, and the log weight changes as the log of the mass between them.
"""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from cfjax import _linalg
from cfjax.inference.gradients.continuity import Motion
from cfjax.inference.noise import marginals, normal
from cfjax.inference.noise.dependence import owner
from cfjax.inference.noise.marginals import REACH, Continuous, Discrete
from cfjax.inference.noise.space import Space
from cfjax.inference.truncation import ghk
from cfjax.inference.truncation.ghk import Unit
from cfjax.inference.truncation.strata import Stratum
from cfjax.inference.truncation.univariate import Function, Restricted
from cfjax.scm.program import Constants

_FAR = 1e4  # standard deviations


class Followed(NamedTuple):
    """What a unit adds to a derivative."""

    log_weight: jax.Array  # but for a constant
    value: jax.Array  # of the target
    jumps: jax.Array  # whether the weight may jump here
    rates: jax.Array  # for each step, the density at its interval's ends, over the mass between


def follow(
    space: Space, stratum: Stratum, motion: Motion, constants: Constants, unit: Unit
) -> Followed:
    """One unit, as a function of the constants and of the numbers in `space`."""
    log_weight = sum((_log_prob(space, name, unit.point) for name in motion.scored), jnp.zeros(()))
    space = jax.tree.map_with_path(
        lambda path, x: stop_gradient(x) if owner(path) in motion.scored else x, space
    )
    point, jumps, rates = dict(unit.point), jnp.array(False), jnp.zeros(len(stratum.steps))
    for name in motion.moved:
        if isinstance(law := space.laws[name].marginal, marginals.Normal | marginals.Uniform):
            moved = law.from_normal(_to_normal(law, point[name].ravel()))
            point[name] += _change(moved).reshape(point[name].shape)
    for place in motion.steps:
        step, drawn = stratum.steps[place], unit.steps[place]
        laws: Any = [space.marginal(c) for c in step.coordinates]
        _, margins = ghk.conditions(space, step, point, {}, constants)
        if step.solves:
            value, log_mass = _solved(laws, margins, drawn.value)
        else:
            value, log_mass, unsure, rate = _truncated(laws[0], margins, drawn)
            jumps, rates = jumps | unsure, rates.at[place].set(rate)
        point, log_weight = ghk.move(space, step, point, value), log_weight + log_mass
    target = space.program.target
    value = space.program.evaluate(space.noise(point), constants, [target])[target]
    chex.assert_rank([log_weight, value, jumps], 0)
    return Followed(log_weight, value.astype(float), jumps, rates)


def _change(x: jax.Array) -> jax.Array:
    """0, with the derivative of x."""
    return x - stop_gradient(x)


def _to_normal(law: Continuous, u: jax.Array) -> jax.Array:
    reach = _FAR if isinstance(law, marginals.Normal) else REACH
    return jnp.clip(stop_gradient(law).to_normal(stop_gradient(u)), -reach, reach)


def _log_prob(space: Space, name: str, point: dict[str, jax.Array]) -> jax.Array:
    if name in space.laws and isinstance(law := space.laws[name].marginal, Discrete):
        return jnp.where(law.values == point[name].reshape(-1, 1), law.log_masses, 0).sum()
    return space.program.model.noise[name].log_prob(stop_gradient(space.noise(point)[name])).sum()


def _truncated(law: Continuous, margins: Function, drawn: Restricted) -> tuple[jax.Array, ...]:
    low, high = (stop_gradient(law).to_normal(end) for end in drawn.piece)
    z = jnp.clip(stop_gradient(law).to_normal(drawn.value), -_FAR, _FAR)
    log_mass = normal.log_mass(low, high)

    def rate(end: jax.Array, log_share: jax.Array | float = 0) -> jax.Array:
        return jnp.nan_to_num(jnp.exp(normal.log_density(end) - log_mass + log_share), posinf=0)

    def slopes(u: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.jvp(lambda u: jnp.stack(margins(u)), [u], [jnp.ones_like(u)])

    def shift(end: jax.Array, place: jax.Array, bound: jax.Array) -> tuple[jax.Array, ...]:
        """Of an end's standard normal; whether no margin explains the end; and its rate."""
        inside = ((abs(place) < REACH - 0.5) | (rate(place) > 1e-4)) & (end != bound)
        end = jnp.where(inside, end, drawn.value)  # an infinite one would give NaN
        values, steepness = slopes(end)
        distances = jnp.nan_to_num(stop_gradient(abs(values / steepness)), nan=jnp.inf)
        nearest = distances.argmin()
        is_root = inside & (distances[nearest] < 1e-2 * marginals.spread(law))
        slope = jnp.where(is_root, stop_gradient(steepness[nearest]), 1)
        middle = stop_gradient(law.from_normal(jnp.zeros(())))
        moved = jnp.where(is_root, end - _change(values[nearest]) / slope, middle)
        return is_root * _change(law.to_normal(moved)), inside & ~is_root, is_root * rate(place)

    shifts = map(shift, drawn.piece, (low, high), law.bounds())
    (left, right), unexplained, rates = zip(*shifts, strict=True)
    drift = rate(low, normal.log_mass(z, high) - normal.log_density(z)) * left
    drift += rate(high, normal.log_mass(low, z) - normal.log_density(z)) * right
    # Where a margin is flat in this coordinate, the weight jumps as earlier ones cross it.
    jumps = unexplained[0] | unexplained[1] | (slopes(drawn.value)[1] == 0).any()
    value = drawn.value + _change(law.from_normal(z + drift))
    return value, rates[1] * right - rates[0] * left, jumps, rates[0] + rates[1]


def _solved(
    laws: list[Continuous], margins: Function, root: jax.Array
) -> tuple[jax.Array, jax.Array]:
    def residual(u: jax.Array) -> jax.Array:
        return jnp.stack(margins(u))

    slopes = stop_gradient(jax.jacfwd(residual)(root))
    inverse = 1 / slopes if len(laws) == 1 else _linalg.solve(slopes, jnp.eye(len(laws)))
    root = root - inverse @ _change(residual(root))
    log_density = sum(law.log_density(u) for law, u in zip(laws, root, strict=True))
    return root, log_density - jnp.sum(inverse.T * jax.jacfwd(residual)(root))  # δ log det J
