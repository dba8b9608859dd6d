"""Sorts a list of queries into batches that share compiled code.

Each query of the list has a row for each element of `shape`. A batch comes with its rows.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from cfjax.inference.batching.batch import Batch
from cfjax.inference.batching.box_program import Template, read
from cfjax.scm import Box
from cfjax.scm.binding import Bound

Shape = tuple[int, ...]


def by_program(
    bound: Sequence[Bound], shape: Shape, keys: jax.Array, wanted: np.ndarray
) -> Iterator[tuple[np.ndarray, Batch]]:
    """The rows that are `wanted`, with a batch for each shape of query."""
    groups = defaultdict(list)
    for place in np.flatnonzero(wanted.reshape(len(bound), math.prod(shape)).any(axis=1)).tolist():
        groups[bound[place].program].append(place)
    for places in groups.values():
        rows, batch = _gather(bound, places, shape, keys)
        (kept,) = np.nonzero(wanted[rows])
        yield rows[kept], batch.take(kept)


def by_box(
    form: Template, bound: Sequence[Bound], shape: Shape, keys: jax.Array
) -> tuple[list[tuple[np.ndarray, Batch]], Counter[str]]:
    """The rows that a trained proposal can draw for, and a count of what stops the others.

    Probabilities with no evidence make one batch, whatever their shapes.
    """
    groups: dict[object, dict[int, dict[int, Box]]] = defaultdict(dict)
    obstacles = Counter[str]()
    for place, query in enumerate(bound):
        program = query.program
        plain = program.joint is not None and not program.has_evidence
        event = program.target if plain else program.given
        if isinstance(box := read(form, query, event, shape), str):
            obstacles[box] += math.prod(shape)
        elif plain:
            groups[None][place] = {form.program.target: box}
        else:
            boxes = {event: box}
            if program.joint is not None:
                joint = read(form, query, program.joint, shape)
                boxes |= {} if isinstance(joint, str) else {program.joint: joint}
            groups[program, tuple(boxes)][place] = boxes

    batches = []
    for group, members in groups.items():
        boxes = jax.tree.map(lambda *parts: np.concatenate(parts), *members.values())
        if group is None:
            rows = _rows(list(members), shape)
            batches.append((rows, form.batch(keys[rows], *boxes.values())))
        else:
            rows, batch = _gather(bound, list(members), shape, keys)
            batches.append((rows, batch._replace(boxes=boxes)))
    return batches, obstacles


def _rows(places: Sequence[int], shape: Shape) -> np.ndarray:
    size = math.prod(shape)
    return (size * np.array(places)[:, None] + np.arange(size)).ravel()


def _gather(
    bound: Sequence[Bound], places: Sequence[int], shape: Shape, keys: jax.Array
) -> tuple[np.ndarray, Batch]:
    rows, slots = _rows(places, shape), zip(*(bound[x].expand(shape) for x in places), strict=True)
    return rows, Batch(bound[places[0]].program, keys[rows], list(map(np.concatenate, slots)))
