"""One variable's fitted mechanism, for one unit.

Its residual is the noise as `cfjax.nn` has it: logistic, or a Gumbel for each level of a category.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cfjax.nn import causal, observation, ordered
from cfjax.nn.masked import Weights
from cfjax.proxies.variables import Variable
from cfjax.tables import Layout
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


class Mechanism(NamedTuple):
    """A network's heads are logits; or a location, a spread, and the log-slopes of a bend."""

    network: Network
    curves: ordered.Curves | None


Mechanisms = dict[str, Mechanism]


def slopes(heads: jax.Array) -> jax.Array:
    """A bend's slopes. The inner ones average 1, or the noise could shrink onto a few knots."""
    raw = jnp.exp(4 * jnp.tanh(heads / 4))
    return raw / raw[..., 3:-3].mean(axis=-1, keepdims=True)


def residual(uniform: jax.Array) -> jax.Array:
    """A residual from its prior."""
    return jax.scipy.special.logit(uniform) if len(uniform) == 1 else -jnp.log(-jnp.log(uniform))


def coordinate(
    variable: Variable, curves: ordered.Curves, heads: jax.Array, residual: jax.Array
) -> jax.Array:
    """An ordered variable's coordinate, which rises with the residual."""
    stepped, group = variable.field.column.discrete, jnp.zeros((), int)
    location, spread, bend = heads[0], heads[1], slopes(heads[2:])
    return ordered.value(curves.take(0), stepped, residual, group, location, spread, bend)


def level(grid: Grid, x: jax.Array) -> jax.Array:
    """The place on the grid of a coordinate."""
    return jnp.sum(x > jnp.array(grid.bounds[1:-1]))


def state(
    variable: Variable, curves: ordered.Curves | None, heads: jax.Array, residual: jax.Array
) -> jax.Array:
    """The state that a residual gives."""
    if curves is None:
        total = heads + residual
        return (total[0] > 0 if len(total) == 1 else total.argmax()).astype(total.dtype)
    x, scale = coordinate(variable, curves, heads, residual[0]), variable.field.scale
    if isinstance(scale, Grid):
        return jnp.asarray(variable.standardise(variable.numbers))[level(scale, x)]  # type: ignore[arg-type]
    return variable.floor(x)


def invert(
    variable: Variable, curves: ordered.Curves | None, heads: jax.Array, x: jax.Array
) -> causal.Inverse:
    """What the coordinates `x` reveal."""
    layout = Layout([variable.field.column])
    if curves is None:
        return causal.Inverse(heads, x, observation.level_log_probability(layout, heads, x))
    return causal.invert(layout, curves, heads[:2], x, jnp.zeros((), int), slopes(heads[None, 2:]))


def abduct(
    variable: Variable,
    curves: ordered.Curves | None,
    heads: jax.Array,
    state: jax.Array,
    uniform: jax.Array,
) -> jax.Array:
    """A residual that gives the state. Where many do, `uniform` draws one."""
    x = variable.encode(state, uniform[0])
    if curves is None:
        return observation.posterior_residual(Layout([variable.field.column]), heads, x, uniform)
    return invert(variable, curves, heads, x).code
