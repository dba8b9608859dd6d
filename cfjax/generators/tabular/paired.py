"""A regression of how rows change between two groups, learned from true counterfactual pairs.

Each pair teaches twice, once from each side. The change is linear in the row, with a term that is
the same from both sides and a term that flips; and it scales with how far the row shows its group.
A narrow table gets smooth nonlinear terms too. Each kind of term has its own ridge penalty, chosen
by leaving out one pair at a time.
"""

import dataclasses
import functools
import itertools
from typing import NamedTuple

import numpy as np
from scipy import linalg, special
from scipy.sparse import csgraph

from cfjax.generators.tabular.axes import SKETCH, Axes, Space, sketch
from cfjax.nn.training import Params
from cfjax.tables import Layout

_FEWEST_PAIRS, _MOST_PAIRS = 3, 3_000  # for two groups
_NARROW, _WAVES = 32, 96
_PRIORS = 1e-4, 0.02, 0.1, 0.5, 3.0, 100.0, 1e4  # the variance of a kind of term, over the noise's


class Link(NamedTuple):
    """The regression between two groups.

    Attributes:
        ends: The groups. The change goes from the first to the second.
        middle: The mean of the pairs' rows.
        dual: Gives a row's score, which rises by 1 on average from the first group to the second.
        strength: The intercept and the slope on that score of how far a row moves.
        waves: The frequencies of the nonlinear terms.
        weights: Of shape (terms, columns).
        noise: A `sketch` of what it misses of held-out pairs.
        size: The number of pairs.
    """

    ends: np.ndarray
    middle: np.ndarray
    dual: np.ndarray
    strength: np.ndarray
    waves: np.ndarray
    weights: np.ndarray
    noise: np.ndarray
    size: np.ndarray

    @classmethod
    def fit(
        cls, rng: np.random.Generator, space: Space, ends: tuple[int, int], pairs: np.ndarray
    ) -> "Link":
        """From rows of shape (2, pairs, columns), in the first group and in the second."""
        _, count, size = pairs.shape
        changes, sides = pairs[1] - pairs[0], np.repeat([-1.0, 1.0], count)
        x, gap, middle = pairs.reshape(-1, size), changes.mean(axis=0), pairs.mean(axis=(0, 1))
        dual = space.discriminant(gap)
        scores, amounts = 2 * sides * ((x - middle) @ dual), np.tile(changes @ dual, 2)
        slope = np.mean((scores - 1) * (amounts - 1)) / (scores.var() + 1e-9) * dual.any()
        waves = rng.normal(size=(len(space.axes), _WAVES * (size <= _NARROW)))
        waves *= rng.choice([0.5, 1, 2], waves.shape[1])
        empty, strength = np.empty(0), np.array([1 - slope, slope])
        link = cls(np.array(ends), middle, dual, strength, waves, empty, empty, np.array(count))
        # Models respond along the axes on which rows vary, so errors count most there.
        seen = (
            changes if size <= _NARROW else changes @ (space.axes.T * space.variances[:-1] ** 0.5)
        )
        weights, missed = _ridge(link._terms(space, x, sides), changes, seen)
        return link._replace(weights=weights.astype(np.float32), noise=sketch(rng, missed))

    def move(
        self, space: Space, x: np.ndarray, source: int, normal: np.ndarray | None
    ) -> np.ndarray:
        """Rows of one of its groups in the other."""
        side = -1.0 if source == self.ends[0] else 1.0
        terms = np.hstack(self._terms(space, x, np.full(len(x), side)), dtype=np.float32)
        moved = x - side * (terms @ self.weights)
        return moved if normal is None else moved + normal @ self.noise

    def _terms(self, space: Space, x: np.ndarray, sides: np.ndarray) -> list[np.ndarray]:
        centred, sides = (x - self.middle).astype(np.float32), sides[:, None]
        scores = 2 * sides * (centred @ self.dual.astype(np.float32))[:, None]
        z = centred @ space.axes.T / space.total**0.5
        strength, phases = self.strength[0] + self.strength[1] * scores, z @ self.waves
        waves = np.hstack([np.sin(phases), np.cos(phases)]) / _WAVES**0.5
        plain = np.hstack([np.ones_like(sides), sides, strength - 1])
        return [plain, strength * z, sides * z, np.hstack([waves, sides * waves])]


def _ridge(
    kinds: list[np.ndarray], changes: np.ndarray, seen: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The weights of the terms, and what they miss of each pair when it is left out.

    The penalties are those with which the least is missed of `seen`, a view of the changes.
    """
    terms, sizes = np.hstack(kinds, dtype=float), [kind.shape[1] for kind in kinds]
    gram, sides, size = terms.T @ terms, terms.reshape(2, len(changes), -1), changes.shape[1]

    def fit(steps: tuple[int, ...], y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        penalties = np.r_[1e-8, 1 / np.take(_PRIORS, steps).repeat(sizes)[1:]]
        inverse = linalg.inv(gram + np.diag(penalties))
        weights = inverse @ (sides.sum(axis=0).T @ y)
        hats = np.einsum("ipt,jpt->pij", sides @ inverse, sides)
        missed = np.linalg.solve(np.eye(2) - hats, (y - sides @ weights).swapaxes(0, 1))
        return weights, missed.reshape(-1, y.shape[1])

    @functools.cache
    def loss(steps: tuple[int, ...]) -> float:
        return float(np.mean(fit(steps, seen)[1] ** 2))

    steps: tuple[int, ...] = 5, 2, 3, 0
    for kind in (1, 2) if size > _NARROW else (1, 2, 3, 0, 1, 2, 3):
        others = ((*steps[:kind], step, *steps[kind + 1 :]) for step in range(len(_PRIORS)))
        steps = min(others, key=loss)
    return fit(steps, changes)


class Links(NamedTuple):
    """Regressions between some groups, through which every group reaches every other.

    Attributes:
        each: The regressions.
        before: For a source and a target, the last group on the way.
    """

    each: tuple[Link, ...]
    before: np.ndarray

    @staticmethod
    def join(groups: np.ndarray, num_groups: int) -> bool:
        """Whether pairs in these groups, of shape (2, pairs), are enough."""
        return csgraph.connected_components(_linked(groups, num_groups), directed=False)[0] == 1

    @classmethod
    def fit(
        cls, rng: np.random.Generator, space: Space, pairs: np.ndarray, groups: np.ndarray
    ) -> "Links":
        """From rows of shape (2, pairs, columns), whose groups `join`."""
        linked, order, each = _linked(groups, groups.max() + 1), groups.argsort(axis=0), []
        ends = np.take_along_axis(groups, order, axis=0)
        for first, second in np.argwhere(linked):
            own = np.flatnonzero((ends[0] == first) & (ends[1] == second))
            own = rng.permutation(own)[:_MOST_PAIRS]
            each.append(Link.fit(rng, space, (first, second), pairs[order[:, own], own]))
        return cls(tuple(each), csgraph.shortest_path(linked, "D", False, True)[1])

    @classmethod
    def restore(cls, arrays: dict) -> "Links":
        """The inverse of `arrays`."""
        return cls(tuple(Link(**link) for link in arrays["each"]), arrays["before"])

    @property
    def arrays(self) -> dict:
        """A tree of them, to save."""
        return {"each": tuple(link._asdict() for link in self.each), "before": self.before}

    @property
    def noise_size(self) -> int:
        """How many standard normal numbers scatter a row."""
        return SKETCH

    def move(
        self, space: Space, x: np.ndarray, pair: tuple[int, int], normal: np.ndarray | None
    ) -> np.ndarray:
        """Rows of one group in another. `normal` scatters them, as held-out pairs were."""
        source, target = pair
        if (last := self.before[pair]) != source:
            x = self.move(space, x, (source, last), normal)
        (link,) = (link for link in self.each if {*link.ends} == {last, target})
        return link.move(space, x, last, normal)

    def redrawn(self, rng: np.random.Generator, size: float) -> "Links":
        """With the mean changes that other pairs might have given, and `size` times their error."""

        def redraw(link: Link) -> Link:
            weights = link.weights.copy()
            weights[0] += size * rng.normal(size=SKETCH) @ link.noise / link.size**0.5
            return link._replace(weights=weights)

        return self._replace(each=tuple(map(redraw, self.each)))


def _linked(groups: np.ndarray, num_groups: int) -> np.ndarray:
    counts = np.zeros((num_groups, num_groups), int)
    np.add.at(counts, tuple(np.sort(groups, axis=0)), 1)
    return np.triu(counts >= _FEWEST_PAIRS, 1)


def move_rows(
    mover: Axes | Links,
    space: Space,
    x: np.ndarray,
    groups: tuple[np.ndarray, np.ndarray],
    normal: np.ndarray | None = None,
) -> np.ndarray:
    """Rows that each go from one of the first `groups` to one of the second."""
    moved, (a, to) = x.copy(), groups
    for source, target in itertools.product(np.unique(a), np.unique(to)):
        if source != target and (own := (a == source) & (to == target)).any():
            noise = None if normal is None else normal[own]
            moved[own] = mover.move(space, x[own], (source, target), noise)
    return moved


@dataclasses.dataclass(frozen=True)
class Paired:
    """A stage that moves a table's smooth columns by such regressions.

    Attributes:
        layout, num_groups: As for a `Generator`.
        scatters: Whether rows get what the regressions missed of held-out pairs, at random.
    """

    layout: Layout
    num_groups: int
    scatters: bool = False

    @property
    def noise_size(self) -> int:
        return SKETCH * self.scatters

    def fit(
        self, seed: int, x: np.ndarray, a: np.ndarray, pairs: np.ndarray, groups: np.ndarray
    ) -> Params:
        """The parameters, from a table's rows and from pairs, all in the layout."""
        rng = np.random.default_rng(seed)
        space = Axes.fit(rng, x, a, x[:, :0])[1]
        return {"space": space._asdict(), "links": Links.fit(rng, space, pairs, groups).arrays}

    def move(
        self, params: Params, x: np.ndarray, a: np.ndarray, to: np.ndarray, noise: np.ndarray
    ) -> np.ndarray:
        """The rows in the groups `to`."""
        normal = special.ndtri(noise) if self.scatters else None
        links, space = Links.restore(params["links"]), Space(**params["space"])
        return np.where(self.layout.affected, move_rows(links, space, x, (a, to), normal), x)

    def codes(self, params: Params, x: np.ndarray, a: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Each row's mean over the groups."""
        targets = (np.full_like(a, group) for group in range(self.num_groups))
        return np.mean([self.move(params, x, a, to, noise) for to in targets], axis=0)

    def redrawn(self, params: Params, rng: np.random.Generator, size: float) -> Params:
        """See `Links.redrawn`."""
        return params | {"links": Links.restore(params["links"]).redrawn(rng, size).arrays}
