"""Structural causal models, and the questions that can be put to them."""

from cfjax.scm.benchmarks import BENCHMARKS, benchmark
from cfjax.scm.bif import from_bif
from cfjax.scm.boxes import Box
from cfjax.scm.conversion import from_numpyro
from cfjax.scm.counts import binomial, poisson
from cfjax.scm.cpt import CPT
from cfjax.scm.graph import Graph
from cfjax.scm.model import SCM
from cfjax.scm.process import Process
from cfjax.scm.query import Event, Quantity, Var

__all__ = [
    "BENCHMARKS",
    "CPT",
    "SCM",
    "Box",
    "Event",
    "Graph",
    "Process",
    "Quantity",
    "Var",
    "benchmark",
    "binomial",
    "from_bif",
    "from_numpyro",
    "poisson",
]
