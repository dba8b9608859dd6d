"""The masked triangular flow over a table's columns, which generators and proxies share.

A coordinate has one input and one output, and an ordered column one more of each. The flow gives
the layout's affected columns, and takes the others as they are.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cfjax.nn import observation, ordered
from cfjax.tables import Layout


class Inverse(NamedTuple):
    """What rows reveal, with an entry for each coordinate."""

    outputs: jax.Array  # the locations and the logits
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
    layout: Layout,
    curves: ordered.Curves,
    heads: jax.Array,
    x: jax.Array,
    a: jax.Array,
    slopes: jax.Array | None = None,
) -> Inverse:
    """From the networks' outputs for the rows `x` of the groups `a`.

    `slopes`, which bend the noise, have an axis of ordered columns and then one of knots.
    """
    numeric, (outputs, spreads) = layout.mask("continuous"), jnp.split(heads, [layout.size], -1)
    in_steps = np.array([bool(layout.columns[i].edges) for i in numbers(layout)], bool)
    code, terms = x, jnp.zeros_like(outputs)
    if (labelled := layout.affected & ~numeric).any():
        terms = observation.level_log_probability(layout, outputs, x) * labelled
    for stepped in (False, True):
        chosen = np.flatnonzero((in_steps == stepped) & layout.affected[numeric])
        if (at := np.flatnonzero(numeric)[chosen]).size:
            pick, among = np.eye(len(numeric))[:, at], np.eye(numeric.sum())[:, chosen]
            own = None if slopes is None else jnp.einsum("...ck,cd->...dk", slopes, among)
            z, more = ordered.noise(
                curves.take(chosen), stepped, x[..., at], a, outputs @ pick, spreads @ among, own
            )
            code, terms = jnp.where(pick.any(axis=1), z @ pick.T, code), terms + more @ pick.T
    return Inverse(outputs, code, terms)
