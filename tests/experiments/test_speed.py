"""The binaries that measure in child processes. Their times are not tested."""

import numpy as np
import pandas as pd
import pytest

import cfjax
from experiments import benchmark, networks, processes, table_speed
from experiments._problems.networks import tables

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


@pytest.mark.long
def test_networks_agree_with_pyagrum(tmp_path):
    blocks = ["network random { }"]
    for name, table in tables(np.random.default_rng(0), "gumbel", size=9).items():
        p, labels = table.probabilities, ", ".join(f"l{x}" for x in table.labels)
        rows = [
            f"({', '.join(f'l{x}' for x in row)})" * bool(row)
            + "table" * (not row)
            + f" {str(p[row].tolist())[1:-1]};"
            for row in np.ndindex(p.shape[:-1])
        ]
        parents = " | " * bool(table.parents) + ", ".join(table.parents)
        blocks.insert(1, f"variable {name} {{ type discrete [ {p.shape[-1]} ] {{ {labels} }}; }}")
        blocks.append(f"probability ( {name}{parents} ) {{ {' '.join(rows)} }}")
    (tmp_path / "random.bif").write_text("\n".join(blocks))
    networks.main(networks.Settings(str(tmp_path), ("random",), 20, out=str(tmp_path / "out")))
    (row,) = pd.read_csv(tmp_path / "out" / "results.csv").itertuples()
    assert max(row.observed_gap, row.forced_gap) < 1e-5
    assert row.three_worlds == "exact"


def test_processes_count_the_intervals_that_cover(tmp_path):
    processes.main(processes.Settings(problem=("ordered_network",), models=30, out=str(tmp_path)))
    results = pd.read_csv(tmp_path / "results.csv").query("reliable")
    assert len(results) > 20
    assert results["covered"].mean() > 0.95 - 4 * (0.95 * 0.05 / 20) ** 0.5
