"""Draws one noise, the pivot, from among the values at which some conditions hold.

Each way gives the draws, and multiplies the weights by the mass or density that it drew from.
"""

import functools
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from cfjax import _arrays
from cfjax.inference.host.chains import Chain
from cfjax.inference.host.choices import Choice, Options
from cfjax.inference.host.runner import UnsuitedError, any_of
from cfjax.inference.noise import normal
from cfjax.inference.sequential import searches
from cfjax.inference.sequential.evidence import Evidence
from cfjax.inference.sequential.particles import Particles
from cfjax.inference.truncation.univariate import LOG_WIDTH
from cfjax.scm.counts import COUNT

Solved = dict[int, np.ndarray]  # for some equalities, the units that were made to meet them
Draw = Callable[[Particles], tuple[np.ndarray, Solved]]
_MOST_LEVELS = 32


class Task(NamedTuple):
    """A pivot, the nodes of its stage that it reaches, and the conditions among those."""

    evidence: Evidence
    noise: int
    nodes: list[int]
    conditions: list[int]

    def chain(self, conditions: Sequence[int]) -> Chain:
        """To both sides of each comparison."""
        runner = self.evidence.runner
        sides = [x for node in conditions for x in runner.nodes[node].args]
        return Chain(runner, self.noise, self.leading_to(sides), sides)

    def leading_to(self, wanted: Sequence[int]) -> list[int]:
        needed = set(wanted)
        for node in reversed(self.nodes):
            needed.update(self.evidence.runner.nodes[node].args if node in needed else ())
        return [x for x in self.nodes if x in needed]

    def reached_by(self, sources: Sequence[int]) -> set[int]:
        found = set(sources)
        for node in self.nodes:
            if found.intersection(self.evidence.runner.nodes[node].args):
                found.add(node)
        return found


def find(task: Task) -> Draw | None:
    """The first way that suits the task."""
    runner, exact = task.evidence.runner, [x for x in task.conditions if x in task.evidence.exact]
    users = [x for x in task.nodes if task.noise in runner.nodes[x].args]
    if any(map(runner.table, task.nodes)):
        return _choice(task, users) if runner.table(users[0]) and not exact else None
    law = runner.law(task.noise)
    if exact:
        if law.law.is_discrete or not task.evidence.smooth.intersection(users):
            return None
        return _interval(task) or _affine(task, exact) or _curved(task, exact)
    if law.levels and len(law.levels[0]) <= _MOST_LEVELS:
        options = Options(law.levels[1][None], law.levels[0][None])
        return functools.partial(_level, task, options)
    return _interval(task) or _choice(task, users)


def _pick(
    task: Task, node: int, options: Options, particles: Particles, chooser: np.ndarray
) -> np.ndarray:
    """An option for a node, at which the conditions hold. `chooser` is uniform."""
    nodes, logs = task.leading_to(task.conditions), options.log_probabilities
    allowed = []
    for values in options.values.swapaxes(0, 1):
        trial = ChainMap({node: values}, particles)
        task.evidence.runner.compute([x for x in nodes if x != node], trial)
        allowed.append(functools.reduce(np.logical_and, (trial[x] for x in task.conditions)))
    logs = np.where(np.stack(np.broadcast_arrays(*allowed), 1), logs, -np.inf)
    total = _arrays.logsumexp(logs)
    particles.log_weights += total
    shares = np.exp(logs - total[:, None]).cumsum(axis=1)
    return (shares < chooser[:, None] * shares[:, -1:]).sum(axis=1)


def _level(task: Task, options: Options, particles: Particles) -> tuple[np.ndarray, Solved]:
    chooser = np.exp(-particles.exponential(task.noise, ()))
    return options.values[0, _pick(task, task.noise, options, particles, chooser)], {}


def _choice(task: Task, users: list[int]) -> Draw | None:
    """The pivot's first user takes an option. Conditions on its others are only checked."""
    runner, elsewhere = task.evidence.runner, task.reached_by(users[1:])
    task = task._replace(conditions=[x for x in task.conditions if x not in elsewhere])
    choice, law = Choice(runner, users[0], task.noise), runner.law(task.noise)
    if not (choice.coupling and task.conditions):
        return None

    def draw(particles: Particles) -> tuple[np.ndarray, Solved]:
        try:
            options = choice.options(particles)
        except UnsuitedError:
            return particles.prior(task.noise, law), {}
        own = particles.exponential(task.noise, (1 + law.size,))
        picks = _pick(task, choice.node, options, particles, np.exp(-own[:, 0]))[:, None]
        p = np.exp(options.log_probabilities)
        places = np.arange(p.shape[1])
        if choice.coupling == "gumbel":  # top-down: the winner's clock rings first
            first = np.take_along_axis(own[:, 1:], picks, 1)
            return law.from_exponential(p * first + (places != picks) * own[:, 1:]), {}
        below, at, above = ((p * x(places, picks)).sum(1) for x in (np.less, np.equal, np.greater))
        below, above = below + at * np.exp(-own[:, 1]), above - at * np.expm1(-own[:, 1])
        return law.from_normal(np.sign(above - below) * special.ndtri(np.minimum(below, above))), {}

    return draw


def _interval(task: Task) -> Draw | None:
    """Where a condition is monotone in one element of the noise, bisection finds its interval."""
    evidence, runner = task.evidence, task.evidence.runner
    law, tests = runner.law(task.noise), []
    comparisons = [x for x in task.conditions if runner.nodes[x].op in ("<", "<=", "==")]
    if not (comparisons and law.has_quantiles):
        return None
    chain = task.chain(comparisons)
    for place, node in enumerate(comparisons):
        moving = [x for x in chain.passage.courses[2 * place : 2 * place + 2] if x]
        elements = chain.elements[2 * place] | chain.elements[2 * place + 1]
        if len(moving) == 1 and moving[0].way and len(elements) == 1:
            op, _, discrete = runner.nodes[node]
            tests.append(searches.Test(place, min(elements), op, discrete, node in evidence.exact))
        elif node in evidence.exact:
            return None
    if not tests:
        return None
    is_count = chain.gates == [COUNT] and chain.opens_on_noise and bool(law.family)
    how = searches.How(
        tuple(tests),
        tuple(x in evidence.smooth for x in chain.inputs),
        chain.passage.gates if is_count else None,
        runner.program.resolution,
    )
    return _Interval(task, chain, how, comparisons)


class _Interval:
    def __init__(self, task: Task, chain: Chain, how: searches.How, nodes: list[int]) -> None:
        self.task, self.chain, self.how, self.nodes = task, chain, how, nodes
        self.law = task.evidence.runner.law(task.noise)
        self.is_exact = any(x.exact for x in how.tests)
        self.is_sure = None if any(x and x.guessed for x in chain.passage.courses) else True

    def __call__(self, particles: Particles) -> tuple[np.ndarray, Solved]:
        law, chain, (least, most) = self.law, self.chain, self.law.bounds()
        self.is_sure = self._probe(particles) if self.is_sure is None else self.is_sure
        z = particles.normal(self.task.noise, law.shape)
        prior, inputs = law.from_normal(z), {x: particles[x] for x in chain.inputs}
        varies = self.is_exact and any(self.how.smooth)
        start = law.cast(prior if varies else prior[:1])
        found = chain.map(searches.interval, self.how, start, inputs, least, most)
        alive = particles.log_weights > -np.inf
        if not self.is_sure or (found.failed & alive).any():
            if self.is_exact:
                raise UnsuitedError("no one noise solves the exact evidence for every unit")
            return prior, {}
        low, high, slope = (x.astype(float) for x in (found.low, found.high, found.slope))
        is_point, log_masses, u = slope != 0, np.zeros(low.shape), prior
        if not is_point.all():
            a = np.where(low > least, law.to_normal(low), -np.inf)
            b = np.where(high < most, law.to_normal(high), np.inf)
            log_masses = np.where(low < high, normal.log_mass(a, b), -np.inf)
            sign = np.where(a + b > 0, -1, 1)  # floats are dense in the lower tail
            ends = special.log_ndtr(np.minimum(sign * a, sign * b))
            inside = np.logaddexp(ends, log_masses + special.log_ndtr(sign * z))
            u = np.where(log_masses > -np.inf, law.from_normal(sign * special.ndtri_exp(inside)), u)
            if law.dtype.kind == "f":
                blur = np.spacing(np.minimum(abs(found.low), abs(found.high))) / (high - low)
                particles.error += _total(np.where((low < high) & ~is_point, blur, 0))
                u = np.where(low < high, u.clip(low, np.nextafter(found.high, -np.inf)), u)
        if is_point.any():
            root = found.root.astype(float)
            densities = law.log_density(root) - np.log(abs(slope)) + LOG_WIDTH
            u, log_masses = np.where(is_point, root, u), np.where(is_point, densities, log_masses)
        particles.log_weights += _total(log_masses)
        particles.error = np.maximum(particles.error, law.error)
        points, solved = is_point.reshape(len(low), -1), dict[int, searches.Test]()
        for test in self.how.tests:
            solved.setdefault(test.element if test.exact else -1, test)
        return u, {self.nodes[x.place]: points[:, i] for i, x in solved.items() if i >= 0}

    def _probe(self, particles: Particles) -> bool:
        """Whether a loop, which cannot be read, is monotone for a few units at many quantiles."""
        law, (units, quantiles) = self.law, np.indices((16, 1024)).reshape(2, -1)
        inputs = {x: particles[x][units * 61 % len(particles[x])] for x in self.chain.inputs}
        z = np.multiply.outer(np.linspace(-4.5, 4.5, 1024)[quantiles], np.ones(law.shape))
        sides = self.chain.map(searches.sides, None, law.cast(law.from_normal(z)), inputs)
        steps = np.diff(np.array(sides, float).reshape(-1, 1024))
        return bool(((steps >= 0).all(axis=1) | (steps <= 0).all(axis=1)).all())


def _total(x: np.ndarray) -> np.ndarray:
    return x.reshape(len(x), -1).sum(axis=1)


def _affine(task: Task, exact: list[int]) -> Draw | None:
    """As many equalities as the noise has elements, all affine in it."""
    law, chain = task.evidence.runner.law(task.noise), task.chain(exact)
    is_affine = all(x.affine for x in chain.passage.courses if x)
    if len(exact) != law.size or not is_affine or not (law.factor is not None or law.has_quantiles):
        return None

    def draw(particles: Particles) -> tuple[np.ndarray, Solved]:
        blank = task.evidence.runner.blank(task.noise)
        offsets, slopes = (
            x.astype(float) for x in chain.map(searches.linear, None, blank, particles)
        )
        if any_of(~np.isfinite(slopes)).any() or (np.linalg.cond(slopes) > 1e6).any():
            raise UnsuitedError("no one noise solves the exact evidence for every unit")
        u = np.linalg.solve(slopes, -offsets[..., None]).reshape(-1, *law.shape)
        log_density = _total(law.log_density(u)) - np.linalg.slogdet(slopes).logabsdet
        particles.log_weights += log_density + law.size * LOG_WIDTH
        return u, dict.fromkeys(exact, np.ones(1, bool))

    return draw


def _curved(task: Task, exact: list[int]) -> Draw | None:
    """One equality with any number of roots."""
    runner, chain = task.evidence.runner, task.chain(exact[:1])
    law = runner.law(task.noise)
    if law.shape or not (scalars := law.scalars) or scalars.assemble:
        return None
    marginal, smooth = scalars.marginal, tuple(x in task.evidence.smooth for x in chain.inputs)

    def draw(particles: Particles) -> tuple[np.ndarray, Solved]:
        z = particles.normal(task.noise, ()).astype(law.dtype)
        found, lost = chain.map(searches.root, (type(marginal), smooth), z, particles, *marginal)
        if (lost & (particles.log_weights > -np.inf)).any():
            raise UnsuitedError("no one noise solves the exact evidence for every unit")
        particles.doubt = max(particles.doubt, float(particles.weights @ found.doubt))
        particles.log_weights += found.log_mass
        particles.error = np.maximum(particles.error, found.error)
        return found.value[:, 0], {exact[0]: found.solved}

    return draw
