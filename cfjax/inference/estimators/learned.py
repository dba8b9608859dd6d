"""Importance sampling from a proposal that was trained beforehand."""

import functools
from typing import NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from cfjax.inference.batching.batch import Batch
from cfjax.inference.statistics import moments
from cfjax.inference.statistics.diagnostics import MOST_MISSED
from cfjax.inference.statistics.moments import Summary, Tally
from cfjax.inference.statistics.outcome import Outcome, judge
from cfjax.scm import SCM, Box
from cfjax.scm.program import Constants, Program
from cfjax.scm.structure import Values

UNFAMILIAR = "the proposal missed part or all of the event, or was trained on none like it"
_CHUNK = 1000


class Draws(NamedTuple):
    """Units from a proposal.

    Attributes:
        noise: An array for each of the model's noises, with a row for each unit.
        log_ratios: For each unit, the log of the model's density over the proposal's.
        error: The relative error of each ratio, where that is more than rounding.
        familiar: False if the proposal has reason to think that it covers the event badly.
        missed: Its estimate of the event's mass where no draw is expected, as a share of the rest.
    """

    noise: Values
    log_ratios: jax.Array
    error: jax.Array | float = 0.0
    familiar: jax.Array | bool = True
    missed: jax.Array | float = 0.0


@runtime_checkable
class Proposal(Protocol):
    """A way to draw a model's noise for any box. It must be a pytree, since it enters `jit`."""

    @property
    def worlds(self) -> int:
        """The number of worlds in the boxes that it takes."""

    def check(self, model: SCM) -> None:
        """Raises `ValueError` if the proposal is not for this model."""

    def sample(self, key: jax.Array, model: SCM, box: Box, num_samples: int) -> Draws:
        """Independent units for one box. Any unit in the box must be a possible draw."""


@functools.partial(jax.jit, static_argnums=0)
def draw(model: SCM, proposal: Proposal, keys: jax.Array, boxes: Box, index: int) -> Draws:
    """A chunk of units for each box."""

    def one(key: jax.Array, box: Box) -> Draws:
        draws = proposal.sample(jax.random.fold_in(key, index), model, box, _CHUNK)
        return draws._replace(error=jnp.broadcast_to(draws.error, _CHUNK))

    return jax.vmap(one)(keys, boxes)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _judge(
    program: Program, event: int, noise: Values, constants: Constants
) -> tuple[Outcome, jax.Array]:
    def one(noise: Values, constants: Constants) -> tuple[Outcome, jax.Array]:
        outcome, _ = judge(program, noise, constants)
        return outcome, outcome.given & ((outcome.value > 0) | (event == program.given))

    return jax.vmap(jax.vmap(one, (0, None)))(noise, constants)


@jax.jit
def _count(
    outcomes: Outcome, hits: jax.Array, weights: Draws, live: int, origin: jax.Array
) -> Tally:
    def one(x: Outcome, hit: jax.Array, weights: Draws, origin: jax.Array) -> Tally:
        possible = weights.log_ratios != -jnp.inf  # the model may be NaN outside its support
        x = x._replace(culprit=jnp.where(possible, x.culprit, -1))
        hit &= possible & (x.culprit < 0)
        reports = {"strange": 1.0 - weights.familiar, "missed": weights.missed}
        return moments.count(x, hit, weights.log_ratios, live, origin, weights.error, **reports)

    return jax.vmap(one, (0, 0, 0, -1), -1)(outcomes, hits, weights, origin)


def summarise(
    proposal: Proposal, batch: Batch, event: int, draws: int
) -> tuple[Summary, np.ndarray]:
    """Draws for an event's boxes, and says which were familiar. Running the model decides a hit."""
    program = batch.program

    def chunk(index: int, live: int, origin: np.ndarray) -> Tally:
        units = draw(program.model, proposal, batch.keys, batch.boxes[event], index)
        judged = _judge(program, event, units.noise, batch.constants)
        return _count(*judged, units._replace(noise={}), live, origin)

    total = moments.accumulate(chunk, draws, _CHUNK, batch.origin())
    if np.isnan(total.shift).any():
        raise ValueError(f"{type(proposal).__name__} gave a log ratio that is NaN")
    summary = moments.summarise([total], draws)
    familiar = (summary.strange <= 0.5) & (summary.missed <= MOST_MISSED)
    return summary, (familiar & (summary.hit_rate > 0)) | (summary.culprit >= 0)
