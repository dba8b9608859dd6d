"""Runs a function of rows on any number of them, a chunk at a time."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
from threadpoolctl import threadpool_limits

Result = TypeVar("Result")
_THREADS = 3  # more would wait for Python's lock


def in_chunks(function: Callable, *arrays: Any, size: int = 1024) -> Any:  # noqa: ANN401
    """Every call has `size` rows, so that it compiles once and rounds alike. All may be pytrees."""
    count = len(jax.tree.leaves(arrays)[0])
    *starts, last = range(0, count, size)
    padded = np.arange(last, last + size).clip(max=count - 1)
    chunks = [*(np.s_[start : start + size] for start in starts), padded]
    results = [function(*jax.tree.map(lambda x, r=rows: x[r], arrays)) for rows in chunks]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)


def in_threads(function: Callable[..., Result], chunks: Iterable) -> Iterator[Result]:
    """As `map`, for work in NumPy. JAX's settings do not pass to other threads."""
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(_THREADS) as pool:
        yield from pool.map(function, chunks)
