"""Structural causal models fitted to a table and a graph."""

from cfjax.proxies.fit import fit_scm
from cfjax.proxies.model import Proxy

__all__ = ["Proxy", "fit_scm"]
