import pandas as pd
import pytest
from absl import flags

from cfjax import fairness
from cfjax.nn import DivergenceError
from experiments import _flags, ild, pcf


def parse(module, *argv):
    return _flags.parse(module.Settings, ["binary", *argv], flags.FlagValues())


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--generator=cvae,vae", "one of oracle, shift, cvae, .*got 'vae'"),
        ("--method=", "one of dummy, erm"),
        ("--seeds=0", "whole number of at least 1; got '0'"),
        ("--seeds=2.5", "whole number"),
        ("--seeds", "Missing value"),
        ("--amplify=nan", "must be a number"),
        ("--datset=law", "one of --dataset, --generator"),
        ("--predictor=logistic", "one of ridge, linear, mlp"),
        ("--dataset=adult --predictor=ridge", "one of logistic, mlp"),
        ("--dataset=adult --amplify=2", "law alone"),
        ("--dataset=adult --generator=ild_flow", "ild, ild_vae, triangular; got"),
        ("--dataset=toy_cubic --predictor=exact --method=cfr", "one of dummy, erm, pcf"),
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


def test_the_ild_experiment(tmp_path):
    argv = "--size=3 --intervened=2 --variant=relax_can --sparsity=1 --rows=2000 --seeds=3"
    ild.main(parse(ild, *argv.split(), f"--out={tmp_path}"))
    errors = pd.read_csv(tmp_path / "results.csv").groupby("variant")["error"].median()
    assert errors["relax_can"] < errors["shift"]
    assert (tmp_path / "error_vs_sparsity.png").exists()
