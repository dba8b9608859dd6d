"""Continuous noise that the equations only compare with fixed numbers is in effect discrete.

Its cells lie between those numbers. They can be enumerated, or weighed all at once, where a search
along the noise would have to find each of their edges.
"""

import functools

import jax
import numpy as np
import numpyro.distributions as dist
from scipy import stats

from cfjax._devices import float64
from cfjax.inference.jaxpr.interpreter import MOVES, Slot, Step, Tape
from cfjax.inference.noise import tabulation
from cfjax.inference.noise.marginals import MOST_LEVELS, Discrete
from cfjax.scm import SCM

_COPIES = ("convert_element_type", "stop_gradient")
_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)
_NARROWEST = {_SINGLE: 64, _DOUBLE: 2}  # floats in a cell, so that its middle is surely inside it


@functools.lru_cache(maxsize=256)
def find(model: SCM, noise: str, precision: np.dtype) -> Discrete | None:
    """A point inside each cell of a scalar uniform or normal noise, with the cell's mass."""
    if (ends := _ends(model, noise, precision)) is None:
        return None
    law, points = model.noise[noise], (ends[:-1] + ends[1:]) / 2
    narrow = np.diff(ends) < _NARROWEST[precision] * np.spacing(abs(points).astype(precision))
    if len(points) > MOST_LEVELS or narrow.any():
        return None
    if (exact := _ends(model, noise, _DOUBLE)) is not None and len(exact) == len(ends):
        ends = exact  # as they were written, before float32 rounded them
    if isinstance(law, dist.Uniform):
        log_masses = np.log(np.diff(ends) / (ends[-1] - ends[0]))
    else:
        z = (np.array([-np.inf, *ends[1:-1], np.inf]) - float(law.loc)) / float(law.scale)
        log_masses = stats.Normal().logcdf(z[:-1], z[1:]).real
    return tabulation.discrete(points[None], log_masses[None])


def are_coarse(model: SCM, noise: str) -> bool:
    """Whether the noise has cells in float64 that float32 loses."""
    if _ends(model, noise, _SINGLE) is None:
        return False
    single, double = (find(model, noise, precision) for precision in (_SINGLE, _DOUBLE))
    return double is not None and (single is None or single.values.size != double.values.size)


@functools.lru_cache(maxsize=256)
def _ends(model: SCM, noise: str, precision: np.dtype) -> np.ndarray | None:
    """The cells' edges, in order. An unbounded cell ends at any point beyond the cuts."""
    law, found = model.noise[noise], list[float]()
    if law.shape() or not isinstance(law, dist.Uniform | dist.Normal):
        return None
    if precision == _DOUBLE and not model.structure.runs_in_double:
        return None
    with float64() if precision == _DOUBLE else jax.enable_x64(False):
        for name in (name for name, x in model.structure.equations.items() if noise in x.inputs):
            if (more := _cuts(model, name, noise, precision)) is None:
                return None
            found += more
    cuts = np.unique(found)
    if isinstance(law, dist.Uniform):
        low, high = float(law.low), float(law.high)
    else:
        high = 2 * abs(cuts[np.isfinite(cuts)]).max(initial=float(law.scale))
        low = -high
    ends = np.array([low, *cuts[(low < cuts) & (cuts < high)], high])
    # Numbers that differ in their last bits alone, as 0.1 + 0.2 and 0.3 do, are one cut.
    return ends[np.diff(ends, append=np.inf) > _NARROWEST[_DOUBLE] * np.spacing(abs(ends))]


def _cuts(model: SCM, variable: str, noise: str, precision: np.dtype) -> list[float] | None:
    """The numbers that an equation compares a noise with. None if it has any other use of it."""
    equation, cuts, other_uses = model.structure.equations[variable], [], []
    tape = Tape(
        lambda *inputs: [equation(*inputs)],
        *map(model.structure.types.__getitem__, equation.inputs),
    )

    def rule(step: Step, *copies: np.ndarray) -> list[np.ndarray]:
        """Follows which elements of each value are copies of the noise."""
        if any(x.any() for x in copies):
            if step.name in MOVES:
                marks = (x.astype(step.outputs[0].dtype) for x in copies)
                return [np.asarray(x) != 0 for x in step.apply(*marks)]
            if step.name in _COPIES and step.outputs[0].dtype == precision:
                return list(copies)
            if step.name in ("lt", "le", "gt", "ge") and not all(step.varying):
                (fixed,) = (x for x in step.inputs if not isinstance(x, Slot))
                fixed, compared = np.broadcast_arrays(fixed, copies[0] | copies[1])
                cuts.extend(fixed[compared].tolist())
            else:
                other_uses.append(step)
        return [np.zeros(slot.shape, bool) for slot in step.outputs]

    marks = [np.full(model.structure.types[name].shape, name == noise) for name in equation.inputs]
    (output,) = tape.run(rule, marks, lambda value: np.zeros(np.shape(value), bool))
    return None if other_uses or output.any() or np.isnan(cuts).any() else cuts
