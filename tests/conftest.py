import dataclasses
import gc
import os
import tempfile

import jax
import pytest

SLOW = ["test_docstrings.py", "test_docs.py", "test_devices.py", "experiments", "proxies", "exom"]
SLOW += ["generators", "inference", "datasets", "fairness"]


def pytest_configure(config):
    """Compiling is most of the suite's time, so it optimises less, unless `XLA_FLAGS` is set."""
    flags = "--xla_llvm_disable_expensive_passes=true"
    if jax.__version_info__ < (0, 11):  # at level 1, JAX 0.12.2 can crash in LLVM
        flags += " --xla_backend_optimization_level=1 --xla_cpu_use_fusion_emitters=false"
    os.environ.setdefault("XLA_FLAGS", flags)
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:  # the workers inherit this, for one run
        config.add_cleanup((cache := tempfile.TemporaryDirectory()).cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache.name
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    gc.set_threshold(100_000, 50, 100)  # tracing makes millions of objects that stay alive
    if hasattr(config, "workerinput") and hasattr(os, "sched_setaffinity"):
        # Workers share out the cores, so that their thread pools do not compete.
        cores, workers = sorted(os.sched_getaffinity(0)), config.workerinput["workercount"]
        place = int(config.workerinput["workerid"].removeprefix("gw"))
        os.sched_setaffinity(0, cores[place::workers] or cores)


def pytest_collection_modifyitems(config, items):
    """The slowest files and folders go first, so that the workers finish together."""
    places = {config.rootpath / "tests" / name: place for place, name in enumerate(SLOW)}
    items.sort(key=lambda item: places.get(item.path, places.get(item.path.parent, len(SLOW))))


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture
def _brief_repairs(monkeypatch):
    """For tests of what a repair promises, and not of its accuracy."""
    from cfjax.fairness.repairing import network

    monkeypatch.setattr(network, "TRAINING", dataclasses.replace(network.TRAINING, epochs=3))


@pytest.fixture(scope="module")
def unoptimised():
    """For tests on small arrays, where compiling well costs more than it saves."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
