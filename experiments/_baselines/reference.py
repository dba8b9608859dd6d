"""The probabilities of boxes without any trained proposal, to grade those against."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from scipy import stats

from cfjax import _arrays, _compilation
from cfjax._arrays import Array, xp
from cfjax.inference.batching.batch import CHUNK, Batch
from cfjax.inference.batching.box_program import Template, template
from cfjax.inference.estimators import cross_entropy, importance
from cfjax.inference.noise.space import Space
from cfjax.inference.statistics import diagnostics, moments
from cfjax.inference.truncation.strata import Stratum
from cfjax.scm import SCM, Box, benchmarks, canonical_models
from cfjax.scm.structure import Values

_UNITS, _BOXES = 2048, 32  # at once
_REPLICATES, _VAGUE = 16, 0.02  # with a larger relative error, Sobol points give way to a mixture
_CHECKED, _WIDER = 64, 0.4
_COMMON = 100  # expected hits, from which rejection sampling can check a reference


class Estimates(NamedTuple):
    """An entry for each box."""

    value: np.ndarray
    stderr: np.ndarray
    ess: np.ndarray
    hit_rate: np.ndarray
    reliable: np.ndarray


@_compilation.jit
def _weigh(form: Template, noise: Values, weights: jax.Array, boxes: Box) -> jax.Array:
    return jax.lax.map(lambda box: form.holds(noise, box) @ weights, boxes, batch_size=_BOXES)


def _total(form: Template, noise: dict, weights: np.ndarray, boxes: Box) -> np.ndarray:
    """The weight of the units in each box."""
    boxes, total = jax.tree.map(jnp.asarray, boxes), np.zeros(len(boxes.low))
    for start in range(0, len(weights), _UNITS):
        rows = np.arange(start, start + _UNITS)
        units, part = jax.tree.map(
            lambda x, rows=rows: x.take(rows, 0, mode="wrap"), (noise, weights)
        )
        total += np.asarray(_weigh(form, units, part * (rows < len(weights)), boxes))
    return total


def rejection(key: jax.Array, model: SCM, boxes: Box, draws: int) -> Estimates:
    """Counts hits. All boxes share the draws, which changes no one estimate's law."""
    noise = jax.device_get(model.sample_noise(key, (draws,)))
    hits = _total(template(model, boxes.low.shape[1]), noise, np.ones(draws), boxes)
    rate = hits / draws
    return Estimates(
        rate, np.sqrt(rate * (1 - rate) / draws), hits, rate, hits >= diagnostics.LEAST_ESS
    )


def reference(key: jax.Array, name: str, boxes: Box, draws: int) -> tuple[np.ndarray, np.ndarray]:
    """Values and their standard errors.

    They are exact for the fairness models. Elsewhere they come from the truncated prior at Sobol
    points, or where that is inefficient, from the untrained estimator's adapted mixture.
    """
    model, count = benchmarks.benchmark(name), len(boxes.low)
    form = template(model, boxes.low.shape[1])
    if name in benchmarks.REGIONAL:
        values = _total(form, *canonical_models.units(model), boxes)
        return values, 1e-6 * values  # rounding
    batch = dataclasses.replace(form.batch(_arrays.seeds(key, count), boxes, draws), boxes={})
    (stratum,) = batch.strata(form.program.target)
    with np.errstate(all="ignore"):
        answers = _sobol(stratum, batch.stream(0))
        vague = ~(answers[1] < _VAGUE * answers[0])
        return batch.update(vague, answers, functools.partial(_adapted, stratum))


@functools.cache
def _points(size: int, count: int) -> np.ndarray:
    return stats.qmc.Sobol(size, rng=0).random(count)


def _sobol(stratum: Stratum, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """Each replicate has a random shift of the same points, folded so that it is continuous."""
    count = 2 ** math.ceil(math.log2(max(batch.draws, CHUNK) / _REPLICATES))
    replicate = Partial(_replicate, batch.space, stratum, _points(len(stratum.adapted), count))
    means = np.exp(batch.map(replicate, chunks=_REPLICATES, draws=count)) / count
    values = means.mean(axis=1)
    return values, np.hypot(stats.sem(means, axis=1), 1e-4 * values)  # rounding


def _replicate(
    space: Space, stratum: Stratum, points: Array, key: Array, constants: list, index: Array
) -> Array:
    key = _arrays.fork(key, index)
    folded = abs(2 * ((points + _arrays.uniform(key, points.shape[1:])) % 1) - 1)
    normals = xp.ndtri(xp.clip(folded, 1e-7, 1 - 1e-7))
    return _arrays.logsumexp(cross_entropy.log_weights(space, stratum, key, constants, normals))


def _adapted(stratum: Stratum, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    summary = moments.summarise([importance.sample(batch.draws, batch, stratum)[1]], batch.draws)
    answers = diagnostics.mass("importance", batch.program, summary, None, batch.draws)
    return answers.value, answers.stderr


def check(key: jax.Array, name: str, boxes: Box, draws: int, rs_draws: int) -> np.ndarray:
    """Rejection sampling less the reference, in standard errors, on events that are common enough.

    Thin events in several worlds never are, so these are the first few boxes, widened.
    """
    first, second = jax.random.split(key)
    boxes = Box(*(x[:_CHECKED] for x in boxes)).widen(_WIDER)
    values, errors = reference(first, name, boxes, draws)
    plain = rejection(second, benchmarks.benchmark(name), boxes, rs_draws)
    common = (values * rs_draws >= _COMMON) & (values < 0.999)
    return (plain.value - values)[common] / np.hypot(plain.stderr, errors)[common]
