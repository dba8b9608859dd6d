"""A network as a structural equation. Its type is that of the cheapest form that gives it."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from cfjax import _compilation, _internals
from cfjax._devices import full_precision
from cfjax.nn import causal, monotone, ordered
from cfjax.proxies.design import Design
from cfjax.proxies.mechanisms.labels import label, to_logistic, to_normal
from cfjax.proxies.mechanisms.neural import Neural
from cfjax.proxies.variables import Variable
from cfjax.scm.invertible import rising
from cfjax.tables import Column

_KNOTS = np.linspace(-6, 6, 193)


class Linear(NamedTuple):
    """A network with no hidden units."""

    skip: jax.Array
    offset: jax.Array

    def __call__(self, inputs: jax.Array) -> jax.Array:
        return inputs @ self.skip + self.offset


class Shifted(NamedTuple):
    """A smooth coordinate that its causes only shift. A table is quick to compile."""

    slopes: np.ndarray
    table: np.ndarray  # the coordinate where the noise is at each of `_KNOTS`


class Cuts(NamedTuple):
    """A label with no causes. One noise is enough, and the estimators can enumerate its cells."""

    edges: np.ndarray


Form = Cuts | Shifted | Neural | tuple[Linear, ordered.Curves | None]


def simplest(variable: Variable, mechanism: Neural) -> Form:
    """The cheapest form that gives a mechanism."""
    (weights, _), curves = mechanism
    if curves is None and not len(weights.skip):
        logits = np.r_[[0.0] * (len(weights.offset) == 1), weights.offset]
        return Cuts(special.ndtri(np.cumsum(special.softmax(logits))[:-1]))
    if weights.second.any():
        return mechanism
    if variable.column.discrete:
        return Linear(weights.skip, weights.offset), curves
    table, shifted = np.asarray(_table(curves, weights.offset), float)
    table = np.maximum.accumulate(table) + 1e-5 * _KNOTS
    return Shifted(np.asarray(weights.skip)[:, 0] * (shifted - table)[len(table) // 2], table)


@functools.partial(_compilation.jit, options=_internals.QUICK)
def _table(curves: ordered.Curves, heads: jax.Array) -> jax.Array:
    """The coordinates at the knots, for these heads and for a location that is 1 greater."""

    def at(shift: jax.Array, z: jax.Array) -> jax.Array:
        own = heads + shift * (np.arange(len(heads)) == 0)
        return causal.generate(Column("smooth"), curves, own, z[None])[0]

    return jnp.vectorize(at)(jnp.arange(2.0)[:, None], to_logistic(jnp.asarray(_KNOTS)))


@full_precision()
def equation(design: Design, name: str, form: Form, *inputs: jax.Array) -> jax.Array:
    """One unit's value, from its parents, its hidden causes and its noise."""
    variable, parents, (*causes, u) = design[name], design.graph.parents(name), inputs
    if isinstance(form, Cuts):
        return jnp.asarray(variable.values)[jnp.sum(u > form.edges)]
    states = [design[p].read(value) for p, value in zip(parents, causes, strict=False)]
    seen = design.inputs(name, [*states, *causes[len(parents) :]])
    if isinstance(form, Shifted):
        x = seen @ form.slopes + rising(
            lambda u, table: monotone.interpolate(u, jnp.asarray(_KNOTS), table),
            lambda x, table: monotone.interpolate(x, table, jnp.asarray(_KNOTS)),
            u,
            form.table,
        )
        return _value(variable, x)
    network, curves = form
    if curves is None:
        return jnp.asarray(variable.values)[label(network(seen), u)]
    x = rising(
        lambda u, own: causal.generate(variable.column, own[0], own[1], to_logistic(u)[None])[0],
        lambda x, own: to_normal(causal.invert(variable.layout, own[0], own[1], x[None]).code[0]),
        u,
        (curves, network(seen)),
    )
    return _value(variable, x)


def _value(variable: Variable, x: jax.Array) -> jax.Array:
    """What the SCM shows for an ordered variable's coordinate."""
    if variable.values is not None:
        return jnp.asarray(variable.values)[variable.field.level(x[None])]
    if variable.positive:
        x = rising(lambda x, _: variable.floor(x), lambda x, _: variable.unfloor(x), x)
    value, scale = x * variable.spread + variable.centre, variable.field.scale
    if not variable.field.whole:
        return value
    least = 0 if scale and scale.low >= 0 else -(2**30)
    return jnp.clip(jnp.round(value), least, 2**30).astype(int)
