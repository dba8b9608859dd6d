"""The query language: quantities and events, written as they read on paper.

A query is a tree that knows no model. `cfjax.scm.binding` checks it against one.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NoReturn

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from cfjax._arrays import Array
from cfjax._checks import is_traced
from cfjax._recursion import Call, recurse
from cfjax.scm.domains import as_constant

_FORMS = {"index": "{}[{}]", "power": "({} ** {})", "sum": "{}.sum()", "abs": "abs({})"}
_FORMS |= {"negative": "(-{})", "~": "~{}", "all": "{}.all()", "any": "{}.any()"}


class Quantity:
    """A number or vector for each unit: a `Var`, or arithmetic on them within or across worlds.

    Examples:
        >>> from cfjax import Var
        >>> abs(Var("y").do(x=1) - Var("y"))
        abs((y.do(x=1) - y))
    """

    __array_ufunc__ = None  # so that `array < y` comes here
    __iter__ = None
    __hash__ = object.__hash__

    def __init__(self, op: str, *args: Operand, detail: Any = None) -> None:  # noqa: ANN401
        """Quantities come from `Var` and its operators, and are not built directly."""
        self._op, self._detail = op, detail
        self._args = tuple(map(_operand, args))

    def do(self, /, **values: Operand) -> Quantity:
        """This quantity in the world where each named variable is forced to a value.

        A value is a number, a label, an array (for a batch of queries), or another quantity:
        `y.do(x=1, m=m.do(x=0))`. Where two `do` force one variable, the inner one holds.
        """
        return Quantity("do", self, *values.values(), detail=tuple(values))

    def between(self, low: Operand, high: Operand) -> Event:
        """The event low ≤ self ≤ high."""
        return (self >= low) & (self <= high)

    def near(self, value: Operand, tolerance: Operand) -> Event:
        """The event |self − value| < tolerance."""
        value, tolerance = _operand(value), _operand(tolerance)
        if any(isinstance(x, np.ndarray) and x.dtype.kind == "U" for x in (value, tolerance)):
            raise TypeError("near takes numbers: compare a label with ==")
        if isinstance(tolerance, np.ndarray) and (tolerance <= 0).any():
            raise ValueError(f"the tolerance of near must be positive; got {tolerance}")
        return (self > 1.0 * value - tolerance) & (self < 1.0 * value + tolerance)

    def sum(self) -> Quantity:
        """The sum of a vector's elements. Within it, an event counts at each element."""
        return Quantity("sum", self)

    def __getitem__(self, index: int) -> Quantity:
        if isinstance(index, slice | tuple):
            raise TypeError("a query takes one index at a time: define a variable for a slice")
        return Quantity("index", self, detail=operator.index(index))

    def __add__(self, other: Operand) -> Quantity:
        return Quantity("+", self, other)

    def __radd__(self, other: Operand) -> Quantity:
        return Quantity("+", other, self)

    def __sub__(self, other: Operand) -> Quantity:
        return Quantity("-", self, other)

    def __rsub__(self, other: Operand) -> Quantity:
        return Quantity("-", other, self)

    def __mul__(self, other: Operand) -> Quantity:
        return Quantity("*", self, other)

    def __rmul__(self, other: Operand) -> Quantity:
        return Quantity("*", other, self)

    def __truediv__(self, other: Operand) -> Quantity:
        return Quantity("/", self, other)

    def __rtruediv__(self, other: Operand) -> Quantity:
        return Quantity("/", other, self)

    def __pow__(self, other: Operand) -> Quantity:
        if isinstance(other, int):
            return Quantity("power", self, detail=other)
        return Quantity("**", self, other)

    def __rpow__(self, other: Operand) -> Quantity:
        return Quantity("**", other, self)

    def __neg__(self) -> Quantity:
        return Quantity("negative", self)

    def __abs__(self) -> Quantity:
        return Quantity("abs", self)

    def __lt__(self, other: Operand) -> Event:
        return Event("<", self, other)

    def __le__(self, other: Operand) -> Event:
        return Event("<=", self, other)

    def __gt__(self, other: Operand) -> Event:
        return Event(">", self, other)

    def __ge__(self, other: Operand) -> Event:
        return Event(">=", self, other)

    def __eq__(self, other: Operand) -> Event:  # type: ignore[override]
        return Event("==", self, other)

    def __ne__(self, other: Operand) -> Event:  # type: ignore[override]
        return Event("!=", self, other)

    def __and__(self, other: Event) -> Event:
        return Event("&", as_event(self), as_event(other))

    def __or__(self, other: Event) -> Event:
        return Event("|", as_event(self), as_event(other))

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> Event:
        return Event("~", as_event(self))

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a query is neither true nor false, so Python's `and`, `or`, `not`, `in` and "
            "`a < y < b` cannot work on it. Write &, | and ~ with each comparison in "
            "parentheses, or y.between(a, b)"
        )

    def __deepcopy__(self, memo: dict) -> Quantity:
        return self  # a query never changes

    def __repr__(self) -> str:
        return recurse(_show(self))


class Var(Quantity):
    """A model's variable, in the factual world.

    Args:
        name: Its name, which is checked when a query meets a model.

    Examples:
        >>> from cfjax import Var
        >>> Var("y").do(x=1, m=Var("m").do(x=0))
        y.do(x=1, m=m.do(x=0))
    """

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"Var takes a variable's name; got {name!r}")
        super().__init__("var", detail=name)


class Event(Quantity):
    """A statement about a unit. Combine events with &, | and ~; in arithmetic they are 0 or 1.

    Examples:
        >>> from cfjax import Var
        >>> (Var("y").do(x=1) > 3) & (Var("x") == 0)
        ((y.do(x=1) > 3) & (x == 0))
    """

    def do(self, /, **values: Operand) -> Event:
        return Event("do", self, *values.values(), detail=tuple(values))

    def all(self) -> Event:
        """The event that this holds at every element of a vector, or step of a path."""
        return Event("all", self)

    def any(self) -> Event:
        """The event that this holds at some element or step."""
        return Event("any", self)


Operand = Quantity | ArrayLike | str | Sequence[Any]


def as_event(query: object) -> Event:
    """Refuses what is not an event, with the likely fix."""
    if isinstance(query, Event):
        return query
    if isinstance(query, Quantity):
        raise TypeError(
            f"{query!r} is not an event. Compare it with something, as in {query!r} == 1, and put "
            "each comparison in parentheses: (x == 1) & (y > 0)"
        )
    raise TypeError(f"expected an event, such as Var('y') > 0; got {query!r}")


def _operand(value: Operand) -> Quantity | Array:
    if isinstance(value, Quantity):
        return value
    if is_traced(value):
        return jnp.asarray(value)
    return as_constant(value)


def _show(operand: Quantity | Array) -> Call[str]:
    if is_traced(operand):
        return "<traced>"
    if not isinstance(operand, Quantity):
        return f"<array {operand.shape}>" if operand.ndim else repr(operand.item())
    op, detail, shown = operand._op, operand._detail, []
    for arg in operand._args:
        shown.append((yield _show(arg)))
    if op == "var":
        return detail
    if op == "do":
        return f"{shown[0]}.do({', '.join(map('{}={}'.format, detail, shown[1:]))})"
    return _FORMS[op].format(*shown, detail) if op in _FORMS else f"({shown[0]} {op} {shown[1]})"
