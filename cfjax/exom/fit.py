"""Trains our proposal on events that the model itself simulates."""

import functools
import math

import jax
import numpy as np

from cfjax._checks import check_count, check_key
from cfjax.exom import events, features, network, trained, walk
from cfjax.exom.features import Ranges
from cfjax.exom.network import Truncated
from cfjax.exom.trained import Callback, TrainedProposal
from cfjax.inference.template import Template, template
from cfjax.nn import Training
from cfjax.nn.training import Data
from cfjax.scm import SCM

TRAINING = Training(epochs=30, steps_per_epoch=100, learning_rate=5e-3, clip=1.0)
_CHUNK, _CHUNKS, _BYTES, _POOL = 2048, 64, 4e8, 2**16


@functools.partial(jax.jit, static_argnums=0)
def _simulate(
    form: Template, key: jax.Array, index: int, pool: jax.Array, ranges: Ranges, tolerance: float
) -> Data:
    space, model = form.space, form.program.model
    keys = jax.random.split(jax.random.fold_in(key, index), 2 + _CHUNK)
    normals = jax.random.normal(keys[0], (_CHUNK, len(space.coordinates)))
    units = jax.vmap(functools.partial(walk.locate, space))(normals)
    noise = jax.vmap(lambda *x: space.noise(walk.point(space, *x)))(keys[2:], units)
    boxes = events.around(
        keys[1], model, noise, len(form.variables), tolerance, pool, ranges.scales
    )
    return tuple(jax.vmap(functools.partial(network.example, form, ranges))(keys[2:], boxes, units))


def fit_proposal(
    key: jax.Array,
    model: SCM,
    *,
    worlds: int = 3,
    tolerance: float = 0.01,
    training: Training = TRAINING,
    progress: str | None = None,
    callback: Callback | None = None,
) -> TrainedProposal:
    """Trains a proposal once, for any box, interval or tail in up to `worlds` worlds."""
    check_key(key)
    check_count("worlds", worlds)
    design, form, keys = (
        Truncated(worlds, float(tolerance)),
        template(model, worlds),
        jax.random.split(key, 3),
    )

    sample = model.sample(keys[0], _POOL)
    pool = np.hstack(
        [np.reshape(x, (_POOL, -1)) for x in jax.device_get(list(sample.values()))]
    ).astype(form.space.precision)
    ranges = features.ranges(pool)
    simulate = functools.partial(
        _simulate, form, keys[1], pool=pool, ranges=ranges, tolerance=design.tolerance
    )
    held_out = simulate(0)
    size = sum(x.nbytes for x in jax.tree.leaves(held_out))
    drawn = training.epochs * (training.steps_per_epoch or _CHUNKS) * training.batch_size
    count = math.ceil(min(_CHUNKS, _BYTES / size, drawn / _CHUNK))
    chunks = [simulate(1 + x) for x in range(count)]
    data = jax.tree.map(lambda *parts: np.concatenate(parts), *chunks)
    extra = {"model": {"ranges": ranges._asdict()}}
    return trained.fit(
        keys[2],
        model,
        design,
        design.network(model),
        training,
        (data, held_out),
        progress,
        callback,
        extra,
    )
