"""Sums over weighted draws, a chunk at a time, so that memory does not grow with their number.

A chunk is summed on the device, relative to its largest weight. Chunks are added in float64.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cfjax import _devices
from cfjax.inference.statistics.outcome import Outcome


class Sums(NamedTuple):
    """Sums of powers of the weight w and the target's deviation d, and of diagnostics."""

    w: np.ndarray
    w2: np.ndarray
    w4: np.ndarray
    wd: np.ndarray
    w2d: np.ndarray
    w2d2: np.ndarray
    w4d4: np.ndarray
    w_close: np.ndarray
    w_rounding: np.ndarray
    w_error: np.ndarray
    hits: np.ndarray
    nonzero: np.ndarray  # hits whose target is not 0
    doubt: np.ndarray
    strange: np.ndarray  # these two are what a trained proposal says of itself, for each draw
    missed: np.ndarray


_POWERS = np.array([1, 2, 4, 1, 2, 2, 4, 1, 1, 1, 0, 0, 0, 0, 0])[:, None]


class Tally(NamedTuple):
    """The last axis is over queries."""

    sums: np.ndarray  # the fields of `Sums`, with weights in units of exp(shift)
    shift: np.ndarray
    origin: np.ndarray  # the centre and unit of deviations; NaN until the first hit
    log_broken: np.ndarray  # the largest log weight of a draw that was NaN
    culprit: np.ndarray  # and the node to blame


def count(
    outcome: Outcome,
    hit: jax.Array,
    log_weights: jax.Array,
    used: int,
    origin: jax.Array,
    error: jax.Array | float = 0.0,
    doubt: jax.Array | float = 0.0,
    strange: jax.Array | float = 0.0,
    missed: jax.Array | float = 0.0,
) -> Tally:
    """Tallies the first `used` draws of one query's chunk."""
    live = jnp.arange(len(hit)) < used
    hit &= live
    shift = jnp.where(hit, log_weights, -jnp.inf).max()
    w, value = jnp.where(hit, jnp.exp(log_weights - shift), 0), jnp.where(hit, outcome.value, 0)

    def locate() -> jax.Array:
        centre = (w / w.sum()) @ value
        gaps = jnp.where(hit, abs(value - centre), 0)
        unit = jnp.maximum((w / w.sum()) @ gaps, 1e-6 * gaps.max())  # or a later draw overflows
        return jnp.stack([centre, jnp.where(unit > 0, unit, 1)])

    origin = jnp.where(jnp.isnan(origin[0]), locate(), origin)
    wd = jnp.where(hit, w * ((value - origin[0]) / origin[1]), 0)
    extras = (jnp.where(hit, w * x, 0) for x in (outcome.close, outcome.rounding, error))
    terms = (w, w**2, w**4, wd, w * wd, wd**2, wd**4, *extras, hit, value != 0, live * doubt)
    broken = jnp.where(live & (outcome.culprit >= 0), jnp.fmax(log_weights, -1e30), -jnp.inf)
    sums = jnp.stack([term.sum(dtype=float) for term in terms] + [used * strange, used * missed])
    return Tally(sums, shift, origin, broken.max(), outcome.culprit[broken.argmax()])  # type: ignore[arg-type]


def _rescale(tally: Tally, shift: np.ndarray) -> np.ndarray:
    factor = np.exp(tally.shift - np.where(shift > -np.inf, shift, 0))
    return tally.sums * factor**_POWERS


def accumulate(
    chunk: Callable[[int, int, np.ndarray], Tally], draws: int, size: int, origin: np.ndarray
) -> Tally:
    """Adds up `chunk(index, used, origin)` until there are `draws` draws.

    A chunk's draws depend on its index alone, so any number of devices give the same total.
    """
    left, totals = range(-(-draws // size)), list[Tally]()

    def tallies(indices: range) -> Iterator[Tally]:
        lanes = _devices.count() if len(indices) > 1 else 1
        for start in range(0, len(indices), lanes):
            index = np.array(indices[start : start + lanes])
            used = np.minimum(size, draws - size * index)
            if lanes == 1:
                yield _in_float64(chunk(int(index[0]), int(used[0]), origin))
                continue
            padded = _devices.spread((np.resize(index, lanes), np.resize(used, lanes)))
            found = _in_float64(jax.vmap(chunk, (0, 0, None))(*padded, origin))  # type: ignore[arg-type]
            yield from (Tally(*(x[lane] for x in found)) for lane in range(len(index)))

    def add(*shares: range) -> list[Tally]:
        parts = _devices.divide(lambda x: functools.reduce(_add, tallies(x)), shares)
        return [functools.reduce(_add, totals + parts)]

    while left and np.isnan(origin).any():  # later chunks need the origin that a first hit sets
        totals, left = add(left[:1]), left[1:]
        origin = totals[0].origin
    shares = min(_devices.processes(), len(left))
    return add(*(left[place::shares] for place in range(shares)))[0]


def _in_float64(tally: Tally) -> Tally:
    return Tally(*(np.asarray(x, np.float64) for x in tally))


def _add(old: Tally, new: Tally) -> Tally:
    shift = np.maximum(old.shift, new.shift)
    return Tally(
        _rescale(old, shift) + _rescale(new, shift),
        shift,
        new.origin,
        np.maximum(old.log_broken, new.log_broken),
        np.where(old.log_broken >= new.log_broken, old.culprit, new.culprit),
    )


class Summary(NamedTuple):
    """What independent strata, with equally many draws, say together about each query."""

    log_mass: np.ndarray  # of the event that was drawn from
    mass_error: np.ndarray  # its relative standard error
    mean: np.ndarray  # of the target, within that event
    mean_error: np.ndarray
    deviation: np.ndarray  # the target's standard deviation, roughly
    ess: np.ndarray
    target_ess: np.ndarray  # of the hits where the target holds, if it is an event
    support: np.ndarray  # the number of draws that the weights' second moment rests on
    target_support: np.ndarray  # likewise for the target's variance
    close: np.ndarray  # these three are weighted means of the diagnostics
    rounding: np.ndarray
    error: np.ndarray
    doubt: np.ndarray
    hit_rate: np.ndarray
    target_rate: np.ndarray
    culprit: np.ndarray  # the node to blame, where NaN matters; or −1
    strange: np.ndarray  # the share of the draws for which a proposal found the event unfamiliar
    missed: np.ndarray | float  # the share of the mass that lies where no draw is expected


def summarise(tallies: Sequence[Tally], draws: int) -> Summary:
    """The mean is a ratio of sums over the same draws, so its error takes in their covariance."""
    shift = np.max([tally.shift for tally in tallies], axis=0)
    each = Sums(*np.stack([_rescale(tally, shift) for tally in tallies], axis=1))
    s, (centre, unit) = Sums(*np.sum(each, axis=1)), tallies[-1].origin
    with np.errstate(divide="ignore", invalid="ignore"):
        offset = s.wd / s.w
        squares = s.w2d2 - 2 * offset * s.w2d + offset**2 * s.w2
        between = ((each.wd - offset * each.w) ** 2).sum(axis=0) / draws
        mean_error = unit * np.sqrt(np.maximum(squares - between, 0)) / s.w
        worst = np.argmax([tally.log_broken for tally in tallies], axis=0)
        log_broken, culprit = np.array([t[3:] for t in tallies])[worst, :, np.arange(len(worst))].T
        matters = log_broken > shift + np.log(1e-4 * s.w / draws)
        return Summary(
            log_mass=shift + np.log(s.w / draws),
            mass_error=np.sqrt(np.maximum(s.w2 - (each.w**2).sum(axis=0) / draws, 0)) / s.w,
            mean=centre + unit * offset,
            mean_error=mean_error,
            deviation=unit * np.sqrt(np.maximum(squares, 0) / s.w2),
            ess=np.nan_to_num(s.w**2 / s.w2),
            target_ess=np.nan_to_num(s.wd**2 / s.w2d2),
            support=np.nan_to_num(s.w2**2 / s.w4),
            target_support=np.nan_to_num(s.w2d2**2 / s.w4d4),
            close=np.nan_to_num(s.w_close / s.w),
            rounding=np.nan_to_num(s.w_rounding / s.w),
            error=np.nan_to_num(s.w_error / s.w),
            doubt=each.doubt.max(axis=0) / draws,
            hit_rate=s.hits / (draws * len(tallies)),
            target_rate=s.nonzero / (draws * len(tallies)),
            culprit=np.where(matters, culprit, -1).astype(int),
            strange=s.strange / draws,
            missed=np.minimum(s.missed / draws, 1),
        )
