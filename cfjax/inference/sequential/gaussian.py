"""Exact draws where evidence is linear in Gaussian noise, however much of the state is hidden.

A draw from the prior is moved to the nearest point that meets the evidence, which gives it the
posterior's law. Each node stays an unknown of that problem, so its matrix is sparse, and its cost
grows as the path's length, as a Kalman smoother's does.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

from cfjax.inference.host.runner import Operation
from cfjax.inference.jaxpr import trends
from cfjax.inference.sequential.evidence import Evidence
from cfjax.inference.sequential.particles import Particles
from cfjax.scm.kernels import over_units

_LINEAR = ("+", "-", "negative", "sum", "index", "stack", "fit")
_AT_ONCE = 2**17  # numbers in one solve


class Block:
    """Some conditions and their random ancestors. Raises `LinAlgError` if some are redundant."""

    def __init__(self, evidence: Evidence, nodes: Sequence[int]) -> None:
        self.evidence, self.runner = evidence, (runner := evidence.runner)
        self.conditions = [x for x in nodes if x in evidence.exact]
        self.nodes = [x for x in nodes if x not in evidence.exact]
        self.noises = [x for x in nodes if runner.nodes[x].op == "noise"]
        sizes = [runner.blank(x).size for x in (*self.noises, *self.nodes, *self.conditions)]
        starts, self.size = np.cumsum([0, *sizes]).tolist(), sum(sizes[: len(self.noises)])
        keys = [*(~x for x in self.noises), *self.nodes, *self.conditions]
        self.places = dict(zip(keys, starts, strict=False))
        entries, right = [], np.zeros(starts[-1])
        for node in nodes:  # a row says that the node, less its linear part, is its offset
            offset, slopes = self._linearise(node)
            right[self.places[node] : self.places[node] + offset.size] = offset.ravel()
            if node not in evidence.exact:
                slopes.append((node, -np.eye(offset.size)))
            for source, slope in slopes:
                rows, columns = np.nonzero(slope := slope.reshape(offset.size, -1))
                entries.append(
                    (-slope[rows, columns], rows + self.places[node], columns + self.places[source])
                )
        values, rows, columns = map(np.concatenate, zip(*entries, strict=True))
        shape = starts[-1] - self.size, starts[-1] - len(self.conditions)
        rng, solvers = np.random.default_rng(0), []
        prior = sparse.diags_array(1.0 * (np.arange(shape[1]) < self.size))
        for nudged in (values, values * rng.normal(1, 1e-6, len(values))):
            bounds = sparse.coo_array((nudged, (rows - self.size, columns)), shape)
            try:
                solvers.append(
                    linalg.splu(sparse.block_array([[prior, bounds.T], [bounds, None]]).tocsc())
                )
            except RuntimeError as error:
                raise np.linalg.LinAlgError from error
        self.solver, self.right = solvers[0], np.hstack([np.zeros(shape[1]), right[self.size :]])
        trial = np.pad(rng.normal(size=self.size), (0, len(self.right) - self.size))
        first, second = (solver.solve(trial + self.right) for solver in solvers)
        if not abs(first - second).max() < 0.01 * (1 + abs(first).max()):
            raise np.linalg.LinAlgError

    def _linearise(self, node: int) -> tuple[np.ndarray, list[tuple[int, np.ndarray]]]:
        runner = self.runner
        fixed = self.evidence.fixed
        op, args, detail = runner.nodes[node]
        if op == "noise":
            law = runner.law(node)
            scales = np.diag(np.broadcast_to(law.scale, law.shape).ravel())
            return np.broadcast_to(law.loc, law.shape), [
                (~node, scales if law.factor is None else law.factor)
            ]
        inputs, numbers = [fixed[x] if x in fixed else runner.blank(x) for x in args], list[Any]()
        function: Callable = Operation("-" if op == "==" else op, detail, 0.0)
        if op == "equation":
            function, numbers, _ = runner.kernels.of(detail, *inputs)
        random = tuple(place for place, x in enumerate(args) if x not in fixed)
        value, slopes = over_units(_linearise, (function, random), inputs, numbers)
        return value[0], [
            (args[x], y[0].astype(float)) for x, y in zip(random, slopes, strict=True)
        ]

    def draw(self, particles: Particles, wanted: Collection[int]) -> None:
        """All weigh the same."""
        z = particles.normal(self.noises[0], (self.size,))
        nodes = [x for x in self.nodes if x in wanted]
        blanks = [self.runner.blank(x) for x in nodes]
        spans = [self.places[x] + np.arange(y.size) for x, y in zip(nodes, blanks, strict=True)]
        kept, step = np.hstack([np.zeros(0, int), *spans]), max(_AT_ONCE // len(self.right), 1)
        found = np.empty((len(kept), len(z)), self.runner.blank(self.noises[0]).dtype)
        for start in range(0, len(z), step):
            right = np.tile(self.right, (len(own := z[start : start + step]), 1))
            right[:, : self.size] = own
            found[:, start : start + step] = self.solver.solve(right.T)[kept]
        parts = np.split(found, np.cumsum([*map(len, spans)]))
        for node, blank, part in zip(nodes, blanks, parts, strict=False):
            particles[node] = part.T.reshape(-1, *blank.shape[1:])


def _linearise(how: tuple, *inputs: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    function, random = how
    return function(*inputs), jax.jacfwd(function, random)(*inputs)


def find(evidence: Evidence) -> Block | None:
    """Of the parts of the evidence that share no noise, all those that are linear and Gaussian."""
    runner, fixed = evidence.runner, evidence.fixed
    if not evidence.exact:
        return None
    nodes = runner.program.ancestors(evidence.conditions, fixed)
    links = np.array([(x, y) for x in nodes for y in runner.nodes[x].args if y not in fixed])
    graph = sparse.coo_array((np.ones(len(links)), links.T), (len(runner.nodes),) * 2)
    _, parts = csgraph.connected_components(graph, directed=False)
    is_affine, others = functools.cache(trends.is_affine), set[int]()

    def is_linear(node: int) -> bool:
        op, args, name = runner.nodes[node]
        random = [x not in fixed for x in args]
        if op == "noise":
            return runner.law(node).is_gaussian
        if op != "equation":
            scales = (op == "*" and not all(random)) or (op == "/" and not random[1])
            return node in evidence.exact or (node in evidence.smooth and (op in _LINEAR or scales))
        if node not in evidence.smooth:
            return False
        kernel, numbers, _ = runner.kernels.of(name, *map(runner.blank, args))
        degrees = [trends.AFFINE * x for x in random] + [trends.CONSTANT] * len(numbers)
        return is_affine(kernel.tape, tuple(degrees))[0]

    for node in nodes:
        if parts[node] not in others and not is_linear(node):
            others.add(parts[node])
    own = [x for x in nodes if parts[x] not in others]
    try:
        return Block(evidence, own) if own else None
    except np.linalg.LinAlgError:
        return None
