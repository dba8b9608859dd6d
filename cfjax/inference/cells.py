"""Continuous noise that the equations only compare with fixed numbers is in effect discrete.

Its cells lie between those numbers. They can be enumerated, or weighed all at once, where a search
along the noise would have to find each of their edges.
"""

import functools

import numpy as np
import numpyro.distributions as dist
from scipy import stats

from cfjax.inference import tabulation
from cfjax.inference.marginals import MOST_LEVELS, Discrete
from cfjax.inference.tape import MOVES, Slot, Step, Tape
from cfjax.scm import SCM

_COPIES = ("convert_element_type", "stop_gradient")
_NARROWEST = 64  # floats in a cell. With fewer, the rounding of its edges would set its mass


@functools.lru_cache(maxsize=256)
def find(model: SCM, noise: str, precision: np.dtype) -> Discrete | None:
    """A point inside each cell of a scalar uniform or normal noise, with the cell's mass."""
    law = model.noise[noise]
    if law.shape() or not isinstance(law, dist.Uniform | dist.Normal):
        return None
    users = (name for name, x in model._equations.items() if noise in x.inputs)
    found: list[float] = []
    for name in users:
        if (more := _cuts(model, name, noise, precision)) is None:
            return None
        found += more
    cuts = np.unique(found)
    if isinstance(law, dist.Uniform):
        low, high = float(law.low), float(law.high)
        ends = np.array([low, *cuts[(low < cuts) & (cuts < high)], high])
        log_masses = np.log(np.diff(ends) / (high - low))
    else:
        cuts, loc, scale = cuts[np.isfinite(cuts)], float(law.loc), float(law.scale)
        reach = 2 * abs(cuts).max(initial=scale)  # any point beyond the cuts will do
        ends, z = np.array([-reach, *cuts, reach]), np.array([-np.inf, *cuts - loc, np.inf]) / scale
        log_masses = stats.Normal().logcdf(z[:-1], z[1:]).real
    points = (ends[:-1] + ends[1:]) / 2
    narrow = np.diff(ends) < _NARROWEST * np.spacing(abs(points).astype(precision))
    if len(points) > MOST_LEVELS or narrow.any():
        return None
    return tabulation.discrete(points[None], log_masses[None])


def _cuts(model: SCM, variable: str, noise: str, precision: np.dtype) -> list[float] | None:
    """The numbers that an equation compares a noise with. None if it has any other use of it."""
    equation, cuts, other_uses = model._equations[variable], [], []
    tape = Tape(lambda *inputs: [equation(*inputs)], *map(model._type, equation.inputs))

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

    marks = [np.full(model._type(name).shape, name == noise) for name in equation.inputs]
    (output,) = tape.run(rule, marks, lambda value: np.zeros(np.shape(value), bool))
    return None if other_uses or output.any() or np.isnan(cuts).any() else cuts
