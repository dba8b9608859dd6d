"""Kills a job that does little but write, at random moments, and checks that it resumes."""

import dataclasses
import itertools
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

from experiments._common.job import start


@dataclasses.dataclass(frozen=True)
class Settings:
    out: str


def work(out, ready):
    def step(seed):
        return pd.DataFrame(np.random.default_rng(seed).random((5000, 2)), columns=["a", "b"])

    with start(Settings(str(out)), str(out)) as job:
        os.write(ready, b".")
        table = job.table(step, [(seed,) for seed in range(8)])
        for name in table:
            table[name].to_numpy().tofile(job.folder / name)


def attempt(out, seconds=None):
    """The exit code, and how long it worked. A fork saves importing everything again."""
    wait, ready = os.pipe()
    if not (child := os.fork()):
        work(out, ready)
        os._exit(0)
    os.close(ready)
    os.read(wait, 1)
    start = time.perf_counter()
    if seconds is not None:
        time.sleep(seconds)
        os.kill(child, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), time.perf_counter() - start


def files(folder, pattern):
    return {path.name: path.read_bytes() for path in folder.glob(pattern)}


if __name__ == "__main__":
    root, rng, kills = Path(sys.argv[1]), np.random.default_rng(0), 0
    seconds, expected = attempt(root / "whole")[1], files(root / "whole", "*")
    assert len(expected) == 2
    for out in (root / str(trial) for trial in itertools.count()):
        while code := attempt(out, rng.uniform(0, 1.1 * seconds) if kills < 30 else None)[0]:
            assert code == -signal.SIGKILL
            assert files(out, "[!.]*").items() <= expected.items()
            kills += 1
        assert files(out, "*") == expected
        if kills >= 30:
            break
    print(kills, "kills")
