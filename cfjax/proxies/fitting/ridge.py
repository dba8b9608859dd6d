"""Ridge regression whose penalties the data choose, and the error of such a fit.

Every array has a leading axis for the heads. `gram` is the information XᵀWX in the weights.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from cfjax.proxies.mechanisms.basis import Terms

_CAUTION = 1.5  # a group stays only if its squared z-scores average above this
_NARROWEST = 1e-10  # variance
WIDE = 1.5  # the rows that the prior of a correction is worth, for each unit of roughness


class Prior:
    """A normal prior on each weight, whose variance is its group's over its roughness.

    Args:
        terms: The basis.
        variance: The greatest of any group. The constant always has it.
        is_linear_free: Whether the linear terms keep it too. The graph vouches for them.
    """

    def __init__(self, terms: Terms, variance: float, is_linear_free: bool = True) -> None:
        self.roughness, self.groups, self.widest = terms.roughness, terms.groups, variance
        if not is_linear_free:
            self.groups = np.r_[0, self.groups[1:] + 1]
        self.variances = np.r_[variance, np.full(self.groups.max(), variance / 500)]
        self.freedom = 1.0  # the effective number of weights

    @property
    def precisions(self) -> np.ndarray:
        return self.roughness / self.variances[self.groups]

    def step(self, weights: np.ndarray, gradient: np.ndarray, gram: np.ndarray) -> np.ndarray:
        """Newton's step, with a few of MacKay's (1992) updates of the groups' variances."""
        target = gradient[..., None] + gram @ weights[..., None]
        for is_last in (False, False, True):
            covariance = np.linalg.inv(gram + np.diag(self.precisions))
            weights = (covariance @ target)[..., 0]
            used = np.einsum("hij,hji->i", covariance, gram)
            if not is_last:
                size = np.bincount(self.groups, self.roughness * np.sum(weights**2, axis=0))
                found = size / (_CAUTION * np.bincount(self.groups, used)).clip(1e-12)
                self.variances[1:] = found[1:].clip(_NARROWEST, self.widest)
        self.freedom = float(used.sum())
        return weights


class Correction(NamedTuple):
    """Newton's step under a far wider prior, which undoes the shrinkage.

    In a query it acts as a doubly robust correction whose balancing weights lie in the same basis
    (Bruns-Smith, Dukes, Feller and Ogburn, 2025).

    Attributes:
        step, error: The maps from a gradient to the step, and to the error after it.
        unseen: The covariance, in rows' variances, of what the rows leave to the prior.
    """

    step: np.ndarray
    error: np.ndarray
    unseen: np.ndarray

    @classmethod
    def of(cls, gram: np.ndarray, precisions: np.ndarray) -> "Correction":
        inverse = np.linalg.inv(gram + np.diag(precisions))
        left = inverse * precisions
        # A high power spares the directions that the rows do decide, whose error is the sandwich.
        return cls(inverse, inverse + left @ inverse, 2 * np.linalg.matrix_power(left, 6) @ inverse)

    def covariance(self, variance: np.ndarray, each: float = 1.0) -> np.ndarray:
        """That of the corrected weights, from the variances of the gradient and of `each` row."""
        return self.error @ variance @ self.error.mT + each * self.unseen


def draws(normals: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Errors of the weights, of shape (draws, heads, terms)."""
    scales = np.sqrt(np.einsum("hii->hi", covariance).clip(1e-300))[..., None]
    sizes, axes = np.linalg.eigh(covariance / scales / scales.mT)
    # With a triangular root, the first weights, which matter most, rest on the first normals.
    root = np.linalg.qr((scales * axes * sizes[:, None].clip(0) ** 0.5).mT, mode="r")
    return np.einsum("hji,dhj->dhi", root, normals.reshape(len(normals), *sizes.shape))


def normals(rng: np.random.Generator, count: int, size: int) -> np.ndarray:
    """Rows of standard normals. Neighbouring columns have exactly the right means and products."""
    drawn = rng.normal(size=(count, size))
    if count == 1:
        return drawn
    blocks = np.split(drawn - drawn.mean(axis=0), np.arange(count - 1, size, count - 1), axis=1)
    factors = map(np.linalg.qr, blocks)
    return np.hstack([q * np.sign(np.diag(r)) for q, r in factors]) * (count - 1) ** 0.5


def pooled(steps: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """The mean of the completed tables' steps, and then errors that add their spread to each draw.

    Those are Rubin's rules. A draw goes with the same table in every mechanism.
    """
    count, mean = len(steps), steps.mean(axis=0)
    apart = (steps - mean) * np.sqrt((count + 1) / max(count - 1, 1))
    return np.concatenate([mean[None], errors + apart[np.arange(len(errors)) % count]])


def student(freedom: float) -> float:
    """How much wider a 95% interval is for a variance that was estimated."""
    return float(special.stdtrit(max(freedom, 2), 0.975) / special.ndtri(0.975))
