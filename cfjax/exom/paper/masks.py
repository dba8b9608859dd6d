"""Counterfactual Markov boundaries: which of a world's variables tell anything about a noise."""

from typing import Literal

import jax
import jax.numpy as jnp

from cfjax.scm import SCM, boxes

Mask = Literal["em", "mb", "mb1", "mb2"]


def boundary(model: SCM, mask: Mask, forced: jax.Array, observed: jax.Array) -> jax.Array:
    """For each noise and each variable, whether they are d-connected given the other observed ones.

    Args:
        model: The model.
        mask: "mb" first cuts every edge into a forced variable, "mb1" only those from variables,
            and "mb2" none. "em" ignores the graph, and keeps every observed variable.
        forced: For each variable of one world, whether it is intervened on.
        observed: Whether it is observed.

    Returns:
        Flags of shape (noises, variables).
    """
    noises = len(model.noise)
    if mask == "em":
        return jnp.tile(observed, (noises, 1))
    cut = forced[:, None]
    parents = boxes.uses(model, model.variables) & ~(cut & (mask != "mb2"))
    sources = boxes.uses(model, tuple(model.noise)) & ~(cut & (mask == "mb"))
    # Lauritzen's criterion: among the observed variables' ancestors, join each family, and look
    # for a path through nodes that are not observed.
    ancestral = observed @ boxes.closure(parents)
    selves = jnp.eye(len(forced), dtype=bool)
    families = jnp.hstack([sources, parents | selves]) & ancestral[:, None]
    joined = families.T @ families
    hidden = jnp.concatenate([jnp.ones(noises, bool), ~observed])
    return boxes.closure(joined & hidden[:, None])[:noises, noises:] & observed
