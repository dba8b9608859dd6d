"""Turns sums over draws into answers, and decides which of them are reliable."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from cfjax._arrays import Array, xp
from cfjax.inference.statistics import reasons
from cfjax.inference.statistics.estimate import METHODS, Z95
from cfjax.inference.statistics.moments import Summary
from cfjax.inference.statistics.outcome import CLOSE
from cfjax.inference.statistics.reasons import LEAST_ESS
from cfjax.scm.program import Program

_LEAST_SUPPORT = 15  # draws that a variance must rest on
_MOST_ROUNDING = 0.01
MOST_MISSED = 0.01


class Answers(NamedTuple):
    """An entry for each query of a batch. The reason is 0 where the answer is reliable."""

    value: Array
    log_value: Array
    stderr: Array
    ess: Array
    hit_rate: Array
    method: Array
    reason: Array

    @classmethod
    def of(cls, method: str, value: Array, stderr: Array, ess: Array, hit_rate: Array) -> "Answers":
        """Answers that are reliable until they are flagged."""
        numbers = (xp.asarray(x, float) for x in (value, xp.log(value), stderr, ess, hit_rate))
        return cls(*numbers, *(xp.full(len(value), x, int) for x in (METHODS.index(method), 0)))

    @classmethod
    def blank(cls, count: int) -> "Answers":
        """Room for some answers."""
        return cls.of("exact", *xp.zeros((4, count)))

    @classmethod
    def unanswered(cls, method: str, count: int) -> "Answers":
        """For queries that there was no time to start."""
        return cls.of(method, *np.zeros((4, count))).fail(np.ones(count, bool), reasons.BUDGET)

    def stop(self) -> "Answers":
        """Time has run out, which is the cause of whatever more draws would mend."""
        mendable = np.isin(self.reason, (0, *reasons.FOR_WANT_OF_DRAWS))
        return self._replace(reason=np.where(mendable, reasons.BUDGET, self.reason))

    def flag(self, where: Array, reason: Array) -> "Answers":
        """An earlier reason stands."""
        return self._replace(reason=xp.where(where & (self.reason == 0), reason, self.reason))

    def fail(self, where: Array, reason: Array) -> "Answers":
        """These queries have no answer at all."""
        blank = {x: xp.where(where, np.nan, getattr(self, x)) for x in self._fields[:3]}
        return self._replace(reason=xp.where(where, reason, self.reason), **blank)

    def fail_on_nan(self, program: Program, culprits: Array) -> "Answers":
        return self.fail(culprits >= 0, xp.asarray(reasons.blame(program))[culprits])


def _float() -> np.finfo:
    """`finfo(float)` alone is double precision's, whatever JAX computes in."""
    return jnp.finfo(jnp.result_type(float))


def _check(answers: Answers, s: Summary, rounding: Array) -> Answers:
    """The checks on the weights, which every sampled answer needs."""
    return (
        answers.flag(s.doubt > 1e-3, reasons.ROOTS)
        .flag(rounding > _MOST_ROUNDING, reasons.ROUNDING[_float().bits])
        .flag(s.ess < LEAST_ESS, reasons.FEW)
        .flag(s.missed > MOST_MISSED, reasons.PIECES)
        .flag(s.support < _LEAST_SUPPORT, reasons.HEAVY_WEIGHTS)
    )


def _no_hits(answers: Answers, where: Array, draws: Array) -> Answers:
    """Seeing nothing in n plain draws rules out, at 97.5%, any probability above 3.7 / n."""
    return answers._replace(
        reason=xp.where(where, reasons.NO_HITS, answers.reason),
        stderr=xp.where(where, xp.minimum(3.7 / draws, 1) / Z95, answers.stderr),
    )


def share(method: str, program: Program, s: Summary) -> Answers:
    """The probability of an event, among draws from the evidence."""
    # A draw in n may behave in a way that none of n has shown, and a sampler has finite bits.
    unseen = xp.hypot(s.mean / s.ess, float(_float().eps))
    slips = s.close / CLOSE
    bias = slips + s.error * s.deviation + s.missed
    stderr = xp.sqrt(s.mean_error**2 + unseen**2 + bias**2)
    answers = Answers.of(method, xp.minimum(s.mean, 1), stderr, s.target_ess, s.target_rate)
    answers = _check(answers, s, s.error + slips / xp.maximum(s.mean, s.close / 2))
    answers = answers.flag(s.target_ess < LEAST_ESS, reasons.FEW)
    answers = answers.flag(s.target_support < _LEAST_SUPPORT, reasons.HEAVY_WEIGHTS)
    return _checked_evidence(_no_hits(answers, s.target_rate == 0, s.ess), method, program, s)


def mean(method: str, program: Program, s: Summary, missed: Array) -> Answers:
    """The mean of a quantity, among draws from the evidence. Rarer units add about `missed`."""
    rounding = xp.hypot(s.rounding, float(_float().eps) * s.mean)
    bias = (s.close / CLOSE + s.error + s.missed) * s.deviation
    stderr = xp.hypot(xp.hypot(s.mean_error, rounding), bias)
    answers = Answers.of(method, s.mean, xp.hypot(stderr, missed), s.ess, s.hit_rate)
    varies = ~(s.deviation <= 4 * rounding)  # NaN is an overflow
    answers = _check(answers, s, s.error + s.close / CLOSE)
    answers = answers.flag(varies & (s.target_support < _LEAST_SUPPORT), reasons.HEAVY_VALUES)
    return _checked_evidence(answers.flag(missed > stderr, reasons.RARE_VALUES), method, program, s)


def evidence(method: str, program: Program, s: Summary) -> Answers:
    """No number, but whether draws from the evidence can be trusted."""
    answers = Answers.of(method, *[0 * s.ess] * 4)
    return _checked_evidence(_check(answers, s, s.error), method, program, s)


def _checked_evidence(answers: Answers, method: str, program: Program, s: Summary) -> Answers:
    reason = reasons.REJECTED if method == "rejection" else reasons.UNREACHED
    return answers.fail(s.hit_rate == 0, reason).fail_on_nan(program, s.culprit)


def mass(
    method: str, program: Program, joint: Summary, given: Summary | None, plain_draws: float
) -> Answers:
    """The mass of the event and the evidence, as a share of the evidence's.

    The draws from the evidence give only its mass outside the event, since they may all but miss
    the event. The two masses come from independent draws, so they have no covariance.
    """
    log_value, variance, runs = joint.log_mass, 0.0, [joint]
    if given is not None:
        log_value = -xp.logaddexp(0, given.log_mass + xp.log1p(-given.mean) - log_value)
        variance, runs = (given.mean_error / (1 - given.mean)) ** 2, [joint, given]
    eps = float(_float().eps)
    roundings = [s.close / CLOSE + s.error + eps * (2 + abs(s.log_mass)) for s in runs]
    for s, rounding in zip(runs, roundings, strict=True):
        variance += s.mass_error**2 + s.ess**-2 + (rounding + s.missed) ** 2
    value = xp.exp(log_value := xp.minimum(log_value, 0))
    stderr = value * xp.sqrt(variance) * (1 if given is None else 1 - value)
    answers = Answers.of(method, value, stderr, joint.ess, joint.hit_rate)
    for s, rounding in zip(runs, roundings, strict=True):
        answers = _check(answers, s, rounding)
    answers = _no_hits(answers, joint.hit_rate == 0, plain_draws if given is None else given.ess)
    return answers._replace(log_value=log_value).fail_on_nan(program, joint.culprit)
