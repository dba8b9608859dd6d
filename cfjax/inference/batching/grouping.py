"""Sorts a list of queries into batches that share compiled code.

Each query of the list has a row for each element of `shape`. A batch comes with its rows.
"""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from cfjax._arrays import Array, module_of
from cfjax.inference.batching.batch import Batch
from cfjax.inference.batching.box_program import Template, read
from cfjax.inference.noise.space import Space
from cfjax.scm import Box
from cfjax.scm.binding import Bound

Group = tuple[np.ndarray, Batch]
_MOST = 4096  # queries in a batch, so that memory does not grow with their number


class Queries(NamedTuple):
    """A list of queries, the shape that they broadcast to, a key for each row, and the draws."""

    bound: Sequence[Bound]
    shape: tuple[int, ...]
    keys: Array
    draws: int

    def by_program(self, wanted: np.ndarray) -> Iterator[Group]:
        """The rows that are `wanted`, with a batch for each shape of query."""
        groups = defaultdict(list)
        for place in np.unique(np.flatnonzero(wanted) // math.prod(self.shape)).tolist():
            groups[self.bound[place].program].append(place)
        for places in groups.values():
            rows, batch = self._gather(places)
            yield from limit(rows, batch, wanted[rows])

    def by_box(self, form: Template) -> tuple[list[Group], Counter[str]]:
        """The rows that a trained proposal can draw for, and a count of what stops the others.

        Probabilities with no evidence make one batch, whatever their shapes.
        """
        groups: dict[object, dict[int, dict[int, Box]]] = defaultdict(dict)
        obstacles = Counter[str]()
        for place, query in enumerate(self.bound):
            program = query.program
            plain = program.joint is not None and not program.has_evidence
            event = program.target if plain else program.given
            if isinstance(box := read(form, query, event, self.shape), str):
                obstacles[box] += math.prod(self.shape)
            elif plain:
                groups[None][place] = {form.program.target: box}
            else:
                boxes = {event: box}
                if program.joint is not None:
                    joint = read(form, query, program.joint, self.shape)
                    boxes |= {} if isinstance(joint, str) else {program.joint: joint}
                groups[program, tuple(boxes)][place] = boxes

        batches = list[Group]()
        for group, members in groups.items():
            boxes = jax.tree.map(lambda *parts: np.concatenate(parts), *members.values())
            if group is None:
                rows = self.rows(list(members))
                batch = form.batch(self.keys[rows], boxes[form.program.target], self.draws)
            else:
                rows, batch = self._gather(list(members))
            batches += limit(rows, dataclasses.replace(batch, boxes=boxes), rows >= 0)
        return batches, obstacles

    def rows(self, places: Sequence[int]) -> np.ndarray:
        """Those of some queries of the list."""
        size = math.prod(self.shape)
        return (size * np.array(places)[:, None] + np.arange(size)).ravel()

    def _gather(self, places: Sequence[int]) -> Group:
        rows, space = self.rows(places), Space(self.bound[places[0]].program)
        return rows, Batch(
            space, self.keys[rows], constants(self.bound, places, self.shape), self.draws
        )


def constants(bound: Sequence[Bound], places: Sequence[int], shape: tuple[int, ...]) -> list[Array]:
    """Those of some queries with one program, with a row for each element of the shape."""
    slots = zip(*(bound[x].expand(shape) for x in places), strict=True)
    return [module_of(slot).concatenate(slot) for slot in slots]


def limit(rows: np.ndarray, batch: Batch, wanted: np.ndarray) -> Iterator[Group]:
    """The queries that are `wanted`, in batches of a bounded size."""
    (kept,) = np.nonzero(wanted)
    for start in range(0, len(kept), _MOST):
        yield rows[kept[start : start + _MOST]], batch.take(kept[start : start + _MOST])
