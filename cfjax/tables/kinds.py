"""Which kind of column this is: a quantity, a category, a code, or an identifier to be carried."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from cfjax.tables import association, cells, names, scales
from cfjax.tables.fields import Field
from cfjax.tables.names import says

EMPTY, CONSTANT = "it is empty", "it is constant"
IDENTIFIER, FREE_TEXT = "it looks like an identifier", "it looks like free text"

_MANY = 20  # distinct values; fewer identify nobody
_DETERMINES = 0.7  # of a group's variance, which a flag that agrees in 92% of rows explains
_PERSONAL_TEXT = r".*(\d{6}|\d{4}[ -]\d{4}|@).*|[A-Z][a-z]+,? [A-Z][a-z]+"


def infer(
    column: pd.Series,
    a: np.ndarray,
    *,
    affected: bool = True,
    distinct: np.ndarray | slice = np.s_[:],
    quantity: bool = False,
) -> Field | str:
    """The field that models a column, or the reason why none can.

    Args:
        column: The cells.
        a: Each row's group.
        affected: Whether the attribute may change it.
        distinct: The rows that are no copy of another, which alone count as evidence.
        quantity: Whether numbers are known to be quantities, and no codes.
    """
    column = cells.dense(column)
    name, present = str(column.name), column.dropna()
    if present.empty:
        return EMPTY
    if (form := cells.form_of(column)) is None:
        return f"it holds {type(present.iloc[0]).__name__} objects"
    if form == "number":
        cells.read_numbers(present, form)  # refuses infinity
    if (count := present.nunique()) == 1:
        only = (cells.plain(present.iloc[0]),)
        listed = len(present) < len(column) and form in ("label", "number")
        return Field(name, "label", only, None, affected) if listed else CONSTANT
    if form == "label" and getattr(column.dtype, "ordered", False) and count > 2:
        labels = tuple(map(cells.plain, present.cat.remove_unused_categories().cat.categories))
        scale = scales.choose(cells.read_labels(present, labels), ranks=True)
        return Field(name, form, labels, scale, affected)

    pattern = cells.date_pattern(present) if count > _MANY else ""
    form = "date" if pattern else form
    is_label = form == "label" or (count == 2 and form == "number" and column.dtype != object)
    if is_label or (form == "number" and not quantity and _is_whole(present)):
        levels, values = pd.factorize(column.iloc[distinct], sort=not is_label)
        table = association.counts(levels, a[distinct])
        if why := _why_carried(name, values, levels, table, is_label):
            return why
        if is_label or _is_code(name, np.asarray(values, float), table):
            return Field(
                name, "label", _labels(present, a[column.notna().to_numpy()]), None, affected
            )

    zone = cells.zone_of(present) if form == "date" and not pattern else ""
    numbers = cells.read_numbers(present, form, zone, pattern)
    values = scales.usual(numbers, a[column.notna().to_numpy()])
    if values.min() == values.max():  # one instant in several zones, or digits beyond a float's
        return CONSTANT
    scale = (scales.choose if affected else scales.smooth)(values, times=form != "number")
    return Field(name, form, (), scale, affected, zone, pattern)


def is_set_at_birth(field: Field, column: pd.Series, sensitive: Sequence[pd.Series]) -> bool:
    """Whether its name says so, and it is not just the attribute, or one group, in another form."""
    trait = names.birth_trait(field.name, flag=len(field.labels) == 2)
    if trait is None or trait in (names.birth_trait(str(s.name), flag=True) for s in sensitive):
        return False
    numbers = field.read(column)
    levels = numbers if field.scale is None else association.bins(numbers, 50)
    for attribute in sensitive:
        table = association.counts(levels, pd.factorize(cells.dense(attribute))[0])
        for own in table.T:
            if association.strength(np.c_[own, table.sum(axis=1) - own]) > _DETERMINES:
                return False
    return True


def _is_whole(column: pd.Series) -> bool:
    return bool(np.all(cells.read_numbers(column, "number") % 1 == 0))


def _why_carried(
    name: str, values: pd.Index, levels: np.ndarray, table: np.ndarray, is_label: bool
) -> str | None:
    """Why labels or whole numbers tell rows or people apart, and so follow no law."""
    sizes = table.sum(axis=1)
    if len(values) < _MANY:
        return None
    if says(names.PERSONAL, name) and is_label:
        return IDENTIFIER
    if association.is_nested(table):
        personal = pd.Series(values[:1000]).astype(str).str.fullmatch(_PERSONAL_TEXT).mean() > 0.5
        if says(names.OWNED, name) or (is_label and personal):
            return IDENTIFIER
    if np.sum(sizes == 1) <= sizes.sum() / 2:
        return None
    if is_label:
        words = np.mean([len(str(value).split()) for value in values[:1000]])
        return FREE_TEXT if words > 4 else IDENTIFIER
    numbers = np.asarray(values, float)
    if says(names.KEY, name) or says(names.CODE, name) or abs(numbers).max() > 2**53:
        return IDENTIFIER
    # By chance, so many whole numbers in this range would repeat.
    if sizes.max() > 1 or np.ptp(numbers) >= len(numbers) ** 2 / 20 or says(names.RANK, name):
        return None
    # A rank goes with the group. So does a row's number, if the table is sorted by group.
    fifths = np.add.reduceat(table, np.arange(5) * len(table) // 5)
    counts_rows = np.all(np.diff(levels[levels >= 0]) > 0)
    return IDENTIFIER if counts_rows or not association.differs(fifths, 1e-3) else None


def _is_code(name: str, values: np.ndarray, table: np.ndarray) -> bool:
    """Whether rising whole numbers are labels, whose order means nothing."""
    if says(names.CODE, name) or says(names.KEY, name) or abs(values).max() > 2**53:
        return True
    sizes, steps = table.sum(axis=1), np.diff(values).astype(np.int64)
    repeated = np.sum(sizes == 1) < 0.1 * sizes.sum()
    if len(values) <= 8 or not repeated or values[0] < -1 or np.gcd.reduce(steps) > 1:
        return False
    is_scale = np.median(steps) > 1 and np.median(abs(np.diff(np.log(steps)))) < 0.2
    is_round = np.mean(values % 5 == 0) > 0.5
    if says(names.QUANTITY, name) or is_scale or is_round or _has_shape(sizes):
        return False
    as_long = values[0] >= 100 and len(str(int(values[0]))) + 1 >= len(str(int(values[-1])))
    if as_long and np.median(steps) >= 20:
        return True
    return bool((as_long or sizes.max() < 0.15 * sizes.sum()) and association.is_rough(table))


def _has_shape(sizes: np.ndarray) -> bool:
    """Whether the rows at each of some rising values follow a curve, as a quantity's do."""
    places, heights = np.linspace(-1, 1, len(sizes)), np.sqrt(sizes)
    rest = heights - np.polyval(np.polyfit(places, heights, 3), places)
    return bool(rest.var(ddof=4) < 0.6 * heights.var(ddof=1))


def _labels(column: pd.Series, a: np.ndarray) -> tuple[cells.Label, ...]:
    """The levels. Spellings of one are merged, unless the groups use them differently."""
    codes, found = pd.factorize(column)
    labels, table = [*map(cells.plain, found)], association.counts(codes, a)
    kept = []
    for places in cells.spellings(labels, table.sum(axis=1)):
        apart = len(places) > 1 and association.differs(table[places], 1e-6)
        kept += places if apart else places[:1]
    return tuple(sorted((labels[place] for place in kept), key=str))
