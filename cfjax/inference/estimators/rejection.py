"""Rejection sampling: draw units from the model, and count those that meet the evidence."""

import functools

import jax
import numpy as np
from jax.tree_util import Partial

from cfjax import _arrays, _compilation
from cfjax._arrays import Array, xp
from cfjax.inference.batching.batch import CHUNK, Batch
from cfjax.inference.estimators import missed_modes
from cfjax.inference.noise import dependence
from cfjax.inference.statistics import diagnostics, moments
from cfjax.inference.statistics.diagnostics import Answers
from cfjax.inference.statistics.moments import Summary, Weighted
from cfjax.inference.statistics.outcome import judge
from cfjax.inference.truncation import strata
from cfjax.scm import SCM
from cfjax.scm.program import Constants, Program
from cfjax.scm.structure import Stacks, unstack


def answer(batch: Batch) -> Answers:
    """Assumes nothing of the model, but needs the event to be common."""
    program, summary = batch.program, _summarise(batch, batch.draws)
    if program.joint is not None:
        return diagnostics.share("rejection", program, summary)
    plain = [(strata.untruncated(batch.space, program.given), None)]
    missed = missed_modes.missed_mean(batch.stream(0), plain, summary)
    return diagnostics.mean("rejection", program, summary, missed)


def pilot(batch: Batch) -> Answers:
    """A few draws that no answer uses, to choose a method and to find equations that give NaN."""
    summary = _summarise(batch.stream(3), CHUNK)
    rate = summary.hit_rate if batch.program.joint is None else summary.target_rate
    return Answers.of("rejection", *[rate] * 4).fail_on_nan(batch.program, summary.culprit)


def _summarise(batch: Batch, draws: int) -> Summary:
    solved = dict.fromkeys(dependence.loose_equalities(batch.space), np.zeros(CHUNK, bool))
    sampler = Partial(_sample, batch.program, solved)
    return moments.summarise([batch.tally(sampler, draws=draws)], draws)


def _sample(program: Program, solved: dict, key: Array, constants: Constants) -> Weighted:
    stacks = _noise(frozenset(program.noises), program.model, key)
    noise = unstack(jax.tree.map(xp.asarray, stacks))  # XLA would compile a sampler for each row
    outcome, *_ = judge(program, CHUNK, noise, constants, solved)
    return Weighted(outcome, outcome.given & (outcome.culprit < 0))


@functools.partial(_compilation.jit, static=1)
def _noise(names: frozenset[str], model: SCM, key: Array) -> Stacks:
    return model.structure.sample_noise(model.noise, _arrays.jax_key(key), (CHUNK,), names)
