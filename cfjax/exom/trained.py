"""A trained proposal: the design of its network, the weights, and the model's fingerprint."""

from collections.abc import Callable
from typing import Protocol

import flax.linen as nn
import jax
from flax import struct

from cfjax._checks import check_key, check_positive, is_traced
from cfjax.exom import fingerprint
from cfjax.exom.fingerprint import Fingerprint
from cfjax.inference.estimators.learned import Draws
from cfjax.nn.training import Data, Params, Training, train
from cfjax.scm import SCM, Box


class Design(Protocol):
    """A frozen dataclass of plain values, which is all that a file needs to rebuild the network."""

    @property
    def worlds(self) -> int:
        """The number of worlds in a box."""

    def network(self, model: SCM) -> nn.Module:
        """A module with the method `sample(key, box, num_samples)`, which gives `Draws`."""


@struct.dataclass
class TrainedProposal:
    """What `fit_proposal` and `fit_published` give. It holds no code, so it can be saved."""

    design: Design = struct.field(pytree_node=False)
    signature: str = struct.field(pytree_node=False)
    fingerprint: Fingerprint
    params: Params

    @property
    def worlds(self) -> int:
        """The most worlds that a query may have."""
        return self.design.worlds

    def check(self, model: SCM) -> None:
        fingerprint.check(model, self.signature, self.fingerprint)

    def sample(self, key: jax.Array, model: SCM, box: Box, num_samples: int) -> Draws:
        return self.design.network(model).apply(self.params, key, box, num_samples, method="sample")  # type: ignore[return-value]

    def __repr__(self) -> str:
        return f"<proposal: {self.design} for {self.signature}>"


Callback = Callable[[int, TrainedProposal], None]


def check_arguments(key: jax.Array, model: SCM, tolerance: float, training: Training) -> None:
    """What both ways of fitting need."""
    if not isinstance(model, SCM):
        raise TypeError(f"the arguments start with a key and a model; got {model!r} as the model")
    check_key(key)
    if is_traced(key) or key.shape:
        raise ValueError("a proposal is fitted with one key, outside jit and vmap")
    check_positive("tolerance", tolerance)
    if not isinstance(training, Training):
        raise TypeError(f"training must be a cfjax.nn.Training; got {training!r}")


def fit(
    key: jax.Array,
    model: SCM,
    design: Design,
    network: nn.Module,
    training: Training,
    data: tuple[Data, Data],
    progress: str | None,
    callback: Callback | None,
    constants: Params = None,
) -> TrainedProposal:
    """Trains a network of that design on `data`, which is the training and the held-out rows.

    `constants` are variable collections that the network needs, but does not learn.
    """
    identity = fingerprint.signature(model), fingerprint.take(model)

    def wrap(params: Params) -> TrainedProposal:
        return TrainedProposal(design, *identity, params | (constants or {}))

    watch = None if callback is None else lambda steps, params: callback(steps, wrap(params))
    return wrap(train(key, network, training, *data, progress=progress, callback=watch))
