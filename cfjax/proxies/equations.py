"""Fitted mechanisms as structural equations over standard normal noise.

Each mechanism is first put in the cheapest form that gives it, whose type decides its equation.
The forms are the model's parameters, so the functions depend on the design alone.
"""

import functools
import weakref
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import special

from cfjax import _compilation, _internals
from cfjax._devices import full_precision
from cfjax.nn import causal, monotone, ordered
from cfjax.proxies.design import Design
from cfjax.proxies.mechanisms import Mechanism, Mechanisms
from cfjax.proxies.variables import Variable
from cfjax.scm.equations import Definition
from cfjax.scm.invertible import rising
from cfjax.tables import Column

_SLOPE = 2.54  # the square of the slope at 0 of the map from normal to logistic noise
_KNOTS = np.linspace(-6, 6, 193)
# Models share compiled code only if their functions are the same objects.
_FUNCTIONS = weakref.WeakValueDictionary[tuple[str, str], Callable]()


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


Form = Cuts | Shifted | Mechanism | tuple[Linear, ordered.Curves | None]


def build(
    design: Design, fitted: Mechanisms
) -> tuple[dict[str, dist.Distribution], dict[str, Definition], dict[str, Form]]:
    """The noise, equations and parameters. An equation takes its form first, and its noise last."""
    noise: dict[str, dist.Distribution] = {}
    equations, params = dict[str, Definition](), dict[str, Form]()
    spelling = repr(design)  # which tells the labels 0 and 1 from False and True

    def add(home: dict, name: str, value: object) -> str:
        while name in home or name in design.graph.variables:
            name += "_"
        home[name] = value
        return name

    shared = [add(noise, "_".join(["u", *names]), dist.Normal()) for names in design.latents]
    for name in design.graph.variables:
        causes = [*design.graph.parents(name), *(shared[i] for i in design.hidden([name]))]
        size = design[name].column.size if causes else 1
        own = add(noise, f"u_{name}", dist.Normal().expand([size]) if size > 1 else dist.Normal())
        form = add(params, f"weights_{name}", _simplest(design[name], fitted[name]))
        function = jax.jit(functools.partial(_equation, design, name))  # so that it is traced once
        equations[name] = [form, *causes, own], _FUNCTIONS.setdefault((spelling, name), function)
    return noise, equations, params


def _simplest(variable: Variable, mechanism: Mechanism) -> Form:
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

    return jnp.vectorize(at)(jnp.arange(2.0)[:, None], _to_logistic(jnp.asarray(_KNOTS)))


@full_precision()
def _equation(design: Design, name: str, form: Form, *inputs: jax.Array) -> jax.Array:
    variable, parents, (*causes, u) = design[name], design.graph.parents(name), inputs
    if isinstance(form, Cuts):
        return jnp.asarray(variable.values)[jnp.sum(u > form.edges)]
    states = {p: design[p].read(value) for p, value in zip(parents, causes, strict=False)}
    seen = design.inputs(name, states, jnp.array(causes[len(parents) :], float))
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
        return jnp.asarray(variable.values)[_label(network(seen), u)]
    x = rising(
        lambda u, own: causal.generate(variable.column, own[0], own[1], _to_logistic(u)[None])[0],
        lambda x, own: _to_normal(causal.invert(variable.layout, own[0], own[1], x[None]).code[0]),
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


def _label(logits: jax.Array, u: jax.Array) -> jax.Array:
    """A label's place. A Gumbel is −log softplus(−z), for a logistic z."""
    if len(logits) == 1:
        return (u > _to_normal(-logits[0])).astype(int)
    gumbels = rising(
        lambda u, _: -jnp.log(jax.nn.softplus(-_to_logistic(jnp.minimum(u, 12)))),
        lambda g, _: _to_normal(-jnp.log(jnp.expm1(jnp.exp(-jnp.clip(g, -4, 80))))),
        u,
    )
    return jnp.argmax(logits + gumbels)


def _to_logistic(u: jax.Array) -> jax.Array:
    """Within 0.0003 of the logistic law in probability. The exact map is far slower to compile."""
    return u * jnp.sqrt(_SLOPE + u**2 / 4)


def _to_normal(z: jax.Array) -> jax.Array:
    return z * jnp.sqrt(2 / (jnp.sqrt(_SLOPE**2 + z**2) + _SLOPE))
