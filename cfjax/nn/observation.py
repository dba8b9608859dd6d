"""How a decoder's outputs and an individual's residual noise make a row.

A continuous column is its output plus its residual. A binary column is 1 where that sum is
positive, with a logistic residual. A categorical column takes the level where the sum is largest,
with Gumbel residuals. The same residual under another group's outputs is the counterfactual.
"""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cfjax.tables import Layout

CategoryLoss = Literal["cross_entropy", "per_level", "gumbel_softmax"]


def _by_kind(
    layout: Layout,
    continuous: jax.Array,
    binary: jax.Array,
    categorical: Callable[[slice], jax.Array],
) -> jax.Array:
    """Takes each coordinate from the argument named after its column's kind."""
    if layout.mask("binary").all():
        return binary
    result = continuous
    if layout.mask("binary").any():
        result = jnp.where(layout.mask("binary"), binary, result)
    for column, span in zip(layout.columns, layout.slices, strict=True):
        if column.kind == "categorical":
            result = result.at[..., span].set(categorical(span))
    return result


def emit(layout: Layout, outputs: jax.Array, residual: jax.Array) -> jax.Array:
    """The row that these outputs and residuals give."""
    total = outputs + residual

    def level(span: slice) -> jax.Array:
        return jax.nn.one_hot(total[..., span].argmax(axis=-1), span.stop - span.start)

    row = _by_kind(layout, total, (total > 0).astype(total.dtype), level)
    return jnp.where(jnp.isnan(total), jnp.nan, row)  # a comparison would hide NaN


def expected(layout: Layout, outputs: jax.Array) -> jax.Array:
    """The mean row, over the residuals."""
    return _by_kind(
        layout, outputs, jax.nn.sigmoid(outputs), lambda span: jax.nn.softmax(outputs[..., span])
    )


def prior_residual(layout: Layout, noise: jax.Array, scale: float) -> jax.Array:
    """Fresh residuals from uniform `noise`, with standard deviation `scale` where continuous."""
    normal, logistic = jax.scipy.special.ndtri(noise), jax.scipy.special.logit(noise)
    return _by_kind(layout, scale * normal, logistic, lambda span: gumbel(noise[..., span]))


def posterior_residual(
    layout: Layout, outputs: jax.Array, x: jax.Array, noise: jax.Array
) -> jax.Array:
    """Residuals drawn, by uniform `noise`, from among those that give the row `x`."""
    sign = 2 * x - 1
    log_tail = jnp.log(noise) + jax.nn.log_sigmoid(sign * outputs)
    logistic = sign * (jnp.log(-jnp.expm1(log_tail)) - log_tail)

    def truncated(span: slice) -> jax.Array:
        # The winning sum is a standard Gumbel, and the others are truncated to lie below it.
        log_p, fresh = jax.nn.log_softmax(outputs[..., span]), gumbel(noise[..., span])
        won = x[..., span] > 0.5
        top = jnp.sum(fresh * won, axis=-1, keepdims=True)
        return jnp.where(won, top, -jnp.logaddexp(-top, -log_p - fresh)) - log_p

    return _by_kind(layout, x - outputs, logistic, truncated)


def reconstruction_loss(
    key: jax.Array,
    layout: Layout,
    outputs: jax.Array,
    x: jax.Array,
    scale: jax.Array | float,
    category_loss: CategoryLoss = "cross_entropy",
) -> jax.Array:
    """The negative log-likelihood of each coordinate of `x`, up to a constant."""
    if category_loss == "gumbel_softmax":
        noise = jax.random.uniform(key, x.shape, minval=1e-6)
        relaxed = outputs + prior_residual(layout, noise, 0.0)  # at a temperature of 1
        outputs = jnp.where(layout.mask("continuous"), outputs, relaxed)
    gaussian = 0.5 * ((x - outputs) / scale) ** 2 + jnp.log(scale)
    bernoulli = optax.sigmoid_binary_cross_entropy(outputs, x)

    def categorical(span: slice) -> jax.Array:
        if category_loss == "per_level":
            return bernoulli[..., span]
        return -x[..., span] * jax.nn.log_softmax(outputs[..., span])

    return _by_kind(layout, gaussian, bernoulli, categorical)


def level_log_probability(layout: Layout, outputs: jax.Array, x: jax.Array) -> jax.Array:
    """The log-probability of each flag and level in `x`, at its own coordinate.

    Sums over columns are matrix products, which is far quicker to compile and to differentiate.
    """
    member = np.repeat(np.eye(len(layout.columns)), [c.size for c in layout.columns], axis=0)
    outputs = jnp.clip(outputs, -40, 40)
    odds, flag = jnp.exp(outputs), layout.mask("binary")
    log_totals = jnp.log((odds + flag) @ member) @ member.T
    return x * outputs - jnp.where(flag, 1, x) * log_totals


def gumbel(noise: jax.Array) -> jax.Array:
    """Standard Gumbels, from uniform `noise`."""
    return -jnp.log(-jnp.log(noise))
