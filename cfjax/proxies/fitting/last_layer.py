"""The error of networks with hidden causes or a critic: Laplace's, in their last layer.

A Newton step there also undoes the penalties' shrinkage, and what noise the training left.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy import special

from cfjax import _compilation
from cfjax._arrays import module_of
from cfjax._chunks import in_chunks
from cfjax.proxies import runs
from cfjax.proxies.data import Data
from cfjax.proxies.design import Design, States
from cfjax.proxies.fitting import ridge
from cfjax.proxies.mechanisms import neural
from cfjax.proxies.mechanisms.neural import Neural

_PRECISION = 8.0  # of each weight's prior
_MOST_ROWS, _MOST_CONFOUNDED_ROWS, _POINTS = 200_000, 20_000, 64
Networks = dict[str, Neural]


def replicates(
    design: Design, fitted: Networks, tables: Sequence[Data], rng: np.random.Generator, count: int
) -> list[Networks]:
    """For a district: its corrected networks, and then so many that differ by their error."""
    most = _MOST_CONFOUNDED_ROWS if len(fitted) > 1 else _MOST_ROWS
    some = rng.permutation(len(tables[0].weights))[:most]
    free = {name: _free(design, name, own) for name, own in fitted.items()}
    ends = np.cumsum([x.size for x in jax.tree.leaves(free)])
    uniform = {name: runs.uniforms(rng, design, name, len(some)) for name in fitted}
    run, gradients = functools.partial(_gradients, design, jax.device_put(fitted), free), []
    for data in (data.take(some) for data in tables):
        states = {
            x: design[x].standardise(design[x].usual(data.numbers[x]))
            for x in design.family(fitted)
        }
        scores = in_chunks(run, states, uniform, size=512)
        scores = np.nan_to_num(scores, posinf=0, neginf=0).astype(float)
        gradients.append(data.weights @ scores)
    information, variance = (scores.T @ (scores * x[:, None]) for x in data[1:])
    prior = _PRECISION * np.eye(ends[-1])
    inverse, normals = np.linalg.inv(information + prior), ridge.normals(rng, count, ends[-1])
    errors = ridge.draws(normals, (inverse @ (variance + prior) @ inverse)[None])[:, 0]
    leaves, tree = jax.tree.flatten(free)
    found = []
    for move in ridge.pooled(gradients @ inverse, errors):
        parts = (x.reshape(y.shape) for x, y in zip(np.split(move, ends[:-1]), leaves, strict=True))
        found.append(_moved(fitted, jax.tree.unflatten(tree, parts)))
    return found


def _free(design: Design, name: str, own: Neural) -> list[np.ndarray]:
    """No change in the linear path, the last layer, the offsets and the gaps between the steps."""
    weights, is_flexible = own.network.weights, own.network.weights.second.any()
    heads = len(weights.offset) if own.curves is None else 1 + is_flexible
    shapes = (len(weights.skip), heads), (len(weights.second) * is_flexible, heads)
    gaps = max(len(design[name].column.edges) - 1, 0)
    return [np.zeros(shape) for shape in (*shapes, len(weights.offset), gaps)]


def _moved(fitted: Networks, changes: dict[str, list]) -> Networks:
    xp, found = module_of(changes), {}

    def add(old: jax.Array, change: jax.Array) -> jax.Array:
        room = [(0, a - b) for a, b in zip(old.shape, change.shape, strict=True)]
        return old + xp.pad(change, room)

    for name, ((weights, deep), curves) in fitted.items():
        *linear, gaps = changes[name]
        old = {field: getattr(weights, field) for field in ("skip", "second", "offset")}
        weights = weights._replace(**dict(zip(old, map(add, old.values(), linear), strict=True)))
        if curves is not None:
            widths = xp.diff(curves.heights)
            more = xp.cumsum(widths * xp.expm1(add(0 * widths[0, 0], gaps)), axis=-1)
            curves = curves._replace(
                heights=curves.heights + xp.pad(more, [(0, 0), (0, 0), (1, 0)])
            )
        found[name] = Neural(neural.Network(weights, deep), curves)
    return found


@functools.partial(_compilation.jit, static=1)
@functools.partial(jax.vmap, in_axes=(None, None, None, 0, 0))
def _gradients(
    design: Design, fitted: Networks, free: dict[str, list], states: States, uniform: States
) -> jax.Array:
    """That of one row's log-likelihood."""
    hidden = design.hidden([*fitted])
    points = special.ndtri(runs.spread_out(_POINTS, len(hidden)))

    def log_likelihood(changes: dict[str, list]) -> jax.Array:
        def at(name: str, own: Neural, latents: jax.Array) -> jax.Array:
            causes = [*(states[parent] for parent in design.graph.parents(name)), *latents]
            return neural.score(design, name, own, causes, states[name], uniform[name])[0]

        total = jnp.zeros(len(points))
        for name, own in _moved(fitted, changes).items():
            latents = points[:, np.isin(hidden, design.hidden([name]))]
            total += jax.vmap(functools.partial(at, name, own))(latents)
        return jax.nn.logsumexp(total)

    return ravel_pytree(jax.grad(log_likelihood)(free))[0]
