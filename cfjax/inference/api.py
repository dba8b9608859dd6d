"""`probability` and `expectation`: groups queries by shape, and picks an estimator for each."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import jax
import numpy as np

from cfjax._checks import check_choice, check_count, check_key, is_traced
from cfjax._devices import float64, full_precision
from cfjax.inference.batching import grouping
from cfjax.inference.batching.batch import Batch
from cfjax.inference.batching.box_program import template
from cfjax.inference.estimators import exact, importance, rejection
from cfjax.inference.estimators.learned import UNFAMILIAR, Proposal
from cfjax.inference.noise import precision
from cfjax.inference.noise.space import Space
from cfjax.inference.statistics.diagnostics import Answers
from cfjax.inference.statistics.estimate import Estimate
from cfjax.inference.truncation import strata
from cfjax.scm import SCM, Box, Event, Quantity
from cfjax.scm.binding import bind, broadcast
from cfjax.scm.query import as_event

Method = Literal["auto", "exact", "rejection", "importance", "learned"]
Given = Event | Sequence[Event | None] | None
_COMMON, _ENOUGH = 0.05, 1000  # rejection is chosen at this hit rate, if it gives this many hits
_SINGLE_ONLY = "the equations fail in float64, so values within 1e-7 of a noise's bound are lost"
_UNTRAINED = "an event that its draws do not cover, or unlike those in its training"


class _Options(NamedTuple):
    draws: int
    method: Method
    proposal: Proposal | None

    def check(self, key: jax.Array, model: SCM) -> None:
        if not isinstance(model, SCM):
            raise TypeError(f"the arguments are key, model and query; got {model!r} as the model")
        check_key(key)
        if is_traced(key) or key.shape:
            raise ValueError("queries take one key, outside jit and vmap. For a batch, give a list")
        check_count("num_samples", self.draws, minimum=2)
        check_choice("method", self.method, get_args(Method))
        if self.proposal is None:
            if self.method == "learned":
                raise ValueError("the method 'learned' needs proposal=, from cfjax.fit_proposal")
        elif isinstance(self.proposal, Proposal):
            check_choice("with a proposal, method", self.method, ["auto", "learned"])
            self.proposal.check(model)
        else:
            raise TypeError(f"proposal must come from cfjax.fit_proposal; got {self.proposal!r}")


def probability(
    key: jax.Array,
    model: SCM,
    event: Event | Sequence[Event],
    given: Given = None,
    *,
    num_samples: int = 100_000,
    method: Method = "auto",
    proposal: Proposal | None = None,
) -> Estimate:
    """The probability of an event over any number of worlds, however rare.

    Args:
        key: The random key.
        model: The model, which is taken as true.
        event: An event, or a list of them. Arrays in an event also make a batch.
        given: The evidence: an event, or a list with one for each query. In it, `==` on a
            continuous quantity is exact evidence.
        num_samples: The draws that each estimate rests on. Adaptation takes draws of its own.
        method: Forces an estimator.
        proposal: What `fit_proposal` gave for this model. Queries that it was not trained for are
            answered without it, and `caveats` says so; `method="learned"` forbids that.

    Returns:
        The estimate. Look at `reliable` before you use it.

    Raises:
        ValueError: If a query does not fit the model. Also if the evidence is impossible, or an
            equation gives NaN or overflows an integer, but in a batch such a query is flagged and
            the others are kept.
    """
    for query in event if isinstance(event, list | tuple) else [event]:
        as_event(query)
    return _estimate(
        key, model, event, given, _Options(num_samples, method, proposal), is_probability=True
    )


def expectation(
    key: jax.Array,
    model: SCM,
    quantity: Quantity | Sequence[Quantity],
    given: Given = None,
    *,
    num_samples: int = 100_000,
    method: Method = "auto",
    proposal: Proposal | None = None,
) -> Estimate:
    """The mean of a scalar quantity over any number of worlds. See `probability` for the rest."""
    for query in quantity if isinstance(quantity, list | tuple) else [quantity]:
        if not isinstance(query, Quantity):
            raise TypeError(f"expected a quantity, such as Var('y').do(x=1); got {query!r}")
    return _estimate(
        key, model, quantity, given, _Options(num_samples, method, proposal), is_probability=False
    )


@full_precision()
def estimate_boxes(
    key: jax.Array, model: SCM, boxes: Box, proposal: Proposal, num_samples: int = 1000
) -> Estimate:
    """As `probability` with `method="learned"`, for boxes whose arrays have a row for each."""
    options = _Options(num_samples, "learned", proposal)
    options.check(key, model)
    form = template(model, proposal.worlds)
    expected = (len(boxes.low), *form.conditions.shape[:2])
    if boxes.low.shape != expected:
        raise ValueError(f"the boxes' bounds must have shape {expected}; got {boxes.low.shape}")
    batch = form.batch(jax.random.split(key, len(boxes.low)), jax.tree.map(np.asarray, boxes))
    with np.errstate(all="ignore"):
        answers = _answer(batch, options)
    return _publish(answers, True, _caveats(model, [], answers.value))


@full_precision()
def _estimate(
    key: jax.Array,
    model: SCM,
    target: Quantity | Sequence[Quantity],
    given: Given,
    options: _Options,
    is_probability: bool,
) -> Estimate:
    options.check(key, model)
    lengths = {len(x) for x in (target, given) if isinstance(x, list | tuple)}
    if len(lengths) > 1:
        raise ValueError(
            f"the lists of queries and of evidence differ in length: {sorted(lengths)}"
        )
    count = max(lengths, default=1)
    pairs = zip(
        *(x if isinstance(x, list | tuple) else [x] * count for x in (target, given)), strict=True
    )
    queries = [(query, x if x is None else as_event(x)) for query, x in pairs]
    bound = [bind(model, *query) for query in queries]
    shape = broadcast("the batches in a list", [x.shape for x in bound])
    size = math.prod(shape)

    notes: tuple[str, ...] = ()
    keys, obstacles = jax.random.split(key, count * size), Counter[str]()
    with np.errstate(all="ignore"):  # what is not a number gets its reason
        answers = Answers.of("", *np.zeros((4, count * size)))
        left = np.ones(count * size, bool)
        if options.proposal is not None:
            form = template(model, options.proposal.worlds)
            batches, obstacles = grouping.by_box(form, bound, shape, keys)
            if obstacles and options.method == "learned":
                raise ValueError(f"a proposal cannot answer a query with {next(iter(obstacles))}")
            for rows, batch in batches:
                answers.put(rows, _answer(batch, options))
                left[rows] = (answers.reason[rows] == UNFAMILIAR) & (options.method == "auto")
            obstacles += Counter({_UNTRAINED: np.count_nonzero(left) - obstacles.total()})
        batches, in_doubt = list(grouping.by_program(bound, shape, keys, left)), np.zeros_like(left)
        for rows, batch in batches:
            in_doubt[rows] = _may_need_double(batch)
        if in_doubt.any() and model.structure.runs_in_double:
            with float64():
                double = [precision.with_single_ties(bind(model, *query)) for query in queries]
                for rows, batch in grouping.by_program(double, shape, keys, in_doubt):
                    if (needed := np.flatnonzero(precision.needs_double(batch))).size:
                        answers.put(rows[needed], _answer(batch.take(needed), options))
                        left[rows[needed]] = False
        elif in_doubt.any():
            notes = (_SINGLE_ONLY,)
        for rows, batch in batches:
            if (kept := np.flatnonzero(left[rows])).size:
                answers.put(rows[kept], _answer(batch.take(kept), options))

    which = f"{{}} of {len(left)} queries" if len(left) > 1 else "a query"
    caveats = (
        f"answered without the proposal: {which.format(n)} with {x}" for x, n in obstacles.items()
    )
    chances = answers.value if is_probability else np.empty(0)
    notes = (*_caveats(model, bound, chances), *caveats, *notes)
    estimate = _publish(answers, is_probability, notes)
    estimate = estimate[np.arange(count * size).reshape((*lengths, *shape))]
    if not np.ndim(estimate.value) and np.isnan(estimate.value):
        raise ValueError(estimate.reason)
    return estimate


def _caveats(model: SCM, queries: list, chances: np.ndarray) -> tuple[str, ...]:
    return model._caveats(queries, chances) if hasattr(model, "_caveats") else ()


def _publish(answers: Answers, is_probability: bool, caveats: tuple[str, ...]) -> Estimate:
    return Estimate(
        answers.value,
        answers.log_value if is_probability else None,
        answers.stderr,
        answers.ess,
        answers.hit_rate,
        answers.reason == "",
        answers.reason.astype(str),
        answers.method.astype(str),
        caveats,
    )


def _may_need_double(batch: Batch) -> np.ndarray:
    """For each query. The little mass next to a bound cannot move a common event's probability."""
    program, every = batch.program, np.ones(len(batch.keys), bool)
    if precision.is_single() and precision.has_coarse_cells(program):
        return every
    if not (precision.is_single() and precision.has_bounded_noise(program)):
        return ~every
    if program.joint is None:
        return every
    pilot = Answers.of("", *np.zeros((4, len(every))))
    batch.map(rejection.pilot, every, pilot)
    return pilot.hit_rate < _COMMON


def _answer(batch: Batch, options: _Options) -> Answers:
    draws, method = int(options.draws), options.method
    answers = Answers.of("", *np.zeros((4, len(batch.keys))))
    every = np.ones(len(batch.keys), bool)
    if batch.boxes:
        learned = functools.partial(importance.answer, draws=draws, proposal=options.proposal)
        batch.map(learned, every, answers)
        if precision.is_single() and precision.has_coarse_cells(batch.program):
            answers.flag(every, UNFAMILIAR)
        return answers
    if method in ("auto", "exact"):
        if (obstacle := exact.obstacle(batch.program)) is None:
            batch.map(exact.answer, every, answers)
            return answers
        if method == "exact":
            raise ValueError(f"this query cannot be enumerated: {obstacle}. Use another method")
    has_exact_evidence = _check_equalities(batch)
    reject = functools.partial(rejection.answer, draws=draws)
    if method == "rejection":
        if has_exact_evidence:
            raise ValueError(
                "rejection sampling cannot meet exact evidence on a continuous variable. Use "
                "importance sampling or near, or declare the variable discrete in SCM(domains=)"
            )
        batch.map(reject, every, answers)
        return answers

    batch.map(rejection.pilot, every, answers)
    sound, rate = answers.reason == "", answers.hit_rate
    common = sound & (rate >= _COMMON) & ((rate * draws >= _ENOUGH) | (rate == 1))
    common &= method == "auto" and not has_exact_evidence
    batch.map(reject, common, answers)
    batch.map(functools.partial(importance.answer, draws=draws), sound & ~common, answers)
    return answers


def _check_equalities(batch: Batch) -> bool:
    """Whether there is exact evidence. Refuses an event that can only have probability 0."""
    program, space = batch.program, Space(batch.program)
    if strata.exact_evidence(space):
        return True
    if program.joint is not None:
        op, args, _ = program.nodes[program.joint]
        rows = strata.continuous_equalities(space, args if op == "&" else [program.joint])
        if rows and strata.probe(space, batch.constants, rows)[0].any(axis=2).all(axis=0).any():
            raise ValueError(
                "the event has == on a continuous quantity, so its probability is 0. Use near or "
                "between, move it to given=, or declare the variable discrete in SCM(domains=)"
            )
    return False
