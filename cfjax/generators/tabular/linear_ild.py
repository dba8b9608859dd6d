"""Fits ILD with a linear mixing from the groups' means and covariances, in milliseconds.

The model says that all groups look alike once `sparsity` directions are projected out. Given those
directions, the rest of the likelihood has a closed form (Cook and Forzani, 2009).
"""

from typing import NamedTuple

import numpy as np
from scipy import optimize

from cfjax.nn.training import Params

_STARTS = 4


class LinearILD(NamedTuple):
    """A row is centre + (roots[a] @ ε + means[a] + w @ slopes) @ colour, with w unaffected."""

    centre: np.ndarray
    colour: np.ndarray
    slopes: np.ndarray
    means: np.ndarray
    roots: np.ndarray

    def noise(self, x: np.ndarray, w: np.ndarray, a: np.ndarray) -> np.ndarray:
        """Each row's ε."""
        z = (x - self.centre) @ np.linalg.inv(self.colour) - w @ self.slopes - self.means[a]
        for group, inverse in enumerate(np.linalg.inv(self.roots)):
            z[a == group] = z[a == group] @ inverse.T
        return z

    def log_density(self, x: np.ndarray, w: np.ndarray, a: np.ndarray) -> np.ndarray:
        """Of each row, up to a constant."""
        log_dets = np.linalg.slogdet(self.roots)[1] + np.linalg.slogdet(self.colour)[1]
        return -np.sum(self.noise(x, w, a) ** 2, axis=1) / 2 - log_dets[a]

    def move(self, x: np.ndarray, w: np.ndarray, a: np.ndarray, to: np.ndarray) -> np.ndarray:
        """The rows in the groups `to`."""
        z = self.noise(x, w, a)
        for group, root in enumerate(self.roots):
            z[to == group] = z[to == group] @ root.T
        return (z + self.means[to] + w @ self.slopes) @ self.colour + self.centre

    def params(self) -> Params:
        """The same model as the parameters of an `ILDFlow` with a linear mixing."""
        size, scales = len(self.centre), np.diagonal(self.roots, axis1=1, axis2=2)[..., None]
        weights = np.eye(size) - scales * np.linalg.inv(self.roots)
        own = {"weights": weights, "log_scale": np.log(scales), "offset": self.means[..., None]}
        params = {
            "basis": (self.centre, np.linalg.inv(self.colour), self.colour),
            "slopes": self.slopes,
            "flow": {"layers_0": {"unmixing": np.eye(size), "offset": np.zeros(size)}},
            "mechanisms": own | {f"shared_{name}": 0 * value[0] for name, value in own.items()},
        }
        return {"params": params}


def fit(
    rng: np.random.Generator, x: np.ndarray, w: np.ndarray, a: np.ndarray, sparsity: int
) -> LinearILD:
    """The best of several fits from random directions. Every group must have a row."""
    size, member = x.shape[1], np.eye(a.max() + 1)[a]
    kept, counts = size - sparsity, member.sum(axis=0)
    inputs = np.column_stack([w, member])
    slopes = np.linalg.solve(inputs.T @ inputs + 1e-3 * np.eye(inputs.shape[1]), inputs.T @ x)
    slopes = slopes[: w.shape[1]]
    x = x - w @ slopes
    centre = x.mean(axis=0)
    colour = np.linalg.cholesky(np.cov(x.T, bias=True) + 1e-6 * np.eye(size)).T
    white = (x - centre) @ np.linalg.inv(colour)
    means = member.T @ white / counts[:, None]
    white -= means[a]
    prior = white.T @ white / len(a) + 1e-3 * np.eye(size)  # worth one row, for tiny groups
    sums = np.array([white[a == group].T @ white[a == group] for group in range(len(counts))])
    covariances = (sums + prior) / (counts + 1)[:, None, None] + 1e-6 * np.eye(size)

    changed = _directions(rng, np.linalg.inv(covariances), counts / len(a), sparsity)
    basis = np.linalg.qr(changed, mode="complete")[0][:, ::-1]
    means, roots = means @ basis, np.linalg.cholesky(basis.T @ covariances @ basis)
    # The changed latents keep their regressions on the others, which become the same in all groups.
    weights = roots[:, kept:, :kept] @ np.linalg.inv(roots[:, :kept, :kept])
    means[:, kept:] -= np.einsum("gij,gj->gi", weights, means[:, :kept])
    means[:, :kept], roots[:, :kept, :kept], roots[:, kept:, :kept] = 0, np.eye(kept), weights
    colour = basis.T @ colour
    return LinearILD(centre, colour, slopes @ np.linalg.inv(colour), means, roots)


def _directions(
    rng: np.random.Generator, precisions: np.ndarray, shares: np.ndarray, count: int
) -> np.ndarray:
    size = precisions.shape[1]
    if count == size:
        return np.eye(size)

    def cost(flat: np.ndarray) -> tuple[float, np.ndarray]:
        v = flat.reshape(size, count)
        gram, inner = v.T @ v, v.T @ precisions @ v
        value = np.linalg.slogdet(gram)[1] - shares @ np.linalg.slogdet(inner)[1]
        pull = np.tensordot(shares, precisions @ v @ np.linalg.inv(inner), 1)
        return value, 2 * (v @ np.linalg.inv(gram) - pull).ravel()

    starts = rng.normal(size=(_STARTS, size * count))
    fits = (optimize.minimize(cost, start, jac=True, method="L-BFGS-B") for start in starts)
    return min(fits, key=lambda result: result.fun).x.reshape(size, count)
