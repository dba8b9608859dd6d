"""The nodes from one noise to some outputs, as one function that like nodes share."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cfjax import _compilation
from cfjax.inference.host.runner import Operation, Runner
from cfjax.inference.jaxpr import passage
from cfjax.scm.kernels import over_units
from cfjax.scm.tape import Step, Tape


@dataclasses.dataclass(frozen=True)
class Form:
    """Each link takes some of the values so far, and adds one."""

    links: tuple[tuple[Callable[..., jax.Array], tuple[int, ...]], ...]
    outputs: tuple[int, ...]

    def __call__(self, *inputs: jax.Array) -> list[jax.Array]:
        values = list(inputs)
        for function, places in self.links:
            values.append(function(*(values[x] for x in places)))
        return [values[x] for x in self.outputs]

    def opened(
        self, inputs: Sequence[jax.Array], gates: Sequence[int], result: jax.Array | None = None
    ) -> tuple[list[jax.Array], list[tuple[Step, tuple]]]:
        """The outputs, and the gates with their inputs. `result` stands in for the gates' own."""
        tape, met = Tape(self, *inputs), []
        chosen = {id(tape.steps[place]) for place in gates}

        def rule(step: Step, *values: jax.Array) -> Sequence[jax.Array]:
            first, *rest = step.apply(*values)
            if id(step) in chosen:
                met.append((step, values))
                first = first if result is None else result.astype(first.dtype)
            return [first, *rest]

        return tape.run(rule, inputs), met

    def nans(self, inputs: Sequence[jax.Array]) -> jax.Array:
        """Which of the numbers that are compared or rounded are NaN, which no result would show."""
        found = [jnp.zeros(0, bool)]

        def rule(step: Step, *values: jax.Array) -> Sequence[jax.Array]:
            if passage.is_discrete(step):
                floats = (x for x in values if jnp.issubdtype(x.dtype, jnp.floating))
                found.extend(jnp.isnan(x).ravel() for x in floats)
            return step.apply(*values)

        Tape(self, *inputs).run(rule, inputs)
        return jnp.concatenate(found)


class Chain:
    """Takes the noise, then the other nodes that it needs, its `inputs`, and then `numbers`."""

    def __init__(
        self, runner: Runner, noise: int, nodes: Sequence[int], outputs: Sequence[int]
    ) -> None:
        self.runner, self.noise, self.numbers = runner, noise, list[Any]()
        used = [*(x for node in nodes for x in runner.nodes[node].args), *outputs]
        self.inputs = [x for x in dict.fromkeys(used) if x != noise and x not in nodes]
        functions, first = [], 1 + len(self.inputs)
        for node in nodes:
            op, args, detail = runner.nodes[node]
            function: Any = Operation(op, detail, runner.program.resolution)
            start = first + len(self.numbers)
            if op == "equation":
                function, numbers, _ = runner.kernels.of(detail, *map(runner.blank, args))
                self.numbers += numbers
            functions.append((function, args, range(start, first + len(self.numbers))))
        places = {x: i for i, x in enumerate([noise, *self.inputs])}
        places |= {x: i for i, x in enumerate(nodes, first + len(self.numbers))}
        links = tuple((f, (*map(places.__getitem__, args), *own)) for f, args, own in functions)
        self.form = Form(links, tuple(places[x] for x in outputs))

    @functools.cached_property
    def _analysis(self) -> tuple[Tape, passage.Passage]:
        arrays = [self.runner.blank(x)[0] for x in (self.noise, *self.inputs)] + self.numbers
        types = tuple(jax.ShapeDtypeStruct(np.shape(x), jnp.result_type(x)) for x in arrays)

        def analyse() -> tuple[Tape, passage.Passage]:
            return (tape := Tape(self.form, *types)), passage.trace(tape)

        return _compilation.cached(self.runner, ("chain", self.form, types), analyse)

    @property
    def tape(self) -> Tape:
        return self._analysis[0]

    @property
    def passage(self) -> passage.Passage:
        return self._analysis[1]

    @property
    def gates(self) -> list[str]:
        """The names of the steps that all the noise passes through."""
        return [self.tape.steps[x].name for x in self.passage.gates or ()]

    @property
    def opens_on_noise(self) -> bool:
        """Whether the first gate takes the noise as it is."""
        slot = self.tape.steps[(self.passage.gates or (0,))[0]].inputs[0]
        for step in reversed(self.tape.steps):
            if step.name == "convert_element_type" and step.outputs[0] is slot:
                slot = step.inputs[0]
        return slot is self.tape.inputs[0]

    @property
    def elements(self) -> list[set[int]]:
        """Those of the noise that each output, which must be a scalar, may depend on."""
        tape = self.tape
        if not tape.inputs[0].shape:
            return [{0} if x else set() for x in self.passage.courses]

        def find() -> list[set[int]]:
            size = math.prod(shape := tape.inputs[0].shape)
            masks = [np.zeros((*x.shape, size), bool) for x in tape.inputs]
            masks[0] = np.eye(size, dtype=bool).reshape(*shape, size)
            return [{*np.flatnonzero(x).tolist()} for x in tape.dependence(masks, smooth=False)]

        return _compilation.cached(self.runner, ("elements", tape), find)

    def map(
        self,
        function: Callable[..., Any],
        static: Any,  # noqa: ANN401
        noise: np.ndarray,
        values: Mapping[int, np.ndarray],
        *extra: Any,  # noqa: ANN401
    ) -> Any:  # noqa: ANN401
        """`function(form, static, inputs, *extra)` for each unit, where `inputs` are the form's."""
        rows = [noise, *(values[x] for x in self.inputs)]
        how = function, self.form, static, len(extra)
        return over_units(_unit, how, rows, [*self.numbers, *extra])


def _unit(how: tuple, *arrays: jax.Array) -> Any:  # noqa: ANN401
    function, form, static, extra = how
    return function(form, static, arrays[: len(arrays) - extra], *arrays[len(arrays) - extra :])


def first(holds: Callable[[jax.Array], jax.Array], low: jax.Array, high: jax.Array) -> jax.Array:
    """For each element, the least number from `low` on where a rising test holds; or else `high`.

    Floats are bisected by their bits, so the search ends on the very float.
    """
    is_float = jnp.issubdtype(low.dtype, jnp.floating)
    whole = np.dtype(f"i{low.dtype.itemsize}")

    def flip(bits: jax.Array) -> jax.Array:
        return jnp.where(bits < 0, bits ^ np.iinfo(whole).max, bits)

    def number(rank: jax.Array) -> jax.Array:
        return flip(rank).view(low.dtype) if is_float else rank

    def halve(_: int, ends: tuple) -> tuple:
        a, b = ends
        middle = (a >> 1) + (b >> 1) + (a & b & 1)
        found = holds(number(middle)) | (a == b)
        return jnp.where(found, a, middle + 1), jnp.where(found, middle, b)

    ends = tuple(flip(x.view(whole)) if is_float else x for x in (low, high))
    return number(jax.lax.fori_loop(0, 8 * whole.itemsize, halve, ends)[0])


def before(x: jax.Array) -> jax.Array:
    """The next number down."""
    return jnp.nextafter(x, -jnp.inf) if jnp.issubdtype(x.dtype, jnp.floating) else x - 1
