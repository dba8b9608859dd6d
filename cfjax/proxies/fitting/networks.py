"""Trains networks for the variables that neither a table nor a regression can fit."""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Sequence

import jax
import numpy as np

from cfjax import _compilation, _internals
from cfjax.nn.training import Params, Training, train
from cfjax.proxies.data import Data
from cfjax.proxies.design import Design, States
from cfjax.proxies.fitting import adversarial
from cfjax.proxies.fitting.flow import Examples, Flow, Wiring
from cfjax.proxies.mechanisms.neural import Neural
from cfjax.tables import frames

TRAINING = Training(epochs=25, learning_rate=0.01, keep_best=False, clip=20.0)
_NARROW_TRAINING = dataclasses.replace(TRAINING, learning_rate=0.02, batch_size=512)
_LATENT_TRAINING = dataclasses.replace(TRAINING, epochs=20, batch_size=128)


def fit(
    key: jax.Array,
    design: Design,
    data: Data,
    targets: Sequence[str],
    flexible: Collection[str],
    training: Training | None = None,
    share: float = 1.0,
    progress: str | None = None,
) -> dict[str, Neural]:
    """The networks of the `targets`, trained for a `share` of the epochs."""
    rows = frames.repeats(data.weights)
    states = {v.name: v.standardise(v.usual(data.numbers[v.name][rows])) for v in design.variables}
    x, features = jax.device_get(_encode(design, key, states))
    seen, fitted = np.hstack([features[x] for x in design.graph.variables]), dict[str, Neural]()
    for flow, default in _flows(design, targets, len(seen)):
        own, settings = flow.wiring.targets, training or default
        settings = dataclasses.replace(settings, epochs=math.ceil(share * settings.epochs))
        flags = np.tile(np.isin(own, list(flexible)).astype(seen.dtype), (len(seen), 1))
        examples = Examples(np.hstack([x[name] for name in own]), seen, flags)  # type: ignore[arg-type]
        # With no checkpoint to choose, a few rows are enough to notice divergence.
        watch = None if settings.keep_best else tuple(v[:256] for v in examples)
        params = train(key, flow, settings, tuple(examples), watch, progress=progress)
        fitted |= jax.device_get(_apart(flow, params))
    return fitted


@functools.partial(_compilation.jit, static=1, options=_internals.SMALL_SUMS)
def _encode(design: Design, key: jax.Array, states: States) -> tuple[States, States]:
    uniforms = jax.random.uniform(key, (len(states), *states[design.variables[0].name].shape))
    x = {
        v.name: v.encode(states[v.name], u) for v, u in zip(design.variables, uniforms, strict=True)
    }
    return x, {v.name: v.features(states[v.name]) for v in design.variables}


def _flows(design: Design, targets: Sequence[str], rows: int) -> Iterator[tuple[Flow, Training]]:
    """Confounded variables train apart, since their likelihood costs far more."""
    names = [name for name in design.graph.variables if name in targets]
    if design.method == "adversarial":
        yield adversarial.Adversarial(Wiring(design, tuple(names))), adversarial.TRAINING
        return
    # With few variables, a step is mostly overhead, so more rows cost little.
    usual = _NARROW_TRAINING if len(names) <= 5 and rows >= 5_000 else TRAINING
    for confounded, training in ((False, usual), (True, _LATENT_TRAINING)):
        if own := tuple(v for v in names if bool(design.hidden([v]).size) == confounded):
            yield Flow(Wiring(design, own)), training


@functools.partial(_compilation.jit, static=1, options=_internals.QUICK)
def _apart(flow: Flow, params: Params) -> dict[str, Neural]:
    """It only slices the weights, which is not worth the time to optimise."""
    return flow.apply(params, method="apart")  # type: ignore[return-value]
