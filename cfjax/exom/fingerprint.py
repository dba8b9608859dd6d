"""Recognises a model by what it does to stored noise, in any process and with any JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from cfjax import _compilation
from cfjax.exom import box_ghk
from cfjax.inference.batching.box_program import Template, template
from cfjax.scm import SCM, boxes
from cfjax.scm.structure import Values

Fingerprint = dict[str, jax.Array]
_UNITS, _REACH, _NUDGE = 256, 5.0, 1e-5


def signature(model: SCM) -> str:
    """The names, the shapes and the graph."""

    def describe(name: str) -> str:
        shape = model.structure.types[name].shape
        return f"{name}{list(shape)}" if shape else name

    inputs = {name: sorted(model.structure.equations[name].inputs) for name in model.variables}
    equations = (f"{describe(name)}({', '.join(names)})" for name, names in inputs.items())
    return f"{', '.join(equations)} with the noise {', '.join(map(describe, sorted(model.noise)))}"


def take(model: SCM) -> Fingerprint:
    """Units, the densities and outcomes that the model gives them, and what rounding may change."""
    noise = _units(template(model, 1))
    stored = [np.asarray(noise[name]) for name in sorted(noise)]
    nudged = [
        x if model.noise[name].is_discrete else x * (1 - _NUDGE)
        for name, x in zip(sorted(noise), stored, strict=True)
    ]
    outputs, moved = (_outputs(model, x) for x in (stored, nudged))
    named = {f"noise_{index}": jnp.asarray(x) for index, x in enumerate(stored)}
    bits = jnp.array(jnp.finfo(jnp.result_type(float)).bits, int)
    return named | {"outputs": outputs, "slack": abs(moved - outputs), "bits": bits}


@_compilation.jit
def _units(form: Template) -> Values:
    """In every other unit, half of the coordinates range far and wide, to reach rare regimes."""
    space, keys = form.space, jax.random.split(jax.random.key(0), 2 + _UNITS)
    shape = (_UNITS, len(space.coordinates))
    ordinary = jax.vmap(functools.partial(box_ghk.locate, space))(jax.random.normal(keys[0], shape))
    reach = np.array([1 if box_ghk.levels(space, i) else _REACH for i in range(shape[1])])
    places, coins = jax.random.uniform(keys[1], (2, *shape), minval=-1)
    wide = (coins > 0) & (np.arange(_UNITS) % 2 == 0)[:, None]
    positions = jnp.where(wide, reach * places, ordinary)
    return jax.vmap(functools.partial(box_ghk.noise, space))(keys[2:], positions)


@_compilation.jit
def _outputs(model: SCM, stored: list[jax.Array]) -> jax.Array:
    def one(*values: jax.Array) -> jax.Array:
        pairs = zip(sorted(model.noise), values, strict=True)
        noise = {name: x.astype(model.structure.types[name].dtype) for name, x in pairs}
        densities = [model.noise[name].log_prob(x).sum() for name, x in noise.items()]
        return jnp.hstack([*densities, boxes.flatten(model, model.solve(noise, {}))])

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
    slack = np.asarray(stored["slack"])
    same = np.isclose(new, old, 1e-4, 1e-4 * typical + np.nan_to_num(slack) + 1e-30, equal_nan=True)
    same |= ~(slack < 1e25)  # at the edge of a support, or of overflow
    if stored["bits"] == jnp.finfo(jnp.result_type(float)).bits:
        differs = ~same.all(axis=0)
    else:  # single precision loses all digits on some units, above all on the wide ones
        differs = same[1::2].mean(axis=0) < 0.75
    if differs.any():
        parts = [f"the law of {name!r}" for name in sorted(model.noise)]
        parts += [f"the equation for {model.variables[i]!r}" for i in boxes.owners(model)]
        raise ValueError(
            f"the proposal was fitted to another model: {parts[differs.argmax()]} differs. "
            "Fit a proposal to this one"
        )
