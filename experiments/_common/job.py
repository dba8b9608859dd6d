"""An experiment as a batch job: steps that are saved as they end, and files that appear whole."""

import contextlib
import dataclasses
import functools
import gc
import hashlib
import io
import os
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import jax
import pandas as pd
from tqdm.auto import tqdm

import cfjax
from cfjax import _devices
from cfjax._files import replacing

Tables = dict[str, pd.DataFrame]
_MAPS = Path("/proc/self/maps")


@dataclasses.dataclass(frozen=True)
class Job:
    """One run. Only the first process reads or writes its checkpoints, so no disk need be shared.

    Attributes:
        folder: Where to write the results.
        checkpoints: A folder that belongs to these settings.
    """

    folder: Path
    checkpoints: Path

    def tables(
        self, step: Callable[..., Tables], cases: Iterable[tuple], *, together: bool = False
    ) -> Tables:
        """Joins the tables that `step(*case)` gives for each case. A saved step is not run again.

        Processes take a case each, or with `together`, share out the seeds of one case at a time.
        """
        paths = {self._path(step, case): case for case in cases}
        done = _devices.on_first(lambda: {p.name: p.read_bytes() for p in paths if p.exists()})
        if done:
            print(f"Resuming after {len(done)} steps, from {self.checkpoints}", file=sys.stderr)

        def run(path: Path) -> bytes:
            _make_room()
            return _pack(step(*paths[path]))

        left = [path for path in paths if path.name not in done]
        width = 1 if together else _devices.processes()
        with tqdm(total=len(paths), initial=len(done), unit="step", disable=together) as bar:
            for start in range(0, len(left), width):
                part = left[start : start + width]
                packed = map(run, part) if together else _devices.divide(run, part)
                for path, data in zip(part, packed, strict=True):
                    done[path.name] = data
                    _devices.on_first(functools.partial(_save, path, data))
                    bar.update()
        parts = [_unpack(done[path.name]) for path in paths]
        names = dict.fromkeys(name for part in parts for name in part)
        return {n: pd.concat([p[n] for p in parts if n in p], ignore_index=True) for n in names}

    def table(
        self, step: Callable[..., pd.DataFrame], cases: Iterable[tuple], *, together: bool = False
    ) -> pd.DataFrame:
        """As `tables`, for steps that give one."""

        def named(*case: object) -> Tables:
            return {"results": step(*case)}

        named.__name__ = step.__name__
        return self.tables(named, cases, together=together)["results"]

    def _path(self, step: Callable, case: tuple) -> Path:
        return self.checkpoints / f"{_digest(step.__name__, case)}.zip"


@contextlib.contextmanager
def start(settings: object, out: str) -> Iterator[Job]:
    """A job whose files replace those in `out` only if the block succeeds.

    `out` is made first, so that a folder that cannot be written fails before the work.
    """
    target = Path(out).expanduser()
    flags = dataclasses.replace(settings, out="")  # type: ignore[type-var]
    versions = cfjax.__version__, jax.__version__, jax.config.read("jax_enable_x64")
    checkpoints = target / f".unfinished-{_digest(flags, versions)}"

    def prepare() -> None:
        if not out or target.is_file():
            raise ValueError(f"--out must name a folder; got {out!r}")
        checkpoints.mkdir(parents=True, exist_ok=True)

    _devices.on_first(prepare)
    first = jax.process_index() == 0
    try:
        with tempfile.TemporaryDirectory(dir=checkpoints if first else None) as scratch:
            yield Job(Path(scratch), checkpoints)
            _devices.on_first(lambda: _publish(list(Path(scratch).iterdir()), target))
        if first:
            shutil.rmtree(checkpoints)
    finally:
        if first and checkpoints.exists() and not any(checkpoints.iterdir()):
            checkpoints.rmdir()


def _publish(files: list[Path], target: Path) -> None:
    """The settings go last, so they show that the rest is there."""
    files = sorted(files, key=lambda file: (file.name == "settings.json", file.name))
    for file in files:
        if (target / file.name).is_dir():
            raise IsADirectoryError(f"{target / file.name} is a folder; nothing was replaced")
        with file.open("ab") as written:
            os.fsync(written.fileno())
    for file in files:
        file.replace(target / file.name)
    print(f"\nWrote {', '.join(file.name for file in files)} to {target}")


def _make_room() -> None:
    """Each CPU kernel takes memory maps, and XLA crashes at Linux's limit of 65,530 of them."""
    if _MAPS.exists() and _MAPS.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()
        gc.collect()


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def _save(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def _pack(tables: Tables) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, table in tables.items():
            archive.writestr(name, table.to_parquet(index=False))
    return buffer.getvalue()


def _unpack(data: bytes) -> Tables:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {n: pd.read_parquet(io.BytesIO(archive.read(n))) for n in archive.namelist()}
