"""A user's trained model, as a function from a DataFrame to numbers that can be averaged."""

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype
from scipy import linalg, sparse
from sklearn.base import is_classifier
from sklearn.utils import get_tags

from cfjax.fairness.decisions import Rule, UserModel, places, votes
from cfjax.tables import frames
from cfjax.tables.frames import TableLike
from cfjax.tables.schema import by_name

_MOST_STUDIED_CELLS, _MOST_NAMED = 20_000_000, 50


class Output(NamedTuple):
    """One of the things that a model predicts for a row.

    Attributes:
        name: Its column's name, or its place.
        size: How many numbers stand for it: one, or a probability for each class.
        rule: How a classifier decides. None if the model predicts the numbers themselves.
    """

    name: Hashable
    size: int = 1
    rule: Rule | None = None

    @property
    def classes(self) -> np.ndarray | None:
        """A classifier's labels."""
        return None if self.rule is None else self.rule.labels[: self.size]

    @property
    def is_number(self) -> bool:
        """Whether it is one number, and not the probabilities of classes."""
        return self.size == 1 and self.rule is None


@dataclasses.dataclass(frozen=True)
class Outputs:
    """Calls a model, and checks what it gives.

    Attributes:
        model: An estimator, or a function.
        columns: The columns that it is given, in order.
        template: The kind of table that it is given.
        parts: Its outputs. Most models have one.
        lists: Whether its probabilities come as a list, with an array for each output.
        decides: Whether it gives labels beside its probabilities.
    """

    model: UserModel
    columns: tuple
    template: TableLike
    parts: tuple[Output, ...] = ()
    lists: bool = True
    decides: bool = False

    @classmethod
    def of(cls, model: UserModel, table: TableLike) -> Self:
        """Finds out what kind of model this is, from its predictions on `table`."""
        if isinstance(model, type) or not (callable(model) or hasattr(model, "predict")):
            raise TypeError(
                "model must be a trained estimator, or a function from a table to predictions; "
                f"got {model if isinstance(model, type) else type(model).__name__}"
            )
        frame = frames.as_pandas(table)
        names = list(getattr(model, "feature_names_in_", frame.columns))
        # Some libraries rewrite the names that they were given.
        columns = tuple(names if set(names) <= set(map(str, frame.columns)) else frame.columns)
        if frame.empty:
            raise ValueError("the table has no rows")
        outputs = cls(model, columns, frames.template(table))
        study = outputs._with_probabilities if outputs._has_probabilities else outputs._without
        outputs = study(frame.iloc[:: 1 + frame.size // _MOST_STUDIED_CELLS])
        outputs(frame.iloc[:1000])
        return outputs

    def __call__(self, frame: pd.DataFrame) -> np.ndarray:
        """The outputs' numbers side by side. A label with no probabilities is 1 for its class."""
        if self._has_probabilities:
            found = self._probabilities(self._ask("predict_proba", frame), len(self.parts))
            return np.hstack(found)
        predictions = self._predictions(frame)
        if all(part.rule is None for part in self.parts):
            return _numbers(predictions.to_numpy())
        columns = (column.to_numpy() for _, column in predictions.items())
        return np.column_stack(
            [
                _numbers(column) if part.rule is None else votes(column, part.rule.labels)
                for part, column in zip(self.parts, columns, strict=True)
            ]
        ).astype(float)

    def merits(
        self, frame: pd.DataFrame, values: np.ndarray | None = None, *, ask: bool = False
    ) -> np.ndarray:
        """What to average before `decide`: the numbers, and each label's merit by its `Rule`.

        `values` are the model's numbers for these rows, if they are at hand. `ask` has the model
        decide even where its rule is known.
        """
        values = self(frame) if values is None else values
        if not self.decides:
            return self.merits_by_rule(values)
        each = [
            (part.rule, p)
            for part, p in zip(self.parts, self.split(values), strict=True)
            if part.rule
        ]
        if not ask and all(rule.settles(p) for rule, p in each):
            return self.merits_by_rule(values)
        decisions = (column.to_numpy() for _, column in self._predictions(frame).items())
        return np.hstack(
            [rule.merits(p, own) for (rule, p), own in zip(each, decisions, strict=True)]
        )

    def merits_by_rule(self, values: np.ndarray) -> np.ndarray:
        """The `merits` of any such numbers, without a word from the model."""
        each = zip(self.parts, self.split(values), strict=True)
        return np.hstack([x if part.rule is None else x @ part.rule.utilities for part, x in each])

    def decisions(self, merits: np.ndarray) -> list[np.ndarray]:
        """Each output's labels, or its numbers."""
        sizes = [part.size if part.rule is None else len(part.rule.labels) for part in self.parts]
        each = zip(self.parts, np.hsplit(merits, np.cumsum(sizes)[:-1]), strict=True)
        return [squeeze(x) if part.rule is None else part.rule.decide(x) for part, x in each]

    def decide(self, merits: np.ndarray) -> np.ndarray:
        """Predictions, in the shape of the model's own."""
        found = self.decisions(merits)
        return found[0] if len(found) == 1 else pd.DataFrame(dict(enumerate(found))).to_numpy()

    def probabilities(self, values: np.ndarray) -> np.ndarray | list[np.ndarray]:
        """Probabilities, in the shape of the model's own. One number stands for two classes."""
        found = self.split(values)
        if not all(map(are_probabilities, found)):
            raise ValueError("the model does not give probabilities; use predict")
        each = zip(self.parts, found, strict=True)
        found = [np.hstack([1 - x, x]) if part.is_number else x for part, x in each]
        if len(found) == 1:
            return found[0]
        return found if self.lists else np.column_stack([x[:, 1] for x in found])

    def split(self, values: np.ndarray) -> list[np.ndarray]:
        """Each output's own numbers, which lie in the last axis."""
        return np.split(values, np.cumsum([part.size for part in self.parts])[:-1], axis=-1)

    def total(self, values: np.ndarray) -> np.ndarray:
        """Sums over each output's numbers. What one class gains another loses, so those halve."""
        blocks = (np.full((p.size, 1), 1 if p.is_number else 0.5) for p in self.parts)
        return values @ linalg.block_diag(*blocks)

    def distance(self, change: np.ndarray) -> np.ndarray:
        """The size of a change in each output; for classes, the probability that moves."""
        return self.total(abs(change))

    @property
    def classes(self) -> np.ndarray | list[np.ndarray] | None:
        """A classifier's `classes_`."""
        found = [part.classes for part in self.parts if part.classes is not None]
        if len(found) < len(self.parts):
            return None
        return found[0] if len(found) == 1 else getattr(self.model, "classes_", found)

    @property
    def _has_probabilities(self) -> bool:
        regressor = hasattr(self.model, "__sklearn_tags__") and not hasattr(self.model, "classes_")
        return hasattr(self.model, "predict_proba") and not regressor

    def _with_probabilities(self, frame: pd.DataFrame) -> Self:
        raw, predictions = self._ask("predict_proba", frame), self._predictions(frame)
        known = self._stated_classes(0, 1)
        decides = all(_holds_decisions(cells.to_numpy(), known) for _, cells in predictions.items())
        found = self._probabilities(raw, predictions.shape[1] if decides else 1)
        parts = []
        for place, (name, probabilities) in enumerate(zip(predictions, found, strict=False)):
            size, decisions = probabilities.shape[1], predictions.iloc[:, place].to_numpy()
            classes = self._stated_classes(place, len(found))
            if classes is None:
                classes = np.arange(size).astype(bool if decisions.dtype == bool else int)
            if len(classes) != size:
                raise ValueError(f"the model has {len(classes)} classes but {size} probabilities")
            rule = Rule.likeliest(classes)
            rule = Rule.of(self.model, classes, probabilities, decisions) if decides else rule
            parts.append(Output(name, size, rule))
        return dataclasses.replace(self, parts=tuple(parts), lists=_is_list(raw), decides=decides)

    def _without(self, frame: pd.DataFrame) -> Self:
        predictions, parts = self._predictions(frame), []
        for place, (name, column) in enumerate(predictions.items()):
            classes = self._stated_classes(place, predictions.shape[1])
            kind = infer_dtype(column.to_numpy())
            if classes is None and kind in ("string", "boolean"):
                if count := column.isna().sum():
                    raise ValueError(f"the model gave {count} missing predictions")
                classes = np.array([False, True]) if kind == "boolean" else np.unique(column)
            rule = None if classes is None else Rule.likeliest(classes)
            parts.append(Output(name, 1 if classes is None else len(classes), rule))
        numbers = len(parts) > 1 and all(part.is_number for part in parts)
        shares = numbers and are_probabilities(_numbers(predictions.to_numpy()))
        if shares and not _states_several_outputs(self.model):
            parts = [Output(0, len(parts))]
        return dataclasses.replace(self, parts=tuple(parts))

    def _stated_classes(self, place: int, count: int) -> np.ndarray | None:
        if (classes := getattr(self.model, "classes_", None)) is None:
            return None
        if np.ndim(classes[0]):
            return np.asarray(classes[place])
        # A multilabel classifier lists its outputs there, each of which is 0 or 1.
        return np.asarray(classes) if count == 1 else np.arange(2)

    def _predictions(self, frame: pd.DataFrame) -> pd.DataFrame:
        """A column for each output."""
        found = self._ask("predict", frame)
        if not hasattr(found, "columns"):
            found = np.asarray(found.toarray() if sparse.issparse(found) else found)
        if len(shape := np.shape(found)) not in (1, 2) or shape[0] != len(frame):
            raise ValueError(
                f"the model must give one prediction for each row; got shape {shape} for "
                f"{len(frame)} rows" + frames.TEXT_HINT * (shape[:1] == (len(self.columns),))
            )
        return frames.as_pandas(found[:, None] if len(shape) == 1 else found)

    @staticmethod
    def _probabilities(raw: UserModel, count: int) -> list[np.ndarray]:
        """An array of shape (rows, classes) for each of `count` outputs."""
        if _is_list(raw):
            return [_numbers(np.asarray(part)) for part in raw]
        found = _numbers(np.asarray(raw))
        if found.ndim == 2 and count == 1:
            return [found]
        return [np.column_stack([1 - p, p]) for p in found.reshape(len(found), -1).T]

    def _ask(self, method: str, frame: pd.DataFrame) -> UserModel:
        if tuple(names := frame.columns.tolist()) != self.columns:
            if not set(self.columns) <= set(names):
                by_name(frame, fit=[str(name) for name in self.columns])
            leads = tuple(names[: len(self.columns)]) == self.columns  # a slice copies nothing
            frame = frame.iloc[:, : len(self.columns)] if leads else frame[list(self.columns)]
        table = frames.own_copy(frame, self.template)
        ask: UserModel = getattr(self.model, method, self.model)
        try:
            return ask(table)
        except Exception as error:
            shown = f"{list(self.columns[:_MOST_NAMED])}{'…' * (len(self.columns) > _MOST_NAMED)}"
            error.add_note(f"The model raised this on rows with the columns {shown}.")
            raise


def _holds_decisions(found: np.ndarray, classes: np.ndarray | None) -> bool:
    """Some models' `predict` repeats their probabilities."""
    if found.dtype.kind != "f" or np.all(found % 1 == 0):
        return True
    return classes is not None and bool(np.all(places(found, classes) >= 0))


def _states_several_outputs(model: UserModel) -> bool:
    return hasattr(model, "__sklearn_tags__") and get_tags(model).target_tags.multi_output


def _is_list(probabilities: UserModel) -> bool:
    return isinstance(probabilities, list | tuple) and np.ndim(probabilities[0]) == 2


def _numbers(found: np.ndarray) -> np.ndarray:
    found = np.where(pd.isna(found), np.nan, found).astype(float)
    if count := np.count_nonzero(~np.isfinite(found)):
        raise ValueError(f"the model gave {count} missing or infinite predictions")
    return found


def squeeze(values: np.ndarray) -> np.ndarray:
    """A single column as a vector."""
    return values[:, 0] if values.shape[1:] == (1,) else values


def classifies(model: UserModel) -> bool:
    """Whether scikit-learn would call this a classifier."""
    return (
        is_classifier(model) if hasattr(model, "__sklearn_tags__") else hasattr(model, "classes_")
    )


def are_probabilities(outputs: np.ndarray) -> bool:
    """Whether these columns could be one class's probabilities, or every class's."""
    whole = outputs.shape[1] == 1 or np.allclose(outputs.sum(axis=1), 1, atol=1e-3)
    return bool(whole and np.all((outputs >= -1e-6) & (outputs <= 1 + 1e-6)))
