import numpy as np
import pandas as pd
import pytest
from scipy import stats

from experiments import calibration
from experiments._problems import gaussian


@pytest.mark.long
def test_intervals_cover_the_exact_answers(tmp_path):
    calibration.main(calibration.Settings(models=1, queries=80, noises=(1,), out=str(tmp_path)))
    results = pd.read_csv(tmp_path / "results.csv").query("study == 'random'")
    assert results["exact"].min() < 1e-9
    assert results["reliable"].mean() >= 0.9
    scores = results.query("reliable").eval("(value - exact) / stderr")
    assert stats.binomtest(int(sum(abs(scores) < 1.96)), len(scores), 0.95).pvalue > 0.01
    tolerance = 4 / len(scores) ** 0.5
    assert scores.mean() == pytest.approx(0, abs=tolerance)
    assert scores.std() == pytest.approx(1, abs=tolerance * 0.5**0.5)
    assert abs(scores).max() < 4


def test_the_reference_merges_worlds_that_coincide():
    rows = np.array([[1.0, 0], [0, 1], [1, 0]])
    low, high = np.array([6, -1, -np.inf]), np.array([np.inf, 0, 6.1])
    exact, _ = gaussian._integrate(np.random.default_rng(0), rows, low, high)
    assert exact == pytest.approx((stats.norm.sf(6) - stats.norm.sf(6.1)) * 0.3413447, rel=1e-5)
