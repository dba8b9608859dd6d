"""Measures time and memory. Work in a process of its own starts cold, and has its own peak."""

import contextlib
import multiprocessing
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator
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


@contextlib.contextmanager
def compilations() -> Iterator[list[object]]:
    """Lists the names of the programs that are compiled, or read from a cache, in the block."""
    names: list[object] = []

    def listen(event: str, duration_secs: float, **details: str | int) -> None:
        if event.endswith("backend_compile_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def apart(measure: Callable[..., Result], *arguments: object) -> Result:
    """What `measure` gives in a new process, which has no compilation cache."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _forget) as pool:
        return pool.submit(measure, *arguments).result()


def _forget() -> None:
    """Turns off any cache that the user has named, here and in the processes that this starts."""
    jax.config.update("jax_enable_compilation_cache", False)
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
