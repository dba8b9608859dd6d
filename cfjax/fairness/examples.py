"""The labels and the weights that go with a table's rows."""

import inspect

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from cfjax.tables import frames
from cfjax.tables.frames import TableLike

_FEWEST_DRAWS = 2000


def align(table: TableLike, values: object, name: str = "y") -> np.ndarray:
    """A value for each row, in their order: by index if both have one, and else by position."""
    if values is None:
        raise ValueError("this requires y to be passed, but the target y is None")
    indexed = isinstance(table, pd.DataFrame) and isinstance(values, pd.Series | pd.DataFrame)
    if indexed and not (index := values.index).equals(table.index):  # type: ignore[attr-defined]
        if not (index.is_unique and table.index.is_unique and table.index.isin(index).all()):
            raise ValueError(
                f"X and {name} have different indexes, which cannot be aligned; pass "
                f"{name}.to_numpy() to match them by position"
            )
        values = values.loc[table.index]  # type: ignore[attr-defined]
    found = np.asarray(values.toarray() if sparse.issparse(values) else values)  # type: ignore[attr-defined]
    if found.shape[:1] != (rows := len(frames.as_pandas(table)),):
        raise ValueError(f"X has {rows} rows, but {name} has shape {found.shape}")
    if count := pd.isna(found).sum():
        raise ValueError(f"{name} has {count} missing values (NaN)")
    return found


def weights_of(table: TableLike, sample_weight: object) -> np.ndarray | None:
    """Each row's weight, if there are any."""
    if sample_weight is None:
        return None
    weights = align(table, sample_weight, "sample_weight")
    return frames.check_weights(weights, len(weights))


def copies(weights: np.ndarray, estimator: BaseEstimator) -> tuple[np.ndarray, np.ndarray | None]:
    """The positions of the rows to train on, and the weights that those still need.

    Whole weights repeat their rows, since each copy of a row draws its own counterfactual. Other
    weights go to the estimator if it takes them, and only heavy rows are copied.
    """
    repeated = frames.repeats(weights)
    exact = np.array_equal(np.bincount(repeated, minlength=len(weights)), weights)
    if exact or not weight_arguments(estimator):
        return repeated, None
    counts = np.round(weights / weights.sum() * max(len(weights), _FEWEST_DRAWS))
    counts = np.maximum(counts, weights > 0).astype(int)
    positions = np.repeat(np.arange(len(weights)), counts)
    return positions, weights[positions] / counts[positions]


def weight_arguments(estimator: BaseEstimator) -> list[str]:
    """The arguments of `fit` that take the weights, or none if the last step would lack them."""
    if get_config()["enable_metadata_routing"] and _passes_on(estimator):
        return ["sample_weight"]
    if isinstance(estimator, Pipeline):
        steps = [(name, step) for name, step in estimator.steps if hasattr(step, "fit")]
        names = [f"{name}__{own}" for name, step in steps for own in weight_arguments(step)]
        return names if weight_arguments(estimator[-1]) else []
    return ["sample_weight"] if has_fit_parameter(estimator, "sample_weight") else []


def _passes_on(estimator: BaseEstimator) -> bool:
    parameters = inspect.signature(estimator.fit).parameters.values()
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
