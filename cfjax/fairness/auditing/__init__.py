"""The audit of a trained model, and its report."""

from cfjax.fairness.auditing.procedure import audit
from cfjax.fairness.auditing.report import Report

__all__ = ["Report", "audit"]
