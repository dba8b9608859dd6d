"""How well each mechanism predicts held-out rows, and where the rows contradict the graph."""

from collections.abc import Collection

import numpy as np
from scipy import spatial, special

from cfjax.proxies.design import Design
from cfjax.proxies.fitting.confounded import DistrictFit
from cfjax.proxies.mechanisms.base import Score
from cfjax.proxies.runs import Numbers
from cfjax.proxies.variables import Variable

_LEVEL = 1e-3  # the chance of any false alarm
_MISSED, _MISFIT = 0.002, 0.02  # the least dependence, in nats, that is worth a warning
_UNSETTLED = 1e-4  # the deviance in each row that EM may leave
_NEIGHBOURS, _PATTERN, _CLEAR = 10, 0.01, 4.0  # rows; nats; and standard errors
_MOST_SEARCHED = 40_000  # cells
_MOST_LEVELS = 100  # of a category that a network is tried for


def summarise(variable: Variable, held_out: Score) -> tuple[float, ...]:
    """The mean log-likelihood, its standard error, and the calibration."""
    terms, surprise = held_out
    if len(terms) < 2:
        return (np.nan,) * 3
    if variable.field.scale is None:
        gap = abs(surprise.mean(axis=0)).max()
    else:  # Kolmogorov's distance
        middles = (np.arange(len(terms)) + 0.5) / len(terms)
        gap = abs(np.sort(surprise[:, 0]) - middles).max() + 0.5 / len(terms)
    return float(terms.mean()), float(terms.std(ddof=1) / len(terms) ** 0.5), float(gap)


def leaves_pattern(
    design: Design, name: str, rows: Numbers, score: Score, rng: np.random.Generator
) -> bool:
    """Whether rows with like parents have like noise, which a richer mechanism could then fit."""
    parents = [design[parent] for parent in design.graph.parents(name)]
    if not parents or design[name].column.size > _MOST_LEVELS:
        return False
    count = min(len(rows[name]), _MOST_SEARCHED // len(parents))
    noise = _moments(design[name], score, 4)[:count, :8]
    places = np.hstack([_position(parent, rows[parent.name][:count]) for parent in parents])
    places += 1e-4 * rng.normal(size=places.shape)
    near = spatial.KDTree(places).query(places, min(_NEIGHBOURS + 1, count), eps=0.5)[1][:, 1:]
    shared = np.sum(noise * noise[near].mean(axis=1), axis=1)
    stderr = (2 * shared.var() / count) ** 0.5  # most pairs count twice
    return bool(shared.mean() > max(2 * _PATTERN, _CLEAR * stderr))


def _position(variable: Variable, x: np.ndarray) -> np.ndarray:
    """Where rows lie: by their normal scores, or far apart for each level."""
    if variable.field.scale is None:
        return 3 * x[:, None]
    return np.interp(variable.standardise(x), variable.knots, variable.scores)[:, None]


def _moments(variable: Variable, score: Score, degree: int) -> np.ndarray:
    noise = score.surprise
    if variable.field.scale is not None:
        noise = np.polynomial.legendre.legvander(2 * noise[:, 0] - 1, degree)[:, 1:]
    return _whiten(noise - noise.mean(axis=0))


def doubts(
    design: Design, rows: Numbers, scores: dict[str, Score], tables: Collection[DistrictFit] = ()
) -> tuple[tuple[str, ...], tuple[tuple[str, ...], ...]]:
    """Messages, and the sets of variables among which the data contradict the graph.

    It tests the mean and the spread of each variable's noise against each earlier variable, and
    whether the tables of confounded variables could reproduce their counts.
    """
    order, missed, found, conflicts = design.graph.variables, [], [], []
    saturated = {name for fit in tables for name in fit.district}
    views = {name: _views(design[name], rows[name]) for name in order}
    level = _LEVEL / (len(order) * (len(order) + 1) / 2)
    for district in design.graph.districts:
        for place, name in enumerate(district):
            noise = _moments(design[name], scores[name], 2)[:, :8]
            earlier = order[: order.index(name)]
            near = [v for v in design.family(district[: place + 1]) if v in earlier]
            given = _whiten(np.column_stack([np.ones(len(noise)), *(views[v] for v in near)]))
            if name not in saturated and any(
                _dependence(noise, views[v], level) > _MISFIT for v in near
            ):
                found.append(
                    f"the mechanism for {name!r} fits poorly: its noise depends on its causes"
                )
            for other in (v for v in earlier if v not in near):
                pair = noise, views[other][:, :16]
                rest = (v - given @ (given.T @ v) / len(v) for v in pair)
                if (nats := _dependence(*rest, level)) > _MISSED:  # type: ignore[call-arg]
                    missed.append((nats, other, name))
    for fit in tables:
        # The freedom is more than a constraint has, which makes up for the looser level.
        deviance, freedom = fit.misfit()
        if deviance < max(special.chdtri(freedom, 10 * _LEVEL), _UNSETTLED * fit.counts.sum()):
            continue
        conflicts.append(fit.tally.names)
        found.insert(
            0,
            "the data contradict the graph: no hidden causes can give the counts of "
            f"{', '.join(map(repr, fit.tally.names))}, which break a constraint such as the "
            "instrumental inequality",
        )
    if missed:
        pairs = [f"{a!r} and {b!r}" for _, a, b in sorted(missed, reverse=True)]
        more = f" (and {len(pairs) - 3} more pairs)" * (len(pairs) > 3)
        found.insert(
            0,
            f"the data contradict the graph: it leaves no room for the dependence between "
            f"{'; '.join(pairs[:3])}{more}. An edge or a hidden cause may be missing",
        )
    return tuple(found), (*conflicts, *((a, b) for _, a, b in missed))


def _views(variable: Variable, x: np.ndarray) -> np.ndarray:
    """A few features that outliers cannot upset."""
    numbers = variable.numbers
    if variable.field.scale is None or (numbers is not None and len(numbers) <= 16):
        seen = 1.0 * (variable.field.snap(x)[:, None] == numbers)
    else:
        state = variable.standardise(variable.usual(x)).clip(-3, 3)
        seen = np.column_stack([_position(variable, x) ** [1, 2, 3], state])
    return _whiten(seen - seen.mean(axis=0))


def _whiten(x: np.ndarray) -> np.ndarray:
    """Orthogonal columns of mean square 1 with the same span, the widest first."""
    variances, directions = np.linalg.eigh(x.T @ x / len(x))
    kept = np.flatnonzero(variances > 1e-6)[::-1]
    return x @ (directions[:, kept] / variances[kept] ** 0.5)


def _dependence(left: np.ndarray, right: np.ndarray, level: float) -> float:
    """About the mutual information of two sets of features, or 0 if it could be chance."""
    products = (left[:, :8, None] * right[:, None, :16]).reshape(len(left), -1)
    # Their own second moments scale the products, so no cell that is rare can raise an alarm.
    white = _whiten(products)
    statistic, freedom = len(left) * np.sum(white.mean(axis=0) ** 2), white.shape[1]
    if not freedom or special.chdtrc(freedom, statistic) > level:
        return 0.0
    return float(statistic - freedom) / (2 * len(left))
