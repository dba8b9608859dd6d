"""The laws that meet some linear constraints from data, searched with HiGHS."""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse

_LEAST_STDERR, _EXACT = 1e-5, 1e-6


class Optimum(NamedTuple):
    """The least `value`, a `law` that has it, and its `slopes` in the constraints' chances."""

    value: float
    law: np.ndarray
    slopes: np.ndarray


class Extremes(NamedTuple):
    """The ends of a range that holds the truth.

    Attributes:
        ends, stderrs: The lower end's and the upper's.
        inner: The ends that some models were seen to reach, if any were.
        conflict: By how many standard errors the data rule out every model.
        is_sharp: Whether models reach the `ends`.
    """

    ends: np.ndarray
    stderrs: np.ndarray
    inner: tuple[float, float] | None
    conflict: float
    is_sharp: bool = False


@dataclasses.dataclass(frozen=True)
class Polytope:
    """Weights q ≥ 0 with `totals` q = 1 and `matrix` q = `chances`.

    Attributes:
        errors: Draws of the chances' sampling error, one in each row.
        allowed: Which weights may be above 0.
    """

    totals: sparse.csr_array
    matrix: sparse.csr_array
    chances: np.ndarray
    errors: np.ndarray
    allowed: np.ndarray | bool = True

    @property
    def _kept(self) -> np.ndarray:
        return np.flatnonzero(np.broadcast_to(self.allowed, self.matrix.shape[1]))

    def _law(self, kept: np.ndarray) -> np.ndarray:
        law = np.zeros(self.matrix.shape[1])
        law[self._kept] = kept.clip(0)
        return law

    def nearest(self) -> tuple["Polytope", Optimum]:
        """With the nearest chances that some law gives, since sampling may leave none.

        The optimum's value is how far they are, in standard errors summed over the constraints.
        """
        kept, slack = self._kept, sparse.eye_array(len(self.chances))
        prices = 1 / self.errors.std(axis=0).clip(_LEAST_STDERR)
        rows = [[self.matrix[:, kept], slack, -slack], [self.totals[:, kept], None, None]]
        wanted = np.r_[self.chances, np.ones(self.totals.shape[0])]
        costs = np.r_[np.zeros(len(kept)), prices, prices]
        result = optimize.linprog(costs, A_eq=sparse.block_array(rows), b_eq=wanted)
        if not result.success:
            raise ValueError("no unit can meet the assumption")
        law = self._law(result.x[: len(kept)])
        distance = result.fun * (result.x[len(kept) :].sum() > _EXACT)
        found = Optimum(distance, law, result.eqlin.marginals[: len(prices)])
        return dataclasses.replace(self, chances=self.matrix @ law), found

    def lowest(
        self, costs: np.ndarray, evidence: np.ndarray, zeros: sparse.csr_array | None = None
    ) -> Optimum | None:
        """The least of costs·q / evidence·q, with `zeros` q = 0 too; or None if there is no such q.

        The ratio becomes a linear program by the scaling of Charnes and Cooper (1962).
        """
        kept, unit = self._kept, abs(costs).max() or 1.0
        rows = [
            [self.matrix[:, kept], -self.chances[:, None]],
            [self.totals[:, kept], -np.ones((self.totals.shape[0], 1))],
            *([] if zeros is None else [[zeros[:, kept], None]]),
            [sparse.csr_array(evidence[None, kept]), None],
        ]
        matrix = sparse.block_array(rows)
        wanted = np.arange(matrix.shape[0]) == matrix.shape[0] - 1
        result = optimize.linprog(np.r_[costs[kept] / unit, 0], A_eq=matrix, b_eq=wanted)
        if result.status == 2:
            return None
        if not result.success:
            raise FloatingPointError(f"the linear program for a range failed: {result.message}")
        scale = result.x[-1]
        slopes = unit * scale * result.eqlin.marginals[: len(self.chances)]
        return Optimum(unit * result.fun, self._law(result.x[:-1] / scale), slopes)


def spread(errors: np.ndarray) -> float:
    """The root mean square of some draws of an error."""
    return float(np.sqrt(np.mean(errors**2)))
