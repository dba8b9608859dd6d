"""The commands that run jobs here, as Slurm arrays, or on a Cloud TPU VM."""

import hashlib
import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence

from launch.folder import Folder

Command = list[str]

_ARRAY_SIZE = 1001  # Slurm's default


def local(folder: Folder, index: int, processes: int = 1) -> list[Command]:
    """With several processes, this must run inside a Slurm allocation."""
    command = folder.plan.command(index, sys.executable, folder.job(index), processes)
    if processes == 1:
        return [command]
    # srun inherits sbatch's --export=NONE, but in Slurm 22.05 not its --cpus-per-task.
    srun = ["srun", "--kill-on-bad-exit", f"--ntasks={processes}", "--export=ALL"]
    if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):
        srun.append(f"--cpus-per-task={cpus}")
    return [srun + command]


def slurm(
    folder: Folder, indices: Sequence[int], processes: int, options: Sequence[str]
) -> list[Command]:
    """Arrays that the cluster allows. Slurm requeues a task that loses its node, and it resumes."""
    task = [sys.executable, "-m", "launch", "job", f"--processes={processes}", str(folder.path)]
    logs, size = str(folder.path).replace("%", "%%"), _array_size()

    def sbatch(index: str, log: str, *array: str) -> Command:
        return [
            "sbatch",
            f"--job-name=cfjax-{folder.plan.experiment}",
            *array,
            f"--ntasks={processes}",
            "--requeue",
            f"--chdir={folder.path}",
            f"--output={logs}/slurm-{log}.log",
            "--open-mode=append",
            *options,
            f'--wrap=exec {shlex.join(task)} "{index}"',
        ]

    if not size:
        return [sbatch(str(index), "%j") for index in indices]
    return [
        sbatch(
            f"$(({first}+SLURM_ARRAY_TASK_ID))",
            "%A_%a",
            f"--array={','.join(str(index - first) for index in own)}",
        )
        for first, own in itertools.groupby(indices, lambda index: index - index % size)
    ]


def _array_size() -> int:
    """An array's tasks are numbered below this. It is 0 where arrays are turned off."""
    if not shutil.which("scontrol"):
        return _ARRAY_SIZE
    shown = subprocess.run(["scontrol", "show", "config"], capture_output=True, check=False).stdout
    limits = re.findall(rb"\b(?:MaxArraySize|max_array_tasks) *= *(\d+)", shown)
    return min([_ARRAY_SIZE, *map(int, limits)])


def tpu(
    folder: Folder, index: int, name: str, processes: int, python: str, options: Sequence[str]
) -> list[Command]:
    """Runs on all the VM's workers, and copies the results back from the one that wrote them."""
    digest = hashlib.sha256(repr((str(folder.path), folder.plan)).encode()).hexdigest()[:16]
    remote = f"cfjax-runs/{digest}/{index}"
    python = f"./{python[2:]}" if python.startswith("~/") else python  # ssh starts at home

    def gcloud(verb: str, *words: str) -> Command:
        other = {"ssh": "--scp-flag", "scp": "--ssh-flag"}[verb]
        own = (option for option in options if not option.startswith(other))
        return ["gcloud", "compute", "tpus", "tpu-vm", verb, *own, *words]

    def ssh(script: str) -> Command:
        alive = "--ssh-flag=-oServerAliveInterval=60"  # or a silent job's connection can hang
        return gcloud("ssh", name, alive, "--worker=all", f"--command={script}")

    paths = f"{name}:{remote}", str(folder.job(index).parent)
    # JAX's first process need not be the first worker.
    copies = [gcloud("scp", f"--worker={i}", "--recurse", *paths) for i in range(processes)]
    return [
        ssh(f"[ ! -e {remote}.exit ] || rm -f {remote}.exit {remote}.log"),
        ssh(_once(folder.plan.command(index, python, remote, processes), remote)),
        copies[0] if processes == 1 else ["sh", "-c", " || ".join(map(shlex.join, copies))],
    ]


def _once(command: Command, remote: str) -> str:
    """A script that runs the command unless its exit status is on record, and gives that status.

    gcloud sends a script again whenever the connection drops. So the job outlives its connection,
    and holds a lock for which a second copy, or the next job, waits.
    """
    log, status = f"{remote}.log", f"{remote}.exit"
    job = f"[ -s {status} ] || {{ {shlex.join(command)}; echo $? >{status}; }}"
    return (
        f"mkdir -p {remote.rpartition('/')[0]} && touch {log} || exit; "
        f"nohup flock cfjax-runs/lock sh -c {shlex.quote(job)} </dev/null >>{log} 2>&1 & "
        f"tail -n +1 -f -s 0.1 --pid=$! {log}; "
        f'read -r code <{status} && exit "$code"'
    )
