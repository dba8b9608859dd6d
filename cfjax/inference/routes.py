"""Sends the queries of networks and long processes to the methods that run a node at a time."""

import contextlib
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from cfjax import _arrays, _devices
from cfjax._arrays import Array
from cfjax._checks import is_traced, listed
from cfjax._internals import untraced
from cfjax.inference import budget
from cfjax.inference.batching import grouping
from cfjax.inference.batching.grouping import Queries
from cfjax.inference.elimination import exact as elimination
from cfjax.inference.elimination.twin import CostError
from cfjax.inference.engine import Method
from cfjax.inference.estimators import exact as enumeration
from cfjax.inference.host.runner import UnsuitedError
from cfjax.inference.noise import precision
from cfjax.inference.noise.space import Space
from cfjax.inference.statistics import reasons
from cfjax.inference.statistics.diagnostics import Answers
from cfjax.scm.binding import Bound
from cfjax.scm.model import LARGE
from cfjax.scm.program import Program

Result = TypeVar("Result")
_FEW_STATES = 2**16  # which are quicker to enumerate
_LONG_EVIDENCE = 8  # observed variables
_WORTH_COMPILING = 2 * LARGE  # equations, if the sequential answer is not reliable


class Routed(NamedTuple):
    """Answers for the rows that are `done`. Those in `doubted` may find better ones elsewhere."""

    answers: Answers
    done: np.ndarray
    doubted: np.ndarray
    caveats: list[str]


def answer(
    queries: Queries,
    wanted: np.ndarray,
    method: Method,
    draws: int | None,
    rebind: Callable[[], list[Bound]],
    eliminates: bool = True,
) -> Routed:
    """Exactly if elimination can; and otherwise in sequence, if that suits the program."""
    count, size = len(wanted), math.prod(queries.shape)
    answers, (done, doubted), caveats = Answers.blank(count), np.zeros((2, count), bool), []
    groups, rebind = defaultdict[Program, list[int]](list), functools.cache(rebind)
    for place in np.unique(np.flatnonzero(wanted) // size).tolist():
        groups[queries.bound[place].unfolded].append(place)
    for program, places in groups.items():
        rows, found = queries.rows(places), None
        if (method == "exact" or (method == "auto" and eliminates)) and not is_traced(
            program.model
        ):
            try:
                found = eliminate(elimination.answer, queries.bound, places, queries.shape, rebind)
            except UnsuitedError as error:
                if method == "exact" and is_long(program) and not _states(program):
                    raise ValueError(f"this query has no exact answer: {error}") from None
                if isinstance(error, CostError) and not _states(program):
                    caveats.append(f"sampled, since {error}")
        if found is None and (method == "sequential" or (method == "auto" and suits(program))):
            found = _in_sequence(queries, places, rows, method, draws)
            if found and method == "auto" and len(program.find("equation")) <= _WORTH_COMPILING:
                is_final = np.isin(found.reason, [0, reasons.BUDGET, reasons.FRAGILE])
                doubted[rows] = ~is_final & (not _tables(program))
        if found is not None:
            answers, done[rows] = _arrays.put(answers, rows, found), True
    return Routed(answers, done & wanted, doubted & wanted, list(dict.fromkeys(caveats)))


def eliminate(
    function: Callable[[Program, list[Array], int], Result],
    bound: Sequence[Bound],
    places: Sequence[int],
    shape: tuple[int, ...],
    rebind: Callable[[], list[Bound]],
    always: bool = False,
) -> Result | None:
    """What a function of `elimination` gives, or None where enumeration is quicker.

    Thresholds on continuous noise are found in float64, which keeps rare levels' probabilities.
    """
    program = bound[places[0]].unfolded
    model, tables = program.model, program.structure.tables
    if not (always or is_long(program)) and 0 < _states(program) <= _FEW_STATES:
        return None
    own, count = [x for x in program.noises if x not in tables], len(places) * math.prod(shape)
    if is_traced([bound[x].constants for x in places]):
        if own or not _tables(program):
            raise UnsuitedError("only a network of tables takes traced numbers")
        return function(program, grouping.constants(bound, places, shape), count)
    with untraced(), contextlib.ExitStack() as stack:
        elimination.check(program)
        if precision.is_single() and not all(model.noise[x].is_discrete for x in own):
            if not model.structure.runs_in_double:
                raise UnsuitedError("its equations fail in float64")
            stack.enter_context(_devices.float64())
            bound = [*map(precision.with_single_ties, rebind())]
        return function(bound[places[0]].unfolded, grouping.constants(bound, places, shape), count)


def _in_sequence(
    queries: Queries, places: list[int], rows: np.ndarray, method: Method, draws: int | None
) -> Answers | None:
    from cfjax.inference.sequential import estimator  # a small model does without its imports

    program = queries.bound[places[0]].unfolded
    constants = grouping.constants(queries.bound, places, queries.shape)

    def one(place: int) -> Answers:
        if place and budget.left() < 0:
            return Answers.unanswered(estimator.METHOD, 1)
        own = [x[place : place + 1] for x in constants]
        return estimator.answer(program, own, queries.keys[rows[place]], draws)

    try:
        if is_traced(queries.keys, program.model, constants):
            raise UnsuitedError("it runs outside jit, vmap and grad")
        with untraced():
            found = _devices.divide(one, range(len(rows)))
    except UnsuitedError as error:
        if method == "sequential":
            raise ValueError(f"the method 'sequential' cannot answer this query: {error}") from None
        return None
    return Answers(*map(np.concatenate, zip(*found, strict=True)))


def _tables(program: Program) -> bool:
    return not program.structure.tables.keys().isdisjoint(program.noises)


def is_long(program: Program) -> bool:
    """Whether compiling it whole would take longer than running it a node at a time."""
    return _tables(program) or len(program.find("equation")) > LARGE


def suits(program: Program) -> bool:
    """Whether sequential Monte Carlo is the first way to sample it."""
    sides = {x for node in program.conditions(program.given) for x in program.nodes[node].args}
    observed = sum(program.nodes[x].op == "equation" for x in sides)
    is_path = observed >= (1 if program.structure.paths else _LONG_EVIDENCE)
    return (is_long(program) or is_path) and not _states(program)


def _states(program: Program) -> int:
    """Those of the noise, if it can be enumerated; or else 0."""
    if _tables(program) or len(program.noises) > math.log2(enumeration.MOST_STATES):
        return 0
    with untraced(unless=is_traced(program.model)):
        return 0 if enumeration.obstacle(space := Space(program)) else enumeration.count(space)


def couplings(bound: Sequence[Bound], apart: bool = True) -> list[str]:
    """Says which tables some answers take in several worlds at once. A mean takes terms `apart`."""
    found = defaultdict[str, dict[str, None]](dict)
    for program in {query.unfolded for query in bound if query.program.structure.tables}:
        evidence, tables = program.ancestors([program.given]), program.structure.tables
        for _, term in elimination.terms(program) if apart else [(1, program.target)]:
            users = Counter[str]()
            for node in evidence + program.ancestors([term], evidence):
                inputs = (program.nodes[x] for x in program.nodes[node].args)
                users.update(name for op, _, name in inputs if op == "noise")
            for name, table in tables.items():
                if users[name] > 1 and ((table.probabilities > 0).sum(axis=-1) > 1).any():
                    found[table.coupling][table.name] = None
    return [
        f"rests on the {coupling} coupling of {listed(sorted(names), 5)}, which no table fixes"
        for coupling, names in sorted(found.items())
    ]
