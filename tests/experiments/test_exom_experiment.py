import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from cfjax import exom
from cfjax.scm import Box, benchmark
from experiments import exom as experiment
from experiments._baselines import reference
from experiments._studies import exom_plots

pytestmark = pytest.mark.usefixtures("unoptimised")


@pytest.mark.long
def test_a_short_run_writes_its_tables_and_plots(tmp_path):
    sizes = {"events": 16, "rs_draws": 50_000, "reference_draws": 4096, "steps": 64}
    settings = experiment.Settings(
        ("collider_lin",), (1,), ("rs", "exom_gmm"), reduction=("sum",), out=str(tmp_path), **sizes
    )
    experiment.main(settings)
    results = pd.read_csv(tmp_path / "results.csv")
    assert ",".join(results).startswith(
        "scm,worlds,method,seed,esp,fr,ess,ratio,rel_error,coverage"
    )
    assert results[["method", "steps"]].to_numpy().tolist() == [["rs", 0], ["exom_gmm", 64]]
    (reference,) = pd.read_csv(tmp_path / "reference.csv").itertuples()
    assert reference.checked > 10
    assert reference.worst_z < 4
    assert {path.name for path in tmp_path.glob("*.png")} == {"accuracy.png", "convergence.png"}


def test_the_metrics_are_the_papers():
    columns = ["hit_rate", "ess", "value", "stderr", "reference", "reference_stderr"]
    rows = [
        (0.9, 800, 2.2, 0.2, 2, 0),
        (0.01, 5, 1, 0.1, 2, 0),
        (0, 0, 0, 9, 2, 0),
        (0.5, 200, 1, 0, 0, 0),
    ]
    events = pd.DataFrame(rows, columns=columns).assign(reliable=[True, True, False, True])
    assert experiment.grade(events) == pytest.approx(
        {"esp": 1.41 / 4, "fr": 0.5, "ess": 500, "ratio": 0.5, "rel_error": 0.5, "coverage": 1 / 3}
        | {"reliable": 0.75, "wrong": 1 / 3}
    )


@pytest.mark.long
def test_the_exact_reference_agrees_with_rejection_sampling(key):
    boxes = jax.device_get(
        exom.sample_boxes(key, benchmark("fairness_xw"), exom.Bernoulli(1), 32, 0.01)
    )
    scores = reference.check(key, "fairness_xw", boxes, 2, 100_000)
    assert len(scores) > 25
    assert abs(scores).max() < 4


def test_the_sampled_reference_is_right(key):
    low, high = np.full((2, 2, 1, 3), [[[[-np.inf]]], [[[np.inf]]]], np.float32)
    low[:, 0, 2], high[:, 0, 2] = [0.5, 5], [0.52, 5.02]  # the second needs the mixture
    boxes = Box(np.zeros((2, 1, 3), bool), np.zeros_like(low), low, high)
    values, errors = reference.reference(key, "collider_lin", boxes, 4096)
    law = stats.norm(0.5, 0.75)
    exact = law.sf(low[:, 0, 2]) - law.sf(high[:, 0, 2])
    np.testing.assert_array_less(abs(values - exact), 4 * errors)
    np.testing.assert_array_less(errors, 0.03 * exact)


def test_an_ablation_is_plotted_for_each_choice_that_varies(tmp_path):
    runs = {"scm": "m", "worlds": 3, "method": "exom_maf", "seed": 0, "reduction": "attn"}
    scores = dict.fromkeys(["esp", "fr", "ess", "steps", "value", "reference"], 1)
    results = pd.DataFrame(runs | scores | {"mask": ["em", "mb1"]})
    exom_plots.draw(tmp_path, results, results, results[:0])
    assert {path.name for path in tmp_path.iterdir()} == {"accuracy.png", "mask.png"}
