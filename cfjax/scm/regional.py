"""The regional canonical models: random tables of bits, indexed by parents and regions of noise."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from cfjax.scm.equations import Definition
from cfjax.scm.model import SCM

_PARENTS = {"z": (), "x": ("z",), "w": ("z", "x"), "y": ("z", "x", "w")}
_BITS = {"z": 16, "x": 1, "w": 1, "y": 1}
_BOXES = 50


def fairness_model(confounded: str) -> SCM:
    """The graph Z → X → W → Y with every shortcut. The variables in `confounded` share a noise."""
    random = np.random.RandomState(0)  # the one NumPy stream that will never change
    noise = {f"u_{name}": dist.Uniform() for name in (confounded, *_PARENTS) if name}
    equations: dict[str, Definition] = {}
    for name, parents in _PARENTS.items():
        noises = [f"u_{confounded}"] * (name in confounded) + [f"u_{name}"]
        boxes = np.sort(random.uniform(size=(2, _BOXES, len(noises))), axis=0)
        shape = (_BOXES + 1, 2 ** sum(_BITS[parent] for parent in parents), _BITS[name])
        table = random.randint(2, size=shape, dtype=np.uint8)
        equations[name] = ([*noises, *parents], functools.partial(_look_up, boxes, table))
    return SCM(noise, equations)


def _look_up(boxes: np.ndarray, table: np.ndarray, *inputs: jax.Array) -> jax.Array:
    """The noise's region is the first box that holds it, or one more if none does."""
    (low, high), count = boxes, boxes.shape[-1]
    point = jnp.stack(inputs[:count])
    region = jnp.argmax(jnp.append(((low <= point) & (point < high)).all(axis=1), True))
    bits = jnp.hstack([0, *inputs[count:]]).astype(int)
    column = bits[1:] @ 2 ** np.arange(len(bits) - 1)
    return jnp.asarray(table)[region, column].astype(int).squeeze()
