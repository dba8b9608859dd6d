"""How well each mechanism predicts held-out rows, and where the rows contradict the graph."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

from cfjax import _compilation
from cfjax._chunks import in_chunks
from cfjax.nn import causal, observation
from cfjax.proxies.design import Design, States
from cfjax.proxies.flow import spread_out
from cfjax.proxies.mechanisms import Mechanisms
from cfjax.proxies.variables import POWER, Variable
from cfjax.tables.scales import Grid

_POINTS = 256  # that stand for a district's hidden causes
_LEVEL = 1e-3  # the chance of any false alarm
_MISSED, _MISFIT = 0.002, 0.02  # the least dependence, in nats, that is worth a warning


class Score(NamedTuple):
    """For each row, how a cell compares with its prediction from the variables before it."""

    log_likelihood: np.ndarray  # of its coordinate
    surprise: np.ndarray  # its predicted quantile; or for each level, its count less its chance


def posterior(
    design: Design, fitted: Mechanisms, district: list[str], states: States, x: States
) -> tuple[np.ndarray, dict[str, tuple[jax.Array, jax.Array]]]:
    """For one row, points of the hidden causes, and at each a variable's likelihood and noise."""
    hidden, found = design.hidden(district), {}
    points = special.ndtri(spread_out(_POINTS, len(hidden)))
    for name in district:

        def at(latents: jax.Array, name: str = name) -> tuple[jax.Array, jax.Array]:
            layout, (network, curves) = design[name].layout, fitted[name]
            heads = network(design.inputs(name, states, latents))
            code, terms = causal.invert(layout, curves, heads, x[name])
            if curves is not None:
                return terms.sum(), jax.nn.sigmoid(code)
            return terms.sum(), code - observation.expected(layout, heads)

        found[name] = jax.vmap(at)(jnp.asarray(points[:, np.isin(hidden, design.hidden([name]))]))
    return points, found


@functools.partial(_compilation.jit, static=1)
def _score(design: Design, fitted: Mechanisms, states: States, x: States) -> dict[str, Score]:
    def row(cells: tuple[States, States]) -> dict[str, Score]:
        scores = {}
        for district in (names for names in design.graph.districts if names[0] in fitted):
            points, found = posterior(design, fitted, district, *cells)
            log_weights = jax.nn.log_softmax(jnp.zeros(len(points)))
            for name, (terms, surprise) in found.items():
                total = jax.nn.logsumexp(log_weights + terms)
                scores[name] = Score(total, jnp.exp(log_weights) @ surprise)  # type: ignore[arg-type]
                log_weights += terms - total
        return scores

    return jax.vmap(row)((states, x))


def score(design: Design, fitted: Mechanisms, states: dict, x: dict) -> dict[str, Score]:
    """The scores of the variables that have mechanisms, on rows with the coordinates `x`."""
    run = functools.partial(_score, design, jax.device_put(fitted))
    return jax.tree.map(lambda v: v.astype(float), in_chunks(run, states, x))


def summarise(variable: Variable, numbers: np.ndarray, held_out: Score) -> tuple[float, ...]:
    """The mean log-likelihood in the data's units, its standard error, and the calibration."""
    terms, scale = held_out.log_likelihood, variable.field.scale
    if isinstance(scale, Grid):
        bounds, place = np.array(scale.bounds), scale.nearest(numbers)
        terms = terms + np.log(np.diff(bounds)[place])
        if scale.edges:
            step = np.searchsorted(scale.edges, bounds[place + 1]) - 1
            terms -= np.log(np.diff(scale.edges)[step])
    elif scale is not None:
        terms = terms - np.log(variable.spread)
    if scale is None:
        gap = abs(held_out.surprise.mean(axis=0)).max()
    else:
        gap = stats.kstest(held_out.surprise[:, 0], "uniform").statistic
    return float(terms.mean()), float(stats.sem(terms)), float(gap)


def doubts(design: Design, seen: dict[str, np.ndarray], scores: dict[str, Score]) -> list[str]:
    """Tests that each variable's noise is independent of the variables before it.

    It tests the noise's mean and spread against each variable's features, one variable at a time.
    """
    order, missed, found = design.graph.variables, [], []
    views = {name: _views(design[name], seen[name]) for name in order}
    level = _LEVEL / (len(order) * (len(order) + 1) / 2)
    for district in design.graph.districts:
        for place, name in enumerate(district):
            noise = scores[name].surprise
            if design[name].field.scale is not None:
                noise = np.polynomial.legendre.legvander(2 * noise[:, 0] - 1, 2)[:, 1:]
            noise = _whiten(noise - noise.mean(axis=0))
            near = {v for own in district[: place + 1] for v in (own, *design.graph.parents(own))}
            near = [v for v in order[: order.index(name)] if v in near]  # type: ignore[assignment]
            given = _whiten(np.column_stack([np.ones(len(noise)), *(seen[v] for v in near)]))
            if any(_dependence(noise, views[v], level) > _MISFIT for v in near):
                found.append(
                    f"the mechanism for {name!r} fits poorly: its noise depends on its causes"
                )
            for other in (v for v in order[: order.index(name)] if v not in near):
                rest = (v - given @ (given.T @ v) / len(v) for v in (noise, views[other]))
                if (nats := _dependence(*rest, level)) > _MISSED:  # type: ignore[call-arg]
                    missed.append((nats, other, name))
    if missed:
        pairs = [f"{a!r} and {b!r}" for _, a, b in sorted(missed, reverse=True)]
        more = f" (and {len(pairs) - 3} more pairs)" * (len(pairs) > 3)
        found.insert(
            0,
            f"the data contradict the graph: it leaves no room for the dependence between "
            f"{'; '.join(pairs[:3])}{more}. An edge or a hidden cause may be missing",
        )
    return found


def _views(variable: Variable, seen: np.ndarray) -> np.ndarray:
    """A few features that outliers cannot upset."""
    if variable.field.scale is not None:
        seen = seen[:, np.array(variable.roles) != POWER][:, 1:]
        seen = np.column_stack([seen, seen[:, 0] ** 2])
    return _whiten(seen - seen.mean(axis=0))


def _whiten(x: np.ndarray) -> np.ndarray:
    """Orthogonal columns of mean square 1 with the same span, the widest first."""
    directions, sizes, _ = np.linalg.svd(x, full_matrices=False)
    return directions[:, sizes > 1e-3 * len(x) ** 0.5] * len(x) ** 0.5


def _dependence(left: np.ndarray, right: np.ndarray, level: float) -> float:
    """About the mutual information of two sets of features, or 0 if it could be chance."""
    products = (left[:, :8, None] * right[:, None, :16]).reshape(len(left), -1)
    # Their own second moments scale the products, so no cell that is rare can raise an alarm.
    white = _whiten(products)
    statistic, freedom = len(left) * np.sum(white.mean(axis=0) ** 2), white.shape[1]
    if not freedom or stats.chi2.sf(statistic, freedom) > level:
        return 0.0
    return float(statistic - freedom) / (2 * len(left))
