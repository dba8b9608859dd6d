"""The structural causal model."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pandas as pd
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, Uniform

from cfjax._checks import check_choice, check_count, check_key, is_traced
from cfjax._devices import full_precision
from cfjax.scm import domains as domain_levels
from cfjax.scm.domains import Domain
from cfjax.scm.equations import Definition, read
from cfjax.scm.graph import Graph
from cfjax.tables import cells

if TYPE_CHECKING:
    from cfjax.scm.binding import Bound

Values = dict[str, jax.Array]


class SCM:
    """Independent noises, and an equation for each variable.

    Args:
        noise: A numpyro distribution for each noise. A noise's shape is its batch shape plus its
            event shape. A noise that several equations use confounds their variables.
        equations: A JAX function for each variable, written for one unit. Its argument names are
            the variables and noises that it uses. The pair `(names, function)` gives them apart.
        domains: For any variable, its labels in the order of their codes 0, 1, …; its possible
            numbers; a dict from labels to numbers; or "discrete". Each makes `==` a mass. Other
            variables are continuous where continuous noise moves them smoothly.

    Attributes:
        noise: The distributions, by name.
        variables: The variables' names, causes first.
        graph: The causal graph.
    """

    def __init__(
        self,
        noise: Mapping[str, Distribution],
        equations: Mapping[str, Definition],
        domains: Mapping[str, Domain] | None = None,
    ) -> None:
        """Checks the model by tracing each equation once."""
        if not equations:
            raise ValueError("a model needs at least one equation")
        for name, law in noise.items():
            if not isinstance(law, Distribution):
                raise TypeError(f"the noise {name!r} must be a numpyro distribution; got {law!r}")
            if isinstance(law, Uniform) and not np.all(np.less(law.low, law.high)):
                raise ValueError(f"the noise {name!r} needs low < high; got {law.low}, {law.high}")
            if name in equations:
                raise ValueError(f"{name!r} is both a noise and a variable: rename one of them")
        self.noise = MappingProxyType(dict(noise))
        self._equations = {n: read(n, f, [*equations, *noise]) for n, f in equations.items()}
        self._levels = {}
        for name, domain in (domains or {}).items():
            check_choice("a variable in domains", name, equations)
            self._levels[name] = domain_levels.read(name, domain)
            self._equations[name] = dataclasses.replace(self._equations[name], discrete=True)
        self.graph = self._read_graph()
        self.variables = self.graph.variables
        self._check()

    def _check(self) -> None:
        self._types(jnp.result_type(float))
        for name, levels in self._levels.items():
            if levels:  # labels that miss a value would describe another variable
                drawn = np.asarray(self._sample(jax.random.key(0), 1000, {})[name])
                listed = np.array([*levels.values()], np.float32)
                if (other := np.setdiff1d(drawn.astype(np.float32), listed)).size:
                    raise ValueError(
                        f"{name!r} takes the value {other[0]:g}, which its domain {levels} lacks"
                    )

    def _caveats(self, queries: "Sequence[Bound]", chances: np.ndarray) -> tuple[str, ...]:
        """What answers rest on besides the model. `chances` are the probabilities among them."""
        return ()

    def __deepcopy__(self, memo: dict) -> "SCM":
        return self  # a model never changes, and it holds its compiled code

    def __repr__(self) -> str:
        terms = (f"{name}({', '.join(self._equations[name].inputs)})" for name in self.variables)
        return f"SCM({', '.join(terms)})"

    def sample(
        self, key: jax.Array, num_samples: int, do: Mapping[str, ArrayLike | str] | None = None
    ) -> Values:
        """Draws units. One key gives the same units under any intervention.

        Args:
            key: The random key.
            num_samples: The number of units.
            do: The value or label to force on any variable: one for all units, or one for each.

        Returns:
            An array for each variable, with a row for each unit. Levels are given by their codes.
        """
        check_key(key)
        check_count("num_samples", num_samples)
        forced = {}
        for name, given in (do or {}).items():
            value, shape = self._force(name, given), self._type(name).shape
            if value.shape not in ((), shape, (num_samples, *shape)):
                raise ValueError(
                    f"do({name}=...) needs shape {shape}, or {(num_samples, *shape)} for a value "
                    f"for each unit; got shape {value.shape}"
                )
            forced[name] = jnp.broadcast_to(value, (num_samples, *shape))
        values = self._sample(key, num_samples, forced)
        if not is_traced(values):
            for name in self.variables:
                if count := np.isnan(values[name]).reshape(num_samples, -1).any(axis=1).sum():
                    raise ValueError(
                        f"the equation for {name!r} gave NaN for {count} of {num_samples} units"
                    )
        return {name: values[name] for name in self.variables}

    @full_precision()
    def _sample(self, key: jax.Array, num_samples: int, forced: Values) -> Values:
        return self._sampler(key, num_samples, forced)

    @functools.cached_property
    def _sampler(self) -> jax.stages.Wrapped:
        def sample(key: jax.Array, num_samples: int, forced: Values) -> Values:
            return jax.vmap(self._solve, axis_size=num_samples)(
                self._sample_noise(key, (num_samples,)), forced
            )

        return jax.jit(sample, static_argnums=1)

    def _sample_noise(
        self, key: jax.Array, shape: tuple[int, ...] = (), names: Collection[str] | None = None
    ) -> Values:
        return {
            name: law.sample(jax.random.fold_in(key, index), shape)
            for index, (name, law) in enumerate(self.noise.items())
            if names is None or name in names
        }

    def _solve(self, noise: Values, forced: Values) -> Values:
        values = noise | forced
        for name in self.variables:
            if name not in forced:
                equation = self._equations[name]
                values[name] = equation(*(values[parent] for parent in equation.inputs))
        return {name: values[name] for name in self.variables}

    def _read_graph(self) -> Graph:
        declared = list(self._equations)
        graph = nx.DiGraph()
        graph.add_nodes_from(declared)
        for name, equation in self._equations.items():
            graph.add_edges_from((p, name) for p in equation.inputs if p not in self.noise)
        if not nx.is_directed_acyclic_graph(graph):
            cycle = [cause for cause, _ in nx.find_cycle(graph)]
            raise ValueError(
                f"the equations form a cycle, {' → '.join([*cycle, cycle[0]])}. Remove one of "
                "these parents, or give each step in time its own variable"
            )
        order = tuple(nx.lexicographical_topological_sort(graph, key=declared.index))
        users = ([n for n in order if noise in self._equations[n].inputs] for noise in self.noise)
        pairs = (pair for names in users for pair in itertools.combinations(names, 2))
        return Graph(order, tuple(graph.edges), tuple(dict.fromkeys(pairs)))

    def _types(self, precision: np.dtype) -> dict[str, jax.ShapeDtypeStruct]:
        """The shape and dtype of each noise and variable, which JAX's x64 setting changes."""
        cache = self.__dict__.setdefault("_type_cache", {})
        if precision not in cache:
            noise = jax.eval_shape(lambda: self._sample_noise(jax.random.key(0)))
            cache[precision] = noise | jax.eval_shape(lambda u: self._solve(u, {}), noise)
        return cache[precision]

    @functools.cached_property
    def _runs_in_double(self) -> bool:
        """Not if an equation mixes float32 of its own with JAX's default, as in a loop's carry."""
        try:
            with jax.enable_x64(True):
                self._types(np.dtype(np.float64))
        except ValueError:
            return False
        return True

    def _type(self, name: str) -> jax.ShapeDtypeStruct:
        return self._types(jnp.result_type(float))[name]

    def _force(self, name: str, value: object) -> np.ndarray | jax.Array:
        """An intervention's value, in the variable's own dtype unless that would change it."""
        check_choice("a variable", name, self.variables)
        if is_traced(value):
            return jnp.asarray(value)
        array = as_constant(value)
        array = domain_levels.encode(repr(name), self._levels.get(name, {}), array, member=True)
        with np.errstate(invalid="ignore"):
            cast = array.astype(self._type(name).dtype)
        return cast if np.array_equal(cast, array) else array.astype(jnp.result_type(float))


def as_constant(value: object) -> np.ndarray:
    """Numbers or labels, as an array. Dates and durations are seconds."""
    array = np.asarray(value)
    if array.dtype.kind in "OMm":
        column = pd.Series(array.ravel())
        if (form := cells.form_of(column)) in ("date", "duration"):
            array = cells.read_numbers(column, form).reshape(array.shape)
    if array.dtype == object and pd.api.types.infer_dtype(array, skipna=False) == "string":
        array = array.astype(str)  # as pandas holds them
    if array.dtype.kind not in "biufU":
        raise TypeError(f"expected numbers or labels; got {value!r}")
    if not array.size or (array.dtype.kind == "f" and np.isnan(array).any()):
        raise ValueError(f"a threshold or intervention cannot be empty or NaN; got {value!r}")
    return array
