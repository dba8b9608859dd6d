"""Records what a function does to its arguments, so that it can be analysed without running it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from cfjax import _internals
from cfjax.scm import jaxprs
from cfjax.scm.counts import COUNT
from cfjax.scm.invertible import MARK, is_marked

# Primitives that only move their arguments' elements, and those that also take indices.
MOVES = {"broadcast_in_dim", "concatenate", "copy", "pad", "reshape", "rev", "slice", "split"}
MOVES |= {"squeeze", "stack", "tile", "transpose", "unstack"}
LOOKUPS = {"dynamic_slice", "gather"}
SEARCH = "searchsorted"  # stays one step, since its loop would hide that it rises
SUMS = {"cumsum", "reduce_sum"}
STEPS = {"ceil", "floor", "round", "sign", "stop_gradient"}  # their derivative is 0
RISING = {"add", "asinh", "atan", "cbrt", "erf", "exp", "exp2", "expm1", "logaddexp", "logistic"}
RISING |= {"max", "min", "sinh", "tanh", *STEPS}
ELEMENTWISE = RISING | {"abs", "and", "convert_element_type", "cos", "div", "eq", "ge", "gt"}
ELEMENTWISE |= {"integer_pow", "le", "log", "log1p", "lt", "mul", "ne", "neg", "not", "or", "pow"}
ELEMENTWISE |= {"select_n", "sin", "sqrt", "square", "sub"}


class Slot(NamedTuple):
    """A value that depends on the arguments."""

    number: int
    shape: tuple[int, ...]
    dtype: np.dtype


class Step(NamedTuple):
    """A primitive, with a `Slot` for each input that varies and the value of each other one."""

    name: str
    params: dict[str, Any]
    apply: Callable[..., Sequence[jax.Array]]
    inputs: list[Any]
    outputs: list[Slot]

    @property
    def varying(self) -> list[bool]:
        """Which inputs depend on the arguments."""
        return [isinstance(x, Slot) for x in self.inputs]

    @property
    def invertible(self) -> bool:
        """Whether it was marked as rising, and only the input that it rises in varies."""
        return self.name == MARK and not any(self.varying[1:])

    @property
    def moves(self) -> bool:
        """Whether it moves or adds up elements, in a fixed pattern."""
        return self.name in MOVES | SUMS or (self.name in LOOKUPS and not any(self.varying[1:]))

    def is_linear(self, varying: Sequence[int]) -> bool:
        """Whether it is affine in those inputs together."""
        return all(map(_is_float, self.outputs)) and (
            self.moves
            or self.name in ("add", "sub", "neg")
            or (self.name == "convert_element_type" and self.outputs[0].dtype.itemsize >= 4)
            or (self.name in ("mul", "dot_general") and not all(varying))
            or (self.name == "div" and not varying[1])
            or (self.name == "select_n" and not varying[0])
        )


class Tape:
    """The steps of a function that depend on its arguments. The others are done once, at once."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:  # noqa: ANN401
        """Only the shapes of `args` matter. The function returns a list of arrays."""
        leaves, form = jax.tree.flatten(args)  # JAX's caches would keep a model's structure
        closed = jax.make_jaxpr(lambda *x: function(*jax.tree.unflatten(form, x)))(*leaves)
        self._record(closed, [])

    @classmethod
    def of(cls, closed: core.ClosedJaxpr, fixed: Sequence[Any]) -> "Tape":
        """Of a traced function, whose last arguments are `fixed`."""
        tape = object.__new__(cls)
        tape._record(closed, fixed)
        return tape

    def _record(self, closed: core.ClosedJaxpr, fixed: Sequence[Any]) -> None:
        self.steps: list[Step] = []
        self._size = 0
        self.inputs = [self._slot(x) for x in closed.jaxpr.invars[: -len(fixed) or None]]
        self.outputs = jaxprs.replay(closed, self._add, [*self.inputs, *fixed])

    def _slot(self, var: Any) -> Slot:  # noqa: ANN401
        self._size += 1
        return Slot(self._size, var.aval.shape, var.aval.dtype)

    def _add(self, equation: core.JaxprEqn, *inputs: Any) -> Sequence[Any]:  # noqa: ANN401
        name = equation.params["name"] if is_marked(equation) else jaxprs.name_of(equation)
        apply: Callable[..., Sequence[jax.Array]] = functools.partial(_internals.apply, equation)
        if name == "logaddexp":
            apply = lambda a, b: [jnp.logaddexp(a, b)]  # noqa: E731
        elif name == "jit" and equation.params["name"] == SEARCH:
            name = SEARCH
        elif not is_marked(equation) and (inner := jaxprs.callee(equation)):
            return jaxprs.replay(inner, self._add, inputs)
        if not any(isinstance(x, Slot) for x in inputs):
            return apply(*inputs)
        outputs = [self._slot(var) for var in equation.outvars]
        self.steps.append(Step(name, equation.params, apply, list(inputs), outputs))
        return outputs

    def run(
        self,
        rule: Callable[..., Sequence[Any]],
        args: Sequence[Any],
        lift: Callable[[Any], Any] = lambda value: value,
    ) -> list[Any]:
        """Replays the tape with `rule(step, *inputs)` for each step, and `lift` on fixed values."""
        known = {slot.number: arg for slot, arg in zip(self.inputs, args, strict=True)}

        def read(x: Any) -> Any:  # noqa: ANN401
            return known[x.number] if isinstance(x, Slot) else lift(x)

        for step in self.steps:
            outputs = rule(step, *map(read, step.inputs))
            known.update(zip((slot.number for slot in step.outputs), outputs, strict=True))
        return [read(x) for x in self.outputs]

    def dependence(self, masks: Sequence[np.ndarray], *, smooth: bool) -> list[np.ndarray]:
        """What each element of each output may depend on; with `smooth`, through a derivative.

        A mask has its value's shape, and then an axis of sources.
        """
        sources = masks[0].shape[-1]

        def rule(step: Step, *inputs: np.ndarray) -> list[np.ndarray]:
            shapes = [(*slot.shape, sources) for slot in step.outputs]
            if smooth and (step.name in STEPS or not any(map(_is_float, step.outputs))):
                return [np.zeros(shape, bool) for shape in shapes]
            if step.name in ELEMENTWISE or step.name == COUNT:
                return [np.broadcast_to(functools.reduce(np.logical_or, inputs), x) for x in shapes]
            union = np.any([x.reshape(-1, sources).any(axis=0) for x in inputs], axis=0)
            fixed = step.moves or (step.name == "dot_general" and not all(step.varying))
            if fixed and any((x != union).any() for x in inputs if x.any()):
                return _follow(step, inputs)
            return [np.broadcast_to(union, shape) for shape in shapes]

        return self.run(rule, masks, lambda value: np.zeros((*np.shape(value), sources), bool))


def _is_float(slot: Slot) -> bool:
    return jnp.issubdtype(slot.dtype, jnp.floating)


def _follow(step: Step, masks: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Sends each source's mask through a step that has a fixed pattern."""
    args, axes = [], []
    for place, (x, mask) in enumerate(zip(step.inputs, masks, strict=True)):
        data = isinstance(x, Slot) or not (
            step.name == "dot_general" or (place and step.name in LOOKUPS)
        )
        axes.append(-1 if data else None)
        args.append(mask.astype(x.dtype) if data else x if step.name in LOOKUPS else abs(x))
    return [np.asarray(x) != 0 for x in jax.vmap(step.apply, axes, -1)(*args)]
