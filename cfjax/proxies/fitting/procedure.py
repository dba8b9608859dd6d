"""Fits a design to rows: trials on most of them, a final fit to all, and then that fit's error."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from threadpoolctl import threadpool_limits

from cfjax._devices import full_precision
from cfjax.nn import Training
from cfjax.proxies import runs
from cfjax.proxies.data import OBSERVED, Data, generator
from cfjax.proxies.design import Design
from cfjax.proxies.fitting import (
    closed,
    diagnostics,
    missing,
    networks,
    overlap,
    tables,
    uncertainty,
)
from cfjax.proxies.fitting.confounded import BRIEF, DistrictFit
from cfjax.proxies.fitting.findings import Findings, Fit
from cfjax.proxies.mechanisms.base import Score
from cfjax.proxies.runs import Mechanisms, Runs

_TRIAL_SHARES = 0.3, 0.6  # of the epochs, for plain and for flexible networks
_MOST_SCORED, _MOST_TRAINED = 20_000, 200_000  # rows
_STUCK = 0.05  # nats for each row
Scores = dict[str, Score]


@full_precision()
@threadpool_limits.wrap(1, "blas")  # on such small matrices, threads take longer
def fit(
    key: jax.Array,
    design: Design,
    data: Data,
    training: Training | None = None,
    progress: bool = False,
) -> Fit:
    """A network replaces a regression only if held-out rows favour it by a standard error."""
    run = _Run(key, design, data, training, progress)
    held_out, flexible = run.trial()
    mechanisms = run.final(flexible, held_out)
    scores, sample = run.score(mechanisms), run.sample
    doubts, conflicts = diagnostics.doubts(design, sample.numbers, scores, run.confounded.values())
    summaries = {}
    for name in design.graph.variables:
        there = np.flatnonzero(sample.numbers[OBSERVED + name][: run.tested])
        summaries[name] = diagnostics.summarise(
            design[name], Score(*(x[there] for x in held_out[name]))
        )
    completed, numbers = run.completed, data.numbers
    findings = Findings(
        round(data.size),
        flexible,
        summaries,
        doubts,
        overlap.lacking(design, sample),
        conflicts,
        tuple(completed.blank),
        completed.scarce,
        tuple(x for x in numbers if np.any(abs(design[x].usual(numbers[x]) - numbers[x]) > 0)),
    )
    errors = uncertainty.measure(
        run.rng, Runs(design, mechanisms), run.learners, run.confounded, completed
    )
    return Fit(design, mechanisms, findings, *errors, tables.tallies(design, completed.telling))


@full_precision()
@threadpool_limits.wrap(1, "blas")
def refit(key: jax.Array, old: Fit, data: Data) -> Fit:
    """The final fit alone, to other rows, and without its error."""
    run = _Run(key, old.design, data, None, False)
    return Fit(old.design, run.final(old.findings.flexible), old.findings)


class _Run:
    def __init__(
        self, key: jax.Array, design: Design, data: Data, training: Training | None, progress: bool
    ) -> None:
        self.key, self.design, self.training, self.progress = key, design, training, progress
        self.rng = rng = generator(key)
        self.completed, graph = missing.complete(rng, design, data), design.graph
        self.tables = self.completed.tables
        there = {OBSERVED + name: ~np.isnan(x) for name, x in data.numbers.items()}
        marked = self.tables[0]._replace(numbers={**self.tables[0].numbers, **there})
        self.plenty = marked.sample(rng, _MOST_TRAINED + _MOST_SCORED)
        self.sample = self.plenty.take(np.s_[:_MOST_SCORED])
        self.tested = (count := len(self.sample.weights)) // 5
        self.uniform = {name: runs.uniforms(rng, design, name, count) for name in graph.variables}
        self.learners: dict[str, closed.Learner] = {}
        self.confounded: dict[tuple[str, ...], DistrictFit] = {}
        self.neural: list[str] = []  # the variables that only networks can fit
        for district in graph.districts:
            parents = [name for name in design.family(district) if name not in district]
            if design.method == "adversarial":
                self.neural += district
            elif len(district) == 1:
                rows = self.completed.telling(district)[0].size
                own = closed.learner(design, district[0], parents, self.sample, rows)
                self.learners[district[0]] = own
            elif tables.suits(design, district, parents, data.size):
                self.confounded[*district,] = DistrictFit(
                    design, district, self.completed.telling(district), rng
                )
            else:
                self.neural += district

    def score(self, mechanisms: Mechanisms) -> Scores:
        """A cell that was drawn gets a surprise that says nothing, since it is no evidence."""
        scores = Runs(self.design, mechanisms).scores(self.sample.numbers, self.uniform)
        for name, score in scores.items():
            drawn = ~self.sample.numbers[OBSERVED + name]
            is_label = self.design[name].field.scale is None
            score.surprise[drawn] = 0 if is_label else self.uniform[name][drawn]
        return scores

    def trial(self) -> tuple[Scores, tuple[str, ...]]:
        """The scores of the best fits to all but the tested rows, and which are flexible."""
        design, most, fitted = self.design, self.sample.take(np.s_[self.tested :]), Mechanisms()
        for name, learner in self.learners.items():
            cautious = {"prior": 1.0} if isinstance(learner, tables.TableFit) else {}
            fitted[name] = learner.fit(most, closed.SWEEPS, **cautious)
        for members in self.confounded:
            fitted |= DistrictFit(design, members, [most], self.rng, BRIEF).mechanisms
        plain = self.score(fitted)
        asked = [
            name
            for name, learner in self.learners.items()
            if not isinstance(learner, tables.TableFit)
            and diagnostics.leaves_pattern(design, name, self.sample.numbers, plain[name], self.rng)
        ]
        if not (targets := asked + self.neural):
            return plain, ()
        # Repeating rows keeps their number, so that the final fit need not compile again.
        rows = np.arange(self.tested, len(self.plenty.weights))
        most = self.plenty.take(np.resize(rows, len(self._trained.weights)))
        if self.neural and design.method != "adversarial":
            plain |= self._train(most, self.neural, (), "Plain trial", _TRIAL_SHARES[0])[1]
        rich = self._train(most, targets, targets, "Flexible trial", _TRIAL_SHARES[1], plain)[1]
        flexible: tuple[str, ...] = ()
        for district in (names for names in design.graph.districts if names[0] in targets):
            gain = _gain(rich, plain or rich, district)[: self.tested]
            flexible += tuple(district) * bool(np.mean(gain) >= np.std(gain) / len(gain) ** 0.5)
        return plain | {name: rich[name] for name in flexible}, flexible

    @functools.cached_property
    def _trained(self) -> Data:
        """The rows of the final networks. A survey's thinned sample would be too few."""
        whole = self.tables[0]
        return whole if whole.size <= _MOST_TRAINED else self.plenty.take(np.s_[:_MOST_TRAINED])

    def final(self, flexible: Sequence[str], rival: Scores | None = None) -> Mechanisms:
        """The fit to all the rows."""
        fitted = Mechanisms()
        for name, learner in self.learners.items():
            whole = (telling := self.completed.telling([name]))[0]
            if isinstance(learner, tables.TableFit):
                fitted[name] = learner.pooled(telling)
            else:
                is_large = len(whole.weights) > 2 * _MOST_SCORED
                if is_large:  # so that few passes over all the rows are enough
                    learner.fit(self.sample, closed.SWEEPS)
                fitted[name] = learner.fit(whole, 1 if is_large else closed.SWEEPS)
        for own in self.confounded.values():
            fitted |= own.mechanisms
        if targets := [*dict.fromkeys([*self.neural, *flexible])]:
            rival = None if self.design.method == "adversarial" else rival
            fitted |= self._train(self._trained, targets, flexible, "Final fit", 1.0, rival)[0]
        return {name: fitted[name] for name in self.design.graph.variables}

    def _train(
        self,
        data: Data,
        targets: Sequence[str],
        flexible: Sequence[str],
        label: str,
        share: float,
        rival: Scores | None = None,
    ) -> tuple[Mechanisms, Scores]:
        """A fit that loses to its rival on the training rows may be stuck, and starts again."""

        def attempt(key: jax.Array) -> tuple[Mechanisms, Scores]:
            options = self.training, share, label if self.progress else None
            fitted = Mechanisms(networks.fit(key, self.design, data, targets, flexible, *options))
            return fitted, self.score(fitted) if rival is not None or share < 1 else {}

        def gain(scores: Scores, others: Scores, district: list[str]) -> float:
            return float(_gain(scores, others, district)[self.tested :].mean())

        fitted, scores = attempt(self.key)
        districts = [names for names in self.design.graph.districts if names[0] in targets]
        if rival and any(gain(scores, rival, names) < -_STUCK for names in districts):
            others, theirs = attempt(jax.random.fold_in(self.key, 1))
            for district in (names for names in districts if gain(theirs, scores, names) > 0):
                fitted |= {name: others[name] for name in district}
                scores |= {name: theirs[name] for name in district}
        return fitted, scores


def _gain(scores: Scores, rival: Scores, district: list[str]) -> np.ndarray:
    """For each row. It is clipped, since a short trial leaves a few far out in a thin tail."""
    return np.clip(sum(scores[v].log_likelihood - rival[v].log_likelihood for v in district), -2, 2)
