"""Counterfactuals and counterfactual fairness in JAX.

The public names are those listed here, and in the `__all__` of the packages listed here.
"""

from cfjax import datasets, effects, fairness, generators, nn, scm, tables
from cfjax.inference import Estimate, expectation, probability
from cfjax.scm import SCM, Var

__all__ = [
    "SCM",
    "Estimate",
    "Var",
    "datasets",
    "effects",
    "expectation",
    "fairness",
    "generators",
    "nn",
    "probability",
    "scm",
    "tables",
]
__version__ = "0.1.0"
