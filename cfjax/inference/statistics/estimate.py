"""An answer, and how far to trust it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from cfjax._arrays import Array, module_of
from cfjax._checks import is_traced
from cfjax.inference.statistics import reasons

Z95 = 1.959964
METHODS = ("exact", "rejection", "importance", "learned", "sequential")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Estimate:
    """The answer to a query. For a batch each field is an array, and indexing gives one answer.

    It is a pytree, so `jit` and `vmap` can return it.

    Attributes:
        value: The estimate. In a batch, or under a transformation, it is NaN for a query that has
            no answer.
        log_value: Its logarithm, which does not underflow, for a probability; otherwise None.
        stderr: The standard error, from sampling, rounding and any fit to data. With no hits, it is
            set so that `interval` ends at an upper bound.
        sampling_stderr: The part from sampling and rounding, which more draws would shrink.
        ess: The number of plain draws that the weighted ones are worth. Infinite if exact.
        hit_rate: The share of the draws that met the event and the evidence.
        reliable: Whether the draws passed every check on `value` and `stderr`; and for a fitted
            model, whether the data can answer the query.
        caveats: What the answer rests on besides sampling and rounding.

    Examples:
        >>> import jax, numpyro.distributions as dist, cfjax
        >>> coin = cfjax.SCM({"u": dist.Bernoulli(0.25)}, {"x": lambda u: u})
        >>> estimate = cfjax.probability(jax.random.key(0), coin, cfjax.Var("x") == 1)
        >>> estimate, estimate.reliable
        (0.25 (exact), True)
    """

    value: Array
    log_value: Array | None
    stderr: Array
    sampling_stderr: Array
    ess: Array
    hit_rate: Array
    reliable: Array
    _method: Array
    _reason: Array
    caveats: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    _names: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    @property
    def reason(self) -> str | np.ndarray:
        """Why it is not reliable, or an empty string."""
        return _decode(self._reason, lambda code: reasons.text(code, self._names))

    @property
    def method(self) -> str | np.ndarray:
        """What gave it: "exact", "rejection", "importance", "sequential" or "learned"."""
        return _decode(self._method, METHODS.__getitem__)

    @property
    def interval(self) -> tuple[Array, Array]:
        """The 95% confidence interval."""
        low, high = self.value - Z95 * self.stderr, self.value + Z95 * self.stderr
        if self.log_value is None:
            return low, high
        return _unwrap(module_of(low).maximum(low, 0)), _unwrap(module_of(high).minimum(high, 1))

    def __float__(self) -> float:
        return float(self.value)

    def __getitem__(self, index: Any) -> "Estimate":  # noqa: ANN401
        if not np.ndim(self.value):
            raise TypeError("this is the answer to one query, and not to a batch")
        return jax.tree.map(lambda x: _unwrap(x[index]), self)

    def __repr__(self) -> str:
        if is_traced(self):
            return f"<traced estimate of shape {np.shape(self.value)}>"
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


def _decode(codes: Array, text: Callable[[int], str]) -> str | np.ndarray:
    if is_traced(codes):
        raise TypeError("text cannot be traced: return the estimate, and read it outside")
    distinct, places = np.unique(np.asarray(codes), return_inverse=True)
    return _unwrap(np.array([*map(text, distinct.tolist())], str)[places.reshape(np.shape(codes))])


def _unwrap(value: Any) -> Any:  # noqa: ANN401
    return value.item() if isinstance(value, np.generic) else value
