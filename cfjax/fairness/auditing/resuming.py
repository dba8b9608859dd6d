"""Keeps the answers of an audit that fails, for the next one of the very same model."""

import contextlib
import functools
import inspect
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

import joblib

from cfjax.fairness.decisions import UserModel
from cfjax.tables.metered import Metered

_LIBRARIES = *map(sysconfig.get_path, ("stdlib", "purelib")), str(Path(__file__).parents[2])


class Meters:
    """Meters an audit's model and its edit.

    Attributes:
        resumed: How many answers came from an audit that failed.
    """

    _unfinished: ClassVar[list[tuple[Metered, object]]] = []

    def __init__(self, *, progress: bool) -> None:
        self._progress, self._own, self.resumed = progress, list[Metered](), 0

    def of(self, function: UserModel) -> Metered:
        """The user's own meter, the one that the same function failed with, or a new one."""
        if isinstance(function, Metered):
            return function
        meter = Metered(function)
        for old, state in self._unfinished:
            same = old.model == function if inspect.ismethod(function) else old.model is function
            if same and state == _state(function, set()):
                meter = old
        meter.progress, self.resumed = self._progress, self.resumed + meter.kept
        self._own.append(meter)
        return meter

    @contextlib.contextmanager
    def keeping(self) -> Iterator[None]:
        """Keeps the answers if the block fails, and otherwise lets go of any that were kept."""
        try:
            yield
        except BaseException as error:
            if kept := sum(meter.kept for meter in self._own):
                Meters._unfinished = [(meter, _state(meter.model, set())) for meter in self._own]
                error.add_note(
                    f"{kept:,} answers are kept. Run the same audit again in this process, with "
                    "the model and its variables unchanged, to go on from them. To keep them "
                    "in any case, and on disk, use cfjax.Metered(model, cache=folder)."
                )
            raise
        if self._own:
            Meters._unfinished = []


def _state(value: object, seen: set[int]) -> object:
    """All that a function's answers may rest on, as far as it shows: weights, prompts, tables."""
    if isinstance(value, str | bytes | int | float | None):
        return repr(value)
    if id(value) in seen or inspect.ismodule(value) or inspect.isclass(value):
        return id(value)
    seen.add(id(value))
    if isinstance(value, dict | list | tuple):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return [_state(item, seen) for item in items]
    if isinstance(value, Metered):
        return _state(value.model, seen)
    if isinstance(value, functools.partial):
        parts = [value.func, value.args, value.keywords]
    elif inspect.ismethod(value):
        parts = [value.__func__, value.__self__]
    elif inspect.isfunction(value):
        if value.__code__.co_filename.startswith(_LIBRARIES):  # whose globals are not the user's
            return [_state(x, seen) for x in inspect.getclosurevars(value).nonlocals.values()]
        named = map(value.__globals__.get, sorted(_names(value.__code__)))
        parts = [*named, *inspect.getclosurevars(value).nonlocals.values(), value.__defaults__]
    else:
        methods = (
            getattr(type(value), name, None) for name in ("__call__", "predict", "predict_proba")
        )
        parts = [*filter(inspect.isfunction, methods)]
        try:
            return joblib.hash(value), [_state(part, seen) for part in parts]
        except Exception:  # such as a client, with its open connections
            parts += [id(value), getattr(value, "__dict__", None)]
    return [_state(part, seen) for part in parts]


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return set(code.co_names).union(*inner)
