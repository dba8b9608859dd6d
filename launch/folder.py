"""A sweep's folder, which alone says what is planned and how far each job has come.

This module does not import JAX, so a job starts at once and leaves the accelerator free.
"""

import contextlib
import fcntl
import io
import json
import os
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

State = Literal["finished", "failed", "running", "waiting"]
_FORMAT = 1


class Plan(NamedTuple):
    """An experiment, the release that runs it, and the flags of each job."""

    experiment: str
    version: str
    jobs: list[dict[str, str]]

    def flags(self, index: int) -> list[str]:
        return [f"--{name}={value}" for name, value in self.jobs[index].items()]

    def command(self, index: int, python: str, out: object, processes: int = 1) -> list[str]:
        """What each process runs for a job."""
        start = [python, "-m", f"experiments.{self.experiment}", *self.flags(index), f"--out={out}"]
        return start + ["--coordinator=auto"] * (processes > 1)


class Folder(NamedTuple):
    """Holds `sweep.json`, and for each job `jobs/INDEX`, with its results, `log.txt` and `exit`."""

    path: Path
    plan: Plan

    @classmethod
    def open(cls, path: str | Path) -> "Folder":
        path = Path(path).expanduser().absolute()
        if not (file := path / "sweep.json").is_file():
            raise ValueError(f"{path} is not a sweep's folder: it has no sweep.json")
        try:
            record = json.loads(file.read_bytes())
            if record.pop("format") != _FORMAT:
                raise ValueError("it is from a later release")
            return cls(path, Plan(**record))
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(f"cannot read {file}: {error}") from error

    def check(self) -> None:
        """Refuses a folder that holds anything but this sweep."""
        if self.path.is_file():
            raise ValueError(f"--out must name a folder, but {self.path} is a file")
        if not any(self.path.glob("[!.]*")):
            return
        if (old := self.open(self.path).plan) != self.plan:
            field = next(
                name for name in Plan._fields if getattr(old, name) != getattr(self.plan, name)
            )
            raise ValueError(
                f"{self.path} was made with other settings: see {field!r} in its sweep.json. "
                "Choose another --out"
            )

    def create(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        _write(self.path / "sweep.json", json.dumps({"format": _FORMAT} | self.plan._asdict()))

    def job(self, index: int) -> Path:
        return self.path / "jobs" / str(index)

    def state(self, index: int) -> State:
        """A job is waiting if it has not started, or was killed along with its launcher."""
        if not (self.job(index) / "log.txt").exists():
            return "waiting"
        with self._log(index, fcntl.LOCK_SH) as log:
            return self._outcome(index) if log else "running"

    def _outcome(self, index: int) -> State:
        """A job that outlives its launcher has no `exit`, but it publishes its settings last."""
        if (status := self.job(index) / "exit").exists():
            return "finished" if status.read_bytes() == b"0\n" else "failed"
        return "finished" if (self.job(index) / "settings.json").exists() else "waiting"

    def requeue(self, indices: Sequence[int]) -> None:
        """Makes failed jobs wait again."""
        for index in (i for i in indices if self.state(i) == "failed"):
            self._reset(index)

    def _reset(self, index: int) -> None:
        for name in ("settings.json", "exit"):
            (self.job(index) / name).unlink(missing_ok=True)

    def having(self, *states: State) -> list[int]:
        return [index for index in range(len(self.plan.jobs)) if self.state(index) in states]

    def run(self, index: int, commands: Sequence[Sequence[str]]) -> None:
        """Runs a job's commands up to the first that fails, unless it is finished or running."""
        self.job(index).mkdir(parents=True, exist_ok=True)
        with self._log(index, fcntl.LOCK_EX, tries=20) as log:  # `state` holds it for a moment
            status, code = self.job(index) / "exit", 0
            if log is None or self._outcome(index) == "finished":
                return
            self._reset(index)
            for place, command in enumerate(commands):
                if 0 < place == len(commands) - 1:  # it copies results, which a kill would cut
                    _write(status, str(-signal.SIGKILL))
                log.write(os.fsencode(f"$ {shlex.join(command)}\n"))
                streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                if code := subprocess.run(command, check=False, **streams).returncode:  # type: ignore[call-overload]
                    break
            _write(status, str(code))

    @contextlib.contextmanager
    def _log(self, index: int, lock: int, tries: int = 1) -> Iterator[BinaryIO | None]:
        """The log, unless a job holds it. The lock lasts while any of its processes lives."""
        mode = "rb" if lock == fcntl.LOCK_SH else "ab"  # NFS refuses a lock that the mode lacks
        with io.FileIO(path := self.job(index) / "log.txt", mode) as log:
            for attempt in range(tries):
                time.sleep(0.05 * bool(attempt))
                try:
                    fcntl.flock(log, lock | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                except OSError as error:
                    raise OSError(
                        f"cannot lock {path}: {error.strerror}. A sweep needs a disk with flock"
                    ) from error
                yield log
                return
            yield None

    def report(self) -> str:
        """How many jobs are in each state, and which failed."""
        states = [self.state(index) for index in range(len(self.plan.jobs))]
        lines = [", ".join(f"{states.count(s)} {s}" for s in sorted(set(states))) + "."]
        for index in self.having("failed"):
            code, log = int((self.job(index) / "exit").read_bytes()), self.job(index) / "log.txt"
            cause = f"exit status {code}" if code > 0 else f"signal {-code}"
            lines.append(f"Job {index} failed with {cause}: {shlex.join(self.plan.flags(index))}")
            lines.append(f"  see {log}")
        return "\n".join(lines)


def _write(path: Path, line: str) -> None:
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as scratch:
        with (new := Path(scratch, path.name)).open("w", encoding="utf-8") as file:
            print(line, file=file, flush=True)
            os.fsync(file.fileno())
        new.replace(path)
