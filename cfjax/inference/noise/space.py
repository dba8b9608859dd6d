"""A query's noise, as independent scalar coordinates."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.typing import ArrayLike
from numpyro.distributions import Distribution

from cfjax.inference.noise import discretisation, marginals, tabulation
from cfjax.inference.noise.marginals import MOST_LEVELS, Marginal
from cfjax.scm.program import Program
from cfjax.scm.structure import Values


class Law(NamedTuple):
    """A noise as `assemble` of an array of independent scalars."""

    marginal: Marginal  # with a row for each scalar
    shape: tuple[int, ...]
    assemble: Callable[[jax.Array], jax.Array] = lambda scalars: scalars
    finite: bool = False


class Coordinate(NamedTuple):
    """One scalar of a noise."""

    noise: str
    element: int


@functools.lru_cache(maxsize=256)
def decompose(law: Distribution) -> Law | None:
    """None for a law that can only be sampled, which the estimators then leave as it is."""
    shape = law.shape()
    while isinstance(law, dist.Independent | dist.ExpandedDistribution):
        law = law.base_dist

    def rows(array: ArrayLike, tabulated: bool = True) -> Any:  # noqa: ANN401
        """A row for each scalar. It stays in NumPy's float64 until `Space` knows the precision."""
        tail = np.shape(array)[-1:] * tabulated
        array = np.reshape(array, law.batch_shape + tail) if tabulated else np.asarray(array, float)
        return np.broadcast_to(array, shape + tail).reshape(math.prod(shape), *tail)

    if isinstance(law, dist.Normal):
        return Law(marginals.Normal(*(rows(x, False) for x in (law.loc, law.scale))), shape)
    if isinstance(law, dist.Uniform):
        return Law(marginals.Uniform(*(rows(x, False) for x in (law.low, law.high))), shape)
    if isinstance(law, dist.MultivariateNormal | dist.LowRankMultivariateNormal):
        loc, root = np.asarray(law.loc), np.asarray(law.scale_tril)
        standard = marginals.Normal(rows(0.0, False), rows(1.0, False))
        return Law(standard, shape, lambda z: loc + jnp.einsum("...ij,...j->...i", root, z))
    if isinstance(law, dist.Dirichlet):
        gammas = decompose(dist.Gamma(law.concentration).expand(shape))
        return gammas and gammas._replace(assemble=lambda g: g / g.sum(axis=-1, keepdims=True))
    if law.event_shape:
        return None
    if not law.is_discrete:
        table = tabulation.quantiles(law)
        return table and Law(marginals.Table(*map(rows, table)), shape)
    if (found := tabulation.masses(law)) is None:
        return None
    levels, log_masses = np.broadcast_arrays(*found)
    if isinstance(law, dist.CategoricalProbs | dist.CategoricalLogits):
        order = np.argsort(log_masses)  # rare levels go in the tail, where floats are dense
        levels, log_masses = (np.take_along_axis(x, order, 1) for x in (levels, log_masses))
    discrete = marginals.Discrete(*map(rows, tabulation.discrete(levels, log_masses)))
    return Law(discrete, shape, finite=tabulation.is_finite(law))


@dataclasses.dataclass(frozen=True)
class Space:
    """The coordinates of a program's noise, in the order that they are drawn.

    Discrete noise comes first, since it cannot meet a thin constraint. The rest is in causal order,
    with shared noise before the private noise of the first variable that uses it.
    """

    program: Program
    precision: np.dtype = dataclasses.field(default_factory=lambda: jnp.result_type(float))

    @functools.cached_property
    def laws(self) -> dict[str, Law]:
        """The noises that have coordinates."""
        model = self.program.model
        inputs = [model.structure.equations[name].inputs for name in model.variables]
        laws = {name: law for name in self.program.noises if (law := self._law(name))}

        def rank(name: str) -> tuple[bool, int, int]:
            users = [place for place, names in enumerate(inputs) if name in names]
            return not isinstance(laws[name].marginal, marginals.Discrete), users[0], -len(users)

        return {name: laws[name] for name in sorted(laws, key=rank)}

    def _law(self, name: str) -> Law | None:
        if found := discretisation.find(self.program.model, name, self.precision):
            return Law(found, (), finite=True)
        return decompose(self.program.model.noise[name])

    @functools.cached_property
    def coordinates(self) -> list[Coordinate]:
        """Every scalar. Elsewhere, a coordinate is an index into this list."""
        sizes = {name: math.prod(law.shape) for name, law in self.laws.items()}
        return [Coordinate(name, i) for name, size in sizes.items() for i in range(size)]

    def is_discrete(self, coordinate: int) -> bool:
        return isinstance(
            self.laws[self.coordinates[coordinate].noise].marginal, marginals.Discrete
        )

    def can_truncate(self, coordinate: int) -> bool:
        """Truncating a discrete coordinate runs the model on each of its levels."""
        law = self.laws[self.coordinates[coordinate].noise].marginal
        return not isinstance(law, marginals.Discrete) or law.values.shape[1] <= MOST_LEVELS

    def marginal(self, coordinate: int) -> Marginal:
        name, element = self.coordinates[coordinate]
        return jax.tree.map(lambda x: _to_jax(x[element]), self.laws[name].marginal)

    def start(self, key: jax.Array, normals: jax.Array) -> Values:
        """A unit from the prior: the scalars at `normals`, and a draw of each other noise."""
        point, used = self.program.model.sample_noise(key, names=self.opaque), 0
        for name, law in self.laws.items():
            size, convert = math.prod(law.shape), type(law.marginal).from_normal
            values = jax.vmap(convert)(jax.tree.map(_to_jax, law.marginal), normals[used:][:size])
            point[name] = values.reshape(law.shape).astype(
                self.program.model.structure.types[name].dtype
            )
            used += size
        return point

    @property
    def opaque(self) -> list[str]:
        """The noises that have no coordinates."""
        return [name for name in self.program.noises if name not in self.laws]

    def get(self, point: Values, coordinate: int) -> jax.Array:
        name, element = self.coordinates[coordinate]
        return point[name].ravel()[element]

    def put(self, point: Values, coordinate: int, value: jax.Array) -> Values:
        name, element = self.coordinates[coordinate]
        old = point[name]
        if old.shape:
            value = jnp.where(np.arange(old.size).reshape(old.shape) == element, value, old)
        return point | {name: value.astype(old.dtype)}

    def noise(self, point: Values) -> Values:
        """The noise as the model takes it."""
        return point | {name: law.assemble(point[name]) for name, law in self.laws.items()}


def _to_jax(array: np.ndarray) -> jax.Array:
    return jnp.asarray(array, float if array.dtype.kind == "f" else int)
