"""Importance sampling with no training: truncate, adapt what is upstream, and draw afresh."""

import functools
from typing import NamedTuple

import jax
import numpy as np

from cfjax.inference import blind_spots, mixture, proposal, strata, tally, verdict
from cfjax.inference.batch import Batch
from cfjax.inference.proposal import CHUNK, ROUNDS, Proposal
from cfjax.inference.space import Space
from cfjax.inference.tally import Summary, Tally
from cfjax.inference.truncation import Draw
from cfjax.inference.verdict import Answers

_RARE = 0.05  # an event less likely than this under the evidence gets draws of its own


class _Run(NamedTuple):
    summary: Summary
    proposals: list[Proposal]
    plain_draws: float  # the draws of each stratum that came from the truncated prior
    reason: np.ndarray  # why a stratum cannot be trusted


def answer(batch: Batch, draws: int) -> Answers:
    """Draws from the evidence, and then from the event too if that is rare among those draws."""
    program = batch.program
    if program.joint is not None and program.nodes[program.given][:2] == ("&", ()):
        run = _run(batch.stream(1), program.joint, draws)
        answers = verdict.mass(program, run.summary, None, run.plain_draws)
        answers.flag(run.reason != "", run.reason)
        return answers

    given = _run(batch.stream(0), program.given, draws)
    if program.joint is None:
        missed = blind_spots.missed_mean(given.proposals, given.summary)
        answers = verdict.mean("importance", program, given.summary, missed)
    else:
        answers = verdict.share("importance", program, given.summary)
    if program.joint is not None and (rare := answers.value < _RARE).any():
        joint = _run(batch.stream(1), program.joint, draws)
        ratios = verdict.mass(program, joint.summary, given.summary, joint.plain_draws)
        ratios.flag(joint.reason != "", joint.reason)
        ratios.flag(
            ((answers.ess >= verdict.LEAST_ESS) | (ratios.value > _RARE))
            & (abs(ratios.value - answers.value) > 5 * np.hypot(ratios.stderr, answers.stderr)),
            "draws from the evidence and draws from the event disagree",
        )
        answers.put(np.flatnonzero(rare), Answers(*(x[rare] for x in vars(ratios).values())))
    answers.flag(given.reason != "", given.reason)
    return answers


def _run(batch: Batch, event: int, draws: int) -> _Run:
    """Draws from an event. No draw that shaped the proposal is counted, so there is no bias."""
    found = strata.split(Space(batch.program), event, batch.constants)
    draws, origin = -(-draws // len(found)), batch.origin()
    proposals, tallies = [], []
    for place, stratum in enumerate(found):
        proposals.append(proposal.adapt(stratum, batch.stream(place)))
        chunk = functools.partial(_chunk, proposals[-1])
        tallies.append(tally.accumulate(chunk, draws, CHUNK, origin))
        origin = tallies[-1].origin
    summary = tally.summarise(tallies, draws)
    missed = sum(blind_spots.missed_mass(x, draws, summary) for x in proposals)

    reason = np.full(len(batch.keys), "", object)
    for part, part_tally in zip(proposals, tallies, strict=True):
        own, stratum = tally.summarise([part_tally], draws), part.stratum
        matters = own.log_mass > summary.log_mass + np.log(1e-6)
        reason[matters & ~part.settled] = "the search for the event did not settle"
        if len(found) > 1:
            scarce = matters & (own.ess < verdict.LEAST_ESS)
            reason[scarce] = "too few hits in one part of the event"
        unmet = own.hit_rate == 0
        if len(stratum.terms) > 1 and len(stratum.pivots.choices) == 1 and unmet.any():
            unmet &= ~np.asarray(strata.is_empty(stratum, batch.constants))
            reason[unmet] = "no draw met one alternative of the union: drop it if it is impossible"
    return _Run(summary._replace(missed=missed), proposals, draws * mixture.PRIOR_SHARE, reason)


def _chunk(used: Proposal, index: int, live: int, origin: np.ndarray) -> Tally:
    _, log_ratios, units = used.draw(ROUNDS + 1 + index)
    return _count(units, log_ratios, live, origin)


@jax.jit
def _count(units: Draw, log_ratios: jax.Array, live: int, origin: jax.Array) -> Tally:
    def one(x: Draw, log_ratios: jax.Array, origin: jax.Array) -> Tally:
        log_weights = x.log_weight + log_ratios
        return tally.count(x.outcome, x.hit, log_weights, live, origin, x.error, x.doubt)

    return jax.vmap(one, (0, 0, -1), -1)(units, log_ratios, origin)
