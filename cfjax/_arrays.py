"""Array code that is written once, and runs in NumPy on the host or in JAX under a transformation.

A first answer would otherwise spend most of its time compiling small fits and sums. Such code uses
`xp` for `jax.numpy`, and the functions here for control flow and random numbers.

A key is two random 32-bit words. NumPy and JAX draw different numbers from it, with the same law.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special

from cfjax._checks import is_traced
from cfjax._internals import is_tracing

Array = Any  # of NumPy or of JAX
Tree = TypeVar("Tree")
_GOLDEN = 0x9E3779B5


class _Namespace:
    def __getattr__(self, name: str) -> Any:  # noqa: ANN401
        arrays, special = (jnp, jax.scipy.special) if is_tracing() else (np, scipy.special)
        return getattr(arrays if hasattr(arrays, name) else special, name)


xp: Any = _Namespace()


def module_of(*values: object) -> ModuleType:
    """NumPy unless a value is traced, so that what is known stays known under `jit`."""
    return jnp if is_traced(values) else np


def fetch(tree: Tree) -> Tree:
    """A compiled function's results, as `xp` takes them. On the host, floats become float64."""
    if is_tracing():
        return tree
    arrays = jax.tree.map(np.asarray, tree)
    return jax.tree.map(lambda x: x.astype(float) if x.dtype.kind == "f" else x, arrays)


def barrier(tree: Tree) -> Tree:
    """Keeps XLA from computing these again for each of their uses, at five times the cost."""
    return jax.lax.optimization_barrier(tree) if is_tracing() else tree


def put(tree: Tree, rows: Array, new: Tree) -> Tree:
    """A copy of each array, with some rows replaced."""

    def one(old: Array, new: Array) -> Array:
        if is_tracing():
            return jnp.asarray(old).at[rows].set(new)
        (old := np.array(old))[rows] = new
        return old

    return jax.tree.map(one, tree, new)


def cond(flag: Array, true: Callable[[], Tree], false: Callable[[], Tree]) -> Tree:
    """As `lax.cond`."""
    return jax.lax.cond(flag, true, false) if is_tracing() else true() if flag else false()


def while_loop(test: Callable[[Tree], Array], step: Callable[[Tree], Tree], state: Tree) -> Tree:
    """As `lax.while_loop`."""
    if is_tracing():
        return jax.lax.while_loop(test, step, state)
    while test(state):
        state = step(state)
    return state


def repeat(count: int, step: Callable[[Array, Tree], Tree], state: Tree) -> Tree:
    """As `lax.fori_loop`, from 0."""
    return while_loop(lambda x: x[0] < count, lambda x: (x[0] + 1, step(*x)), (0, state))[1]


def top_k(values: Array, count: int) -> tuple[Array, Array]:
    """As `lax.top_k`."""
    if is_tracing():
        return jax.lax.top_k(values, count)
    places = np.argsort(-values)[:count]
    return values[places], places


def logsumexp(values: Array, axis: int = -1) -> Array:
    """As SciPy's, which takes five times as long."""
    shift = xp.clip(values.max(axis, keepdims=True), -1e30, 1e30)
    return xp.log(xp.exp(values - shift).sum(axis)) + shift.squeeze(axis)


def seeds(key: jax.Array, count: int) -> Array:
    """So many keys, from one of JAX's."""
    if is_traced(key):
        return jax.random.bits(key, (count, 2), np.uint32)
    with jax.ensure_compile_time_eval():
        words = np.asarray(jax.random.key_data(key))
    return np.random.default_rng(words).integers(2**32, size=(count, 2), dtype=np.uint32)


def fork(key: Array, number: Array) -> Array:
    """Another key for each number. Both generators make independent streams of distinct keys."""
    step = xp.asarray(number + 1).astype(np.uint32)
    return key * np.array([_GOLDEN, 1], np.uint32) + step * np.array([1, 0], np.uint32)


def jax_key(key: Array) -> jax.Array:
    """The key as `jax.random` takes it."""
    return jax.random.wrap_key_data(key, impl="threefry2x32")


def normal(key: Array, shape: tuple[int, ...]) -> Array:
    """Standard normals."""
    if is_tracing():
        return jax.random.normal(jax_key(key), shape)
    return np.random.default_rng(key).standard_normal(shape)


def uniform(key: Array, shape: tuple[int, ...]) -> Array:
    """Numbers in [0, 1)."""
    if is_tracing():
        return jax.random.uniform(jax_key(key), shape)
    return np.random.default_rng(key).random(shape)
