"""Recursion to any depth. Python's own stops at a sum of a few hundred terms."""

from collections.abc import Generator
from typing import Any, TypeVar

Result = TypeVar("Result")
Call = Generator[Any, Any, Result]


def recurse(call: Call[Result]) -> Result:
    """Runs a function that writes `x = yield f(...)` where it would write `x = f(...)`."""
    stack: list[Call] = [call]
    result: Any = None
    while stack:
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as done:
            stack.pop()
            result = done.value
    return result
