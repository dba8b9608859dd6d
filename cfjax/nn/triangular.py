"""Triangular flows: each coordinate goes through a rising map, which some of the others set.

An autoregressive layer and a coupling differ only in which coordinates set which, and an affine
flow and a spline flow only in the map.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_LOG_SLOPE, _BINS, _RANGE = math.log(1000), 8, 5.0


class ScalarMap(NamedTuple):
    """A family of rising maps from data to noise. Parameters of 0 give the identity."""

    size: int  # the parameters of one map
    bijector: Callable[[jax.Array], Any]  # a distrax bijector, from parameters in the last axis


def _affine(params: jax.Array) -> Any:  # noqa: ANN401
    import distrax  # slow to import

    shift, raw = jnp.unstack(params, axis=-1)
    return distrax.ScalarAffine(shift, log_scale=raw / (1 + abs(raw) / _LOG_SLOPE))


def _gentle(params: jax.Array) -> Any:  # noqa: ANN401
    """It scales by at most e² either way, and shifts in the data's units."""
    import distrax

    shift, raw = jnp.unstack(params, axis=-1)
    return distrax.Inverse(distrax.ScalarAffine(shift, log_scale=2 * jnp.tanh(raw / 2)))


def _spline(params: jax.Array) -> Any:  # noqa: ANN401
    import distrax

    return distrax.RationalQuadraticSpline(params, -_RANGE, _RANGE, boundary_slopes="identity")


AFFINE, GENTLE = ScalarMap(2, _affine), ScalarMap(2, _gentle)
SPLINE = ScalarMap(3 * _BINS + 1, _spline)


class Triangular(NamedTuple):
    """One layer.

    Attributes:
        scalar_map: The family of maps.
        ranks: A coordinate's map may depend on the coordinates of lower rank. Ranks start at 0,
            and a coordinate of rank −1 is left as it is.
        conditioner: Gives the maps' parameters, with shape (..., coordinates, parameters).
    """

    scalar_map: ScalarMap
    ranks: np.ndarray
    conditioner: Callable[[jax.Array], jax.Array]

    def _bijector(self, x: jax.Array) -> Any:  # noqa: ANN401
        return self.scalar_map.bijector(jnp.where(self.ranks[:, None] < 0, 0, self.conditioner(x)))

    def forward(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The data, in a pass for each rank, and the log-determinant of `inverse` there."""
        x, log_det = z, jnp.zeros_like(z)
        for _ in range(self.ranks.max() + 1):
            x, log_det = self._bijector(x).inverse_and_log_det(z)
        return x, -log_det.sum(axis=-1)

    def inverse(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The noise, and the log-determinant."""
        z, log_det = self._bijector(x).forward_and_log_det(x)
        return z, log_det.sum(axis=-1)
