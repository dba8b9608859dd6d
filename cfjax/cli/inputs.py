"""Gives a user's model its rows as it saw them in training: as pandas reads the file."""

import functools
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd
from pandas.api.types import is_numeric_dtype
from sklearn.pipeline import Pipeline

from cfjax.cli import grids
from cfjax.cli.files import Source
from cfjax.fairness.models import UserModel
from cfjax.tables.cells import fold

# What `pd.read_csv` takes for a missing cell, even among text.
_PANDAS_GAPS = (
    *("", "NA", "N/A", "n/a", "<NA>", "NULL", "null", "None", "NaN", "nan", "-NaN", "-nan"),
    *("#N/A", "#N/A N/A", "#NA", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
)
Step = Callable[[pd.Series], pd.Series]


def adapt(model: UserModel, source: Source, given: Sequence[str], text: Sequence[str]) -> UserModel:
    """The model, as one of the `given` columns' values. The `text` ones have no missing words."""
    core = _core(model)
    wanted = _feature_names(core)
    names = _match(wanted, source, given)
    # A space after each separator is no part of the cells, unless the model's names have it too.
    spaced = all(name.startswith(" ") for name in list(source.header.values())[1:])
    verbatim = not spaced or any(name.startswith(" ") for name in names.values())
    spell: dict[str, Step] = {}
    for name, column in source.columns.items():
        if column.kind == "label" or (column.kind == "date" and name not in source.true_dates):
            gaps = ("",) if name in text else _PANDAS_GAPS
            spell[name] = functools.partial(_spelt, column.spell, verbatim, gaps)

    def as_read(rows: pd.DataFrame) -> pd.DataFrame:
        return _convert(rows[list(names)], spell).rename(columns=names)

    recode: dict[str, Step] = {}
    if _is_booster(core):
        seen = as_read(source.table)
        recode = {n: _categorical(seen[n], known) for n, known in _categories(core, seen).items()}

    def view(rows: pd.DataFrame) -> pd.DataFrame:
        return _convert(as_read(rows), recode)

    if view(source.table).equals(source.table[list(names)]):
        return model
    if hasattr(model, "predict"):
        return _Adapted(model, view, list(names))
    return (lambda rows: model(view(rows))) if callable(model) else model


class _Adapted:
    """An estimator whose every prediction is of a view of the rows."""

    def __init__(self, model: UserModel, view: Callable, names: list[str]) -> None:
        self.model, self._view, self.feature_names_in_ = model, view, names

    def __getattr__(self, name: str) -> Any:  # noqa: ANN401
        found = getattr(self.model, name)
        if name in ("predict", "predict_proba", "decision_function"):
            return lambda rows: found(self._view(rows))
        return found


def _convert(rows: pd.DataFrame, steps: dict[str, Step]) -> pd.DataFrame:
    found = {name: steps[name](cells) if name in steps else cells for name, cells in rows.items()}
    return pd.DataFrame({name: cells.array for name, cells in found.items()}, rows.index)


def _spelt(spell: Step, verbatim: bool, gaps: Sequence[str], values: pd.Series) -> pd.Series:
    text = spell(values) if verbatim else spell(values).str.strip()
    return text.mask(values.isna() | text.isin(gaps))


def _core(model: UserModel) -> UserModel:
    """What first reads the rows, inside any search, threshold, calibration or pipeline."""
    if isinstance(model, Pipeline):
        return _core(model[0]) if len(model) == 1 else model
    names = "best_estimator_", "estimator_", "booster_"
    inner = [getattr(model, name) for name in names if hasattr(model, name)]
    inner += [one.estimator for one in getattr(model, "calibrated_classifiers_", ())]
    return next(filter(_is_booster, map(_core, inner)), model)


def _is_booster(model: UserModel) -> bool:
    return hasattr(model, "get_booster") or hasattr(model, "pandas_categorical")


def _feature_names(model: UserModel) -> list[str]:
    lightgbm = hasattr(model, "pandas_categorical")
    return list(model.feature_name() if lightgbm else getattr(model, "feature_names_in_", ()))


def _match(wanted: list[str], source: Source, given: Sequence[str]) -> dict[str, str]:
    """The model's name for each column that it reads, in its order; or else all, as they are."""
    raw = grids.pandas_names(list(source.header.values())) if source.header else []
    known = dict(zip(raw, source.header, strict=True)) | {name: name for name in source.table}
    loose = {_loosely(theirs): name for theirs, name in known.items()}
    names = {known.get(theirs, loose.get(_loosely(theirs), "")): theirs for theirs in wanted}
    return names if wanted and set(names) <= set(given) else {name: name for name in given}


def _loosely(name: str) -> str:
    return fold(name.replace("_", " "))  # LightGBM puts underscores for spaces


def _categories(booster: UserModel, rows: pd.DataFrame) -> dict[str, list]:
    """The categories that XGBoost or LightGBM was trained on, in the order of their codes."""
    if hasattr(booster, "get_booster"):
        trees = booster.get_booster()
        stored = getattr(trees, "get_categories", lambda **_: None)(export_to_arrow=True)
        known = dict(stored.to_arrow()) if stored and not stored.empty() else {}
        return {
            name: known[name].to_pylist() if name in known else _sorted(rows[name])
            for name, kind in zip(
                trees.feature_names or (), trees.feature_types or (), strict=False
            )
            if kind == "c" and name in rows
        }
    # LightGBM keeps the lists in order, and the places of all but the ordered ones.
    lists, params = list(booster.pandas_categorical or ()), booster.params
    places = params.get("categorical_column", params.get("categorical_feature", ()))
    sure = [
        name
        for place, name in enumerate(rows)
        if place in places or not is_numeric_dtype(rows[name])
    ]
    found, spare = {}, len(lists) - len(sure)
    for name, cells in rows.items():
        ordered = spare > 0 and name not in sure and lists and set(_sorted(cells)) == set(lists[0])
        if lists and (name in sure or ordered):
            found[name], spare = lists.pop(0), spare - bool(ordered)
    return found


def _sorted(cells: pd.Series) -> list:
    """What `astype("category")` would give, for a model that has not kept its own."""
    return list(cells.astype("category").cat.categories)


def _categorical(seen: pd.Series, categories: list) -> Step:
    """Finds cells among the categories by their text, so that 7 is 7.0, and "07" too."""
    places = {_key(label): place for place, label in enumerate(categories)}
    places |= {label: place for place, label in enumerate(categories)}
    dtype = pd.CategoricalDtype(categories)

    def step(cells: pd.Series) -> pd.Series:
        codes, found = pd.factorize(cells)
        known = pd.Index([*(places.get(x, places.get(_key(x), -1)) for x in found), -1])
        return pd.Series(pd.Categorical.from_codes(known[codes], dtype=dtype), cells.index)

    if len(unknown := seen[step(seen).isna() & seen.notna()]):
        warnings.warn(
            f"The model was not trained on the level in {len(unknown):,} cells of {seen.name!r}, "
            "and takes them as missing.",
            stacklevel=1,
        )
    return step


def _key(label: object) -> str:
    return re.sub(r"^0+(?=\d)|\.0$", "", fold(str(label)))
