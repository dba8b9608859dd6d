"""Reads a function as a structural equation."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cfjax.scm import derivatives

Function = Callable[..., ArrayLike]
Definition = Function | tuple[Sequence[str], Function]


@dataclasses.dataclass(frozen=True)
class Equation:
    """A variable as a function of other variables and of noise, for one unit."""

    name: str
    inputs: tuple[str, ...]
    function: Function
    positional: int  # how many of the inputs go by position, and not by name
    discrete: bool = False

    def __call__(self, *values: jax.Array) -> jax.Array:
        return self._run(*(jax.lax.stop_gradient(values) if self.discrete else values))

    @functools.cached_property
    def faithful(self) -> Callable[..., jax.Array]:
        """The same, with the derivatives of its values. What has none is treated as a mass."""
        return jax.jit(self, inline=True) if self.discrete else derivatives.faithful(self._run)

    def _run(self, *values: jax.Array) -> jax.Array:
        named = dict(zip(self.inputs[self.positional :], values[self.positional :], strict=True))
        try:
            return jnp.asarray(self.function(*values[: self.positional], **named))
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
            given = zip(self.inputs, values, strict=True)
            shapes = ", ".join(f"{name}: {x.dtype}{list(x.shape)}" for name, x in given)
            raise ValueError(
                f"the equation for {self.name!r} fails on one unit ({shapes}): {error}"
            ) from error


def read(name: str, definition: Definition, known: Collection[str]) -> Equation:
    """Finds an equation's inputs among the `known` variables and noises."""
    if isinstance(definition, tuple) and len(definition) == 2 and callable(definition[1]):
        inputs = (definition[0],) if isinstance(definition[0], str) else tuple(definition[0])
        equation = Equation(name, inputs, definition[1], len(inputs))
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
        equation = Equation(name, tuple(p.name for p in parameters), definition, positional)
    else:
        raise TypeError(f"the equation for {name!r} must be a function; got {definition!r}")
    for parent in equation.inputs:
        if parent not in known:
            raise ValueError(
                f"the equation for {name!r} has the unknown parent {parent!r}. Add it to `noise` "
                f"or `equations`, or use one of {', '.join(known)}"
            )
    return equation
