"""Counterfactuals and counterfactual fairness in JAX.

The public names are those listed in the `__all__` of `cfjax.datasets`, `cfjax.fairness`,
`cfjax.generators`, `cfjax.nn` and `cfjax.tables`.
"""

from cfjax import datasets, fairness, generators, nn, tables

__all__ = ["datasets", "fairness", "generators", "nn", "tables"]
__version__ = "0.1.0"
