"""Proxies of the benchmark models, and the fairness model's effects as sums of boxes."""

import jax
import numpy as np
import pandas as pd

import cfjax
from cfjax.proxies import Proxy
from cfjax.scm import SCM, Box
from cfjax.scm.boxes import owners
from experiments._studies.proposals import TOLERANCE

EFFECTS = ("ate", "ett", "nde", "ctf_de")


def table(key: jax.Array, model: SCM, rows: int) -> pd.DataFrame:
    """Observed units. A vector of bits becomes one category."""
    return pd.DataFrame(
        {
            name: np.asarray(x)
            if x.ndim == 1
            else pd.Categorical(np.packbits(x, axis=1) @ [256, 1])
            for name, x in model.sample(key, rows).items()
        }
    )


def fit(seed: int, model: SCM, rows: int, method: str = "auto") -> Proxy:
    """A proxy from a fresh table and the true graph."""
    data_key, key = jax.random.split(jax.random.key(seed))
    return cfjax.fit_scm(key, table(data_key, model, rows), model.graph, method=method)  # type: ignore[arg-type]


def terms(model: SCM, effect: str) -> Box:
    """The events whose probabilities `combine` takes, with worlds as in `exom.Effect`."""
    worlds: list[list[tuple[dict, dict]]] = [[({"x": 1}, {"y": 1})]]
    if effect in ("nde", "ctf_de"):
        worlds = [[({"x": 1, "w": w}, {"y": 1}), ({"x": 0}, {"w": w})] for w in (0, 1)]
    worlds.append([({"x": 0}, {"y": 1})])
    if effect in ("ett", "ctf_de"):
        worlds = [[*term, ({}, {"x": 1})] for term in [*worlds, []]]
    shape = len(worlds), max(map(len, worlds)), len(model.variables)
    forced, seen = np.zeros(shape, bool), np.full(shape, np.nan)
    for index, term in enumerate(worlds):
        for world, (do, observed) in enumerate(term):
            for name, value in (do | observed).items():
                place = index, world, model.variables.index(name)
                forced[place], seen[place] = name in do, value
    values, seen = np.where(forced, seen, 0)[..., owners(model)], seen[..., owners(model)]
    low, high = (np.where(np.isnan(seen), end, seen) for end in (-np.inf, np.inf))
    return Box(forced, values, low, high).widen(TOLERANCE)


def combine(effect: str, chances: np.ndarray) -> np.ndarray:
    """The effect, from the probabilities of its terms in the last axis."""
    if effect in ("ett", "ctf_de"):
        with np.errstate(divide="ignore", invalid="ignore"):
            chances = chances[..., :-1] / chances[..., -1:]
    return chances[..., :-1].sum(axis=-1) - chances[..., -1]
