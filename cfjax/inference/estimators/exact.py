"""Exact answers, by going through every state of discrete noise."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from cfjax.inference.batching.batch import Batch
from cfjax.inference.noise import discretisation
from cfjax.inference.noise.space import Space
from cfjax.inference.statistics.diagnostics import Answers
from cfjax.inference.statistics.outcome import Outcome, judge
from cfjax.scm.program import Constants, Program

MOST_STATES = 2**22
_CHUNK = 2**15


def obstacle(program: Program) -> str | None:
    """Why the query's noise cannot be enumerated, if it cannot."""
    model, space = program.model, Space(program)
    for name in program.noises:
        if not (model.noise[name].is_discrete or discretisation.find(model, name, space.precision)):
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


def _sum(log_masses: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The sum of mass times value for each query, as a log scale and the sum in that scale."""
    log_masses = np.where(values != 0, log_masses, -np.inf)
    scale = log_masses.max(axis=-1, keepdims=True, initial=-1e300)
    terms = np.where(log_masses > -np.inf, np.exp(log_masses - scale) * values, 0)
    return np.stack([scale[..., 0], terms.sum(axis=-1)])


def answer(batch: Batch) -> Answers:
    """The model runs in JAX's precision, and the masses are summed in float64."""
    space, queries = Space(batch.program), len(batch.keys)
    states = functools.reduce(np.add.outer, _rows(space, "log_masses")[::-1], np.zeros(1)).ravel()
    size, is_event = min(_CHUNK, len(states)), batch.program.joint is not None
    constants = jax.device_put(batch.constants, batch.keys.sharding)
    chunks, culprits = [], np.full(queries, -1)
    for start in range(0, len(states), size):
        log_masses = states[start : start + size]
        outcome = _judge(space, queries, np.arange(start, start + size), constants)
        given, value, _, close, culprit = (np.asarray(x)[:, : len(log_masses)] for x in outcome)
        value = np.where(given, value, 0)
        chunks.append(_sum(log_masses, np.stack([given, value, close > 0])))
        culprits = np.maximum(culprits, np.where(log_masses > -np.inf, culprit, -1).max(axis=1))
    scales, sums = _sum(*np.stack(chunks, axis=-1))
    log_given, log_total, log_close = scales + np.log(sums)
    log_hits, ones = log_total if is_event else log_given, np.ones(queries)
    value = sums[1] / sums[0] * np.exp(scales[1] - scales[0])
    answers = Answers.of("exact", value, 0 * ones, np.inf * ones, np.exp(log_hits))
    answers.log_value = log_total - log_given
    answers.flag(
        log_close > log_hits + np.log(1e-6),
        "a threshold is within rounding of a value that has mass: move it between the values",
    )
    answers.fail(sums[0] == 0, "the evidence is impossible in this model: check it, or the model")
    answers.fail_on_nan(batch.program, culprits)
    return answers
