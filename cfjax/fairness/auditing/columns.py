"""Which columns the generator changes, and which of them carry the effect."""

import numpy as np
import pandas as pd

from cfjax.fairness.auditing.measures import Sample
from cfjax.fairness.models import Outputs
from cfjax.fairness.worlds import Table
from cfjax.generators.tabular.fitted import Fitted
from cfjax.tables.schema import Rows, by_name


def shares(sample: Sample, model: Outputs, fitted: Fitted) -> list[pd.DataFrame]:
    """Shares the effect among the columns, by Shapley values from one random order a row."""
    before, after, schema = sample.table, sample.moved(fitted), fitted.schema
    changing = [field.name for field in schema.fields if field.affected]
    if fitted.edit:
        changing = [name for name, cells in _edited(fitted, before, after).items() if cells.any()]
    players: dict[str, tuple[str, ...]] = {name: (name,) for name in changing}
    if schema.block.names:
        players[schema.block.title] = schema.block.names
    players[schema.groups.title] = schema.groups.names
    names = pd.Index(map(str, before.frame.columns))
    places = [names.get_indexer(own) for own in players.values()]

    last, rng = model(before.frame), np.random.default_rng(sample.seed)
    direction = np.sign(model(after.frame) - last)
    turns = rng.permuted(np.tile(np.arange(len(players)), (len(last), 1)), axis=1)
    credit, both = np.zeros((*turns.shape, len(model.parts))), _stacked(before.frame, after.frame)
    for turn in range(len(players)):
        now = model(_mixed(both, places, turns <= turn).set_axis(before.frame.index))
        credit[turns == turn] = model.total((now - last) * direction)
        last = now
    index = pd.Index([*players], name="column")
    return [
        pd.DataFrame(own, index, ["effect", "stderr"]).sort_values("effect", ascending=False)
        for own in sample.mean(credit).T
    ]


def _stacked(before: pd.DataFrame, after: pd.DataFrame) -> pd.DataFrame:
    """One below the other. A column of categories keeps its dtype, though it has gained one."""
    each = zip(before.columns, before.dtypes, after.dtypes, strict=True)
    kinds = pd.CategoricalDtype
    wider = {
        name: new
        for name, old, new in each
        if isinstance(old, kinds) and isinstance(new, kinds)
        if old.categories.isin(new.categories).all()
    }
    return pd.concat([before.astype(wider) if wider else before, after], ignore_index=True)


def _mixed(both: pd.DataFrame, places: list[np.ndarray], done: np.ndarray) -> pd.DataFrame:
    """Rows whose players' columns have moved where the mask `done` says so."""
    rows, rest = np.arange(len(done)), np.setdiff1d(np.arange(both.shape[1]), np.hstack(places))
    parts = [
        both.iloc[:, own].iloc[rows + len(rows) * x] for own, x in zip(places, done.T, strict=True)
    ]
    parts.append(both.iloc[: len(rows), rest])
    joined = pd.concat([part.reset_index(drop=True) for part in parts], axis=1)
    return joined.iloc[:, np.argsort(np.hstack([*places, rest]))].set_axis(both.columns, axis=1)


def _edited(fitted: Fitted, before: Table, after: Table) -> dict[str, np.ndarray]:
    """A mask of the cells that differ in each column, but the attribute's and an embedding's."""
    old, new = (by_name(fitted.schema.block.rest(x.frame)) for x in (before, after))
    return {
        name: old[name].map(str).to_numpy() != new[name].map(str).to_numpy()
        for name in old
        if name not in fitted.schema.groups.names
    }


def differs(before: Rows, after: Rows) -> np.ndarray:
    """A mask of the fields' cells that change."""
    gaps = np.isnan(before.numbers) & np.isnan(after.numbers)
    return (before.numbers != after.numbers) & ~gaps


def changes(fitted: Fitted, pairs: Sample, reference: int) -> pd.DataFrame:
    """How each affected column changes when the other groups' rows move to the reference."""
    chosen, schema = np.flatnonzero(pairs.to == reference), fitted.schema
    before, after = pairs.table.take(chosen), pairs.moved(fitted).take(chosen)
    weights, records = pairs.weights[chosen] / pairs.weights[chosen].sum(), {}
    if fitted.edit:
        records = {
            name: (weights @ x, np.nan) for name, x in _edited(fitted, before, after).items()
        }
    rises, moved = (after.rows.numbers - before.rows.numbers).T, differs(before.rows, after.rows).T
    for field, rise, cells in zip(schema.fields, rises, moved, strict=True):
        if field.affected:
            known = ~np.isnan(rise) * weights * (field.form == "number")
            mean = np.nan_to_num(rise) @ known / known.sum() if known.any() else np.nan
            records[field.name] = weights @ cells, mean
    if schema.block.names:
        old, new = (np.nan_to_num(x.rows.vectors) for x in (before, after))
        records[schema.block.title] = weights @ np.mean(old != new, axis=1), np.nan
    columns = ["share_changed", "mean_change"]
    table = pd.DataFrame.from_dict(records, "index", float, columns).rename_axis("column")
    return table.sort_values("share_changed", ascending=False, kind="stable")
