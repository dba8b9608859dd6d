"""Recognises a model by what it does to stored noise, in any process and with any JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from cfjax.scm import SCM, boxes

Fingerprint = dict[str, jax.Array]
_UNITS = 128


def signature(model: SCM) -> str:
    """The names, the shapes and the graph."""

    def describe(name: str) -> str:
        shape = model._type(name).shape
        return f"{name}{list(shape)}" if shape else name

    inputs = {name: sorted(model._equations[name].inputs) for name in model.variables}
    equations = (f"{describe(name)}({', '.join(names)})" for name, names in inputs.items())
    return f"{', '.join(equations)} with the noise {', '.join(map(describe, sorted(model.noise)))}"


def take(model: SCM) -> Fingerprint:
    """Units, with the densities and the outcomes that the model gives them."""
    noise = jax.jit(model._sample_noise, static_argnums=1)(jax.random.key(0), (_UNITS,))
    stored = {f"noise_{index}": noise[name] for index, name in enumerate(sorted(noise))}
    return stored | {"outputs": _outputs(model, list(stored.values()))}


@functools.partial(jax.jit, static_argnums=0)
def _outputs(model: SCM, stored: list[jax.Array]) -> jax.Array:
    def one(*values: jax.Array) -> jax.Array:
        pairs = zip(sorted(model.noise), values, strict=True)
        noise = {name: x.astype(model._type(name).dtype) for name, x in pairs}
        densities = [model.noise[name].log_prob(x).sum() for name, x in noise.items()]
        return jnp.hstack([*densities, boxes.flatten(model, model._solve(noise, {}))])

    return jax.vmap(one, axis_size=_UNITS)(*stored)


def check(model: SCM, expected: str, stored: Fingerprint) -> None:
    """Refuses another model. Rounding may differ, as between devices."""
    if (found := signature(model)) != expected:
        raise ValueError(
            f"the proposal was fitted to another model: {expected}. This one is {found}"
        )
    noise = [stored[f"noise_{index}"] for index in range(len(model.noise))]
    old, new = np.asarray(stored["outputs"]), np.asarray(_outputs(model, noise))
    typical = np.median(abs(np.nan_to_num(old)), axis=0)
    differs = ~np.isclose(new, old, 1e-4, 1e-4 * typical + 1e-30, equal_nan=True).all(axis=0)
    if differs.any():
        parts = [f"the law of {name!r}" for name in sorted(model.noise)]
        parts += [f"the equation for {model.variables[i]!r}" for i in boxes.owners(model)]
        raise ValueError(
            f"the proposal was fitted to another model: {parts[differs.argmax()]} differs. "
            "Fit a proposal to this one"
        )
