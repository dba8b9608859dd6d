import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

import cfjax
from cfjax.inference.noise import tabulation
from experiments._common import flags
from tests import shared_work
from tests.slurm import free_port

ROOT = Path(__file__).parents[1]


def start(devices, *args):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    environment["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-m", *args], cwd=ROOT, env=environment, **pipes)


def finish(*processes):
    try:
        outputs = [process.communicate(timeout=900) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), [x for _, x in outputs]
    return [text for text, _ in outputs]


def joined(count):
    address = f"--coordinator=127.0.0.1:{free_port()}"
    return [(address, f"--processes={count}", f"--process={i}") for i in range(count)]


@pytest.mark.long
def test_two_processes_with_two_devices_each_agree_with_one(tmp_path, unoptimised, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "true")
    folders = [tmp_path / "first", tmp_path / "second"]
    pairs = zip(joined(2), folders, strict=True)
    processes = [start(2, "tests.shared_work", *flags, f"--out={out}") for flags, out in pairs]
    expected, outputs = shared_work.answers(), finish(*processes)
    for text in outputs:
        (found,) = (json.loads(line) for line in text.splitlines() if line.startswith("{"))
        for name, values in expected.items():
            atol = 1e-5 * (name == "seeds")
            np.testing.assert_allclose(found[name], values, rtol=1e-3, atol=atol, err_msg=name)
    assert ["from the first" in text for text in outputs] == [True, False]
    assert [folder.exists() for folder in folders] == [True, False]
    steps = pd.read_csv(folders[0] / "results.csv")
    assert steps["process"].tolist() == [0, 1, 0, 1, 0]
    assert steps["retry"].tolist() == [False, False, True, True, True]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("CUDA_VISIBLE_DEVICES=1 SLURM_GPUS_PER_TASK=1", [0]),
        ("CUDA_VISIBLE_DEVICES=GPU-8932f937", [0]),
        ("ROCR_VISIBLE_DEVICES=2,3 SLURM_GPUS_PER_TASK=mi250:2", [0, 1]),
        ("CUDA_VISIBLE_DEVICES=0,1", None),
        ("CUDA_VISIBLE_DEVICES=0,1 SLURM_GPUS_PER_TASK=1", None),
        ("CUDA_VISIBLE_DEVICES=1 JAX_LOCAL_DEVICE_IDS=3", None),
        ("", None),
    ],
)
def test_a_slurm_task_takes_the_gpus_that_are_bound_to_it(monkeypatch, variables, expected):
    calls, environment = [], dict(x.split("=") for x in f"SLURM_LOCALID=1 {variables}".split())
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))
    monkeypatch.setattr(os, "environ", environment)
    flags._Hosts(coordinator="auto").join()
    assert calls == [{"local_device_ids": expected}]


# The parent works, though its accelerator cannot be opened. Only its children try to.
PARENT = """
import runpy, sys
from experiments._common import output, resources
from launch import sweep

for name in sweep.READY:
    sweep.read(name)

def apart(measure, *arguments, start=resources.apart):
    try:
        start(output.devices)
    except RuntimeError as error:
        sys.exit(f"In the child: {error}")

resources.apart = apart
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


@pytest.mark.long
@pytest.mark.parametrize("command", ["benchmark --part=draws", "table_speed"])
def test_a_parent_leaves_the_accelerator_to_its_children(tmp_path, command):
    run = subprocess.run(
        [sys.executable, "-c", PARENT, *f"experiments.{command}".split(), f"--out={tmp_path}"],
        cwd=ROOT,
        env=os.environ | {"JAX_PLATFORMS": "absent"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert "In the child: Unable to initialize backend 'absent'" in run.stderr


def test_a_tpu_leaves_float64_to_its_host(monkeypatch):
    def spy(law, values, log_prob=tabulation._log_prob):
        seen.append((jax.default_device.value, law.rate.dtype))
        return log_prob(law, values)

    def no_cpu(backend):
        raise RuntimeError(f"Unknown backend {backend}")

    seen, law = [], dist.Poisson(jax.numpy.array(3.0))
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr(tabulation, "_log_prob", spy)
    assert tabulation.masses(law)[1][0, 0] == pytest.approx(-3, abs=1e-12)
    assert seen == [(jax.local_devices(backend="cpu")[0], np.float64)]
    monkeypatch.setattr(jax, "local_devices", no_cpu)
    with pytest.raises(ValueError, match="JAX_PLATFORMS=tpu,cpu"):
        tabulation.masses(law)


@pytest.mark.long
def test_the_main_job_agrees_on_one_device_on_four_and_in_two_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "true")
    means = []
    for place, (devices, processes) in enumerate([(1, [()]), (4, [()]), (1, joined(2))]):
        out = tmp_path / str(place)
        command = "experiments.pcf --dataset=toy_linear --generator=ild --method=erm,pcf --seeds=3"
        command = *command.split(), f"--out={out}"
        finish(*(start(devices, *command, *own) for own in processes))
        assert json.loads((out / "settings.json").read_text())["devices"] == devices * len(
            processes
        )
        results = pd.read_csv(out / "results.csv").drop(columns=["dataset", "sensitive"])
        means.append(results.groupby(["generator", "method"]).mean())
    gaps = [abs(other - means[0]).max().max() for other in means[1:]]
    print(f"The largest gaps: {gaps}")
    assert max(gaps) < 0.005


@pytest.mark.parametrize(("chosen", "used"), [(None, "highest"), ("bfloat16", "bfloat16")])
def test_models_run_at_full_precision_unless_the_user_chose(key, chosen, used, unoptimised):
    seen = []
    model = cfjax.SCM(
        {"u": dist.Bernoulli(0.5)},
        {"y": lambda u: seen.append(jax.config.jax_default_matmul_precision) or u},
    )
    for ask in (
        lambda: model.sample(key, 2),
        lambda: cfjax.probability(key, model, cfjax.Var("y") == 1),
    ):
        seen.clear()
        with jax.default_matmul_precision(chosen):
            ask()
        assert set(seen) == {used}
