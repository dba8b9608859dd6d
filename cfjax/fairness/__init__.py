"""Counterfactually fair predictors, their metrics, and the benchmark that compares them."""

from cfjax.fairness.comparison import benchmark
from cfjax.fairness.methods import cda, cfe, cfr, dummy, erm, mix, pcf, pcf_crm
from cfjax.fairness.metrics import Metric, counterfactual_error, error, total_effect
from cfjax.fairness.predictors import MLP, Linear, Logistic, Predictor, Ridge

__all__ = [
    "MLP",
    "Linear",
    "Logistic",
    "Metric",
    "Predictor",
    "Ridge",
    "benchmark",
    "cda",
    "cfe",
    "cfr",
    "counterfactual_error",
    "dummy",
    "erm",
    "error",
    "mix",
    "pcf",
    "pcf_crm",
    "total_effect",
]
