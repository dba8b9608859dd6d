"""Choices of rows: random ones that keep every group, and those that repeat no other."""

import numpy as np
import pandas as pd


def places_in_group(rng: np.random.Generator, a: np.ndarray) -> np.ndarray:
    """Each row's place in a random order of its group."""
    return pd.Series(rng.random(len(a))).groupby(a).rank(method="first").to_numpy() - 1


def stratified(rng: np.random.Generator, a: np.ndarray, size: int) -> np.ndarray:
    """The positions of about `size` rows, or of all. Small groups keep more than their share."""
    counts = np.bincount(a)
    quotas = np.maximum(counts * size / len(a), size / (4 * len(counts)))
    return np.flatnonzero(places_in_group(rng, a) < quotas[a])


def held_out(rng: np.random.Generator, a: np.ndarray, size: int) -> np.ndarray:
    """A mask of at most `size` rows, with the same share of each group."""
    return places_in_group(rng, a) < (np.bincount(a) * size // len(a))[a]


def resample(rng: np.random.Generator, a: np.ndarray) -> np.ndarray:
    """The positions of a bootstrap sample, drawn within each group."""
    counts = np.bincount(a)
    return np.argsort(a, kind="stable")[(np.cumsum(counts) - counts)[a] + rng.integers(counts[a])]


def runs(*columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each run of equal rows starts, and the run that each row is in."""
    starts = np.r_[True, np.any([x[1:] != x[:-1] for x in columns], axis=0)]
    return np.flatnonzero(starts), starts.cumsum() - 1
