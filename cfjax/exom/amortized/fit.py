"""Trains our proposal on events that the model itself simulates."""

import functools
import math

import jax
import numpy as np

from cfjax import _compilation
from cfjax._checks import check_count
from cfjax._devices import full_precision
from cfjax.exom import box_ghk, trained
from cfjax.exom.amortized import events, features, network
from cfjax.exom.amortized.features import Ranges
from cfjax.exom.amortized.network import Truncated
from cfjax.exom.trained import Callback, TrainedProposal
from cfjax.inference.batching.box_program import Template, template
from cfjax.nn import Training
from cfjax.nn.training import Data
from cfjax.scm import SCM

TRAINING = Training(epochs=20, steps_per_epoch=100, learning_rate=5e-3, clip=1.0)
_POOL = 2**16  # units, from which interventions and cuts are taken
_CHUNK, _MOST_CHUNKS, _MOST_BYTES = 2048, 64, 4e8  # of examples


@full_precision()
def fit_proposal(
    key: jax.Array,
    model: SCM,
    *,
    worlds: int = 3,
    tolerance: float = 0.01,
    training: Training | None = None,
    progress: str | None = None,
    callback: Callback | None = None,
) -> TrainedProposal:
    """Trains a proposal once, for boxes, intervals and tails on any variables in any worlds.

    It maximises the likelihood of a unit given a random event that holds it. The optimum is the
    model's own law given the event, whose estimates have no variance. A poor fit adds no bias.

    Args:
        key: The random key.
        model: The model. The proposal refuses any other, and this one with other `params`.
        worlds: The most worlds in a query. The factual world counts, where a query uses it.
        tolerance: The half-width of the thinnest boxes to expect, as in `y.near(v, tolerance)`.
        training: How the network is trained. By default, for 2,000 steps.
        progress: The label of a progress bar.
        callback: Called from time to time with the steps and the proposal so far.

    Returns:
        What `probability` and `expectation` take as `proposal=`, and `save` can write.

    Examples:
        >>> import jax, numpyro.distributions as dist, cfjax
        >>> key, brief = jax.random.key(0), cfjax.nn.Training(epochs=1, steps_per_epoch=2)
        >>> model = cfjax.SCM({"u": dist.Normal()}, {"y": lambda u: u})
        >>> proposal = cfjax.fit_proposal(key, model, worlds=1, training=brief)
        >>> proposal.worlds
        1

    References:
        Chen, Du and Tian, *Exogenous Matching: Learning Good Proposals for Tractable
        Counterfactual Estimation*, 2024. That trains on exact outcomes, and this on whole events.
    """
    training = TRAINING if training is None else training
    trained.check_arguments(key, model, tolerance, training)
    check_count("worlds", worlds)
    design, form = Truncated(int(worlds), float(tolerance)), template(model, int(worlds))
    if not form.space.coordinates:
        raise ValueError("the model has no noise that a proposal can steer: ask without one")
    pool_key, example_key, train_key = jax.random.split(key, 3)
    sample = [np.reshape(x, (_POOL, -1)) for x in model.sample(pool_key, _POOL).values()]
    pool = np.nan_to_num(np.hstack(sample).astype(form.space.precision))  # for infinities
    ranges = features.ranges(pool)
    simulate = functools.partial(_simulate, form, example_key, pool, ranges, design.tolerance)

    held_out = simulate(0)
    room = _MOST_BYTES / sum(x.nbytes for x in jax.tree.leaves(held_out))
    needed = training.epochs * (training.steps_per_epoch or math.inf) * training.batch_size / _CHUNK
    chunks = [simulate(1 + i) for i in range(math.ceil(min(_MOST_CHUNKS, room, needed)))]
    data = jax.tree.map(lambda *parts: np.concatenate(parts), *chunks), held_out
    options = (progress, callback, {"model": {"ranges": ranges._asdict()}})
    return trained.fit(train_key, model, design, design.network(model), training, data, *options)


@_compilation.jit
def _simulate(
    form: Template, key: jax.Array, pool: jax.Array, ranges: Ranges, tolerance: float, index: int
) -> Data:
    space, model = form.space, form.program.model
    keys = jax.random.split(jax.random.fold_in(key, index), 2 + _CHUNK)
    normals = jax.random.normal(keys[0], (_CHUNK, len(space.coordinates)))
    units = jax.vmap(functools.partial(box_ghk.locate, space))(normals)
    noise = jax.vmap(functools.partial(box_ghk.noise, space))(keys[2:], units)
    boxes = events.around(
        keys[1], model, noise, len(form.variables), tolerance, pool, ranges.scales
    )
    return tuple(jax.vmap(functools.partial(network.example, form, ranges))(keys[2:], boxes, units))
