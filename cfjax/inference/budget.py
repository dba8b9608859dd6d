"""The time that a query may take, and the bar that shows how it goes."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator
from contextvars import ContextVar

from cfjax import _devices

_QUIET = 10.0  # seconds before the bar shows


@dataclasses.dataclass
class _Clock:
    start: float
    seconds: float
    stack: contextlib.ExitStack
    draws: int = 0
    bar: object = None


_CLOCK = ContextVar[_Clock | None]("clock", default=None)


@contextlib.contextmanager
def of(seconds: float | None) -> Iterator[None]:
    """Processes that share a query must all take the same steps, so they have no limit."""
    limit = math.inf if seconds is None or _devices.processes() > 1 else seconds
    with contextlib.ExitStack() as stack:
        stack.callback(_CLOCK.reset, _CLOCK.set(_Clock(time.monotonic(), limit, stack)))
        yield


def left() -> float:
    """The seconds until the budget is spent."""
    clock = _CLOCK.get()
    return clock.start + clock.seconds - time.monotonic() if clock else math.inf


def count(draws: int) -> None:
    """Adds to the draws that the bar shows."""
    if (clock := _CLOCK.get()) is None:
        return
    clock.draws += draws
    if clock.bar is not None:
        clock.bar.update(draws)  # type: ignore[attr-defined]
    elif time.monotonic() - clock.start > _QUIET:
        from tqdm.auto import tqdm  # a quick query does without

        limit = f" (stops at {clock.seconds:g} s)" * (clock.seconds < math.inf)
        shown = {"unit": " draws", "unit_scale": True, "mininterval": 1, "leave": False}
        bar = tqdm(desc=f"Answering{limit}", initial=clock.draws, **shown)
        clock.bar = clock.stack.enter_context(bar)
