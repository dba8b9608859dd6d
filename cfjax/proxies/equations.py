"""Fitted mechanisms as structural equations over standard normal noise.

A mechanism's numbers are all in its parameter, so fits to like tables share their functions.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from cfjax._devices import full_precision
from cfjax.proxies.design import Design
from cfjax.proxies.mechanisms import neural_forms
from cfjax.proxies.mechanisms.neural import Neural
from cfjax.proxies.runs import Mechanism, Mechanisms
from cfjax.proxies.variables import Variable
from cfjax.scm.equations import Definition

# Models share compiled code only if their functions are the same objects.
_FUNCTIONS = weakref.WeakValueDictionary[str, Callable]()


class _Coding(NamedTuple):
    """How the SCM shows a variable's numbers: as the `values` of labels, or rounded if `whole`."""

    values: tuple = ()
    whole: bool = False
    least: int = -(2**30)

    @classmethod
    def of(cls, variable: Variable) -> "_Coding":
        field, scale = variable.field, variable.field.scale
        if field.labels:
            return cls(tuple(variable.values.tolist()))  # type: ignore[union-attr]
        return cls((), True, 0) if field.whole and scale.low >= 0 else cls((), field.whole)  # type: ignore[union-attr]

    def read(self, value: jax.Array) -> jax.Array:
        if self.values and self.values != tuple(range(len(self.values))):
            value = abs(value.astype(float) - np.array(self.values, float)).argmin()
        return value.astype(float)

    def show(self, number: jax.Array) -> jax.Array:
        if self.values:
            return jnp.asarray(np.array(self.values))[number.astype(int)]
        return jnp.clip(jnp.round(number), self.least, 2**30).astype(int) if self.whole else number


def build(
    design: Design, fitted: Mechanisms
) -> tuple[dict[str, dist.Distribution], dict[str, Definition], dict[str, Any]]:
    """The noise, equations and parameters, of which each variable has one, in their order.

    An equation takes its parameter first, and its own noise last.
    """
    noise: dict[str, dist.Distribution] = {}
    equations, params = dict[str, Definition](), dict[str, Any]()

    def add(home: dict, name: str, value: object) -> str:
        while name in home or name in design.graph.variables:
            name += "_"
        home[name] = value
        return name

    shared = [add(noise, "_".join(["u", *names]), dist.Normal()) for names in design.latents]
    for name in design.graph.variables:
        parents = design.graph.parents(name)
        causes = [*parents, *(shared[i] for i in design.hidden([name]))]
        size = design[name].column.size if causes else 1
        own = add(noise, f"u_{name}", dist.Normal().expand([size]) if size > 1 else dist.Normal())
        weights = add(params, f"weights_{name}", form(design[name], fitted[name]))
        if isinstance(fitted[name], Neural):
            function = functools.partial(neural_forms.equation, design, name)
        else:
            codings = [_Coding.of(design[x]) for x in parents] + [_Coding()] * len(shared)
            function = functools.partial(_equation, codings, _Coding.of(design[name]))
        # The text tells the labels 0 and 1 from False and True. With jit, it is traced once.
        jitted = _FUNCTIONS.setdefault(repr(function.args), jax.jit(function))
        equations[name] = [weights, *causes, own], jitted
    return noise, equations, params


def form(variable: Variable, mechanism: Mechanism) -> Any:  # noqa: ANN401
    """The parameter that an equation takes."""
    return (
        neural_forms.simplest(variable, mechanism) if isinstance(mechanism, Neural) else mechanism
    )


@full_precision()
def _equation(
    codings: list[_Coding], own: _Coding, mechanism: Callable, *inputs: jax.Array
) -> jax.Array:
    causes = [coding.read(x) for coding, x in zip(codings, inputs[:-1], strict=False)]
    return own.show(mechanism(causes, inputs[-1]))
