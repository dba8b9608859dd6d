"""The regional canonical models: random tables of bits, indexed by parents and regions of noise."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from cfjax.scm.equations import Definition
from cfjax.scm.model import SCM

_PARENTS = {"z": (), "x": ("z",), "w": ("z", "x"), "y": ("z", "x", "w")}
_BITS = {"z": 16, "x": 1, "w": 1, "y": 1}
_BOXES = 50


@dataclasses.dataclass(frozen=True, eq=False)
class _Mechanism:
    """A noise's region is the first box that holds it, or one more if none does."""

    boxes: np.ndarray  # (2, boxes, noises)
    table: np.ndarray  # (regions, the parents' values, bits)

    def regions(self, *axes: np.ndarray) -> np.ndarray:
        """The region at each point of a grid."""
        points = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)[..., None, :]
        inside = ((self.boxes[0] <= points) & (points < self.boxes[1])).all(axis=-1)
        return np.where(inside.any(axis=-1), inside.argmax(axis=-1), _BOXES)

    @functools.cached_property
    def _grid(self) -> tuple[np.ndarray, np.ndarray]:
        """The boxes' sides along each noise, and the region of each cell between them."""
        cuts = np.sort(self.boxes.reshape(2 * _BOXES, -1).T)
        return cuts, self.regions(*(_cells([x])[0] for x in cuts))

    def __call__(self, *inputs: jax.Array) -> jax.Array:
        (cuts, regions), column, used = self._grid, jnp.zeros((), int), 0
        cell = tuple((x <= u).sum() for x, u in zip(cuts, inputs, strict=False))
        for bits in inputs[len(cuts) :]:
            column += (bits.astype(int).ravel() << used + np.arange(bits.size)).sum()
            used += bits.size
        return jnp.asarray(self.table)[jnp.asarray(regions)[cell], column].astype(int).squeeze()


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
        equations[name] = ([*noises, *parents], _Mechanism(boxes, table))
    return SCM(noise, equations)


def units(model: SCM) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """A unit for each combination of regions that a fairness model can have, and its probability.

    Units in the same regions agree in every world, so sums over these are exact.
    """
    mechanisms: dict = {name: model.structure.equations[name].function for name in _PARENTS}
    points, widths = _cells([x.boxes[..., 0] for x in mechanisms.values() if x.boxes.shape[2] > 1])
    masses, examples = [], {}
    for name, mechanism in mechanisms.items():
        own, own_widths = _cells([mechanism.boxes[..., -1]])
        regions = mechanism.regions(*[points, own][-mechanism.boxes.shape[2] :])
        regions = np.broadcast_to(regions, (len(points), len(own)))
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
