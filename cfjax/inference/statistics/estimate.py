"""An answer, and how far to trust it."""

import dataclasses
from typing import Any

import numpy as np

Floats = float | np.ndarray
Z95 = 1.959964


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Estimate:
    """The answer to a query. For a batch each field is an array, and indexing gives one answer.

    Attributes:
        value: The estimate. In a batch it is NaN for a query that has no answer.
        log_value: Its logarithm, which does not underflow, for a probability; otherwise None.
        stderr: The standard error, from sampling and rounding alone. With no hits, it is set so
            that `interval` ends at an upper bound.
        ess: The number of plain draws that the weighted ones are worth. Infinite if exact.
        hit_rate: The share of the draws that met the event and the evidence.
        reliable: Whether the draws passed every check on `value` and `stderr`.
        reason: Why not, or an empty string.
        method: "exact", "rejection", "importance" or "learned".
        caveats: What the answer rests on besides sampling and rounding.
    """

    value: Floats
    log_value: Floats | None
    stderr: Floats
    ess: Floats
    hit_rate: Floats
    reliable: bool | np.ndarray
    reason: str | np.ndarray
    method: str | np.ndarray
    caveats: tuple[str, ...] = ()

    @property
    def interval(self) -> tuple[Floats, Floats]:
        """The 95% confidence interval."""
        low, high = self.value - Z95 * self.stderr, self.value + Z95 * self.stderr
        if self.log_value is None:
            return low, high
        return _unwrap(np.maximum(low, 0)), _unwrap(np.minimum(high, 1))

    def __float__(self) -> float:
        return float(self.value)

    def __getitem__(self, index: Any) -> "Estimate":  # noqa: ANN401
        if not np.ndim(self.value):
            raise TypeError("this is the answer to one query, and not to a batch")
        arrays = {k: v for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        return dataclasses.replace(self, **{k: _unwrap(v[index]) for k, v in arrays.items()})

    def __repr__(self) -> str:
        notes = "".join(f"; {caveat}" for caveat in self.caveats)
        if np.ndim(self.value):
            shown = [
                _pair(*x)
                for x in zip(np.ravel(self.value)[:4], np.ravel(self.stderr), strict=False)
            ]
            size, flagged = np.size(self.value), np.count_nonzero(np.logical_not(self.reliable))
            verdict = f"{flagged} of {size} UNRELIABLE" if flagged else f"all {size} reliable"
            return f"[{', '.join(shown + ['…'] * (size > 4))}] ({verdict}{notes})"
        if not self.reliable:
            notes = f"; UNRELIABLE: {self.reason}{notes}"
        text = _pair(float(self.value), float(self.stderr))
        if self.log_value is not None and not self.value and np.isfinite(self.log_value):
            text = f"exp({self.log_value:.7g})"
        if self.method == "exact":
            return f"{text} (exact{notes})"
        if self.log_value == -np.inf:
            text = f"≤ {self.interval[1]:.2g}"
        return f"{text} ({self.method}, ESS {self.ess:,.0f}, hit rate {self.hit_rate:.3g}{notes})"


def _pair(value: float, stderr: float) -> str:
    """Shows the value to the second digit of its error."""
    if not (0 < stderr < abs(value) < np.inf):
        return f"{value:.6g}" if stderr == 0 else f"{value:.2g} ± {stderr:.2g}"
    digits = int(np.floor(np.log10(abs(value))) - np.floor(np.log10(stderr))) + 2
    return f"{value:#.{min(digits, 10)}g}".removesuffix(".") + f" ± {stderr:.2g}"


def _unwrap(value: Any) -> Any:  # noqa: ANN401
    return value.item() if isinstance(value, np.generic) else value
