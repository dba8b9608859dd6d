"""A unit's log weight and value, as functions whose derivatives are those of the GHK sampler.

The sampler finds the ends of an interval by search, which autodiff cannot follow. By the implicit
function theorem, an end at which the margin g is 0 moves by −δg / g′. The draw keeps its quantile
between the ends, and the log weight changes as the log of the mass between them.
"""

from typing import Any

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


def follow(
    space: Space, stratum: Stratum, motion: Motion, constants: Constants, unit: Unit
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The log weight but for a constant, the target, and whether the weight may jump here."""
    log_weight = sum((_log_prob(space, name, unit.point) for name in motion.scored), jnp.zeros(()))
    space = jax.tree.map_with_path(
        lambda path, x: stop_gradient(x) if owner(path) in motion.scored else x, space
    )
    point, jumps = dict(unit.point), jnp.array(False)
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
            value, log_mass, unsure = _truncated(laws[0], margins, drawn)
            jumps |= unsure
        point, log_weight = ghk.move(space, step, point, value), log_weight + log_mass
    target = space.program.target
    value = space.program.evaluate(space.noise(point), constants, [target])[target]
    chex.assert_rank([log_weight, value, jumps], 0)
    return log_weight, value.astype(float), jumps


def _change(x: jax.Array) -> jax.Array:
    """0, with the derivative of x."""
    return x - stop_gradient(x)


def _to_normal(law: Continuous, u: jax.Array) -> jax.Array:
    return jnp.clip(stop_gradient(law).to_normal(stop_gradient(u)), -REACH, REACH)


def _log_prob(space: Space, name: str, point: dict[str, jax.Array]) -> jax.Array:
    if name in space.laws and isinstance(law := space.laws[name].marginal, Discrete):
        return jnp.where(law.values == point[name].reshape(-1, 1), law.log_masses, 0).sum()
    return space.program.model.noise[name].log_prob(stop_gradient(space.noise(point)[name])).sum()


def _truncated(
    law: Continuous, margins: Function, drawn: Restricted
) -> tuple[jax.Array, jax.Array, jax.Array]:
    def slopes(u: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.jvp(lambda u: jnp.stack(margins(u)), [u], [jnp.ones_like(u)])

    def shift(end: jax.Array, bound: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Of an end's standard normal; and whether it is an end that no margin explains."""
        inside = (abs(_to_normal(law, end)) < REACH - 0.5) & (end != bound)
        end = jnp.where(inside, end, drawn.value)  # an infinite one would give NaN
        values, steepness = slopes(end)
        distances = jnp.nan_to_num(stop_gradient(abs(values / steepness)), nan=jnp.inf)
        nearest = distances.argmin()
        is_root = inside & (distances[nearest] < 1e-2 * marginals.spread(law))
        moved = end - _change(values[nearest]) / jnp.where(
            is_root, stop_gradient(steepness[nearest]), 1
        )
        middle = stop_gradient(law.from_normal(jnp.zeros(())))
        return is_root * _change(
            law.to_normal(jnp.where(is_root, moved, middle))
        ), inside & ~is_root

    (left, low_jumps), (right, high_jumps) = map(shift, drawn.piece, law.bounds())
    low, high = (stop_gradient(law).to_normal(end) for end in drawn.piece)
    z = jnp.clip(stop_gradient(law).to_normal(drawn.value), -1e4, 1e4)
    log_mass = normal.log_mass(low, high)

    def rate(end: jax.Array, log_share: jax.Array | float) -> jax.Array:
        return jnp.nan_to_num(jnp.exp(normal.log_density(end) - log_mass + log_share), posinf=0)

    drift = rate(low, normal.log_mass(z, high) - normal.log_density(z)) * left
    drift += rate(high, normal.log_mass(low, z) - normal.log_density(z)) * right
    # Where a margin is flat in this coordinate, the weight jumps as earlier ones cross it.
    jumps = low_jumps | high_jumps | (slopes(drawn.value)[1] == 0).any()
    return (
        drawn.value + _change(law.from_normal(z + drift)),
        rate(high, 0) * right - rate(low, 0) * left,
        jumps,
    )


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
