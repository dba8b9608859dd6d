"""The binaries that measure in child processes. Their times are not tested."""

import numpy as np
import pandas as pd
import pytest

import cfjax
from experiments import benchmark, table_speed

pytestmark = pytest.mark.long


def test_the_benchmark_reports_an_answer_beside_its_speed(tmp_path, key, monkeypatch):
    with pytest.raises(ValueError, match="--size needs a --part that grows"):
        benchmark.main(benchmark.Settings(("cold_start",), (100,), out=str(tmp_path)))
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    benchmark.main(benchmark.Settings(("draws",), (50_000,), out=str(tmp_path)))
    (row,) = pd.read_csv(tmp_path / "results.csv").itertuples()
    units = cfjax.scm.benchmark("simpson_nlin").sample(key, 50_000)
    assert abs(row.value - np.mean(units["x4"] > 2.2)) < 4 * (0.5 / 50_000) ** 0.5
    assert row.peak_mib > 0
    assert not list(tmp_path.glob("cache/*"))


def test_table_speed_fits_the_chosen_table_alone(tmp_path):
    table_speed.main(table_speed.Settings((100,), ("continuous",), out=str(tmp_path)))
    (row,) = pd.read_csv(tmp_path / "results.csv").itertuples()
    assert (row.job, row.table, row.rows, row.method) == ("fit", "continuous", 100, "transport")
    assert row.peak_mib > 100  # JAX alone takes more, so the unit is right
