"""Random queries in confounded linear-Gaussian models, with their answers from SciPy."""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist
from scipy import stats

from cfjax import SCM, Var
from cfjax.scm import Event


class Problem(NamedTuple):
    """A batch of queries of one shape."""

    model: SCM
    event: Event
    worlds: int
    reference: Callable[[], np.ndarray]  # SciPy's numerical integrals, and their standard errors


def problems(
    rng: np.random.Generator, queries: int, size: int, worlds: int, shapes: int = 1
) -> list[Problem]:
    """Batches of random shapes, on one random model with `size` variables."""
    weights = rng.choice([-1, 1], (size, size + 2)) * rng.uniform(0.4, 1.2, (size, size + 2))
    edges = np.tril(weights[:, :size] * (rng.random((size, size)) < 0.6), -1)
    shared = np.stack([rng.permutation(size) < 2 for _ in range(2)], axis=1)
    loads = np.hstack([np.eye(size), shared]) * weights
    model = _model(edges, loads)
    return [_problem(rng, model, edges, loads, queries, worlds) for _ in range(shapes)]


def _problem(
    rng: np.random.Generator,
    model: SCM,
    edges: np.ndarray,
    loads: np.ndarray,
    queries: int,
    worlds: int,
) -> Problem:
    """Boxes and tails on one or two variables in each world, the first being factual."""
    # Every condition holds at one unit, often an unusual one, so that no event is empty.
    size = len(edges)
    unit = rng.normal(size=(size + 2, queries)) * rng.uniform(1, 3, queries)

    rows: list[np.ndarray] = []
    events, lows, highs = [], [], []
    for world in range(worlds):
        forced = {int(i): rng.normal(size=queries) for i in rng.choice(size - 1, min(world, 1))}
        free = ~np.isin(np.arange(size), list(forced))
        solve = np.linalg.inv(np.eye(size) - edges * free[:, None])
        for i in rng.choice(np.flatnonzero(free), rng.integers(1, 3), replace=False):
            row = solve[i] @ (loads * free[:, None])
            scale, mean = np.linalg.norm(row), sum(solve[i, j] * x for j, x in forced.items())
            if _is_singular([*rows, row / scale]):
                continue
            y = Var(f"x{i}").do(**{f"x{j}": x for j, x in forced.items()})
            widths = 10 ** rng.uniform(-2, 0, queries) * rng.uniform(0.1, 1, (2, queries))
            low, high = row @ unit / scale + widths * [[-1], [1]]
            match rng.choice(["box", "box", "above", "below"]):
                case "box":
                    events.append(y.between(mean + scale * low, mean + scale * high))
                case "above":
                    events.append(y > mean + scale * low)
                    high = high + np.inf
                case "below":
                    events.append(y < mean + scale * high)
                    low = low - np.inf
            rows.append(row / scale)
            lows.append(low)
            highs.append(high)
    bounds = zip(np.transpose(lows), np.transpose(highs), strict=True)
    (own,) = rng.spawn(1)  # or the next problem would depend on how SciPy draws

    @functools.cache
    def reference() -> np.ndarray:
        return np.transpose([_integrate(own, np.array(rows), *pair) for pair in bounds])

    return Problem(model, functools.reduce(operator.and_, events), worlds, reference)


def _model(edges: np.ndarray, loads: np.ndarray) -> SCM:
    noises = [f"u{i}" for i in range(loads.shape[1])]
    names = np.array([*(f"x{i}" for i in range(len(edges))), *noises])

    def combine(weights: list[float], *inputs: jax.Array) -> jax.Array:
        return functools.reduce(operator.add, map(operator.mul, weights, inputs))

    equations = {
        f"x{i}": (names[row != 0].tolist(), functools.partial(combine, row[row != 0].tolist()))
        for i, row in enumerate(np.hstack([edges, loads]))
    }
    return SCM(dict.fromkeys(noises, dist.Normal()), equations)


def _leaders(rows: np.ndarray) -> np.ndarray:
    """For each row, the first that equals it. Worlds often differ by a constant alone."""
    return (rows @ rows.T > 1 - 1e-12).argmax(axis=1)


def _is_singular(rows: list[np.ndarray]) -> bool:
    return np.linalg.matrix_rank(rows, 1e-6) < len(set(_leaders(np.array(rows))))


def _integrate(
    rng: np.random.Generator, rows: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[float, float]:
    """P(low < rows @ u < high) for standard normal u, and its standard error."""
    leaders = _leaders(rows)
    kept = np.unique(leaders)
    ends = np.array([(low[leaders == i].max(), high[leaders == i].min()) for i in kept])
    signs = np.where(ends.sum(axis=1, keepdims=True, where=np.isfinite(ends)) > 0, -1, 1)
    ends, rows = np.sort(signs * ends), signs * rows[kept]  # Φ is precise in its lower tail
    # SciPy's rule for two dimensions has no relative precision, so add two that hold always.
    covariance = np.eye(len(kept) + 2)
    covariance[2:, 2:] = rows @ rows.T
    low, high = np.vstack([[(-np.inf, np.inf)] * 2, ends]).T
    integrate = functools.partial(stats.multivariate_normal.cdf, maxpts=20_000, abseps=0, rng=rng)
    repeats = [integrate(high, cov=covariance, lower_limit=low) for _ in range(4)]
    return float(np.mean(repeats)), stats.sem(repeats)
