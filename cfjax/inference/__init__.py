"""Counterfactual probabilities, expectations and effects, with their errors."""

from cfjax.inference.api import expectation, probability
from cfjax.inference.statistics.estimate import Estimate

__all__ = ["Estimate", "expectation", "probability"]
