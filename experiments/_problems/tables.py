"""Simulated tables whose rows are known in every group.

Each function gives the columns, causes first, and the label's mean, all of shape (groups, rows).
`g` is the group's index, and `u` draws one standard normal for each individual.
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
    codes: tuple[str, ...] = ()  # numbers that a model should read as labels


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


def count(rate: np.ndarray, u: Noise) -> np.ndarray:
    """A Poisson count, by its quantile."""
    return stats.poisson.ppf(special.ndtr(u()), rate).astype(int)


def category(levels: str, logits: list, u: Noise) -> np.ndarray:
    """One of the `levels`, which spaces separate, by Gumbel-max."""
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
    job = category("clerk sales engineer", [0, 0.4 * g, skill + degree - 1], u)
    years = count(np.exp(1 + 0.25 * np.tanh(skill) + 0.15 * g), u)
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


def diamond(g: np.ndarray, u: Noise) -> Columns:
    """A nonlinear graph of eight columns, with a product, changing spreads and a bounded column."""
    x0 = g + (1 + 0.3 * g) * u()
    x1 = -0.8 * g + u()
    x2 = np.logaddexp(0, 1.5 * x0) + 0.4 * x1 + 0.6 * u()
    x3 = 1.2 * np.sin(x0) + 0.7 * g + 0.5 * np.exp(0.3 * np.tanh(x1)) * u()
    x4 = 0.5 * x2 * np.tanh(x3) + 0.7 * u()
    x5 = 100 * special.expit(0.6 * x4 - 0.3 * x1 + 0.6 * u() - 0.5)
    x6 = np.exp(0.3 * x2 + 0.2 * g + 0.3 * u())
    x7 = 0.5 * x3 - 0.2 * x1**2 + (np.exp(0.5 * u()) - 1)
    columns = {f"x{i}": x for i, x in enumerate((x0, x1, x2, x3, x4, x5, x6, x7))}
    return columns, 0.4 * (x0 - x1 + x2 + x3 + x4 + x7) + x5 / 50 + 0.3 * x6 + 0.4 * g


def four_groups(g: np.ndarray, u: Noise) -> Columns:
    """Four groups of unequal size, each with its own mean and scale in one latent of eight."""
    mean, scale, slope = (
        np.array(v)[g] for v in ([0, 1.4, -1, 2], [1, 1.5, 0.7, 1.2], [0, 0.8, -0.5, 0.4])
    )
    z = [u() for _ in range(6)]
    z.append(0.5 * z[0] + u())
    changed = mean + slope * z[2] + scale * u()
    return _mix([*z, changed], 2), 0.8 * changed + 0.5 * z[2] - 0.5 * z[4]


def skewed_latent(g: np.ndarray, u: Noise) -> Columns:
    """One changed latent of four that are not Gaussian, with a minority of a fifth."""
    z = [3.5 * (special.ndtr(u()) - 0.5), np.sinh(0.7 * u()), np.exp(0.5 * u()) * 1.6]
    changed = -1.6 * g + (0.6 - 1.1 * g) * z[0] + (1.3 - 0.5 * g) * (np.exp(0.3 * u()) - 1) / 0.3
    return _mix([*z, changed], 3), changed + 0.5 * (z[0] + z[1])


def credit(g: np.ndarray, u: Noise) -> Columns:
    """A graph in which categories and counts cause continuous columns, with a minority of 15%."""
    region = category("north south east west", [0, 0.8 * g, -0.5 * g, 0.3], u)
    income = np.round(40_000 * np.exp(0.25 * (region == "west") - 0.35 * g + 0.45 * u()))
    level = np.log(income / 40_000)
    owner = 1.5 * level - 0.4 * g + u() > 0
    late = count(np.exp(-0.3 - 0.8 * level + 0.3 * g), u)
    usage = special.expit(-0.6 * owner + 0.3 * np.minimum(late, 4) + 0.8 * u())
    grade = np.digitize(1.2 * level - 2 * usage + 0.6 * u(), [-2, -1.3, -0.7, 0]) + 1
    savings = np.where(level + u() > 0.8, np.round(income * np.exp(0.7 * u() - 2), 2), 0)
    columns = {"region": region, "income": income, "owner": owner, "late": late, "usage": usage}
    mean = 1.5 * level + 0.4 * owner - 0.25 * late - usage + 0.2 * grade - 0.3 * g
    return columns | {"grade": grade, "savings": savings}, mean + 0.3 * (savings > 0)


def survey(g: np.ndarray, u: Noise) -> Columns:
    """A small table of three groups: a nonlinear graph whose scores are rounded."""
    x0 = 0.8 * g + u()
    x1 = 1.3 * np.tanh(x0 - 0.8) + 0.4 * (g == 1) + 0.7 * u()
    x2 = 0.4 * x1**2 + 0.4 * x0 + (0.8 - 0.15 * g) * u()
    x3 = 0.7 * x1 - 0.3 * g + 0.8 * u()
    columns = {"x0": np.round(x0, 1), "x1": np.round(10 * x1 + 50), "x2": x2, "x3": np.round(x3, 2)}
    return columns, 0.6 * (x0 + x1) + 0.4 * (x2 + x3) + 0.2 * g


def employer(g: np.ndarray, u: Noise) -> Columns:
    """The group tilts the choice among 300 employers, which differ in size and in what they pay."""
    pay, size = np.random.default_rng(4).normal(size=(2, 300))
    names = [f"firm-{i}" for i in range(300)]
    chosen = category(
        " ".join(names), [0.5 * size[i] + (1.5 * g - 0.75) * pay[i] for i in range(300)], u
    )
    skill = 0.2 * g + u()
    places = pd.Index(names).get_indexer(chosen.ravel()).reshape(chosen.shape)
    return {"employer": chosen, "skill": skill}, 2 * pay[places] + 0.3 * skill


def postcode(g: np.ndarray, u: Noise) -> Columns:
    """Income and the group decide among three kinds of district, each with 30 integer postcodes."""
    codes = np.random.default_rng(5).choice(np.arange(10_000, 100_000), (3, 30), replace=False)
    income = 0.3 * g + u()
    district = np.digitize(0.5 * income + 1.2 * g + u(), [0.2, 1.2])
    code = codes[district, (30 * special.ndtr(u())).astype(int)]
    return {"income": income, "postcode": code}, 1.5 * district + 0.3 * income


def rank(g: np.ndarray, u: Noise) -> Columns:
    """A score is seen only through its rank, in which no two rows tie."""
    hours = 0.2 * g + u()
    score = 0.5 * hours + g + u()
    places = stats.rankdata(score, method="ordinal").reshape(score.shape)
    return {"hours": hours, "rank": places}, 4 * places / places.size + 0.3 * hours


def unreported(g: np.ndarray, u: Noise) -> Columns:
    """The group changes who leaves their income blank, and that is what the label follows."""
    tenure = 0.2 * g + u()
    blank = 1.3 * g - 0.3 * tenure + u() > 1.4
    income = np.where(blank, np.nan, np.round(30_000 * np.exp(0.2 * tenure + 0.3 * u())))
    return {"tenure": tenure, "income": income}, 0.3 * tenure - 2.5 * blank


# The defaults were tuned on these, and on random graphs and mixings like them.
EARLIER = {
    "chain": Recipe(chain, 10_000, (0.5, 0.5), "graph"),
    "one_latent": Recipe(one_latent, 10_000, (0.6, 0.4), "latent"),
    "payroll": Recipe(payroll, 8_000, (0.6, 0.25, 0.15), "graph"),
    "small_shift": Recipe(small_shift, 1_500, (0.7, 0.3), "graph"),
}
# These were written after the defaults were fixed.
LATER = {
    "diamond": Recipe(diamond, 20_000, (0.65, 0.35), "graph"),
    "four_groups": Recipe(four_groups, 12_000, (0.4, 0.3, 0.2, 0.1), "latent"),
    "skewed_latent": Recipe(skewed_latent, 6_000, (0.8, 0.2), "latent"),
    "credit": Recipe(credit, 10_000, (0.85, 0.15), "graph"),
    "survey": Recipe(survey, 2_000, (0.5, 0.3, 0.2), "graph"),
}
# In these, the effect runs through a column that is no plain number or category.
AWKWARD = {
    "employer": Recipe(employer, 6_000, (0.5, 0.5), "latent"),
    "postcode": Recipe(postcode, 4_000, (0.6, 0.4), "latent", ("postcode",)),
    "rank": Recipe(rank, 4_000, (0.5, 0.5), "latent"),  # as many as test rows: ranks share a scale
    "unreported": Recipe(unreported, 4_000, (0.6, 0.4), "latent"),
}
SETS = {"earlier": EARLIER, "later": LATER, "awkward": AWKWARD}
TABLES = EARLIER | LATER | AWKWARD
