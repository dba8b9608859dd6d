"""Optimal transport of every group to their barycentre, within a family that has a closed form."""

from typing import NamedTuple, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import ndtr
from scipy.stats import chi2

from cfjax import _linalg
from cfjax.generators.base import Generator, check_continuous, merge
from cfjax.nn import Training, monotone

Array = TypeVar("Array", jax.Array, np.ndarray)

_SCORES = np.linspace(-3.6, 3.6, 49)
_TAIL_ROWS = 4  # a group's own quantiles count while it has this many rows beyond them
_CHANCE = 0.01  # a difference that chance gives more often than this is dropped


class Transport(Generator):
    """Moves rows as little as it can while giving the groups the same margins and correlations.

    Each column goes through its group's quantiles to a normal score, with the group's own spread.
    The scores then take the Gaussian optimal map to the groups' Wasserstein barycentre
    (Álvarez-Esteban et al., 2016). That is exact where the group shifts the rows, changes each
    column by a rising map, or moves Gaussian rows optimally.

    Assumes that the true change is the least one, which is false where one column's change passes
    on to another. The affected columns must be continuous; the unaffected ones act additively.

    Attributes:
        quantiles: Matches each column's shape. False matches means, and scales if `correlations`.
        correlations: Matches the correlations.
        shrink: Drops the differences in slope, scale, shape and correlation that chance explains.

    Examples:
        >>> from cfjax import generators
        >>> from cfjax.tables import Column, Layout
        >>> layout = Layout([Column("age", affected=False), Column("pay"), Column("hours")])
        >>> generator = generators.Transport(layout, correlations=False)
        >>> generator.noise_size  # for each draw of a row's code; 0 if the row determines it
        0

    References:
        Álvarez-Esteban, del Barrio, Cuesta-Albertos and Matrán, *A Fixed-Point Approach to
        Barycenters in Wasserstein Space*, 2016.
    """

    training: Training | None = None
    quantiles: bool = True
    correlations: bool = True
    shrink: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_continuous(self, instead="TriangularFlow")

    @nn.compact
    def loss(self, key: jax.Array, x: jax.Array, a: jax.Array) -> jax.Array:
        self.param("map", lambda _: self._fit(x, a))
        return jnp.zeros(())

    def abduct(self, x: jax.Array, a: jax.Array, noise: jax.Array) -> jax.Array:
        fit, affected = self._map(a), self.layout.affected
        residual = x[affected] - self._context(x) @ fit["slopes"]
        scores = monotone.interpolate(residual, fit["knots"], jnp.asarray(_SCORES))
        return merge(self.layout, scores @ fit["inward"], x[~affected])

    def generate(self, code: jax.Array, a: jax.Array) -> jax.Array:
        fit, affected = self._map(a), self.layout.affected
        scores = code[affected] @ fit["outward"]
        residual = monotone.interpolate(scores, jnp.asarray(_SCORES), fit["knots"])
        moved = residual + self._context(code) @ fit["slopes"]
        return merge(self.layout, moved, code[~affected])

    def _context(self, x: jax.Array) -> jax.Array:
        given = ~self.layout.affected
        return context(x[..., given], self.layout.mask("continuous")[given])

    def _map(self, a: jax.Array) -> dict[str, jax.Array]:
        return jax.tree.map(lambda leaf: leaf[a], self.get_variable("params", "map"))

    def _fit(self, x: jax.Array, a: jax.Array) -> dict[str, jax.Array]:
        groups = _Groups(jax.nn.one_hot(a, self.num_groups), self.shrink)
        inputs, x = self._context(x), x[:, self.layout.affected]
        slopes = _slopes(groups, inputs, x)
        residual = x - jnp.einsum("ng,nc,gcm->nm", groups.member, inputs, slopes)
        size = x.shape[1]
        scales = jnp.ones((self.num_groups, size))
        if self.quantiles or self.correlations:
            scales = _scales(groups, residual)
        residual /= scales[a]
        shapes = jnp.broadcast_to(_SCORES, (self.num_groups, size, len(_SCORES)))
        if self.quantiles:
            shapes = _shapes(groups, residual, a)
            residual = _scores(residual, a, shapes)
        outward = jnp.broadcast_to(jnp.eye(size), (self.num_groups, size, size))
        inward = outward
        if self.correlations:
            covariances = _correlations(groups, residual) * scales[:, None] * scales[..., None]
            to_group, to_centre = _barycentre_maps(covariances, groups.shares)
            inward, outward = scales[..., None] * to_centre, to_group / scales[:, None]
        knots = scales[..., None] * shapes
        return {"slopes": slopes, "knots": knots, "inward": inward, "outward": outward}


def context(given: Array, numeric: np.ndarray) -> Array:
    """What a regression sees of the unaffected coordinates: 1, them, and kinks in the numbers."""
    xp = given.__array_namespace__()
    kinks: list = [abs(given[..., numeric] - knot) for knot in (-1, 0, 1)]
    return xp.concat([xp.ones((*given.shape[:-1], 1)), given, *kinks], axis=-1)


class _Groups(NamedTuple):
    member: jax.Array  # one-hot, of shape (rows, groups)
    shrink: bool

    @property
    def counts(self) -> jax.Array:
        return self.member.sum(axis=0)

    @property
    def shares(self) -> jax.Array:
        return self.member.mean(axis=0)

    def mean(self, values: jax.Array) -> jax.Array:
        return (self.member / self.counts).T @ values

    def moments(self, left: jax.Array, right: jax.Array) -> jax.Array:
        """Each group's mean of left·rightᵀ."""
        return jax.lax.map(lambda w: left.T * w @ right, (self.member / self.counts).T)

    def belief(self, squares: jax.Array, freedom: int) -> jax.Array:
        """How much to keep of a difference from the pooled value, with the groups in axis 0.

        `squares` is its squared length, in units of one row's variance along each of `freedom`
        axes. It is 0 up to a threshold, and nearly 1 at three times that.
        """
        if not self.shrink:
            return jnp.ones_like(squares)
        statistic = (squares.T * self.counts / (1 - self.shares)).T
        return jnp.maximum(0, 1 - (chi2.isf(_CHANCE, max(freedom, 1)) / (statistic + 1e-9)) ** 2)


def _slopes(groups: _Groups, inputs: jax.Array, x: jax.Array) -> jax.Array:
    """Each group's regression of x on the inputs, of which the first is the constant."""
    centres, means = groups.mean(inputs), groups.mean(x)
    if inputs.shape[1] == 1:
        return means[:, None]
    inputs, x = inputs - groups.member @ centres, x - groups.member @ means
    identity = jnp.eye(inputs.shape[1])
    grams = groups.moments(inputs, inputs)
    pooled = jnp.tensordot(groups.shares, grams, 1) + max(0.1 / len(x), 1e-5) * identity
    shared = _linalg.solve(pooled, inputs.T @ x / len(x))
    x -= inputs @ shared
    cross = groups.moments(inputs, x)
    own = jax.vmap(_linalg.solve)(
        grams + identity * (2 / groups.counts[:, None, None] + 1e-5), cross
    )
    explained = jnp.sum(own * cross, axis=1) / (groups.mean(x**2) + 1e-9)
    slopes = shared + own * groups.belief(explained, len(identity) - 1)[:, None]
    return slopes.at[:, 0].set(means - jnp.einsum("gc,gcm->gm", centres, slopes))


def _scales(groups: _Groups, residual: jax.Array) -> jax.Array:
    """Each group's standard deviations, of rows that are centred."""
    variances = groups.mean(residual**2) + 1e-8
    pooled = groups.shares @ variances
    kurtosis = jnp.mean((residual**2 / (groups.member @ variances)) ** 2, axis=0)
    gaps = jnp.log(variances / pooled)
    belief = groups.belief(gaps**2 / jnp.maximum(kurtosis - 1, 0.5), 1)
    return jnp.sqrt(pooled * jnp.exp(belief * gaps))


def _shapes(groups: _Groups, residual: jax.Array, a: jax.Array) -> jax.Array:
    """Each group's quantiles at the normal scores, of shape (groups, columns, scores)."""
    rows = len(residual)
    labels = jnp.broadcast_to(a[:, None], residual.shape)
    ranked, labels = jax.lax.sort((residual, labels), dimension=0, num_keys=1)
    grouped = jax.lax.sort((labels, ranked), dimension=0, num_keys=1)[1]

    def quantiles(
        values: jax.Array, start: jax.Array, count: jax.Array, rises: jax.Array
    ) -> jax.Array:
        place = start + jnp.clip(ndtr(_SCORES) * count - 0.5, 0, count - 1)
        below, share = jnp.floor(place).astype(int), (place % 1)[:, None]
        knots = ((1 - share) * values[below] + share * values[jnp.ceil(place).astype(int)]).T
        known = ndtr(-np.maximum(-_SCORES[:-1], _SCORES[1:])) * count >= _TAIL_ROWS
        rises = jnp.maximum(jnp.where(known, jnp.diff(knots), rises), 1e-5)
        heights, middle = jnp.pad(jnp.cumsum(rises, axis=1), ((0, 0), (1, 0))), len(_SCORES) // 2
        return heights + (knots - heights)[:, middle, None]

    pooled = quantiles(ranked, jnp.zeros(()), jnp.asarray(rows), jnp.asarray(np.diff(_SCORES)))
    starts = jnp.cumsum(groups.counts) - groups.counts
    own = jax.vmap(quantiles, (None, 0, 0, None))(grouped, starts, groups.counts, jnp.diff(pooled))

    # Neyman's smooth test: the Legendre polynomials of a group's ranks have mean 0 by chance.
    legendre = np.polynomial.legendre.legvander(np.linspace(-1, 1, rows), 6)[:, 1:]
    legendre = (legendre - legendre.mean(axis=0)) / (legendre.std(axis=0) + 1e-9)
    sums = jax.vmap(lambda column: jax.ops.segment_sum(legendre, column, len(own)), 1, 1)(labels)
    squares = jnp.sum((sums / groups.counts[:, None, None]) ** 2, axis=-1)
    return pooled + groups.belief(squares, 4)[..., None] * (own - pooled)


def _scores(residual: jax.Array, a: jax.Array, shapes: jax.Array) -> jax.Array:
    """The normal scores of every row, a column at a time to bound the memory."""

    def column(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
        return monotone.interpolate(pair[0], pair[1][a], jnp.asarray(_SCORES))

    return jax.lax.map(column, (residual.T, shapes.swapaxes(0, 1))).T.clip(-4, 4)


def _correlations(groups: _Groups, scores: jax.Array) -> jax.Array:
    size = scores.shape[1]
    scores -= groups.member @ groups.mean(scores)
    scores /= jnp.sqrt(groups.member @ groups.mean(scores**2) + 1e-8)
    identity = jnp.eye(size)
    own = groups.moments(scores, scores) * (1 - identity) * (1 - 1e-4) + identity
    pooled = jnp.tensordot(groups.shares, own, 1)
    white = _roots(pooled)[1]
    squares = jnp.sum((white @ (own - pooled) @ white) ** 2, axis=(1, 2)) / 2
    belief = groups.belief(squares, size * (size - 1) // 2)
    # A group with few rows for its columns has a nearly singular matrix.
    belief *= groups.counts / (groups.counts + size)
    return pooled + belief[:, None, None] * (own - pooled)


def _roots(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A positive matrix's square root, and its inverse."""
    values, vectors = _linalg.eigh(matrix)
    roots = jnp.sqrt(jnp.maximum(values, 1e-12 * values[-1]))
    return vectors * roots @ vectors.T, vectors / roots @ vectors.T


def _barycentre_maps(covariances: jax.Array, shares: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The optimal linear maps from the barycentre to each group, and back.

    It rotates the groups' square roots towards their mean (generalised Procrustes analysis), which
    unlike the usual fixed point never squares a condition number.
    """
    roots, inverses = jax.vmap(_roots)(covariances)

    def align(_: int, rotations: jax.Array) -> jax.Array:
        centre = jnp.tensordot(shares, rotations @ roots, 1)
        left, _, right = jax.vmap(_linalg.svd)(centre @ roots)
        return left @ right

    rotations = jax.lax.fori_loop(
        0, 12, align, jnp.broadcast_to(jnp.eye(len(roots[0])), roots.shape)
    )
    factors = rotations @ roots
    centre = jnp.tensordot(shares, factors, 1)
    return jax.vmap(_linalg.solve, (None, 0))(centre, factors), inverses @ rotations.mT @ centre
