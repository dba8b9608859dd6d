"""`probability` and `expectation`: groups queries by shape, and picks an estimator for each."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, get_args

import jax
import numpy as np

from cfjax._checks import check_choice, check_count, check_key, is_traced
from cfjax.inference import exact, importance, rejection, strata
from cfjax.inference.batch import Batch
from cfjax.inference.estimate import Estimate
from cfjax.inference.space import Space
from cfjax.inference.verdict import Answers
from cfjax.scm import SCM, Event, Quantity
from cfjax.scm.binding import bind, broadcast
from cfjax.scm.query import as_event

Method = Literal["auto", "exact", "rejection", "importance"]
Given = Event | Sequence[Event | None] | None
_COMMON, _ENOUGH = 0.05, 1000  # rejection is chosen at this hit rate, if it gives this many hits


def probability(
    key: jax.Array,
    model: SCM,
    event: Event | Sequence[Event],
    given: Given = None,
    *,
    num_samples: int = 100_000,
    method: Method = "auto",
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

    Returns:
        The estimate. Look at `reliable` before you use it.

    Raises:
        ValueError: If a query does not fit the model. Also if the evidence is impossible or an
            equation gives NaN, but in a batch such a query is flagged and the others are kept.
    """
    for query in event if isinstance(event, list | tuple) else [event]:
        as_event(query)
    return _estimate(key, model, event, given, num_samples, method, is_probability=True)


def expectation(
    key: jax.Array,
    model: SCM,
    quantity: Quantity | Sequence[Quantity],
    given: Given = None,
    *,
    num_samples: int = 100_000,
    method: Method = "auto",
) -> Estimate:
    """The mean of a scalar quantity over any number of worlds. See `probability` for the rest."""
    for query in quantity if isinstance(quantity, list | tuple) else [quantity]:
        if not isinstance(query, Quantity):
            raise TypeError(f"expected a quantity, such as Var('y').do(x=1); got {query!r}")
    return _estimate(key, model, quantity, given, num_samples, method, is_probability=False)


def _estimate(
    key: jax.Array,
    model: SCM,
    target: Quantity | Sequence[Quantity],
    given: Given,
    draws: int,
    method: Method,
    is_probability: bool,
) -> Estimate:
    if not isinstance(model, SCM):
        raise TypeError(f"the arguments are key, model and query; got {model!r} as the model")
    check_key(key)
    if is_traced(key) or key.shape:
        raise ValueError("queries take one key, outside jit and vmap. For a batch, give a list")
    check_count("num_samples", draws, minimum=2)
    check_choice("method", method, get_args(Method))
    lengths = {len(x) for x in (target, given) if isinstance(x, list | tuple)}
    if len(lengths) > 1:
        raise ValueError(
            f"the lists of queries and of evidence differ in length: {sorted(lengths)}"
        )
    count = max(lengths, default=1)
    pairs = zip(
        *(x if isinstance(x, list | tuple) else [x] * count for x in (target, given)), strict=True
    )
    bound = [bind(model, query, x if x is None else as_event(x)) for query, x in pairs]
    shape = broadcast("the batches in a list", [x.shape for x in bound])
    size = math.prod(shape)

    groups = defaultdict(list)
    for place, query in enumerate(bound):
        groups[query.program].append(place)
    keys = jax.random.split(key, count * size)
    with np.errstate(all="ignore"):  # what is not a number gets its reason
        answers = Answers.of("", *np.zeros((4, count * size)))
        for program, places in groups.items():
            rows = (size * np.array(places)[:, None] + np.arange(size)).ravel()
            slots = zip(*(bound[place].expand(shape) for place in places), strict=True)
            batch = Batch(program, keys[rows], [np.concatenate(slot) for slot in slots])
            answers.put(rows, _answer(batch, int(draws), method))

    estimate = Estimate(
        answers.value,
        answers.log_value if is_probability else None,
        answers.stderr,
        answers.ess,
        answers.hit_rate,
        answers.reason == "",
        answers.reason.astype(str),
        answers.method.astype(str),
    )
    estimate = estimate[np.arange(count * size).reshape((*lengths, *shape))]
    if not np.ndim(estimate.value) and np.isnan(estimate.value):
        raise ValueError(estimate.reason)
    return estimate


def _answer(batch: Batch, draws: int, method: Method) -> Answers:
    answers = Answers.of("", *np.zeros((4, len(batch.keys))))
    every = np.ones(len(batch.keys), bool)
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
