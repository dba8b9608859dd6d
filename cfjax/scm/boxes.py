"""Events as arrays, so that one compiled program serves events of every shape.

The methods take NumPy or JAX arrays, with any leading axes for a batch.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cfjax._arrays import Array
from cfjax._compilation import planned
from cfjax.scm.model import SCM
from cfjax.scm.structure import Values


class Box(NamedTuple):
    """The event that each variable lies between two bounds, in each of several worlds.

    A model's scalars are the elements of its variables, in the order of `model.variables`.

    Attributes:
        forced: Whether each variable is intervened on, with shape (worlds, variables).
        values: What each forced scalar is set to, with shape (worlds, scalars).
        low: Each scalar's least value, or −∞, with the same shape.
        high: Its greatest value, or ∞.

    Examples:
        In one world, with two variables: the second is at least 3 when the first is set to 1.

        >>> import numpy as np
        >>> from cfjax.scm import Box
        >>> fields = [True, False], [1.0, 0.0], [-np.inf, 3.0], [np.inf, np.inf]
        >>> Box(*(np.array([row]) for row in fields)).bounded.tolist()
        [[False, True]]
    """

    forced: Array
    values: Array
    low: Array
    high: Array

    @property
    def bounded(self) -> Array:
        """Whether the event says anything about each scalar."""
        return (self.low > -np.inf) | (self.high < np.inf)

    def widen(self, tolerance: float) -> "Box":
        """The event with every bound moved outwards."""
        return self._replace(low=self.low - tolerance, high=self.high + tolerance)


@planned
def owners(model: SCM) -> np.ndarray:
    """For each scalar, the index of its variable."""
    sizes = [math.prod(model.structure.types[name].shape) for name in model.variables]
    return np.repeat(np.arange(len(sizes)), sizes)


def uses(model: SCM, names: tuple[str, ...]) -> np.ndarray:
    """Whether each variable's equation takes each of some variables or noises."""
    inputs = [model.structure.equations[name].inputs for name in model.variables]
    return np.array([[name in row for name in names] for row in inputs], bool)


def per_variable(model: SCM, flags: Array) -> Array:
    """Whether any of each variable's scalars is flagged."""
    return flags @ (owners(model)[:, None] == np.arange(len(model.variables)))


def closure(edges: Array) -> Array:
    """Whether a path, which may be empty, leads from each row to each column."""
    size = edges.shape[-1]
    paths = edges | np.eye(size, dtype=bool)
    for _ in range(max(size - 2, 0).bit_length()):
        paths = paths @ paths
    return paths


def ancestry(model: SCM, forced: Array) -> Array:
    """In each world, whether the variable of each row is, or depends on, that of each column."""
    return closure(uses(model, model.variables) & ~forced[..., None])


def relevant(model: SCM, box: Box) -> Array:
    """The variables that are bounded in each world, and their ancestors there."""
    bounded = per_variable(model, box.bounded)
    return (bounded[..., None] & ancestry(model, box.forced)).any(axis=-2)


def flatten(model: SCM, values: Values) -> jax.Array:
    """One unit's variables, as a vector of scalars."""
    return jnp.concatenate([values[name].astype(float).ravel() for name in model.variables])


def solve(model: SCM, noise: Values, forced: jax.Array, values: jax.Array) -> jax.Array:
    """One unit's scalars in each world of a box."""

    def world(forced: jax.Array, values: jax.Array) -> jax.Array:
        types, names = model.structure.types, list(enumerate(model.variables))
        given = {x: values[owners(model) == i].astype(types[x].dtype) for i, x in names}
        given = {x: value.reshape(types[x].shape) for x, value in given.items()}
        return flatten(model, model.solve(noise, given, {x: forced[i] for i, x in names}))

    return jnp.stack([world(*pair) for pair in zip(forced, values, strict=True)])
