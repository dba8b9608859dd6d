"""Sums over weighted draws, a chunk at a time, so that memory does not grow with their number.

A chunk is summed relative to its own largest weight and mean value, so chunks can run in any order
and on any device. On the host they are added in float64.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from cfjax._arrays import Array, xp
from cfjax.inference.statistics.outcome import Outcome


class Weighted(NamedTuple):
    """A chunk of draws from any sampler. A field with a default may be one number for them all."""

    outcome: Outcome
    hit: Array
    log_weight: Array = 0.0  # if it is a hit
    error: Array = 0.0  # the relative error of the weight
    doubt: Array = 0.0  # the share of the exact evidence's solutions that may have been missed
    strange: Array = 0.0  # these two are what a trained proposal says of itself
    missed: Array = 0.0


class Tally(NamedTuple):
    """Sums of powers of the weight w and the target's deviation d, and of diagnostics."""

    shift: Array  # weights are in units of exp(shift)
    centre: Array  # of the deviations
    unit: Array  # of w·d
    log_broken: Array  # the largest log weight of a draw that was NaN
    culprit: Array  # and the node to blame
    w: Array
    w2: Array
    w4: Array
    wd: Array
    w2d: Array
    w2d2: Array
    w4d4: Array
    w_close: Array
    w_rounding: Array
    w_error: Array
    hits: Array
    nonzero: Array  # hits whose target is not 0
    doubt: Array
    strange: Array
    missed: Array


def count(draws: Weighted, used: Array, centred: bool) -> Array:
    """The fields of a `Tally`, for the first `used` draws. An event's deviations start from 0."""
    outcome, live = draws.outcome, xp.arange(len(draws.hit)) < used
    hit = draws.hit & live
    shift = xp.where(hit, draws.log_weight, -np.inf).max()
    w, value = xp.where(hit, xp.exp(draws.log_weight - shift), 0), xp.where(hit, outcome.value, 0)
    centre = (w / xp.maximum(w.sum(), 1) * value).sum() if centred else 0.0
    unit = abs(w * (value - centre)).max()
    wd = w * (value - centre) / xp.where(unit > 0, unit, 1)
    w2, wd2 = w * w, wd * wd
    extras = (xp.where(hit, w * x, 0) for x in (outcome.close, outcome.rounding, draws.error))
    reports = (live * x for x in (draws.doubt, draws.strange, draws.missed))
    terms = (w, w2, w2 * w2, wd, w * wd, wd2, wd2 * wd2, *extras, hit, value != 0, *reports)
    broken = xp.where(live & (outcome.culprit >= 0), xp.fmax(draws.log_weight, -1e30), -np.inf)
    head = [shift, centre, unit, broken.max(), outcome.culprit[broken.argmax()]]
    return xp.concatenate([xp.array(head, float), xp.array(terms, float).sum(axis=1)])


class Summary(NamedTuple):
    """What independent strata, with equally many draws, say together about each query."""

    log_mass: Array  # of the event that was drawn from
    mass_error: Array  # its relative standard error
    mean: Array  # of the target, within that event
    mean_error: Array
    deviation: Array  # the target's standard deviation, roughly
    ess: Array
    target_ess: Array  # of the hits where the target holds, if it is an event
    support: Array  # the number of draws that the weights' second moment rests on
    target_support: Array  # likewise for the target's variance
    close: Array  # these three are weighted means of the diagnostics
    rounding: Array
    error: Array
    doubt: Array
    hit_rate: Array
    target_rate: Array
    culprit: Array  # the node to blame, where NaN matters; or −1
    strange: Array  # the share of the draws for which a proposal found the event unfamiliar
    missed: Array  # the share of the mass that lies where no draw is expected


def _align(t: Tally) -> Tally:
    """Gives all of a query's chunks one shift, centre and unit. Queries are in the last axis."""
    shift = t.shift.max(axis=(0, 1))
    f = xp.exp(t.shift - xp.where(shift > -np.inf, shift, 0))
    centre = (f * t.w / xp.maximum((f * t.w).sum(axis=(0, 1)), 1) * t.centre).sum(axis=(0, 1))
    a, b = f * t.unit, f * (t.centre - centre)
    unit = xp.maximum(a, abs(b)).max(axis=(0, 1))
    a, b = (x / xp.where(unit > 0, unit, 1) for x in (a, b))
    linear = {name: f * getattr(t, name) for name in ("w", "w_close", "w_rounding", "w_error")}
    return t._replace(
        shift=shift,
        centre=centre,
        unit=unit,
        w2=f**2 * t.w2,
        w4=f**4 * t.w4,
        wd=a * t.wd + b * t.w,
        w2d=f * (a * t.w2d + b * t.w2),
        w2d2=a**2 * t.w2d2 + 2 * a * b * t.w2d + b**2 * t.w2,
        w4d4=a**4 * t.w4d4 + b**4 * t.w4,  # without its odd terms: it only counts draws
        **linear,
    )


def summarise(tallies: Sequence[Array], draws: int) -> Summary:
    """Adds up what `count` gave for each stratum, in arrays of shape (queries, chunks, fields).

    The mean is a ratio of sums over the same draws, so its error takes in their covariance.
    """
    t = _align(Tally(*xp.stack(tallies).transpose(3, 0, 2, 1)))
    each = Tally(*t[:5], *(x.sum(axis=1) for x in t[5:]))
    s, total = Tally(*t[:5], *(x.sum(axis=0) for x in each[5:])), float(draws * len(tallies))
    offset, draws = s.wd / s.w, float(draws)  # type: ignore[assignment]
    squares = s.w2d2 - 2 * offset * s.w2d + offset**2 * s.w2
    between = ((each.wd - offset * each.w) ** 2).sum(axis=0) / draws
    log_broken = t.log_broken.max(axis=(0, 1))
    culprit = xp.where(t.log_broken == log_broken, t.culprit, -1).max(axis=(0, 1))
    ratios = {
        "ess": s.w**2 / s.w2,
        "target_ess": s.wd**2 / s.w2d2,
        "support": s.w2**2 / s.w4,
        "target_support": s.w2d2**2 / s.w4d4,
        "close": s.w_close / s.w,
        "rounding": s.w_rounding / s.w,
        "error": s.w_error / s.w,
    }
    return Summary(
        log_mass=s.shift + xp.log(s.w / draws),
        mass_error=xp.sqrt(xp.maximum(s.w2 - (each.w**2).sum(axis=0) / draws, 0)) / s.w,
        mean=s.centre + s.unit * offset,
        mean_error=s.unit * xp.sqrt(xp.maximum(squares - between, 0)) / s.w,
        deviation=s.unit * xp.sqrt(xp.maximum(squares, 0) / s.w2),
        doubt=each.doubt.max(axis=0) / draws,
        hit_rate=s.hits / total,
        target_rate=s.nonzero / total,
        culprit=xp.where(log_broken > s.shift + xp.log(1e-4 * s.w / draws), culprit, -1).astype(
            int
        ),
        strange=s.strange / draws,
        missed=xp.minimum(s.missed / draws, 1),
        **jax.tree.map(xp.nan_to_num, ratios),
    )


def unseen(log_weights: Array, log_ceiling: Array, scouted: Array) -> Array:
    """Each scout's part of the mass that a proposal's draws are unlikely to have met.

    Args:
        log_weights: What the scouts would have weighed as draws of the proposal.
        log_ceiling: The root of the sum of the draws' squared weights. No draw weighed more.
        scouted: The scouts' own log weights, less the log mass that the draws found.
    """
    return xp.where(log_weights > log_ceiling, xp.exp(scouted), 0)
