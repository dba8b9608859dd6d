"""Computes one node for many units. An array has a row for each unit, or one for them all."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cfjax import _compilation
from cfjax._internals import untraced
from cfjax.inference.host.laws import Law
from cfjax.inference.jaxpr import overflow
from cfjax.scm import SCM
from cfjax.scm.cpt import Lookup
from cfjax.scm.kernels import Kernel, Kernels, over_units
from cfjax.scm.program import Program, operate

Rows = Sequence[np.ndarray]


class UnsuitedError(Exception):
    """A method cannot answer a query. The message says why."""


@dataclasses.dataclass(frozen=True)
class Operation:
    """One of a query's, as a function of one unit."""

    op: str
    detail: Any
    resolution: float

    def __call__(self, *inputs: jax.Array) -> jax.Array:
        return jnp.asarray(operate(self.op, self.detail, *inputs, resolution=self.resolution))


class Runner:
    """A program whose model's numbers are known."""

    def __init__(self, program: Program) -> None:
        self.program, self.nodes, self.structure = program, program.nodes, program.structure
        self._laws, self._blanks = dict[object, Law](), dict[int, np.ndarray]()

    @functools.cached_property
    def kernels(self) -> Kernels:
        return _kernels(self.program.model)

    def law(self, node: int) -> Law:
        """That of a noise. Equal ones share their tables."""
        law = self.program.model.noise[name := self.nodes[node].detail]
        if name not in self._laws:
            leaves, form = jax.tree.flatten(None if name in self.structure.fixed_laws else law)
            key = (form, *(np.asarray(x).tobytes() for x in leaves), law.shape()) if leaves else law
            kind = self.structure.types[name]
            self._laws[name] = self._laws.setdefault(key, Law(law, kind.shape, kind.dtype))
        return self._laws[name]

    def table(self, node: int) -> Lookup | None:
        """That of a node, if it has one."""
        op, _, name = self.nodes[node]
        function = self.structure.equations[name].function if op == "equation" else None
        return function if isinstance(function, Lookup) else None

    def blank(self, node: int) -> np.ndarray:
        """One unit with a node's shape and dtype."""
        pending = [node]
        while pending:
            op, args, detail = self.nodes[top := pending.pop()]
            if top in self._blanks:
                continue
            if op == "constant":
                shape, dtype = detail[1:]
            elif op == "noise" or self.table(top):
                shape, dtype = (kind := self.structure.types[detail]).shape, kind.dtype
            elif missing := [x for x in args if x not in self._blanks]:
                pending += [top, *missing]
                continue
            elif op == "equation":
                (out,) = self.kernels.of(detail, *map(self.blank, args)).tape.outputs
                shape, dtype = out.shape, out.dtype
            else:
                out = self.apply(top, [*map(self.blank, args)])[0]
                shape, dtype = out.shape[1:], out.dtype
            self._blanks[top] = np.zeros((1, *shape), dtype)
        return self._blanks[node]

    def apply(self, node: int, inputs: Rows) -> tuple[np.ndarray, np.ndarray | None]:
        """A node's values, and which units rest on an integer overflow, if any can."""
        op, _, detail = self.nodes[node]
        if table := self.table(node):
            return table(*inputs).astype(self.structure.types[detail].dtype), None
        if op == "equation":
            with untraced():
                kernel, numbers, _ = self.kernels.of(detail, *inputs)
                return over_units(_checked, kernel, kernel.spread(inputs), numbers)
        value = _operate(op, detail, inputs, self.program.resolution)
        if value.dtype.kind == "i" and op in ("+", "-", "*", "sum"):
            true = _operate(op, detail, [x.astype(float) for x in inputs], 0)
            return value, any_of(abs(true - value) > np.iinfo(value.dtype).max / 2)
        return value, None

    def compute(self, nodes: Iterable[int], values: MutableMapping[int, np.ndarray]) -> None:
        """Adds some nodes to `values`, in order and with no checks."""
        for node in nodes:
            values[node] = self.apply(node, [values[x] for x in self.nodes[node].args])[0]

    def is_close(self, node: int, values: Mapping[int, np.ndarray]) -> np.ndarray:
        """Whether rounding nearly changed an inequality."""
        op, args, discrete = self.nodes[node]
        if op not in ("<", "<=") or any(values[x].dtype.kind != "f" for x in args):
            return np.zeros(1, bool)
        a, b = (values[x] for x in args)
        eps = max(self.program.resolution, float(np.finfo(a.dtype).eps))
        tied = operate("==", True, a, b, resolution=eps) if discrete else a == b
        return ~tied & (abs(a - b) < 8 * eps * np.minimum(abs(a), abs(b)))


def any_of(flags: np.ndarray) -> np.ndarray:
    """For each unit, whether any of its elements is true."""
    return np.asarray(flags.any(axis=tuple(range(1, flags.ndim))))


def _kernels(model: SCM) -> Kernels:
    structure, params = model.structure, model.params
    key = "kernels", *(np.asarray(x).tobytes() for x in jax.tree.leaves(params))
    return _compilation.cached(model, key, lambda: Kernels(structure, params))


def _checked(kernel: Kernel, *inputs: jax.Array) -> tuple[jax.Array, jax.Array | None]:
    return kernel(*inputs), overflow.find(lambda: [kernel(*inputs)])[0]


def _operate(op: str, detail: Any, inputs: Rows, resolution: float) -> np.ndarray:  # noqa: ANN401
    """As `program.operate`, past the axis of units."""
    if op == "stack":
        return np.stack(np.broadcast_arrays(*inputs), 1, dtype=jnp.result_type(*inputs))
    if op == "index":
        return inputs[0][:, *detail]
    if op == "sum":
        dtype = jnp.result_type(inputs[0].dtype, int)
        return inputs[0].reshape(len(inputs[0]), -1).sum(axis=1, dtype=dtype)
    rank = len(detail[0]) + 1 if op == "fit" else max((x.ndim for x in inputs), default=1)
    inputs = [x.reshape(len(x), *[1] * (rank - x.ndim), *x.shape[1:]) for x in inputs]
    if op == "fit":
        (x,), (shape, real) = inputs, detail
        return np.broadcast_to(x.astype(jnp.result_type(float)) if real else x, (len(x), *shape))
    if len({x.dtype for x in inputs}) > 1:  # NumPy would widen float32 where JAX does not
        inputs = [x.astype(jnp.result_type(*inputs)) for x in inputs]
    return np.atleast_1d(operate(op, detail, *inputs, resolution=resolution))
