"""Structural causal models fitted to a table and a graph."""

from cfjax.proxies.fit import fit_scm
from cfjax.proxies.model import Proxy
from cfjax.proxies.partial_id.api import Range, bounds
from cfjax.proxies.rows import counterfactual

__all__ = ["Proxy", "Range", "bounds", "counterfactual", "fit_scm"]
