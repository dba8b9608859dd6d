"""Continuous noise that the equations only compare with fixed numbers is in effect discrete.

Its cells lie between those thresholds, which may depend on the model's parameters. They can be
enumerated, or weighed all at once, where a search along the noise would have to find each edge.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from cfjax import _compilation, _internals
from cfjax._arrays import Array, module_of, xp
from cfjax._checks import is_traced
from cfjax._devices import float64
from cfjax.inference.noise import normal, tabulation
from cfjax.inference.noise.marginals import MOST_LEVELS, Discrete
from cfjax.scm import SCM
from cfjax.scm.equations import Equation
from cfjax.scm.tape import MOVES, Slot, Step, Tape

_COPIES = ("convert_element_type", "stop_gradient")
_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)
_NARROWEST = {_SINGLE: 64, _DOUBLE: 2}  # floats in a cell, so that its middle is surely inside it


def find(model: SCM, noise: str, precision: np.dtype) -> Discrete | None:
    """A point inside each cell of a scalar uniform or normal noise, with the cell's mass."""
    if (ends := _ends(model, noise, precision)) is None or len(ends) > MOST_LEVELS + 1:
        return None
    law, points = model.noise[noise], (ends[:-1] + ends[1:]) / 2
    if not is_traced(ends):
        if any(np.diff(ends) < _NARROWEST[precision] * np.spacing(abs(points).astype(precision))):
            return None
        if (exact := _ends(model, noise, _DOUBLE)) is not None and len(exact) == len(ends):
            ends = exact  # as they were written, before float32 rounded them
    with _internals.untraced(unless=is_traced(ends)):
        if isinstance(law, dist.Uniform):
            log_masses = xp.log(xp.diff(ends) / (ends[-1] - ends[0]))
        else:
            z = xp.hstack([-np.inf, (ends[1:-1] - law.loc) / law.scale, np.inf])
            log_masses = normal.log_mass(z[:-1], z[1:])
        return tabulation.discrete(points[None], log_masses[None])


def are_coarse(model: SCM, noise: str) -> bool:
    """Whether the noise has cells in float64 that float32 loses."""
    if (ends := _ends(model, noise, _SINGLE)) is None or is_traced(ends):
        return False
    single, double = (find(model, noise, precision) for precision in (_SINGLE, _DOUBLE))
    return double is not None and (single is None or single.values.size != double.values.size)


def _ends(model: SCM, noise: str, precision: np.dtype) -> Array | None:
    """The cells' edges, in order. An unbounded cell ends at any point beyond the thresholds."""
    law = model.noise[noise]
    if law.shape() or not isinstance(law, dist.Uniform | dist.Normal):
        return None
    if (cuts := _thresholds(model, noise, precision)) is None:
        return None
    own = module_of(cuts, law)
    if isinstance(law, dist.Uniform):
        low, high = law.low, law.high
    else:
        high = 2 * own.hstack([own.where(own.isfinite(cuts), abs(cuts), 0), law.scale]).max()
        low = -high
    if own is jnp:  # their number is fixed, so cells may be empty
        return jnp.hstack([low, jnp.sort(jnp.clip(cuts, low, high)), high])
    ends = np.array([low, *cuts[(low < cuts) & (cuts < high)], high], float)
    # Numbers that differ in their last bits alone, as 0.1 + 0.2 and 0.3 do, are one threshold.
    return ends[np.diff(ends, append=np.inf) > _NARROWEST[_DOUBLE] * np.spacing(abs(ends))]


def _thresholds(model: SCM, noise: str, precision: np.dtype) -> Array | None:
    """All that the equations compare a noise with. None if they have any other use of it."""
    users = [x for x in model.structure.equations.values() if noise in x.inputs]
    params = {name: model.params[name] for x in users for name in x.parameters}

    if precision == _DOUBLE and not model.structure.runs_in_double:
        return None

    def read(params: dict) -> Array | None:
        found = [_compared(model, equation, noise, params) for equation in users]
        if any(x is None for x in found):
            return None
        cuts = [cut for some in found for cut in some or ()]
        known = np.unique(np.hstack([[], *(x for x in cuts if not is_traced(x))]))
        traced = [x for x in cuts if is_traced(x)]
        return jnp.hstack([known, *traced]) if traced else None if np.isnan(known).any() else known

    def is_compared() -> bool:
        types = {name: model.structure.abstract_leaves[1][name] for name in params}
        return jax.eval_shape(read, types) is not None

    with float64() if precision == _DOUBLE else jax.enable_x64(False):
        if not params:
            return _compilation.cached(model, ("thresholds", noise), lambda: read({}))
        if not _compilation.cached(model, ("compared", noise), is_compared):
            return None
        with _internals.untraced(unless=is_traced(params)):
            return read(params)


def _compared(model: SCM, equation: Equation, noise: str, params: dict) -> list[Array] | None:
    types, cuts, other_uses = [model.structure.types[name] for name in equation.inputs], [], []
    tape = Tape(lambda *inputs: [equation(*inputs, params=params)], *types)

    def rule(step: Step, *copies: np.ndarray) -> list[np.ndarray]:
        """Follows which elements of each value are copies of the noise."""
        if any(x.any() for x in copies):
            if step.name in MOVES:
                with _internals.untraced():
                    marks = (x.astype(step.outputs[0].dtype) for x in copies)
                    return [np.asarray(x) != 0 for x in step.apply(*marks)]
            if step.name in _COPIES and step.outputs[0].dtype == jnp.result_type(float):
                return list(copies)
            if step.name in ("lt", "le", "gt", "ge") and not all(step.varying):
                (fixed,) = (x for x in step.inputs if not isinstance(x, Slot))
                compared = np.broadcast_to(copies[0] | copies[1], step.outputs[0].shape)
                cuts.append(module_of(fixed).broadcast_to(fixed, compared.shape)[compared])
            else:
                other_uses.append(step)
        return [np.zeros(slot.shape, bool) for slot in step.outputs]

    marks = [
        np.full(x.shape, name == noise) for x, name in zip(types, equation.inputs, strict=True)
    ]
    (output,) = tape.run(rule, marks, lambda value: np.zeros(np.shape(value), bool))
    return None if other_uses or output.any() else cuts
