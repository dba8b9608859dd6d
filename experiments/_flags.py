"""Reads absl flags into a frozen dataclass, and starts a binary."""

import dataclasses
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, get_args, get_origin

from absl import app, flags, logging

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


def parse(settings: type[Settings], argv: list[str], registry: flags.FlagValues) -> Settings:
    """Defines a flag for each field, and reads them all. A bad one raises `ValueError`."""
    fields = dataclasses.fields(settings)  # type: ignore[arg-type]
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
    given = (field for field in fields if registry[field.name].present)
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


def run(main: Callable[[Settings], None], settings: type[Settings]) -> None:
    """Runs `main` on the command line's flags. A problem that the user can fix takes one line."""

    def start(parsed: Settings) -> None:
        if not flags.FLAGS["verbosity"].present:
            logging.set_verbosity(logging.WARNING)
        runtime.configure()
        main(parsed)

    try:
        app.run(start, flags_parser=lambda argv: parse(settings, argv, flags.FLAGS))
    except (ValueError, OSError, DivergenceError) as error:
        logging.debug("--verbosity=1 shows where the error arose", exc_info=True)
        sys.exit(f"error: {error}")
