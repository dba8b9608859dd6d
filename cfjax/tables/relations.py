"""Searches a table's numbers for what holds in every row, and would not by chance.

Each search sifts on a few rows, and confirms on all. NaN is a missing cell, which breaks no rule.
"""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from scipy import optimize, sparse, special

from cfjax.tables import scales
from cfjax.tables.fields import Field
from cfjax.tables.rules import Columns, Exclusion, Lookup, Order, calendar_part

_SIFTED, _FEWEST_ROWS, _MOST_KNOTS = 500, 20, 1000
_EVIDENCE = 25.0  # nats against chance, for a function
_EXPECTED = 10  # rows that would break a rule if the columns were independent


def _sift(x: np.ndarray, count: int = _SIFTED) -> np.ndarray:
    return x[:: max(1, len(x) // count)]


def one_hot_sets(names: Sequence[str], columns: Columns) -> Iterator[tuple[list[str], bool]]:
    """Sets of flags of which at most one is on, and whether one always is."""
    if len(names) < 2:
        return
    flags = sparse.csr_array(np.column_stack([columns[name] == 1 for name in names]), dtype=float)
    together, count = (flags.T @ flags).toarray(), flags.shape[0]
    ons, free = np.diag(together), np.ones(len(names), bool)

    def exclusive(candidates: np.ndarray) -> list[int]:
        chosen: list[int] = []
        for place in candidates[np.argsort(-ons[candidates], kind="stable")]:
            chosen += [place] * (not together[place, chosen].any())
        overlaps = (ons[chosen].sum() ** 2 - np.sum(ons[chosen] ** 2)) / 2 / count
        return sorted(chosen) if overlaps >= _EXPECTED else []

    def searches() -> Iterator[list[int]]:
        prefixes = np.array([re.split("[_=:]", name)[0] for name in names])
        kin = [prefixes == prefix for prefix in dict.fromkeys(prefixes)]
        for family in [*(mask for mask in kin if mask.sum() > 1), np.ones_like(free)]:
            while (free & family).sum() > 1 and (found := _cover(together, count, free & family)):
                yield found
        for family in [*kin, np.ones_like(free)]:
            while found := exclusive(np.flatnonzero(free & family)):
                yield found

    for places in searches():
        free[places] = False
        yield [names[place] for place in places], bool(ons[places].sum() == count)


def _cover(together: np.ndarray, count: int, free: np.ndarray) -> list[int]:
    """Flags that sum to 1 in every row: with F their matrix, Fx = 1 if FᵀFx = Fᵀ1 and 1ᵀFx = n."""
    gram = together[np.ix_(free, free)]
    matrix, target = np.vstack([gram, np.diag(gram)]), np.r_[np.diag(gram), count]
    if count < _FEWEST_ROWS or not np.allclose(matrix @ np.linalg.lstsq(matrix, target)[0], target):
        return []
    result = optimize.milp(
        np.zeros(len(gram)),
        integrality=1,
        bounds=(0, 1),
        constraints=optimize.LinearConstraint(matrix, target, target),
        options={"node_limit": 1000},
    )
    return [] if result.x is None else np.flatnonzero(free)[result.x > 0.5].tolist()


def sums(fields: Sequence[Field], columns: Columns) -> Iterator[tuple[dict[str, float], float]]:
    """Weights and an offset, such that Σ weight·column + offset = 0."""
    if len(fields) < 2:
        return
    x = np.column_stack([columns[field.name] for field in fields])
    present, known = ~np.isnan(x), set()
    for block in _complete_blocks(_sift(present, 20_000)):
        rows = _sift(x[present[:, block].all(axis=1)][:, block], 4 * _SIFTED + 2 * len(block))
        for places in _dependent_sets(rows):
            chosen = block[places]
            if (key := frozenset(chosen)) not in known and not all(fields[i].labels for i in key):
                known.add(key)
                rows_of_all = x[present[:, chosen].all(axis=1)][:, chosen]
                if found := _exact_sum([fields[place] for place in chosen], rows_of_all):
                    yield found


def _complete_blocks(present: np.ndarray) -> Iterator[np.ndarray]:
    """Sets of columns that are present together in enough rows, fullest first, for each column."""
    order, done = np.argsort(-present.sum(axis=0), kind="stable"), set()
    for first in order:
        if first not in done:
            rows, block = present[:, first], [first]
            for place in order[order != first]:
                if (both := rows & present[:, place]).sum() >= 2 * len(block) + _FEWEST_ROWS:
                    rows, block = both, [*block, place]
            done.update(block)
            yield order[np.isin(order, block)]


def _dependent_sets(x: np.ndarray) -> Iterator[np.ndarray]:
    """By Gram–Schmidt: each column that nearly follows from earlier ones, after those."""
    if len(x) < _FEWEST_ROWS:
        return
    x = x - x.mean(axis=0)
    x /= abs(x).max(axis=0) + 1e-300
    norms = np.linalg.norm(x, axis=0)
    x /= np.maximum(norms, 1e-300)
    kept: list[int] = []
    basis, upper = np.zeros_like(x.T), np.zeros((x.shape[1],) * 2)
    for place in np.flatnonzero(norms).tolist():
        size = len(kept)
        shadow = basis[:size] @ x[:, place]
        rest = x[:, place] - shadow @ basis[:size]
        if (error := np.linalg.norm(rest)) < 0.05:  # it may be a sum that was rounded
            weights = np.linalg.solve(upper[:size, :size], shadow)
            terms = np.array(kept)[abs(weights) > error + 1e-7]
            if error <= 1e-3 or len(terms) <= 10:
                yield np.r_[terms, place]
        if error > 1e-3:
            basis[size], upper[:size, size], upper[size, size] = rest / error, shadow, error
            kept.append(place)


def _exact_sum(fields: Sequence[Field], x: np.ndarray) -> tuple[dict[str, float], float] | None:
    """The sum that gives the last column, up to rounding and single precision, if there is one."""
    centres, spreads = x.mean(axis=0), x.std(axis=0)
    fit = np.linalg.lstsq(((x - centres) / spreads)[:, :-1], x[:, -1] - centres[-1])[0]
    fit = np.r_[fit / spreads[:-1], -1]
    units = np.array([scales.smooth(column).unit for column in x.T])
    numeric = np.array([field.form == "number" for field in fields])
    rounding = np.where((units < 1) | (numeric & (units > units.min())), units / 2, 0)
    for digits in (1, 2, 5, 17):  # the simplest weights that serve
        weights = np.array([float(f"{weight:.{digits}g}") for weight in fit])
        slack = (2e-7 * abs(x) * numeric + rounding + 1e-12 * abs(x)) @ abs(weights)
        total = x @ weights
        for offset in (0.0, -float(np.median(total))):
            if np.all(abs(total + offset) <= slack):
                names = (field.name for field in fields)
                return dict(zip(names, weights.tolist(), strict=True)), offset
    return None


def functions(source: Field, fields: Sequence[Field], columns: Columns) -> Iterator[Lookup]:
    """The fields that are functions of `source`, or if it is a date, of its month or the like."""
    yield from _functions(source, fields, columns)
    for part in ("month", "day", "day_of_week", "hour") if source.form == "date" else ():
        levels = dataclasses.replace(source, scale=None)
        parts = columns | {source.name: calendar_part(columns[source.name], part)}
        for rule in _functions(levels, fields, parts):
            yield dataclasses.replace(rule, calendar=part)


def _functions(source: Field, fields: Sequence[Field], columns: Columns) -> Iterator[Lookup]:
    x, others = columns[source.name], [field for field in fields if field.name != source.name]
    rows = np.argsort(x, kind="stable")[: np.count_nonzero(~np.isnan(x))]
    # Pairs of neighbours, which are tied if the source has many ties.
    starts = _sift(np.arange(len(rows) - 1), _SIFTED // 2)
    few = rows[np.unique([starts, starts + 1])]
    for field in others if len(rows) >= _FEWEST_ROWS else ():
        y = columns[field.name]
        if _form(source, field, x[few], y[few]) and not np.any(np.isnan(x) & ~np.isnan(y)):
            known = rows[~np.isnan(y[rows])]
            form = _form(source, field, x[known], y[known])
            if form and _evidence(form, x[known], y[known]) > _EVIDENCE:
                yield _lookup(source, field, form, x[known], y[known])


def _form(source: Field, field: Field, x: np.ndarray, y: np.ndarray) -> str | None:
    """How y can be a function of the rising x: as a "table", in "steps" or as a "curve"."""
    known = ~np.isnan(y)
    rises, ties = np.diff(y[known]), np.diff(x[known]) == 0
    if rises[ties].any():
        return None
    if source.scale is None or (ties.sum() >= 0.75 * len(ties) and source.values is not None):
        return "table"
    changes = rises[rises != 0]
    if field.scale is None:
        return "steps" if len(changes) <= len(field.labels) else None
    if np.count_nonzero(np.diff(changes > 0)) > 2:
        return None
    return "steps" if len(changes) <= 32 else "curve"


def _evidence(form: str, x: np.ndarray, y: np.ndarray) -> float:
    """About −log of the chance that y, shuffled, would be such a function of x."""
    _, which, counts = np.unique(y, return_inverse=True, return_counts=True)
    if form == "table":
        return float(-np.log(counts[which[1:]] / len(y))[np.diff(x) == 0].sum())
    arrangements = special.gammaln(len(y) + 1) - special.gammaln(counts + 1).sum()
    runs = np.count_nonzero(np.diff(y))
    return float(arrangements - min(runs * np.log(len(y) + 1), len(y) * np.log(3)))


def _lookup(source: Field, field: Field, form: str, x: np.ndarray, y: np.ndarray) -> Lookup:
    x, first = np.unique(x, return_index=True)
    y, unit = y[first], None
    if form == "curve":
        unit = scales.smooth(y, times=field.form != "number").unit
        evenly = np.searchsorted(x, np.linspace(x[0], x[-1], _MOST_KNOTS // 2)).clip(max=len(x) - 1)
        places = np.arange(len(x))
        kept = np.unique(np.r_[_sift(places, _MOST_KNOTS // 2), evenly, places[:20], places[-20:]])
    else:
        changes = np.diff(y) != 0
        kept = np.flatnonzero(np.r_[True, changes] | np.r_[changes, True])
    return Lookup(field.name, source.name, tuple(x[kept].tolist()), tuple(y[kept].tolist()), unit)


def orders(fields: Sequence[Field], columns: Columns) -> Iterator[Order]:
    """The pairs of which the first is never above the second, though their ranges overlap."""
    if len(fields) < 2:
        return
    few = np.column_stack([_sift(columns[field.name]) for field in fields])
    for first, column in zip(fields, few.T, strict=True):
        for second in itertools.compress(fields, ~np.any(column[:, None] > few, axis=0)):
            if second is not first and second.form == first.form:
                low, high = columns[first.name], columns[second.name]
                low, high = low[both := ~np.isnan(low + high)], high[both]
                crossings = np.searchsorted(np.sort(high), low).sum() / max(len(low), 1)
                if crossings >= _EXPECTED and np.all(low <= high):
                    strict = np.all(low < high) and pd.Series(high - low).duplicated().any()
                    yield Order((first.name, second.name), bool(strict))


def exclusions(fields: Sequence[Field], columns: Columns) -> Iterator[Exclusion]:
    """For each pair of fields, the levels that are never seen together, though both are common."""
    if len(fields) < 2:
        return
    sizes = [len(field.labels) for field in fields]
    owners, starts = np.repeat(np.arange(len(fields)), sizes), np.cumsum([0, *sizes[:-1]])
    x = np.column_stack([columns[field.name] for field in fields]) + starts
    together = np.zeros((len(owners),) * 2)
    for chunk in np.array_split(x, len(x) // 10_000 + 1):
        hot = (chunk[:, owners] == np.arange(len(owners))).astype(np.float32)
        together += hot.T @ hot
    # Each level's rows in which each other field is present.
    among = np.add.reduceat(together, starts, axis=1)
    both = np.add.reduceat(among, starts, axis=0)[np.ix_(owners, owners)]
    expected = among[:, owners] * among[:, owners].T / np.maximum(both, 1)
    left, right = np.nonzero((together == 0) & (expected >= _EXPECTED) & (owners[:, None] < owners))
    pairs = pd.DataFrame({"i": left - starts[owners[left]], "j": right - starts[owners[right]]})
    for (first, second), levels in pairs.groupby([owners[left], owners[right]]):
        names = fields[first].name, fields[second].name
        yield Exclusion(names, tuple(map(tuple, levels.to_numpy().tolist())))
