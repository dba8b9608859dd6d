"""Real tables, and simulations whose true counterfactuals are known."""

from cfjax.datasets.ild import ild_benchmark
from cfjax.datasets.published import paper_generator
from cfjax.datasets.real import adult, law
from cfjax.datasets.semisynthetic import adult_sim, law_sim
from cfjax.datasets.simulation import Simulation
from cfjax.datasets.toy import toy, toy_predictor

__all__ = [
    "Simulation",
    "adult",
    "adult_sim",
    "ild_benchmark",
    "law",
    "law_sim",
    "paper_generator",
    "toy",
    "toy_predictor",
]
