import errno
import fcntl
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest

from launch import backends, sweep
from launch.__main__ import main
from launch.folder import Folder
from tests import slurm

ROOT = Path(__file__).parents[2]
TOY = """
experiment = "pcf"
[flags]
dataset = "toy_linear"
generator = ["oracle", "shift"]
method = ["erm", "pcf"]
seeds = 2
[[grid]]
simulation_seed = [0, 1]
"""
# Stands in for Python: it writes what an experiment would, and fails while told to.
EXPERIMENT = """#!/bin/sh
for word; do case $word in --out=*) out=${word#*=};; --simulation*) seed=${word#*=};; esac; done
echo "$seed" >> "$CALLS"; [ "$seed" = "$FAIL" ] && exit 3
while [ -e "$HOLD" ]; do sleep 0.02; done; echo "working on $seed"
mkdir -p "$out"; touch "$out/settings.json"
echo generator,method,seed,error,te,te0,te1 > "$out/results.csv"
for row in 0 2; do echo "oracle,pcf,$row,$((seed + row)),0,0,0" >> "$out/results.csv"; done
"""
# Stands in for gcloud, with a folder as the VM. Only its second worker has the results. With
# $HOLD, the connection drops in mid-job; and it then sends the script again and again.
GCLOUD = """#!/bin/sh
mkdir -p "$VM"; cd "$VM"; for last; do before=$now; now=$last; done
case "$*" in
*" ssh "*--scp-flag*|*" scp "*--ssh-flag*) exit 2;;
*" ssh "*experiments*)
    if [ -e "$HOLD" ]; then
        sh -c "${last#--command=}" | true &
        until [ -s "$CALLS" ]; do sleep 0.02; done
        (sleep 0.3; rm "$HOLD") &
    fi
    sh -c "${last#--command=}" > /dev/null; sh -c "${last#--command=}";;
*" ssh "*) sh -c "${last#--command=}";;
*--worker=1*) cp -r "${before#*:}" "$last";;
*) exit 1;;
esac
"""
# Stands in for a Slurm whose arrays are small, and runs each task at once.
SCONTROL = '#!/bin/sh\necho "$CONFIGURATION"'
SBATCH = """#!/bin/sh
tasks=none; for word; do case $word in --array=*) tasks=${word#*=};; esac; done
for task in $(echo "$tasks" | tr , " "); do
    [ "$task" = none ] || [ "$task" -lt "$LIMIT" ] || exit 1
    SLURM_ARRAY_TASK_ID=$task sh -c "echo ${word##* }" >> "$CALLS"
done
"""


@pytest.fixture
def toy(tmp_path):
    (tmp_path / "toy.toml").write_text(TOY)
    out = tmp_path / "it's $(touch x) 100%a; é"
    return ["run", str(tmp_path / "toy.toml"), f"--out={out}"], out


@pytest.fixture
def calls(tmp_path, monkeypatch):
    mocks = {"python": EXPERIMENT, "gcloud": GCLOUD, "scontrol": SCONTROL, "sbatch": SBATCH}
    for name, text in mocks.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    monkeypatch.setenv("VM", str(tmp_path / "vm"))
    return lambda: (tmp_path / "calls").read_text().split()


@pytest.mark.parametrize("name", sweep.READY)
def test_ready_sweeps_have_valid_flags(name):
    plan = sweep.read(name)
    assert len(plan.jobs) > 1
    assert sweep.experiment(plan.experiment).SUMMARY.metrics


def test_every_binary_but_one_can_be_swept():
    names = sorted({path.stem for path in ROOT.glob("experiments/*.py")} - {"prepare_tables"})
    assert all(sweep.experiment(name).SUMMARY.metrics for name in names)
    with pytest.raises(ValueError, match=f"one of {', '.join(names)}; got '_common'"):
        sweep.experiment("_common")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"pcf"\n', '"pfc"\n', "experiment must be one of benchmark, "),
        ("[[grid]]", "[[grids]]", "one of experiment, flags, grid"),
        ("seeds = 2", "seeds = 0", "--seeds must be a whole number"),
        ("seeds = 2", 'out = "x"', "a flag must be one of dataset"),
        ("seeds = 2", "amplify = 2", "law alone"),
        ("seeds = 2", "seeds =", "line 7"),
        ("[0, 1]", "[]", "empty list"),
        ("[0, 1]", "[1, 1]", "the same settings"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_job(toy, old, new, message):
    argv, out = toy
    Path(argv[1]).write_text(TOY.replace(old, new))
    assert message in main(argv)
    assert not out.exists()


def test_finished_jobs_are_skipped_and_failed_ones_listed(toy, calls, monkeypatch, capsys):
    argv, out = toy
    monkeypatch.setenv("FAIL", "0")
    assert main(argv) == main(["gather", str(out)]) == main(["status", str(out)]) == 1
    assert capsys.readouterr().out.count("Job 0 failed with exit status 3") == 3
    monkeypatch.delenv("FAIL")
    with (out / "jobs/0/log.txt").open("ab") as log:
        fcntl.flock(log, fcntl.LOCK_EX)  # as a running job does
        main(argv)
    assert calls() == ["0", "1"]
    assert main(argv) == main(argv) == main(["gather", str(out)]) == 0
    assert calls() == ["0", "1", "0"]
    table = pd.read_csv(out / "table.csv")[["simulation_seed", "error", "error_stderr", "repeats"]]
    assert table.to_numpy().tolist() == [[0, 1, 1, 2], [1, 2, 1, 2]]
    assert (out / "te.png").read_bytes().startswith(b"\x89PNG")

    Path(argv[1]).write_text(TOY.replace("seeds = 2", "seeds = 3"))
    assert "made with other settings" in main(argv)
    assert "not a sweep's folder" in main([*argv, f"--out={out / 'jobs'}"])
    assert "is a file" in main([*argv, f"--out={argv[1]}", "--dry-run"])
    assert len(calls()) == 3


@pytest.mark.parametrize("name", ["table_speed", "ild"])
def test_columns_may_share_the_names_of_flags(tmp_path, name):
    (file := tmp_path / "s.toml").write_text(f'experiment = "{name}"\ngrid.rows = [2000, 3000]')
    folder = Folder(tmp_path / "out", sweep.read(str(file)))
    summary = sweep.experiment(name).SUMMARY
    folder.create()
    for index in range(2):
        folder.run(index, [])
        results = pd.DataFrame(index, [0, 1], [*summary.by, *summary.metrics])
        results.to_csv(folder.job(index) / "results.csv", index=False)
    assert main(["gather", str(folder.path)]) == 0
    assert pd.read_csv(folder.path / "table.csv")[summary.metrics[0]].tolist() == [0, 1]


def test_a_job_that_outlived_its_launcher_is_finished(toy, calls):
    argv, out = toy
    assert main(argv) == 0
    (out / "jobs/0/exit").unlink()
    assert main(argv) == 0
    assert calls() == ["0", "1"]


def test_a_dry_run_prints_what_is_submitted(toy, calls, tmp_path, capsys):
    argv, out = toy
    argv += ["--slurm", "--option=--comment=a 'b' $c"]
    (tmp_path / "sbatch").write_text(f'#!/bin/sh\nprintf "%s\\n" sbatch "$@" > {tmp_path}/got')
    assert main([*argv, "--dry-run"]) == 0
    words = shlex.split(capsys.readouterr().out)
    assert not out.exists()
    assert main(argv) == 0
    assert (tmp_path / "got").read_text().splitlines() == words
    assert shlex.split(words[-1].removeprefix("--wrap="))[-2] == str(out)
    assert main(["job", str(out), "0"]) == main(argv) == 0
    assert "--array=1\n" in (tmp_path / "got").read_text()


def test_a_mock_tpu_vm_gives_back_its_results(toy, calls):
    argv, out = toy
    assert main([*argv, "--tpu=pod", "--processes=2", f"--python={sys.executable}"]) == 0
    assert main(["gather", str(out)]) == 0
    assert pd.read_csv(out / "table.csv")["error"].tolist() == [1, 2]


def test_a_dropped_connection_never_runs_a_job_twice(toy, calls, tmp_path, monkeypatch):
    argv, out = toy
    argv += ["--tpu=pod", "--processes=2", f"--python={sys.executable}"]
    argv += ["--option=--ssh-flag=-4", "--option=--scp-flag=-4"]
    (tmp_path / "hold").touch()
    monkeypatch.setenv("HOLD", str(tmp_path / "hold"))
    monkeypatch.setenv("FAIL", "1")
    assert main(argv) == 1
    assert calls() == ["0", "1"]
    assert "\nworking on 0\n" in (out / "jobs/0/log.txt").read_text()
    assert "Job 1 failed with exit status 3" in Folder.open(out).report()
    monkeypatch.delenv("FAIL")
    assert main(argv) == 0
    assert calls() == ["0", "1", "1"]


@pytest.mark.parametrize(
    ("configuration", "limit"),
    [
        ("MaxArraySize            = 3", 3),
        ("MaxArraySize = 1001\nSchedulerParameters = defer,max_array_tasks=2", 2),
        ("MaxArraySize = 0", 0),
    ],
)
def test_a_sweep_may_be_longer_than_an_array(toy, calls, monkeypatch, configuration, limit):
    argv, out = toy
    Path(argv[1]).write_text(TOY.replace("[0, 1]", str(list(range(8)))))
    monkeypatch.setenv("CONFIGURATION", configuration)
    monkeypatch.setenv("LIMIT", str(limit))
    (folder := Folder(out, sweep.read(argv[1]))).create()
    folder.run(3, [])
    assert main([*argv, "--slurm"]) == 0
    assert calls() == list("0124567")


def test_each_task_gets_the_cpus_and_the_environment_of_its_job(toy, monkeypatch):
    argv, out = toy
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "6")
    (command,) = backends.local(Folder(out, sweep.read(argv[1])), 0, processes=2)
    srun = command[: command.index(sys.executable)]
    assert {"srun", "--ntasks=2", "--cpus-per-task=6", "--export=ALL"} <= set(srun)


def test_locks_suit_nfs_and_a_disk_without_them_is_named(toy, calls, monkeypatch):
    def lock_as_nfs(file, operation, lock=fcntl.flock):
        if not (file.readable() if operation & fcntl.LOCK_SH else file.writable()):
            raise OSError(errno.EBADF, "Bad file descriptor")
        lock(file, operation)

    def refuse(file, operation):
        raise OSError(errno.ENOSYS, "Function not implemented")

    argv, out = toy
    monkeypatch.setattr(fcntl, "flock", lock_as_nfs)
    assert main(argv) == main(["status", str(out)]) == 0
    monkeypatch.setattr(fcntl, "flock", refuse)
    assert "needs a disk with flock" in main(argv)


@pytest.mark.long
def test_a_job_that_is_killed_as_it_writes_resumes(tmp_path):
    command = [sys.executable, "-m", "tests.killed_job", tmp_path]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert run.stdout.endswith("30 kills\n"), run.stderr


def results(out):
    return [path.read_bytes() for path in sorted(out.glob("jobs/*/*.csv"))]


@pytest.mark.long
def test_a_real_sweep_survives_being_killed(toy, tmp_path):
    argv, out = toy
    Path(argv[1]).write_text(TOY.replace("[0, 1]", "[0]"))
    assert main([*argv, f"--out={tmp_path / 'whole'}"]) == 0
    process = subprocess.Popen([sys.executable, "-m", "launch", *argv], start_new_session=True)
    while process.poll() is None and not any(out.glob("jobs/0/.unfinished-*/[!.]*.zip")):
        time.sleep(0.01)  # until it saves its first step
    os.killpg(process.pid, signal.SIGKILL)
    assert process.wait() == -signal.SIGKILL
    with (out / "jobs/0/log.txt").open("ab") as log:
        fcntl.flock(log, fcntl.LOCK_EX)  # waits until the job has died too
    assert main(argv) == 0
    assert "Resuming after" in (out / "jobs/0/log.txt").read_text()
    assert results(out) == results(tmp_path / "whole") != []


@pytest.mark.slurm
@pytest.mark.parametrize("processes", [1, 2])
def test_a_sweep_on_a_real_slurm(toy, tmp_path_factory, monkeypatch, processes):
    argv, out = toy
    options = ["--option=--wait", f"--option=--cpus-per-task={2 // processes}"]
    port = slurm.free_port()
    monkeypatch.setenv("JAX_COORDINATOR_PORT", str(port))
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", f"127.0.0.1:{port}")
    with slurm.running(tmp_path_factory.mktemp("slurm")) as configuration:
        monkeypatch.setenv("SLURM_CONF", configuration)
        assert main([*argv, "--slurm", f"--processes={processes}", *options]) == 0
    assert main(["gather", str(out)]) == 0
    assert len(list(out.glob("slurm-*.log"))) == 2
    assert f'"processes": {processes}' in (Folder.open(out).job(0) / "settings.json").read_text()
    effects = pd.read_csv(out / "table.csv").groupby(["generator", "method"])["te"].max()
    assert effects["oracle", "pcf"] < 1e-5 < 0.9 < effects["none", "erm"]
