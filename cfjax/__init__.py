"""Counterfactuals and counterfactual fairness in JAX.

The public names are those listed here, and in the `__all__` of the packages listed here.
"""

import importlib
from typing import TYPE_CHECKING

from cfjax._version import __version__ as __version__

if TYPE_CHECKING:
    from cfjax import datasets, effects, exom, fairness, generators, nn, proxies, scm, tables
    from cfjax._devices import sharded
    from cfjax.exom import fit_proposal
    from cfjax.fairness.auditing import Explanation, Report, audit
    from cfjax.fairness.estimators import CDA, CFE, CFR, PCF
    from cfjax.fairness.repairing import Repair
    from cfjax.generators.tabular.estimator import CounterfactualGenerator
    from cfjax.inference import Estimate, expectation, probability
    from cfjax.inference.distributions import quantile
    from cfjax.io import load, save
    from cfjax.proxies import bounds, counterfactual, fit_scm
    from cfjax.scm import CPT, SCM, Process, Var, from_bif, from_numpyro
    from cfjax.tables.metered import Metered

# Each name is imported at its first use, so that a query loads no pandas, scikit-learn or Flax.
_HOMES = {
    "_devices": ["sharded"],
    "exom": ["fit_proposal"],
    "fairness.auditing": ["Explanation", "Report", "audit"],
    "fairness.estimators": ["CDA", "CFE", "CFR", "PCF"],
    "fairness.repairing": ["Repair"],
    "generators.tabular.estimator": ["CounterfactualGenerator"],
    "inference": ["Estimate", "expectation", "probability"],
    "inference.distributions": ["quantile"],
    "io": ["load", "save"],
    "proxies": ["bounds", "counterfactual", "fit_scm"],
    "scm": ["CPT", "SCM", "Process", "Var", "from_bif", "from_numpyro"],
    "tables.metered": ["Metered"],
}

__all__ = [
    "CDA",
    "CFE",
    "CFR",
    "CPT",
    "PCF",
    "SCM",
    "CounterfactualGenerator",
    "Estimate",
    "Explanation",
    "Metered",
    "Process",
    "Repair",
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
    "from_bif",
    "from_numpyro",
    "generators",
    "load",
    "nn",
    "probability",
    "proxies",
    "quantile",
    "save",
    "scm",
    "sharded",
    "tables",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"cfjax.{home}"), name)
        if name in __all__ or name in _HOMES:
            return importlib.import_module(f"cfjax.{name}")
        raise AttributeError(f"module 'cfjax' has no attribute {name!r}")
