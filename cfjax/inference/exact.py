"""Exact answers, by going through every state of discrete noise."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from cfjax.inference import cells
from cfjax.inference.batch import Batch
from cfjax.inference.outcome import Outcome, judge
from cfjax.inference.space import Space
from cfjax.inference.verdict import Answers
from cfjax.scm.program import Constants, Program

MOST_STATES = 2**22
_CHUNK = 2**15


def obstacle(program: Program) -> str | None:
    """Why the query's noise cannot be enumerated, if it cannot."""
    model, space = program.model, Space(program)
    for name in program.noises:
        if not (model.noise[name].is_discrete or cells.find(model, name, space.precision)):
            return f"the noise {name!r} is continuous"
    for name in program.noises:
        if name not in space.laws or not space.laws[name].finite:
            return f"the noise {name!r} cannot list its values"
    states = math.prod(len(row) for row in _rows(space, "values"))
    if states > MOST_STATES:
        return f"the noise has 2^{math.log2(states):.3g} states, and the limit is {MOST_STATES:,}"
    return None


def _rows(space: Space, field: str) -> list[np.ndarray]:
    return [row for law in space.laws.values() for row in getattr(law.marginal, field)]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _judge(space: Space, queries: int, states: jax.Array, constants: Constants) -> Outcome:
    def one(state: jax.Array, constants: Constants) -> Outcome:
        point = space.start(jax.random.key(0), jnp.zeros(len(space.coordinates)))
        for coordinate, levels in enumerate(_rows(space, "values")):
            state, digit = divmod(state, len(levels))
            point = space.put(point, coordinate, jnp.asarray(levels)[digit])
        return judge(space.program, point, constants)[0]

    return jax.vmap(jax.vmap(one, (0, None)), (None, 0), axis_size=queries)(states, constants)


def answer(batch: Batch) -> Answers:
    """The model runs in JAX's precision, and the masses are summed in float64."""
    space, queries = Space(batch.program), len(batch.keys)
    log_masses = functools.reduce(
        np.add.outer, _rows(space, "log_masses")[::-1], np.zeros(1)
    ).ravel()
    size = min(_CHUNK, len(log_masses))
    sums, culprits = np.zeros((3, queries)), np.full(queries, -1)
    for start in range(0, len(log_masses), size):
        masses = np.exp(log_masses[start : start + size])
        outcome = _judge(space, queries, np.arange(start, start + size), batch.constants)
        given, value, _, _, culprit = (np.asarray(x)[:, : len(masses)] for x in outcome)
        given = given & (masses > 0)
        value = np.where(given, value, 0)
        hit = given if batch.program.joint is None else value != 0
        sums += [(masses * x).sum(axis=1) for x in (given, value, hit)]
        culprits = np.maximum(culprits, np.where(masses > 0, culprit, -1).max(axis=1))
    ones = np.ones(queries)
    answers = Answers.of("exact", sums[1] / sums[0], 0 * ones, np.inf * ones, sums[2])
    answers.fail(sums[0] == 0, "the evidence is impossible in this model: check it, or the model")
    answers.fail_on_nan(batch.program, culprits)
    return answers
