"""Measures jobs in processes of their own, so that each has its own peak of memory."""

import multiprocessing
import resource
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor

import pandas as pd
from tqdm.auto import tqdm


def peak_mib() -> float:
    """The most memory that this process has held."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes on macOS, and otherwise KiB
    return peak / 2 ** (20 if sys.platform == "darwin" else 10)


def each_apart(measure: Callable[..., dict], jobs: Sequence[tuple]) -> pd.DataFrame:
    """A row for each job, which are run one at a time."""
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        return pd.DataFrame(pool.submit(measure, *job).result() for job in tqdm(jobs))
