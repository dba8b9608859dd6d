"""A population of weighted units, which are drawn bit by bit and resampled on the way."""

from collections.abc import Callable, Iterator, MutableMapping

import numpy as np
from scipy import special

from cfjax import _arrays
from cfjax.inference.host.laws import Law
from cfjax.inference.host.runner import UnsuitedError

# From a node and a shape: normals to draw it from, and the log of the prior's density over theirs.
Normals = Callable[[int, tuple[int, ...]], tuple[np.ndarray, np.ndarray | float]]


class Particles(MutableMapping[int, np.ndarray]):
    """Maps nodes to their values. If `normals` gives the randomness, node n's is kept under ~n.

    Attributes:
        log_weights: Their exponentials' mean estimates the evidence's probability, with no bias.
        family: Each unit's first ancestor. Families are all but independent, where units are not.
        error: The relative error of each weight.
    """

    def __init__(
        self, count: int, rng: np.random.Generator, normals: Normals | None = None
    ) -> None:
        self.count, self.rng, self.normals = count, rng, normals
        self.log_weights, self.error, self.doubt = np.zeros(count), np.zeros(count), 0.0
        self.family = np.arange(count)
        self._values, self._picks = dict[int, tuple[int, np.ndarray]](), list[np.ndarray]()

    def __getitem__(self, node: int) -> np.ndarray:
        """Resampling moves a value only when it is read, or each step would move the whole path."""
        age, values = self._values[node]
        if age < len(self._picks) and len(values) > 1:
            for picks in self._picks[age:]:
                values = values[picks]
            self[node] = values
        return values

    def __setitem__(self, node: int, values: np.ndarray) -> None:
        self._values[node] = len(self._picks), values

    def __delitem__(self, node: int) -> None:
        del self._values[node]

    def __contains__(self, node: object) -> bool:
        return node in self._values

    def __iter__(self) -> Iterator[int]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def settle(self) -> None:
        """Moves all the values at once."""
        routes = [np.arange(self.count)]
        for picks in reversed(self._picks):
            routes.append(picks[routes[-1]])
        for node, (age, x) in self._values.items():
            self._values[node] = 0, x[routes[~age]] if len(x) > 1 and age < len(self._picks) else x
        self._picks.clear()

    @property
    def weights(self) -> np.ndarray:
        """They add up to 1."""
        return np.nan_to_num(np.exp(self.log_weights - _arrays.logsumexp(self.log_weights)))

    @property
    def ess(self) -> float:
        return 1 / total if (total := float(np.square(self.weights).sum())) else 0.0

    def resample(self) -> None:
        picks = systematic(self.rng, self.weights, self.count)
        self.log_weights[:] = _arrays.logsumexp(self.log_weights) - np.log(self.count)
        self.family, self.error = self.family[picks], self.error[picks]
        self._picks.append(picks)

    def normal(self, node: int, shape: tuple[int, ...]) -> np.ndarray:
        if self.normals is None:
            return self.rng.standard_normal((self.count, *shape))
        z, log_ratios = self.normals(node, (self.count, *shape))
        self[~node], self.log_weights = z, self.log_weights + log_ratios
        return z.astype(float)

    def exponential(self, node: int, shape: tuple[int, ...]) -> np.ndarray:
        if self.normals is None:
            return self.rng.standard_exponential((self.count, *shape))
        return -special.log_ndtr(self.normal(node, shape))

    def prior(self, node: int, law: Law) -> np.ndarray:
        if self.normals is None:
            return law.sample(self.rng, self.count)
        if law.factor is None and not law.has_quantiles:
            raise UnsuitedError("a noise can only be sampled")
        return law.from_normal(self.normal(node, law.shape))


def systematic(rng: np.random.Generator, weights: np.ndarray, count: int) -> np.ndarray:
    """Picks in proportion to the weights, with as little chance in it as can be."""
    totals = np.cumsum(weights)
    return np.searchsorted(totals, (np.arange(count) + rng.random()) * (totals[-1] / count))
