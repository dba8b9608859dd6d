"""The labels and the weights that go with a table's rows."""

import inspect

import numpy as np
import pandas as pd
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from cfjax.fairness import metrics
from cfjax.fairness.decisions import places
from cfjax.fairness.models import Output, Outputs
from cfjax.tables import frames
from cfjax.tables.frames import TableLike

_FEWEST_DRAWS, _FEWEST_SURVEYED = 2000, 500


def truths(model: Outputs, y: np.ndarray, positive: object = None) -> list[np.ndarray]:
    """Each output's true labels, as `error` takes them. 1 may stand for a `positive` class."""
    columns = y.reshape(len(y), -1).T
    if len(columns) != len(model.parts):
        wanted = "one label" if len(model.parts) == 1 else f"{len(model.parts)} labels"
        raise ValueError(f"y must be {wanted} for each row, as the model gives; got {y.shape}")
    return [_truth(part, own, positive) for part, own in zip(model.parts, columns, strict=True)]


def _truth(part: Output, y: np.ndarray, positive: object) -> np.ndarray:
    """The labels as floats, as a classifier's objects, or as places among bare probabilities."""
    if part.is_number:
        numbers = pd.to_numeric(y, errors="coerce").astype(float)
        if not np.isfinite(numbers).all():
            raise ValueError(
                f"the model gives numbers, but y holds {y[~np.isfinite(numbers)].tolist()[0]!r}"
            )
        return numbers
    if part.rule is None:
        if len(classes := np.unique(y)) != part.size:
            raise ValueError(
                f"the model gives {part.size} probabilities, but y has {len(classes)} labels"
            )
        return places(y, classes)
    labels = part.rule.labels
    if (unknown := places(y, labels) < 0).any():
        bits, (place,) = places(y, np.arange(2)), places(np.array([positive], object), labels)
        if len(labels) == 2 and place >= 0 and bits.min() >= 0:
            return labels[np.where(bits, place, 1 - place)].astype(object)
        raise ValueError(
            f"y holds {y[unknown].tolist()[0]!r}, but the model's classes are {labels.tolist()}"
            + ". An audit also takes a y of 1 where the decision should be `positive`, and else 0"
            * (len(labels) == 2)
        )
    return y.astype(object)


def error(predictions: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The RMSE if the truth is floats, or else the share of wrong decisions; and its stderr."""
    if truth.dtype == float:
        return np.array(metrics.rmse(predictions, truth, weights))
    decisions = predictions.argmax(axis=1) if predictions.ndim == 2 else predictions
    return np.array(metrics.mean(1.0 * (decisions.astype(object) != truth), weights))


def weights_of(table: TableLike, sample_weight: object) -> np.ndarray | None:
    """Each row's weight, if there are any."""
    if sample_weight is None:
        return None
    weights = frames.align(table, sample_weight, "sample_weight")
    return frames.check_weights(weights, len(weights))


def counted(weights: np.ndarray | None, rows: int) -> tuple[np.ndarray, np.ndarray | None]:
    """The positions of the rows that count, each as often as it does, and any weights left."""
    if weights is None:
        return np.arange(rows), None
    if frames.are_counts(weights):
        return frames.repeats(weights), None
    if rows < _FEWEST_SURVEYED and np.all(weights % 1 == 0):
        raise ValueError(
            f"{rows} rows have whole weights that sum to {weights.sum():,.0f}. If they count "
            "people, scale and round them to sum to 200,000 or less; if they are a survey's, "
            "divide them by their mean"
        )
    kept = weights[positions := np.flatnonzero(weights)]
    return positions, kept / kept.mean()


def copies(weights: np.ndarray, estimator: BaseEstimator) -> tuple[np.ndarray, np.ndarray | None]:
    """The positions of the rows to train on, and the weights that those still need.

    Whole weights repeat their rows, since each copy of a row draws its own counterfactual. Other
    weights go to the estimator if it takes them, and only heavy rows are copied.
    """
    if frames.are_counts(weights) or not weight_arguments(estimator):
        return frames.repeats(weights), None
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
