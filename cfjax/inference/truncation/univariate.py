"""Draws a coordinate from its prior, restricted to what some conditions allow."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from cfjax import _linalg
from cfjax.inference.jaxpr import intervals, inverses, overflow, trends
from cfjax.inference.jaxpr.intervals import Interval
from cfjax.inference.noise import marginals, normal, tabulation
from cfjax.inference.noise.marginals import REACH, Continuous, Discrete, Marginal
from cfjax.inference.truncation import interval_union
from cfjax.scm.tape import Tape

# Exact evidence weighs as an interval of this log width would, so that any true mass outweighs it.
LOG_WIDTH = -45.0
Function = Callable[[jax.Array], list[jax.Array]]


class Restricted(NamedTuple):
    """A draw, and the log of the prior's mass on what it was drawn from."""

    value: jax.Array
    log_mass: jax.Array
    solved: jax.Array | bool = False  # whether the equalities hold there
    error: jax.Array | float = 0.0  # the relative error of the mass
    doubt: jax.Array | float = 0.0  # the share of the solutions that may have been missed
    piece: tuple[jax.Array, ...] = ()  # the ends of the interval that it was drawn from


class Region(NamedTuple):
    """The pieces of a line where conditions may hold, within the bounds that were solved for."""

    starts: jax.Array
    ends: jax.Array
    low: jax.Array
    high: jax.Array
    solved: tuple[bool, ...]  # for each inequality, whether it is in those bounds
    searched: bool


def levels(marginal: Discrete, truths: Function) -> jax.Array:
    """The log mass of each level at which the conditions hold, and −∞ for the others."""

    def allows(level: jax.Array) -> jax.Array:
        """A level that overflows is kept, so that a draw reports it."""
        (wrong,) = overflow.find(lambda: [jnp.array(truths(level), bool).all()])
        holds = jnp.array(truths(level), bool).all()
        return holds if wrong is None else holds | wrong

    return jnp.where(jax.vmap(allows)(marginal.values), marginal.log_masses, -jnp.inf)


def region(marginal: Continuous, truths: Function, margins: Function) -> Region:
    """Where conditions may hold. `margins` has those that are inequalities, which come first."""
    centre, (low, high) = marginal.from_normal(jnp.zeros(())), marginal.bounds()
    solutions = inverses.solve(Tape(margins, centre))
    for above, below in filter(None, solutions):
        low, high = jnp.maximum(low, above), jnp.minimum(high, below)
    tape, solved = Tape(truths, centre), tuple(map(bool, solutions))
    if sum(solved) == len(tape.outputs):
        return Region(low[None], high[None], low, high, solved, searched=False)

    def test(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
        verdicts = intervals.decide(tape, [Interval(a, b)])
        verdicts = [x for i, x in enumerate(verdicts) if i >= len(solved) or not solved[i]]
        somewhere, everywhere = jnp.array(verdicts).all(axis=0)
        return somewhere, everywhere

    found = _search(marginal, test, low, high, patient=intervals.is_tight(tape))
    return Region(*found, low, high, solved, searched=True)


def truncate(marginal: Marginal, z: jax.Array, truths: Function, margins: Function) -> Restricted:
    """The prior's quantile Φ(z), among the values at which the conditions may hold."""
    if isinstance(marginal, Discrete):
        log_masses = levels(marginal, truths)
        level = marginal.values[interval_union.choose(z, log_masses)[0]]
        total = jax.nn.logsumexp(log_masses)
        return Restricted(jnp.where(total > -jnp.inf, level, marginal.from_normal(z)), total)

    found = region(marginal, truths, margins)
    value, log_mass, length = interval_union.draw(marginal, z, found.starts, found.ends)
    # Where nothing is allowed, the nearest miss tells the adaptation how far off it is.
    if all(found.solved):
        nearest = jnp.clip((found.low + found.high) / 2, *_range(marginal))
        empty = (found.low >= found.high) & jnp.isfinite(nearest)
        miss = jnp.where(empty, nearest, marginal.from_normal(z))
    else:
        miss = _nearest_miss(marginal, margins)
    blur = abs(value) / length if found.searched else 0.0
    error = edge_error(marginal, value, found.searched, blur)
    index = jnp.argmax((found.starts <= value) & (value <= found.ends))
    value = jnp.where(log_mass > -jnp.inf, value, miss)
    piece = (found.starts[index], found.ends[index])
    return Restricted(value, log_mass, error=error, piece=piece)


def _nearest_miss(marginal: Continuous, margins: Function) -> jax.Array:
    """Zooms in on where the inequalities fail least."""

    def shortfall(z: jax.Array) -> jax.Array:
        failures = jnp.maximum(-jnp.stack(margins(marginal.from_normal(z))), 0)
        return jnp.nan_to_num(failures.sum(), nan=jnp.inf)

    def zoom(centre: jax.Array, spacing: jax.Array) -> tuple[jax.Array, None]:
        grid = centre + spacing * jnp.array([0, -1, 1, -2, 2, -3, 3])
        return grid[jax.vmap(shortfall)(grid).argmin()], None

    return marginal.from_normal(jax.lax.scan(zoom, jnp.zeros(()), 1.5 / 4 ** jnp.arange(6))[0])


def solve(
    laws: Sequence[Continuous], z: jax.Array, start: jax.Array, margins: Function
) -> Restricted:
    """Finds coordinates at which as many margins are 0, weighed by density over the Jacobian."""
    tape = Tape(margins, start)
    affine = single = all(trends.is_affine(tape))
    if len(laws) == 1 and (known := _known_root(tape, start, margins)) is not None:
        start, single = known, True
    elif len(laws) == 1 and not affine and intervals.is_tight(tape):
        found = _roots(laws[0], z, lambda u: margins(u[None])[0])
        return found._replace(value=found.value[None])

    def residual(u: jax.Array) -> jax.Array:
        return jnp.stack(margins(u))

    def newton(_: int, u: jax.Array) -> jax.Array:
        slopes = jax.jacfwd(residual)(u)
        step = residual(u) / slopes[0] if len(laws) == 1 else _linalg.solve(slopes, residual(u))
        step = step if affine else step / jnp.maximum(1, abs(step / scales).max())
        return jnp.where(jnp.isfinite(step).all(), u - step, u)

    scales = jnp.stack([marginals.spread(law) for law in laws])
    root = jax.lax.fori_loop(0, 2 if single else 40, newton, start)
    slopes = jax.jacfwd(residual)(root)
    log_slope = jnp.log(abs(slopes[0, 0])) if len(laws) == 1 else _linalg.slogdet(slopes)[1]
    log_mass, solved = len(laws) * LOG_WIDTH - log_slope, log_slope > -jnp.inf
    error = jnp.zeros(())
    for law, value in zip(laws, root, strict=True):
        low, high = law.bounds()
        log_mass += jnp.where((low <= value) & (value <= high), law.log_density(value), -jnp.inf)
        error += edge_error(law, value, searched=False)
    met = abs(residual(root)) < 1e-3 * abs(slopes) @ scales
    solved &= affine | met.all()
    # With no slope the equalities hold for any value or for none, and the model says which.
    flat = log_slope == -jnp.inf
    log_mass = jnp.where(solved, log_mass, jnp.where(flat, 0, -jnp.inf))
    # Newton's method finds one solution of a curved system, and none of a singular one.
    doubt = (flat & met.any()).astype(float) if single else 1.0
    return Restricted(jnp.where(solved, root, start), log_mass, solved, error, doubt)


def _known_root(tape: Tape, start: jax.Array, margins: Function) -> jax.Array | None:
    """The root of one margin, if a mechanism gives its own inverse."""
    if not any(step.invertible for step in tape.steps):
        return None
    (solution,) = inverses.solve(Tape(lambda u: margins(u[None]), start[0]))
    if solution is None:
        return None
    low, high = solution
    return jnp.where(jnp.isfinite(low), low, jnp.where(jnp.isfinite(high), high, start))


def _roots(
    marginal: Continuous, z: jax.Array, margin: Callable[[jax.Array], jax.Array]
) -> Restricted:
    """Draws among all the roots of a margin, or from the stretches where it is 0 all along."""
    tape = Tape(lambda u: [margin(u)], marginal.from_normal(z))

    def test(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
        ((low, high, valid, _),) = intervals.enclose(tape, [Interval(a, b)])
        return ~jnp.asarray(valid) | ((low <= 0) & (high >= 0)), valid & (low == 0) & (high == 0)

    starts, ends = _search(marginal, test, *marginal.bounds())
    middles, used = (starts + ends) / 2, starts < ends
    residuals, slopes = jax.jvp(jax.vmap(margin), [middles], [jnp.ones_like(middles)])
    log_masses, widths = interval_union.weigh(marginal, starts, ends)
    stretch = used & (residuals == 0) & (slopes == 0)
    narrow = used & ~stretch & (abs(marginal.to_normal(ends) - marginal.to_normal(starts)) < 0.05)
    # A jump or a pole also leaves a narrow piece, but its slope does not explain the residual.
    reach = jnp.minimum(1e-3 * marginals.spread(marginal) + ends - starts, 1e3 * (ends - starts))
    root = narrow & (abs(residuals) <= abs(slopes) * reach) & (slopes != 0)
    densities = marginal.log_density(middles) - jnp.log(abs(slopes)) + LOG_WIDTH
    weights = jnp.where(stretch, log_masses, jnp.where(root, densities, -jnp.inf))

    index, fraction = interval_union.choose(z, weights)
    piece = (x[index] for x in (starts, ends, log_masses, widths))
    polished = jnp.clip(middles - residuals / slopes, starts, ends)[index]
    value = jnp.where(
        stretch[index], interval_union.within(marginal, z, fraction, *piece), polished
    )
    solved = (stretch | root).any()
    value = jnp.where(solved, value, marginal.from_normal(z))
    unresolved = jax.nn.logsumexp(log_masses, where=used & ~stretch & ~narrow)
    found = jax.nn.logsumexp(normal.log_density(marginal.to_normal(middles)), where=root | stretch)
    doubt = jnp.nan_to_num(jax.nn.sigmoid(unresolved - jnp.where(solved, found, 0)))
    error = edge_error(marginal, value, searched=True)
    return Restricted(value, jax.nn.logsumexp(weights), solved, error, doubt)


def _range(marginal: Continuous) -> tuple[jax.Array, jax.Array]:
    if isinstance(marginal, marginals.Normal):
        return marginal.from_normal(jnp.array(-REACH)), marginal.from_normal(jnp.array(REACH))
    return marginal.bounds()


def _search(
    marginal: Continuous,
    test: interval_union.Test,
    low: jax.Array,
    high: jax.Array,
    patient: bool = False,
) -> tuple[jax.Array, jax.Array]:
    least, most = _range(marginal)
    low, high = jnp.maximum(low, least), jnp.minimum(high, most)
    return interval_union.search(test, low, high, marginals.spread(marginal), patient)


def edge_error(
    marginal: Continuous, value: jax.Array, searched: bool, blur: jax.Array | float = 0.0
) -> jax.Array:
    """The relative error of the mass that `value` was drawn from.

    A draw near the end of a table or search means that mass beyond it matters. Where the ends of
    its piece were rounded, `blur` is their size over the piece's length.
    """
    error, z = jnp.asarray(jnp.finfo(value.dtype).eps * blur), marginal.to_normal(value)
    if isinstance(marginal, marginals.Table):
        outermost = (z < marginal.normals[0] + 0.5) | (z > marginal.normals[-1] - 0.5)
        return error + jnp.where(outermost, 1, tabulation.TABLE_ERROR)
    return error + (searched and isinstance(marginal, marginals.Normal) and abs(z) > REACH - 0.5)
