"""The likelihoods of a column given its heads, with their derivatives, for `regressions`.

Calling one gives the rows' total log-likelihood, its slope in each row's heads, which is the row's
score, and its slope in the likelihood's own parameters. Those have normal priors about 0.
"""

import numpy as np
from scipy import special, stats

from cfjax.nn import ordered

Slopes = tuple[float, list[np.ndarray], np.ndarray]

_FAR = 40.0  # logits; stands for infinity


class Levels:
    """A flag or a category, with a logit for each of its coordinates."""

    def __init__(self, cells: np.ndarray) -> None:
        self.cells, self.heads = np.ascontiguousarray(cells.T), [cells.shape[1]]
        self.precisions = self.information = np.zeros(0)

    def __call__(self, heads: list[np.ndarray], extras: np.ndarray) -> Slopes:
        logits = np.ascontiguousarray(heads[0].T).clip(-_FAR, _FAR)
        total = (odds := np.exp(logits)).sum(axis=0) + (len(odds) == 1)
        value = np.sum(self.cells * logits) - np.log(total).sum()
        return value, [(self.cells - odds / total).T], extras

    def frees_groups(self, heads: list[np.ndarray], extras: np.ndarray) -> bool:
        """Never: the groups' own terms already give each any shares."""
        return False


class Steps:
    """An ordered column: P(step < k) = σ((threshold k − location) / scale).

    The heads are the location and the scale's logarithm. Its own parameters stretch the gaps
    between the thresholds, which start where the column's shares put them.
    """

    def __init__(self, step: np.ndarray, a: np.ndarray, count: int) -> None:
        self.heads, self.a, self.shape = [1, 1], a, (a.max() + 1, count)
        self.places = a * (count + 1) + step  # of each row's lower threshold
        self.counts = np.bincount(a * count + step, minlength=np.prod(self.shape))
        self.counts = self.counts.reshape(self.shape)
        total = self.counts.sum(axis=0) + 0.3
        self.start = special.logit(total.cumsum()[:-1] / total.sum())
        # Each gap moves the thresholds beyond it, as seen from the middle one.
        gaps, middle = np.arange(count - 2)[:, None], abs(self.start).argmin()
        thresholds = np.arange(count - 1)
        self.beyond = 1.0 * (thresholds > gaps) - (middle > gaps)
        self.information, self.precisions = total[1:-1], np.ones(count - 2)

    def __call__(self, heads: list[np.ndarray], extras: np.ndarray) -> Slopes:
        thresholds, gaps = self._thresholds(extras)
        # In single precision, NumPy's exponential is five times as fast.
        location, spread, cuts = (x.astype(np.float32).ravel() for x in (*heads, thresholds))
        shrink = np.exp(-ordered.REACH * (bent := np.tanh(spread / ordered.REACH)))
        low, high = (
            ((cuts.take(self.places + k) - location) * shrink).clip(-_FAR, _FAR) for k in (0, 1)
        )
        below, above = np.exp(low), np.exp(-high)  # as odds
        inside = np.maximum(1 - below * above, 1e-6)
        log_mass = np.log(inside / (1 + below) / (1 + above))
        by_low, by_high = 1 / (1 + below) - 1 / inside, 1 / inside - 1 / (1 + above)
        scores = -(by_low + by_high) * shrink, -(by_low * low + by_high * high) * (1 - bent**2)
        slope = np.bincount(self.places, by_low * shrink, thresholds.size)
        slope += np.bincount(self.places + 1, by_high * shrink, thresholds.size)
        slope = slope.reshape(thresholds.shape)[:, 1:-1] @ self.beyond.T * gaps
        own = np.append(slope.sum(axis=0), slope)[: len(extras)]
        return log_mass.sum(dtype=float), [x[:, None].astype(float) for x in scores], own

    def frees_groups(self, heads: list[np.ndarray], extras: np.ndarray) -> bool:
        """Gives each group its own gaps, if its steps are clearly not as often as predicted."""
        groups, count = self.shape
        if len(extras) > count - 2 or count < 4:
            return False
        (location, spread), thresholds = heads, self._thresholds(extras)[0]
        scale = ordered.scale(spread) / ordered.SCALE
        chances = np.diff(special.expit((thresholds[self.a] - location) / scale))
        expected = np.eye(groups)[self.a].T @ chances
        misfit = np.sum((self.counts - expected) ** 2 / (expected + 1))
        if stats.chi2.sf(misfit, (groups - 1) * (count - 2)) > 0.002:
            return False
        self.information = np.r_[self.information, self.counts[:, 1:-1].ravel()]
        self.precisions = np.r_[self.precisions, np.full(groups * (count - 2), 2.0)]
        return True

    def in_flow(
        self, extras: np.ndarray, weights: np.ndarray, knots: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The heights at the knots, and the heads' weights, in the units of `ordered`."""
        inner = self._thresholds(extras)[0][:, 1:-1]
        gaps = np.diff(inner) if inner.shape[1] > 1 else np.ones_like(inner)
        # A smooth column's outer segments hold its tails, and so are longer.
        more = gaps[:, -1:] * np.arange(1, len(knots) - inner.shape[1]) + 2
        heights = np.hstack([inner[:, :1] - gaps[:, :1] - 2, inner, inner[:, -1:] + more])
        return ordered.SCALE * heights, weights * [ordered.SCALE, 1]

    def _thresholds(self, extras: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each group, the thresholds with an infinite one at each end, and their gaps."""
        (groups, count), first = self.shape, self.start[1:] - self.start[:-1]
        stretch = np.zeros((groups + 1, count - 2))  # the shared one, and then each group's
        stretch.flat[: len(extras)] = extras
        gaps = first * np.exp((stretch[0] + stretch[1:]).clip(-10, 10))
        thresholds = np.full((groups, count + 1), 1e9)
        thresholds[:, 0], thresholds[:, 1:-1] = -1e9, self.start + (gaps - first) @ self.beyond
        return thresholds, gaps


Likelihood = Levels | Steps
