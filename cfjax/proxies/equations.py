"""Fitted mechanisms as structural equations over standard normal noise."""

import functools

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import log_ndtr, ndtri

from cfjax.inference import normal
from cfjax.proxies import mechanisms
from cfjax.proxies.design import Design
from cfjax.proxies.mechanisms import Mechanism, Mechanisms
from cfjax.scm.equations import Definition
from cfjax.scm.rising import rising
from cfjax.tables.scales import Grid, Smooth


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
        causes = [*design.parents(name), *(shared[i] for i in design.hidden([name]))]
        own = add(f"u_{name}", design[name].field.column.size if causes else 1)
        equations[name] = [*causes, own], functools.partial(_equation, design, name, fitted[name])
    return noise, equations


def _equation(design: Design, name: str, mechanism: Mechanism, *inputs: jax.Array) -> jax.Array:
    variable, parents, (*causes, u) = design[name], design.parents(name), inputs
    states = {p: design[p].read(value) for p, value in zip(parents, causes, strict=False)}
    network, curves = jax.tree.map(lambda x: jnp.asarray(x, _kind(x)), mechanism)
    with jax.default_matmul_precision("highest"):
        heads = network(design.inputs(name, states, jnp.array(causes[len(parents) :], float)))
    if curves is None:
        return jnp.asarray(variable.values)[_label(heads, u)]

    def forward(u: jax.Array, settings: tuple) -> jax.Array:
        x = mechanisms.coordinate(variable, *settings, log_ndtr(u) - log_ndtr(-u))
        return variable.floor(x) if isinstance(scale, Smooth) else x

    def backward(x: jax.Array, settings: tuple) -> jax.Array:
        x = variable.unfloor(x) if isinstance(scale, Smooth) else x
        return _to_normal(mechanisms.invert(variable, *settings, x[None]).code[0])

    scale = variable.field.scale
    x = rising(forward, backward, u, (curves, heads))
    if isinstance(scale, Grid):
        return jnp.asarray(variable.values)[mechanisms.level(scale, x)]
    value = x * variable.spread + variable.centre
    if not variable.whole:
        return value
    least = 0 if scale and scale.low >= 0 else -(2**30)
    return jnp.clip(jnp.round(value), least, 2**30).astype(int)


def _kind(x: jax.Array) -> type:
    return float if x.dtype.kind == "f" else int


def _label(logits: jax.Array, u: jax.Array) -> jax.Array:
    """A label's place. With no causes one noise is enough, and it can be enumerated."""
    if len(logits) == 1:
        return (u > _to_normal(-logits[0])).astype(int)
    if not u.shape:
        return jnp.sum(u > ndtri(jnp.cumsum(jax.nn.softmax(logits))[:-1].clip(0, 1)))
    gumbels = rising(
        lambda u, _: -jnp.log(-log_ndtr(jnp.minimum(u, 12))),
        lambda g, _: normal.quantile(-jnp.exp(-g)),
        u,
    )
    return jnp.argmax(logits + gumbels)


def _to_normal(logistic: jax.Array) -> jax.Array:
    return -jnp.sign(logistic) * normal.quantile(jax.nn.log_sigmoid(-abs(logistic)))
