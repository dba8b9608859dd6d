"""Dense layers for small networks that run on many rows, which are in the last axis.

A CPU vectorises along that axis, and no product needs a transposed copy. Each matrix has its bias
as a last column.
"""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np


def initialise(
    key: jax.Array, shapes: Mapping[str, tuple[int, ...]], gain: float = 1.0
) -> dict[str, jax.Array]:
    """Matrices for shapes (..., outputs, inputs), from one draw, since each is slow to compile."""
    shapes = {name: (*shape[:-1], shape[-1] + 1) for name, shape in shapes.items()}
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
    parts = jnp.split(jax.random.normal(key, (ends[-1],)), ends[:-1])
    return {
        name: part.reshape(shape) * gain / shape[-1] ** 0.5
        for (name, shape), part in zip(shapes.items(), parts, strict=True)
    }


def apply(matrix: jax.Array, x: jax.Array) -> jax.Array:
    """Maps (..., inputs, rows) to (..., outputs, rows)."""
    return matrix[..., :-1] @ x + matrix[..., -1:]
