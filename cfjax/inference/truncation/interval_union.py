"""Finds the pieces of a line on which a condition may hold, and draws from them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from cfjax.inference.noise import normal
from cfjax.inference.noise.marginals import Continuous

_PIECES, _STEPS = 16, 1500
Test = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]


class _Walk(NamedTuple):
    position: jax.Array  # everything to its left is either ruled out or in a piece
    stride: jax.Array
    coarseness: jax.Array  # grows while no stride is short enough to decide anything
    moved: jax.Array
    steps: jax.Array
    start: jax.Array  # of the open piece; infinite while there is none
    end: jax.Array


def search(
    test: Test, low: jax.Array, high: jax.Array, scale: jax.Array, patient: bool = False
) -> tuple[jax.Array, jax.Array]:
    """Walks from `low` to `high`, with short strides only where the condition changes.

    `test(a, b)` tells whether the condition holds somewhere in [a, b], and whether it holds all
    over. It may err towards "somewhere". What is left when steps or pieces run out is kept whole.
    Strides double along a stretch that `test` cannot decide, and so overshoot its end. If
    `patient`, they stay short, which pays where the rest of the line can be decided.

    Returns:
        The pieces' left and right ends, in order. An unused piece ends before it starts.
    """
    eps, inf = jnp.finfo(low.dtype).eps, jnp.full_like(low, jnp.inf)

    def stride(walk: _Walk) -> _Walk:
        least = walk.coarseness * (2 * eps * abs(walk.position) + 1e-12 * scale)
        if patient:
            least = jnp.minimum(least, (abs(walk.position) + scale) / 16)
        length = jnp.maximum(walk.stride, least)
        right = jnp.minimum(walk.position + length, high)
        somewhere, everywhere = test(walk.position, right)
        undecided = somewhere & ~everywhere
        moved = ~undecided | (length <= least)
        kept = moved & somewhere
        return _Walk(
            jnp.where(moved, right, walk.position),
            length * jnp.where(undecided, 0.5, jnp.where(walk.moved, 4, 1)),
            jnp.where(moved, jnp.where(undecided, 2 * walk.coarseness, 1), walk.coarseness),
            moved,
            walk.steps + 1,
            jnp.where(kept, jnp.minimum(walk.start, walk.position), walk.start),
            jnp.where(kept, right, walk.end),
        )

    def unfinished(walk: _Walk) -> jax.Array:
        # Loose bounds can break up the cells around one root, so a piece ends only at a clear gap.
        gap = walk.position - walk.end > 1000 * eps * abs(walk.end) + 1e-9 * scale
        return (walk.position < high) & (walk.steps < _STEPS) & ~(gap & (walk.start < inf))

    def find(state: tuple) -> tuple:
        count, walk, starts, ends = state
        walk = jax.lax.while_loop(unfinished, stride, walk._replace(start=inf, end=-inf))
        last = (walk.position < high) & ((walk.steps >= _STEPS) | (count == _PIECES - 1))
        start = jnp.where(last, jnp.minimum(walk.start, walk.position), walk.start)
        end, position = (jnp.where(last, high, x) for x in (walk.end, walk.position))
        here = jnp.arange(_PIECES) == count
        starts, ends = jnp.where(here, start, starts), jnp.where(here, end, ends)
        return count + 1, walk._replace(position=position), starts, ends

    walk = _Walk(low, high - low, jnp.ones_like(low), jnp.array(False), jnp.array(0), inf, -inf)
    state = (jnp.array(0), walk, jnp.full(_PIECES, inf), jnp.full(_PIECES, -inf))
    return jax.lax.while_loop(lambda state: state[1].position < high, find, state)[2:]


def choose(z: jax.Array, log_masses: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The cell at the quantile Φ(z), and the share of it that lies towards the nearer end."""
    goal = normal.cdf(-jnp.minimum(abs(z), 12))
    if len(log_masses) == 1:
        return jnp.array(0), goal
    shares = jnp.nan_to_num(jax.nn.softmax(jnp.where(z > 0, log_masses[::-1], log_masses)))
    totals = jnp.cumsum(shares)
    index = jnp.argmax(totals > goal)
    before = jnp.where(index > 0, totals[index - 1], 0)
    fraction = jnp.clip((goal - before) / shares[index], 0, 1)
    return jnp.where(z > 0, len(shares) - 1 - index, index), fraction


def weigh(marginal: Continuous, starts: jax.Array, ends: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each piece's log mass, and its width in units over which the density changes."""
    low, high = marginal.to_normal(starts), marginal.to_normal(ends)
    width = (high - low) * (1 + abs(low))
    flat = marginal.log_density((starts + ends) / 2) + jnp.log(ends - starts)
    log_masses = jnp.where(width < THIN, flat, normal.log_mass(low, high))
    return jnp.where(starts < ends, log_masses, -jnp.inf), width


THIN = 0.01  # below it a difference of Φ loses its digits, and the density is flat to 1e-5


def draw(
    marginal: Continuous, z: jax.Array, starts: jax.Array, ends: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The quantile Φ(z) of the law on the pieces, their total log mass, and its piece's length."""
    log_masses, widths = weigh(marginal, starts, ends)
    index, fraction = choose(z, log_masses)
    value = within(marginal, z, fraction, *(x[index] for x in (starts, ends, log_masses, widths)))
    return value, jax.nn.logsumexp(log_masses), (ends - starts)[index]


def within(
    marginal: Continuous,
    z: jax.Array,
    fraction: jax.Array,
    start: jax.Array,
    end: jax.Array,
    log_mass: jax.Array,
    width: jax.Array,
) -> jax.Array:
    """The point that has `fraction` of a piece's mass on its left, or on its right if z > 0."""
    sign = jnp.where(z > 0, -1, 1)
    near = jnp.where(z > 0, end, start)
    moved = sign * normal.advance(sign * marginal.to_normal(near), log_mass + jnp.log(fraction))
    flat = near + sign * fraction * (end - start)
    return jnp.clip(jnp.where(width < THIN, flat, marginal.from_normal(moved)), start, end)
