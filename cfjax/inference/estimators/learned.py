"""Importance sampling from a proposal that was trained beforehand."""

import dataclasses
import functools
from typing import NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np
from jax.tree_util import Partial

from cfjax import _arrays, _compilation
from cfjax._arrays import Array, xp
from cfjax._checks import is_traced
from cfjax.inference.batching.batch import Batch
from cfjax.inference.statistics import moments
from cfjax.inference.statistics.diagnostics import MOST_MISSED
from cfjax.inference.statistics.moments import Summary, Weighted
from cfjax.inference.statistics.outcome import judge
from cfjax.scm import SCM, Box
from cfjax.scm.program import Constants, Program
from cfjax.scm.structure import Values

_CHUNK = 1000


class Draws(NamedTuple):
    """Units from a proposal.

    Attributes:
        noise: An array for each of the model's noises, with a row for each unit.
        log_ratios: For each unit, the log of the model's density over the proposal's.
        error: The relative error of each ratio, where that is more than rounding.
        familiar: False if the proposal has reason to think that it covers the event badly.
        missed: Its estimate of the event's mass where no draw is expected, as a share of the rest.

    Examples:
        >>> import jax.numpy as jnp, cfjax
        >>> cfjax.exom.Draws({"u": jnp.zeros(3)}, log_ratios=jnp.zeros(3)).familiar
        True
    """

    noise: Values
    log_ratios: jax.Array
    error: jax.Array | float = 0.0
    familiar: jax.Array | bool = True
    missed: jax.Array | float = 0.0


@runtime_checkable
class Proposal(Protocol):
    """A way to draw a model's noise for any box. It must be a pytree, since it enters `jit`.

    Examples:
        >>> import cfjax
        >>> isinstance("a string", cfjax.exom.Proposal)
        False
    """

    @property
    def worlds(self) -> int:
        """The number of worlds in the boxes that it takes."""

    def check(self, model: SCM) -> None:
        """Raises `ValueError` if the proposal is not for this model."""

    def sample(self, key: jax.Array, model: SCM, box: Box, num_samples: int) -> Draws:
        """Independent units for one box. Any unit in the box must be a possible draw."""


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["proposal"], meta_fields=["model"]
)
@dataclasses.dataclass(frozen=True)
class Trained:
    """A proposal and its model. It was fitted to the model's numbers, so those are static too."""

    proposal: Proposal
    model: SCM


@functools.partial(_compilation.jit, static=1)
def draw(model: SCM, proposal: Proposal, key: Array, box: Box) -> Draws:
    """A chunk of units for a box."""
    return proposal.sample(_arrays.jax_key(key), model, box, _CHUNK)


def summarise(trained: Trained, batch: Batch, event: int) -> tuple[Summary, Array]:
    """Draws for an event's boxes, and says which were familiar. Running the model decides a hit."""
    sampler = Partial(_sample, trained, batch.program, np.bool_(event == batch.program.given))
    tally = batch.tally(sampler, batch.boxes[event], draws=batch.draws, chunk=_CHUNK)
    if not is_traced(tally) and np.isnan(tally[..., 0]).any():
        raise ValueError(f"{type(trained.proposal).__name__} gave a log ratio that is NaN")
    summary = moments.summarise([tally], batch.draws)
    familiar = (summary.strange <= 0.5) & (summary.missed <= MOST_MISSED)
    return summary, (familiar & (summary.hit_rate > 0)) | (summary.culprit >= 0)


def _sample(
    trained: Trained, program: Program, any_value: Array, key: Array, constants: Constants, box: Box
) -> Weighted:
    noise, *rest = draw(trained.model, trained.proposal, key, box)
    log_ratios, error, familiar, missed = _arrays.fetch(rest)
    outcome, *_ = judge(program, _CHUNK, noise, constants, {})
    possible = log_ratios != -np.inf  # the model may be NaN outside its support
    outcome = outcome._replace(culprit=xp.where(possible, outcome.culprit, -1))
    hit = outcome.given & ((outcome.value > 0) | any_value) & possible & (outcome.culprit < 0)
    return Weighted(outcome, hit, log_ratios, error, strange=1.0 - familiar, missed=missed)
