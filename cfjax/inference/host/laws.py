"""A noise's law in NumPy's float64, as a rising function of standard normals."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist
from scipy import linalg, special

from cfjax import _arrays, _compilation
from cfjax.inference.noise import normal, space, tabulation
from cfjax.inference.noise.marginals import Table
from cfjax.scm import sites

Map = Callable[[np.ndarray], np.ndarray]
REACH = 37.0  # float64 has no smaller tail


class _Family(NamedTuple):
    from_normal: Map
    to_normal: Map
    log_density: Map


def _logistic_to_normal(x: np.ndarray) -> np.ndarray:
    return -np.sign(x) * special.ndtri_exp(special.log_expit(-abs(x)))


_FAMILIES: dict[type, _Family] = {
    dist.Normal: _Family(lambda z: z, lambda x: x, normal.log_density),  # type: ignore[arg-type]
    dist.Uniform: _Family(
        special.ndtr,
        lambda x: special.ndtri(x.clip(0, 1)),
        lambda x: np.where((x >= 0) & (x <= 1), 0, -np.inf),
    ),
    dist.Logistic: _Family(
        lambda z: special.log_ndtr(z) - special.log_ndtr(-z),
        _logistic_to_normal,
        lambda x: special.log_expit(x) + special.log_expit(-x),
    ),
    dist.Gumbel: _Family(
        lambda z: -np.log(-special.log_ndtr(z)),
        lambda x: special.ndtri_exp(-np.exp(-x)),
        lambda x: -x - np.exp(-x),
    ),
    dist.Exponential: _Family(
        lambda z: -special.log_ndtr(-z),
        lambda x: -special.ndtri_exp(-x.clip(0)),
        lambda x: np.where(x >= 0, -x, -np.inf),
    ),
}


class Law:
    """Its methods take and give arrays with a row for each unit.

    Attributes:
        family: The law of the elements, if its maps have closed forms.
        factor: The Cholesky factor of a multivariate normal.
    """

    def __init__(self, law: dist.Distribution, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.whole, self.law, self.shape, self.dtype = law, sites.unwrap(law), shape, dtype
        own: Any = self.law
        self.family, self.factor = _FAMILIES.get(type(own)), None
        self.loc, self.scale = np.zeros(()), np.ones(())
        if type(own) is dist.MultivariateNormal and len(shape) == 1:
            self.loc, self.factor = (np.asarray(x, float) for x in (own.loc, own.scale_tril))
        elif type(own) is dist.Uniform:
            self.loc = np.asarray(own.low, float)
            self.scale = np.asarray(own.high, float) - self.loc
        elif type(own) is dist.Exponential:
            self.scale = 1 / np.asarray(own.rate, float)
        elif self.family:
            self.loc, self.scale = np.asarray(own.loc, float), np.asarray(own.scale, float)

    @property
    def is_gaussian(self) -> bool:
        return type(self.law) is dist.Normal or self.factor is not None

    @functools.cached_property
    def levels(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Those of a discrete scalar in order, and their log masses."""
        found = self.law.is_discrete and not self.shape and tabulation.masses(self.law)
        return (found[0].astype(self.dtype), found[1][0]) if found else None

    @functools.cached_property
    def _edges(self) -> np.ndarray:
        assert self.levels
        return np.hstack([-np.inf, tabulation.edges(self.levels[1][None])[0], np.inf])

    @functools.cached_property
    def scalars(self) -> space.Law | None:
        """The law as the compiled estimators have it."""
        return space.decompose(self.whole)

    @property
    def _table(self) -> Table | None:
        found = None if self.law.is_discrete else self.scalars
        usable = found and not found.assemble and isinstance(found.marginal, Table)
        return found.marginal if usable else None  # type: ignore[union-attr, return-value]

    @property
    def has_quantiles(self) -> bool:
        """Whether its elements are independent, and each has both maps."""
        return bool(self.family or self.levels or self._table)

    @property
    def error(self) -> float:
        """The relative error of a mass."""
        return (
            0.0 if self.family or self.levels or self.factor is not None else tabulation.TABLE_ERROR
        )

    def from_normal(self, z: np.ndarray) -> np.ndarray:
        if self.factor is not None:
            return self.loc + z @ self.factor.T
        if self.family:
            return self.loc + self.scale * self.family.from_normal(z.clip(-REACH, REACH))
        if self.levels:
            return self.levels[0][np.searchsorted(self._edges[1:-1], z)]
        return self._interpolate(z, "normals", "values")

    def from_exponential(self, e: np.ndarray) -> np.ndarray:
        """The quantile at exp(−e)."""
        if type(self.law) is dist.Gumbel:
            return self.loc - self.scale * np.log(e)
        if type(self.law) is dist.Uniform:
            return self.loc + self.scale * np.exp(-e)
        return self.from_normal(special.ndtri_exp(-e))

    def to_normal(self, u: np.ndarray) -> np.ndarray:
        """The normal that has as much mass below it."""
        if self.family:
            return self.family.to_normal((u - self.loc) / self.scale)
        if self.levels:
            return self._edges[np.searchsorted(self.levels[0], u)]
        return self._interpolate(u, "values", "normals")

    def log_density(self, u: np.ndarray) -> np.ndarray:
        """Of each element; for a multivariate normal, given those before it."""
        if self.factor is not None:
            z = linalg.solve_triangular(
                self.factor, (u - self.loc).T, lower=True, check_finite=False
            )
            return normal.log_density(z.T) - np.log(np.diag(self.factor))
        if self.family:
            return self.family.log_density((u - self.loc) / self.scale) - np.log(self.scale)
        return self._interpolate(u, "values", "log_densities", left=-np.inf, right=-np.inf)

    def _interpolate(self, x: np.ndarray, source: str, target: str, **ends: float) -> np.ndarray:
        knots, values = (getattr(self._table, name) for name in (source, target))
        rows = zip(x.reshape(len(x), -1).T, knots, values, strict=True)
        return np.stack([np.interp(*row, **ends) for row in rows], 1).reshape(x.shape)

    def sample(self, rng: np.random.Generator, count: int) -> np.ndarray:
        shape = (count, *self.shape)
        if type(self.law) in (dist.Gumbel, dist.Uniform):
            return self.from_exponential(rng.standard_exponential(shape))
        if self.family or self.factor is not None or self.levels:
            return self.from_normal(rng.standard_normal(shape))
        key = rng.integers(2**32, size=2, dtype=np.uint32)
        return np.asarray(_sample(self.whole, count, key))

    def cast(self, u: np.ndarray) -> np.ndarray:
        """In the model's dtype, where a uniform must not round up to its bound."""
        u = u.astype(self.dtype)
        if type(self.law) is not dist.Uniform:
            return u
        low, high = (np.asarray(x, self.dtype) for x in (self.loc, self.loc + self.scale))
        return np.minimum(u, np.nextafter(high, low))

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The least value that is searched, and the first one past the greatest."""
        if self.levels:
            return self.levels[0][0], self.levels[0][-1] + 1
        ends = self.from_normal(np.multiply.outer([-REACH, REACH], np.ones(self.shape)))
        return ends[0].astype(self.dtype), ends[1].astype(self.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@functools.partial(_compilation.jit, static=2)
def _sample(law: dist.Distribution, count: int, key: np.ndarray) -> jax.Array:
    return law.sample(_arrays.jax_key(key), (count,))
