"""Importance sampling. With no trained proposal: truncate, adapt what is upstream, draw afresh."""

import functools
from typing import NamedTuple

import jax
import numpy as np

from cfjax.inference.batching.batch import Batch
from cfjax.inference.estimators import cross_entropy, learned, missed_modes, mixture
from cfjax.inference.estimators.cross_entropy import CHUNK, ROUNDS, Adapted
from cfjax.inference.estimators.learned import UNFAMILIAR, Proposal
from cfjax.inference.noise.space import Space
from cfjax.inference.statistics import diagnostics, moments
from cfjax.inference.statistics.diagnostics import Answers
from cfjax.inference.statistics.moments import Summary, Tally
from cfjax.inference.truncation import strata
from cfjax.inference.truncation.ghk import Draw

_RARE = 0.05  # an event less likely than this under the evidence gets draws of its own


class _Run(NamedTuple):
    summary: Summary
    proposals: list[Adapted]
    plain_draws: float  # the draws of each stratum that came from the truncated prior
    reason: np.ndarray  # why a stratum cannot be trusted

    def flag(self, answers: Answers) -> Answers:
        """An unfamiliar event is the cause of whatever else went wrong, so that reason prevails."""
        answers.reason[self.reason == UNFAMILIAR] = ""
        answers.flag(self.reason != "", self.reason)
        return answers


def answer(batch: Batch, draws: int, proposal: Proposal | None = None) -> Answers:
    """Draws from the evidence, and then from the event too if that is rare among those draws."""
    program, method = batch.program, "learned" if batch.boxes else "importance"

    def run(stream: int, event: int) -> _Run:
        if proposal is None or event not in batch.boxes:
            return _run(batch.stream(stream), event, draws)
        summary, familiar = learned.summarise(proposal, batch.stream(stream), event, draws)
        return _Run(summary, [], 1, np.where(familiar, "", UNFAMILIAR))

    if program.joint is not None and not program.has_evidence:
        joint = run(1, program.joint)
        return joint.flag(diagnostics.mass(method, program, joint.summary, None, joint.plain_draws))

    given = run(0, program.given)
    if program.joint is None:
        scouts = given.proposals or cross_entropy.unadapted(batch.stream(2), program.given)
        missed = missed_modes.missed_mean(scouts, given.summary)
        answers = diagnostics.mean(method, program, given.summary, missed)
    else:
        answers = diagnostics.share(method, program, given.summary)
    if program.joint is not None and (rare := answers.value < _RARE).any():
        joint = run(1, program.joint)
        method = method if program.joint in batch.boxes else "importance"
        ratios = diagnostics.mass(method, program, joint.summary, given.summary, joint.plain_draws)
        joint.flag(ratios).flag(
            ((answers.ess >= diagnostics.LEAST_ESS) | (ratios.value > _RARE))
            & (abs(ratios.value - answers.value) > 5 * np.hypot(ratios.stderr, answers.stderr)),
            "draws from the evidence and draws from the event disagree",
        )
        answers.put(np.flatnonzero(rare), Answers(*(x[rare] for x in vars(ratios).values())))
    return given.flag(answers)


def _run(batch: Batch, event: int, draws: int) -> _Run:
    """Draws from an event. No draw that shaped the proposal is counted, so there is no bias."""
    found = strata.split(Space(batch.program), event, batch.constants)
    draws, origin = -(-draws // len(found)), batch.origin()
    proposals, tallies = [], []
    for place, stratum in enumerate(found):
        proposals.append(cross_entropy.adapt(stratum, batch.stream(place)))
        chunk = functools.partial(count, proposals[-1])
        tallies.append(moments.accumulate(chunk, draws, CHUNK, origin))
        origin = tallies[-1].origin
    summary = moments.summarise(tallies, draws)
    missed = sum(missed_modes.missed_mass(x, draws, summary) for x in proposals)

    reason = np.full(len(batch.keys), "", object)
    for part, part_tally in zip(proposals, tallies, strict=True):
        own, stratum = moments.summarise([part_tally], draws), part.stratum
        matters = own.log_mass > summary.log_mass + np.log(1e-6)
        reason[matters & ~part.settled] = "the search for the event did not settle"
        if len(found) > 1:
            scarce = matters & (own.ess < diagnostics.LEAST_ESS)
            reason[scarce] = "too few hits in one part of the event"
        unmet = own.hit_rate == 0
        if len(stratum.terms) > 1 and len(stratum.pivots.choices) == 1 and unmet.any():
            unmet &= ~np.asarray(strata.is_empty(stratum, batch.constants))
            reason[unmet] = "no draw met one alternative of the union: drop it if it is impossible"
    return _Run(summary._replace(missed=missed), proposals, draws * mixture.PRIOR_SHARE, reason)


def count(used: Adapted, index: int, live: int, origin: np.ndarray) -> Tally:
    """Tallies a chunk that played no part in the adaptation."""
    _, log_ratios, units = used.draw(ROUNDS + 1 + index)
    return _count(units, log_ratios, live, origin)


@jax.jit
def _count(units: Draw, log_ratios: jax.Array, live: int, origin: jax.Array) -> Tally:
    def one(x: Draw, log_ratios: jax.Array, origin: jax.Array) -> Tally:
        log_weights = x.log_weight + log_ratios
        return moments.count(x.outcome, x.hit, log_weights, live, origin, x.error, x.doubt)

    return jax.vmap(one, (0, 0, -1), -1)(units, log_ratios, origin)
