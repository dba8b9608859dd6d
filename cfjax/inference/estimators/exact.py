"""Exact answers, by going through every state of discrete noise."""

import dataclasses
import functools
import math

import jax
import numpy as np
from jax.tree_util import Partial

from cfjax import _arrays, _compilation
from cfjax._arrays import Array, xp
from cfjax.inference.batching.batch import Batch
from cfjax.inference.noise import discretisation
from cfjax.inference.noise.space import Space
from cfjax.inference.statistics import reasons
from cfjax.inference.statistics.diagnostics import Answers
from cfjax.inference.statistics.outcome import Outcome, judge
from cfjax.scm.program import Constants
from cfjax.scm.structure import Values

MOST_STATES = 2**22
_CHUNK = 2**15


def obstacle(space: Space) -> str | None:
    """Why the query's noise cannot be enumerated, if it cannot."""
    model, names = space.program.model, space.program.noises
    for name in names:
        if not (model.noise[name].is_discrete or discretisation.find(model, name, space.precision)):
            return f"the noise {name!r} is continuous"
    for name in names:
        if name not in space.laws or not space.laws[name].finite:
            return f"the noise {name!r} cannot list its values"
    if (states := count(space)) > MOST_STATES:
        return f"the noise has 2^{math.log2(states):.3g} states, and the limit is {MOST_STATES:,}"
    return None


def _rows(space: Space, field: str) -> list[Array]:
    return [row for law in space.laws.values() for row in getattr(law.marginal, field)]


def count(space: Space) -> int:
    """The states of the noise."""
    return math.prod(map(len, _rows(space, "values")))


def chunks(space: Space) -> tuple[int, int]:
    """How many chunks hold the states, and their size."""
    size = min(_CHUNK, states := count(space))
    return -(-states // size), size


def _digits(space: Space, states: Array, field: str) -> list[Array]:
    """For each coordinate, a field of its level in each state."""
    found = []
    for row in _rows(space, field):
        states, digits = divmod(states, len(row))
        found.append(xp.asarray(row)[digits])
    return found


def log_masses(space: Space, states: Array) -> Array:
    """Of some states. One past the last has none."""
    inside = xp.where(states < count(space), 0.0, -np.inf)
    return sum(_digits(space, states, "log_masses"), inside)


@_compilation.jit
def points(space: Space, states: Array) -> Values:
    """The noise in some states."""
    values, types = iter(_digits(space, states, "values")), space.structure.types
    columns = {x: [next(values) for _ in range(types[x].size)] for x in space.laws}
    return {
        name: xp.stack(x, axis=1).reshape(-1, *types[name].shape).astype(types[name].dtype)
        for name, x in columns.items()
    }


def outcomes(space: Space, key: Array, constants: Constants, index: Array) -> Outcome:
    """Of a chunk of states."""
    _, size = chunks(space)
    noise = points(space, index * size + xp.arange(size))
    return judge(space.program, size, noise, constants, {})[0]


def answer(batch: Batch) -> Answers:
    """The model runs in JAX's precision. On the host, the masses are summed in float64."""
    number, size = chunks(batch.space)
    masses = log_masses(batch.space, xp.arange(number * size))
    step = MOST_STATES // count(batch.space)
    batch = dataclasses.replace(batch, draws=0)  # so that a few queries wait for no compiler
    parts = np.split(np.arange(len(batch)), np.arange(step, len(batch), step))
    found = map(functools.partial(_answer, masses), map(batch.take, parts))
    return jax.tree.map(lambda *x: xp.concatenate(x), *found)


def _answer(masses: Array, batch: Batch) -> Answers:
    number, size = chunks(batch.space)
    found = batch.map(Partial(outcomes, batch.space), chunks=number, draws=size)
    given, value, _, close, culprit = (x.reshape(len(batch), -1) for x in found)

    def log_mass(where: Array) -> Array:
        return _arrays.logsumexp(xp.where(where, masses, -np.inf))

    log_given, none = log_mass(given), xp.zeros(len(batch))
    log_hits = log_given if batch.program.joint is None else log_mass(given & (value != 0))
    shares = xp.where(given, xp.exp(masses - log_given[:, None]), 0)
    mean = xp.where(shares > 0, shares * value, 0).sum(axis=1) / shares.sum(axis=1)
    answers = Answers.of("exact", mean, none, none + np.inf, xp.exp(log_hits))
    return (
        answers._replace(log_value=log_hits - log_given)
        .flag(log_mass(close > 0) > log_hits + math.log(1e-6), reasons.TIE)
        .fail(log_given == -np.inf, reasons.IMPOSSIBLE)
        .fail_on_nan(batch.program, xp.where(masses > -np.inf, culprit, -1).max(axis=1))
    )
