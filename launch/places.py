"""The commands that run jobs here, as a Slurm array, or on a Cloud TPU VM."""

import hashlib
import shlex
import sys
from collections.abc import Sequence

from launch.folder import Folder

Command = list[str]


def local(folder: Folder, index: int, processes: int = 1) -> list[Command]:
    """With several processes, this must run inside a Slurm allocation."""
    command = folder.plan.command(index, sys.executable, folder.job(index), processes)
    return [["srun", "--kill-on-bad-exit", *command] if processes > 1 else command]


def slurm(
    folder: Folder, indices: Sequence[int], processes: int, options: Sequence[str]
) -> Command:
    """One array for all the jobs. Slurm requeues a task that loses its node, which then resumes."""
    task = [sys.executable, "-m", "launch", "job", f"--processes={processes}", str(folder.path)]
    return [
        "sbatch",
        f"--job-name=cfjax-{folder.plan.experiment}",
        f"--array={','.join(map(str, indices))}",
        f"--ntasks={processes}",
        "--requeue",
        f"--chdir={folder.path}",
        f"--output={str(folder.path).replace('%', '%%')}/slurm-%A_%a.log",
        *options,
        f'--wrap=exec {shlex.join(task)} "$SLURM_ARRAY_TASK_ID"',
    ]


def tpu(
    folder: Folder, index: int, name: str, processes: int, python: str, options: Sequence[str]
) -> list[Command]:
    """Runs on all the VM's workers, and copies the results back from the one that wrote them."""
    digest = hashlib.sha256(repr((str(folder.path), folder.plan)).encode()).hexdigest()[:16]
    remote, gcloud = f"cfjax-runs/{digest}/{index}", ["gcloud", "compute", "tpus", "tpu-vm"]
    python = f"./{python[2:]}" if python.startswith("~/") else python  # ssh starts at home
    command = shlex.join(folder.plan.command(index, python, remote, processes))
    paths = f"{name}:{remote}", str(folder.job(index).parent)
    copies = [
        [*gcloud, "scp", *options, f"--worker={worker}", "--recurse", *paths]
        for worker in range(processes)  # JAX's first process need not be the first worker
    ]
    return [
        [*gcloud, "ssh", name, *options, "--worker=all", f"--command={command}"],
        copies[0] if processes == 1 else ["sh", "-c", " || ".join(map(shlex.join, copies))],
    ]
