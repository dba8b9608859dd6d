"""One variable's fitted weights, as `cfjax.nn.causal` takes them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cfjax.nn import ordered
from cfjax.nn.masked import Weights


class Network(NamedTuple):
    """A layer of hidden units for each variable, a residual layer on it, and a linear path."""

    weights: Weights
    deep: jax.Array  # of shape (variables, 1 + width, width), biases first

    def __call__(self, inputs: jax.Array) -> jax.Array:
        first, bias, second, skip, offset = self.weights
        hidden = jnp.tanh(inputs @ first + bias)
        own = hidden.reshape(*hidden.shape[:-1], len(self.deep), -1)
        more = jnp.tanh(jnp.einsum("...vi,vij->...vj", own, self.deep[:, 1:]) + self.deep[:, 0])
        return (hidden + more.reshape(hidden.shape)) @ second + inputs @ skip + offset


class Mechanism(NamedTuple):
    """A network's heads are logits; or a location, a spread, and the log-slopes of a bend."""

    network: Network
    curves: ordered.Curves | None


Mechanisms = dict[str, Mechanism]
