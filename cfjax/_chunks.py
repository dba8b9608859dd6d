"""Runs a compiled function of rows on any number of them."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def in_chunks(function: Callable, *arrays: Any, size: int = 1024) -> Any:  # noqa: ANN401
    """Every call has `size` rows, so that it compiles once and rounds alike. All may be pytrees."""
    count = len(jax.tree.leaves(arrays)[0])
    *starts, last = range(0, count, size)
    padded = np.arange(last, last + size).clip(max=count - 1)
    chunks = [*(np.s_[start : start + size] for start in starts), padded]
    results = [function(*jax.tree.map(lambda x, r=rows: x[r], arrays)) for rows in chunks]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)
