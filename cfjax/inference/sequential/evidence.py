"""Reads one query's evidence. What it observes becomes a constant, which cuts the path there."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from cfjax.inference.host.runner import Runner, UnsuitedError
from cfjax.inference.jaxpr import passage
from cfjax.scm.program import Node, Program


class Evidence:
    """A program in which each observed node is used only by the condition on it.

    Attributes:
        fixed: The values of the nodes that no noise reaches.
        origins: For the constant that stands for each observed node, that node.
        parts: The events that must all hold.
        conditions: The parts of the evidence that noise reaches.
        smooth: The nodes that continuous noise may move smoothly.
        exact: The conditions that are equalities on those.
    """

    def __init__(
        self, program: Program, constants: Sequence[np.ndarray], wanted: Sequence[int]
    ) -> None:
        """The constants have one row. `wanted` are the nodes to compute besides the evidence."""
        self.constants, self.fixed, self.wanted = list(constants), dict[int, np.ndarray](), wanted
        self.faults = list[int]()  # as `Outcome.culprit` has them
        self.runner = Runner(program)
        self._fix()
        self.runner = Runner(self._pinned())
        self._fix()
        program = self.runner.program
        self.parts = parts = set(program.conjuncts(program.given))
        self.conditions = [x for x in sorted(parts) if x not in self.fixed]
        self.is_possible = all(self.holds(x, self.fixed).all() for x in parts if x in self.fixed)
        self.smooth, self._smooth = set[int](), functools.cache(passage.is_smooth)
        for node in (random := program.ancestors([*self.conditions, *wanted], self.fixed)):
            if self._is_smooth(node):
                self.smooth.add(node)
        equalities = {x for x in random if program.nodes[x].op in ("==", "!=")}
        self.exact = {x for x in equalities if self.smooth.intersection(program.nodes[x].args)}
        if any(x not in parts or program.nodes[x].op == "!=" for x in self.exact):
            raise UnsuitedError(
                "an equality on a continuous quantity is no plain part of the evidence"
            )

    def holds(self, node: int, values: dict[int, np.ndarray]) -> np.ndarray:
        """Observations that follow from others can only agree with them up to rounding."""
        op, args, discrete = self.runner.nodes[node]
        if op != "==" or discrete:
            return values[node]
        return values[node] | np.isclose(values[args[0]], values[args[1]], rtol=1e-5, atol=1e-6)

    def twins(self, nodes: Sequence[int]) -> dict[int, tuple[int, ...]]:
        """For some equations, the value and the inputs that each has in the evidence's world."""
        program, pins = self.runner.program, {x: pin for pin, x in self.origins.items()}
        known = {
            name: (pins.get(x, x), *args)
            for x in sorted(program.ancestors([program.given]), key=pins.__contains__)
            for op, args, name in [program.nodes[x]]
            if op == "equation"
        }
        names = {x: program.nodes[x].detail for x in nodes if program.nodes[x].op == "equation"}
        return {x: known[name] for x, name in names.items() if name in known}

    def _fix(self) -> None:
        runner, program = self.runner, self.runner.program
        needed = program.ancestors([program.given, *self.wanted])
        for node in sorted(needed, key=lambda x: program.nodes[x].op != "constant"):
            op, args, detail = program.nodes[node]
            if op == "constant":
                self.fixed[node] = self.constants[detail[0]]
            elif op != "noise" and node not in self.fixed and all(x in self.fixed for x in args):
                self.fixed[node], wrong = runner.apply(node, [self.fixed[x] for x in args])
                if np.isnan(self.fixed[node]).any():
                    self.faults.append(node)
                if wrong is not None and wrong.any():
                    self.faults.append(~node)

    def _pinned(self) -> Program:
        program, seen = self.runner.program, defaultdict[int, dict](dict)
        nodes, tests = list(program.nodes), defaultdict[int, set[int]](set)
        for part in program.conjuncts(program.given):
            op, args, _ = nodes[part]
            if op == "==" and sum(x in self.fixed for x in args) == 1:
                side, value = sorted(args, key=self.fixed.__contains__)
                is_element = nodes[side].op == "index"
                node, index = (
                    (nodes[side].args[0], nodes[side].detail) if is_element else (side, ())
                )
                if nodes[node].op == "equation" and index not in seen[node]:
                    seen[node][index] = self.fixed[value][0]
                    tests[node].add(side if is_element else part)
        pins = {}
        for node, elements in seen.items():
            blank = self.runner.blank(node).copy()
            if elements.keys() == set(np.ndindex(blank.shape[1:])):
                for index, value in elements.items():
                    blank[0, *index] = value
                pins[node], self.fixed[len(nodes)] = len(nodes), blank
                nodes.append(
                    Node("constant", (), (len(self.constants), blank.shape[1:], blank.dtype))
                )
                self.constants.append(blank)
        for place, user in enumerate(nodes):
            args = tuple(x if place in tests.get(x, ()) else pins.get(x, x) for x in user.args)
            nodes[place] = user._replace(args=args)
        self.origins = {pin: node for node, pin in pins.items()}
        self.wanted = [pins.get(x, x) for x in self.wanted]
        return dataclasses.replace(program, nodes=tuple(nodes))

    def _is_smooth(self, node: int) -> bool:
        runner, (op, args, name) = self.runner, self.runner.nodes[node]
        if op == "noise":
            return not runner.program.model.noise[name].is_discrete
        flags = tuple(x in self.smooth for x in args)
        if not any(flags) or runner.blank(node).dtype.kind != "f":
            return False
        if op != "equation":
            return True
        if runner.structure.equations[name].discrete:
            return False
        kernel, numbers, _ = runner.kernels.of(name, *map(runner.blank, args))
        return self._smooth(kernel.tape, flags + (False,) * len(numbers))[0]
