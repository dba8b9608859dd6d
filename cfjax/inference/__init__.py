"""Counterfactual probabilities, expectations and effects, with their errors."""

from cfjax.inference.answer import expectation, probability
from cfjax.inference.estimate import Estimate

__all__ = ["Estimate", "expectation", "probability"]
