"""The main job, run as a user would: from the wheel, in an empty folder."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pandas as pd
import pytest
from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder


def python(site, folder, *args):
    environment = os.environ | {"PYTHONPATH": str(site)}
    options = {"capture_output": True, "text": True, "timeout": 900, "check": False}
    return subprocess.run([sys.executable, *args], cwd=folder, env=environment, **options)


@pytest.mark.long
def test_the_wheel_imports_without_changing_a_setting(site, tmp_path):
    code = (
        "import jax; before = dict(jax.config.values); import cfjax; print(cfjax.__file__);"
        "from cfjax import *; assert before.items() <= jax.config.values.items()"
    )
    run = python(site, tmp_path, "-c", code)
    assert run.returncode == 0, run.stderr
    assert run.stdout.startswith(str(site))


@pytest.mark.parametrize("package", ["cfjax", "experiments", "launch"])
def test_the_wheel_has_every_file(site, package):
    def files(root):
        found = (path.relative_to(root) for path in (root / package).rglob("[!.]*.*"))
        return {path for path in found if "__pycache__" not in path.parts}

    assert files(site) == files(ROOT)
    assert (site / package / "__init__.py").exists() == (package == "cfjax")


@pytest.mark.long
def test_a_wrong_flag_takes_one_line(site, tmp_path):
    run = python(site, tmp_path, "-m", "experiments.pcf", "--dataset=lwa")
    assert run.returncode == 1
    assert run.stderr.count("\n") == 1
    assert "one of law, adult" in run.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.long
def test_pcf_is_fair_on_law(site, tmp_path):
    run = python(site, tmp_path, "-m", "experiments.pcf", "--dataset=law", "--out=out")
    assert run.returncode == 0, run.stderr
    assert "±" in run.stdout
    out = tmp_path / "out"
    assert (out / "error_vs_te.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((out / "settings.json").read_text())["models"]["ild"]["type"] == "ILDFlow"

    results = pd.read_csv(out / "results.csv")
    assert ",".join(results) == "dataset,sensitive,generator,method,seed,error,te,te0,te1"
    runs = ["sensitive", "generator", "method"]
    assert len(results) == len(results.dropna().groupby([*runs, "seed"])) == 220
    means = results.groupby(runs)[["error", "te"]].mean()
    for sensitive in ("sex", "race"):
        error, effect = means["error"][sensitive], means["te"][sensitive]
        assert max(effect["oracle", "pcf"], effect["oracle", "cfr"]) < 1e-5
        for name in ("cvae", "ild"):
            assert error[name, "pcf"] < 1.01 * error["oracle", "pcf"]
            assert effect[name, "pcf"] < max(
                effect["none", "erm"] / 4, 1.5 * effect["shift", "pcf"]
            )
    assert means["te"]["race", "none", "erm"] > 5 * means["te"]["sex", "none", "erm"]
    assert means["error"]["race", "oracle", "pcf"] > means["error"]["race", "none", "erm"] + 0.005
