"""Generators of counterfactual rows: what each row would have been in another group."""

from cfjax.generators.base import Generator
from cfjax.generators.cvae import CVAE
from cfjax.generators.dcevae import DCEVAE
from cfjax.generators.ild_flow import ILDFlow
from cfjax.generators.ild_vae import ILDVAE
from cfjax.generators.operations import (
    Counterfactuals,
    abduct,
    counterfactuals,
    fit,
    generate,
)
from cfjax.generators.registry import make
from cfjax.generators.shift import Shift
from cfjax.generators.transport import Transport
from cfjax.generators.triangular import TriangularFlow

__all__ = [
    "CVAE",
    "DCEVAE",
    "ILDVAE",
    "Counterfactuals",
    "Generator",
    "ILDFlow",
    "Shift",
    "Transport",
    "TriangularFlow",
    "abduct",
    "counterfactuals",
    "fit",
    "generate",
    "make",
]
