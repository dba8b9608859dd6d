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
from numpyro.distributions import Distribution

from cfjax import _compilation, _internals
from cfjax._arrays import Array, module_of, xp
from cfjax._checks import is_traced
from cfjax.inference.noise import discretisation, marginals, tabulation
from cfjax.inference.noise.marginals import MOST_LEVELS, Marginal
from cfjax.scm import sites
from cfjax.scm.program import Program
from cfjax.scm.structure import Structure, Values


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Law:
    """A noise as an array of independent scalars, which `assemble` may turn into the noise."""

    marginal: Marginal  # with a row for each scalar
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    assemble: Callable | None = dataclasses.field(default=None, metadata={"static": True})
    finite: bool = dataclasses.field(default=False, metadata={"static": True})


class Coordinate(NamedTuple):
    """One scalar of a noise."""

    noise: str
    element: int


def decompose(law: Distribution, shape: tuple[int, ...] | None = None) -> Law | None:
    """None for a law that can only be sampled, which the estimators then leave as it is."""
    shape, law = law.shape() if shape is None else shape, sites.unwrap(law)

    def rows(array: Array, tabulated: bool = True) -> Any:  # noqa: ANN401
        """A row for each scalar. It stays in NumPy's float64 until JAX takes it."""
        tail, own = np.shape(array)[-1:] * tabulated, module_of(array)
        array = array.reshape(law.batch_shape + tail) if tabulated else own.asarray(array, float)
        return own.broadcast_to(array, shape + tail).reshape(math.prod(shape), *tail)

    if isinstance(law, dist.Normal):
        return Law(marginals.Normal(*(rows(x, False) for x in (law.loc, law.scale))), shape)
    if isinstance(law, dist.Uniform):
        return Law(marginals.Uniform(*(rows(x, False) for x in (law.low, law.high))), shape)
    if isinstance(law, dist.MultivariateNormal | dist.LowRankMultivariateNormal):
        return Law(marginals.Normal(rows(0.0, False), rows(1.0, False)), shape, _correlate)
    if is_traced(law) and not law.is_discrete:  # a table needs numbers, so it is a standard law's
        with jax.ensure_compile_time_eval():
            standard, _ = sites.standardise(law) or (None, None)
        if standard is None or is_traced(standard):
            return None
        with _internals.untraced():
            found = decompose(standard, shape)
        return found and dataclasses.replace(found, assemble=_rescale)
    if isinstance(law, dist.Dirichlet):
        gammas = decompose(dist.Gamma(law.concentration), shape)
        return gammas and dataclasses.replace(gammas, assemble=_normalise)
    if law.event_shape:
        return None
    if not law.is_discrete:
        table = tabulation.quantiles(law)
        return table and Law(marginals.Table(*map(rows, table)), shape)
    if (listed := tabulation.masses(law)) is None:
        return None
    levels, log_masses = np.broadcast_to(listed[0], listed[1].shape), listed[1]
    if isinstance(law, dist.CategoricalProbs | dist.CategoricalLogits):
        levels = xp.argsort(log_masses)  # rare levels go in the tail, where floats are dense
        log_masses = xp.take_along_axis(log_masses, levels, 1)
    discrete = marginals.Discrete(*map(rows, tabulation.discrete(levels, log_masses)))
    return Law(discrete, shape, finite=tabulation.support(law) is not None)


def _correlate(law: Any, normals: jax.Array) -> jax.Array:  # noqa: ANN401
    """Row i's sum stops at column i, which shows that it depends on no later scalar."""
    sums = jnp.cumsum(law.scale_tril * normals[..., None, :], axis=-1)
    return law.loc + sums.reshape(*sums.shape[:-2], -1)[..., :: sums.shape[-1] + 1]


def _rescale(law: Distribution, scalars: jax.Array) -> jax.Array:
    return sites.standardise(law)[1](scalars)  # type: ignore[index]


def _normalise(law: Distribution, gammas: jax.Array) -> jax.Array:
    return gammas / gammas.sum(axis=-1, keepdims=True)


@jax.tree_util.register_pytree_with_keys_class
class Space:
    """The coordinates of a program's noise, in the order that they are drawn.

    Discrete noise comes first, since it cannot meet a thin constraint. The rest is in causal order,
    with shared noise before the private noise of the first variable that uses it.

    It is a pytree of the model's numbers and the laws' tables, which are made at their first use.
    """

    def __init__(self, program: Program) -> None:
        self.program, self.precision = program, jnp.result_type(float)

    @property
    def structure(self) -> Structure:
        return self.program.structure

    @functools.cached_property
    def laws(self) -> dict[str, Law]:
        """The noises that have coordinates."""
        inputs = [self.structure.equations[name].inputs for name in self.structure.graph.variables]
        laws = {name: law for name in self.program.noises if (law := self._law(name))}

        def rank(name: str) -> tuple[bool, int, int]:
            users = [place for place, names in enumerate(inputs) if name in names]
            return not isinstance(laws[name].marginal, marginals.Discrete), users[0], -len(users)

        return {name: laws[name] for name in sorted(laws, key=rank)}

    def _law(self, name: str) -> Law | None:
        model = self.program.model
        if cells := discretisation.find(model, name, self.precision):
            return Law(cells, (), finite=True)
        if is_traced(law := model.noise[name]):
            return decompose(law)
        numbers = () if name in self.structure.fixed_laws else jax.tree.leaves(law)
        key = "law", name, *(np.asarray(x).tobytes() for x in numbers)
        return _compilation.cached(model, key, lambda: decompose(law))

    def tree_flatten_with_keys(self) -> tuple[tuple, tuple]:
        key = jax.tree_util.GetAttrKey
        children = (key("program"), self.program), (key("laws"), self.laws)
        return children, (tuple(self.laws), self.precision)

    @classmethod
    def tree_unflatten(cls, static: tuple, children: tuple) -> "Space":
        space, (program, laws) = object.__new__(cls), children
        space.program, space.precision = program, static[1]
        space.laws = {name: laws[name] for name in static[0]}
        return space

    @functools.cached_property
    def coordinates(self) -> list[Coordinate]:
        """Every scalar. Elsewhere, a coordinate is an index into this list."""
        sizes = {name: math.prod(law.shape) for name, law in self.laws.items()}
        return [Coordinate(name, i) for name, size in sizes.items() for i in range(size)]

    def family(self, coordinate: int) -> type:
        """The class of a coordinate's marginal."""
        return type(self.laws[self.coordinates[coordinate].noise].marginal)

    def is_discrete(self, coordinate: int) -> bool:
        return self.family(coordinate) is marginals.Discrete

    def can_truncate(self, coordinate: int) -> bool:
        """Truncating a discrete coordinate runs the model on each of its levels."""
        law = self.laws[self.coordinates[coordinate].noise].marginal
        return not isinstance(law, marginals.Discrete) or law.values.shape[1] <= MOST_LEVELS

    def marginal(self, coordinate: int) -> Marginal:
        name, element = self.coordinates[coordinate]
        return jax.tree.map(lambda x: _to_array(x[element]), self.laws[name].marginal)

    def start(self, key: jax.Array | None, normals: jax.Array) -> Values:
        """A unit from the prior: the scalars at `normals`, and a draw of each other noise."""
        point, used = {}, 0
        if self.opaque:
            key = jax.random.key(0) if key is None else key
            point = self.program.model.sample_noise(key, names=self.opaque)
        for name, law in self.laws.items():
            size, convert = math.prod(law.shape), type(law.marginal).from_normal
            if not isinstance(law.marginal, marginals.Normal | marginals.Uniform):
                convert = jax.vmap(convert)
            values = convert(jax.tree.map(_to_array, law.marginal), normals[used : used + size])
            point[name] = values.reshape(law.shape).astype(self.structure.types[name].dtype)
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
        laws = self.program.model.noise
        return point | {
            name: law.assemble(sites.unwrap(laws[name]), point[name])
            for name, law in self.laws.items()
            if law.assemble
        }


def _to_array(array: Array) -> Array:
    return xp.asarray(array, float if array.dtype.kind == "f" else int)
