"""Asks a query again, of models that differ from a fitted one as the fit may differ from the truth.

They all get the same random numbers, so few draws show how the answers differ.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from cfjax import _compilation
from cfjax._arrays import Array, module_of
from cfjax._checks import is_traced
from cfjax.inference.statistics.diagnostics import Answers
from cfjax.inference.statistics.estimate import METHODS
from cfjax.scm import SCM
from cfjax.scm.binding import Bound
from cfjax.scm.program import Program

STEP = 1 / 3  # changes are this share of the error, so that answers move in proportion
_CHUNK, _PILOT, _MOST_CHUNKS = 2048, 4, 128  # draws; and chunks
_COMMON = 0.002

# For each parameter, the changes to those of its leaves that have any, by their paths. The first
# two rows of each lie either side of the fit, along its correction. The rest draw its error.
Errors = Mapping[str, Mapping[str, np.ndarray]]
Again = Callable[[SCM, int | None], Answers]  # for another model, and any fewer draws


def changed(model: SCM, errors: Errors, row: Array) -> SCM:
    """The model with one row of the changes added to its parameters."""

    def add(own: Mapping[str, np.ndarray], path: tuple, leaf: Array) -> Array:
        if (changes := own.get(jax.tree_util.keystr(path))) is None:
            return leaf
        return leaf + module_of(row).asarray(changes)[row]

    params = {
        name: jax.tree.map_with_path(lambda *x, own=own: add(own, *x), model.params[name])
        for name, own in errors.items()
    }
    return model.with_params(**params)


def in_turn(again: Again, model: SCM, errors: Errors, draws: int) -> Array:
    """The answers under each row of the changes."""
    others = ((changed(model, errors, row), draws if row > 1 else None) for row in _rows(errors))
    return np.array([again(*other).value for other in others])


def traced(again: Again, model: SCM, errors: Errors, draws: int) -> Array:
    """As `in_turn`, under a transformation. They have no derivatives."""
    model = jax.tree.map(lambda x: jax.lax.stop_gradient(x) if is_traced(x) else x, model)

    def ask(row: jax.Array) -> jax.Array:
        return again(changed(model, errors, row), 4 * draws).value

    return jax.lax.stop_gradient(jax.lax.map(ask, np.array(_rows(errors))))


def simulated(
    key: jax.Array,
    bind: Callable[[SCM], list[Bound]],
    shape: tuple[int, ...],
    answers: Answers,
    again: Again,
    model: SCM,
    errors: Errors,
    draws: int,
) -> Array:
    """As `in_turn`. Where plain draws will do, they spare the estimators' study of each model."""
    queries = bind(model)
    centres = np.split(np.nan_to_num(answers.value), len(queries))
    runs = [
        functools.partial(_sums, *jax.device_put((x.program, key, x.expand(shape), centre)))
        for x, centre in zip(queries, centres, strict=True)
    ]
    changes = jax.device_put(errors)

    def simulate(row: int, chunks: int) -> np.ndarray:
        sums = [[run(changes, row, chunk) for chunk in range(chunks)] for run in runs]
        return np.concatenate([np.sum(np.array(x, float), axis=0) for x in sums]).T

    share = simulate(0, _PILOT)[2].min() / (_PILOT * _CHUNK)  # of the units that count
    chunks = math.ceil(draws / max(share, 1e-9) ** 0.5 / _CHUNK)
    is_exact = np.all(answers.method == METHODS.index("exact"))
    if share < _COMMON or (is_exact and chunks > _MOST_CHUNKS // 4):
        return in_turn(again, model, errors, draws)
    sums = [simulate(x, min(chunks * (1 if x > 1 else 5), _MOST_CHUNKS)) for x in _rows(errors)]
    return answers.value + np.array([total / count for total, count, _ in sums])


def _rows(errors: Errors) -> range:
    return range(max(len(x) for x in jax.tree.leaves(errors)))


@_compilation.jit
def _sums(
    program: Program,
    key: jax.Array,
    constants: list,
    centres: Array,
    errors: Errors,
    row: int,
    chunk: int,
) -> jax.Array:
    """For each query: the target less its centre, the evidence, and where neither of them is 0."""
    program = dataclasses.replace(program, model=changed(program.model, errors, row))
    noise = program.model.sample_noise(jax.random.fold_in(key, chunk), (_CHUNK,), program.noises)

    def unit(noise: dict, constants: list, centre: jax.Array) -> list[jax.Array]:
        values = program.evaluate(noise, constants, [program.target, program.given])
        target, given = values[program.target], values[program.given]
        return [jnp.where(given, target - centre, 0), given, given & (target != 0)]

    def query(own: tuple) -> jax.Array:
        return jnp.array(
            [x.sum() for x in jax.vmap(unit, (0, None, None), axis_size=_CHUNK)(noise, *own)]
        )

    return jax.lax.map(query, (constants, centres))
