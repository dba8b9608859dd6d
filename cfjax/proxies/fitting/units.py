"""The units in which a number may be a location plus noise, and the law of that noise."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy import interpolate, special

from cfjax.nn import monotone
from cfjax.proxies.mechanisms.ordered import SCORES
from cfjax.proxies.variables import Variable
from cfjax.tables.scales import Grid

Line = tuple[np.ndarray, np.ndarray]  # knots, and standardised heights
_NEVER = 1e4  # the height at which a bound is reached
_MASSES = np.exp(-(SCORES**2) / 2) / np.exp(-(SCORES**2) / 2).sum()


def candidates(variable: Variable, x: np.ndarray) -> Iterator[Line | None]:
    """Its own units, and any logarithm or log-odds that it allows. None stands for learned cuts."""
    scale, (low, high) = variable.field.scale, variable.usual(np.array([-np.inf, np.inf]))
    is_grid = isinstance(scale, Grid)
    if is_grid and scale.edges:  # type: ignore[union-attr]
        yield None
        return
    if variable.positive:  # below the data, it nears 0 and never passes it
        falls = np.array([_NEVER, 8, 4, 2, 1, 0.5, 0])
        knots, heights = np.r_[low * np.exp(-falls), high], np.r_[low * (1 - falls), high]
        yield knots, variable.standardise(heights)
    else:
        yield np.array([low, high]), variable.standardise(np.array([low, high]))
    if is_grid:
        yield None
    elif low > 0 and high > 2 * low:
        yield _tabulated(np.log, np.exp, x, (low, high), (0, None))
        for top in (top for top in (1, 100) if top / 2 < high < top * (1 - 1e-5)):
            odds = lambda x, top=top: special.logit(x / top)  # noqa: E731
            share = lambda z, top=top: top * special.expit(z)  # noqa: E731
            yield _tabulated(odds, share, x, (low, high), (0, top))


def _tabulated(
    forward: Callable, inverse: Callable, x: np.ndarray, ends: tuple, bounds: tuple
) -> Line:
    low, high = forward(np.array(ends))
    margin = min((high - low) / 4, 1 if bounds[1] else 4)
    heights = np.linspace(low - margin, high + margin, 129)
    knots, heights = np.r_[bounds[0], inverse(heights)], np.r_[-_NEVER, heights]
    if bounds[1]:
        knots, heights = np.r_[knots, bounds[1]], np.r_[heights, _NEVER]
    return knots, (heights - forward(x).mean()) / max(forward(x).std(), 1e-6)


def quantiles(values: np.ndarray, weights: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Those of weighted values, of which each is at the middle of its own share."""
    if np.all(weights == weights[0]):
        return np.quantile(np.sort(values), shares, method="hazen")
    order = values.argsort()
    return np.interp(
        shares * weights.sum(), weights[order].cumsum() - weights[order] / 2, values[order]
    )


def noise(residuals: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A smooth curve through their quantiles, at each of `SCORES`, that has their mean.

    Beyond the rows, it goes on as a normal's would.
    """
    rows = max(weights.sum(), 4)
    reach = min(-special.ndtri(1 / rows), 4.5)
    scores = np.linspace(-reach, reach, 1 + 2 * int(np.clip(rows**0.28 / 1.6, 1, 14)))
    heights = quantiles(residuals, weights, special.ndtr(scores)) + 1e-3 * scores
    ends = np.interp([-reach, 1.5 - reach, reach - 1.5, reach], scores, heights)
    slopes = np.diff(ends)[[0, -1]] / min(1.5, 2 * reach)
    beyond = (SCORES - (inside := SCORES.clip(-reach, reach))) * slopes[1 * (SCORES > 0)]
    curve = interpolate.PchipInterpolator(scores, heights)(inside) + beyond + 1e-3 * SCORES
    return curve + np.average(residuals, weights=weights) - curve @ _MASSES


def warped(table: np.ndarray, normals: np.ndarray, rows: float) -> np.ndarray:
    """Noise whose shape is off by the error of so many rows' quantiles, for each row of `normals`.

    That error has independent coefficients on the Hermite polynomials. Those of degrees 0 and 1
    belong to the location and the scale.
    """
    degrees, reach = np.arange(2, 2 + normals.shape[1]), -special.ndtri(1 / max(rows, 4))
    waves = special.eval_hermitenorm(degrees[:, None], SCORES.clip(-reach, reach))
    waves /= np.sqrt(special.factorial(degrees + 1) * rows)[:, None]
    curves = monotone.interpolate(np.sort(SCORES + normals @ waves), SCORES, table)
    return curves + 1e-4 * SCORES + ((table - curves) @ _MASSES)[:, None]


def cuts(location: np.ndarray, scale: np.ndarray, masses: np.ndarray) -> np.ndarray:
    """Where to cut a mixture of normals so that the levels have these masses."""
    points = np.linspace(-5, 5, 21)[:, None] * scale + location
    points = np.quantile(points, np.linspace(0, 1, 161))
    below = special.ndtr((points[:, None] - location) / scale).mean(axis=1)
    wanted = (masses + 1e-3).cumsum()[:-1] / (masses + 1e-3).sum()
    found = np.interp(special.ndtri(wanted), special.ndtri(below.clip(1e-15, 1 - 1e-15)), points)
    return found + 1e-6 * np.arange(len(found))


def representatives(values: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """So many rows, spread evenly by weight over the ranks of their values."""
    order = values.argsort()
    ends = weights[order].cumsum()
    return order[ends.searchsorted((np.arange(count) + 0.5) / count * ends[-1])]
