"""Observational studies with a treatment x, a mediator m and an outcome y.

Each function gives the rows under an intervention. With one `rng`, they are the same units.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

Columns = dict[str, np.ndarray]
Forced = float | np.ndarray | None


def _or(forced: Forced, natural: np.ndarray) -> np.ndarray:
    return natural if forced is None else forced + 0 * natural


def linear(u: np.ndarray, x: Forced = None, m: Forced = None) -> Columns:
    """Normal noise, and straight lines."""
    z, w = u[0], 0.4 * u[0] + u[1]
    x = _or(x, 1 * (0.6 * z - 0.4 * w + u[2] > 0.2))
    m = _or(m, 0.8 * x + 0.5 * z + u[3])
    return {"z": z, "w": w, "x": x, "m": m, "y": x + 0.7 * m + z - 0.5 * w + u[4]}


def curved(u: np.ndarray, x: Forced = None, m: Forced = None) -> Columns:
    """Curved confounding, an effect that varies, and skewed noise whose scale varies."""
    z, w = u[0], np.exp(0.3 * u[0] + 0.4 * u[1])
    x = _or(x, 1 * (np.tanh(z) + 0.4 * np.cos(2 * z) - 0.5 * np.log(w) + 1.2 * u[2] > 0.2))
    m = _or(m, x * (0.6 + 0.3 * z) + np.sin(z) + 0.8 * u[3])
    mean = x * (1 + 0.5 * z) + np.tanh(m) * (1 + x / 2) + 0.4 * z**2 + np.sin(2 * z) + np.log(w)
    return {"z": z, "w": w, "x": x, "m": m, "y": mean + (1 + x / 2) * np.expm1(0.5 * u[4])}


def mixed(u: np.ndarray, x: Forced = None, m: Forced = None) -> Columns:
    """A category among the confounders, and flags for the mediator and the outcome."""
    z, w = u[0], np.digitize(0.5 * u[0] + u[1], [-0.5, 0.7])
    x = _or(x, 1 * (0.5 * z + 0.5 * (w == 1) + u[2] > 0.3))
    m = _or(m, 1 * (0.8 * x - 0.3 * z + u[3] > 0.4))
    y = 1 * (0.5 * x + 0.6 * m + 0.4 * x * m + 0.5 * abs(z) - 0.6 * (w == 2) + u[4] > 0.9)
    return {"z": z, "w": np.array(["a", "b", "c"])[w], "x": x, "m": m, "y": y}


def earnings(u: np.ndarray, x: Forced = None, m: Forced = None) -> Columns:
    """A rounded confounder, and an outcome that is 0 in a quarter of the rows and skewed above."""
    z, w = np.round(40 + 10 * u[0]), 0.3 * u[0] + u[1]
    x = _or(x, 1 * ((z - 40) / 20 + 0.4 * w + u[2] > 0.3))
    m = _or(m, special.expit(0.7 * x + (z - 40) / 30 + 0.8 * u[3]))
    pay = np.exp(0.2 * x + 0.8 * m + 0.25 * w - ((z - 45) / 30) ** 2 + (0.4 + 0.1 * x) * u[4])
    return {"z": z, "w": w, "x": x, "m": m, "y": pay * (0.4 * x + 0.3 * w + u[5] > -0.5)}


STUDIES: dict[str, Callable[..., Columns]] = {
    f.__name__: f for f in (linear, curved, mixed, earnings)
}
GRAPH = {"w": ["z"], "x": ["z", "w"], "m": ["x", "z"], "y": ["x", "m", "z", "w"]}


class Effects(NamedTuple):
    """The average effect, that on the treated, and the natural direct effect."""

    ate: float
    ett: float
    nde: float


@functools.cache
def truth(study: str, units: int = 4_000_000) -> Effects:
    """From the same units in each world."""
    rows, u = STUDIES[study], np.random.default_rng(0).normal(size=(6, units))
    control, treated = rows(u, x=0), rows(u, x=1)
    gain, direct = treated["y"] - control["y"], rows(u, 1, control["m"])["y"] - control["y"]
    return Effects(gain.mean(), gain[rows(u)["x"] == 1].mean(), direct.mean())


def table(study: str, rows: int, has_gaps: bool, rng: np.random.Generator) -> pd.DataFrame:
    """With gaps, a sixth of z is missing by y, and of m by x, so that whole rows would mislead."""
    frame = pd.DataFrame(STUDIES[study](rng.normal(size=(6, rows))))
    if has_gaps:
        high = frame["y"] > frame["y"].mean()
        frame["z"] = frame["z"].mask(rng.random(rows) < np.where(high, 0.3, 0.05))
        frame["m"] = frame["m"].mask(rng.random(rows) < np.where(frame["x"], 0.25, 0.08))
    return frame
