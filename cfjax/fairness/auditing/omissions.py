"""What a model reads and its generator leaves as it is, so that its effect goes unmeasured."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from cfjax.fairness.auditing.measures import Sample
from cfjax.fairness.models import Outputs
from cfjax.fairness.worlds import Table
from cfjax.generators.tabular.fitted import Fitted
from cfjax.tables import association
from cfjax.tables.schema import by_name

_FEWEST_ROWS, _MOST_ROWS = 1000, 50_000
_MOST_CELLS = 5_000_000


class _Suspect(NamedTuple):
    """Cells that never move: in words, their column's place or None for the index, and a mask."""

    words: str
    place: int | None
    cells: np.ndarray


def find(
    seed: int, model: Outputs, fitted: Fitted, table: Table, sample: Sample, most: float = np.inf
) -> list[tuple[str, ...]]:
    """For each output, the cells that never move and whose exchange for others changes it.

    It asks the model about the `most` rows in all. What an edit leaves is meant to stay.
    """
    rng = np.random.default_rng(seed)
    suspects = [] if fitted.edit else [*_suspects(model, fitted, table, sample)]
    most = max(
        int(min(most / max(len(suspects), 1), _MOST_ROWS, _MOST_CELLS / table.frame.shape[1])), 1
    )
    matter = [_matters(rng, model, table.frame, suspect, most) for suspect in suspects]
    return [
        tuple(suspect.words for suspect, found in zip(suspects, matter, strict=True) if found[k])
        for k in range(len(model.parts))
    ]


def _suspects(model: Outputs, fitted: Fitted, table: Table, sample: Sample) -> Iterator[_Suspect]:
    schema, every = fitted.schema, np.ones(len(table.frame), bool)
    columns, read = by_name(schema.block.rest(table.frame)), set(map(str, model.columns))
    places = {str(name): place for place, name in enumerate(table.frame.columns)}
    known = {*schema.groups.names, *(field.name for field in schema.fields)}
    if isinstance(model.template, pd.DataFrame):
        yield _Suspect("the rows' index, as if it looked up recorded scores", None, every)
    for name in columns:
        if name in read - known:
            why = f"is carried unchanged, as {schema.carried.get(name)}"
            why = why if name in schema.carried else "was not seen in fit"
            yield _Suspect(f"the column {name!r}, which {why}", places[name], every)
    if schema.block.names:
        first, gaps = schema.block.names[0], np.isnan(table.rows.vectors[:, 0])
        if first in read and association.differs(association.counts(1 * gaps, table.rows.a), 1e-3):
            words = "whether the embedding is missing, which differs between the groups"
            yield _Suspect(words, places[first], gaps)
    given = fitted.is_given  # a user's own SCM knows no missing cells
    gaps_move = np.isnan(sample.moved(fitted).rows.numbers) != np.isnan(sample.table.rows.numbers)
    for field, numbers, moves in zip(
        schema.fields, table.rows.numbers.T, gaps_move.any(axis=0), strict=True
    ):
        if (name := field.name) not in read:
            continue
        gaps = columns[name].isna().to_numpy()
        if field.labels and (unseen := ~gaps & ~(numbers >= 0)).any():
            words = f"levels of {name!r} that were not seen in fit, in {unseen.sum():,} rows"
            yield _Suspect(words, places[name], unseen)
        modelled = moves or (name in schema.encoding.missing and not given)
        differs = association.differs(association.counts(1 * gaps, table.rows.a), 1e-3)
        if field.affected and not modelled and differs:
            words = f"whether {name!r} is missing, which differs between the groups"
            yield _Suspect(words, places[name], gaps)


def _matters(
    rng: np.random.Generator, model: Outputs, frame: pd.DataFrame, suspect: _Suspect, most: int
) -> np.ndarray:
    """Whether each output changes when the cells are taken from other rows."""
    rows = rng.permutation(np.flatnonzero(suspect.cells))[:most]
    rows = np.sort(np.resize(rows, max(len(rows), min(_FEWEST_ROWS, len(frame), most))))
    donors = rng.permutation(len(frame))[: len(rows)]
    before, after = frame.iloc[rows], frame.iloc[rows].copy()
    if suspect.place is None:
        after.index = frame.index[donors]
    else:
        after.isetitem(suspect.place, frame.iloc[donors, suspect.place].array)
    own = model(before)
    try:
        change = model.distance(model(after) - own)
    except Exception:  # it accepts the rows only with their own cells, so it reads them
        return np.ones(len(model.parts), bool)
    if not change.any():
        return np.zeros(len(model.parts), bool)
    # A model may round differently, or be random, from one call to the next.
    noise = model.distance(model(before) - own) + 1e-6 * model.distance(own - own.mean(axis=0))
    return change.mean(axis=0) > 2 * noise.mean(axis=0)
