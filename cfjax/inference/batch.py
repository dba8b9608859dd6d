"""Queries of one shape, which run together."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from cfjax.inference.verdict import Answers
from cfjax.scm import Box
from cfjax.scm.program import Program

_WIDTH = 8  # queries that run at once; fewer are padded, so that there is one more compilation
_fold_in = jax.jit(jax.vmap(jax.random.fold_in, (0, None)))
_take = jax.jit(lambda keys, rows: keys[rows])


class Batch(NamedTuple):
    """A program, with a key and constants for each query."""

    program: Program
    keys: jax.Array
    constants: list[np.ndarray]
    boxes: Mapping[int, Box] = {}  # the events that a trained proposal is to draw from

    def take(self, rows: np.ndarray) -> "Batch":
        arrays = jax.tree.map(lambda x: x[rows], (self.constants, self.boxes))
        return Batch(self.program, _take(self.keys, rows), *arrays)

    def stream(self, number: int) -> "Batch":
        """The same queries, with keys that are independent of these and of every chunk's."""
        return self._replace(keys=_fold_in(self.keys, 2**31 - 1 - number))

    def origin(self) -> np.ndarray:
        """Deviations start from 0 for an event, and otherwise from the first draws' mean."""
        origin = [[np.nan], [np.nan]] if self.program.joint is None else [[0.0], [1.0]]
        return np.tile(origin, len(self.keys))

    def map(self, answer: Callable[["Batch"], Answers], where: np.ndarray, out: Answers) -> None:
        """Answers some of the queries into `out`, a few at a time."""
        (rows,) = np.nonzero(where)
        width = 1 if len(self.keys) == 1 else _WIDTH
        for start in range(0, len(rows), width):
            chunk = rows[start : start + width]
            out.put(chunk, answer(self.take(np.resize(chunk, width))))
