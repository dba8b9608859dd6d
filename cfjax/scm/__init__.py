"""Structural causal models, and the questions that can be put to them."""

from cfjax.scm.benchmarks import BENCHMARKS, benchmark
from cfjax.scm.boxes import Box
from cfjax.scm.conversion import from_numpyro
from cfjax.scm.graph import Graph
from cfjax.scm.model import SCM
from cfjax.scm.query import Event, Quantity, Var

__all__ = [
    "BENCHMARKS",
    "SCM",
    "Box",
    "Event",
    "Graph",
    "Quantity",
    "Var",
    "benchmark",
    "from_numpyro",
]
