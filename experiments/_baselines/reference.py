"""The probabilities of boxes without any trained proposal, to grade those against."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

from cfjax.inference.batching.batch import WIDTH, Batch
from cfjax.inference.batching.box_program import Template, template
from cfjax.inference.estimators import cross_entropy, importance
from cfjax.inference.estimators.cross_entropy import CHUNK, Adapted
from cfjax.inference.statistics import diagnostics, moments
from cfjax.inference.statistics.diagnostics import Answers
from cfjax.inference.truncation import strata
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


@functools.partial(jax.jit, static_argnums=0)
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
    batch = form.batch(jax.random.split(key, count), boxes)._replace(boxes={})
    (stratum,) = strata.split(form.space, form.program.target, batch.constants)
    answers = Answers.of("", *np.ones((4, count)))
    with np.errstate(all="ignore"):
        batch.stream(0).map(functools.partial(_sobol, stratum, draws), answers.value > 0, answers)
        vague = ~(answers.stderr < _VAGUE * answers.value)
        batch.map(functools.partial(_adapted, stratum, draws), vague, answers)
    return answers.value, answers.stderr


@functools.cache
def _points(size: int, count: int) -> np.ndarray:
    return stats.qmc.Sobol(size, rng=0).random(count)


def _sobol(stratum: Stratum, draws: int, batch: Batch) -> Answers:
    """Each replicate has a random shift of the same points, folded so that it is continuous."""
    size, queries = len(stratum.adapted), len(batch.keys)
    count = 2 ** math.ceil(math.log2(max(draws, CHUNK) / _REPLICATES))
    streams = map(np.random.default_rng, jax.random.key_data(batch.keys).tolist()[::WIDTH])
    shifts = np.vstack([rng.random((WIDTH, _REPLICATES, 1, size)) for rng in streams])[:queries]
    folded = abs(2 * ((_points(size, count) + shifts) % 1) - 1).reshape(queries, -1, CHUNK, size)
    normals, prior = special.ndtri(folded).astype(stratum.space.precision), Adapted(stratum, batch)
    chunks = (prior.at(normals[:, index], index) for index in range(normals.shape[1]))
    weights = np.hstack(
        [np.where(x.hit, np.exp(np.asarray(x.log_weight, float)), 0) for x in chunks]
    )
    means = weights.reshape(queries, _REPLICATES, -1).mean(axis=2)
    values = means.mean(axis=1)
    errors = np.hypot(stats.sem(means, axis=1), 1e-4 * values)  # rounding
    return Answers.of("", values, errors, values, values)


def _adapted(stratum: Stratum, draws: int, batch: Batch) -> Answers:
    chunk = functools.partial(importance.count, cross_entropy.adapt(stratum, batch))
    summary = moments.summarise([moments.accumulate(chunk, draws, CHUNK, batch.origin())], draws)
    return diagnostics.mass("", batch.program, summary, None, draws)


def check(key: jax.Array, name: str, boxes: Box, draws: int, rs_draws: int) -> np.ndarray:
    """Rejection sampling less the reference, in standard errors, on events that are common enough.

    Thin events in several worlds never are, so these are the first few boxes, widened.
    """
    (first, second), boxes = (
        jax.random.split(key),
        Box(*(x[:_CHECKED] for x in boxes)).widen(_WIDER),
    )
    values, errors = reference(first, name, boxes, draws)
    plain = rejection(second, benchmarks.benchmark(name), boxes, rs_draws)
    common = (values * rs_draws >= _COMMON) & (values < 0.999)
    return (plain.value - values)[common] / np.hypot(plain.stderr, errors)[common]
