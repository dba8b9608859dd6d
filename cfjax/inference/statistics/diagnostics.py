"""Turns sums over draws into answers, and decides which of them are reliable."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from scipy.special import log_expit

from cfjax.inference.statistics.estimate import Z95
from cfjax.inference.statistics.moments import Summary
from cfjax.inference.statistics.outcome import CLOSE, blame
from cfjax.scm.program import Program

LEAST_ESS = 50
_LEAST_SUPPORT = 15  # draws that a variance must rest on
_MOST_ROUNDING = 0.01
MOST_MISSED = 0.01
_FEW = f"too few hits: they are worth under {LEAST_ESS} draws"
_HEAVY = "heavy-tailed weights: a few draws carry the variance"


@dataclasses.dataclass
class Answers:
    """An entry for each query of a batch. The reason is empty where the answer is reliable."""

    value: np.ndarray
    log_value: np.ndarray
    stderr: np.ndarray
    ess: np.ndarray
    hit_rate: np.ndarray
    method: np.ndarray
    reason: np.ndarray

    @classmethod
    def of(
        cls,
        method: str,
        value: np.ndarray,
        stderr: np.ndarray,
        ess: np.ndarray,
        hit_rate: np.ndarray,
    ) -> "Answers":
        """Answers that are reliable until they are flagged."""
        numbers = (np.array(x, float) for x in (value, np.log(value), stderr, ess, hit_rate))
        return cls(*numbers, *(np.full(len(value), x, object) for x in (method, "")))

    def flag(self, where: np.ndarray, reason: str | np.ndarray) -> None:
        """An earlier reason stands."""
        self.reason = np.where(where & (self.reason == ""), reason, self.reason)

    def fail(self, where: np.ndarray, reason: str | np.ndarray) -> None:
        """These queries have no answer at all."""
        self.reason = np.where(where, reason, self.reason)
        self.value[where] = self.log_value[where] = self.stderr[where] = np.nan

    def fail_on_nan(self, program: Program, culprits: np.ndarray) -> None:
        for culprit in np.unique(culprits[culprits >= 0]):
            self.fail(culprits == culprit, blame(program, culprit))

    def put(self, rows: np.ndarray, other: "Answers") -> None:
        """Replaces some answers with the first of `other`."""
        for name, array in vars(self).items():
            array[rows] = getattr(other, name)[: len(rows)]


def _eps() -> float:
    """`finfo(float)` alone is double precision's, whatever JAX computes in."""
    return float(jnp.finfo(jnp.result_type(float)).eps)


def _check(answers: Answers, s: Summary, rounding: np.ndarray) -> None:
    """The checks on the weights, which every sampled answer needs."""
    answers.flag(
        s.doubt > 1e-3, "the exact evidence may have solutions that were not found: use near"
    )
    answers.flag(
        rounding > _MOST_ROUNDING,
        f"the event is too thin or too far out for {jnp.result_type(float)}: widen it, "
        "recentre the variable, or set jax_enable_x64",
    )
    answers.flag(s.ess < LEAST_ESS, _FEW)
    answers.flag(
        np.greater(s.missed, MOST_MISSED),
        "the event has pieces that the draws missed: write it as a union of its pieces",
    )
    answers.flag(s.support < _LEAST_SUPPORT, _HEAVY)


def _no_hits(answers: Answers, where: np.ndarray, draws: np.ndarray | float) -> None:
    """Seeing nothing in n plain draws rules out, at 97.5%, any probability above 3.7 / n."""
    answers.reason[where] = "no draw hit the event, so this is only an upper bound"
    answers.stderr = np.where(where, np.minimum(3.7 / draws, 1) / Z95, answers.stderr)


def share(method: str, program: Program, s: Summary) -> Answers:
    """The probability of an event, among draws from the evidence."""
    # A draw in n may behave in a way that none of n has shown, and a sampler has finite bits.
    unseen = np.hypot(s.mean / s.ess, _eps())
    slips = s.close / CLOSE
    bias = slips + s.error * s.deviation + s.missed
    stderr = np.sqrt(s.mean_error**2 + unseen**2 + bias**2)
    answers = Answers.of(method, np.minimum(s.mean, 1), stderr, s.target_ess, s.target_rate)
    _check(answers, s, s.error + slips / np.maximum(s.mean, s.close / 2))
    answers.flag(s.target_ess < LEAST_ESS, _FEW)
    answers.flag(s.target_support < _LEAST_SUPPORT, _HEAVY)
    _no_hits(answers, s.target_rate == 0, s.ess)
    return _checked_evidence(answers, method, program, s)


def mean(method: str, program: Program, s: Summary, missed: np.ndarray) -> Answers:
    """The mean of a quantity, among draws from the evidence. Rarer units add about `missed`."""
    rounding = np.hypot(s.rounding, _eps() * s.mean)
    bias = (s.close / CLOSE + s.error + s.missed) * s.deviation
    stderr = np.sqrt(s.mean_error**2 + rounding**2 + bias**2)
    answers = Answers.of(method, s.mean, np.hypot(stderr, missed), s.ess, s.hit_rate)
    _check(answers, s, s.error + s.close / CLOSE)
    answers.flag(
        ~(s.deviation <= 4 * rounding) & (s.target_support < _LEAST_SUPPORT),  # NaN is an overflow
        "a few draws carry the variance: the quantity is heavy-tailed or rarely changes",
    )
    answers.flag(
        missed > stderr,
        "units too rare to be drawn have values that matter: condition on them, and on the rest",
    )
    return _checked_evidence(answers, method, program, s)


def _checked_evidence(answers: Answers, method: str, program: Program, s: Summary) -> Answers:
    advice = "try importance sampling" if method == "rejection" else "a search found no such unit"
    answers.fail(s.hit_rate == 0, f"the evidence is impossible, or too rare to find: {advice}")
    answers.fail_on_nan(program, s.culprit)
    return answers


def mass(
    method: str, program: Program, joint: Summary, given: Summary | None, plain_draws: float
) -> Answers:
    """The mass of the event and the evidence, as a share of the evidence's.

    The draws from the evidence give only its mass outside the event, since they may all but miss
    the event. The two masses come from independent draws, so they have no covariance.
    """
    log_value, variance = joint.log_mass, np.zeros(len(joint.ess))
    if given is not None:
        log_value = log_expit(log_value - given.log_mass - np.log1p(-given.mean))
        variance += (given.mean_error / (1 - given.mean)) ** 2
    eps, roundings = _eps(), []
    runs = [joint] if given is None else [joint, given]
    for s in runs:
        roundings.append(s.close / CLOSE + s.error + eps * (2 + abs(s.log_mass)))
        variance += s.mass_error**2 + s.ess**-2 + (roundings[-1] + s.missed) ** 2
    log_value = np.minimum(log_value, 0)
    value = np.exp(log_value)
    stderr = value * np.sqrt(variance) * (1 if given is None else 1 - value)
    answers = Answers.of(method, value, stderr, joint.ess, joint.hit_rate)
    answers.log_value = log_value
    for s, rounding in zip(runs, roundings, strict=True):
        _check(answers, s, rounding)
    _no_hits(answers, joint.hit_rate == 0, plain_draws if given is None else given.ess)
    answers.fail_on_nan(program, joint.culprit)
    return answers
