"""The audit of a trained model, and its report."""

from cfjax.fairness.auditing.explanation import Explanation
from cfjax.fairness.auditing.procedure import audit
from cfjax.fairness.auditing.report import Report

__all__ = ["Explanation", "Report", "audit"]
