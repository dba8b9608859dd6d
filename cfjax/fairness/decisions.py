"""How a classifier turns probabilities into decisions, in a form that can be averaged."""

import inspect
import numbers
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline

UserModel = Any  # an estimator, or a function of a table

_LEAD, _DECIMALS = 1e-9, 12  # a decision's least lead, and the precision at which merits tie
_MANY_ROWS, _MOST_ROWS = 500, 20_000


class Rule(NamedTuple):
    """Decides for the label with the greatest merit, `probabilities @ utilities`.

    That covers the likeliest class, a threshold, and a matrix of costs. Merits are linear, so the
    decision on a mean of merits is the rule's decision on the mean probabilities.

    Attributes:
        labels: The classes, and then any other decision that the model makes, such as to abstain.
        utilities: Of shape (classes, labels).
        is_whole: Whether it gave every one of many decisions, so that the model need not be asked.
    """

    labels: np.ndarray
    utilities: np.ndarray
    is_whole: bool = False

    @classmethod
    def likeliest(cls, classes: np.ndarray) -> "Rule":
        """Decides for the likeliest class."""
        return cls(classes, np.eye(len(classes)))

    @classmethod
    def at(cls, classes: np.ndarray, threshold: float, positive: int) -> "Rule":
        """Decides for one of two classes when its probability reaches a threshold."""
        cut = threshold - _LEAD
        return cls(classes, _threshold(cut if positive else 1 - cut))

    @classmethod
    def of(
        cls, model: UserModel, classes: np.ndarray, probabilities: np.ndarray, decisions: np.ndarray
    ) -> "Rule":
        """A stated threshold or the likeliest class, if it explains the decisions; else a fit."""
        others = pd.unique(decisions[places(decisions, classes) < 0])
        labels = np.array([*classes, *others], object) if len(others) else classes
        chosen = places(decisions, labels)
        usual = np.eye(len(classes), len(labels))
        binary = len(labels) == len(classes) == 2

        def misses(utilities: np.ndarray) -> int:
            merits = probabilities @ utilities
            return int(np.sum(merits[np.arange(len(chosen)), chosen] < merits.max(axis=1) - 1e-7))

        tried = [*map(_threshold, _stated_cuts(model, classes) if binary else ()), usual]
        is_whole = len(chosen) >= _MANY_ROWS and not all(map(misses, tried))
        if all(map(misses, tried)):
            tried.append(
                _threshold(_best_cut(probabilities[:, 1], chosen))
                if binary
                else _best_utilities(probabilities, chosen, len(labels))
            )
        return cls(labels, min(tried, key=misses), is_whole)

    def settles(self, probabilities: np.ndarray) -> bool:
        """Whether it gives the model's decision in each of these rows. It cannot at a tie."""
        merits = np.sort(probabilities @ self.utilities)
        return self.is_whole and bool(np.all(np.diff(merits[:, -2:]) > 1e-6))

    def merits(self, probabilities: np.ndarray, decisions: np.ndarray) -> np.ndarray:
        """Each label's merit. Where the model decides otherwise, its own label is put just ahead.

        So one row's merits always give the model's decision, whatever that rests on.
        """
        merits, own = probabilities @ self.utilities, votes(decisions, self.labels)
        best_other = np.where(own, -np.inf, merits).max(axis=1)
        merits[own] = np.maximum(merits[own], best_other + _LEAD)
        return merits

    def decide(self, merits: np.ndarray) -> np.ndarray:
        """The labels. A tie goes to the first, so that the order of a sum cannot break it."""
        return self.labels[merits.round(_DECIMALS).argmax(axis=1)]


def places(found: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each label's place among `labels`, or -1. As in Python, True is 1 and 1.0."""
    known = {label: place for place, label in enumerate(labels.tolist())}
    codes, distinct = pd.factorize(found)
    return np.array([*(known.get(label, -1) for label in distinct.tolist()), -1])[codes]


def votes(decisions: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A mask of each decision among the labels."""
    chosen = places(decisions, labels)
    if (chosen < 0).any():
        raise ValueError(
            f"the model gave the label {decisions[chosen < 0].tolist()[0]!r}, which it never "
            "gave in fit; use a model that gives probabilities, and lists its labels in classes_"
        )
    return chosen[:, None] == np.arange(len(labels))


def layers(model: UserModel) -> Iterator[UserModel]:
    """A model, and in turn what it wraps: a pipeline's last step, a search's best, and so on."""
    seen: set[int] = set()
    while model is not None and id(model) not in seen:
        yield model
        seen.add(id(model))
        names = "__self__", "best_estimator_", "estimator_", "estimator", "model"
        inner = (getattr(model, name, None) for name in names)
        if isinstance(model, Pipeline):
            model = model[-1]
        else:
            model = next((x for x in inner if hasattr(x, "predict") or inspect.ismethod(x)), None)


def _threshold(cut: float) -> np.ndarray:
    """The utilities that decide for the second of two classes when its probability passes `cut`."""
    return np.array([[cut, 0], [0, 1 - cut]])


def _stated_cuts(model: UserModel, classes: np.ndarray) -> Iterator[float]:
    """Thresholds as scikit-learn names them. Few distinct probabilities would not reveal one."""
    for layer in layers(model):
        for name in ("best_threshold_", "threshold_", "threshold"):
            if isinstance(cut := getattr(layer, name, None), numbers.Real):
                flipped = getattr(layer, "pos_label", None) == classes[0]
                yield 1 - float(cut) if flipped else float(cut)


def _best_cut(probabilities: np.ndarray, chosen: np.ndarray) -> float:
    """The roundest number among the cuts that explain the most decisions."""
    values, which = np.unique(probabilities, return_inverse=True)
    misses = np.r_[0, np.cumsum(np.bincount(which, 2 * chosen - 1))]
    low, high = np.r_[0, values, 1][misses.argmin() :][:2]
    middle = float(low + high) / 2
    return next((cut for k in range(1, 8) if low < (cut := round(middle, k)) < high), middle)


def _best_utilities(probabilities: np.ndarray, chosen: np.ndarray, labels: int) -> np.ndarray:
    """A linear classifier of the decisions. Labels that were never chosen come last."""
    probabilities, chosen = (x[:: 1 + len(x) // _MOST_ROWS] for x in (probabilities, chosen))
    corners, seen = np.eye(probabilities.shape[1]), np.unique(chosen)
    scores = np.ones((len(corners), 1))
    if len(seen) > 1:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model = LogisticRegression(C=1e8, tol=1e-8, max_iter=500).fit(probabilities, chosen)
        scores = model.decision_function(corners)
        scores = np.column_stack([-scores, scores]) if scores.ndim == 1 else scores
    utilities = np.full((len(corners), labels), -2.0)
    utilities[:, seen] = scores / (abs(scores).max() or 1)
    return utilities
