"""A user's trained model, as a function from a DataFrame to numbers that can be averaged."""

import dataclasses
from typing import Any, Self

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype
from sklearn.base import is_classifier

from cfjax.tables.schema import by_name

UserModel = Any  # an estimator, or a function of a DataFrame


@dataclasses.dataclass(frozen=True)
class Outputs:
    """Calls a model, and checks what it gives.

    Attributes:
        model: An estimator, or a function.
        columns: The columns that it is given, in order.
        classes: A classifier's labels. Its outputs are then their probabilities; for one that gives
            labels alone, 1 for the label and 0 for the others.
    """

    model: UserModel
    columns: tuple
    classes: np.ndarray | None

    @classmethod
    def of(cls, model: UserModel, frame: pd.DataFrame) -> Self:
        """Finds out what kind of model this is, from its predictions on `frame`."""
        if isinstance(model, type) or not (callable(model) or hasattr(model, "predict")):
            raise TypeError(
                "model must be a trained estimator, or a function from a DataFrame to predictions; "
                f"got {model if isinstance(model, type) else type(model).__name__}"
            )
        names = list(getattr(model, "feature_names_in_", frame.columns))
        # Some libraries rewrite the names that they were given.
        columns = tuple(names if set(names) <= by_name(frame).keys() else frame.columns)
        outputs = cls(model, columns, None)
        if frame.empty:
            raise ValueError("the table has no rows")
        if hasattr(model, "classes_"):
            outputs = cls(model, columns, np.asarray(model.classes_))
        elif (found := outputs._ask(frame)).ndim == 1 and _are_labels(found):
            if pd.isna(found).any():
                raise ValueError(f"the model gave {pd.isna(found).sum()} missing predictions")
            labels = [False, True] if infer_dtype(found) == "boolean" else np.unique(found)
            outputs = cls(model, columns, np.asarray(labels))
        elif outputs._has_probabilities:
            outputs = cls(model, columns, np.arange(found.shape[-1]))
        outputs(frame.iloc[:1000])
        return outputs

    def __call__(self, frame: pd.DataFrame) -> np.ndarray:
        """Of shape (rows,), or (rows, outputs)."""
        found = self._ask(frame)
        if self.classes is not None and not self._has_probabilities:
            votes = found[:, None] == self.classes
            if not votes.any(axis=1).all():
                label = found[~votes.any(axis=1)].tolist()[0]
                raise ValueError(
                    f"the model gave the label {label!r}, which it never "
                    "gave in fit; use a model that gives probabilities"
                )
            return votes.astype(float)
        found = np.where(pd.isna(found), np.nan, found).astype(float)
        if count := np.count_nonzero(~np.isfinite(found)):
            raise ValueError(f"the model gave {count} missing or infinite predictions")
        return found

    @property
    def _has_probabilities(self) -> bool:
        regressor = hasattr(self.model, "__sklearn_tags__") and not hasattr(self.model, "classes_")
        return hasattr(self.model, "predict_proba") and not regressor

    def _ask(self, frame: pd.DataFrame) -> np.ndarray:
        if tuple(frame.columns) != self.columns:
            by_name(frame, fit=[str(name) for name in self.columns])
            frame = frame[list(self.columns)]
        name = "predict_proba" if self._has_probabilities else "predict"
        ask: UserModel = getattr(self.model, name, self.model)
        try:
            found = np.asarray(ask(frame.copy()))  # a function may change its argument
        except Exception as error:
            error.add_note(f"The model raised this on rows with the columns {list(frame.columns)}.")
            raise
        if found.ndim not in (1, 2) or len(found) != len(frame):
            raise ValueError(
                f"the model must give one prediction for each row; got shape {found.shape} for "
                f"{len(frame)} rows"
            )
        return found[:, 0] if found.shape[1:] == (1,) and self.classes is None else found


def _are_labels(predictions: np.ndarray) -> bool:
    return infer_dtype(predictions) in ("string", "boolean")


def classifies(model: UserModel) -> bool:
    """Whether scikit-learn would call this a classifier."""
    return (
        is_classifier(model) if hasattr(model, "__sklearn_tags__") else hasattr(model, "classes_")
    )


def are_probabilities(outputs: np.ndarray) -> bool:
    """Whether these could be one class's probabilities, or every class's."""
    whole = outputs.ndim == 1 or np.allclose(outputs.sum(axis=1), 1, atol=1e-3)
    return bool(whole and np.all((outputs >= -1e-6) & (outputs <= 1 + 1e-6)))


def align(frame: pd.DataFrame, y: object) -> np.ndarray:
    """The labels in the order of the rows: by index if they have one, and otherwise by position."""
    by_name(frame)
    if y is None:
        raise ValueError("y is needed: the label of each row")
    if isinstance(y, pd.Series | pd.DataFrame) and not y.index.equals(frame.index):
        if not (y.index.is_unique and frame.index.is_unique and frame.index.isin(y.index).all()):
            raise ValueError(
                "X and y have different indexes, which cannot be aligned; pass y.to_numpy() to "
                "match them by position"
            )
        y = y.loc[frame.index]
    labels = np.asarray(y)
    if labels.shape[:1] != (len(frame),):
        raise ValueError(f"X has {len(frame)} rows, but y has shape {labels.shape}")
    if count := pd.isna(labels).sum():
        raise ValueError(f"y has {count} missing values")
    return labels[:, 0] if labels.shape[1:] == (1,) else labels
