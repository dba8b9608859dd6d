"""Runs equations one at a time, so that those which differ only in their numbers compile once.

A model of hundreds of variables has only a few kinds of equation, and compiling it whole would take
far longer than running it. Here every array has a first axis of units, of length 1 if all agree.
"""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cfjax import _compilation, _linalg
from cfjax._arrays import Array
from cfjax.scm import derivatives, jaxprs
from cfjax.scm.counts import COUNT
from cfjax.scm.cpt import Lookup
from cfjax.scm.equations import Params
from cfjax.scm.structure import Structure
from cfjax.scm.tape import Slot, Tape

_LEAST, _LARGE = 1024, 4096  # the units in a call; and the elements that are kept on the device


class Kernel:
    """An equation that takes its numbers after its inputs. It equals any with the same steps."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        steps = ((x.name, jaxprs.spell(x.params), *x.inputs, *x.outputs) for x in tape.steps)
        self._key = (*tape.inputs, *steps, *tape.outputs)
        self._hash = hash(self._key)

    def __call__(self, *inputs: jax.Array) -> jax.Array:
        return self.tape.run(lambda step, *x: step.apply(*x), inputs)[0]

    def spread(self, rows: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """A count is slow to compile, so it is not compiled for each mix of long and short rows."""
        if all(step.name != COUNT for step in self.tape.steps):
            return rows
        return [np.broadcast_to(x, (max(map(len, rows)), *x.shape[1:])) for x in rows]

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Kernel) and self._key == other._key)


class Filled(NamedTuple):
    """An equation's kernel and numbers, and the tape that still has those in their places."""

    kernel: Kernel
    numbers: list[Array]
    tape: Tape


class Kernels:
    """Those of a model, whose parameters must be known."""

    def __init__(self, structure: Structure, params: Params) -> None:
        self.structure, self.params = structure, params
        self._filled: dict[Hashable, Filled] = {}
        self._known: dict[Kernel, Kernel] = {}

    def of(self, name: str, *inputs: Array) -> Filled:
        """For inputs with the types of these rows."""
        types = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in inputs]
        closed = self.structure.traced(name, types)
        names = self.structure.equations[name].parameters
        if (key := (id(closed), names)) not in self._filled:
            leaves = map(jnp.asarray, jax.tree.leaves([self.params[x] for x in names]))
            tape = Tape.of(_linalg.serialised(derivatives.plain(closed)), list(leaves))
            free, numbers = _without_numbers(tape)
            kernel = self._known.setdefault(kernel := Kernel(free), kernel)
            self._filled[key] = Filled(kernel, numbers, tape)
        return self._filled[key]

    def solve(self, known: Mapping[str, Any], factual: Mapping[str, Any] | None = None) -> dict:
        """Adds the other variables. What an intervention does not change stays as in `factual`."""
        values = dict(known)
        for name in self.structure.graph.variables:
            if name not in values:
                inputs = self.structure.equations[name].inputs
                values[name] = self._run(name, *(values[x] for x in inputs))
                if factual:
                    same = unchanged(*([world[x] for x in inputs] for world in (values, factual)))
                    values[name] = keep(same, factual[name], values[name])
        return values

    def _run(self, name: str, *inputs: np.ndarray) -> np.ndarray:
        """A variable, from its equation's inputs."""
        if isinstance(table := self.structure.equations[name].function, Lookup):
            return table(*inputs).astype(self.structure.types[name].dtype)
        kernel, numbers, _ = self.of(name, *inputs)
        return over_units(Kernel.__call__, kernel, kernel.spread(inputs), numbers)


def unchanged(inputs: Sequence[np.ndarray], before: Sequence[np.ndarray]) -> np.ndarray:
    """For each unit, whether an equation has the inputs that it had in another world."""
    same = np.ones(1, bool)
    for new, old in zip(inputs, before, strict=True):
        if new is not old and same.any():
            same = same & (new == old).all(axis=tuple(range(1, new.ndim)))
    return same


def keep(same: np.ndarray, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Such units keep their value to the last bit, since a path can blow up any rounding."""
    return np.where(same, old.T.astype(new.dtype), new.T).T if same.any() else new


def _without_numbers(tape: Tape) -> tuple[Tape, list[Array]]:
    inputs, numbers = list(tape.inputs), list[Array]()

    def slot(x: Any) -> Slot:  # noqa: ANN401
        if isinstance(x, Slot):
            return x
        numbers.append(jnp.asarray(x) if np.size(x) > _LARGE else x)
        inputs.append(Slot(-len(numbers), x.shape, x.dtype))
        return inputs[-1]

    free = object.__new__(Tape)
    free.steps = [step._replace(inputs=[*map(slot, step.inputs)]) for step in tape.steps]
    free.outputs, free.inputs = [*map(slot, tape.outputs)], inputs
    return free, numbers


def over_units(
    function: Callable[..., Any], form: Hashable, rows: Sequence[np.ndarray], fixed: Sequence[Any]
) -> Any:  # noqa: ANN401
    """`function(form, *row, *fixed)` for each row. What no long array reaches is computed once."""
    count = max(map(len, rows), default=1)
    size = max(_LEAST, 2 ** math.ceil(math.log2(count)))
    axes = tuple(0 if len(x) > 1 else None for x in rows)
    padded = [
        x[0] if len(x) == 1 else x if count == size else np.resize(x, (size, *x.shape[1:]))
        for x in rows
    ]
    found = _over_units(function, form, axes, padded, list(fixed))
    return jax.tree.map(lambda x: np.asarray(x)[:count], found)


@functools.partial(_compilation.jit, static=3)
def _over_units(
    function: Callable[..., Any], form: Hashable, axes: tuple, rows: list, fixed: list
) -> Any:  # noqa: ANN401
    size = None if 0 in axes else 1
    return jax.vmap(lambda x: function(form, *x, *fixed), [list(axes)], axis_size=size)(rows)
