"""Draws populations until an answer is close enough, and finds its error from their families.

Resampling makes units copies of each other, so they are not independent draws. Those that descend
from one first unit are counted as one draw, with their total weight and their mean value.

References:
    Chan and Lai, *A General Theory of Particle Filters in Hidden Markov Models*, 2013.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np
import numpyro.distributions as dist

from cfjax import _arrays
from cfjax.inference import budget
from cfjax.inference.host.runner import UnsuitedError
from cfjax.inference.noise import normal
from cfjax.inference.sequential import rare
from cfjax.inference.sequential.particles import Particles
from cfjax.inference.sequential.plan import BrokenError, Plan
from cfjax.inference.statistics import diagnostics, moments, reasons
from cfjax.inference.statistics.diagnostics import MOST_MISSED, Answers
from cfjax.inference.statistics.outcome import Outcome
from cfjax.scm.program import COMPARISONS, Program

METHOD, DRAWS = "sequential", 100_000
# Limits on draws times the work of each: to make `DRAWS`, to come close, and to be reliable.
_USUAL_WORK, _MORE_WORK, _MOST_WORK = 2**25, 2**28, 2**30
_CLOSE = 0.01  # an error, as a share of the target's standard deviation
_RARE, _CLOSE_RARE = 0.01, 0.03
_HOPELESS = (reasons.NO_HITS, reasons.UNREACHED, reasons.HEAVY_VALUES)  # more draws seldom help
_SCOUTS, _WIDE = 2048, 4.0


class Sums:
    """Over the families of some populations, which all have one size."""

    def __init__(self, centred: bool) -> None:
        self.centred, self.tallies, self.draws, self.hits = centred, list[np.ndarray](), 0, 0
        self._spreads = list[tuple[float, float, float]]()

    def add(
        self,
        log_weights: np.ndarray,
        family: np.ndarray,
        *fields: np.ndarray | float,
        doubt: float = 0.0,
    ) -> None:
        """The fields are each unit's value, its closeness, and the error of its weight."""
        count, shift = len(family), max(log_weights.max(), -1e30)
        w = np.exp(log_weights - shift)
        value, close, error = (np.where(w > 0, x, 0).astype(float) for x in fields)
        total = np.bincount(family, w, count)
        means = [np.bincount(family, w * x, count) / total for x in (value, close, error)]
        outcome = Outcome(total > 0, means[0], 0.0, means[1], np.full(count, -1))  # type: ignore[arg-type]
        draws = moments.Weighted(outcome, total > 0, np.log(total) + shift, means[2], doubt)
        self.tallies.append(moments.count(draws, count, self.centred))
        if w.any():
            mean = w @ value / w.sum()
            self._spreads.append((shift + np.log(w.sum()), mean, w @ (value - mean) ** 2 / w.sum()))
        self.draws += count
        self.hits += int(np.count_nonzero(w if self.centred else value))

    @property
    def summary(self) -> moments.Summary:
        found = moments.summarise([np.stack(self.tallies)[None]], self.draws)
        rate = self.hits / self.draws
        return found._replace(
            target_rate=np.array([rate]), **{"hit_rate": np.array([rate])} if self.centred else {}
        )

    @property
    def deviation(self) -> float:
        """The target's standard deviation among units, and not among families."""
        logs, means, variances = np.reshape(self._spreads, (-1, 3)).T
        shares = np.exp(logs - _arrays.logsumexp(logs)) if len(logs) else logs
        return float(np.sqrt(shares @ (variances + (means - shares @ means) ** 2)))


def answer(
    program: Program, constants: Sequence[np.ndarray], key: np.ndarray, draws: int | None
) -> Answers:
    """To one query. With no number of draws, they go on until the error is small."""
    events = program.parts(program.target) if program.joint is not None else []
    comparisons = [
        x for x in program.ancestors([program.target]) if program.nodes[x].op in COMPARISONS
    ]
    sides = [x for node in comparisons for x in program.nodes[node].args]
    plan = Plan(program, constants, [program.target, *events, *sides])
    try:
        query = _Query(plan, comparisons, np.random.default_rng(key), draws)
        return query.answer(program, constants).flag(bool(plan.is_fragile), reasons.FRAGILE)
    except BrokenError as error:
        return blame(program, error)


def blame(program: Program, error: BrokenError) -> Answers:
    """No answer, and the node that is the cause."""
    culprit = error.node if error.node >= 0 else len(program.nodes) + ~error.node
    return Answers.of(METHOD, *np.zeros((4, 1))).fail_on_nan(program, np.array([culprit]))


@dataclasses.dataclass
class _Query:
    plan: Plan
    comparisons: list[int]
    rng: np.random.Generator
    draws: int | None

    def answer(self, program: Program, constants: Sequence[np.ndarray]) -> Answers:
        plan, is_event = self.plan, program.joint is not None
        sums = Sums(centred=not is_event)

        def more() -> Answers:
            self._add(sums, plan.run(Particles(plan.size, self.rng)), plan.wanted[0])
            if is_event:
                return diagnostics.share(METHOD, program, sums.summary)
            return diagnostics.mean(METHOD, program, sums.summary, np.zeros(1))

        first = more()
        if is_event and first.value < _RARE and plan.wanted[0] not in plan.evidence.fixed:
            found = self._rare(program, constants, sums)
            if found is not None and (not found.reason or (first.value < 1e-4 and found.value > 0)):
                return found
        found = self._repeat(first, more, lambda: sums.draws, lambda _: _CLOSE * sums.deviation)
        if not is_event and not found.reason and (missed := self._far_values(sums)):
            return diagnostics.mean(METHOD, program, sums.summary, np.array([missed]))
        return found

    def _add(self, sums: Sums, particles: Particles, target: int | None) -> None:
        """With no target, every unit has the value 1."""
        value, close = 1.0 if target is None else particles[target], 0.0
        if (np.isinf(value) & (particles.log_weights > -np.inf)).any():
            raise BrokenError(self.plan.runner.program.target)
        for node in self.comparisons if target is not None else ():
            close = np.maximum(close, self.plan.runner.is_close(node, particles))
        fields = value, close * diagnostics.CLOSE, particles.error
        sums.add(particles.log_weights, particles.family, *fields, doubt=particles.doubt)

    def _repeat(
        self,
        found: Answers,
        more: Callable[[], Answers],
        spent: Callable[[], int],
        goal: Callable[[Answers], float],
    ) -> Answers:
        while True:
            work = spent() * self.plan.work
            is_close = not found.stderr > goal(found) + 1e-5 * abs(found.value)
            if self.draws is not None:
                is_done = spent() >= self.draws
            elif found.reason in reasons.FOR_WANT_OF_DRAWS:
                is_hopeless = found.reason in _HOPELESS
                most_work, most = (_MORE_WORK, 2**19) if is_hopeless else (_MOST_WORK, 2**22)
                is_done = work >= most_work or spent() >= most
            else:
                has_enough = spent() >= DRAWS or work >= _USUAL_WORK
                is_done = has_enough and (is_close or work >= _MORE_WORK)
            if is_done or budget.left() < 0:
                return found if is_done else found.stop()
            found = more()

    def _rare(
        self, program: Program, constants: Sequence[np.ndarray], given: Sums
    ) -> Answers | None:
        """An event with many parts, or with no order among its values, is met as evidence is."""
        assert program.joint is not None
        parts, ways = program.conditions(program.target), [self._split]
        if not self.plan.block:
            as_evidence = lambda: self._as_evidence(program, constants, given)  # noqa: E731
            is_first = len(parts) > 4 or any(program.nodes[x].op == "==" for x in parts)
            ways = [as_evidence, self._split] if is_first else ways
        found = None
        for way in ways:
            with contextlib.suppress(UnsuitedError):
                found = way() or found
            if found is not None and not found.reason:
                break
        return found

    def _as_evidence(
        self, program: Program, constants: Sequence[np.ndarray], given: Sums
    ) -> Answers | None:
        joint = Plan(dataclasses.replace(program, given=program.joint), constants, [], blocks=False)  # type: ignore[arg-type]
        sums = Sums(centred=False)

        def more() -> Answers:
            self._add(sums, joint.run(Particles(joint.size, self.rng)), None)
            if not program.has_evidence:
                return diagnostics.mass(METHOD, program, sums.summary, None, given.draws)
            self._add(
                given, self.plan.run(Particles(self.plan.size, self.rng)), self.plan.wanted[0]
            )
            return diagnostics.mass(METHOD, program, sums.summary, given.summary, given.draws)

        first = more()
        if first.ess < reasons.LEAST_ESS / 4:
            return None
        return self._repeat(first, more, lambda: sums.draws, lambda x: _CLOSE_RARE * x.value)

    def _split(self) -> Answers | None:
        plan = self.plan
        chains, _ = rare.split(plan, self.rng, min(_SCOUTS, plan.size))
        if chains is None:
            return None
        found = self._tilt(chains) or self._split_again(chains)
        return found.flag(
            any(self._is_at_bound(x, chains) for x in plan.noises), reasons.ROUNDING[32]
        )

    def _is_at_bound(self, noise: int, chains: rare.Chains) -> bool:
        """Whether the event takes a uniform noise closer to its bound than floats can tell."""
        runner = self.plan.runner
        is_table = runner.nodes[noise].detail in runner.structure.tables
        if is_table or noise not in chains.point or type(runner.law(noise).law) is not dist.Uniform:
            return False
        edge = -normal.quantile(np.log(100 * np.finfo(runner.blank(noise).dtype).eps))
        return bool(np.mean(chains.point[noise] > edge) > 0.1)

    def _tilt(self, chains: rare.Chains) -> Answers | None:
        """It stands only if it covers the units that splitting found, and agrees on their mass."""
        plan, sums = self.plan, Sums(centred=False)
        if (shift := rare.tilt(plan, self.rng, chains)) is None:
            return None

        def more() -> Answers:
            found = rare.tilted(plan, self.rng, plan.size, shift)
            log_weights = found.log_weights - chains.log_likelihood[0]
            found.log_weights = np.where(found[plan.wanted[0]], log_weights, -np.inf)
            self._add(sums, found, plan.wanted[0])
            return diagnostics.mass(METHOD, plan.runner.program, sums.summary, None, 1)

        if (first := more()).ess < reasons.LEAST_ESS / 4:
            return None
        found = self._repeat(first, more, lambda: sums.draws, lambda x: _CLOSE_RARE * x.value)
        log_ceiling = found.log_value[0] + math.log(sums.draws / math.sqrt(found.ess[0]))
        error = math.sqrt(np.square(np.bincount(chains.family) / len(chains.family)).sum())
        agrees = abs(found.log_value[0] - chains.log_mass) < 4 * error + 0.1
        covers = rare.missed(chains, shift, log_ceiling) < MOST_MISSED
        return found if agrees and covers and found.reason in (0, reasons.BUDGET) else None

    def _split_again(self, scouts: rare.Chains) -> Answers:
        plan, sums, runs = self.plan, Sums(centred=False), [0]

        def more() -> Answers:
            chains, passes = rare.split(plan, self.rng, plan.size)
            if chains is None and budget.left() < 0 and not sums.tallies:
                chains = scouts
            if chains is not None or budget.left() >= 0:
                family = np.arange(plan.size) if chains is None else chains.family
                sums.add(
                    np.full(len(family), chains.log_mass if chains else -np.inf), family, 1, 0, 0
                )
            runs.append(passes * plan.size)
            return diagnostics.mass(METHOD, plan.runner.program, sums.summary, None, 1)

        spent = (lambda: sum(runs)) if self.draws is None else (lambda: sums.draws)
        return self._repeat(more(), more, spent, lambda x: _CLOSE_RARE * x.value)

    def _far_values(self, sums: Sums) -> float:
        """What units too rare to be drawn add to the mean, as a few wide normals show."""
        plan, rng, summary = self.plan, self.rng, sums.summary
        free = [x for x in plan.rest if plan.runner.nodes[x].op == "noise"]
        if not (size := sum(plan.runner.blank(x).size for x in free)) or budget.left() < 0:
            return 0.0
        share = min(0.5, 2 / size)

        def normals(_: int, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
            z = rng.standard_normal(shape) * np.where(rng.random(shape) < share, _WIDE, 1)
            gains = np.exp(z * z * (1 - _WIDE**-2) / 2) / _WIDE
            return z, -np.log(1 - share + share * gains).reshape(len(z), -1).sum(axis=1)

        particles = plan.abduct(Particles(plan.size, rng))
        total, particles.normals = _arrays.logsumexp(particles.log_weights), normals
        try:
            gaps = abs(plan.finish(particles)[plan.wanted[0]] - summary.mean)
        except (UnsuitedError, BrokenError):
            return 0.0
        far = gaps > sums.deviation * np.sqrt(summary.ess / 10) + 1e-4 * abs(summary.mean)
        return float(np.nansum(np.where(far, np.exp(particles.log_weights - total) * gaps, 0)))
