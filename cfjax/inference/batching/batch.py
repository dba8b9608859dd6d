"""Queries of one shape, which run together."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from cfjax import _devices
from cfjax.inference.statistics.diagnostics import Answers
from cfjax.scm import Box
from cfjax.scm.program import Program

WIDTH = 8  # queries at once on a device; fewer are padded, so that there is one more compilation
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
        """Answers some of the queries into `out`, a few at a time.

        Devices and processes share out many queries, and otherwise the draws of a few.
        """
        (rows,) = np.nonzero(where)
        if len(rows) <= WIDTH:
            if len(rows):
                out.put(rows, answer(self.take(np.resize(rows, WIDTH if len(where) > 1 else 1))))
            return
        width = WIDTH * _devices.count()

        def part(chunk: np.ndarray) -> Answers:
            batch = self.take(np.resize(chunk, width))
            batch = batch._replace(keys=_devices.spread(batch.keys))  # the rest follows the keys
            with _devices.unshared():
                return answer(batch)

        chunks = np.split(rows, np.arange(width, len(rows), width))
        for chunk, found in zip(chunks, _devices.divide(part, chunks), strict=True):
            out.put(chunk, found)
