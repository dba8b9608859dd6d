"""The structural causal model."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Any, Self

import jax
import numpy as np
from numpyro.distributions import Distribution, Uniform, constraints

from cfjax import _compilation
from cfjax._arrays import Array, module_of
from cfjax._checks import check_choice, check_count, check_key, is_traced
from cfjax._devices import full_precision
from cfjax._internals import untraced
from cfjax.scm import counts, replacement
from cfjax.scm.cpt import CPT
from cfjax.scm.domains import Domain
from cfjax.scm.equations import Definition, Params
from cfjax.scm.graph import Graph
from cfjax.scm.kernels import Kernels
from cfjax.scm.leaves import as_law, as_parameter, is_pytree
from cfjax.scm.query import Event, Operand, Quantity
from cfjax.scm.sites import unwrap
from cfjax.scm.structure import Laws, Stacks, Structure, Values, unstack

Mechanism = Definition | CPT
LARGE = 32  # with more equations, it is quicker to run them one at a time than to compile them all


@jax.tree_util.register_pytree_with_keys_class
class SCM:
    """A structural causal model: independent noises U, and an equation Vᵢ = fᵢ(parents, U, θ).

    A model is a pytree, whose leaves are `params` and the parameters of its noises. Models with the
    same functions and families of noise share their compiled code, which is freed with the last.

    Args:
        noise: A numpyro distribution for each noise. A noise's shape is its batch shape plus its
            event shape. A noise that several equations use confounds their variables.
        equations: A JAX function for each variable, written for one unit. Its argument names are
            the variables, noises and parameters that it uses. The pair `(names, function)` gives
            them apart. A `CPT` gives a variable by its table of probabilities.
        domains: For any variable, its labels in the order of their codes 0, 1, …; its possible
            numbers; a dict from labels to numbers; or "discrete". Each makes `==` a mass. Other
            variables are continuous where continuous noise moves them smoothly.
        params: The numbers θ, by name. Each is an array or a pytree of them.

    Examples:
        >>> import jax, numpyro.distributions as dist, cfjax
        >>> model = cfjax.SCM(
        ...     noise={"ux": dist.Bernoulli(0.5), "uy": dist.Normal()},
        ...     equations={"x": lambda ux: ux, "y": lambda x, uy, slope: slope * x + uy},
        ...     params={"slope": 1.0},
        ... )
        >>> model.sample(jax.random.key(0), 5, do={"x": 1})["x"].tolist()
        [1, 1, 1, 1, 1]

    References:
        Pearl, *Causality*, 2009, chapter 7.
    """

    def __init__(
        self,
        noise: Laws,
        equations: Mapping[str, Mechanism],
        domains: Mapping[str, Domain] | None = None,
        params: Params | None = None,
    ) -> None:
        self._build(noise, equations, domains or {}, params or {}, {}, ())

    def _build(
        self,
        noise: Laws,
        equations: Mapping[str, Mechanism],
        domains: Mapping[str, Domain],
        params: Params,
        paths: Mapping[str, tuple[str, ...]],
        fixed: Collection[str],
    ) -> None:
        if not equations:
            raise ValueError("a model needs at least one equation")
        for name, law in noise.items():
            if not isinstance(law, Distribution):
                raise TypeError(f"the noise {name!r} must be a numpyro distribution; got {law!r}")
            if isinstance(law, Uniform) and not is_traced(law) and np.any(law.low >= law.high):
                raise ValueError(f"the noise {name!r} needs low < high; got {law.low}, {law.high}")
            if name in equations:
                raise ValueError(f"{name!r} is both a noise and a variable: rename one of them")
        for name in params:
            if name in noise or name in equations:
                raise ValueError(f"{name!r} is both a parameter and a noise or variable")
        self._params = {name: as_parameter(name, x) for name, x in params.items()}
        fixed = dict.fromkeys(fixed)
        fixed |= {name: None for name in noise if name not in fixed and not is_pytree(noise[name])}
        self._laws = {name: as_law(law) for name, law in noise.items() if name not in fixed}
        laws = {**noise, **self._laws}
        self.structure = Structure(laws, fixed, equations, domains, self._params, paths).shared()
        self._cache = self.structure.cache
        self._check()

    def _parts(self) -> tuple[dict, dict, dict]:
        """The noise, equations and domains that would build it again."""
        structure = self.structure
        noise = {name: law for name, law in self.noise.items() if name not in structure.tables}
        return noise, dict(structure.definitions), dict(structure.domains)

    def _check(self) -> None:
        """Labels that miss a value would describe another variable."""
        structure, unsure = self.structure, []
        for name in structure.domains:
            values = {*structure.levels[name].values()}
            if values and not (structure.types[name].dtype == bool and {0, 1} <= values):
                unsure.append(name)
        if unsure and not (is_traced(self) or structure.closes_over_tracer):
            with untraced():
                units = self._sample(jax.random.key(0), 1000, {})
            self._check_levels(
                {name: x for name, x in units.items() if self.structure.first(name) in unsure}
            )

    def _check_levels(self, values: Values) -> None:
        for name, x in values.items():
            levels = self.structure.levels.get(self.structure.first(name), {})
            known = np.array([*levels.values()], np.float32)
            if levels and (other := np.setdiff1d(np.asarray(x, np.float32), known)).size:
                raise ValueError(
                    f"{name!r} takes the value {other[0]:g}, which its domain {levels} lacks"
                )

    @functools.cached_property
    def noise(self) -> Laws:
        """The distributions, by name."""
        laws = self._laws | self.structure.fixed_laws
        return MappingProxyType({name: laws[name] for name in self.structure.noises})

    @property
    def params(self) -> dict[str, Any]:
        """The parameters, by name."""
        return dict(self._params)

    @property
    def graph(self) -> Graph:
        """The causal graph."""
        return self.structure.graph

    @property
    def variables(self) -> tuple[str, ...]:
        """The variables' names, causes first."""
        return self.structure.graph.variables

    def with_params(self, **params: Any) -> Self:  # noqa: ANN401
        """The same model with other values, which reuses the compiled code.

        Args:
            **params: New values for some of `params`, with the old shapes. They may be traced.

        Returns:
            The new model. This one is unchanged.

        Examples:
            >>> import numpyro.distributions as dist, cfjax
            >>> model = cfjax.SCM({"u": dist.Normal()}, {"y": lambda u, b: u + b}, params={"b": 0.})
            >>> float(model.with_params(b=2).params["b"])
            2.0
        """
        for name in params:
            if not self._params:
                raise ValueError(f"the model has no parameter {name!r}: list it in SCM(params=)")
            check_choice("a parameter", name, self._params)
        types = self.structure.leaves[1]
        new = {n: as_parameter(n, x, types[n]) for n, x in (self._params | params).items()}
        model = self.tree_unflatten(self.tree_flatten_with_keys()[1], (self._laws, new))
        if params:
            model._check()
        return model

    def replace(
        self, equations: Mapping[str, Mechanism] | None = None, noise: Laws | None = None
    ) -> "SCM":
        """The model with other mechanisms for some variables, such as another policy.

        Args:
            equations: A new function or table for each of some variables. It keeps their labels.
            noise: New laws for some noises, and any noises that the new equations add.

        Returns:
            The new model. With one key, it draws the same units as this one.

        Examples:
            >>> import jax, numpyro.distributions as dist, cfjax
            >>> model = cfjax.SCM({"u": dist.Normal()}, {"x": lambda u: u, "y": lambda x: 2 * x})
            >>> model.replace({"x": lambda: 1.0}).sample(jax.random.key(0), 2)["y"].tolist()
            [2.0, 2.0]
        """
        laws, old, domains = self._parts()
        new, domains = replacement.apply(old, domains, equations or {})
        model = SCM({**laws, **(noise or {})}, new, domains, self._params)
        replacement.check_used(model.structure, noise or {}, laws)
        return model

    def sample(
        self,
        key: jax.Array,
        num_samples: int,
        do: Mapping[str, Operand] | None = None,
        given: Event | None = None,
    ) -> Values:
        """Draws units. One key gives the same units under any intervention.

        Args:
            key: The random key.
            num_samples: The number of units.
            do: What to force on any variable: a value or label, for all units or for each; or a
                quantity of the factual world, such as `Var("x") + 1`.
            given: Evidence, as for `probability`. The units are then drawn from among those that
                meet it, so with `do` they have its counterfactual law. It cannot be traced.

        Returns:
            An array for each variable, with a row for each unit. Levels are given by their codes.

        Warns:
            UserWarning: If the evidence is so hard to meet that many of the units are copies.

        Examples:
            >>> import jax, cfjax
            >>> model, x = cfjax.scm.benchmark("back_door"), cfjax.Var("x")
            >>> model.sample(jax.random.key(0), 5, do={"x": 1.0})["y"].shape
            (5,)
            >>> moved = model.sample(jax.random.key(0), 5, do={"x": x + 1}, given=x > 1)
            >>> bool(moved["x"].min() > 2)
            True
        """
        check_key(key)
        check_count("num_samples", num_samples)
        do, noise = self.structure.in_order(do or {}), Values()
        # These two need inference, which is above the models.
        if given is not None:
            from cfjax.inference import distributions

            noise = distributions.posterior(key, self.bare(), num_samples, given)
        if moved := {name: x for name, x in do.items() if isinstance(x, Quantity)}:
            from cfjax.inference import relative

            every = self._noise(key, num_samples) | noise
            found = relative.of_units(self.bare(), moved, every, num_samples)
            self._check_levels({name: x for name, x in found.items() if not is_traced(x)})
            do |= found
        forced = Values()
        for name, value in do.items():
            forced |= self._forced(name, value, num_samples)
        values = self._sample(key, num_samples, forced, noise)
        names = [x for x in (*self.variables, *self.structure.paths) if x in values]
        for name in () if is_traced(values) else names:
            if count := counts.is_nan(values[name]).reshape(num_samples, -1).any(axis=1).sum():
                raise ValueError(
                    f"the equation for {name!r} gave NaN for {count} of {num_samples} units"
                )
        if self.structure.tables and not is_traced(values):  # a scan cannot check a table's rows
            kinds = {x: self.structure.definitions[self.structure.first(x)] for x in names}
            self._check_levels({x: values[x] for x in names if not isinstance(kinds[x], CPT)})
        return {name: values[name] for name in names}

    def _forced(self, name: str, given: object, count: int) -> Values:
        """A row for each unit. A path gives its variables."""
        first, path = self.structure.first(name), self.structure.paths.get(name)
        value, step = self.structure.force(first, given), self.structure.types[first].shape
        shape = (len(path), *step) if path else step
        if value.shape not in ((), step, shape, (count, *shape)):
            raise ValueError(
                f"do({name}=...) needs shape {shape}, or {(count, *shape)} for a value "
                f"for each unit; got shape {value.shape}"
            )
        value = module_of(value).broadcast_to(value, (count, *shape))
        return dict(zip(path, value.swapaxes(0, 1), strict=True)) if path else {name: value}

    @full_precision()
    def _sample(
        self, key: jax.Array, count: int, forced: Values, noise: Values | None = None
    ) -> Values:
        return self._units(key, count, forced, noise or {})

    def _units(self, key: jax.Array, count: int, forced: Values, noise: Values) -> Values:
        """`noise` stands in for some of the key's, and may give those units' factual values."""
        model, structure = self.bare(), self.structure
        known = {name: x for name, x in noise.items() if name in structure.equations}
        is_small = len(self.variables) <= LARGE and not (structure.tables or known)
        if is_small or is_traced(key, model, forced) or structure.closes_over_tracer:
            return _sample(count, model, key, forced, {x: noise[x] for x in noise.keys() - known})
        with untraced():
            kernels = Kernels(structure, self.params)
            noise, forced = jax.tree.map(np.asarray, (model._noise(key, count) | noise, forced))
            factual = kernels.solve(noise) if known else {}
            own = {name: noise[name] for name in structure.noises}
            values = kernels.solve(own | forced, factual)
            rows = {
                x: np.broadcast_to(values[x], (count, *values[x].shape[1:])) for x in self.variables
            }
            return jax.device_put(rows)

    def _noise(self, key: jax.Array, count: int) -> Values:
        """That of the key's units."""
        stacks = _noise(count, self.bare(), key)
        return unstack(stacks if is_traced(stacks) else jax.device_get(stacks))

    def sample_noise(
        self, key: jax.Array, shape: tuple[int, ...] = (), names: Collection[str] | None = None
    ) -> Values:
        """Draws of each noise, or of those in `names`, with that leading shape."""
        return unstack(self.structure.sample_noise(self._laws, key, shape, names))

    def solve(
        self, noise: Values, forced: Values | None = None, where: Values | None = None
    ) -> Values:
        """One unit's variables. Each of `forced` holds, or only if its flag in `where` is true."""
        return self.structure.solve(self._params, noise, forced, where)

    def is_valid(self) -> Array:
        """Whether the numbers pass the checks of a new model, which tracers and `tree.map` skip."""
        valid = [module_of(x).isnan(x).sum() == 0 for x in jax.tree.leaves(self) if x.dtype != bool]
        for law in map(unwrap, self._laws.values()):
            if isinstance(law, Uniform):
                valid.append((law.low < law.high).all())
            for name, constraint in law.arg_constraints.items():
                if vars(law).get(name) is not None and not constraints.is_dependent(constraint):
                    with untraced(unless=is_traced(law)):
                        valid.append(constraint(vars(law)[name]).all())
        return module_of(valid).array(valid).all()

    def bare(self) -> "SCM":
        """The equations and numbers alone, without what a subclass adds. Checks the leaves."""
        laws, params = {n: as_law(x) for n, x in self._laws.items()}, self.with_params()._params
        for name, law in laws.items():
            expected, found = (
                [*map(np.shape, jax.tree.leaves(x))] for x in (self.structure.leaves[0][name], law)
            )
            if expected != found:
                raise ValueError(f"the parameters of {name!r} have shapes {expected}; got {found}")
        return SCM.tree_unflatten((self.structure, _Extras({})), (laws, params))

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys_class(cls)

    def tree_flatten_with_keys(self) -> tuple[tuple, tuple[Structure, "_Extras"]]:
        key, own = jax.tree_util.GetAttrKey, ("structure", "_cache", "_laws", "_params", "noise")
        extras = _Extras({name: x for name, x in vars(self).items() if name not in own})
        return ((key("noise"), self._laws), (key("params"), self._params)), (self.structure, extras)

    @classmethod
    def tree_unflatten(cls, static: tuple[Structure, "_Extras"], leaves: tuple) -> Self:
        model = object.__new__(cls)
        model.structure, model._cache = static[0], static[0].cache
        model._laws, model._params = leaves
        vars(model).update(static[1].attributes)
        return model

    def __reduce__(self) -> tuple:
        return SCM, (*self._parts(), self._params)

    def __deepcopy__(self, memo: dict) -> Self:
        return self  # a model never changes

    def __repr__(self) -> str:
        terms = (f"{x}({', '.join(self.structure.equations[x].names)})" for x in self.variables)
        return f"SCM({', '.join(terms)})"


@dataclasses.dataclass(frozen=True, eq=False)
class _Extras:
    """A subclass's attributes, which are static and compared by identity."""

    attributes: dict[str, Any]

    def _key(self) -> tuple:
        return tuple((name, id(x)) for name, x in self.attributes.items())

    def __hash__(self) -> int:
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Extras) and self._key() == other._key()


@functools.partial(_compilation.jit, static=1)
def _sample(count: int, model: SCM, key: jax.Array, forced: Values, noise: Values) -> Values:
    noise = model.sample_noise(key, (count,)) | noise
    return jax.vmap(model.solve, axis_size=count)(noise, forced)


@functools.partial(_compilation.jit, static=1)
def _noise(count: int, model: SCM, key: jax.Array) -> Stacks:
    return model.structure.sample_noise(model.noise, key, (count,))
