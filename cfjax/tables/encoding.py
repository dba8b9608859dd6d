"""From a DataFrame to an array and its layout."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from cfjax.tables.layout import Column, Layout


def encode(frame: pd.DataFrame, unaffected: Collection[str]) -> tuple[Layout, np.ndarray]:
    """Makes categories one-hot and flags 0 or 1, and standardises numbers. No cell may be empty."""
    columns, blocks = [], []
    for name in frame.columns:
        values, affected = frame[name], name not in unaffected
        if values.isna().any():
            raise ValueError(f"column {name!r} has {values.isna().sum()} missing values")
        if isinstance(values.dtype, pd.CategoricalDtype):
            levels = list(values.cat.categories)
            columns.append(Column(name, "categorical", levels=levels, affected=affected))
            blocks.append(pd.get_dummies(values).to_numpy(float))
        elif pd.api.types.is_bool_dtype(values):
            columns.append(Column(name, "binary", affected=affected))
            blocks.append(values.to_numpy(float))
        else:
            columns.append(Column(name, affected=affected))
            blocks.append(((values - values.mean()) / values.std()).to_numpy(float))
    return Layout(columns), np.column_stack(blocks)
