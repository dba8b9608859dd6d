"""The probability of a rare event at the end of a path.

Splitting reaches the event by ever stricter versions of it. Its last units show which way the noise
leans there, and if one tilt of the noise covers them all, that gives a far closer answer.

References:
    Au and Beck, *Estimation of Small Failure Probabilities in High Dimensions by Subset
    Simulation*, 2001.

    Cotter, Roberts, Stuart and White, *MCMC Methods for Functions*, 2013.
"""

import functools
from typing import NamedTuple

import numpy as np

from cfjax._recursion import recurse
from cfjax.inference import budget
from cfjax.inference.sequential.particles import Particles, systematic
from cfjax.inference.sequential.plan import Plan
from cfjax.inference.truncation import ghk
from cfjax.scm.program import COMPARISONS

Point = dict[int, np.ndarray]  # the normals behind each node
_KEPT, _MOVES = 0.25, 5  # the share of the units that pass a level; and the steps that each takes
_LEVELS, _PATIENCE = 64, 3


class Chains(NamedTuple):
    """Units that weigh the same, and the log of the mass that they stand for."""

    point: Point
    log_likelihood: np.ndarray
    distance: np.ndarray
    family: np.ndarray
    log_mass: float = 0.0

    def take(self, rows: np.ndarray) -> "Chains":
        point = {node: z[rows] for node, z in self.point.items()}
        return Chains(
            point, self.log_likelihood[rows], self.distance[rows], self.family[rows], self.log_mass
        )


def distance(plan: Plan, particles: Particles) -> np.ndarray:
    """How far each unit is from the event."""
    program = plan.runner.program
    truths = {
        x: np.broadcast_to(particles[x], particles.count) for x in program.parts(program.target)
    }
    sides = {x: program.nodes[x].args for x in truths if program.nodes[x].op in COMPARISONS}
    margins = {x: particles[b].astype(float) - particles[a] for x, (a, b) in sides.items()}
    return recurse(ghk.violation(program, truths, margins, program.target))


def _point(particles: Particles) -> Point:
    return {~key: particles[key] for key in list(particles) if key < 0}


def tilted(plan: Plan, rng: np.random.Generator, count: int, shift: Point) -> Particles:
    """Draws normals whose means are `shift`."""

    def normals(node: int, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray | float]:
        z = rng.standard_normal(shape, np.float32)
        return (z := z + shift[node], _log_ratios(z, shift[node])) if node in shift else (z, 0.0)

    return plan.run(Particles(count, rng, normals), resample=not shift)


def _log_ratios(z: np.ndarray, shift: np.ndarray) -> np.ndarray:
    return (shift * (shift / 2 - z)).reshape(len(z), -1).sum(axis=1, dtype=float)


def _replay(plan: Plan, rng: np.random.Generator, point: Point, family: np.ndarray) -> Chains:
    found = plan.run(
        Particles(len(family), rng, lambda node, _: (point[node], 0.0)), resample=False
    )
    return Chains(point, found.log_weights, distance(plan, found), family)


def split(plan: Plan, rng: np.random.Generator, count: int) -> tuple[Chains | None, int]:
    """Units in the event, if they reach it; and how many times the model ran for each."""
    start = tilted(plan, rng, count, {})
    if not start.ess:
        return None, 1
    start.resample()
    chains, step, stuck = _replay(plan, rng, _point(start), start.family), 0.5, 0
    for level in range(_LEVELS):
        worst, limit = chains.distance.max(), np.quantile(chains.distance, _KEPT, method="lower")
        passes = chains.distance < worst if limit == worst > 0 else chains.distance <= limit
        if stuck := 0 if passes.any() else stuck + 1:
            passes[:] = True
        if stuck > _PATIENCE or budget.left() < 0:
            break
        chains = chains._replace(log_mass=chains.log_mass + np.log(passes.mean()))
        chains = chains.take(systematic(rng, 1.0 * passes, count))
        for _ in range(_MOVES):
            chains, rate = _move(
                plan, rng, chains, limit if limit < worst else chains.distance.max(), step
            )
            step = min(step * np.exp(1.5 * (rate - 0.35)), 1)
        if not chains.distance.any():
            return chains, 2 + _MOVES * (level + 1)
    return None, 2 + _MOVES * level


def _move(
    plan: Plan, rng: np.random.Generator, old: Chains, limit: float, step: float
) -> tuple[Chains, float]:
    """A Crank–Nicolson step, which keeps the prior in any number of dimensions."""
    keep, step = np.float32(np.sqrt(1 - step**2)), np.float32(step)  # type: ignore[assignment]
    point = {
        x: keep * z + step * rng.standard_normal(z.shape, np.float32) for x, z in old.point.items()
    }
    new = _replay(plan, rng, point, old.family)
    gain = new.log_likelihood - old.log_likelihood + rng.standard_exponential(len(old.family))
    stays = ~((new.distance <= limit) & (gain > 0))
    for node, z in point.items():
        z[stays] = old.point[node][stays]
    numbers = (np.where(stays, a, b) for a, b in zip(old[1:3], new[1:3], strict=True))
    return Chains(point, *numbers, old.family, old.log_mass), float(1 - stays.mean())  # type: ignore[call-arg, arg-type]


def tilt(plan: Plan, rng: np.random.Generator, chains: Chains) -> Point | None:
    """The normals' means in the event. None if the evidence weighs units unequally."""
    if not np.ptp(chains.log_likelihood) < 1e-6:
        return None
    count = len(chains.family)
    shift = _mean(chains.point, np.full(count, 1 / count), count / 16)
    for _ in range(2):
        found = tilted(plan, rng, plan.size, shift)
        if np.mean(found.log_weights == -np.inf) > 1e-3:
            return None
        found.log_weights = np.where(distance(plan, found) == 0, found.log_weights, -np.inf)
        if found.ess > count / 16:
            shift = _mean(_point(found), found.weights, found.ess)
    return shift


def _mean(point: Point, weights: np.ndarray, ess: float) -> Point:
    """Means that are lost in their noise are shrunk away, since each would add to the variance."""
    means = {node: np.tensordot(weights, z, 1) for node, z in point.items()}
    return {x: (m * np.fmax(1 - 1 / (ess * m * m), 0)).astype(np.float32) for x, m in means.items()}


def missed(chains: Chains, shift: Point, log_ceiling: float) -> float:
    """The share of the event where a tilted draw would have outweighed all those that were made."""
    ratios = functools.reduce(np.add, (_log_ratios(z, shift[x]) for x, z in chains.point.items()))
    return float(np.mean(ratios > log_ceiling))
