"""Fits a design's mechanisms to rows: trials on most of them, and then a final fit to all."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from scipy import stats

from cfjax import _compilation, _internals
from cfjax._devices import full_precision
from cfjax.inference.abduction import Columns
from cfjax.nn import Training
from cfjax.nn.training import Params, train
from cfjax.proxies import adversarial, diagnostics, overlap
from cfjax.proxies.design import Design, States
from cfjax.proxies.diagnostics import Score
from cfjax.proxies.flow import Examples, Flow, Wiring
from cfjax.proxies.mechanisms import Mechanisms

TRAINING = Training(epochs=25, learning_rate=0.01, keep_best=False, clip=20.0)
_NARROW_TRAINING = dataclasses.replace(TRAINING, learning_rate=0.02, batch_size=512)
_LATENT_TRAINING = dataclasses.replace(TRAINING, epochs=20, batch_size=128)
_TRIAL_SHARES = 0.3, 0.6  # of the epochs, for plain and for flexible mechanisms
_MOST_SCORED = 20_000  # rows
_STUCK = 0.05  # nats for each row
Scores = dict[str, Score]


class Findings(NamedTuple):
    """What a fit found.

    Attributes:
        rows: How many it had.
        flexible: The variables whose mechanisms are networks.
        held_out: For each variable, what `diagnostics.summarise` gives.
        doubts: Where the data contradict the graph or the fit.
        no_overlap: What `overlap.lacking` gives.
    """

    rows: int
    flexible: tuple[str, ...]
    held_out: dict[str, tuple[float, ...]]
    doubts: tuple[str, ...]
    no_overlap: tuple[str, ...] = ()


class _Table(NamedTuple):
    states: dict[str, np.ndarray]
    x: dict[str, np.ndarray]
    seen: dict[str, np.ndarray]

    @classmethod
    def of(cls, key: jax.Array, design: Design, numbers: Columns) -> "_Table":
        states = {v.name: v.standardise(numbers[v.name]) for v in design.variables}
        for v in design.variables:
            if v.knots:  # gross outliers are moved to the ends of the rest
                states[v.name] = states[v.name].clip(v.knots[0], v.knots[-1])
        return cls(states, *jax.device_get(_encode(design, key, states)))

    def take(self, rows: np.ndarray) -> "_Table":
        return jax.tree.map(lambda column: column[rows], self)


@functools.partial(_compilation.jit, static=1, options=_internals.SMALL_SUMS)
def _encode(design: Design, key: jax.Array, states: States) -> tuple[States, States]:
    uniforms = jax.random.uniform(key, (len(states), *states[design.variables[0].name].shape))
    x = {
        v.name: v.encode(states[v.name], u) for v, u in zip(design.variables, uniforms, strict=True)
    }
    return x, {v.name: v.features(states[v.name]) for v in design.variables}


@full_precision()
def fit(
    key: jax.Array,
    design: Design,
    numbers: Columns,
    training: Training | None = None,
    progress: bool = False,
) -> tuple[Mechanisms, Findings]:
    """A mechanism is flexible only if held-out rows favour that by a standard error."""
    table, names = _Table.of(key, design, numbers), design.graph.variables
    count = len(numbers[names[0]])
    order = np.random.default_rng(np.asarray(jax.random.key_data(key))).permutation(count)
    scored, tested = table.take(order[:_MOST_SCORED]), min(count // 5, _MOST_SCORED)
    # Repeating rows keeps their number, so that the final fit need not compile again.
    most = table.take(np.resize(order[tested:], count))

    def run(
        rows: _Table, flexible: tuple[str, ...], label: str, rival: Scores | None = None
    ) -> tuple[Mechanisms, Scores]:
        """A fit that loses to its rival on the training rows may be stuck, and starts again."""
        share = 1.0 if rows is table else _TRIAL_SHARES[bool(flexible)]

        def attempt(key: jax.Array) -> tuple[Mechanisms, Scores]:
            bar = label if progress else None
            fitted = _train(key, design, rows, flexible, training, share, bar)
            return fitted, diagnostics.score(design, fitted, scored.states, scored.x)

        fitted, scores = attempt(key)
        trained = np.s_[tested if tested < _MOST_SCORED else 0 :]
        if rival and any(_gain(scores, rival, d)[trained].mean() < -_STUCK for d in districts):
            others, theirs = attempt(jax.random.fold_in(key, 1))
            for district in (d for d in districts if _gain(theirs, scores, d)[trained].mean() > 0):
                fitted |= {name: others[name] for name in district}
                scores |= {name: theirs[name] for name in district}
        return fitted, scores

    districts, by_likelihood = design.graph.districts, design.method != "adversarial"
    plain = run(most, (), "Plain trial")[1] if by_likelihood else {}
    rich = run(most, names, "Flexible trial", plain)[1]
    flexible: tuple[str, ...] = ()
    for district in districts:
        gain = _gain(rich, plain or rich, district)[:tested]
        flexible += tuple(district) * bool(np.mean(gain) >= stats.sem(gain))
    chosen = {name: (rich if name in flexible else plain)[name] for name in names}
    fitted, scores = run(table, flexible, "Final fit", chosen if by_likelihood else None)
    held_out = {
        name: diagnostics.summarise(
            design[name], numbers[name][order[:tested]], Score(*(x[:tested] for x in score))
        )
        for name, score in chosen.items()
    }
    doubts = diagnostics.doubts(design, scored.seen, scores)
    no_overlap = overlap.lacking(design, scored.states)
    return fitted, Findings(count, flexible, held_out, tuple(doubts), no_overlap)


def _gain(scores: Scores, rival: Scores, district: list[str]) -> np.ndarray:
    """For each row. It is clipped, since a short trial leaves a few far out in a thin tail."""
    return np.clip(sum(scores[v].log_likelihood - rival[v].log_likelihood for v in district), -2, 2)


def refit(key: jax.Array, design: Design, numbers: Columns, findings: Findings) -> Mechanisms:
    """The final fit alone, to other rows."""
    return _train(key, design, _Table.of(key, design, numbers), findings.flexible)


def _train(
    key: jax.Array,
    design: Design,
    table: _Table,
    flexible: tuple[str, ...],
    training: Training | None = None,
    share: float = 1.0,
    progress: str | None = None,
) -> Mechanisms:
    seen, fitted = np.hstack([table.seen[name] for name in design.graph.variables]), Mechanisms()
    for flow, default in _flows(design, len(seen)):
        targets, settings = flow.wiring.targets, training or default
        settings = dataclasses.replace(settings, epochs=math.ceil(share * settings.epochs))
        flags = np.tile(np.isin(targets, flexible).astype(seen.dtype), (len(seen), 1))
        data = Examples(np.hstack([table.x[name] for name in targets]), seen, flags)  # type: ignore[arg-type]
        # With no checkpoint to choose, a few rows are enough to notice divergence.
        watch = None if settings.keep_best else tuple(v[:256] for v in data)
        params = train(key, flow, settings, tuple(data), watch, progress=progress)
        fitted |= jax.device_get(_apart(flow, params))
    return fitted


def _flows(design: Design, rows: int) -> Iterator[tuple[Flow, Training]]:
    """Confounded variables train apart, since their likelihood costs far more."""
    names = design.graph.variables
    if design.method == "adversarial":
        yield adversarial.Adversarial(Wiring(design, names)), adversarial.TRAINING
        return
    # With few variables, a step is mostly overhead, so more rows cost little.
    usual = _NARROW_TRAINING if len(names) <= 5 and rows >= 5_000 else TRAINING
    for confounded, training in ((False, usual), (True, _LATENT_TRAINING)):
        if targets := tuple(v for v in names if bool(design.hidden([v]).size) == confounded):
            yield Flow(Wiring(design, targets)), training


@functools.partial(_compilation.jit, static=1, options=_internals.QUICK)
def _apart(flow: Flow, params: Params) -> Mechanisms:
    """It only slices the weights, which is not worth the time to optimise."""
    return flow.apply(params, method="apart")  # type: ignore[return-value]
