"""The masked triangular flow over a table's columns, which generators and proxies share.

A coordinate has one input and one head, and an ordered column one more of each: its score and its
spread. Any further heads bend the noise of the ordered columns, one after another. The flow gives
the layout's affected columns, and takes the others as they are.

An ordered column's noise is logistic, as is a flag's. A category has a Gumbel for each level.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from cfjax.nn import observation, ordered
from cfjax.tables import Column, Layout


class Inverse(NamedTuple):
    """What rows reveal, with an entry for each coordinate."""

    code: jax.Array  # an ordered column's noise, and elsewhere the row itself
    log_likelihoods: jax.Array


def numbers(layout: Layout) -> np.ndarray:
    """The places of the ordered columns."""
    return np.flatnonzero([column.kind == "continuous" for column in layout.columns])


def owners(layout: Layout) -> np.ndarray:
    """The place of the column that each input, and likewise each output, belongs to."""
    sizes = [column.size for column in layout.columns]
    return np.r_[np.repeat(np.arange(len(sizes)), sizes), numbers(layout)]


def inputs(layout: Layout, curves: ordered.Curves, x: jax.Array) -> jax.Array:
    """What the networks see of some rows."""
    numeric = layout.mask("continuous")
    values, scores = ordered.inputs(curves, x[..., numeric])
    x = values if numeric.all() else x.at[..., numeric].set(values)
    return jnp.concatenate([x, scores], axis=-1)


def invert(
    layout: Layout, curves: ordered.Curves | None, heads: jax.Array, x: jax.Array, a: ArrayLike = 0
) -> Inverse:
    """From the networks' heads for the rows `x` of the groups `a`."""
    numeric = layout.mask("continuous")
    outputs, spreads, bends = jnp.split(heads, [layout.size, layout.size + numeric.sum()], -1)
    slopes = _slopes(bends.reshape(*spreads.shape, -1)) if bends.size else None
    in_steps = np.array([bool(layout.columns[i].edges) for i in numbers(layout)], bool)
    code, terms = x, jnp.zeros_like(outputs)
    if (labelled := layout.affected & ~numeric).any():
        terms = observation.level_log_probability(layout, outputs, x) * labelled
    for stepped in (False, True):
        chosen = np.flatnonzero((in_steps == stepped) & layout.affected[numeric])
        if curves is not None and (at := np.flatnonzero(numeric)[chosen]).size:
            pick, among = np.eye(len(numeric))[:, at], np.eye(numeric.sum())[:, chosen]
            own = None if slopes is None else jnp.einsum("...ck,cd->...dk", slopes, among)
            z, more = ordered.noise(
                curves.take(chosen), stepped, x[..., at], a, outputs @ pick, spreads @ among, own
            )
            code, terms = jnp.where(pick.any(axis=1), z @ pick.T, code), terms + more @ pick.T
    return Inverse(code, terms)


def abduct(
    layout: Layout,
    curves: ordered.Curves | None,
    heads: jax.Array,
    x: jax.Array,
    uniform: jax.Array,
    a: ArrayLike = 0,
) -> jax.Array:
    """Noise that gives the rows `x`. For flags and categories many do, and `uniform` draws one."""
    code = invert(layout, curves, heads, x, a).code
    if layout.moves_continuously:
        return code
    drawn = observation.posterior_residual(layout, heads[..., : layout.size], x, uniform)
    return jnp.where(layout.affected & ~layout.mask("continuous"), drawn, code)


def generate(
    column: Column,
    curves: ordered.Curves | None,
    heads: jax.Array,
    noise: jax.Array,
    a: ArrayLike = 0,
) -> jax.Array:
    """The inverse of `abduct`, for one column of one row. All the arrays are that column's own."""
    if curves is None:
        return observation.emit(Layout([column]), heads, noise)
    slopes = _slopes(heads[2:]) if len(heads) > 2 else None
    curve, location, spread = curves.take(0), heads[0], heads[1]
    return ordered.value(curve, column.discrete, noise[0], a, location, spread, slopes)[None]


def _slopes(heads: jax.Array) -> jax.Array:
    """A bend's slopes. The inner ones average 1, or the noise could shrink onto a few knots."""
    raw = jnp.exp(4 * jnp.tanh(heads / 4))
    return raw / raw[..., 3:-3].mean(axis=-1, keepdims=True)
