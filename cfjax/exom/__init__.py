"""Learned proposals: ours, and Exogenous Matching as it was published."""

from cfjax.exom.amortized.fit import fit_proposal
from cfjax.exom.paper.fit import fit_published
from cfjax.exom.processes import Bernoulli, Effect, sample_boxes
from cfjax.inference.api import estimate_boxes
from cfjax.inference.estimators.learned import Draws, Proposal

__all__ = [
    "Bernoulli",
    "Draws",
    "Effect",
    "Proposal",
    "estimate_boxes",
    "fit_proposal",
    "fit_published",
    "sample_boxes",
]
