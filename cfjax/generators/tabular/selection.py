"""Chooses the terms of one regression, and fits their weights.

A column starts with no causes. In each of a few rounds, it gains the blocks of terms whose Bayes
factor, by the score test's quadratic approximation, outweighs their cost: a column's own line or
levels, its bends, or the product of two columns that it already has.
"""

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, optimize

from cfjax.generators.tabular.likelihoods import Likelihood

_ROUNDS, _MOST_PRODUCTS = 4, 300
_PRIORS = np.array([0.2, 0.6, 2.0])  # standard deviations of a block's weights, in logits


class Terms(NamedTuple):
    """Products of two factors, each an input that is clipped and centred. All are (terms, 2)."""

    places: np.ndarray
    low: np.ndarray
    high: np.ndarray
    centres: np.ndarray

    @classmethod
    def single(cls, *factor: np.ndarray | float) -> "Terms":
        """Terms of one factor. The other is 1."""
        pairs = zip(np.broadcast_arrays(*map(np.atleast_1d, factor)), (0, 1, 1, 0), strict=True)
        return cls(*(np.column_stack([x, np.full_like(x, one)]) for x, one in pairs))

    @classmethod
    def join(cls, parts: list["Terms"]) -> "Terms":
        return cls(*map(np.vstack, zip(*parts, strict=True)))

    def times(self, other: "Terms") -> "Terms":
        """Every product of single terms."""
        i, j = np.indices((len(self.places), len(other.places))).reshape(2, -1)
        return Terms(
            *(np.column_stack([x[i, 0], y[j, 0]]) for x, y in zip(self, other, strict=True))
        )

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        factors = inputs.T[self.places.T].clip(self.low.T[..., None], self.high.T[..., None])
        factors -= self.centres.T[..., None]
        return (factors[0] * factors[1]).T


@dataclasses.dataclass(eq=False)
class _Block:
    """Terms that enter together, and their values in the rows."""

    terms: Terms
    values: np.ndarray
    products: dict["_Block", "_Block"] = dataclasses.field(default_factory=dict)

    def times(self, other: "_Block") -> "_Block":
        """Their products, which are made once."""
        if other not in self.products:
            values = (self.values.T[:, None] * other.values.T).reshape(-1, len(self.values)).T
            self.products[other] = _Block(self.terms.times(other.terms), values)
        return self.products[other]

    @classmethod
    def of(cls, inputs: np.ndarray, places: np.ndarray, low: np.ndarray | float) -> "_Block":
        terms = Terms.single(places, low, np.inf, 0.0)
        values = np.maximum(inputs.T[terms.places[:, 0]], terms.low[:, :1]).T
        terms.centres[:, 0] = values.mean(axis=0)
        return cls(terms, values - terms.centres[:, 0])


class Source(NamedTuple):
    """A possible cause: its line or its levels, and any bends in the line."""

    plain: _Block
    bends: _Block | None

    @classmethod
    def of(cls, inputs: np.ndarray, places: np.ndarray, is_ordered: bool) -> "Source":
        plain = _Block.of(inputs, places, -np.inf)
        if not is_ordered or len(pd.unique(x := inputs[:, places[0]])) < 3:
            return cls(plain, None)
        knots = np.linspace(np.quantile(x, 0.005), np.quantile(x, 0.995), 7)[1:-1]
        return cls(plain, _Block.of(inputs, places, knots))


def select(
    inputs: np.ndarray, causes: list[Source], likelihood: Likelihood, spared: bool
) -> tuple[Terms, np.ndarray, np.ndarray]:
    """A column's terms, their weights in each head, and the likelihood's own parameters."""
    constant = _Block(Terms.single(0, 1.0, 1.0, 0.0), np.ones((len(inputs), 1)))
    held = [{constant: 10.0} for _ in likelihood.heads]  # each block's prior, in each set of heads
    held[0] |= {causes[0].plain: _PRIORS[-1]} if spared else {}
    weights = [
        np.zeros((_values(h).shape[1], n)) for h, n in zip(held, likelihood.heads, strict=True)
    ]
    extras = np.zeros(len(likelihood.precisions))
    scores: list[np.ndarray] = []
    for turn in itertools.count():
        weights, extras, scores = _maximise(likelihood, held, weights, extras, scores)
        if turn == _ROUNDS:
            break
        used = [cause for cause in causes if cause.plain in held[0] or cause.bends in held[0]]
        # What is less usual must outweigh the number of chances that it has.
        lines = {cause.plain: max(np.log(len(causes) / 10), 0) for cause in causes}
        bends = {cause.bends: np.log(len(causes)) for cause in causes if cause.bends}
        spreads = {cause.plain: np.log(len(causes)) + 2 for cause in causes}
        offers = lines | bends | _products([causes[0], *used]), spreads
        news = [_best(h, offer, x) for h, offer, x in zip(held, offers, scores, strict=False)]
        news[1:] = news[1:] if turn or not news[0] else [{}] * len(news[1:])  # the mean comes first
        freed = not any(news) and likelihood.frees_groups(_heads(held, weights), extras)
        if not (any(news) or freed):
            break
        held = [old | new for old, new in zip(held, news, strict=True)]
        extras = np.pad(extras, (0, len(likelihood.precisions) - len(extras)))
    terms = Terms.join([block.terms for blocks in held for block in blocks])
    return terms, linalg.block_diag(*weights), extras


def _products(causes: list[Source]) -> dict[_Block, float]:
    """The smaller products of two causes, with the cost of each."""
    pairs = [*itertools.combinations(dict.fromkeys(cause.plain for cause in causes), 2)]
    sizes = np.array([x.values.shape[1] * y.values.shape[1] for x, y in pairs], int)
    ranked = np.argsort(sizes, kind="stable")
    pairs = [pairs[i] for i in ranked[sizes[ranked].cumsum() <= _MOST_PRODUCTS]]
    return {left.times(right): np.log(len(pairs)) + 1 for left, right in pairs}


def _values(blocks: dict[_Block, float]) -> np.ndarray:
    return np.vstack([block.values.T for block in blocks]).T


def _precisions(blocks: dict[_Block, float]) -> np.ndarray:
    return np.repeat([sd**-2.0 for sd in blocks.values()], [b.values.shape[1] for b in blocks])


def _heads(held: list[dict[_Block, float]], weights: list[np.ndarray]) -> list[np.ndarray]:
    return [_values(blocks) @ w for blocks, w in zip(held, weights, strict=True)]


def _best(
    held: dict[_Block, float], costs: dict[_Block, float], scores: np.ndarray
) -> dict[_Block, float]:
    """The blocks to add, one after another, and the prior that suits each."""
    costs = {block: cost for block, cost in costs.items() if block not in held}
    values, size = _values(held | costs), len(_precisions(held))
    ends = size + np.cumsum([0, *(block.values.shape[1] for block in costs)])
    spans = dict(zip(costs, itertools.starmap(slice, itertools.pairwise(ends)), strict=True))
    gram, slope, information = values.T @ values, values.T @ scores, np.mean(scores**2, axis=0)
    slope[:size], found = 0, {}

    def absorb(span: slice, precisions: np.ndarray) -> None:
        ridge = np.diag(precisions / (information.mean() + 1e-9))
        link = np.linalg.solve(gram[span, span] + ridge, gram[span]).T
        slope[:] -= link @ slope[span]
        gram[:] -= link @ gram[span]

    def evidence(span: slice) -> np.ndarray:
        """The log Bayes factor under each prior."""
        sizes, axes = np.linalg.eigh(gram[span, span])
        variances = _PRIORS[:, None, None] ** 2
        gain = 1 + variances * np.outer(sizes.clip(0), information)
        return np.sum(variances * (axes.T @ slope[span]) ** 2 / gain - np.log(gain), (1, 2)) / 2

    absorb(slice(size), _precisions(held))
    while spans:
        gains = {block: evidence(span) - costs[block] for block, span in spans.items()}
        spans = {block: span for block, span in spans.items() if gains[block].max() > 0.5}
        if spans:
            best = max(spans, key=lambda block: gains[block].max())
            # A block that is clearly needed is hardly shrunk.
            found[best] = _PRIORS[-1 if gains[best][-1] > 0 else gains[best].argmax()]
            absorb(spans.pop(best), _precisions({best: found[best]}))
    return found


def _maximise(
    likelihood: Likelihood,
    held: list[dict[_Block, float]],
    weights: list[np.ndarray],
    extras: np.ndarray,
    scores: list[np.ndarray],
) -> tuple[list[np.ndarray], np.ndarray, list[np.ndarray]]:
    """The posterior's mode and the rows' scores there, from the last, in which new blocks are 0."""
    designs, precisions = [*map(_values, held)], [*map(_precisions, held)]
    weights = [
        np.pad(w, ((0, len(p) - len(w)), (0, 0))) for w, p in zip(weights, precisions, strict=True)
    ]
    starts = [*weights, extras]
    scores = scores or likelihood(_heads(held, weights), extras)[1]
    # Steps are taken in about standard errors, where the posterior is about round.
    units = [*map(_units, designs, precisions, scores)]
    own_unit = (likelihood.information + likelihood.precisions) ** -0.5
    ends = np.cumsum([start.size for start in starts])[:-1]

    def unpack(step: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        *parts, own = np.split(step, ends)
        each = zip(weights, units, parts, strict=True)
        moved = [w + axes @ (sizes * x.reshape(w.shape)) for w, (axes, sizes), x in each]
        return moved, extras + own_unit * own

    def loss(step: np.ndarray) -> tuple[float, np.ndarray]:
        new, own = unpack(step)
        value, scores, slope = likelihood([*map(np.matmul, designs, new)], own)
        value -= likelihood.precisions @ own**2 / 2
        slopes = []
        for x, p, w, score, (axes, sizes) in zip(
            designs, precisions, new, scores, units, strict=True
        ):
            value -= np.sum(p @ w**2) / 2
            slopes.append(np.ravel(sizes * (axes.T @ (x.T @ score - p[:, None] * w))))
        return -value, -np.concatenate([*slopes, own_unit * (slope - likelihood.precisions * own)])

    zero, options = np.zeros(ends[-1] + len(extras)), {"gtol": 0.1, "maxiter": 100}
    weights, extras = unpack(
        optimize.minimize(loss, zero, method="L-BFGS-B", jac=True, options=options).x
    )
    return weights, extras, likelihood(_heads(held, weights), extras)[1]


def _units(
    design: np.ndarray, precisions: np.ndarray, scores: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The axes of some weights' posterior, and about its width along each, in each head."""
    prior = precisions**-0.5
    sizes, axes = np.linalg.eigh(prior[:, None] * (design.T @ design) * prior)
    return prior[:, None] * axes, (1 + np.outer(sizes.clip(0), np.mean(scores**2, axis=0))) ** -0.5
