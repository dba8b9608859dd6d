"""What whole rows would have been, by a proxy's own inverses.

The weights are arguments, so that refits share one compilation.
"""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from cfjax import _compilation, _internals
from cfjax._chunks import in_chunks
from cfjax._devices import full_precision
from cfjax.proxies import diagnostics, graphs, mechanisms
from cfjax.proxies.design import Design, States
from cfjax.proxies.mechanisms import Mechanisms

Numbers = Mapping[str, np.ndarray]


def noise_size(design: Design) -> int:
    """How many uniform numbers one row's draw takes."""
    return sum(variable.field.column.size + 1 for variable in design.variables)


@full_precision()
def replay(
    design: Design, fitted: Mechanisms, numbers: Numbers, forced: Numbers, uniform: np.ndarray
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The numbers of all that `forced` can change, and the noise that was inferred for them.

    Args:
        design: The model, but for its weights.
        fitted: Those.
        numbers: Every variable in each row.
        forced: The new numbers of some variables.
        uniform: Of shape (rows, `noise_size`). It draws among the noises that give a row.
    """
    states = [{n: design[n].standardise(x) for n, x in v.items()} for v in (numbers, forced)]
    run = functools.partial(_replay, design, jax.device_put(fitted))
    # Longer chunks are faster, but a hidden cause takes hundreds of points for each row.
    moved, stays, codes = in_chunks(run, *states, uniform, size=1024 if design.latents else 4096)
    if not all(np.isfinite(x).all() for x in moved.values()):
        raise FloatingPointError("the fitted model gave values that are not finite")
    return {
        n: np.where(stays[n], numbers[n], design[n].restore(x)) for n, x in moved.items()
    }, codes


@functools.partial(_compilation.jit, static=1, options=_internals.SMALL_SUMS)
def _replay(
    design: Design, fitted: Mechanisms, states: States, forced: States, uniform: jax.Array
) -> tuple[States, States, jax.Array]:
    return jax.vmap(functools.partial(_row, design, fitted))(states, forced, uniform)


def _row(
    design: Design, fitted: Mechanisms, states: States, forced: States, uniform: jax.Array
) -> tuple[States, States, jax.Array]:
    cuts = np.cumsum([variable.field.column.size + 1 for variable in design.variables])[:-1]
    own = dict(zip(design.graph.variables, jnp.split(uniform, cuts), strict=True))
    moving, latents = graphs.descendants(design.graph, forced), jnp.zeros(len(design.latents))
    for district in design.districts:
        if len(district) > 1 and set(district) & set(moving):
            x = {name: design[name].encode(states[name], own[name][0]) for name in district}
            points, found = diagnostics.posterior(design, fitted, district, states, x)
            shares = jnp.cumsum(jax.nn.softmax(sum(terms for terms, _ in found.values())))
            place = jnp.sum(shares[:-1] < own[district[0]][-1])
            latents = latents.at[design.hidden(district)].set(jnp.asarray(points)[place])

    new, codes = {**states, **forced}, [latents]
    same = {name: new[name] == states[name] for name in states}
    for name in moving:
        variable, (network, curves), hidden = design[name], fitted[name], design.hidden([name])
        before, after = (network(design.inputs(name, v, latents[hidden])) for v in (states, new))
        codes.append(mechanisms.abduct(variable, curves, before, states[name], own[name][:-1]))
        state = mechanisms.state(variable, curves, after, codes[-1])
        same[name] = jnp.array([same[parent] for parent in design.parents(name)]).all()
        if variable.numbers is not None:
            same[name] |= variable.level(state) == variable.level(states[name])
        new[name] = jnp.where(same[name], states[name], state)
    return {n: new[n] for n in moving}, {n: same[n] for n in moving}, jnp.concatenate(codes)
