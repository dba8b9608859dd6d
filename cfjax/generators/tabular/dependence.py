"""Measures of dependence from the Legendre polynomials of ranks, which outliers cannot upset."""

import numpy as np
from scipy import stats

_MOST_COLUMNS = 20


def _polynomials(x: np.ndarray, degree: int) -> np.ndarray:
    """Of shape (rows, columns, degree), with mean 0 and variance 1."""
    ranks = (stats.rankdata(x, axis=0) - 0.5) / len(x)
    norms = np.sqrt(2 * np.arange(1, degree + 1) + 1)
    return np.polynomial.legendre.legvander(2 * ranks - 1, degree)[..., 1:] * norms


def _products(terms: np.ndarray) -> np.ndarray:
    terms = terms[:, :_MOST_COLUMNS, :2]
    left, right = np.triu_indices(terms.shape[1], 1)
    return (terms[:, left, :, None] * terms[:, right, None]).reshape(len(terms), -1)


def _between_groups(features: np.ndarray, a: np.ndarray) -> float:
    """How far the groups' means lie apart, in standard errors of what chance gives."""
    features = (features - features.mean(axis=0)) / (features.std(axis=0) + 1e-9)
    counts = np.bincount(a)
    sums = np.eye(len(counts))[a].T @ features
    statistic, freedom = np.sum(sums**2 / counts[:, None]), len(counts) - 1
    variance = 2 * freedom * np.sum((features.T @ features / len(a)) ** 2)
    return (statistic - freedom * features.shape[1]) / np.sqrt(variance + 1e-9)


def mismatch(x: np.ndarray, a: np.ndarray) -> float:
    """The evidence that the groups differ in the columns' margins or pairs, as a z-score."""
    terms = _polynomials(x, 3)
    return _between_groups(np.column_stack([terms.reshape(len(x), -1), _products(terms)]), a)


def copula_mismatch(x: np.ndarray, a: np.ndarray) -> float:
    """The evidence that the groups differ in more than each column's own distribution."""
    terms = np.empty((*x.shape, 2))
    for group in range(a.max() + 1):
        terms[a == group] = _polynomials(x[a == group], 2)
    return _between_groups(_products(terms), a)


def between_columns(x: np.ndarray) -> float:
    """About the sum of the pairs' mutual information, in nats, less what chance gives."""
    rows, size = x.shape
    terms = _polynomials(x, 3).reshape(rows, -1)
    squares = ((terms.T @ terms / rows) ** 2).reshape(size, 3, size, 3).sum(axis=(1, 3))
    return np.sum(squares[np.triu_indices(size, 1)] - 9 / rows) / 2


def with_group(x: np.ndarray, a: np.ndarray) -> float:
    """The share of the groups' variance that each coordinate of one column explains, summed."""
    member = np.eye(a.max() + 1)[a]
    x, member = ((v - v.mean(axis=0)) / (v.std(axis=0) + 1e-9) for v in (x, member))
    return float(np.sum((x.T @ member / len(a)) ** 2))
