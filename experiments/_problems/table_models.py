"""The graph tables of `_tables` as SCMs. Each takes its noises in the order that they are drawn."""

import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import numpyro.distributions as dist
from jax.nn import sigmoid, softplus
from jax.scipy import special

from cfjax.scm import SCM
from experiments._problems.tables import TABLES


def _count(rate: jax.Array, u: jax.Array) -> jax.Array:
    k = np.arange(40)
    below = jnp.cumsum(jnp.exp(k * jnp.log(rate) - rate - special.gammaln(k + 1.0)))
    return jnp.sum(u > special.ndtri(jnp.clip(below, 1e-30, 1)))


def _category(logits: list, u: jax.Array) -> jax.Array:
    return jnp.argmax(jnp.array(logits) - jnp.log(-special.log_ndtr(u)))


def _level(income: jax.Array) -> jax.Array:
    return jnp.log(income / 40_000)


_EQUATIONS: dict[str, dict[str, Callable[..., jax.Array]]] = {
    "chain": {
        "x0": lambda group, u0: 1.2 * group + u0,
        "x1": lambda group, x0, u1: 1.5 * jnp.tanh(x0) + 0.5 * group + 0.6 * u1,
        "x2": lambda group, x1, u2: jnp.exp(0.4 * x1 + 0.3 * group + 0.4 * u2),
        "x3": lambda group, x0, x1, u3: 0.3 * x0**2 - 0.5 * x1 + (0.5 + 0.3 * group) * u3,
        "x4": lambda x1, x3, u4: jnp.sin(x1) + 0.6 * x3 + 0.5 * u4,
        "x5": lambda x0, x2, u5: 0.5 * x0 + jnp.log(x2) + 0.7 * u5,
    },
    "small_shift": {
        "x0": lambda group, u0: group + u0,
        "x1": lambda group, x0, u1: 0.7 * x0 + 0.5 * group + u1,
        "x2": lambda x0, x1, u2: 0.5 * x1 - 0.4 * x0 + u2,
        "x3": lambda group, x2, u3: 0.6 * x2 + 0.8 * group + u3,
    },
    "diamond": {
        "x0": lambda group, u0: group + (1 + 0.3 * group) * u0,
        "x1": lambda group, u1: -0.8 * group + u1,
        "x2": lambda x0, x1, u2: softplus(1.5 * x0) + 0.4 * x1 + 0.6 * u2,
        "x3": lambda group, x0, x1, u3: (
            1.2 * jnp.sin(x0) + 0.7 * group + 0.5 * jnp.exp(0.3 * jnp.tanh(x1)) * u3
        ),
        "x4": lambda x2, x3, u4: 0.5 * x2 * jnp.tanh(x3) + 0.7 * u4,
        "x5": lambda x1, x4, u5: 100 * sigmoid(0.6 * x4 - 0.3 * x1 + 0.6 * u5 - 0.5),
        "x6": lambda group, x2, u6: jnp.exp(0.3 * x2 + 0.2 * group + 0.3 * u6),
        "x7": lambda x1, x3, u7: 0.5 * x3 - 0.2 * x1**2 + (jnp.exp(0.5 * u7) - 1),
    },
    "payroll": {
        "skill": lambda group, u0: 0.6 * group + u0,
        "degree": lambda group, skill, u1: skill + 0.3 * group + u1 > 0.8,
        "job": lambda group, skill, degree, v3: _category([0, 0.4 * group, skill + degree - 1], v3),
        "years": lambda group, skill, u2: _count(
            jnp.exp(1 + 0.25 * jnp.tanh(skill) + 0.15 * group), u2
        ),
        "pay": lambda group, skill, job, u3: (
            30_000 * jnp.exp(0.2 * skill + 0.3 * (job == 2) + 0.1 * group + 0.25 * u3)
        ),
        "bonus": lambda skill, u4: jnp.maximum(0.5 * skill + u4 - 1.5, 0) * 4_000,
    },
    "credit": {
        "region": lambda group, v4: _category([0, 0.8 * group, -0.5 * group, 0.3], v4),
        "income": lambda group, region, u0: jnp.round(
            40_000 * jnp.exp(0.25 * (region == 3) - 0.35 * group + 0.45 * u0)
        ),
        "owner": lambda group, income, u1: 1.5 * _level(income) - 0.4 * group + u1 > 0,
        "late": lambda group, income, u2: _count(
            jnp.exp(-0.3 - 0.8 * _level(income) + 0.3 * group), u2
        ),
        "usage": lambda owner, late, u3: sigmoid(
            -0.6 * owner + 0.3 * jnp.minimum(late, 4) + 0.8 * u3
        ),
        "grade": lambda income, usage, u4: (
            1 + jnp.sum(1.2 * _level(income) - 2 * usage + 0.6 * u4 > np.array([-2, -1.3, -0.7, 0]))
        ),
        "savings": lambda income, u5, u6: (
            (_level(income) + u5 > 0.8) * jnp.round(income * jnp.exp(0.7 * u6 - 2), 2)
        ),
    },
    "survey": {  # the columns are rounded copies of the hidden causes
        "h0": lambda group, u0: 0.8 * group + u0,
        "h1": lambda group, h0, u1: 1.3 * jnp.tanh(h0 - 0.8) + 0.4 * (group == 1) + 0.7 * u1,
        "x0": lambda h0: jnp.round(h0, 1),
        "x1": lambda h1: jnp.round(10 * h1 + 50),
        "x2": lambda group, h0, h1, u2: 0.4 * h1**2 + 0.4 * h0 + (0.8 - 0.15 * group) * u2,
        "x3": lambda group, h1, u3: jnp.round(0.7 * h1 - 0.3 * group + 0.8 * u3, 2),
    },
}
_LABELS = {"job": ["clerk", "sales", "engineer"], "region": ["north", "south", "east", "west"]}
_SURVEY = {
    "x0": ["group"],
    "x1": ["group", "x0"],
    "x2": ["group", "x0", "x1"],
    "x3": ["group", "x1"],
}


def model(name: str) -> SCM:
    """A table's true model. A noise named v3 is a vector of three."""
    equations, shares = _EQUATIONS[name], np.array(TABLES[name].shares)
    inputs = (x for f in equations.values() for x in inspect.signature(f).parameters)
    noise = {
        x: dist.Normal().expand([int(x[1])] * (x[0] == "v"))
        for x in inputs
        if x not in ("group", *equations)
    }
    domains = {variable: labels for variable, labels in _LABELS.items() if variable in equations}
    return SCM(
        noise | {"u_group": dist.Categorical(shares)},
        {"group": lambda u_group: u_group} | equations,
        domains | {"group": list("abcdef")[: len(shares)]},
    )


def graph(name: str) -> nx.DiGraph:
    """The graph over a table's columns, as one who knew the truth would draw it."""
    return nx.DiGraph(_SURVEY).reverse() if name == "survey" else model(name).graph.to_networkx()
