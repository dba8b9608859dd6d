"""Fitted mechanisms as structural equations over standard normal noise."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import special

from cfjax._devices import full_precision
from cfjax.nn import causal, monotone, ordered
from cfjax.proxies.design import Design
from cfjax.proxies.mechanisms import Mechanism, Mechanisms
from cfjax.scm.equations import Definition
from cfjax.scm.invertible import rising
from cfjax.tables import Column
from cfjax.tables.scales import Grid

_SLOPE = 2.54  # the square of the slope at 0 of the map from normal to logistic noise
_KNOTS = np.linspace(-6, 6, 193)


def build(
    design: Design, fitted: Mechanisms
) -> tuple[dict[str, dist.Distribution], dict[str, Definition]]:
    """The noise and the equations. An equation takes its own noise last."""
    noise, equations = dict[str, dist.Distribution](), dict[str, Definition]()

    def add(name: str, size: int = 1) -> str:
        while name in noise or name in design.graph.variables:
            name += "_"
        noise[name] = dist.Normal().expand([size]) if size > 1 else dist.Normal()
        return name

    shared = [add("_".join(["u", *names])) for names in design.latents]
    for name in design.graph.variables:
        causes = [*design.graph.parents(name), *(shared[i] for i in design.hidden([name]))]
        own = add(f"u_{name}", design[name].column.size if causes else 1)
        function = functools.partial(_equation, design, name, fitted[name])
        equations[name] = [*causes, own], jax.jit(function)  # so that it is traced once
    return noise, equations


def _equation(design: Design, name: str, mechanism: Mechanism, *inputs: jax.Array) -> jax.Array:
    variable, parents, (*causes, u) = design[name], design.graph.parents(name), inputs
    (network, curves), scale = mechanism, variable.field.scale
    heads, plain = network.weights.offset, not network.weights.second.any()
    if not causes and curves is None:  # one noise is enough, and the estimators can enumerate it
        logits = np.asarray(heads, float) if len(heads) > 1 else np.r_[0.0, heads]
        cuts = special.ndtri(np.cumsum(special.softmax(logits))[:-1])
        return jnp.asarray(variable.values)[jnp.sum(u > cuts)]
    if causes:
        states = {p: design[p].read(value) for p, value in zip(parents, causes, strict=False)}
        seen = design.inputs(name, states, jnp.array(causes[len(parents) :], float))
        with full_precision():
            heads = seen @ network.weights.skip + heads if plain else network(seen)
    if curves is None:
        return jnp.asarray(variable.values)[_label(heads, u)]

    if plain and not variable.column.discrete:
        x = _tabulated(mechanism, heads[0], u)
    else:
        settings = jax.tree.map(lambda x: jnp.asarray(x, _kind(x)), (curves, heads))
        x = rising(
            lambda u, own: causal.generate(variable.column, own[0], own[1], _to_logistic(u)[None])[
                0
            ],
            lambda x, own: _to_normal(
                causal.invert(variable.layout, own[0], own[1], x[None]).code[0]
            ),
            u,
            settings,
        )
    if isinstance(scale, Grid):
        return jnp.asarray(variable.values)[variable.field.level(x[None])]
    if variable.positive:
        x = rising(lambda x, _: variable.floor(x), lambda x, _: variable.unfloor(x), x)
    value = x * variable.spread + variable.centre
    if not variable.field.whole:
        return value
    least = 0 if scale and scale.low >= 0 else -(2**30)
    return jnp.clip(jnp.round(value), least, 2**30).astype(int)


def _tabulated(mechanism: Mechanism, location: jax.Array, u: jax.Array) -> jax.Array:
    """The coordinate where the parents only shift it, by a table that is quick to compile."""
    offset = mechanism.network.weights.offset
    with jax.ensure_compile_time_eval():
        table, shifted = np.asarray(_table(mechanism.curves, offset), float)
    table = np.maximum.accumulate(table) + 1e-5 * _KNOTS
    noise = rising(
        lambda u, points: monotone.interpolate(u, *points),
        lambda x, points: monotone.interpolate(x, *points[::-1]),
        u,
        (_KNOTS, table),
    )
    return noise + (shifted - table)[len(table) // 2] * (location - offset[0])


@jax.jit
def _table(curves: ordered.Curves, heads: jax.Array) -> jax.Array:
    """The coordinates at the knots, for these heads and for a location that is 1 greater."""

    def at(shift: jax.Array, z: jax.Array) -> jax.Array:
        return causal.generate(Column("smooth"), curves, heads.at[0].add(shift), z[None])[0]

    return jnp.vectorize(at)(jnp.arange(2.0)[:, None], _to_logistic(jnp.asarray(_KNOTS)))


def _kind(x: jax.Array) -> type:
    return float if x.dtype.kind == "f" else int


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
