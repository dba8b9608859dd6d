"""A network for one variable, with its weights as `cfjax.nn.causal` takes them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logit

from cfjax import _compilation, _internals
from cfjax._chunks import in_chunks
from cfjax._devices import full_precision
from cfjax.nn import causal, observation, ordered
from cfjax.nn.masked import Weights
from cfjax.proxies.design import Design
from cfjax.proxies.mechanisms.base import Causes, Score
from cfjax.tables.scales import Grid


class Network(NamedTuple):
    """A layer of hidden units for each variable, a residual layer on it, and a linear path."""

    weights: Weights
    deep: jax.Array  # of shape (variables, 1 + width, width), biases first

    def __call__(self, inputs: jax.Array) -> jax.Array:
        first, bias, second, skip, offset = self.weights
        hidden = jnp.tanh(inputs @ first + bias)
        own = hidden.reshape(*hidden.shape[:-1], len(self.deep), -1)
        more = jnp.tanh(jnp.einsum("...vi,vij->...vj", own, self.deep[:, 1:]) + self.deep[:, 0])
        return (hidden + more.reshape(hidden.shape)) @ second + inputs @ skip + offset


class Neural(NamedTuple):
    """A network's heads are logits; or a location, a spread, and the log-slopes of a bend."""

    network: Network
    curves: ordered.Curves | None


@dataclasses.dataclass(frozen=True)
class Runner:
    """Runs a variable's network on rows of numbers. An `owner` with a structure keeps the code."""

    design: Design
    name: str
    mechanism: Neural
    owner: object = None

    def score(self, causes: Causes, x: np.ndarray, uniform: np.ndarray) -> Score:
        variable = self.design[self.name]
        terms, surprise = self._run(score, self._states(causes), variable.standardise(x), uniform)
        if isinstance(scale := variable.field.scale, Grid):
            bounds, place = np.array(scale.bounds), scale.nearest(x)
            terms = terms + np.log(np.diff(bounds)[place])
            if scale.edges:
                step = np.searchsorted(scale.edges, bounds[place + 1]) - 1
                terms -= np.log(np.diff(scale.edges)[step])
        elif scale is not None:
            terms = terms - np.log(variable.spread)
        return Score(terms.astype(float), surprise.astype(float))

    def draw(self, causes: Causes, uniform: np.ndarray) -> np.ndarray:
        return self.design[self.name].restore(self._run(_draw, self._states(causes), uniform))

    def move(
        self, before: Causes, after: Causes, x: np.ndarray, uniform: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        variable, worlds = self.design[self.name], map(self._states, (before, after))
        new, noise = self._run(_move, *worlds, variable.standardise(x), uniform)
        return variable.restore(new), noise

    def _states(self, causes: Causes) -> list[np.ndarray]:
        parents = self.design.graph.parents(self.name)
        own = (self.design[p].standardise(x) for p, x in zip(parents, causes, strict=False))
        return [*own, *causes[len(parents) :]]

    @full_precision()
    def _run(self, function: Callable, *rows: Any) -> Any:  # noqa: ANN401
        fixed = function, self.design, self.name, self.owner, jax.device_put(self.mechanism)
        return in_chunks(functools.partial(_each, *fixed), *rows, size=4096)


@functools.partial(_compilation.jit, static=3, options=_internals.SMALL_SUMS)
def _each(
    function: Callable,
    design: Design,
    name: str,
    owner: object,
    own: Neural,
    *rows: Any,  # noqa: ANN401
) -> Any:  # noqa: ANN401
    return jax.vmap(functools.partial(function, design, name, own))(*rows)


def score(
    design: Design, name: str, own: Neural, causes: Causes, state: jax.Array, uniform: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """For one row of states, the log-likelihood of a cell's coordinate, and its surprise."""
    layout, heads = design[name].layout, own.network(design.inputs(name, causes))
    code, terms = causal.invert(layout, own.curves, heads, design[name].encode(state, uniform[0]))
    if own.curves is not None:
        return terms.sum(), jax.nn.sigmoid(code)
    return terms.sum(), code - observation.expected(layout, heads)


def _draw(design: Design, name: str, own: Neural, causes: Causes, uniform: jax.Array) -> jax.Array:
    noise = observation.gumbel(uniform) if len(uniform) > 1 else logit(uniform)
    return _generate(design, name, own, causes, noise)


def _move(
    design: Design,
    name: str,
    own: Neural,
    before: Causes,
    after: Causes,
    state: jax.Array,
    uniform: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    variable, heads = design[name], own.network(design.inputs(name, before))
    x = variable.encode(state, uniform[0])
    noise = causal.abduct(variable.layout, own.curves, heads, x, uniform)
    return _generate(design, name, own, after, noise), noise


def _generate(
    design: Design, name: str, own: Neural, causes: Causes, noise: jax.Array
) -> jax.Array:
    heads = own.network(design.inputs(name, causes))
    return design[name].decode(causal.generate(design[name].column, own.curves, heads, noise))
