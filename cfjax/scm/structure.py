"""All of a model that is static: its equations and graph, and the types of its numbers."""

import dataclasses
import functools
import itertools
import re
import weakref
import zlib
from collections import UserDict, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from graphlib import CycleError
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.typing import ArrayLike
from numpyro.distributions import Distribution

from cfjax._checks import check_choice, is_traced
from cfjax.scm import cpt, jaxprs
from cfjax.scm import domains as domain_levels
from cfjax.scm.cpt import CPT, Lookup
from cfjax.scm.domains import Domain
from cfjax.scm.equations import Definition, Equation, Params, read
from cfjax.scm.graph import Graph, topological_order

Values = dict[str, jax.Array]
Stacks = dict[tuple[str, ...], jax.Array]  # an array with a row for each of some noises
Laws = Mapping[str, Distribution]
_KNOWN = weakref.WeakValueDictionary[Hashable, "Structure"]()


class _Traces(NamedTuple):
    """Those in one precision."""

    types: dict[str, jax.ShapeDtypeStruct]
    kinds: dict[Hashable, core.ClosedJaxpr]
    first: list[core.ClosedJaxpr]  # the kinds that the model has with no intervention
    params: Params

    def of(self, equation: Equation, inputs: Sequence[jax.ShapeDtypeStruct]) -> core.ClosedJaxpr:
        own = [self.params[name] for name in equation.parameters]
        roles = tuple(x if x in equation.parameters else None for x in equation.names)
        key = id(equation.function), equation.names[equation.positional :], roles
        key += tuple((x.shape, x.dtype) for x in inputs)  # type: ignore[assignment]
        if key not in self.kinds:
            self.kinds[key] = jax.make_jaxpr(lambda *x: equation._run(*x))(list(inputs), own)
        return self.kinds[key]


def _result(closed: core.ClosedJaxpr) -> jax.ShapeDtypeStruct:
    (x,) = closed.out_avals
    return jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type)


@jax.tree_util.register_static
class Structure:
    """Equal structures are one object, whose `cache` has their plans and compiled code.

    Attributes:
        equations: By name, in the order that they were declared.
        levels: For each variable with a domain, the value that stands for each label.
        noises: Their names, in the order that they were declared.
        tables: The equation of each table, by the name of its noise.
        paths: For each variable of a process, its names at each step.
        fixed_laws: The laws that belong to the structure: a table's, a step's, and any that is no
            pytree.
        leaves: The shape and dtype of the other laws' parameters, and of the model's.
        closes_over_tracer: Whether an equation holds a traced value that is no parameter.
    """

    def __init__(
        self,
        noise: Laws,
        fixed_laws: Collection[str],
        equations: Mapping[str, Definition | CPT],
        domains: Mapping[str, Domain],
        params: Params,
        paths: Mapping[str, tuple[str, ...]],
    ) -> None:
        self.definitions, self.domains, self.paths = dict(equations), dict(domains), dict(paths)
        tables = {name: x for name, x in equations.items() if isinstance(x, CPT)}
        for name in domains:
            check_choice("a variable in domains", name, self.definitions)
            if name in tables:
                raise ValueError(f"{name!r} has its labels in its table: leave it out of domains")
        domains = {**domains, **{name: table.labels for name, table in tables.items()}}
        self.levels = {name: domain_levels.read(name, x) for name, x in domains.items()}
        self.fixed_laws = {name: noise[name] for name in fixed_laws}
        known = dict.fromkeys([*equations, *noise, *params])
        self.tables: dict[str, Lookup] = {}
        self.equations: dict[str, Equation] = {}
        for name, definition in equations.items():
            if isinstance(definition, CPT):
                own, lookup = f"u_{name}", cpt.read(name, definition, self.levels)
                while own in known:
                    own += "_"
                known[own], self.tables[own], self.fixed_laws[own] = None, lookup, lookup.law
                definition = (*definition.parents, own), lookup
            equation = read(name, definition, known, params)
            self.equations[name] = dataclasses.replace(equation, discrete=name in domains)
        self.noises = (*noise, *self.tables)
        self.graph = self._read_graph()
        laws = {name: law for name, law in noise.items() if name not in self.fixed_laws}
        self.leaves = jax.tree.map(_type, (laws, dict(params)))
        self._cache = weakref.ref(UserDict[Hashable, object]())
        self._traces: dict[bool, _Traces] = {}
        self.closes_over_tracer = is_traced([x.consts for x in self._trace().first])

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
            # As text, since JAX's types cannot be hashed while Python exits.
            (jax.tree.structure(self.leaves), repr(jax.tree.leaves(self.leaves)), *self.paths),
            self._digest(jax.enable_x64.value),
        )
        known = _KNOWN.setdefault(key, self)
        others = known._traces.keys() - self._traces.keys()
        if any(known._digest(double) != self._digest(double) for double in others):
            known = _KNOWN[key] = self
        return known

    def _digest(self, double: bool) -> tuple[bytes, ...]:
        """Of what the functions compute, since one may read a global that has changed."""
        with jax.enable_x64(double):
            return tuple(map(jaxprs.digest, self._trace().first))

    @property
    def types(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The shape and dtype of each noise and variable, which JAX's x64 setting changes."""
        return self._trace().types

    @functools.cached_property
    def runs_in_double(self) -> bool:
        """Not if an equation mixes float32 of its own with JAX's default, as in a loop's carry."""
        try:
            with jax.enable_x64(True):
                self._trace()
        except ValueError:
            return False
        return True

    def _trace(self) -> _Traces:
        """Traces each kind of law and equation once, and no table."""
        if (double := jax.enable_x64.value) not in self._traces:
            (laws, params), canonical = self.abstract_leaves, jax.dtypes.canonicalize_dtype
            traces = _Traces({}, {}, [], params)
            for name in self.noises:
                law = self.fixed_laws.get(name)
                if name in self.tables:
                    traces.types[name] = jax.ShapeDtypeStruct(law.shape(), canonical(float))  # type: ignore[union-attr]
                    continue
                leaves, form = jax.tree.flatten(laws.get(name))
                if (key := (id(law), form, *leaves)) not in traces.kinds:
                    draw = jax.make_jaxpr(lambda x, law=law: (x or law).sample(jax.random.key(0)))
                    traces.kinds[key] = draw(laws.get(name))
                traces.types[name] = _result(traces.kinds[key])
            for name in self.graph.variables:
                equation = self.equations[name]
                if isinstance(table := equation.function, Lookup):
                    traces.types[name] = jax.ShapeDtypeStruct((), canonical(table.values.dtype))
                else:
                    inputs = [traces.types[x] for x in equation.inputs]
                    traces.types[name] = _result(traces.of(equation, inputs))
            traces.first.extend(traces.kinds.values())
            self._traces[double] = traces
        return self._traces[double]

    def traced(self, name: str, inputs: Sequence[jax.ShapeDtypeStruct]) -> core.ClosedJaxpr:
        """An equation, as a function of such inputs and then of its parameters' leaves."""
        return self._trace().of(self.equations[name], inputs)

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
        for name in self.noises:
            if names is None or name in names:
                leaves, form = jax.tree.flatten(None if name in self.fixed_laws else laws[name])
                families[id(self.fixed_laws.get(name)), form, *map(_type, leaves)].append(name)

        def draw(fixed: Distribution | None, law: Distribution, stream: ArrayLike) -> jax.Array:
            return (fixed or law).sample(jax.random.fold_in(key, stream), shape)

        gumbels = []
        for members in map(tuple, families.values()):
            if members[0] in self.tables and self.tables[members[0]].coupling == "gumbel":
                gumbels.append(members)
                continue
            fixed, family = self.fixed_laws.get(members[0]), None
            if fixed is None:
                family = jax.tree.map(lambda *x: jnp.stack(x), *(laws[name] for name in members))
            streams = np.array([self._streams[name] for name in members])
            found[members] = jax.vmap(functools.partial(draw, fixed))(family, streams)
        return found | self._gumbels(key, shape, gumbels) if gumbels else found

    @functools.cached_property
    def _streams(self) -> dict[str, int]:
        """Each noise's place. `replace` moves those of tables and steps, so they go by name."""
        owners = dict[int, str]()
        for place, name in enumerate(self.noises):
            stream = zlib.crc32(name.encode()) >> 1 if self.paths or name in self.tables else place
            while stream in owners:
                stream += 1
            owners[stream] = name
        return {name: stream for stream, name in owners.items()}

    def _gumbels(self, key: jax.Array, shape: tuple[int, ...], families: list[tuple]) -> Stacks:
        """One draw for tables of all sizes, since each draw takes a second to compile."""
        rows = [
            [(self._streams[x], label) for x in names for label in range(self.types[x].size)]
            for names in families
        ]

        def draw(row: jax.Array) -> jax.Array:
            own = jax.random.fold_in(jax.random.fold_in(key, row[0]), row[1])
            return jax.random.gumbel(own, shape)

        parts = jnp.split(
            jax.vmap(draw)(jnp.asarray(np.vstack(rows))), np.cumsum([*map(len, rows)])
        )
        return {
            names: jnp.moveaxis(part.reshape(len(names), -1, *shape), 1, -1)
            for names, part in zip(families, parts, strict=False)
        }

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

    def first(self, name: str) -> str:
        """A path's first variable, which has the type and levels of them all; or the name."""
        return self.paths.get(name, [name])[0]

    def in_order(self, do: Mapping[str, Any]) -> dict[str, Any]:
        """Paths come first, so that their single steps hold. Those may count from the end."""
        paths, found = self.paths, {}
        for name in sorted(do, key=lambda x: x not in paths):
            last = re.fullmatch(r"(.+)\[-(\d+)\]", name) if paths else None
            is_step = last and 0 < int(last[2]) <= len(paths.get(last[1], ()))
            found[paths[last[1]][-int(last[2])] if last and is_step else name] = do[name]
        return found

    def force(self, name: str, value: object) -> np.ndarray | jax.Array:
        """An intervention's value, in the variable's own dtype unless that would change it."""
        if name not in self.equations:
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
        children = defaultdict[str, dict](dict)
        for name in inputs:
            for parent in inputs[name]:
                children[parent][name] = None
        edges = tuple((a, b) for a in inputs for b in children[a])
        try:
            order = topological_order(list(inputs), edges)
        except CycleError as error:
            raise ValueError(
                f"the equations form a cycle, {' → '.join(error.args[1])}. Remove one of these "
                "parents, or give each step in time its own variable"
            ) from None
        places = {name: place for place, name in enumerate(order)}
        users = (sorted(children[noise], key=places.__getitem__) for noise in self.noises)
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
