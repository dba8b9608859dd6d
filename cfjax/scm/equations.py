"""Reads a function as a structural equation."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cfjax._checks import listed
from cfjax.scm import derivatives

Function = Callable[..., ArrayLike]
Params = Mapping[str, Any]
Definition = Function | tuple[Sequence[str], Function]


@dataclasses.dataclass(frozen=True)
class Equation:
    """A variable as a function of other variables, noise and parameters, for one unit."""

    name: str
    names: tuple[str, ...]  # of all its arguments
    parameters: tuple[str, ...]  # those of them that are parameters
    function: Function
    positional: int  # how many of the arguments go by position, and not by name
    discrete: bool = False

    @functools.cached_property
    def inputs(self) -> tuple[str, ...]:
        """The variables and noises that it takes."""
        return tuple(name for name in self.names if name not in self.parameters)

    @property
    def by_position(self) -> Function:
        """The function, with all its arguments by position."""
        by_name = self.names[self.positional :]
        return functools.partial(_by_position, self.function, by_name) if by_name else self.function

    def __call__(self, *values: jax.Array, params: Params | None = None) -> jax.Array:
        own = [(params or {})[name] for name in self.parameters]
        return self._run(jax.lax.stop_gradient(values) if self.discrete else values, own)

    def faithful(self, *values: jax.Array, params: Params) -> jax.Array:
        """The same, with the derivatives of its values. What has none is treated as a mass."""
        own = [params[name] for name in self.parameters]
        return self._faithful(jax.lax.stop_gradient(values) if self.discrete else values, own)

    @functools.cached_property
    def _faithful(self) -> Callable[..., jax.Array]:
        return derivatives.faithful(self._run)

    def _run(self, values: Sequence[jax.Array], own: Sequence[Any]) -> jax.Array:
        given = dict(zip(self.inputs, values, strict=True))
        known = given | dict(zip(self.parameters, jax.tree.map(jnp.asarray, own), strict=True))
        by_place, by_name = self.names[: self.positional], self.names[self.positional :]
        try:
            result = self.function(*(known[x] for x in by_place), **{x: known[x] for x in by_name})
            return jnp.asarray(result)
        except (
            jax.errors.ConcretizationTypeError,
            jax.errors.TracerArrayConversionError,
            jax.errors.TracerIntegerConversionError,
        ) as error:
            raise TypeError(
                f"JAX cannot trace the equation for {self.name!r}. Use jnp.where for `if`, & | ~ "
                "for `and`, `or` and `not`, and jax.numpy for math and numpy"
            ) from error
        except (TypeError, ValueError, IndexError) as error:
            shapes = ", ".join(f"{name}: {x.dtype}{list(x.shape)}" for name, x in given.items())
            raise ValueError(
                f"the equation for {self.name!r} fails on one unit ({shapes}): {error}"
            ) from error


def _by_position(function: Function, by_name: Sequence[str], *values: jax.Array) -> ArrayLike:
    cut = len(values) - len(by_name)
    return function(*values[:cut], **dict(zip(by_name, values[cut:], strict=True)))


def read(name: str, definition: Definition, known: Collection[str], params: Params) -> Equation:
    """Finds an equation's arguments among the `known` variables, noises and parameters."""
    if isinstance(definition, tuple) and len(definition) == 2 and callable(definition[1]):
        names = (definition[0],) if isinstance(definition[0], str) else tuple(definition[0])
        function, positional = definition[1], len(names)
    elif callable(definition):
        parameters = [
            parameter
            for parameter in inspect.signature(definition).parameters.values()
            if parameter.default is parameter.empty or parameter.name in known
        ]
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
            raise TypeError(
                f"the equation for {name!r} takes * or ** arguments, which name no parents. "
                "Name each one, or give the pair (names, function)"
            )
        positional = sum(p.kind is p.POSITIONAL_ONLY for p in parameters)
        names, function = tuple(p.name for p in parameters), definition
    else:
        raise TypeError(f"the equation for {name!r} must be a function; got {definition!r}")
    for parent in names:
        if parent not in known:
            raise ValueError(
                f"the equation for {name!r} has the unknown parent {parent!r}. Add it to `noise`, "
                f"`equations` or `params`, or use one of {listed(known)}"
            )
    return Equation(name, names, tuple(x for x in names if x in params), function, positional)
