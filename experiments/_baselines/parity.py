"""Methods that make the groups' predictions alike, and say nothing of any individual."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.pipeline import Pipeline

Predictor = Callable[[pd.DataFrame], np.ndarray]


def quantiles(predict: Predictor, frame: pd.DataFrame) -> Predictor:
    """Gives each row the mean, over the groups, of their scores at its own rank in its group."""
    groups = pd.Series(predict(frame), frame.index).groupby(frame["group"])
    known = {group: np.sort(scores) for group, scores in groups}

    def matched(rows: pd.DataFrame) -> np.ndarray:
        scores, ranks = predict(rows), np.empty(len(rows))
        for group, own in known.items():
            here = scores[chosen := (rows["group"] == group).to_numpy()]
            ranks[chosen] = (
                (own.searchsorted(here) + own.searchsorted(here, "right")) / 2 / len(own)
            )
        each = [np.quantile(own, ranks) for own in known.values()]
        return np.average(each, axis=0, weights=[*map(len, known.values())])

    return matched


def fairlearn(model: Pipeline, frame: pd.DataFrame, y: np.ndarray) -> dict[str, Predictor]:
    """Fairlearn's two methods for demographic parity, as each row's chance of the decision 1.

    Both draw their decisions at random. By the chances, a person keeps their luck in every group.
    """
    from fairlearn.postprocessing import ThresholdOptimizer
    from fairlearn.reductions import DemographicParity, ExponentiatedGradient

    encode, groups = model[:-1].transform, frame["group"]
    reduction = ExponentiatedGradient(clone(model[-1]), DemographicParity(), max_iter=20)
    reduction.fit(encode(frame), y, sensitive_features=groups)
    optimiser = ThresholdOptimizer(estimator=model, prefit=True, predict_method="predict_proba")
    optimiser.fit(frame, y, sensitive_features=groups)
    return {
        "reduction": lambda rows: reduction._pmf_predict(encode(rows))[:, 1],
        "thresholds": lambda rows: optimiser._pmf_predict(rows, sensitive_features=rows["group"])[
            :, 1
        ],
    }
