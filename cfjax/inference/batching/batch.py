"""Queries of one shape, and the one driver that runs a function for each query and chunk of draws.

The function is pure, and written with `xp`. The driver runs it in one of three ways:

- Under a transformation, in a `scan`.
- Where a CPU has little to do, in NumPy. Only what runs the model is then compiled.
- Otherwise compiled whole, for as many queries and chunks at once as fill the device.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from jax.tree_util import Partial

from cfjax import _arrays, _compilation, _devices, _internals
from cfjax._arrays import Array, xp
from cfjax.inference import budget
from cfjax.inference.noise.space import Space
from cfjax.inference.statistics import moments
from cfjax.inference.statistics.moments import Weighted
from cfjax.inference.truncation import strata
from cfjax.inference.truncation.strata import Stratum
from cfjax.scm import Box
from cfjax.scm.program import Program
from cfjax.scm.structure import Structure

Tree = TypeVar("Tree")
CHUNK = 4096  # draws that share a key, so that no answer depends on how many run at once
# Up to so many draws, NumPy takes less time than compiling would: in a batch, and in one query.
_LITTLE, _LITTLE_EACH = 2**22, 2**19
_ADAPTATION = 8 * CHUNK  # what a query takes besides its own draws
_CPU_DRAWS = 2**15  # at once, which its caches hold
_ACCELERATOR_NUMBERS = 2**28  # a gigabyte


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """A program, with a key and constants for each query.

    Attributes:
        space: The program, and its noise.
        keys: As `cfjax._arrays` has them.
        constants: The queries' numbers.
        draws: How many each answer rests on.
        boxes: For some events, what a trained proposal is to draw from.
        size: The queries of the whole batch. Its parts run as it does, and so share its code.
        plan: The strata of some events, if they had to be chosen before a transformation.
    """

    space: Space
    keys: Array
    constants: list[Array]
    draws: int = dataclasses.field(metadata={"static": True})
    boxes: Mapping[int, Box] = dataclasses.field(default_factory=dict)
    size: int = dataclasses.field(default=0, metadata={"static": True})
    plan: tuple = dataclasses.field(default=(), metadata={"static": True})

    @property
    def program(self) -> Program:
        return self.space.program

    @property
    def structure(self) -> Structure:
        return self.space.structure

    def __len__(self) -> int:
        return len(self.keys)

    def take(self, rows: np.ndarray) -> "Batch":
        keys, constants, boxes = jax.tree.map(
            lambda x: x[rows], (self.keys, self.constants, self.boxes)
        )
        own = {"keys": keys, "constants": constants, "boxes": boxes}
        return dataclasses.replace(self, size=self.size or len(self), **own)

    def stream(self, number: int) -> "Batch":
        """The same queries, with keys that are independent of these and of every chunk's."""
        return dataclasses.replace(self, keys=_arrays.fork(self.keys, 2**30 + number))

    def strata(self, event: int) -> tuple[Stratum, ...]:
        return dict(self.plan).get(event) or strata.split(self.space, event, self.constants)

    def update(self, where: Array, old: Tree, function: Callable[..., Tree], *rows: Any) -> Tree:  # noqa: ANN401
        """Replaces some queries' rows of `old` with what `function(batch, *rows)` gives."""
        if _internals.is_tracing():
            new = jax.lax.cond(where.any(), lambda: function(self, *rows), lambda: old)
            return jax.tree.map(lambda a, b: xp.where(where, b.T, a.T).T, old, new)
        if not (chosen := np.flatnonzero(where)).size:
            return old
        own = jax.tree.map(lambda x: x[chosen], rows)
        return _arrays.put(old, chosen, function(self.take(chosen), *own))

    def map(self, function: Partial, *rows: Any, chunks: int = 0, draws: int = CHUNK) -> Any:  # noqa: ANN401
        """What `function(key, constants, *rows)` gives for each query, which takes about `draws`.

        With `chunks`, it also takes each index below that, and its results have an axis for those.
        """
        each, size = max(chunks, 1), self.size or len(self)
        rows, total = (self.keys, self.constants, *rows), len(self) * each

        def arguments(place: Array) -> tuple:
            query, index = divmod(place, each)
            budget.count(0 if _internals.is_tracing() else np.size(place) * draws)
            own = jax.tree.map(lambda x: xp.asarray(x)[query], rows)
            return (*own, index) if chunks else own

        is_little = size * (self.draws + _ADAPTATION) <= _LITTLE and chunks * draws <= _LITTLE_EACH
        lanes = min(self._lanes(draws), 2 ** math.ceil(math.log2(size * each)))
        if _internals.is_tracing():
            lanes = 1 if jax.default_backend() == "cpu" else min(lanes, total)
            places = np.resize(np.arange(total), total + -total % lanes)
            width = None if lanes == 1 else lanes
            found = jax.lax.map(lambda x: function(*arguments(x)), places, batch_size=width)
        elif jax.default_backend() == "cpu" and is_little:
            parts = [function(*arguments(place)) for place in range(total)]
            found = jax.tree.map(lambda *x: np.stack(x), *parts)
        else:
            run = functools.partial(_compiled, self.structure, function)
            found = _arrays.fetch(_devices.in_blocks(run, arguments, total, lanes))
        shape = (len(self), chunks) if chunks else (len(self),)
        return jax.tree.map(lambda x: x[:total].reshape(*shape, *x.shape[1:]), found)

    def tally(self, sampler: Partial, *rows: Any, draws: int, chunk: int = CHUNK) -> Array:  # noqa: ANN401
        """Sums over `draws` draws from `sampler(key, constants, *rows)`, a chunk at a time."""
        count = Partial(_count_event if self.program.joint is not None else _count_mean, sampler)
        last = np.full(len(self), (draws - 1) // chunk), np.full(len(self), (draws - 1) % chunk + 1)
        return self.map(count, last, rows, chunks=-(-draws // chunk), draws=chunk)

    def _lanes(self, draws: int) -> int:
        """How many calls of that many draws fill a device."""
        if jax.default_backend() == "cpu":
            return max(_CPU_DRAWS // draws, 1)
        types, nodes = self.structure.types, self.program.nodes
        numbers = sum(math.prod(types[x.detail].shape) for x in nodes if x.op in _NAMED)
        return max(_ACCELERATOR_NUMBERS // (draws * 32 * (numbers + 8)), 1)  # with the mixture's


_NAMED = ("noise", "equation", "forcible")


@functools.partial(_compilation.jit, options=_internals.SMALL_SUMS)
def _compiled(owner: Structure, function: Partial, arguments: tuple) -> Any:  # noqa: ANN401
    return jax.vmap(function)(*arguments)


def _count(
    centred: bool,
    sampler: Callable[..., Weighted],
    key: Array,
    constants: list,
    last: tuple[Array, Array],
    rows: tuple,
    index: Array,
) -> Array:
    draws = _arrays.barrier(sampler(_arrays.fork(key, index), constants, *rows))
    return moments.count(draws, xp.where(index < last[0], len(draws.hit), last[1]), centred)


_count_event, _count_mean = functools.partial(_count, False), functools.partial(_count, True)
