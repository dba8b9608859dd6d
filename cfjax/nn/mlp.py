"""The multilayer perceptron."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp


class MLP(nn.Module):
    """A perceptron over the concatenation of its arguments.

    Attributes:
        hidden: The widths of the hidden layers.
        outputs: The width of the last layer, which is linear.
        activation: What follows each hidden layer.
        skip: Adds a linear map of the input, so that the network extrapolates linearly.
        start_at_zero: Starts the last layer at zero.
    """

    hidden: tuple[int, ...]
    outputs: int
    activation: Callable[[jax.Array], jax.Array] = jnp.tanh
    skip: bool = False
    start_at_zero: bool = False

    @nn.compact
    def __call__(self, *parts: jax.Array) -> jax.Array:
        xavier = nn.initializers.variance_scaling(1.0, "fan_avg", "normal")
        h = inputs = jnp.concatenate(parts, axis=-1)
        if not self.outputs:  # a table may have no unaffected columns to decode
            return inputs[..., :0]
        for width in self.hidden:
            h = self.activation(nn.Dense(width, kernel_init=xavier)(h))
        if self.skip:
            h = jnp.concatenate([h, inputs], axis=-1)
        last = nn.initializers.zeros if self.start_at_zero else xavier
        return nn.Dense(self.outputs, kernel_init=last)(h)
