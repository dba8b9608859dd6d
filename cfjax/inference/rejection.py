"""Rejection sampling: draw units from the model, and count those that meet the evidence."""

import functools

import jax
import jax.numpy as jnp

from cfjax.inference import blind_spots, strata, tally, verdict
from cfjax.inference.batch import Batch
from cfjax.inference.outcome import judge
from cfjax.inference.proposal import Proposal
from cfjax.inference.space import Space
from cfjax.inference.tally import Summary, Tally
from cfjax.inference.verdict import Answers
from cfjax.scm.program import Constants, Program

_CHUNK = 2**15  # draws at once, over all the queries


@functools.partial(jax.jit, static_argnums=(0, 1))
def _chunk(
    program: Program,
    size: int,
    keys: jax.Array,
    constants: Constants,
    index: jax.Array,
    used: jax.Array,
    origin: jax.Array,
) -> Tally:
    def one(key: jax.Array, constants: Constants, origin: jax.Array) -> Tally:
        noise = program.model._sample_noise(jax.random.fold_in(key, index), (size,), program.noises)
        outcome = jax.vmap(lambda u: judge(program, u, constants)[0], axis_size=size)(noise)
        hit = outcome.given & (outcome.culprit < 0)
        return tally.count(outcome, hit, jnp.zeros(size), used, origin)

    return jax.vmap(one, (0, 0, -1), -1)(keys, constants, origin)


def summarise(batch: Batch, draws: int, first: int = 1) -> Summary:
    """Plain draws. Those from `first=0` on are the pilot's, and no answer uses them."""
    size = _CHUNK // len(batch.keys)

    def chunk(index: int, used: int, origin: jax.Array) -> Tally:
        return _chunk(batch.program, size, batch.keys, batch.constants, first + index, used, origin)

    return tally.summarise([tally.accumulate(chunk, draws, size, batch.origin())], draws)  # type: ignore[arg-type]


def answer(batch: Batch, draws: int) -> Answers:
    """Assumes nothing of the model, but needs the event to be common."""
    program, summary = batch.program, summarise(batch, draws)
    if program.joint is not None:
        return verdict.share("rejection", program, summary)
    plain = Proposal(strata.untruncated(Space(program), program.given), batch.stream(0))
    return verdict.mean("rejection", program, summary, blind_spots.missed_mean([plain], summary))


def pilot(batch: Batch) -> Answers:
    """A few draws, to choose a method and to find equations that give NaN."""
    summary = summarise(batch, 4096, first=0)
    rate = summary.hit_rate if batch.program.joint is None else summary.target_rate
    answers = Answers.of("rejection", rate, rate, rate, rate)
    answers.fail_on_nan(batch.program, summary.culprit)
    return answers
