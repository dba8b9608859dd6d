"""Measures time and memory. Work in a process of its own starts cold, and has its own peak."""

import multiprocessing
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

import jax

Result = TypeVar("Result")


def peak_mib() -> float:
    """The most memory that this process has held."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes on macOS, and otherwise KiB
    return peak / 2 ** (20 if sys.platform == "darwin" else 10)


def timed(work: Callable[[], Result], repeats: int = 1) -> tuple[Result, dict[str, float]]:
    """The result, the median seconds of the repeats, and how much longer the first call took."""
    seconds = []
    for _ in range(1 + repeats):
        start, result = time.perf_counter(), jax.block_until_ready(work())
        seconds.append(time.perf_counter() - start)
    warm = statistics.median(seconds[1:])
    return result, {"seconds": warm, "setup_seconds": max(seconds[0] - warm, 0)}


def apart(measure: Callable[..., Result], *arguments: object) -> Result:
    """What `measure` gives in a new process, which has no compilation cache."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _forget) as pool:
        return pool.submit(measure, *arguments).result()


def _forget() -> None:
    """Turns off any cache that the user has named, here and in the processes that this starts."""
    jax.config.update("jax_enable_compilation_cache", False)
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
