"""The responses of a district of discrete variables, and what the data say of their law.

A variable's *response* is its level for every value of its parents (Balke and Pearl, 1994).
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy import sparse

from cfjax.proxies import identification
from cfjax.proxies.design import Design
from cfjax.proxies.fitting import tables
from cfjax.proxies.fitting.tables import Tally
from cfjax.proxies.linear_programs.polytope import Polytope
from cfjax.scm.program import Program

MOST_UNKNOWNS, DRAWS = 40_000, 256


@dataclasses.dataclass(frozen=True)
class District:
    """Variables that share noise.

    Attributes:
        design: The proxy's, over the ancestors of what is asked.
        members: The variables.
        context: The nodes of the parents that they all have, and that are the same in all the
            query's worlds. Each value of these gets its own law, which keeps the responses few.
    """

    design: Design
    members: list[str]
    context: dict[str, int]

    def varying(self, name: str) -> list[str]:
        return [parent for parent in self.design.graph.parents(name) if parent not in self.context]

    @property
    def outside(self) -> list[str]:
        """The parents that are not members, the context first."""
        parents = (parent for name in self.members for parent in self.design.graph.parents(name))
        return [p for p in dict.fromkeys([*self.context, *parents]) if p not in self.members]

    @property
    def counts(self) -> list[int]:
        """How many responses each member has. The exponent is capped where they are too many."""
        cases = (math.prod(self.design.sizes(self.varying(name))) for name in self.members)
        return [
            k ** min(n, 64) for k, n in zip(self.design.sizes(self.members), cases, strict=True)
        ]

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of contexts and of joint responses."""
        return math.prod(self.design.sizes(list(self.context))), math.prod(self.counts)

    def place(self, names: list[str], levels: Mapping[str, np.ndarray]) -> np.ndarray:
        """One index for the levels of several variables."""
        if not names:
            return np.zeros((), int)
        return np.ravel_multi_index([levels[name] for name in names], self.design.sizes(names))

    def respond(self, name: str, joint: np.ndarray, levels: Mapping[str, np.ndarray]) -> np.ndarray:
        """A member's level, which is a digit of its own response."""
        own = np.unravel_index(joint, self.counts)[self.members.index(name)]
        (base,) = self.design.sizes([name])
        return own // base ** self.place(self.varying(name), levels) % base

    def polytope(self, tally: Tally, rng: np.random.Generator) -> Polytope:
        """The laws of the responses that give the counts, wherever those have rows.

        With its outside parents forced, the district's law is the product of each member's given
        its blanket (Tian and Pearl, 2002). So is that of its first few members.
        """
        design, (contexts, count) = self.design, self.shape
        names = design.family(self.members)
        apart = tuple(at for at, name in enumerate(tally.names, 1) if name not in names)
        tally = Tally(tuple(names), tally.counts.sum(apart), tally.squares[None].sum(apart)[0])
        drawn = tally.draws(rng, DRAWS, 1 / tables.cells(design, self.members))
        counts = np.concatenate([tally.counts.mean(axis=0)[None], drawn])
        joint, outside = np.arange(count), self.outside
        cases = np.indices(design.sizes(outside)).reshape(len(outside), -1 if outside else 1)
        levels = dict(zip(outside, cases[..., None], strict=True))
        unknowns = self.place(list(self.context), levels) * count + joint
        product, blocks, chances = np.ones(()), [], []
        for upto, name in enumerate(self.members, 1):
            kept = (*design.blanket(name), name)
            own = counts.sum(
                tuple(at for at, x in enumerate(names, 1) if x not in kept), keepdims=True
            )
            with np.errstate(invalid="ignore"):  # NaN where no row has the blanket's values
                shares = own / own.sum(1 + names.index(name), keepdims=True)
            product = np.where(product == 0, 0, product * shares)
            levels[name] = self.respond(name, joint, levels)
            # One row for each cell of what the first members' law is over.
            over = design.family(self.members[:upto])
            rows, columns = np.broadcast_arrays(self.place(over, levels), unknowns)
            pairs = np.unique(rows.ravel() * (contexts * count) + columns.ravel())
            shape = math.prod(design.sizes(over)), contexts * count
            blocks.append(
                sparse.csr_array((np.ones(len(pairs)), np.divmod(pairs, shape[1])), shape)
            )
            sizes = [
                size if x in over else 1 for x, size in zip(names, counts.shape[1:], strict=True)
            ]
            chances.append(np.broadcast_to(product, (len(counts), *sizes)).reshape(len(counts), -1))
        found = np.hstack(chances)
        known = np.flatnonzero(~np.isnan(found[0]))
        totals = sparse.kron(sparse.eye_array(contexts), np.ones((1, count)), "csr")
        matrix = sparse.vstack(blocks, "csr")[known]
        return Polytope(totals, matrix, found[0, known], found[1:, known] - found[0, known])


def of(design: Design, program: Program, roots: Sequence[int]) -> list[District] | None:
    """The districts that some nodes use, if they are discrete and have few enough responses."""
    uses, found = identification.copies(program, roots), []
    graph = design.graph.subgraph(design.graph.ancestry(uses))
    design = dataclasses.replace(
        design, graph=graph, variables=tuple(design[x] for x in graph.variables)
    )
    for members in (names for names in graph.districts if uses.keys() & set(names)):
        nodes = [node for name in members for node in uses.get(name, ())]
        inputs = [identification.parent_nodes(graph, program, node) for node in nodes]
        context = {
            parent: node
            for parent, node in inputs[0].items()
            if all(parent in graph.parents(name) for name in members)
            and all(each[parent] == node for each in inputs)
            and set(nodes).isdisjoint(program.ancestors([node]))
        }
        found.append(district := District(design, members, context))
        if tables.cells(design, design.family(members)) > tables.MOST_CELLS:
            return None
        if math.prod(district.shape) > MOST_UNKNOWNS:
            return None
    return found
