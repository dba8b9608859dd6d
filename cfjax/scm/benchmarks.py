"""The 20 benchmark models of Chen, Du and Tian, *Exogenous Matching*, 2024."""

import functools
import inspect
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.nn import sigmoid, softplus
from jax.scipy.special import erfinv

from cfjax._checks import check_choice
from cfjax.scm import canonical_models
from cfjax.scm.model import SCM


def _layer(x: jax.Array, u: jax.Array) -> jax.Array:
    return softplus(x + 1) + softplus(u + 0.5) - 3


# The authors compute softplus(0.5) as ln(1 + ln 0.5) = −1.18. This is the intended 0.97.
_OFFSET = math.log1p(math.exp(0.5))

_EQUATIONS: dict[str, dict[str, Callable[..., jax.Array]]] = {
    "chain_lin_3": {
        "x1": lambda u1: u1,
        "x2": lambda x1, u2: 10 * x1 - u2,
        "x3": lambda x2, u3: x2 / 4 + 2 * u3,
    },
    "chain_lin_4": {
        "x1": lambda u1: u1,
        "x2": lambda x1, u2: 5 * x1 - u2,
        "x3": lambda x2, u3: -x2 / 2 - 1.5 * u3,
        "x4": lambda x3, u4: x3 + u4,
    },
    "chain_lin_5": {
        "x1": lambda u1: u1,
        "x2": lambda x1, u2: 10 * x1 - u2,
        "x3": lambda x2, u3: x2 / 4 + 2 * u3,
        "x4": lambda x3, u4: x3 + u4,
        "x5": lambda x4, u5: -x4 + u5,
    },
    "chain_nlin_3": {
        "x1": lambda u1: u1,
        "x2": lambda x1, u2: jnp.exp(x1 / 2) + u2 / 4,
        "x3": lambda x2, u3: (x2 - 5) ** 3 / 15 + u3,
    },
    "collider_lin": {
        "x1": lambda u1: u1,
        "x2": lambda u2: 2 - u2,
        "x3": lambda x1, x2, u3: x2 / 4 - x1 / 2 + u3 / 2,
    },
    "fork_lin": {
        "x1": lambda u1: u1,
        "x2": lambda u2: 2 - u2,
        "x3": lambda x1, x2, u3: x2 / 4 - 1.5 * x1 + u3 / 2,
        "x4": lambda x3, u4: x3 + u4 / 4,
    },
    "fork_nlin": {
        "x1": lambda u1: u1,
        "x2": lambda u2: u2,
        "x3": lambda x1, x2, u3: 4 * sigmoid(x1 + x2) - x2**2 + u3 / 2,
        "x4": lambda x3, u4: 20 * sigmoid(x3 - x3**2 / 2) + u4,
    },
    "simpson_nlin": {
        "x1": lambda u1: u1,
        "x2": lambda x1, u2: softplus(1 - x1) + math.sqrt(3 / 20) * u2,
        "x3": lambda x1, x2, u3: jnp.tanh(2 * x2) + 1.5 * x1 - 1 + jnp.tanh(u3),
        "x4": lambda x3, u4: (x3 - 4) / 5 + 3 + u4 / math.sqrt(10),
    },
    "simpson_symprod": {
        "x1": lambda u1: u1,
        "x2": lambda x1, u2: 2 * jnp.tanh(2 * x1) + u2 / math.sqrt(10),
        "x3": lambda x1, x2, u3: x1 * x2 / 2 + u3 / math.sqrt(2),
        "x4": lambda x1, u4: jnp.tanh(1.5 * x1) + math.sqrt(0.3) * u4,
    },
    "triangle_lin": {
        "x1": lambda u1: u1 + 1,
        "x2": lambda x1, u2: 10 * x1 - u2,
        "x3": lambda x1, x2, u3: x2 / 2 + x1 + u3,
    },
    "triangle_nlin": {
        "x1": lambda u1: u1 + 1,
        "x2": lambda x1, u2: 2 * x1**3 + u2,
        "x3": lambda x1, x2, u3: 20 * sigmoid(x2**2 - x1) + u3,
    },
    "largebd_nlin": {
        "x1": lambda u1: softplus(1.8 * u1) - 1,
        "x2": lambda x1, u2: u2 / 4 + 1.5 * (softplus(x1 + 1) + _OFFSET - 3),
        "x3": lambda x1, u3: _layer(x1, u3),
        "x4": lambda x2, u4: _layer(x2, u4),
        "x5": lambda x3, u5: _layer(x3, u5),
        "x6": lambda x4, u6: _layer(x4, u6),
        "x7": lambda x5, u7: _layer(x5, u7),
        "x8": lambda x6, u8: 0.3 * u8 + softplus(x6 + 1) - 1,
        "x9": lambda x7, x8, u9: (
            2 - softplus((1.3 * x7 + x8) / 3 + 1) - 0.6 * math.sqrt(2) * erfinv(2 * u9 - 1)
        ),
    },
    "back_door": {
        "z": lambda u_z: u_z,
        "x": lambda z, u_x: jnp.exp(z / 2) + u_x / 4,
        "y": lambda z, x, u_y: jnp.tanh(2 * z) + 1.5 * x - 1 + jnp.tanh(u_y),
    },
    "front_door": {
        "x": lambda u_xy, u_x: u_x + u_xy,
        "z": lambda x, u_z: jnp.exp(x / 2) + u_z / 4,
        "y": lambda z, u_xy, u_y: (z - 5) / 15 + 2 * u_y + u_xy / 2,
    },
    "m": {
        "x": lambda u_xz, u_x: u_x + u_xz,
        "z": lambda u_xz, u_yz, u_z: jnp.exp((u_xz - u_yz) / 4) + math.sqrt(10 / 3) * u_z,
        "y": lambda x, u_yz, u_y: jnp.tanh(2 * x) + 1.5 * u_y - 1 + jnp.tanh(u_yz),
    },
    "napkin": {
        "w": lambda u_xw, u_yw, u_w: u_w + u_xw + jnp.tanh(u_yw),
        "z": lambda w, u_z: w + u_z / 2,
        "x": lambda z, u_xw, u_x: z**3 / 15 + jnp.exp(u_x / 2) + u_xw / 4,
        "y": lambda x, u_yw, u_y: x - 0.2 * u_y + u_yw / 2,
    },
}
_CONFOUNDED = {"fairness": "", "fairness_xw": "xw", "fairness_xy": "xy", "fairness_yw": "yw"}

REGIONAL = tuple(_CONFOUNDED)
BENCHMARKS = (*_EQUATIONS, *REGIONAL)


@functools.cache
def benchmark(name: str) -> SCM:
    """One of the models on which Exogenous Matching was published.

    Args:
        name: One of `BENCHMARKS`.

    Returns:
        The model.

    Examples:
        >>> import cfjax
        >>> cfjax.scm.benchmark("back_door")
        SCM(z(u_z), x(z, u_x), y(z, x, u_y))

    References:
        Chen, Du and Tian, *Exogenous Matching*, 2024.
    """
    check_choice("a benchmark model", name, BENCHMARKS)
    if name in _CONFOUNDED:
        return canonical_models.fairness_model(_CONFOUNDED[name])
    equations = _EQUATIONS[name]
    inputs = (x for f in equations.values() for x in inspect.signature(f).parameters)
    law = dist.Uniform() if name == "largebd_nlin" else dist.Normal()
    return SCM({x: law for x in inputs if x not in equations}, equations)
