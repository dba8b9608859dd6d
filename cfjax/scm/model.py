"""The structural causal model."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, Uniform, constraints

from cfjax import _compilation
from cfjax._arrays import Array, module_of
from cfjax._checks import check_choice, check_count, check_key, is_traced
from cfjax._devices import full_precision
from cfjax._internals import untraced
from cfjax.scm.domains import Domain
from cfjax.scm.equations import Definition, Params
from cfjax.scm.graph import Graph
from cfjax.scm.sites import unwrap
from cfjax.scm.structure import Laws, Structure, Values, as_leaf, unstack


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
            them apart.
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
        equations: Mapping[str, Definition],
        domains: Mapping[str, Domain] | None = None,
        params: Params | None = None,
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
        for name in params or {}:
            if name in noise or name in equations:
                raise ValueError(f"{name!r} is both a parameter and a noise or variable")
        self._params = {name: _as_parameter(name, x) for name, x in (params or {}).items()}
        fixed = {name: law for name, law in noise.items() if not _is_pytree(law)}
        self._laws = {name: _as_law(law) for name, law in noise.items() if name not in fixed}
        laws = {name: (self._laws | fixed)[name] for name in noise}
        self.structure = Structure(laws, fixed, equations, domains or {}, self._params).shared()
        self._cache = self.structure.cache
        self._check()

    def _check(self) -> None:
        """Labels that miss a value would describe another variable."""
        for name, levels in self.structure.levels.items():
            listed = np.array([*levels.values()], np.float32)
            certain = self.structure.types[name].dtype == bool and np.isin([0, 1], listed).all()
            if levels and not (certain or is_traced(self) or self.structure.closes_over_tracer):
                with untraced():
                    drawn = np.asarray(self._sample(jax.random.key(0), 1000, {})[name])
                if (other := np.setdiff1d(drawn.astype(np.float32), listed)).size:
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
        new = {n: _as_parameter(n, x, types[n]) for n, x in (self._params | params).items()}
        model = self.tree_unflatten(self.tree_flatten_with_keys()[1], (self._laws, new))
        if params:
            model._check()
        return model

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

        Examples:
            >>> import jax, cfjax
            >>> model = cfjax.scm.benchmark("back_door")
            >>> model.sample(jax.random.key(0), 5, do={"x": 1.0})["y"].shape
            (5,)
        """
        check_key(key)
        check_count("num_samples", num_samples)
        forced = {}
        for name, given in (do or {}).items():
            value, shape = self.structure.force(name, given), self.structure.types[name].shape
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
        return _sample(num_samples, self.bare(), key, forced)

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
        laws, params = {n: _as_law(x) for n, x in self._laws.items()}, self.with_params()._params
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
        structure = self.structure
        return SCM, (dict(self.noise), structure.definitions, structure.domains, self._params)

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
def _sample(count: int, model: SCM, key: jax.Array, forced: Values) -> Values:
    return jax.vmap(model.solve, axis_size=count)(model.sample_noise(key, (count,)), forced)


def _is_pytree(law: Distribution) -> bool:
    """Whether it draws the same with its parameters traced. A subclass need not list them all."""
    nested = any(isinstance(x, Distribution | list) for x in vars(law).values())
    if type(law).__module__.startswith("numpyro.") and not nested:
        return True
    try:
        jax.eval_shape(lambda x: x.log_prob(x.sample(jax.random.key(0))), law)
    except (AttributeError, TypeError, NotImplementedError):
        return False
    return vars(law).keys() <= vars(jax.tree.map(lambda x: x, law)).keys()


def _as_law(law: Distribution) -> Distribution:
    return jax.tree.map(lambda x: as_leaf(x, real=not law.is_discrete), law)


def _as_parameter(name: str, value: Any, like: Any = None) -> Any:  # noqa: ANN401
    """Checks a parameter, against the types `like` if given. A list of numbers is an array."""
    if isinstance(value, list) and not any(map(np.ndim, jax.tree.leaves(value))):
        value = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    if like is None:
        value = jax.tree.map(as_leaf, value)
    else:
        expected, found = (jax.tree.map(np.shape, x) for x in (like, value))
        if expected != found:
            raise ValueError(f"the parameter {name!r} has shape {expected}; got shape {found}")
        value = jax.tree.map(lambda x, old: as_leaf(x, old.dtype.kind == "f"), value, like)
        for x, old in zip(jax.tree.leaves(value), jax.tree.leaves(like), strict=True):
            if x.dtype.kind != old.dtype.kind:
                raise ValueError(
                    f"the parameter {name!r} holds {old.dtype}; got {x.dtype}. For any number, "
                    "give it as a float in SCM(params=)"
                )
    if not is_traced(value) and any(np.isnan(x).any() for x in jax.tree.leaves(value)):
        raise ValueError(f"the parameter {name!r} is NaN")
    return value
