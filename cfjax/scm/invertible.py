"""Lets an equation tell the estimators that a function rises, and what its inverse is."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from cfjax.scm.counts import COUNT

MARK = "cfjax_rising"
Map = Callable[[jax.Array, Any], jax.Array]


def rising(function: Map, inverse: Map, u: jax.Array, settings: Any = ()) -> jax.Array:  # noqa: ANN401
    """Gives `function(u, settings)`, which must be continuous and rise with u, element by element.

    The estimators take this on trust. Both maps go into one named call, whose second input and
    output are the inverse's. Only an estimator uses those, so they cost nothing elsewhere. Any
    traced value that the maps need must come through `settings`.
    """

    def both(u: jax.Array, y: jax.Array, settings: Any) -> tuple[jax.Array, jax.Array]:  # noqa: ANN401
        return function(u, settings), jnp.where(jnp.isfinite(y), inverse(y, settings), y)

    both.__name__ = MARK
    return jax.jit(both)(u, jnp.zeros(u.shape, u.dtype), settings)[0]


def is_marked(step: core.JaxprEqn) -> bool:
    """Whether a primitive is such a call, or a count's."""
    return step.primitive.name == "jit" and step.params["name"] in (MARK, COUNT)
