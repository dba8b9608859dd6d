"""Picks an estimator for each query of a batch, on the host or under a transformation."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import jax
import numpy as np
from jax.tree_util import Partial

from cfjax import _compilation
from cfjax._arrays import Array, xp
from cfjax._checks import is_traced
from cfjax.inference import budget
from cfjax.inference.batching.batch import CHUNK, Batch
from cfjax.inference.estimators import exact, importance, rejection
from cfjax.inference.estimators.learned import Trained
from cfjax.inference.noise import dependence, precision
from cfjax.inference.statistics import reasons
from cfjax.inference.statistics.diagnostics import Answers
from cfjax.inference.truncation import pivots

Method = Literal["auto", "exact", "rejection", "importance", "sequential", "learned"]
_FIRST_CHUNKS = 64  # that a batch with a budget starts from
_COMMON, _ENOUGH = 0.05, 1000  # rejection is chosen at this hit rate, if it gives this many hits


def answer(batch: Batch, method: Method, trained: Trained | None = None) -> Answers:
    """On the host, where only what a query turns out to need is compiled."""
    if budget.left() < 0:
        return Answers.unanswered("importance", len(batch))
    run = functools.partial(_run, method := _plan(batch, method), trained=trained)
    return run(batch) if budget.left() == np.inf or method == "exact" else _in_time(run, batch)


def _in_time(run: Callable[[Batch], Answers], batch: Batch) -> Answers:
    """Makes four times as many draws in each run, while those are likely to end in time."""
    draws = min(batch.draws, CHUNK * max(_FIRST_CHUNKS // len(batch), 1))
    warm = False  # the first run compiles
    while True:
        start, answers = budget.left(), run(dataclasses.replace(batch, draws=draws))
        took, more = (start - budget.left()) * warm, min(4 * draws, batch.draws)
        if draws == batch.draws or budget.left() < took * more / draws:
            return answers if draws == batch.draws else answers.stop()
        draws, warm = more, True


def answer_traced(batch: Batch, method: Method, trained: Trained | None = None) -> Answers:
    """As one pure function of the batch's arrays, with derivatives."""
    from cfjax.inference.gradients import rule  # a plain query does without its imports

    program, method = batch.program, _plan(batch, method)
    if method not in ("exact", "learned"):
        events = {program.given, program.joint} - {None}
        batch = dataclasses.replace(batch, plan=tuple((x, batch.strata(x)) for x in sorted(events)))  # type: ignore[type-var, arg-type]
    fixed = jax.tree.map(lambda x: jax.lax.stop_gradient(x) if is_traced(x) else x, batch)
    coarse = precision.is_single() and precision.has_coarse_cells(program)
    bounded = precision.is_single() and precision.has_bounded_noise(program) and not batch.boxes
    answers = _run_traced(
        method, coarse, fixed, trained, precision.edges(batch.space) if bounded else None
    )
    return answers if batch.boxes else rule.attach(batch, answers, method == "exact")


@functools.partial(_compilation.jit, static=2)
def _run_traced(
    method: Method, coarse: bool, batch: Batch, trained: Trained | None, edges: Array | None
) -> Answers:
    answers = _run(method, batch, trained).flag(coarse, reasons.NEEDS_DOUBLE)
    if edges is None:
        return answers
    return answers.flag(_is_rare(batch) & _near_bounds(batch, edges), reasons.NEEDS_DOUBLE)


def _plan(batch: Batch, method: Method) -> Method:
    """Settles what the structure can, and refuses what no method could answer."""
    if batch.boxes:
        return "learned"
    space, program = batch.space, batch.program
    if method in ("auto", "exact"):
        if (obstacle := exact.obstacle(space)) is None:
            return "exact"
        if method == "exact":
            raise ValueError(f"this query cannot be enumerated: {obstacle}. Use another method")
    if dependence.exact_evidence(space):
        if method == "rejection":
            raise ValueError(
                "rejection sampling cannot meet exact evidence on a continuous variable. Use "
                "importance sampling or near, or declare the variable discrete in SCM(domains=)"
            )
        return "importance"
    if program.joint is not None:
        op, args, _ = program.nodes[program.joint]
        rows = dependence.continuous_equalities(space, args if op == "&" else [program.joint])
        if rows and pivots.probe(space, batch.constants, rows).any(axis=2).all(axis=0).any():
            raise ValueError(
                "the event has == on a continuous quantity, so its probability is 0. Use near or "
                "between, move it to given=, or declare the variable discrete in SCM(domains=)"
            )
    return method


def _run(method: Method, batch: Batch, trained: Trained | None) -> Answers:
    if method == "exact":
        return exact.answer(batch)
    if method == "rejection":
        return rejection.answer(batch)
    if method == "learned":
        return importance.answer(batch, trained)
    answers = rejection.pilot(batch)
    sound, rate = answers.reason == 0, answers.hit_rate
    if method == "auto":
        common = sound & (rate >= _COMMON) & ((rate * float(batch.draws) >= _ENOUGH) | (rate == 1))
        answers, sound = batch.update(common, answers, rejection.answer), sound & ~common
    return batch.update(sound, answers, importance.answer)


def may_need_double(batch: Batch) -> Array:
    """For each query, whether float32 might answer it wrongly."""
    if precision.is_single() and precision.has_coarse_cells(batch.program):
        return np.ones(len(batch), bool)
    if precision.is_single() and precision.has_bounded_noise(batch.program):
        return _is_rare(batch)
    return np.zeros(len(batch), bool)


def needs_double(batch: Batch) -> Array:
    """For each query, which must be bound and asked about in float64, whether it needs that."""
    if precision.has_coarse_cells(batch.program):
        return np.ones(len(batch), bool)
    return _near_bounds(batch, precision.edges(batch.space))


def _is_rare(batch: Batch) -> Array:
    """The little mass next to a bound cannot move a common event's probability."""
    if batch.program.joint is None:
        return xp.ones(len(batch), bool)
    return rejection.pilot(batch).hit_rate < _COMMON


def _near_bounds(batch: Batch, edges: Array) -> Array:
    """For each query, whether it tells apart values that are very near a noise's bound."""
    return batch.map(Partial(precision.needs_double, batch.space, edges))
