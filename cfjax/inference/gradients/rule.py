"""Gives answers their derivatives, from draws of their own that are made only when asked for.

With weights w, the derivative of an event's log mass is the weighted mean of δ log w. That of a
quantity's mean m is the weighted mean of δh + (h − m) δ log w, for each unit's value h.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.tree_util import Partial

from cfjax import _arrays, _compilation
from cfjax._arrays import Array
from cfjax._checks import is_traced
from cfjax.inference.batching.batch import CHUNK, Batch
from cfjax.inference.estimators import cross_entropy, exact, mixture
from cfjax.inference.estimators.mixture import Mixture
from cfjax.inference.gradients import continuity, surrogate
from cfjax.inference.gradients.continuity import Motion, refusal
from cfjax.inference.noise import levels
from cfjax.inference.noise.dependence import owner
from cfjax.inference.noise.space import Space
from cfjax.inference.statistics.diagnostics import Answers
from cfjax.inference.statistics.reasons import LEAST_ESS
from cfjax.inference.truncation import ghk, strata
from cfjax.inference.truncation.strata import Stratum
from cfjax.scm.program import Constants

_NEGLIGIBLE = 1e-3  # a share of the weight
_LEAST_AT_BOUNDARY = 200  # draws, which leave an error of 7%
_LEAST_ON_RIDGE = 25  # the draws times a ridge's variance. They leave an error of 0.2 per sd
# What only draws can show, in the order of `_Sums.doubts`.
_DOUBTS = (
    "the event's boundary is not everywhere one that the sampler truncates to: as behind max or "
    "clip, where a noise is multiplied by 0, or too near a noise's bound for float32. Take "
    "differences of answers at two nearby values",
    "alternatives of the union overlap. Ask for P(A) + P(B) − P(A & B)",
    "the exact evidence has no solution for some units, so its density may jump. Use near",
    "a level of a noise has no mass, or too little to be drawn, or two of its thresholds coincide",
    "too few draws hit the event or the evidence",
    "the last noise in a comparison is so small beside the others that the draws cannot measure "
    "its boundary. Take more draws, leave that noise out, or take differences of answers",
    "an equation's derivative is NaN or infinite for some units, as that of sqrt is at 0",
)


class _Sums(NamedTuple):
    """Of a chunk, with weights in units of exp(shift)."""

    shift: jax.Array
    weights: jax.Array
    squares: jax.Array
    doubts: jax.Array
    slopes: list[jax.Array]
    # For each step: the weight that it cuts off, and the sums of w · rate and of its square.
    boundary: jax.Array


def attach(batch: Batch, answers: Answers, enumerated: bool) -> Answers:
    """The same answers, which have no derivatives yet, with those of `value` and `log_value`."""
    change = _change(enumerated, batch, answers.value)
    if batch.program.joint is None:
        return answers._replace(value=answers.value + change)
    return answers._replace(
        value=answers.value * jnp.exp(change), log_value=answers.log_value + change
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _change(enumerated: bool, batch: Batch, means: jax.Array) -> jax.Array:
    """0, with the derivative of a mean or of a probability's logarithm."""
    return jnp.zeros_like(means)


@functools.partial(_change.defjvp, symbolic_zeros=True)
def _change_jvp(enumerated: bool, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    (batch, means), moves = primals, jax.tree.leaves(_numbers(tangents[0]))
    given = (not isinstance(x, SymbolicZero) and x.dtype != jax.dtypes.float0 for x in moves)
    by = tuple(np.flatnonzero(list(given)).tolist())
    slopes, doubts = _first_derivatives(by, enumerated, batch, means)
    if is_traced(doubts):
        passed = jax.ShapeDtypeStruct(means.shape, means.dtype)
        sound = jax.pure_callback(_refuse, passed, doubts, vmap_method="expand_dims")
    else:
        sound = _refuse(doubts)
    terms = (
        x * sound.reshape(-1, *[1] * (x.ndim - 1)) * moves[i]
        for x, i in zip(slopes, by, strict=True)
    )
    zeros = jnp.zeros_like(means)
    return zeros, sum((x.reshape(len(batch), -1).sum(axis=1) for x in terms), zeros)


def _numbers(batch: Batch) -> tuple[Constants, Space]:
    return batch.constants, batch.space


def _refuse(doubts: jax.Array) -> np.ndarray:
    """Ones, unless it raises."""
    found = np.asarray(doubts)
    for place, cause in enumerate(_DOUBTS):
        if (found[..., place] > _NEGLIGIBLE).any():
            raise refusal(cause)
    return np.ones(found.shape[:-1], found.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
@functools.partial(_compilation.jit, static=2)
def _first_derivatives(
    by: tuple[int, ...], enumerated: bool, batch: Batch, means: jax.Array
) -> tuple[list[jax.Array], jax.Array]:
    """Each query's derivatives by the leaves `by` of its numbers, and each doubt's weight."""
    program, run = batch.program, functools.partial(_run, by, enumerated, batch, means)
    if program.joint is None or not program.has_evidence:
        return run(program.given if program.joint is None else program.joint)
    (joint, doubts), (given, more) = run(program.joint), run(program.given)
    return [a - b for a, b in zip(joint, given, strict=True)], jnp.maximum(doubts, more)


@_first_derivatives.defjvp
def _second_derivatives(*_: object) -> Any:  # noqa: ANN401
    raise refusal("an answer has only first derivatives")


def _run(
    by: tuple[int, ...], enumerated: bool, batch: Batch, means: jax.Array, event: int
) -> tuple[list[jax.Array], jax.Array]:
    space, paths = batch.space, jax.tree.leaves_with_path(_numbers(batch))
    changed, parts, widths = {owner(paths[place][0]) for place in by}, [], []
    found = [strata.untruncated(space, event)] if enumerated else batch.strata(event)
    for place, stratum in enumerate(found):
        motion, stream = continuity.plan(space, stratum, changed), batch.stream(8 + place)
        chunks = exact.chunks(space)[0] if enumerated else -(-batch.draws // (CHUNK * len(found)))
        proposal = None if enumerated else cross_entropy.adapt(stream.stream(0), stratum)
        source = _states if enumerated else _draws
        chunk = Partial(functools.partial(_chunk, source, by, motion), space, stratum)
        parts.append(stream.map(chunk, proposal, means, chunks=chunks))
        thin = proposal is not None and motion.steps
        widths.append(mixture.least_variance(proposal) if thin else np.inf)  # type: ignore[arg-type]

    shifts = jnp.hstack([x.shift for x in parts])
    scales = [jnp.nan_to_num(jnp.exp(x.shift - shifts.max(axis=1, keepdims=True))) for x in parts]
    total = (jnp.hstack(scales) * jnp.hstack([x.weights for x in parts])).sum(1, keepdims=True)
    shares = [x / jnp.maximum(total, 1) for x in scales]
    added = [*map(_add, parts, shares, widths)]
    doubts, slopes, squares, sharp = jax.tree.map(lambda *x: sum(x), *added)
    few = ((squares == 0) | (squares > 1 / LEAST_ESS)) & (not enumerated)
    listed = (space.laws[x].marginal for x in changed if x in space.laws and space.laws[x].finite)
    empty = jnp.array([(x.log_masses == -jnp.inf).any() for x in listed], bool).any()  # type: ignore[union-attr]
    broken = ~jnp.isfinite(jnp.hstack([total, *(x.reshape(len(x), -1) for x in slopes)]))
    return slopes, jnp.column_stack([doubts.at[:, 3].add(empty), few, sharp, broken.any(axis=1)])


def _add(sums: _Sums, shares: jax.Array, variance: Array) -> tuple:
    """A stratum's doubts, slopes and squared weights; and whether its boundary is too sharp."""

    def add(x: jax.Array, power: int = 1) -> jax.Array:
        return jnp.einsum("qc,qc...->q...", shares**power, x)

    cut, rates = add(sums.boundary[:, :, 0]), add(sums.boundary[:, :, 1])
    unmeasured = rates**2 <= _LEAST_AT_BOUNDARY * add(sums.boundary[:, :, 2], 2)
    # Across a thin ridge, the derivatives of the weights are large and cancel.
    squares = add(sums.squares, 2)
    sharp = ((cut > _NEGLIGIBLE) & unmeasured).any(axis=1) | (variance < _LEAST_ON_RIDGE * squares)
    return add(sums.doubts), [*map(add, sums.slopes)], squares, sharp * 1.0


def _chunk(
    source: Any,  # noqa: ANN401
    by: tuple[int, ...],
    motion: Motion,
    space: Space,
    stratum: Stratum,
    key: jax.Array,
    constants: Constants,
    proposal: Mixture | None,
    mean: jax.Array,
    index: jax.Array,
) -> _Sums:
    drawn = source(motion, space, stratum, key, constants, proposal, index)
    units, hit, log_weights, log_ratios, doubts = drawn
    truncating = [place for place in motion.steps if not stratum.steps[place].solves]
    shift = jnp.where(hit, log_weights, -jnp.inf).max()
    weights = jnp.nan_to_num(jnp.exp(log_weights - shift), posinf=0)
    cuts = [_cut(units, log_ratios - shift, place).sum() for place in truncating]
    # A miss has no weight, but its derivative could be NaN, so a hit takes its place.
    rows = jnp.where(hit, jnp.arange(len(hit)), hit.argmax())
    units = jax.tree.map(lambda x: x[rows], units)
    leaves, form = jax.tree.flatten((constants, space))

    def total(chosen: list[jax.Array]) -> tuple[jax.Array, tuple]:
        own = dict(enumerate(leaves)) | dict(zip(by, chosen, strict=True))
        constants, space = jax.tree.unflatten(form, own.values())
        follow = functools.partial(surrogate.follow, space, stratum, motion, constants)
        terms, values, jumps, rates = jax.vmap(follow, axis_size=len(hit))(units)
        if space.program.joint is None:
            terms = values + jax.lax.stop_gradient(values - mean) * terms
        return (weights * hit) @ terms, (jumps & hit, (weights * hit) * rates.T)

    slopes, (jumps, rates) = jax.grad(total, has_aux=True)([leaves[place] for place in by])
    slopes = [jnp.where(hit.any(), x, 0) for x in slopes]
    doubts = jnp.stack(
        [(weights * (doubts[0] | jumps)).sum(), *((weights * hit * x).sum() for x in doubts[1:])]
    )
    rates = rates[np.array(truncating, int)]
    boundary = jnp.stack([jnp.array(cuts), rates.sum(axis=1), (rates**2).sum(axis=1)])
    return _Sums(shift, weights @ hit, weights**2 @ hit, doubts, slopes, boundary)


def _cut(units: ghk.Unit, log_ratios: jax.Array, place: int) -> jax.Array:
    """What each unit would weigh but for a step, where that step leaves under half its mass."""
    others = sum(x.log_mass for i, x in enumerate(units.steps) if i != place)
    weights = jnp.exp(jnp.fmin(log_ratios + others, 40))
    return jnp.where(units.steps[place].log_mass < -math.log(2), weights, 0)


def _states(
    motion: Motion,
    space: Space,
    stratum: Stratum,
    key: jax.Array,
    constants: Constants,
    _: None,
    index: jax.Array,
) -> tuple:
    size = exact.chunks(space)[1]
    states, outcome = index * size + jnp.arange(size), exact.outcomes(space, key, constants, index)
    log_masses = exact.log_masses(space, states)
    is_joint = stratum != strata.untruncated(space, space.program.given)
    hit = outcome.given & (log_masses > -jnp.inf) & ((outcome.value != 0) | (not is_joint))
    return ghk.Unit(exact.points(space, states), []), hit, log_masses, log_masses, [False] * 4


def _draws(
    motion: Motion,
    space: Space,
    stratum: Stratum,
    key: jax.Array,
    constants: Constants,
    proposal: Mixture | None,
    index: jax.Array,
) -> tuple:
    key, every = _arrays.fork(key, index), range(stratum.size)
    normals, log_ratios = cross_entropy.propose(stratum, key, proposal)
    if any(space.is_discrete(c) and space.coordinates[c].noise in motion.scored for c in every):
        # However rare a level is, its mass can have a large derivative. Half the draws seek those.
        share = jnp.full(CHUNK, 1 / sum(map(space.is_discrete, every)))
        even = levels.sample(space, every, _arrays.fork(key, 3), share)
        normals = jnp.where(np.arange(CHUNK)[:, None] % 2, even, normals)
        own = 0 if proposal is None else mixture.log_ratios(proposal, normals[:, stratum.adapted])
        log_ratios = math.log(2) - jnp.logaddexp(
            -own, -levels.log_ratios(space, every, normals, share)
        )
    units = ghk.units(space, stratum, _arrays.fork(key, 2), normals, constants)
    drawn = ghk.weigh(
        space, stratum, constants, *ghk.totals(space, stratum, constants, units, CHUNK)
    )

    steps = [(stratum.steps[place], units.steps[place]) for place in motion.steps]
    bounds = [
        stratum.term.index(x) for step, _ in steps if not step.solves for x in step.conditions
    ]
    unsolved = [(x.log_mass == -jnp.inf).any() for step, x in steps if step.solves]
    counts = (units.point[x] for x in motion.scored if x in space.opaque)
    constant = [((x == x[0]).mean(axis=0) > 0.99).any() for x in counts]
    doubts = (
        (drawn.violations[:, np.array(bounds, int)] > 0).any(axis=1),
        drawn.shared & motion.boundary,
    )
    others = (jnp.array(flags, bool).any() for flags in (unsolved, constant))
    log_weights = drawn.weighted.log_weight + log_ratios
    return units, drawn.weighted.hit, log_weights, log_ratios, [*doubts, *others]
