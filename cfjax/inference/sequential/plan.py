"""Orders the evidence into stages, each of which draws some noise and meets some conditions."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from cfjax.inference import budget
from cfjax.inference.host.runner import UnsuitedError, any_of
from cfjax.inference.sequential import gaussian, pivots
from cfjax.inference.sequential.evidence import Evidence
from cfjax.inference.sequential.particles import Particles, systematic
from cfjax.scm import kernels
from cfjax.scm.program import Program

_MOST_UNITS, _LEAST_UNITS = 2**14, 2**10  # in a population
_MOST_NUMBERS = 2**25  # in its noise

_NUDGE = 1e-5  # about what rounding leaves unknown of a noise that was solved for


class BrokenError(Exception):
    """A node gave NaN; or with ~node, an integer overflowed in it."""

    def __init__(self, node: int) -> None:
        self.node = node


class _Stage(NamedTuple):
    before: list[int]  # the nodes that the pivot does not reach
    pivot: int
    draw: pivots.Draw | None
    after: list[int]
    conditions: list[int]


class Plan:
    """Draws units that meet the evidence, with the values of the nodes `wanted`.

    Attributes:
        wanted: The nodes under which the particles hold those.
        size: The units in a population.
        work: The nodes that each unit takes.
        twins: As `Evidence.twins` gives them, for the nodes that come after the evidence.
        is_fragile: Whether rounding in the observations moves the first wanted node more than
            chance does. The first population settles that.
    """

    def __init__(
        self,
        program: Program,
        constants: Sequence[np.ndarray],
        wanted: Sequence[int],
        blocks: bool = True,
    ) -> None:
        self.evidence = evidence = Evidence(program, constants, wanted)
        self.runner, self.wanted = evidence.runner, list(evidence.wanted)
        self.block, program = gaussian.find(evidence) if blocks else None, self.runner.program
        done = {*evidence.fixed, *(self.block.nodes + self.block.conditions if self.block else ())}
        nodes = program.ancestors(evidence.conditions, done)
        self.stages = [*map(self._stage, self._divide(nodes))]
        self.rest = program.ancestors(self.wanted, done.union(nodes))
        order = [x for stage in self.stages for x in (*stage.before, *stage.after)] + self.rest
        self._last = {arg: node for node in order for arg in program.nodes[node].args}
        self.twins = evidence.twins(self.rest) if evidence.exact else {}
        self.is_fragile: bool | None = None
        sides = (x for y in evidence.exact for x in program.nodes[y].args)
        for node in (*self.wanted, *sides, *(x for twin in self.twins.values() for x in twin)):
            self._last[node] = -1
        every = program.ancestors([*evidence.conditions, *self.wanted], evidence.fixed)
        self.noises = [x for x in every if program.nodes[x].op == "noise"]
        numbers = sum(self.runner.blank(x).size for x in self.noises)
        fitting = 2 ** (_MOST_NUMBERS // max(numbers, 1)).bit_length()
        self.size = min(max(fitting, _LEAST_UNITS), _MOST_UNITS)
        self.work = len(every) + numbers + 1

    def _divide(self, nodes: list[int]) -> list[list[int]]:
        """Conditions come in order of depth, and each node as soon as its noise is drawn."""
        program = self.runner.program
        depth, paths = defaultdict[int, int](int), defaultdict[int, float](float)
        for node, (op, args, _) in enumerate(program.nodes):
            pinned = (self.evidence.origins.get(x, x) for x in args)
            depth[node] = max((depth[x] for x in pinned), default=0) + (op == "equation")
            paths[node] = sum(paths[x] for x in args) + (op == "noise")
        stage, known = dict[int, int](), set(range(len(program.nodes))).difference(nodes)
        conditions = [x for x in self.evidence.conditions if x not in known]
        for place, node in enumerate(sorted(conditions, key=lambda x: (depth[x], paths[x]))):
            pending = [node]
            while pending:
                if (top := pending.pop()) not in known:
                    known.add(top)
                    stage[top] = place
                    pending += program.nodes[top].args
        stages = defaultdict[int, list[int]](list)
        for node in nodes:
            args = program.nodes[node].args
            stage[node] = max((stage[x] for x in args if x in stage), default=stage[node])
            stages[stage[node]].append(node)
        return [stages[place] for place in sorted(stages)]

    def _stage(self, nodes: list[int]) -> _Stage:
        """The pivot is the noise nearest to the conditions that can be made to meet them."""
        evidence, tasks = self.evidence, []
        conditions = sorted(self.evidence.parts.intersection(nodes))
        noises = [x for x in nodes if self.runner.nodes[x].op == "noise"]
        for noise in noises[:-9:-1]:
            reached = pivots.Task(evidence, noise, nodes, []).reached_by([noise]) - {noise}
            tasks.append(
                pivots.Task(
                    evidence, noise, sorted(reached), [x for x in conditions if x in reached]
                )
            )
        tasks.sort(key=lambda task: len(task.nodes) - 2 * len(task.conditions))
        found = ((x, draw) for x in tasks if x.conditions and (draw := pivots.find(x)))
        task, draw = next(found, (tasks[0], None))
        before = [x for x in nodes if x != task.noise and x not in set(task.nodes)]
        return _Stage(before, task.noise, draw, task.nodes, conditions)

    def run(self, particles: Particles, resample: bool = True) -> Particles:
        """Takes empty particles through the evidence, and then on to what is wanted."""
        return self.finish(self.abduct(particles, resample))

    def abduct(self, particles: Particles, resample: bool = True) -> Particles:
        evidence = self.evidence
        if evidence.faults:
            raise BrokenError(evidence.faults[0])
        particles.update(evidence.fixed)
        particles.log_weights += 0 if evidence.is_possible else -np.inf
        if self.block:
            self.block.draw(particles, self._last)
        for before, pivot, draw, after, conditions in self.stages:
            if resample and 0 < particles.ess < particles.count / 2:
                particles.resample()
            self._compute(before, particles)
            u, solved = (
                draw(particles) if draw else (particles.prior(pivot, self.runner.law(pivot)), {})
            )
            particles[pivot] = self._cast(pivot, u)
            self._compute(after, particles, conditions)
            for node in conditions:
                self._check(node, solved.get(node), particles)
        particles.settle()
        return particles

    def finish(self, particles: Particles) -> Particles:
        if self.is_fragile is None:
            self.is_fragile = self._is_fragile(particles)
        self._compute(self.rest, particles)
        budget.count(particles.count)
        return particles

    def _is_fragile(self, particles: Particles) -> bool:
        """Finishes a few of the units twice, the second time with their noise nudged."""
        if not (self.twins and particles.ess):
            return False
        rng = np.random.default_rng(0)
        rows = systematic(rng, particles.weights, _LEAST_UNITS)
        plain, nudged = (Particles(len(rows), np.random.default_rng(1)) for _ in range(2))
        for node, x in particles.items():
            plain[node] = nudged[node] = x[rows] if len(x) > 1 else x
        for node in self.evidence.smooth.intersection(self.noises, plain):
            factors = 1 + _NUDGE * rng.choice([-1, 1], (len(rows), *plain[node].shape[1:]))
            nudged[node] = self._cast(node, plain[node] * factors)
        for own in (plain, nudged):
            self._compute(self.rest, own)
        a, b = plain[self.wanted[0]], nudged[self.wanted[0]].astype(float)
        sides = (x for y in self.evidence.exact for x in self.runner.nodes[y].args)
        seen = [self.evidence.fixed[x] for x in sides if x in self.evidence.fixed]
        size = max(abs(x).max() for x in [b, *(seen if a.dtype.kind == "f" else [])])
        return bool(np.mean((a - b) ** 2) > 4 * np.var(a) + (1e-3 * size) ** 2)

    def _check(self, node: int, solved: np.ndarray | None, particles: Particles) -> None:
        holds = particles[node] if solved is None else particles[node] | solved
        if solved is None and node in self.evidence.exact:
            holds = self.evidence.holds(node, particles)  # type: ignore[arg-type]
            if (~holds & (particles.log_weights > -np.inf)).any():
                raise UnsuitedError("no one noise solves the exact evidence for every unit")
        particles.log_weights = np.where(
            holds & (particles.log_weights > -np.inf), particles.log_weights, -np.inf
        )
        if node not in self._last:
            del particles[node]

    def _cast(self, noise: int, u: np.ndarray) -> np.ndarray:
        """A table takes float64, which has room for its rarest labels."""
        is_table = self.runner.nodes[noise].detail in self.runner.structure.tables
        return u if is_table else self.runner.law(noise).cast(u)

    def _apply(self, node: int, particles: Particles) -> tuple[np.ndarray, np.ndarray | None]:
        inputs = [particles[x] for x in self.runner.nodes[node].args]
        if node not in self.twins:
            return self.runner.apply(node, inputs)
        old, *before = (particles[x] for x in self.twins[node])
        if (same := kernels.unchanged(inputs, before)).all():
            return old.astype(self.runner.blank(node).dtype, copy=False), None
        value, wrong = self.runner.apply(node, inputs)
        return kernels.keep(same, old, value), wrong

    def _compute(
        self, nodes: Iterable[int], particles: Particles, kept: Sequence[int] = ()
    ) -> None:
        runner = self.runner
        for node in nodes:
            op, args, _ = runner.nodes[node]
            if op == "noise":
                value, wrong = self._cast(node, particles.prior(node, runner.law(node))), None
            else:
                value, wrong = self._apply(node, particles)
            nan = any_of(np.isnan(value)) if value.dtype.kind == "f" else None
            for culprit, faulty in ((node, nan), (~node, wrong)):
                if faulty is not None and faulty.any():
                    if (particles.weights * faulty).sum() > 1e-4 / 2:
                        raise BrokenError(culprit)
                    particles.log_weights = np.where(faulty, -np.inf, particles.log_weights)
            particles[node] = value
            for x in {x for x in args if self._last[x] == node and x not in kept}:
                del particles[x]
