"""The model that a command works on: the user's, or a default one."""

import dataclasses
import importlib
import operator
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer

from cfjax.fairness.models import UserModel
from cfjax.tables import block, cells
from cfjax.tables.block import Block
from cfjax.tables.fields import MOST_LEVELS
from cfjax.tables.schema import MOST_COLUMNS, Schema

_TREE_LEVELS = 254  # and one for the rest


def load(reference: str) -> UserModel:
    """The object that `module:attribute` names. The module may lie in the current folder."""
    module, _, attribute = reference.partition(":")
    if not (module and attribute):
        raise ValueError(
            f"--model must be module:attribute, as in scoring:model; got {reference!r}"
        )
    sys.path.insert(0, str(Path.cwd()))
    try:
        return operator.attrgetter(attribute)(importlib.import_module(module.removesuffix(".py")))
    except Exception as error:
        raise ValueError(f"cannot load --model={reference}: {error!r}") from error


def train(
    frame: pd.DataFrame,
    y: pd.Series,
    sensitive: Sequence[str],
    task: str | None,
    seed: int,
    weights: pd.Series | None = None,
) -> Pipeline:
    """Gradient-boosted trees on the attribute and on every column that a generator can model."""
    if count := y.isna().sum():
        raise ValueError(f"the target {y.name!r} has {count} missing values")
    numeric, distinct = cells.form_of(y) == "number", y.nunique()
    task = task or ("regression" if numeric and distinct > 2 else "classification")
    if task == "regression" and not numeric:
        raise ValueError(f"the target {y.name!r} must hold numbers for --task=regression")
    if distinct < 2 or (task == "classification" and distinct > MOST_LEVELS):
        raise ValueError(f"the target {y.name!r} has {distinct:,} classes, not 2 to {MOST_LEVELS}")
    if task == "classification" and numeric and (y % 1 != 0).any():
        raise ValueError(f"the target {y.name!r} has fractions for classes; pass --task=regression")
    dense = Block.find(frame, sensitive, block.FEWEST_COLUMNS, MOST_COLUMNS)
    schema = dataclasses.replace(Schema.infer(dense.rest(frame), sensitive, ()), block=dense)
    kind = HistGradientBoostingRegressor if task == "regression" else HistGradientBoostingClassifier
    labelled = [*(field.scale is None for field in schema.fields), True]
    trees = kind(
        max_leaf_nodes=15,
        categorical_features=labelled + [False] * (len(schema.groups.bands) + len(dense.names)),
        early_stopping=bool(
            len(y) >= 1000 and (task == "regression" or y.value_counts().min() > 1)
        ),
        random_state=seed,
    )
    seen = schema.columns(schema.read(frame))
    commonest = {  # the trees take a limited number of levels
        field.name: pd.Series(seen[field.name]).value_counts().index[:_TREE_LEVELS]
        for field in schema.fields
        if field.has_many_levels
    }

    def numbers(table: pd.DataFrame) -> np.ndarray:
        columns = schema.columns(rows := schema.read(table))
        columns |= {name: levels.get_indexer(columns[name]) for name, levels in commonest.items()}
        continuous = [table[name].to_numpy(float) for name in schema.groups.bands]
        return np.column_stack([*columns.values(), rows.a, *continuous, rows.vectors])

    model = Pipeline([("numbers", FunctionTransformer(numbers)), ("trees", trees)])
    return model.fit(frame, np.array(y.tolist()), trees__sample_weight=weights)
