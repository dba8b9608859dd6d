"""Linear maps that others use to take a group out of embeddings. Each is fitted to two groups."""

from collections.abc import Callable

import numpy as np
from sklearn.covariance import ledoit_wolf

Move = Callable[[np.ndarray, np.ndarray], np.ndarray]  # of rows and their groups


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    kept = values > 1e-10 * values[-1]
    return vectors[:, kept] * values[kept] ** exponent @ vectors[:, kept].T


def leace(x: np.ndarray, a: np.ndarray, y: np.ndarray | None = None) -> Move:
    """The least change after which no linear function covaries with the group, given any `y`.

    From Belrose et al., *LEACE: Perfect Linear Concept Erasure in Closed Form*, 2023.
    """
    concept = a - (a.mean() if y is None else (np.bincount(y, a) / np.bincount(y))[y])
    centre, cross = x.mean(axis=0), concept @ x / len(x)
    dual = _power(np.cov(x.T, bias=True), -1) @ cross
    return lambda rows, _: rows - np.outer((rows - centre) @ dual / (cross @ dual), cross)


def matched_moments(x: np.ndarray, a: np.ndarray, y: np.ndarray) -> Move:
    """Gaussian optimal transport to the other group, with moments that are pooled within labels."""
    inputs = np.column_stack([np.eye(2)[a], y - y.mean()])
    slopes = np.linalg.lstsq(inputs, x)[0]
    covariances = [ledoit_wolf((x - inputs @ slopes)[a == group])[0] for group in (0, 1)]
    root, inverse = _power(covariances[0], 0.5), _power(covariances[0], -0.5)
    forward = inverse @ _power(root @ covariances[1] @ root, 0.5) @ inverse
    back = np.linalg.inv(forward)

    def move(rows: np.ndarray, own: np.ndarray) -> np.ndarray:
        centred = rows - slopes[own]
        return slopes[1 - own] + np.where(own[:, None], centred @ back, centred @ forward)

    return move
