"""Which of a table's columns a generator with no graph models, holds fixed, or reads as one."""

import dataclasses
from collections.abc import Sequence

import pandas as pd

from cfjax.generators.tabular.pairs import Twins
from cfjax.tables import block, kinds
from cfjax.tables.block import Block
from cfjax.tables.encoding import Encoding
from cfjax.tables.schema import MOST_COLUMNS, Rows, Schema, by_name, check_size, distinct_rows

_PAIRS_TO_HOLD = 30  # that leave a column as it is, before it counts as unaffected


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
        enough = len(twins.own) >= _PAIRS_TO_HOLD
        each = zip(schema.fields, twins.read(schema).changed, strict=True)
        schema = infer(
            [x.name for x, changed in each if not changed and (enough or not x.affected)]
        )
    rows = schema.read(frame)
    return schema.with_rules(rows._replace(vectors=rows.vectors[:, :0]).take(distinct), order), rows


def for_edit(frame: pd.DataFrame, sensitive: Sequence[str]) -> Schema:
    """An edit moves the cells, so this only reads them. Each value of the attribute is a group."""
    check_size(*frame.shape, dense=True)
    found = Block.find(frame, sensitive, block.FEWEST_COLUMNS, MOST_COLUMNS)
    schema = Schema.infer(found.rest(frame), sensitive, (), fewer_bands=None)
    fields = tuple(x for x in schema.fields if not x.has_many_levels and len(x.labels) != 1)
    texts = {x.name: kinds.FREE_TEXT for x in schema.fields if x not in fields}
    return Schema(schema.groups, fields, schema.carried | texts, Encoding(fields), found)
