"""The one training loop: Adam on minibatches, keeping the best held-out checkpoint."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm.auto import tqdm

from cfjax import _compilation, _internals, _linalg
from cfjax._checks import check_finite, check_key, is_traced
from cfjax._devices import full_precision, over_rows

Params = Any
Data = tuple[Any, ...]  # an array, and then arrays or pytrees of them

_PROGRESS_UPDATES = 50


class DivergenceError(FloatingPointError):
    """Training gave a loss or a prediction that is not finite.

    Examples:
        >>> from cfjax.nn import DivergenceError
        >>> try:
        ...     raise DivergenceError("training CVAE diverged in epoch 3")
        ... except FloatingPointError as error:
        ...     print(error)
        training CVAE diverged in epoch 3
    """


@dataclasses.dataclass(frozen=True, kw_only=True)
class Training:
    """How a model is trained.

    Attributes:
        epochs: The most epochs to run. The held-out loss is computed after each.
        steps_per_epoch: None means as many batches as the training rows would fill.
        batch_size: Rows per step, drawn with replacement.
        learning_rate: Adam's rate.
        decay: Lowers the rate to zero along a cosine, which removes most minibatch noise.
        momentum: Adam's first beta.
        patience: Stops after more than this many epochs without a better held-out loss.
        keep_best: Returns the epoch with the lowest held-out loss, rather than the last.
        weight_decay: As in AdamW. It spares any array that gets no gradient, such as a constant
            behind `stop_gradient`.
        plateau: Halves the rate after this many epochs without a better training loss.
        clip: The largest norm of a gradient.
        seconds: Stops after the first epoch that ends later than this, compilation included. The
            result then depends on the machine. It has no effect under `jit` or `vmap`.

    Examples:
        >>> from cfjax import generators, nn, tables
        >>> brief = nn.Training(epochs=5, learning_rate=1e-3)
        >>> generators.CVAE(tables.Layout.continuous(2), training=brief).training.epochs
        5
    """

    epochs: int = 40
    steps_per_epoch: int | None = 100
    batch_size: int = 256
    learning_rate: float = 1e-2
    decay: bool = True
    momentum: float = 0.9
    patience: int | None = None
    keep_best: bool = True
    weight_decay: float = 0.0
    plateau: int | None = None
    clip: float | None = None
    seconds: float | None = None

    def __post_init__(self) -> None:
        counts = "epochs", "steps_per_epoch", "batch_size", "plateau"
        for name in (*counts, "learning_rate", "clip", "seconds"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ValueError(f"{name} must be positive; got {value}")


class _State(NamedTuple):
    epoch: jax.Array
    epochs: jax.Array
    params: Params
    optimizer: optax.OptState
    best_params: Params
    best_loss: jax.Array
    best_epoch: jax.Array
    diverged: jax.Array
    stopped: jax.Array


@full_precision()
def train(
    key: jax.Array,
    model: nn.Module,
    training: Training | None,
    data: Data,
    validation: Data | None = None,
    *,
    progress: str | None = None,
    callback: Callable[[int, Params], None] | None = None,
) -> Params:
    """Minimises `model.loss(key, *batch)`.

    Args:
        key: One key, or a vector of them to train that many models at once under `vmap`. The
            arrays in `data` and `validation` then have a leading axis of the same length.
        model: A module with a `loss` method.
        training: None returns the parameters as `loss` initialises them from all the data.
        data: Arrays with one entry per row.
        validation: Held-out rows. By default a random fifth of `data` is set aside.
        progress: The label of a progress bar.
        callback: Called from time to time with the steps so far, and the parameters to return.

    Returns:
        The model's parameters.

    Raises:
        DivergenceError: If the loss stops being finite. Under `jit` or `vmap` nothing can be
            raised, so every parameter of that model is NaN instead.
    """

    def unstack(params: Params) -> Params:
        return params if key.ndim else jax.tree.map(lambda leaf: leaf[0], params)

    def run(keys: jax.Array, data: Data, validation: Data | None) -> Params:
        if training is None:
            params = _initialise(model, keys, data)
            for leaf in jax.tree.leaves(params):
                check_finite(f"the fit of {type(model).__name__}", leaf)
            return params
        if validation is None:
            data, validation = _hold_out(keys, data)
        static = dataclasses.replace(training, epochs=1)  # runs of any length share a compilation
        state = _start(model, static, keys, data, training.epochs)
        advance = functools.partial(_advance, model, static, keys, data, validation)
        if is_traced(state) or (progress, callback, training.seconds) == (None, None, None):
            state = advance(state, training.epochs)
        else:
            steps = _steps_per_epoch(training, data[0].shape[1])
            for epoch, state in _in_chunks(advance, state, training, progress):  # noqa: B020
                if callback is not None and not np.any(state.diverged):
                    callback(epoch * steps, unstack(state.best_params))
        if not is_traced(state) and np.any(state.diverged):
            raise DivergenceError(
                f"training {type(model).__name__} diverged in epoch "
                f"{np.asarray(state.epoch)[np.argmax(state.diverged)]}: the loss is not finite; "
                "scale the columns or lower the learning rate"
            )
        return state.best_params

    check_key(key)
    seeded = jax.tree.map(lambda leaf: leaf if key.ndim else leaf[None], (key, data, validation))
    return unstack(over_rows(run, *seeded))


def _in_chunks(
    advance: Callable[[_State, int], _State], state: _State, training: Training, label: str | None
) -> Iterator[tuple[int, _State]]:
    """Gives the epoch and the state after each chunk, and moves the progress bar."""
    chunk = 1 if training.seconds else -(-training.epochs // _PROGRESS_UPDATES)
    epoch, left = 0, training.seconds or np.inf
    options = {"unit": "epoch", "mininterval": 1, "disable": label is None}
    with tqdm(desc=label, total=training.epochs, **options) as bar:
        while not np.asarray(state.stopped).all() and left > 0:
            start = time.monotonic()
            state = advance(state, epoch + chunk)
            epoch = int(np.asarray(state.epoch).max())
            left -= time.monotonic() - start
            bar.update(epoch - bar.n)
            yield epoch, state
        bar.total = epoch


@_compilation.jit
@jax.vmap
def _hold_out(key: jax.Array, data: Data) -> tuple[Data, Data]:
    num_rows = len(data[0])
    if num_rows < 5:
        raise ValueError(f"training needs at least 5 rows; got {num_rows}")
    order = jax.random.permutation(jax.random.fold_in(key, 0), num_rows)
    held_out, kept = jnp.split(order, [num_rows // 5])
    return _take(data, kept), _take(data, held_out)


def _take(data: Data, rows: jax.Array) -> Data:
    return jax.tree.map(lambda array: array[rows], data)


@functools.partial(_compilation.jit, static=1)
@_linalg.serial
def _initialise(model: nn.Module, keys: jax.Array, data: Data) -> Params:
    return jax.vmap(lambda key, rows: model.init(key, key, *rows, method="loss"))(keys, data)


def _steps_per_epoch(training: Training, num_rows: int) -> int:
    return training.steps_per_epoch or -(-num_rows // training.batch_size)


def _adam(
    training: Training, num_rows: int, epochs: jax.Array
) -> optax.GradientTransformationExtraArgs:
    each, rate = _steps_per_epoch(training, num_rows), training.learning_rate
    cosine = optax.cosine_decay_schedule(rate, 1)
    schedule = (lambda step: cosine(step / (epochs * each))) if training.decay else rate
    parts = [optax.clip_by_global_norm(training.clip)] if training.clip else []
    parts.append(optax.adamw(schedule, b1=training.momentum, weight_decay=training.weight_decay))
    if training.plateau:
        parts.append(
            optax.contrib.reduce_on_plateau(0.5, training.plateau + 1, accumulation_size=each)
        )
    return optax.flatten(optax.chain(*parts))


@functools.partial(_compilation.jit, static=2)
def _start(
    model: nn.Module, training: Training, keys: jax.Array, data: Data, epochs: jax.Array
) -> _State:
    adam = _adam(training, data[0].shape[1], epochs)

    def start(params: Params) -> _State:
        zero, no = jnp.zeros((), int), jnp.zeros((), bool)
        worst = jnp.full((), jnp.inf, float)
        return _State(zero, zero + epochs, params, adam.init(params), params, worst, zero, no, no)

    return jax.vmap(start)(_initialise(model, keys, data))


@functools.partial(_compilation.jit, static=2, options=_internals.SMALL_SUMS)
@_linalg.serial
def _advance(
    model: nn.Module,
    training: Training,
    keys: jax.Array,
    data: Data,
    validation: Data,
    state: _State,
    until: int,
) -> _State:
    """Trains each seed until it stops or reaches the epoch `until`."""

    def advance(key: jax.Array, data: Data, validation: Data, state: _State) -> _State:
        epoch = functools.partial(_epoch, model, training, key, data, validation)
        return jax.lax.while_loop(lambda x: (x.epoch < until) & ~x.stopped, epoch, state)

    return jax.vmap(advance)(keys, data, validation, state)


def _if_trained(leaf: jax.Array, gradient: jax.Array) -> jax.Array:
    """What weight decay acts on. Models keep constants among their parameters."""
    return jnp.where(jnp.any(gradient != 0), leaf, 0)


def _epoch(
    model: nn.Module,
    training: Training,
    key: jax.Array,
    data: Data,
    validation: Data,
    state: _State,
) -> _State:
    num_rows, epoch = len(data[0]), state.epoch + 1
    adam, steps = _adam(training, num_rows, state.epochs), _steps_per_epoch(training, num_rows)
    loss = functools.partial(model.apply, method="loss")

    def step(carry: Params, inputs: tuple[jax.Array, jax.Array]) -> tuple[Params, None]:
        (params, optimizer), (key, rows) = carry, inputs
        value, gradient = jax.value_and_grad(loss)(params, key, *_take(data, rows))
        decayed = jax.tree.map(_if_trained, params, gradient) if training.weight_decay else params
        updates, optimizer = adam.update(gradient, optimizer, decayed, value=value)
        return (optax.apply_updates(params, updates), optimizer), None

    batch_key, noise_key = jax.random.split(jax.random.fold_in(key, epoch))
    batches = jax.random.randint(batch_key, (steps, training.batch_size), 0, num_rows)
    (params, optimizer), _ = jax.lax.scan(
        step, (state.params, state.optimizer), (jax.random.split(noise_key, steps), batches)
    )

    # The same key every epoch, so that checkpoints are compared on the same noise.
    held_out = jnp.asarray(loss(params, key, *validation))
    diverged = ~jnp.isfinite(held_out)
    better = held_out < state.best_loss
    best_epoch = jnp.where(better, epoch, state.best_epoch)
    patience = state.epochs if training.patience is None else training.patience
    keep = better | (not training.keep_best)
    return _State(
        epoch=epoch,
        epochs=state.epochs,
        params=params,
        optimizer=optimizer,
        best_params=jax.tree.map(
            lambda new, old: jnp.where(diverged, jnp.nan, jnp.where(keep, new, old)),
            params,
            state.best_params,
        ),
        best_loss=jnp.where(better, held_out, state.best_loss),
        best_epoch=best_epoch,
        diverged=diverged,
        stopped=diverged | (epoch >= state.epochs) | (epoch - best_epoch > patience),
    )
