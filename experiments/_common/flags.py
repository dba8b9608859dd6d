"""Reads absl flags into a frozen dataclass, and starts a binary."""

import contextlib
import dataclasses
import io
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, get_args, get_origin

import jax
from absl import app, flags, logging

import cfjax
from cfjax._checks import check_choice
from cfjax.cli import runtime
from cfjax.nn import DivergenceError

Settings = TypeVar("Settings")


def flag(
    default: object, text: str, choices: Iterable[str] = (), minimum: float | None = None
) -> Any:  # noqa: ANN401
    """A field that is a flag. A tuple is a comma-separated list, and None a default left open."""
    metadata = {"help": text, "choices": tuple(choices), "minimum": minimum}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class _Hosts:
    """The flags that every experiment has."""

    coordinator: str = flag(
        None, "Joins several processes: the first one's HOST:PORT, or auto on Slurm or TPUs."
    )
    processes: int = flag(None, "How many processes join at HOST:PORT.", minimum=1)
    process: int = flag(None, "Which of them this is, counted from 0.", minimum=0)

    def join(self) -> None:
        numbers = self.processes, self.process
        # That service swallows SIGTERM, for programs that then save. Ours save at every step.
        jax.config.update("jax_enable_preemption_service", False)
        if self.coordinator in (None, "auto"):
            if numbers != (None, None):
                raise ValueError("--processes and --process need --coordinator=HOST:PORT")
            if self.coordinator:
                jax.distributed.initialize(local_device_ids=_own_gpus())
        elif None in numbers or self.process >= self.processes or ":" not in self.coordinator:
            raise ValueError("give --coordinator=HOST:PORT, --processes=N and a --process under N")
        else:
            jax.distributed.initialize(
                self.coordinator,
                *numbers,
                cluster_detection_method="deactivate",
                coordinator_bind_address=self.coordinator,
            )


def _own_gpus() -> list[int] | None:
    """The GPUs that Slurm has bound to this task alone, which the task sees numbered from 0.

    With None, JAX gives a node's nth task the nth GPU, which is right only if each sees them all.
    """
    if "SLURM_LOCALID" not in os.environ or os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
    count = len(visible.split(",")) if visible else 0
    requests = os.environ.get("SLURM_GPUS_PER_TASK", "1").split(",")  # each is [TYPE:]COUNT
    asked = sum(int(request.rpartition(":")[2]) for request in requests)
    return list(range(count)) if count in (1, asked) else None


def parse(settings: type[Settings], argv: list[str], registry: flags.FlagValues) -> Settings:
    """Defines a flag for each field, and reads them all. A bad one raises `ValueError`."""
    fields = (*dataclasses.fields(settings), *dataclasses.fields(_Hosts))  # type: ignore[arg-type]
    for field in fields:
        text, choices = field.metadata["help"], field.metadata["choices"]
        if get_origin(field.type) is tuple:
            text += " A comma-separated list."
        items = field.default if isinstance(field.default, tuple) else (field.default,)
        flags.DEFINE_string(
            field.name,
            None if field.default is None else ",".join(map(str, items)),
            f"<{'|'.join(choices)}>: {text}" if choices else text,
            flag_values=registry,
            module_name=sys.argv[0],
        )
    try:
        unknown = registry(argv, known_only=True)[1:]
    except flags.Error as error:
        raise ValueError(error) from error
    if unknown:
        check_choice("a flag", unknown[0], (f"--{field.name}" for field in fields))
    return _read(settings, registry)


def _read(settings: type[Settings], registry: flags.FlagValues) -> Settings:
    given = (f for f in dataclasses.fields(settings) if registry[f.name].present)  # type: ignore[arg-type]
    return settings(
        **{field.name: _convert(field, str(registry[field.name].value)) for field in given}
    )


def _convert(field: dataclasses.Field, text: str) -> object:
    kind = (get_args(field.type) or (field.type,))[0]
    choices, minimum = field.metadata["choices"], field.metadata["minimum"]

    def convert(item: str) -> object:
        if choices:
            check_choice(f"--{field.name}", item, choices)
        if choices or kind is str:
            return item
        expected = "a whole number" if kind is int else "a number"
        expected += "" if minimum is None else f" of at least {minimum}"
        problem = ValueError(f"--{field.name} must be {expected}; got {item!r}")
        try:
            value = kind(item)
        except ValueError:
            raise problem from None
        if not abs(value) < float("inf") or (minimum is not None and value < minimum):
            raise problem
        return value

    if get_origin(field.type) is tuple:
        return tuple(dict.fromkeys(convert(item.strip()) for item in text.split(",")))
    return convert(text)


def run(
    main: Callable[[Settings], None], settings: type[Settings], *, delegates: bool = False
) -> None:
    """Runs `main` on the command line's flags. A problem that the user can fix takes one line.

    A `main` that `delegates` its work to child processes stays on the CPU: the first process to
    open a TPU has it alone, and the first to use a GPU takes most of its memory.
    """

    def start(parsed: Settings) -> None:
        if not flags.FLAGS["verbosity"].present:
            logging.set_verbosity(logging.WARNING)
        runtime.configure()
        if delegates:
            jax.config.update("jax_platforms", "cpu")  # which a child does not inherit
        _read(_Hosts, flags.FLAGS).join()
        quiet = contextlib.redirect_stdout(io.StringIO() if jax.process_index() else sys.stdout)
        with cfjax.sharded(), quiet:
            main(parsed)

    try:
        app.run(start, flags_parser=lambda argv: parse(settings, argv, flags.FLAGS))
    except (ValueError, OSError, DivergenceError) as error:
        logging.debug("--verbosity=1 shows where the error arose", exc_info=True)
        sys.exit(f"error: {error}")
