"""The published network: a masked perceptron for each world, and a reduction over the worlds.

Rows are in the last axis. In training each has an event of its own, and otherwise they share one.
"""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from cfjax.nn import dense

Reduction = Literal["attn", "wsum", "sum", "concat"]


class Context(NamedTuple):
    """Some events, as the network sees them."""

    entries: jax.Array  # (worlds, entries, events)
    allowed: jax.Array  # (worlds, groups, entries, events): what may reach each group of outputs
    present: jax.Array  # (worlds, events): False for padding


class MaskedMLP(nn.Module):
    """A ReLU perceptron in which each group of outputs depends only on its own set of inputs.

    The hidden units are shared out among the groups, so the width is rounded up. A unit takes
    input from another only if its set contains the other's.
    """

    width: int
    outputs: int

    @nn.compact
    def __call__(self, x: jax.Array, allowed: jax.Array | None = None) -> jax.Array:
        """Maps (worlds, inputs, _) to (worlds, groups, outputs, rows). None allows all."""
        (worlds, inputs, _), groups = x.shape, 1 if allowed is None else allowed.shape[1]
        units = -(-self.width // groups)
        sizes = [(units, inputs), (units, groups * units), (self.outputs, groups * units)]
        shapes = {f"layer_{i}": (groups, *size) for i, size in enumerate(sizes)}
        # The gain is PyTorch's. With more, a flow starts far from the identity.
        weights = self.param("weights", lambda key: dense.initialise(key, shapes, 3**-0.5))

        first, *later = (weights[name] for name in shapes)

        def shared(x: jax.Array, masks: list[jax.Array | int]) -> jax.Array:
            """All rows have the same masks, which go on the weights."""
            for index, (matrix, mask) in enumerate(zip([first, *later], masks, strict=True)):
                x = nn.relu(x.reshape(-1, x.shape[-1])) if index else x
                matrix = matrix.at[..., :-1].multiply(mask).reshape(-1, len(x) + 1)
                x = dense.apply(matrix, x).reshape(groups, -1, x.shape[-1])
            return x

        def own(x: jax.Array, allowed: jax.Array, contains: jax.Array) -> jax.Array:
            """Each row has its own masks, which go on what each group gives each other one."""
            x = dense.apply(first, jnp.stack([x * mask for mask in allowed]))
            for matrix in later:
                blocks = matrix[..., :-1].reshape(-1, groups, units).swapaxes(0, 1)
                parts = (blocks @ nn.relu(x)).reshape(groups, groups, -1, x.shape[-1])
                given = (y * contains[:, i, None] for i, y in enumerate(jnp.unstack(parts)))
                x = sum(given) + matrix[..., -1:]
            return x

        def abreast(function: Callable, *arrays: jax.Array) -> jax.Array:
            merged = (jnp.concatenate(y, axis=-1) for y in arrays)
            return jnp.stack(jnp.split(function(*merged), worlds, axis=-1))

        if allowed is None:
            return abreast(lambda x: shared(x, [1, 1, 1]), x)
        allowed = allowed.astype(x.dtype)
        # A product, since XLA would work an elementwise formula out again for every unit.
        extras = jnp.einsum("wgie,whie->wghe", 1 - allowed, allowed)
        contains = jnp.maximum(1 - extras, 0)
        if allowed.shape[-1] > 1:
            return abreast(own, x, allowed, contains)
        repeated = jnp.repeat(contains, units, axis=2).mT
        return jax.vmap(shared)(x, [allowed.mT, repeated, repeated])


class Conditioner(nn.Module):
    """Gives `outputs` parameters for each group, from an event and some coordinates."""

    outputs: int
    reduction: Reduction
    width: int

    @nn.compact
    def __call__(self, context: Context, x: jax.Array, visible: np.ndarray | None) -> jax.Array:
        """Maps (coordinates, rows) to (groups, outputs, rows).

        Each group sees its `visible` coordinates. With None, one group sees all, and every entry.
        """
        entries, allowed, present = context
        if self.reduction == "concat":
            entries, allowed = (jnp.concatenate(y, axis=-2)[None] for y in (entries, allowed))
            present = present.any(axis=0, keepdims=True)
        (worlds, _, events), rows = entries.shape, x.shape[-1]
        inputs = jnp.hstack([jnp.stack([x] * worlds), jnp.tile(entries, rows // events)])
        if visible is not None:
            coordinates = np.tile(visible[..., None], (worlds, 1, 1, events))
            allowed = jnp.concatenate([coordinates, allowed], 2)
        each = MaskedMLP(self.width, self.outputs)(inputs, None if visible is None else allowed)
        present, size = present[:, None, None], each[0, ..., 0].size
        # Python's sum, since XLA reduces a short axis several times slower on a CPU.
        if self.reduction == "attn":
            logits = MaskedMLP(self.width, size)(entries).reshape(*each.shape[:3], events)
        elif self.reduction == "wsum":
            logits = MaskedMLP(self.width, 1)(each.reshape(worlds, size, rows))
        else:
            return sum(present * each)  # type: ignore[return-value]
        logits = jnp.where(present, logits, -1e30)
        weights = jnp.exp(logits - jax.lax.stop_gradient(functools.reduce(jnp.maximum, logits)))
        return sum(weights * each) / sum(weights)  # type: ignore[return-value]
