"""The regional canonical models: random tables of bits, indexed by parents and regions of noise."""

import functools
import math
import operator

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
    sides = ((low[:, i] <= u) & (u < high[:, i]) for i, u in enumerate(inputs[:count]))
    region = jnp.where(functools.reduce(operator.and_, sides), np.arange(_BOXES), _BOXES).min()
    column, used = 0, 0
    for bits in inputs[count:]:
        column += (bits.astype(int).ravel() << used + np.arange(bits.size)).sum()
        used += bits.size
    return jnp.asarray(table)[region, column].astype(int).squeeze()


def units(model: SCM) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """A unit for each combination of regions that a fairness model can have, and its probability.

    Units in the same regions agree in every world, so sums over these are exact.
    """
    boxes = {name: model._equations[name].function.args[0] for name in _PARENTS}  # type: ignore[attr-defined]
    points, widths = _cells([x[..., 0] for x in boxes.values() if x.shape[-1] > 1])
    masses, examples = [], {}
    for name, (low, high) in boxes.items():
        own, own_widths = _cells([low[:, -1], high[:, -1]])
        grid = np.stack(np.broadcast_arrays(points[:, None], own), -1)[..., None, -low.shape[-1] :]
        inside = ((low <= grid) & (grid < high)).all(axis=-1)
        regions = np.where(inside.any(axis=-1), inside.argmax(axis=-1), _BOXES)
        shares = (regions[:, None] == np.unique(regions)[:, None]) * own_widths
        masses.append(shares.sum(axis=-1))  # of each region, in each cell of the shared noise
        examples[f"u_{name}"] = own[shares.argmax(axis=-1)]
    joint = np.einsum("s,sa,sb,sc,sd->abcd", widths, *masses)
    found = np.nonzero(joint)
    parts = zip(masses, found, strict=True)
    cells = math.prod((x[:, i] for x, i in parts), start=widths[:, None]).argmax(axis=0)
    noise = {name: x[cells, i] for (name, x), i in zip(examples.items(), found, strict=True)}
    return {name: noise.get(name, points[cells]) for name in model.noise}, joint[found]


def _cells(cuts: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The middles and the widths of the cells that some numbers cut [0, 1] into."""
    ends = np.unique(np.append(cuts, [0, 1]))
    return (ends[1:] + ends[:-1]) / 2, np.diff(ends)
