"""Runs a sweep of an experiment here, on Slurm or on a Cloud TPU VM, and gathers its results."""

import argparse
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from launch import backends
from launch.folder import Folder


def parser() -> argparse.ArgumentParser:
    """The command line."""
    top = argparse.ArgumentParser("python -m launch", description=__doc__)
    commands = top.add_subparsers(required=True)

    def command(action: object, first: str, text: str) -> argparse.ArgumentParser:
        name, about = action.__name__.lstrip("_"), action.__doc__  # type: ignore[attr-defined]
        own = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        own.add_argument(first, help=text)
        own.set_defaults(action=action)
        return own

    run = command(_run, "sweep", "a TOML file, or the name of a ready sweep")
    run.add_argument("--out", help="the sweep's folder; by default results/sweeps/NAME")
    run.add_argument("--dry-run", action="store_true", help="print the commands, and do nothing")
    where = run.add_mutually_exclusive_group()
    where.add_argument("--slurm", action="store_true", help="submit job arrays")
    where.add_argument("--tpu", metavar="NAME", help="run on this Cloud TPU VM")
    run.add_argument("--option", action="append", default=[], help="one for sbatch or gcloud")
    run.add_argument("--processes", type=int, default=1, help="Slurm tasks or TPU workers a job")
    run.add_argument("--python", help="the TPU VM's Python that has cfjax; by default python3")
    for action in (_status, _gather):
        command(action, "folder", "the sweep's folder")
    job = command(_job, "folder", "the sweep's folder")
    job.add_argument("index", type=int, help="the job's number")
    job.add_argument("--processes", type=int, default=1, help="Slurm tasks that share it")
    return top


def _run(flags: argparse.Namespace) -> bool:
    """Runs or submits the jobs that have not finished."""
    from launch import sweep  # it imports JAX, which `job` and `status` do without

    _check(flags)
    out = Path(flags.out or Path("results/sweeps", Path(flags.sweep).stem))
    folder = Folder(out.expanduser().absolute(), sweep.read(flags.sweep))
    folder.check()
    left = folder.having("waiting", "failed")
    if flags.slurm:
        work = {-1: backends.slurm(folder, left, flags.processes, flags.option)} if left else {}
    elif flags.tpu:
        vm = flags.tpu, flags.processes, flags.python or "python3", flags.option
        work = {index: backends.tpu(folder, index, *vm) for index in left}
    else:
        work = {index: backends.local(folder, index) for index in left}
    commands = [command for own in work.values() for command in own]
    if flags.dry_run:
        for command in commands:
            print(" ".join(map(_quoted, command)))
        if not commands:
            print(f"Nothing to run. {folder.report()}", file=sys.stderr)
        return True
    if commands and not shutil.which(commands[0][0]):
        raise ValueError(f"{commands[0][0]} is not installed, or not on the PATH")
    folder.create()
    if flags.slurm and left:
        folder.requeue(left)
        print(f"Submitting {len(left)} of {len(folder.plan.jobs)} jobs.", flush=True)
        codes = [subprocess.run(command, check=False).returncode for command in commands]
        return not any(codes)
    for index, own in work.items():
        print(f"Job {index}: {shlex.join(folder.plan.flags(index))}", flush=True)
        folder.run(index, own)
    print(folder.report())
    return not folder.having("failed", "waiting")


def _check(flags: argparse.Namespace) -> None:
    if flags.processes < 1:
        raise ValueError(f"--processes must be positive; got {flags.processes}")
    if (flags.option or flags.processes > 1) and not (flags.slurm or flags.tpu):
        raise ValueError("--option and --processes need --slurm or --tpu")
    if flags.python and not flags.tpu:
        raise ValueError("--python needs --tpu")
    if flags.tpu is not None and not flags.tpu[:1].isalpha():
        raise ValueError(f"--tpu must be a VM's name; got {flags.tpu!r}")


def _quoted(word: str) -> str:
    """For a POSIX shell. Unlike `shlex.quote`, it quotes the harmless too."""
    return f"'{word}'" if shlex.quote(word) == word else shlex.quote(word)


def _job(flags: argparse.Namespace) -> bool:
    """Runs one job here, as each task of a Slurm array does."""
    folder = Folder.open(flags.folder)
    if flags.index not in range(count := len(folder.plan.jobs)):
        raise ValueError(f"the jobs are 0 to {count - 1}; got {flags.index}")
    folder.run(flags.index, backends.local(folder, flags.index, flags.processes))
    print(f"Job {flags.index}: {(state := folder.state(flags.index))}.")
    return state == "finished"


def _status(flags: argparse.Namespace) -> bool:
    """Counts the jobs in each state, and lists those that failed."""
    folder = Folder.open(flags.folder)
    print(folder.report())
    return not folder.having("failed")


def _gather(flags: argparse.Namespace) -> bool:
    """Joins the finished jobs into a table and plots."""
    from launch.gather import gather

    folder = Folder.open(flags.folder)
    print(gather(folder), folder.report(), sep="\n")
    return not folder.having("failed", "running", "waiting")


def main(argv: list[str] | None = None) -> int | str:
    """Gives the exit status. A problem that the user can fix takes one line."""
    flags = parser().parse_args(argv)
    try:
        return 0 if flags.action(flags) else 1
    except (ValueError, OSError) as error:
        return f"error: {error}"
    except KeyboardInterrupt:
        return "Stopped. The same command resumes."


if __name__ == "__main__":
    sys.exit(main())
