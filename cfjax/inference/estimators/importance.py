"""Importance sampling. With no trained proposal: truncate, adapt what is upstream, draw afresh."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from cfjax import _arrays
from cfjax._arrays import Array, xp
from cfjax.inference import budget
from cfjax.inference.batching.batch import CHUNK, Batch
from cfjax.inference.estimators import cross_entropy, learned, missed_modes, mixture
from cfjax.inference.estimators.learned import Trained
from cfjax.inference.statistics import diagnostics, moments, reasons
from cfjax.inference.statistics.diagnostics import Answers
from cfjax.inference.statistics.moments import Summary, Weighted
from cfjax.inference.truncation import ghk, pivots, strata
from cfjax.inference.truncation.strata import Stratum
from cfjax.scm.structure import Values

_RARE = 0.05  # an event less likely than this under the evidence gets draws of its own


class _Run(NamedTuple):
    summary: Summary
    proposals: missed_modes.Proposals
    plain_draws: float  # the draws of each stratum that came from the truncated prior
    reason: Array  # why a stratum cannot be trusted

    def flag(self, answers: Answers) -> Answers:
        """An unfamiliar event is the cause of whatever else went wrong, so that reason prevails."""
        prevails = (self.reason == reasons.UNFAMILIAR) | (answers.reason == 0)
        return answers._replace(reason=xp.where(prevails, self.reason, answers.reason))


def answer(batch: Batch, trained: Trained | None = None) -> Answers:
    """Draws from the evidence, and then from the event too if that is rare among those draws."""
    program, method = batch.program, "learned" if batch.boxes else "importance"
    if program.joint is not None and not program.has_evidence:
        joint = _run(batch.stream(1), program.joint, trained)
        return joint.flag(diagnostics.mass(method, program, joint.summary, None, joint.plain_draws))

    given = _run(batch.stream(0), program.given, trained)
    if program.joint is None:
        scouts = given.proposals or [(x, None) for x in batch.strata(program.given)]
        missed = missed_modes.missed_mean(batch.stream(2), scouts, given.summary)
        return given.flag(diagnostics.mean(method, program, given.summary, missed))
    shares = diagnostics.share(method, program, given.summary)
    ratio = functools.partial(_ratio, trained, program.joint)
    return given.flag(batch.update(shares.value < _RARE, shares, ratio, given.summary, shares))


def posterior(batch: Batch) -> tuple[Answers, Iterator[tuple[Weighted, Values]]]:
    """For one query on the host: a verdict on its evidence's sampler, and endless draws."""
    run = _run(batch.stream(0), batch.program.given, None)
    constants = [x[0] for x in batch.constants]

    def draw(key: Array, stratum: Stratum, proposal: mixture.Mixture | None) -> tuple:
        normals, log_ratios = cross_entropy.propose(
            stratum, key, jax.tree.map(lambda x: x[0], proposal)
        )
        found = ghk.draw(batch.space, stratum, _arrays.fork(key, 2), normals, constants)
        weighted = found.weighted._replace(log_weight=found.weighted.log_weight + log_ratios)
        return weighted, found.noise

    def draws() -> Iterator[tuple[Weighted, Values]]:
        for number in itertools.count(1):
            keys = (batch.stream(number).stream(x).keys[0] for x in range(len(run.proposals)))
            parts = [draw(key, *own) for key, own in zip(keys, run.proposals, strict=True)]
            budget.count(len(parts) * CHUNK)
            yield jax.tree.map(lambda *x: np.concatenate(x) if np.ndim(x[0]) else x[0], *parts)

    return run.flag(diagnostics.evidence("importance", batch.program, run.summary)), draws()


def _ratio(
    trained: Trained | None, event: int, batch: Batch, given: Summary, shares: Answers
) -> Answers:
    joint = _run(batch.stream(1), event, trained)
    method = "learned" if event in batch.boxes else "importance"
    found = joint.flag(
        diagnostics.mass(method, batch.program, joint.summary, given, joint.plain_draws)
    )
    comparable = (shares.ess >= reasons.LEAST_ESS) | (found.value > _RARE)
    apart = abs(found.value - shares.value) > 5 * xp.hypot(found.stderr, shares.stderr)
    return found.flag(comparable & apart, reasons.DISAGREEMENT)


def _run(batch: Batch, event: int, trained: Trained | None) -> _Run:
    """Draws from an event. No draw that shaped the proposal is counted, so there is no bias."""
    if trained and event in batch.boxes:
        summary, familiar = learned.summarise(trained, batch, event)
        return _Run(summary, [], 1, xp.where(familiar, 0, reasons.UNFAMILIAR))

    found = batch.strata(event)
    draws = -(-batch.draws // len(found))
    streams = [batch.stream(place) for place in range(len(found))]
    proposals, tallies = zip(*map(functools.partial(sample, draws), streams, found), strict=True)
    summary, reason, missed = moments.summarise(tallies, draws), xp.zeros(len(batch), int), 0.0
    for stream, stratum, proposal, tally in zip(streams, found, proposals, tallies, strict=True):
        missed += missed_modes.missed_mass(stream.stream(2), stratum, proposal, draws, summary)
        own = moments.summarise([tally], draws) if len(found) > 1 else summary
        matters = own.log_mass > summary.log_mass + math.log(1e-6)
        if proposal is not None:
            reason = xp.where(matters & ~mixture.is_done(proposal), reasons.UNSETTLED, reason)
        if len(found) > 1:
            reason = xp.where(matters & (own.ess < reasons.LEAST_ESS), reasons.FEW_IN_PART, reason)
        if len(stratum.terms) > 1 and len(stratum.pivots.choices) == 1:
            unmet = own.hit_rate == 0
            unmet = batch.update(unmet, unmet, functools.partial(_is_possible, stratum))
            reason = xp.where(unmet, reasons.UNMET, reason)
        if stratum.pivots.guessed and stratum.choice == stratum.pivots.choices[0]:
            reached = batch.map(Partial(pivots.reach_all, batch.space, stratum.pivots))
            reason = xp.where(reached, reason, reasons.ROOTS)
    parts = list(zip(found, proposals, strict=True))
    return _Run(summary._replace(missed=missed), parts, draws * mixture.PRIOR_SHARE, reason)


def sample(draws: int, batch: Batch, stratum: Stratum) -> tuple[mixture.Mixture | None, Array]:
    """Adapts a mixture to a stratum, and tallies fresh draws from it."""
    proposal = cross_entropy.adapt(batch.stream(0), stratum)
    sampler = Partial(cross_entropy.sample, batch.space, stratum)
    return proposal, batch.stream(1).tally(sampler, proposal, draws=draws)


def _is_possible(stratum: Stratum, batch: Batch) -> Array:
    return ~batch.map(Partial(strata.is_empty, batch.space, stratum))
