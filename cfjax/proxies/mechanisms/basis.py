"""The terms of a regression: each parent's features, and products of two or three of them."""

import dataclasses
import heapq
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg, ndimage

from cfjax._arrays import Array
from cfjax.nn import monotone
from cfjax.proxies.mechanisms.base import Causes
from cfjax.proxies.variables import Variable

_MOST_WAVES, _FEW_LEVELS = 16, 10
_MOST_TERMS, _ROWS_PER_TERM = 140, 6  # beyond the linear ones
_MOST_WEIGHTS = 3_000  # of all the heads, likewise


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Basis:
    """A feature is a broken line over its parent's knots, and goes on straight beyond them.

    Attributes:
        knots: For each parent, rising numbers.
        heights: For each parent, of shape (features, knots).
        products: Each has three places among the features, of which the first is the constant.
    """

    knots: tuple[Array, ...]
    heights: tuple[Array, ...]
    products: tuple[tuple[int, ...], ...] = dataclasses.field(metadata={"static": True})

    def __call__(self, causes: Causes, shape: tuple[int, ...]) -> np.ndarray:
        """The terms, in the first axis, for rows of that shape."""
        count = 1 + sum(map(len, self.heights))
        terms, start = np.empty((count + len(self.products), *shape)), 1
        terms[0] = 1
        for x, knots, heights in zip(causes, self.knots, self.heights, strict=True):
            own = terms[start : (start := start + len(heights))]
            if len(heights) == len(knots):  # only a category has a feature for each
                own[:] = heights[:, x.astype(int)]
            else:
                at, slopes = monotone.segment(x, knots), np.diff(heights) / np.diff(knots)
                np.multiply(slopes.take(at, axis=1), x - knots[at], out=own)
                own += heights.take(at, axis=1)
        for term, (first, second, third) in zip(terms[count:], self.products, strict=True):
            np.multiply(terms[second], terms[third], out=term)
            if first:
                term *= terms[first]
        return terms

    def features(self, causes: Causes) -> jax.Array:
        """One unit's terms that are not products."""
        parts = zip(causes, self.knots, self.heights, strict=True)
        return jnp.concatenate([jnp.ones(1), *itertools.starmap(_line, parts)])

    def weigh(self, weights: jax.Array, single: jax.Array) -> jax.Array:
        """The weights times all the terms of some `features`, in the form that XLA runs fastest."""
        if not self.products:
            return single @ weights.T
        terms = np.array([*((0, 0, at) for at in range(len(single))), *self.products])
        pairs, which = np.unique(terms[:, :2], axis=0, return_inverse=True)
        places = np.full((len(pairs), len(single)), len(terms))
        places[which, terms[:, 2]] = np.arange(len(terms))
        table = jnp.pad(weights, [(0, 0), (0, 1)])[:, places]
        first, second = (single @ np.eye(len(single))[:, at] for at in pairs.T)
        if len(table) <= 2:
            return jnp.stack([jnp.sum(single @ own.T * first * second) for own in table])
        return jnp.einsum("g,hpg->hp", single, table) @ (first * second)


def _line(x: jax.Array, knots: jax.Array, heights: jax.Array) -> jax.Array:
    """One parent's features."""
    if len(heights) == len(knots):
        return (x == knots) + jnp.diag(heights) - 1
    places, widths = np.arange(len(knots) - 1), jnp.diff(knots)
    ends = np.where(places == 0, -np.inf, 0), jnp.where(places == places[-1], np.inf, widths)
    return heights[:, 0] + jnp.clip(x - knots[:-1], *ends) @ (jnp.diff(heights) / widths).T


class Terms(NamedTuple):
    """A basis, and what a prior needs to know of each term.

    Attributes:
        basis: The functions.
        roughness: Its prior precision, up to a factor for its group.
        groups: One for each set of parents. Group 0 has the constant and the linear terms.
    """

    basis: Basis
    roughness: np.ndarray
    groups: np.ndarray

    @classmethod
    def of(
        cls,
        parents: Sequence[Variable],
        causes: Causes,
        rows: float,
        heads: int = 1,
        is_sharp: bool = False,
    ) -> "Terms":
        """The smoothest terms that so many rows can support. `causes` is a sample of them."""
        budget = int(min(_MOST_TERMS, rows / _ROWS_PER_TERM, _MOST_WEIGHTS / heads))
        waves = min((rows / 2) ** (1 / 3), _MOST_WAVES, 1 + budget / 2 / max(len(parents), 1))
        parts = [_features(v, x, max(int(waves), 1)) for v, x in zip(parents, causes, strict=True)]
        if is_sharp:
            parts = [_sharpened(v, *part) for v, part in zip(parents, parts, strict=True)]
        roughness, groups, own, curved = [1.0], [()], [], 0
        for index, (variable, (_, heights)) in enumerate(zip(parents, parts, strict=True)):
            count, is_label = len(heights), variable.field.scale is None
            costs = np.ones(count) if is_label else np.arange(1.0, count + 1) ** 3
            # A product is likelier to matter if it has a flag in it, or if the parents are few.
            fee = 2 + len(parents) / 4 if is_label else 2.0 + len(parents)
            shares = costs * max(count / 3, 1) if is_label else costs
            own.append((fee, list(enumerate(shares, len(roughness)))))
            is_cubic = is_sharp and variable.numbers is None and bool(variable.powers)
            free = count * (count <= _FEW_LEVELS) if is_label else 1 + 2 * is_cubic
            roughness += costs.tolist()
            groups += [()] * free + [(index,)] * (count - free)  # type: ignore[list-item]
            curved += 0 if is_label else count - 1
        chosen = heapq.nsmallest(max(budget - curved, 0), _products(own, rows / 2))
        names = {group: place for place, group in enumerate(dict.fromkeys(groups))}
        for _, group, _ in chosen:
            names.setdefault(group, len(names))  # type: ignore[arg-type]
        knots, lines = (tuple(part[at] for part in parts) for at in (0, 1))
        return cls(
            Basis(knots, lines, tuple(places for *_, places in chosen)),
            np.array(roughness + [cost for cost, *_ in chosen]),
            np.array([names[group] for group in groups + [group for _, group, _ in chosen]]),  # type: ignore[index]
        )


def _products(
    own: Sequence[tuple[float, list[tuple[int, float]]]], most: float
) -> Iterator[tuple[float, tuple[int, ...], tuple[int, ...]]]:
    """The roughness, the parents and the features of each product that is smooth enough."""
    for size in (2, 3) if len(own) <= 12 else (2,):
        for group in itertools.combinations(range(len(own)), size):
            fees = sorted(own[parent][0] for parent in group)
            partial = [(float(np.prod(fees[:-1]) * len(own) ** (size - 2)), (0,) * (3 - size))]
            for parent in group:
                grown = ((c * x, (*at, i)) for c, at in partial for i, x in own[parent][1])
                partial = heapq.nsmallest(_MOST_TERMS, (x for x in grown if x[0] <= most))
            yield from ((cost, group, places) for cost, places in partial)


def _features(variable: Variable, x: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """A label's centred indicators; or a line, and then ever rougher orthonormal splines."""
    if variable.field.scale is None:
        size = len(variable.field.labels)
        shares = (np.bincount(x.astype(int), minlength=size) + 0.5) / (len(x) + size / 2)
        centred = np.eye(size) - shares[:, None]
        return np.arange(size, dtype=float), centred if size > 2 else 2 * centred[1:]
    knots = np.array(variable.knots) * variable.spread + variable.centre
    apart = np.diff(knots) > np.minimum(2e-6 * abs(knots[1:]), 0.01 * variable.spread)
    knots = knots[np.r_[True, apart]]  # single precision must tell them apart
    states, widths = variable.standardise(knots), np.diff(knots) / variable.spread
    if len(knots) == 2:
        return knots, states[None]
    at = monotone.segment(x, knots)
    share = ((x - knots[at]) / np.diff(knots)[at]).clip(0, 1)
    mass = np.bincount(at, 1 - share, len(knots)) + np.bincount(at + 1, share, len(knots))
    # The splines are those of Demmler and Reinsch. They bend more freely where rows are dense.
    bends = np.diff(np.diff(np.eye(len(knots)), axis=0) / widths[:, None], axis=0)
    spans = (widths[1:] + widths[:-1]) / 2
    stiffness = np.exp(3 * ndimage.gaussian_filter1d(np.log(spans), 3, mode="nearest")) / spans
    root = np.sqrt(mass / len(x) + 0.002)
    waves = linalg.svd(bends * stiffness[:, None] ** 0.5 / root, full_matrices=False)[2] / root
    return knots, np.vstack([states, waves[::-1][: count - 1]])


def _sharpened(
    variable: Variable, knots: np.ndarray, heights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """With a quadratic and a cubic on finer knots, for noise so small that a bend would show."""
    if variable.numbers is not None or not variable.powers:
        return knots, heights
    parts = np.clip(np.diff(knots) // (0.03 * variable.spread), 1, 24).astype(int)
    pieces = (np.linspace(a, b, n, False) for a, b, n in zip(knots, knots[1:], parts, strict=False))
    fine = np.r_[*pieces, knots[-1]]
    line, *waves = (np.interp(fine, knots, own) for own in heights)
    powers = np.array(variable.powers) @ np.vander(variable.standardise(fine), 4, True).T
    return fine, np.vstack([line, powers, *waves])
