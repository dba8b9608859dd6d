"""What a generator makes of a table's columns, in words."""

from collections.abc import Iterable

import pandas as pd

from cfjax.tables import cells
from cfjax.tables.codes import Code
from cfjax.tables.fields import Field
from cfjax.tables.rules import Exclusion, Range
from cfjax.tables.schema import Schema, by_name

_MOST_LISTED = 8


def listed(items: Iterable[object], between: str = ", ") -> str:
    """The first few, and how many more there are."""
    texts = [*map(str, items)]
    more = len(texts) - _MOST_LISTED
    return between.join(texts[:_MOST_LISTED]) + f"{between}and {more} more" * (more > 0)


def modelling(schema: Schema) -> list[str]:
    """A sentence each on the bands, the missing cells, the codes and the rules, if any."""
    encoding = schema.encoding
    lines = [
        f"{name!r} is continuous, and is cut into {len(bands.labels)} bands of about equal size."
        for name, bands in schema.groups.bands.items()
    ]
    if dense := schema.block.names:
        lines.append(
            f"Read as one embedding: {len(dense):,} columns, {dense[0]!r} to {dense[-1]!r}."
        )
    moving = {part.name for part in schema.parts if part.affected}
    if gaps := [name for name, flag in encoding.missing.items() if encoding.roots([flag]) & moving]:
        lines.append(f"The attribute may change which cells are missing in: {listed(gaps)}.")
    if codes := [rule.name for rule in encoding.derivations if isinstance(rule, Code)]:
        lines.append(f"Read as codes, whose levels are pooled into classes: {listed(codes)}.")
    if numbered := [f.name for f in schema.fields if _is_numbered(f) and f.name not in codes]:
        lines.append(f"Read as labels, though they are numbers: {listed(numbered)}.")
    names = {field.name for field in schema.fields}
    rules = [
        rule
        for rule in encoding.derivations
        if not isinstance(rule, Code) and names.issuperset(rule.outputs)
        if not getattr(rule, "is_split", False)
    ]
    limits = [rule for rule in encoding.constraints if not isinstance(rule, Range | Exclusion)]
    if rules or limits:
        lines.append(f"Rules that moved rows keep: {listed([*rules, *limits], '; ')}.")
    return lines


def _is_numbered(field: Field) -> bool:
    return field.scale is None and len(field.labels) > 2 and not isinstance(field.labels[0], str)


def merged_spellings(schema: Schema, frame: pd.DataFrame) -> dict[str, tuple]:
    """For each column that spells a label in several ways, one such label and another spelling."""
    columns = by_name(schema.block.rest(frame))
    found: dict[str, tuple] = {}
    for field in (*schema.groups.fields, *schema.fields):
        if not field.labels or field.name in schema.groups.bands:
            continue
        exact, folded = set(field.labels), {cells.fold(label): label for label in field.labels}
        for label in map(cells.plain, cells.dense(columns[field.name]).dropna().unique()):
            if label not in exact:
                found.setdefault(field.name, (folded[cells.fold(label)], label))
    return found
