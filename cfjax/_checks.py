"""Input checks that every layer shares."""

import numbers
from collections.abc import Iterable

import jax
import numpy as np
from jax.typing import ArrayLike


def is_traced(*values: object) -> bool:
    """Whether any value is inside `jit` or `vmap`, where only its shape can be checked."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def check_choice(name: str, value: object, valid: Iterable[object]) -> None:
    """Refuses a value that is not one of `valid`, and lists those."""
    valid = valid if isinstance(valid, dict) and isinstance(value, str) else list(valid)
    if value not in valid:
        raise ValueError(f"{name} must be one of {listed(valid)}; got {value!r}")


def listed(values: Iterable[object], most: int = 100) -> str:
    """The first ones, with commas."""
    texts = [*map(str, values)]
    return ", ".join(texts[:most] + [f"… ({len(texts):,} in all)"] * (len(texts) > most))


def check_share(name: str, value: ArrayLike) -> None:
    """Refuses a value outside [0, 1]."""
    if not is_traced(value) and not np.all(np.greater_equal(value, 0) & np.less_equal(value, 1)):
        raise ValueError(f"{name} must be between 0 and 1; got {value}")


def check_positive(name: str, value: object) -> None:
    """Refuses anything but a finite number above 0."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) < np.inf:
        raise ValueError(f"{name} must be a positive number; got {value!r}")


def check_finite(name: str, values: ArrayLike) -> None:
    """Refuses NaN and infinity."""
    if not is_traced(values) and (count := np.count_nonzero(~np.isfinite(values))):
        raise ValueError(f"{name} has {count} missing or infinite values")


def check_groups(a: jax.Array, num_groups: int) -> None:
    """Refuses anything but indices of groups, which JAX would clamp or zero without a word."""
    if not np.issubdtype(a.dtype, np.integer):
        raise ValueError(f"a must hold integer group indices; got dtype {a.dtype}")
    if not is_traced(a) and (unknown := np.setdiff1d(a, np.arange(num_groups))).size:
        raise ValueError(f"a must lie in 0..{num_groups - 1}; got group {unknown[0]}")


def check_bits(name: str, values: ArrayLike) -> None:
    """Refuses anything but 0 and 1."""
    if not is_traced(values) and (other := np.setdiff1d(values, (0, 1))).size:
        raise ValueError(f"{name} must be 0 or 1; got {other[0]:g}")


def check_key(key: jax.Array) -> None:
    """Refuses an old-style key, which would pass for a vector of two."""
    if not isinstance(key, jax.Array):
        raise TypeError(f"key must come from jax.random.key; got {key!r}")
    if not jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        raise ValueError("key must come from jax.random.key, not from jax.random.PRNGKey")


def check_count(name: str, value: object, minimum: int = 1) -> None:
    """Refuses anything but a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}; got {value!r}")
