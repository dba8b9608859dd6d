"""Work that must not depend on the devices. As a script, it is one of several processes."""

import dataclasses
import json
import os
import time
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax.experimental import multihost_utils

import cfjax
from cfjax import generators
from cfjax.nn import Training
from cfjax.tables import Layout
from experiments._common import flags
from experiments._common.job import start


def answers():
    """No count divides evenly among the devices. The mean is too little work to be shared."""
    key, y = jax.random.key(0), cfjax.Var("y")
    model = cfjax.SCM({"u": dist.Normal()}, {"y": lambda u: 2 * u})
    estimates = {
        "queries": cfjax.probability(key, model, y > np.linspace(-1, 9, 131), num_samples=20_000),
        "draws": cfjax.probability(key, model, y > 1, num_samples=600_001),
        "mean": cfjax.expectation(key, model, y, given=y > 8, num_samples=30_000),
    }
    found = {name: np.ravel([x.value, x.stderr]).tolist() for name, x in estimates.items()}
    rows = np.random.default_rng(0).normal(size=(5, 50, 2))
    training = Training(epochs=2, steps_per_epoch=3, batch_size=8)
    design = generators.ILDFlow(
        Layout.continuous(2), sparsity=1, mixing="linear", training=training
    )
    params = generators.fit(jax.random.split(key, 5), design, rows, (rows[..., 0] > 0).astype(int))
    return found | {"seeds": np.hstack([np.ravel(x) for x in jax.tree.leaves(params)]).tolist()}


@dataclasses.dataclass(frozen=True)
class Settings:
    out: str = flags.flag("", "The folder to write to.")


def main(run):
    busy = Path(run.out).with_name("busy")

    def impatient(value, gather=multihost_utils.process_allgather):
        assert not busy.exists(), "a collective would time out while the other process works"
        return gather(value)

    multihost_utils.process_allgather = impatient
    assert not jax.config.jax_enable_preemption_service  # or SIGTERM would not end it

    def step(index):
        if index == 4:
            busy.touch()
            time.sleep(0.5)
            busy.unlink()
        if index == 3 and not failed:
            raise ValueError("the second process failed")
        return pd.DataFrame({"index": [index], "process": jax.process_index(), "retry": failed})

    with start(run, run.out) as job:
        cases, failed = [(index,) for index in range(5)], False
        try:
            job.table(step, cases)
        except ValueError:
            failed = True
        job.table(step, cases).to_csv(job.folder / "results.csv")
        found = json.dumps(answers())
    print("from the first")
    os.write(1, f"{found}\n".encode())


if __name__ == "__main__":
    flags.run(main, Settings)
