"""All of a proxy but its weights."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence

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

    def sizes(self, names: Sequence[str]) -> list[int]:
        """How many levels each of some discrete variables has."""
        return [len(self[name].numbers) for name in names]  # type: ignore[arg-type]

    def family(self, names: Collection[str]) -> list[str]:
        """Some variables and their parents, causes first."""
        found = {*names, *(parent for name in names for parent in self.graph.parents(name))}
        return [name for name in self.graph.variables if name in found]

    def blanket(self, name: str) -> list[str]:
        """The earlier variables that its law depends on, given the rest (Tian and Pearl, 2002)."""
        graph = self.graph
        if not self.hidden([name]).size:
            return graph.parents(name)
        earlier = graph.subgraph(graph.variables[: graph.variables.index(name) + 1])
        return self.family(next(names for names in earlier.districts if name in names))[:-1]

    def inputs(self, name: str, causes: Sequence[jax.Array]) -> jax.Array:
        """What one unit's network sees, given its parents' states and then its hidden causes."""
        parents = self.graph.parents(name)
        seen = [self[parent].features(x) for parent, x in zip(parents, causes, strict=False)]
        return jnp.concatenate([*seen, jnp.array(causes[len(parents) :], float)])
