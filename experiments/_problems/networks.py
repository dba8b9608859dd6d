"""Small random Bayesian networks, and their counterfactuals by brute force."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, spatial

import cfjax
from cfjax.scm.cpt import Coupling

Worlds = Sequence[Mapping[str, int]]


class Question(NamedTuple):
    """A network, an event over two other worlds, evidence, and the exact answer."""

    model: cfjax.SCM
    event: cfjax.scm.Event
    given: cfjax.scm.Event
    answer: float


def tables(rng: np.random.Generator, coupling: Coupling, size: int = 4) -> dict[str, cfjax.CPT]:
    """Each has two or three levels and up to two parents. A tenth of the cells are 0."""
    found, levels = {}, rng.integers(2, 4, size)
    for i in range(size):
        parents = sorted({i - 1, int(rng.integers(i))}) if i else []
        p = rng.dirichlet(np.ones(levels[i]), levels[parents])
        p *= (rng.random(p.shape) > 0.1) | (p == p.max(axis=-1, keepdims=True))
        p /= p.sum(axis=-1, keepdims=True)
        found[f"v{i}"] = cfjax.CPT(range(levels[i]), p, [f"v{x}" for x in parents], coupling)
    return found


def question(seed: int, coupling: Coupling) -> Question:
    """What the last variable would have been in two worlds, given what it was."""
    rng = np.random.default_rng(seed)
    network = tables(rng, coupling)
    worlds = [{}, *({f"v{rng.integers(3)}": int(rng.integers(2))} for _ in range(2))]
    law, last = defaultdict[tuple, float](float), cfjax.Var("v3")
    for state, mass in joint(network, worlds).items():
        law[state[-1]] += mass
    states = [x for x in law if law[x] > 0.01]
    seen, first, second = state = states[rng.integers(len(states))]
    event = (last.do(**worlds[1]) == first) & (last.do(**worlds[2]) == second)
    answer = law[state] / sum(mass for x, mass in law.items() if x[0] == seen)
    return Question(cfjax.SCM({}, network), event, last == seen, answer)


def joint(network: Mapping[str, cfjax.CPT], worlds: Worlds) -> dict[tuple, float]:
    """The mass of each state, which has each variable's level in each world."""
    states, names = {(): 1.0}, list(network)
    for name, table in network.items():
        longer, p = defaultdict[tuple, float](float), np.asarray(table.probabilities)
        free = [i for i, world in enumerate(worlds) if name not in world]
        for state, mass in states.items():
            rows = [tuple(p[*(state[names.index(x)][i] for x in table.parents)]) for i in free]
            for levels in itertools.product(range(p.shape[-1]), repeat=len(free)):
                own = dict(zip(free, levels, strict=True))
                taken = tuple(world.get(name, own.get(i)) for i, world in enumerate(worlds))
                if share := chance(table.coupling, tuple(rows), levels):
                    longer[*state, taken] += mass * share
        states = longer
    return states


@functools.cache
def chance(
    coupling: Coupling, rows: tuple[tuple[float, ...], ...], levels: tuple[int, ...]
) -> float:
    """That one noise gives each row its level: an interval's length, or a polytope's volume."""
    p = np.array(rows)
    if coupling == "ordered":
        ends = [(row[:x].sum(), row[: x + 1].sum()) for row, x in zip(p, levels, strict=True)]
        return max(min(x[1] for x in ends) - max(x[0] for x in ends), 0)
    if not all(row[x] for row, x in zip(p, levels, strict=True)):
        return 0.0
    # Exponentials over their sum are uniform on the simplex, and the least E / p wins.
    unit = np.eye(size := p.shape[1])
    races = [
        row[i] * unit[x] - row[x] * unit[i]
        for row, x in zip(p, levels, strict=True)
        for i in range(size)
        if i != x
    ]
    bounds = np.vstack([*races, -unit])
    slopes, offsets = bounds[:, :-1] - bounds[:, -1:], bounds[:, -1]
    norms = np.linalg.norm(slopes, axis=1)
    ball = optimize.linprog(-unit[-1], np.column_stack([slopes, norms]), -offsets)
    if not ball.success or ball.x[-1] < 1e-9:
        return 0.0
    if size == 2:
        return 2 * ball.x[-1]
    corners = spatial.HalfspaceIntersection(np.column_stack([slopes, offsets]), ball.x[:-1])
    return spatial.ConvexHull(corners.intersections).volume * math.factorial(size - 1)
