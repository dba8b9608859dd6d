"""The repair that reaches a stated total effect."""

from cfjax.fairness.repairing.estimator import Repair

__all__ = ["Repair"]
