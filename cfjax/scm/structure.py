"""All of a model that is static: its equations and graph, and the types of its numbers."""

import dataclasses
import functools
import hashlib
import itertools
import weakref
from collections import UserDict, defaultdict
from collections.abc import Collection, Hashable, Mapping
from graphlib import CycleError
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from numpyro.distributions import Distribution

from cfjax._checks import check_choice, is_traced
from cfjax.scm import domains as domain_levels
from cfjax.scm import jaxprs
from cfjax.scm.domains import Domain
from cfjax.scm.equations import Definition, Params, read
from cfjax.scm.graph import Graph, topological_order

Values = dict[str, jax.Array]
Stacks = dict[tuple[str, ...], jax.Array]  # an array with a row for each of some noises
Laws = Mapping[str, Distribution]
_KNOWN = weakref.WeakValueDictionary[Hashable, "Structure"]()


@jax.tree_util.register_static
class Structure:
    """Equal structures are one object, whose `cache` has their plans and compiled code.

    Attributes:
        equations: By name, in the order that they were declared.
        levels: For each variable with a domain, the value that stands for each label.
        noises: Their names, in the order that they were declared.
        fixed_laws: The laws that are no pytrees, and so belong to the structure.
        leaves: The shape and dtype of the other laws' parameters, and of the model's.
        closes_over_tracer: Whether an equation holds a traced value that is no parameter.
    """

    def __init__(
        self,
        noise: Laws,
        fixed_laws: Laws,
        equations: Mapping[str, Definition],
        domains: Mapping[str, Domain],
        params: Params,
    ) -> None:
        self.definitions, self.domains, self.noises = dict(equations), dict(domains), tuple(noise)
        known = dict.fromkeys([*equations, *noise, *params])
        self.equations = {name: read(name, f, known, params) for name, f in equations.items()}
        self.levels = {}
        for name, domain in domains.items():
            check_choice("a variable in domains", name, equations)
            self.levels[name] = domain_levels.read(name, domain)
            self.equations[name] = dataclasses.replace(self.equations[name], discrete=True)
        self.graph = self._read_graph()
        self.fixed_laws = dict(fixed_laws)
        laws = {name: law for name, law in noise.items() if name not in fixed_laws}
        self.leaves = jax.tree.map(_type, (laws, dict(params)))
        self._cache = weakref.ref(UserDict[Hashable, object]())
        self._traces: dict[bool, tuple[core.ClosedJaxpr, dict]] = {}
        self.closes_over_tracer = is_traced(self._trace()[0].consts)

    @property
    def structure(self) -> "Structure":
        return self

    @property
    def cache(self) -> UserDict:
        """Its models hold it. The structure does not, since JAX keeps that after tracing one."""
        if (cache := self._cache()) is None:
            self._cache = weakref.ref(cache := UserDict[Hashable, object]())
        return cache

    def shared(self) -> "Structure":
        """The living structure that equals this one, or else this one."""
        if self.closes_over_tracer:
            return self
        key = (
            tuple((x.name, x.names, id(x.function), x.discrete) for x in self.equations.values()),
            (self.noises, tuple(map(id, self.fixed_laws.values())), repr(self.levels)),
            (jax.tree.structure(self.leaves), self._digest(jax.enable_x64.value)),
        )
        known = _KNOWN.setdefault(key, self)
        others = known._traces.keys() - self._traces.keys()
        if any(known._digest(double) != self._digest(double) for double in others):
            known = _KNOWN[key] = self
        return known

    def _digest(self, double: bool) -> bytes:
        """Of what the functions compute, since one may read a global that has changed."""
        with jax.enable_x64(double):
            closed = self._trace()[0]
        digest = hashlib.sha256(closed.jaxpr.pretty_print(use_color=False).encode())
        inner = jax.tree.leaves([[*step.params.values()] for step in jaxprs.walk(closed.jaxpr)])
        for value in (y for x in (closed, *inner) if isinstance(x, type(closed)) for y in x.consts):
            is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
            digest.update(np.asarray(jax.random.key_data(value) if is_key else value).tobytes())
        return digest.digest()

    @property
    def types(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The shape and dtype of each noise and variable, which JAX's x64 setting changes."""
        return self._trace()[1]

    @functools.cached_property
    def runs_in_double(self) -> bool:
        """Not if an equation mixes float32 of its own with JAX's default, as in a loop's carry."""
        try:
            with jax.enable_x64(True):
                self._trace()
        except ValueError:
            return False
        return True

    def _trace(self) -> tuple[core.ClosedJaxpr, dict[str, jax.ShapeDtypeStruct]]:
        def run(laws: Laws, params: Params) -> Values:
            noise = unstack(self.sample_noise(laws, jax.random.key(0)))
            return noise | self.solve(params, noise)

        if (double := jax.enable_x64.value) not in self._traces:
            self._traces[double] = jax.make_jaxpr(run, return_shape=True)(*self.abstract_leaves)
        return self._traces[double]

    @property
    def abstract_leaves(self) -> tuple[Laws, Params]:
        """`leaves`, in JAX's precision."""
        canonical = jax.dtypes.canonicalize_dtype
        return jax.tree.map(lambda x: x.update(dtype=canonical(x.dtype)), self.leaves)

    def sample_noise(
        self,
        laws: Laws,
        key: jax.Array,
        shape: tuple[int, ...] = (),
        names: Collection[str] | None = None,
    ) -> Stacks:
        """Draws the noises `names`. Laws of one family draw together, so that they compile once."""
        families, found = defaultdict(list), Stacks()
        for index, name in enumerate(self.noises):
            if name in self.fixed_laws and (names is None or name in names):
                own = jax.random.fold_in(key, index)
                found[name,] = self.fixed_laws[name].sample(own, shape)[None]
            elif names is None or name in names:
                leaves, form = jax.tree.flatten(laws[name])
                families[form, *map(_type, leaves)].append(index)
        for indices in families.values():
            members = tuple(self.noises[index] for index in indices)
            family = jax.tree.map(lambda *x: jnp.stack(x), *(laws[name] for name in members))
            draw = jax.vmap(lambda law, i: law.sample(jax.random.fold_in(key, i), shape))
            found[members] = draw(family, np.array(indices))
        return found

    def solve(
        self,
        params: Params,
        noise: Values,
        forced: Values | None = None,
        where: Values | None = None,
    ) -> Values:
        """One unit's variables. Each of `forced` holds, or only if its flag in `where` is true."""
        values, where = noise | (forced := forced or {}), where or {}
        for name in self.graph.variables:
            if name not in forced or name in where:
                equation = self.equations[name]
                free = equation(*(values[parent] for parent in equation.inputs), params=params)
                values[name] = jnp.where(where[name], forced[name], free) if name in where else free
        return {name: values[name] for name in self.graph.variables}

    def force(self, name: str, value: object) -> np.ndarray | jax.Array:
        """An intervention's value, in the variable's own dtype unless that would change it."""
        check_choice("a variable", name, self.graph.variables)
        dtype = self.types[name].dtype
        if is_traced(value):
            return jnp.asarray(value, dtype if dtype.kind == "f" else None)
        array = domain_levels.as_constant(value)
        array = domain_levels.encode(repr(name), self.levels.get(name, {}), array, member=True)
        with np.errstate(invalid="ignore"):
            cast = array.astype(dtype)
        return cast if np.array_equal(cast, array) else array.astype(jnp.result_type(float))

    def _read_graph(self) -> Graph:
        inputs = {name: equation.inputs for name, equation in self.equations.items()}
        edges = tuple((a, b) for a in inputs for b in inputs if a in inputs[b])
        try:
            order = topological_order(list(inputs), edges)
        except CycleError as error:
            raise ValueError(
                f"the equations form a cycle, {' → '.join(error.args[1])}. Remove one of these "
                "parents, or give each step in time its own variable"
            ) from None
        users = ([name for name in order if noise in inputs[name]] for noise in self.noises)
        pairs = (pair for names in users for pair in itertools.combinations(names, 2))
        return Graph(order, edges, tuple(dict.fromkeys(pairs)))


def unstack(stacks: Stacks) -> Values:
    """Each noise by its name."""
    return {name: x for names in stacks for name, x in zip(names, stacks[names], strict=True)}


def as_leaf(value: Any, real: bool = False) -> np.ndarray | jax.Array:  # noqa: ANN401
    """A number in the one dtype of its kind, so that any other of that kind reuses its code.

    It keeps float64's digits until JAX takes it. With `real`, a whole number becomes a float.
    """
    array = value if is_traced(value) else np.asarray(value)
    if not jnp.issubdtype(array.dtype, jnp.number) and array.dtype != bool:
        raise TypeError(f"a parameter must hold numbers; got {value!r}")
    if real or jnp.issubdtype(array.dtype, jnp.floating):
        array = array.astype(float)
    else:
        array = array.astype(int if array.dtype.kind == "i" else array.dtype)
    if isinstance(array, np.ndarray):  # which `astype` has copied
        array.flags.writeable = False
    return array


def _type(leaf: Any) -> jax.ShapeDtypeStruct:  # noqa: ANN401
    widest = {"f": np.float64, "i": np.int64}.get(leaf.dtype.kind, leaf.dtype)
    return jax.ShapeDtypeStruct(leaf.shape, widest)
