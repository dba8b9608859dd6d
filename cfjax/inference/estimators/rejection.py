"""Rejection sampling: draw units from the model, and count those that meet the evidence."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from cfjax.inference.batching.batch import WIDTH, Batch
from cfjax.inference.estimators import missed_modes
from cfjax.inference.estimators.cross_entropy import Adapted
from cfjax.inference.noise.space import Space
from cfjax.inference.statistics import diagnostics, moments
from cfjax.inference.statistics.diagnostics import Answers
from cfjax.inference.statistics.moments import Summary, Tally
from cfjax.inference.statistics.outcome import Outcome, judge
from cfjax.inference.truncation import strata
from cfjax.scm.model import SCM
from cfjax.scm.program import Constants, Program
from cfjax.scm.structure import Values

_CHUNK = 2**15  # draws at once, over all of a device's queries


# Drawing, judging and counting are compiled apart. Fused, they run five times slower on a CPU, and
# apart, queries of other shapes share the first and the last.
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _draw(model: SCM, names: frozenset[str], size: int, keys: jax.Array, index: int) -> Values:
    def one(key: jax.Array) -> Values:
        return model.sample_noise(jax.random.fold_in(key, index), (size,), names)

    return jax.vmap(one)(keys)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _judge(
    program: Program, shape: tuple[int, int], noise: Values, constants: Constants
) -> Outcome:
    query = jax.vmap(lambda u, c: judge(program, u, c)[0], (0, None), axis_size=shape[1])
    return jax.vmap(query, axis_size=shape[0])(noise, constants)


@jax.jit
def _count(outcomes: Outcome, used: int, origin: jax.Array) -> Tally:
    def one(x: Outcome, origin: jax.Array) -> Tally:
        return moments.count(x, x.given & (x.culprit < 0), jnp.zeros(len(x.given)), used, origin)

    return jax.vmap(one, (0, -1), -1)(outcomes, origin)


def summarise(batch: Batch, draws: int, first: int = 1) -> Summary:
    """Plain draws. Those from `first=0` on are the pilot's, and no answer uses them."""
    program, size = batch.program, _CHUNK // min(len(batch.keys), WIDTH)
    names = frozenset(program.noises)

    def chunk(index: int, used: int, origin: np.ndarray) -> Tally:
        noise = _draw(program.model, names, size, batch.keys, first + index)
        return _count(
            _judge(program, (len(batch.keys), size), noise, batch.constants), used, origin
        )

    return moments.summarise([moments.accumulate(chunk, draws, size, batch.origin())], draws)


def answer(batch: Batch, draws: int) -> Answers:
    """Assumes nothing of the model, but needs the event to be common."""
    program, summary = batch.program, summarise(batch, draws)
    if program.joint is not None:
        return diagnostics.share("rejection", program, summary)
    plain = Adapted(strata.untruncated(Space(program), program.given), batch.stream(0))
    return diagnostics.mean(
        "rejection", program, summary, missed_modes.missed_mean([plain], summary)
    )


def pilot(batch: Batch) -> Answers:
    """A few draws, to choose a method and to find equations that give NaN."""
    summary = summarise(batch, 4096, first=0)
    rate = summary.hit_rate if batch.program.joint is None else summary.target_rate
    answers = Answers.of("rejection", rate, rate, rate, rate)
    answers.fail_on_nan(batch.program, summary.culprit)
    return answers
