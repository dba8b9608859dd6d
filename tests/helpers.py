from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.preprocessing import normalize


def long(*cases):
    """Cases of a test with one parameter, which only `pytest -m long` runs."""
    return [pytest.param(case, marks=pytest.mark.long) for case in cases]


def perturb(params, scale=0.3):
    """Moves every weight, since many start at the identity, where anything is its own inverse."""
    rng = np.random.default_rng(0)

    def move(path, leaf):
        computed = any(f"'{name}'" in str(path) for name in ("basis", "knots", "map"))
        return leaf if computed else leaf + scale * rng.normal(size=leaf.shape)

    return jax.tree.map_with_path(move, params)


def assert_mean(values, expected, stderrs=4):
    """The mean over the first axis is `expected`, within some standard errors."""
    values = np.asarray(values, float)
    tolerance = stderrs * values.std(axis=0) / len(values) ** 0.5 + 1e-6
    np.testing.assert_array_less(np.abs(values.mean(axis=0) - expected), tolerance)


def assert_right(estimate, exact, within=0.05):
    """Reliable, within four standard errors of `exact`, and those are small enough to mean it."""
    assert np.all(estimate.reliable), estimate.reason
    error, size = np.abs(estimate.value - np.asarray(exact)), np.abs(exact)
    assert np.all(error <= 4 * estimate.stderr + 1e-6 * size), (estimate, exact)
    assert np.all(estimate.stderr <= within * np.where(size, size, 1) / 2), estimate


def sentences(count, size=128, seed=0):
    """Vectors that show their group more or less strongly, with a label that goes with it."""
    rng, axis = np.random.default_rng(seed), np.random.default_rng(0).normal(size=size)
    content = rng.normal(size=(count, size)) * np.r_[6, np.ones(size - 1)]
    y = 1 * (content[:, 0] > 0)
    change = np.outer(rng.gamma(6, 1 / 6, count), 14 * axis / np.linalg.norm(axis))
    worlds = np.array([content - change / 2, content + change / 2])
    a, rows = 1 * (rng.random(count) < 0.2 + 0.6 * y), np.arange(count)
    return SimpleNamespace(
        worlds=worlds, a=a, y=y, x=worlds[a, rows], twins=worlds[1 - a, rows], axis=axis
    )


class WordVectors:
    """Stands in for a pretrained sentence encoder: the normalised sum of random word vectors."""

    def __init__(self, name):
        self.name = name

    @classmethod
    def as_module(cls):
        return SimpleNamespace(SentenceTransformer=cls)

    def encode(self, texts, normalize_embeddings=True):
        counts = HashingVectorizer(n_features=1024).transform(texts)
        return normalize(counts @ np.random.default_rng(0).standard_normal((1024, 128), np.float32))


def like_compas(count):
    """Simulated rows with the columns of ProPublica's file, which the repository does not hold."""
    rng = np.random.default_rng(0)
    other, age = rng.random(count) < 0.65, rng.integers(18, 70, count)
    counts = {
        f"juv_{kind}_count": rng.poisson(0.1 + 0.1 * other) for kind in ("fel", "misd", "other")
    }
    priors = rng.poisson(np.exp(0.7 + 0.6 * other + 0.5 * rng.normal(size=count)))
    risk = np.log1p(priors) + 0.2 * other - age / 40
    return pd.DataFrame(
        {
            "name": [f"person {i}" for i in range(count)],
            "race": np.where(other, "African-American", "Caucasian"),
            "sex": rng.choice(["Male", "Female"], count),
            "age": age,
            **counts,
            "priors_count": priors,
            "c_charge_degree": rng.choice(["F", "M"], count),
            "decile_score": 1 + pd.qcut(risk + rng.normal(size=count) / 2, 10, labels=False),
            "two_year_recid": 1 * (risk + rng.normal(size=count) > 0.5),
        }
    )


def like_nsw(count=445):
    """Simulated rows with some columns of the NSW file, which the repository does not hold."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"data_id": "simulated", "age": rng.integers(17, 50, count)})
    frame["educ"], frame["treat"] = rng.integers(6, 15, count), 1 * (rng.random(count) < 0.4)
    for name, share in {"re75": 0.4, "re78": 0.65 + 0.1 * frame["treat"]}.items():
        frame[name] = rng.gamma(1.5, 5000, count) * (rng.random(count) < share)
    return frame
