"""How an individual's discrete cell carries over when its chances change from `p` to `q`.

No data tell these apart: each gives rows that are distributed as `q` says. The chances are of shape
(levels, draws), `own` is each draw's level, and the noise is uniform.
"""

import numpy as np

from cfjax.tables.rules import draw


def flag(p: np.ndarray, q: np.ndarray, own: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """It flips only towards the level that grows likelier."""
    return own ^ (noise * _at(p, own) > _at(q, own))


def gumbel(p: np.ndarray, q: np.ndarray, own: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Gumbel-max, as a race of exponential clocks in which the row's own level came first."""
    first = _at(times := -np.log(noise), own)
    times[own, np.arange(len(own))] = 0
    return ((p * first + times) / q).argmin(axis=0)


def ordered(p: np.ndarray, q: np.ndarray, own: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """It keeps its rank, with the levels in their order."""
    return draw(q.T, (_at(p.cumsum(axis=0), own) - noise * _at(p, own)) / p.sum(axis=0))


def hurdle(p: np.ndarray, q: np.ndarray, own: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Whether it is above the lowest step is a flag. How far above keeps a rank of its own."""
    above, other = 1 * (own > 0), noise * 997 % 1  # the later digits serve as a second number
    passes = flag(np.array([p[0], 1 - p[0]]), np.array([q[0], 1 - q[0]]), above, noise)
    kept = ordered(p[1:] + 1e-300, q[1:], np.maximum(own - 1, 0), other)
    return passes * (1 + np.where(above, kept, draw(q[1:].T, other)))


def _at(values: np.ndarray, own: np.ndarray) -> np.ndarray:
    return values[own, np.arange(len(own))]
