"""Which of a table's columns a generator with no graph models, holds fixed, or reads as one."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

from cfjax.generators.tabular.paired import Links
from cfjax.generators.tabular.pairs import Pairs, Twins
from cfjax.tables import association, block, kinds
from cfjax.tables.block import Block
from cfjax.tables.encoding import Encoding
from cfjax.tables.fields import Field
from cfjax.tables.schema import MOST_COLUMNS, Rows, Schema, by_name, check_size, distinct_rows

_EXPECTED_CHANGES, _BINS = 5, 8
_MOST_WORDS, _MOST_LETTERS = 2, 30  # in a level


def for_table(
    frame: pd.DataFrame,
    sensitive: Sequence[str],
    unaffected: Sequence[str] | None,
    order: Sequence[str],
    dense: str,
    twins: Twins | None,
    fewer_bands: int,
) -> tuple[Schema, Rows]:
    """The schema with its rules, and the rows.

    Args:
        frame: The table.
        sensitive: The attribute's columns.
        unaffected: None means those that no pair changes, or else those set at birth.
        order: Causes first, as far as that is known.
        dense: The method, if it can move an embedding.
        twins: True pairs.
        fewer_bands: Than usual, for a continuous attribute.
    """
    check_size(*frame.shape, dense=bool(dense))
    found = Block()
    if dense:
        fewest = 1 if dense == "reflection" else block.FEWEST_COLUMNS
        found = Block.find(frame, [*sensitive, *(unaffected or ())], fewest, MOST_COLUMNS)
    if dense == "reflection" and not found.names:
        raise ValueError(
            "method 'reflection' needs columns of real numbers, and the table has none"
        )
    rest = found.rest(frame)
    by_name(rest, order=order)
    distinct = distinct_rows(rest)

    def infer(held: Sequence[str] | None) -> Schema:
        schema = Schema.infer(rest, sensitive, held, (), distinct, fewer_bands)
        return dataclasses.replace(schema, block=found)

    schema = infer(unaffected)
    if twins and unaffected is None:
        schema = infer(_unchanged(schema, schema.read(frame), twins.read(schema)))
    rows = schema.read(frame)
    return schema.with_rules(rows._replace(vectors=rows.vectors[:, :0]).take(distinct), order), rows


def _unchanged(schema: Schema, rows: Rows, pairs: Pairs) -> list[str]:
    """The columns that no pair changes, and that are set at birth or would surely have changed.

    If the groups' difference in a column were an effect, it would change at least their total
    variation distance of the rows. So a faint one stays open, since a few pairs would miss it.
    """
    held, is_whole = [], Links.join(pairs.groups, len(schema.groups.members))
    for field, x, changed in zip(schema.fields, rows.numbers.T, pairs.changed, strict=True):
        table = association.counts(association.bins(x, _BINS) if field.scale else x, rows.a)
        shares = table / np.maximum(table.sum(axis=0), 1)
        expected = abs(shares[:, pairs.own.a] - shares[:, pairs.other.a]).sum() / 2
        is_refuted = is_whole and association.differs(table) and expected >= _EXPECTED_CHANGES
        if not changed and (is_refuted or not field.affected):
            held.append(field.name)
    return held


def _is_text(field: Field) -> bool:
    """Whether its levels are texts that happen to repeat, which nothing should keep."""
    words = (
        len(x.split()) > _MOST_WORDS or len(x) > _MOST_LETTERS
        for x in field.labels
        if isinstance(x, str)
    )
    return field.has_many_levels or any(words)


def for_edit(frame: pd.DataFrame, sensitive: Sequence[str]) -> Schema:
    """An edit moves the cells, so this only reads them. Each value of the attribute is a group."""
    check_size(*frame.shape, dense=True)
    found = Block.find(frame, sensitive, block.FEWEST_COLUMNS, MOST_COLUMNS)
    schema = Schema.infer(found.rest(frame), sensitive, (), fewer_bands=None)
    fields = tuple(x for x in schema.fields if not _is_text(x) and len(x.labels) != 1)
    texts = {x.name: kinds.FREE_TEXT for x in schema.fields if x not in fields}
    return Schema(schema.groups, fields, schema.carried | texts, Encoding(fields), found)
