"""Simulated tables whose rows are known in every group.

Each function gives every individual's columns in every group, of shape (groups, rows), causes first,
and the label's mean. `g` is the group's index, and `u` draws one standard normal for each individual.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

Noise = Callable[[], np.ndarray]
Columns = tuple[dict[str, np.ndarray], np.ndarray]


class Recipe(NamedTuple):
    """A table's equations, its size, and what is true of it."""

    equations: Callable[[np.ndarray, Noise], Columns]
    rows: int
    shares: tuple[float, ...]
    structure: str  # "graph" if the columns' order is causal, and otherwise "latent"


class Simulated(NamedTuple):
    """Individuals in every group. The columns are shuffled, and include "group"."""

    worlds: list[pd.DataFrame]
    a: np.ndarray
    y: np.ndarray
    order: list[str] | None

    @property
    def observed(self) -> pd.DataFrame:
        """Each individual's row in its own group."""
        return pd.concat(w[self.a == g] for g, w in enumerate(self.worlds)).sort_index()


def simulate(recipe: Recipe, rng: np.random.Generator, rows: int) -> Simulated:
    """Draws individuals. The label is its mean plus standard normal noise."""
    g = np.arange(len(recipe.shares))[:, None]
    columns, mean = recipe.equations(g, lambda: rng.normal(size=rows))
    order = list(columns) if recipe.structure == "graph" else None
    columns["group"] = np.array(list("abcdef"))[g]
    names = np.random.default_rng(0).permutation(list(columns)).tolist()
    full = {name: np.broadcast_to(columns[name], (len(g), rows)) for name in names}
    worlds = [pd.DataFrame({name: full[name][group] for name in names}) for group in range(len(g))]
    a = rng.choice(len(g), rows, p=recipe.shares)
    return Simulated(worlds, a, mean[a, np.arange(rows)] + rng.normal(size=rows), order)


def _mix(latents: list[np.ndarray], seed: int) -> dict[str, np.ndarray]:
    """A fixed linear mixing that is not orthogonal."""
    size = len(latents)
    matrix = np.eye(size) + 0.6 * np.random.default_rng(seed).normal(size=(size, size))
    mixed = np.tensordot(matrix, np.broadcast_arrays(*latents), 1)
    return {f"x{i}": column for i, column in enumerate(mixed)}


def _count(rate: np.ndarray, u: Noise) -> np.ndarray:
    return stats.poisson.ppf(special.ndtr(u()), rate).astype(int)


def _category(levels: str, logits: list, u: Noise) -> np.ndarray:
    totals = [logit - np.log(-special.log_ndtr(u())) for logit in logits]
    return np.array(levels.split())[np.argmax(np.broadcast_arrays(*totals), axis=0)]


def chain(g: np.ndarray, u: Noise) -> Columns:
    """A nonlinear graph of continuous columns, one of them skewed."""
    x0 = 1.2 * g + u()
    x1 = 1.5 * np.tanh(x0) + 0.5 * g + 0.6 * u()
    x2 = np.exp(0.4 * x1 + 0.3 * g + 0.4 * u())
    x3 = 0.3 * x0**2 - 0.5 * x1 + (0.5 + 0.3 * g) * u()
    x4 = np.sin(x1) + 0.6 * x3 + 0.5 * u()
    x5 = 0.5 * x0 + np.log(x2) + 0.7 * u()
    columns = {"x0": x0, "x1": x1, "x2": x2, "x3": x3, "x4": x4, "x5": x5}
    return columns, 0.5 * (x0 + x1 + x3 + x5) + 0.4 * x2 + np.tanh(x4) + 0.5 * g


def one_latent(g: np.ndarray, u: Noise) -> Columns:
    """The group changes one latent's mean, scale and dependence on another."""
    z = [u() for _ in range(5)]
    changed = 1.5 * g + (0.2 + 0.8 * g) * z[0] + (1 + 0.6 * g) * u()
    return _mix([*z, changed], 1), changed + z[0] + 0.5 * z[1]


def payroll(g: np.ndarray, u: Noise) -> Columns:
    """A graph of mixed types, with three groups of unequal size."""
    skill = 0.6 * g + u()
    degree = skill + 0.3 * g + u() > 0.8
    job = _category("clerk sales engineer", [0, 0.4 * g, skill + degree - 1], u)
    years = _count(np.exp(1 + 0.25 * np.tanh(skill) + 0.15 * g), u)
    pay = 30_000 * np.exp(0.2 * skill + 0.3 * (job == "engineer") + 0.1 * g + 0.25 * u())
    bonus = np.maximum(0.5 * skill + u() - 1.5, 0) * 4_000
    columns = {"skill": skill, "degree": degree, "job": job, "years": years, "pay": pay}
    mean = 0.6 * skill + 0.5 * degree + 0.1 * years + pay / 20_000 + bonus / 8_000 + 0.3 * g
    return columns | {"bonus": bonus}, mean


def small_shift(g: np.ndarray, u: Noise) -> Columns:
    """A small table in which the group only shifts linear mechanisms, so a mean shift is right."""
    x0 = g + u()
    x1 = 0.7 * x0 + 0.5 * g + u()
    x2 = 0.5 * x1 - 0.4 * x0 + u()
    x3 = 0.6 * x2 + 0.8 * g + u()
    return {"x0": x0, "x1": x1, "x2": x2, "x3": x3}, x0 + 0.5 * (x1 + x2 + x3)


# The defaults were tuned on these, and on random graphs and mixings like them.
EARLIER = {
    "chain": Recipe(chain, 10_000, (0.5, 0.5), "graph"),
    "one_latent": Recipe(one_latent, 10_000, (0.6, 0.4), "latent"),
    "payroll": Recipe(payroll, 8_000, (0.6, 0.25, 0.15), "graph"),
    "small_shift": Recipe(small_shift, 1_500, (0.7, 0.3), "graph"),
}
LATER: dict[str, Recipe] = {}
TABLES = EARLIER | LATER
