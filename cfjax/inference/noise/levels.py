"""A proposal that gives all the levels of a discrete coordinate one chance, however rare some are.

Each of some coordinates takes an even level with probability `share`, and otherwise keeps its law.
"""

from collections.abc import Sequence

import numpy as np

from cfjax import _arrays
from cfjax._arrays import Array, xp
from cfjax.inference.noise import normal
from cfjax.inference.noise.marginals import Discrete
from cfjax.inference.noise.space import Space


def _laws(space: Space, coordinates: Sequence[int]) -> list[tuple[int, Discrete]]:
    laws = ((i, space.marginal(c)) for i, c in enumerate(coordinates) if space.is_discrete(c))
    return list(laws)  # type: ignore[arg-type]


def sample(space: Space, coordinates: Sequence[int], key: Array, share: Array) -> Array:
    """Standard normals for the coordinates, with a row for each entry of `share`."""
    columns = list(_arrays.normal(key, (len(coordinates), len(share))))
    choosers = _arrays.uniform(_arrays.fork(key, 0), (len(coordinates), len(share))) / share
    for place, law in _laws(space, coordinates):
        ranks = xp.cumsum(law.log_masses > -np.inf)
        level = xp.searchsorted(ranks, xp.minimum(choosers[place] * ranks[-1] // 1 + 1, ranks[-1]))
        edge = xp.where(level > 0, law.edges[level - 1], -np.inf)
        even = normal.advance(edge, law.log_masses[level] + normal.log_cdf(columns[place]))
        columns[place] = xp.where(choosers[place] < 1, even, columns[place])
    return xp.stack(columns, axis=1)


def log_ratios(space: Space, coordinates: Sequence[int], normals: Array, share: Array) -> Array:
    """The log of prior over proposal."""
    found = xp.zeros(len(normals))
    for place, law in _laws(space, coordinates):
        log_masses = law.log_masses[xp.searchsorted(law.edges, normals[:, place])]
        gains = xp.log(share / (law.log_masses > -np.inf).sum()) - log_masses
        found -= xp.logaddexp(xp.log1p(-share), gains)
    return found
