import itertools

import numpy as np
import pandas as pd
import pytest
from absl.flags import FlagValues

from cfjax import datasets, fairness
from cfjax.datasets.semisynthetic import real_arrays
from cfjax.nn import DivergenceError
from experiments import coverage, ild, pcf
from experiments._common import flags
from experiments._studies import pcf_plots
from launch import sweep


def parse(module, *argv):
    return flags.parse(module.Settings, ["binary", *argv], FlagValues())


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--generator=cvae,vae", "one of oracle, shift, cvae, .*got 'vae'"),
        ("--method=", "one of dummy, erm"),
        ("--seeds=0", "whole number of at least 1; got '0'"),
        ("--seeds=2.5", "whole number"),
        ("--seeds", "Missing value"),
        ("--amplify=nan", "must be a number"),
        ("--datset=law", "one of --dataset, --sensitive"),
        ("--predictor=logistic", "one of ridge, linear, mlp"),
        ("--dataset=adult --predictor=ridge", "one of logistic, mlp"),
        ("--dataset=adult --amplify=2", "law alone"),
        ("--dataset=adult --generator=ild_flow", "ild, ild_vae, triangular; got"),
        ("--dataset=toy_cubic --predictor=exact --method=cfr", "one of dummy, erm, pcf"),
        ("--sensitive=age", "one of sex, race"),
        ("--dataset=toy_cubic --sensitive=sex", "law and adult alone"),
        ("--strengths=0.5,2", "between 0 and 1"),
    ],
)
def test_wrong_flags_get_one_line(argv, message):
    with pytest.raises(ValueError, match=message) as caught:
        pcf.resolve(parse(pcf, *argv.split()))
    assert "\n" not in str(caught.value)


def test_the_resampled_protocol_brings_its_own_defaults():
    run = pcf.resolve(parse(pcf, "--protocol=resampled"))
    assert (run.amplify, run.predictor, run.settings) == (2, "mlp", "paper")
    assert pcf.resolve(parse(pcf, "--protocol=resampled", "--amplify=0")).amplify == 0


def test_law_has_both_attributes_unless_a_paper_is_reproduced():
    assert pcf.resolve(parse(pcf)).sensitive == ("sex", "race")
    for plan in map(sweep.read, ("pcf_workshop", "pcf_later")):
        for index in range(len(plan.jobs)):
            assert pcf.resolve(parse(pcf, *plan.flags(index))).sensitive in [("sex",), ("group",)]


def test_both_of_laws_attributes_get_one_layout_and_so_one_compilation():
    layout, (x, a, y) = real_arrays("law", "race")
    race = datasets.Simulation(layout, "regression", np.stack([x, x], 1), a, y, x)
    padded, (wide, (rows, sex, _)) = pcf._padded(race), real_arrays("law", "sex")
    assert padded.layout == wide
    np.testing.assert_array_equal(padded.x[:, :8], np.eye(8)[sex])
    np.testing.assert_array_equal(padded.x[:, 8:], rows[:, 8:])


def test_the_plot_has_pcfs_path_for_each_attribute():
    runs = itertools.product(["sex", "race"], ["shift"], ["pcf"], [1], [0, 0.5, 1], [0, 1])
    columns = ["sensitive", "generator", "method", "share", "strength", "seed"]
    sweeps = pd.DataFrame(runs, columns=columns)
    size = sweeps["sensitive"].map({"sex": 0.1, "race": 1})
    sweeps["te"] = size * (1 - 0.8 * sweeps["strength"])
    sweeps["error"] = sweeps["seed"] + size * sweeps["strength"] ** 2
    _, sex, _, race = pcf_plots.error_vs_te(sweeps, "law", "regression").axes
    path = np.array([[1, 0], [0.6, 0.25], [0.2, 1]])
    np.testing.assert_allclose(race.lines[0].get_xydata(), path)
    np.testing.assert_allclose(sex.lines[0].get_xydata(), path / 10)
    *strengths, verdict = (text.get_text() for text in race.texts)
    assert strengths == ["0", "0.5", "1"]
    assert "leaves 20% of the TE, and adds\n1.000" in verdict
    assert len(pcf_plots.error_vs_te(sweeps.assign(method="cda"), "law", "regression").axes) == 2


@pytest.mark.long
def test_the_exact_toy_run_and_a_failure_after_it(tmp_path, monkeypatch):
    argv = "--dataset=toy_linear --predictor=exact --generator=oracle --seeds=1"
    settings = parse(pcf, *argv.split(), f"--out={tmp_path}")
    pcf.main(settings)
    results = pd.read_csv(tmp_path / "results.csv").set_index("method")
    assert results["error"]["pcf"] == pytest.approx(1.1, abs=4 / 40_000**0.5)
    assert results["te"].round(4).to_dict() == {"dummy": 0, "erm": 1, "pcf": 0}
    assert pd.read_csv(tmp_path / "sweeps.csv")["strength"].nunique() == 6

    def fail(*args):
        raise DivergenceError

    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(pcf, "_plot", fail)  # by then the tables are written
    with pytest.raises(DivergenceError):
        pcf.main(parse(pcf, *argv.split(), "--simulation_seed=1", f"--out={tmp_path}"))
    assert {path: path.read_bytes() for path in tmp_path.glob("[!.]*")} == before


def test_a_bad_folder_fails_before_the_work(tmp_path, monkeypatch):
    monkeypatch.setattr(fairness, "benchmark", None)
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="must name a folder"):
        pcf.main(parse(pcf, f"--out={tmp_path / 'file'}"))


@pytest.mark.long
def test_the_ild_experiment(tmp_path):
    argv = "--size=3 --intervened=2 --variant=relax_can --sparsity=1 --rows=2000 --seeds=3"
    ild.main(parse(ild, *argv.split(), f"--out={tmp_path}"))
    errors = pd.read_csv(tmp_path / "results.csv").groupby("variant")["error"].median()
    assert errors["relax_can"] < errors["shift"]
    assert (tmp_path / "error_vs_sparsity.png").exists()


@pytest.mark.long
def test_coverage_compares_each_interval_with_the_true_effect(tmp_path):
    coverage.main(parse(coverage, "--designs=large", "--tables=1", f"--out={tmp_path}"))
    (row,) = pd.read_csv(tmp_path / "results.csv").itertuples()
    assert row.truth == pytest.approx(1.5 + 1)  # the shift in x, and the attribute itself
    assert row.effect == pytest.approx(row.truth, abs=row.width)  # four standard errors
    assert row.covered == (row.low <= row.truth <= row.high)
    assert 0 < row.width < 1
