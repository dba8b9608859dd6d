"""All of a proxy but its weights."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from cfjax.proxies.variables import Variable
from cfjax.scm import Graph
from cfjax.scm.domains import Domain

States = Mapping[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class Design:
    """A graph, its variables in the same order, and how their mechanisms are trained."""

    graph: Graph
    variables: tuple[Variable, ...]
    method: str

    def __getitem__(self, name: str) -> Variable:
        return self.variables[self.graph.variables.index(name)]

    @functools.cached_property
    def latents(self) -> list[list[str]]:
        """The variables that each hidden cause acts on: a largest set, all confounded."""
        import networkx as nx

        return sorted(map(sorted, nx.find_cliques(nx.Graph(list(self.graph.confounded)))))

    @property
    def domains(self) -> dict[str, Domain]:
        """What the SCM is told of its variables' levels."""
        return {v.name: v.domain for v in self.variables if v.domain}

    def hidden(self, names: Sequence[str]) -> np.ndarray:
        """The places of the hidden causes of some variables."""
        return np.flatnonzero([not set(names).isdisjoint(acts) for acts in self.latents])

    def inputs(self, name: str, states: States, latents: jax.Array) -> jax.Array:
        """What one unit's mechanism sees, given that mechanism's own `latents`."""
        seen = [self[parent].features(states[parent]) for parent in self.graph.parents(name)]
        return jnp.concatenate([*seen, latents])
