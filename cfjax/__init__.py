"""Counterfactuals and counterfactual fairness in JAX.

The public names are those listed here, and in the `__all__` of the packages listed here.
"""

from cfjax import datasets, effects, exom, fairness, generators, nn, proxies, scm, tables
from cfjax._devices import sharded
from cfjax.exom import fit_proposal
from cfjax.fairness.auditing import Report, audit
from cfjax.fairness.estimators import CDA, CFE, CFR, PCF
from cfjax.generators.tabular.estimator import CounterfactualGenerator
from cfjax.inference import Estimate, expectation, probability
from cfjax.io import load, save
from cfjax.proxies import bounds, counterfactual, fit_scm
from cfjax.scm import SCM, Var, from_numpyro

__all__ = [
    "CDA",
    "CFE",
    "CFR",
    "PCF",
    "SCM",
    "CounterfactualGenerator",
    "Estimate",
    "Report",
    "Var",
    "audit",
    "bounds",
    "counterfactual",
    "datasets",
    "effects",
    "exom",
    "expectation",
    "fairness",
    "fit_proposal",
    "fit_scm",
    "from_numpyro",
    "generators",
    "load",
    "nn",
    "probability",
    "proxies",
    "save",
    "scm",
    "sharded",
    "tables",
]
__version__ = "0.1.0"
