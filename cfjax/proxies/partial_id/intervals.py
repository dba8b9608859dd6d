"""A query's least and greatest value, when its variables are only known to lie in intervals."""

import functools
from collections.abc import Iterable, Mapping

import numpy as np

from cfjax.scm.binding import Bound

Interval = tuple[np.ndarray, np.ndarray]  # for an event, whether it must hold and whether it may


@np.errstate(all="ignore")
def evaluate(
    query: Bound, known: Mapping[int, Interval], wanted: Iterable[int]
) -> dict[int, Interval]:
    """The intervals of the `wanted` nodes, in which every equation is `known`."""
    program, found = query.unfolded, dict(known)
    for index in program.ancestors(wanted, known):
        op, args, detail = program.nodes[index]
        if op == "constant":
            found[index] = (np.asarray(query.constants[detail[0]][0], float),) * 2
        else:
            low, high = _apply(op, detail, *(found[arg] for arg in args))
            found[index] = np.fmax(low, -np.inf), np.fmin(high, np.inf)  # NaN could be anything
    return found


def _apply(op: str, detail: int, *inputs: Interval) -> tuple:
    if op in ("&", "|"):
        join = np.all if op == "&" else np.any
        return tuple(join(np.broadcast_arrays(*(x[end] for x in inputs)), 0) for end in (0, 1))
    (a, b), (c, d) = inputs[0], inputs[-1]
    size = np.maximum(np.maximum(a, -b), 0), np.maximum(-a, b)
    must, may = (a == d) & (b == c), (a <= d) & (c <= b)
    if op == "power":
        ends = size if detail % 2 == 0 else (a, b)
        return _hull([x**detail for x in ends], (detail < 0) & (size[0] == 0))
    pairs = [(x, y) for x in (a, b) for y in (c, d)]
    if op == "*":
        return _hull([np.where((x == 0) | (y == 0), 0, x * y) for x, y in pairs], False)
    if op == "/":
        return _hull([x / y for x, y in pairs], (c <= 0) & (d >= 0))
    if op == "**":
        return _hull([x**y for x, y in pairs], a < 0)
    return {
        "+": (a + c, b + d),
        "-": (a - d, b - c),
        "negative": (-b, -a),
        "abs": size,
        "<": (b < c, a < d),
        "<=": (b <= c, a <= d),
        "==": (must, may),
        "!=": (~may, ~must),
        "fit": (a, b),
        "sum": (a, b),
    }[op]


def _hull(corners: list[np.ndarray], is_wild: np.ndarray | bool) -> Interval:
    low, high = functools.reduce(np.minimum, corners), functools.reduce(np.maximum, corners)
    return np.where(is_wild, -np.inf, low), np.where(is_wild, np.inf, high)
