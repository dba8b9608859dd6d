"""Answers a batch of queries by elimination, if what that costs is within the limits."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cfjax import _arrays
from cfjax._arrays import Array, module_of, xp
from cfjax._internals import untraced
from cfjax.inference.elimination import contraction
from cfjax.inference.elimination.contraction import Factor
from cfjax.inference.elimination.twin import MOST_CELLS, CostError, Piece, Twin
from cfjax.inference.host.choices import Choice
from cfjax.inference.host.runner import Runner, UnsuitedError
from cfjax.inference.statistics import reasons
from cfjax.inference.statistics.diagnostics import Answers
from cfjax.scm.program import Program

_MOST_WORK = 2**28  # cells for one query, which take a few seconds
_SIGNS = {"+": [1, 1], "-": [1, -1], "negative": [-1]}
_AT_ONCE = 2**20  # cells, for as many queries as fit


class Law(NamedTuple):
    """A node's levels, and for each level and query, the log mass of it and the evidence."""

    levels: np.ndarray
    logs: Array


def answer(program: Program, constants: Sequence[Array], count: int) -> Answers:
    """A sum's terms are taken one by one, since each needs only its own worlds."""
    runner, signed = Runner(program), list(terms(program))
    found = _laws(runner, constants, count, [node for _, node in signed])
    mean, log_given = 0.0, _arrays.logsumexp(found[0].logs, 0)
    for (sign, _), (levels, logs) in zip(signed, found, strict=True):
        if not np.isfinite(levels).all():
            raise UnsuitedError("the quantity may be NaN or infinite")
        mean += sign * (xp.exp(logs - log_given) * levels[:, None]).sum(axis=0)
    log_hits, none = log_given, xp.zeros(count)
    if program.joint is not None:
        levels, logs = found[0]
        log_hits = _arrays.logsumexp(xp.where(levels[:, None], logs, -np.inf), 0)
    answers = Answers.of("exact", mean + none, none, none + np.inf, xp.exp(log_hits) + none)
    answers = answers._replace(log_value=log_hits - log_given + none)
    return answers.fail(log_given + none == -np.inf, reasons.IMPOSSIBLE)


def terms(program: Program) -> Iterator[tuple[int, int]]:
    """The nodes that add up to the target, each with its sign."""
    pending = [(1, program.target)]
    while pending:
        sign, node = pending.pop()
        op, args, _ = program.nodes[node]
        if op in _SIGNS:
            pending += [(sign * own, x) for own, x in zip(_SIGNS[op], args, strict=True)]
        else:
            yield sign, node


def law(program: Program, constants: Sequence[Array], count: int) -> Law:
    """That of the target."""
    return _laws(Runner(program), constants, count, [program.target])[0]


def check(program: Program) -> None:
    """Refuses at once where continuous noise does more than choose. No equation is run."""
    runner = Runner(program)
    for node in program.find("equation"):
        for x in program.nodes[node].args:
            op, _, name = program.nodes[x]
            is_continuous = op == "noise" and not program.model.noise[name].is_discrete
            if is_continuous and not Choice(runner, node, x).coupling:
                raise UnsuitedError(f"the noise {name!r} is continuous")


def _laws(
    runner: Runner, constants: Sequence[Array], count: int, nodes: Sequence[int]
) -> list[Law]:
    """Of each of some nodes. All the costs are added up before any product is made."""
    program = runner.program
    twin, plans, work = Twin(runner, constants, evidence := program.conjuncts(program.given)), [], 0
    for node in nodes:
        pieces = twin.pieces(program.ancestors([node, *evidence]))
        twin.ensure(node)
        sizes = {x: len(levels) for x, levels in twin.levels.items()}
        fixed = {x: index for x, index in twin.known.items() if x != node and sizes[x] > 1}
        scopes = [
            [x for x in piece.variables if sizes[x] > 1 and x not in fixed] for piece in pieces
        ]
        order = contraction.order(scopes, sizes, node)
        whole = max(
            (np.prod([sizes[x] for x in p.variables], dtype=float) for p in pieces), default=1
        )
        largest, work = max(order.largest, whole), work + order.total
        if largest > MOST_CELLS or work > _MOST_WORK:
            needed, limit = (largest, MOST_CELLS) if largest > MOST_CELLS else (work, _MOST_WORK)
            raise CostError(f"elimination takes {needed:.2g} cells, and the limit is {limit:.2g}")
        plans.append((node, pieces, fixed, order))
    return [_law(twin, count, *plan) for plan in plans]


def _law(
    twin: Twin, count: int, node: int, pieces: list[Piece], fixed: dict, order: contraction.Order
) -> Law:
    with untraced():
        levels, tables = twin.levels[node], [(x.variables, x.make()) for x in pieces]
    start = np.zeros((len(levels), 1))
    if twin.nodes[node].op == "constant":
        start = xp.where(np.arange(len(levels))[:, None] == twin.known[node], 0, -np.inf)
    step, parts = max(_AT_ONCE // order.largest, 1), []
    step = step if module_of(fixed) is np else count
    for first in range(0, count if fixed else 1, step):
        own = {x: index[first : first + step] for x, index in fixed.items()}
        factors = [_factor(variables, logs, own) for variables, logs in tables]
        parts.append(contraction.contract(factors, order.variables))
    return Law(levels, start + module_of(parts).concatenate(parts, axis=1))


def _factor(variables: tuple[int, ...], logs: np.ndarray, fixed: dict[int, Array]) -> Factor:
    """Without the axes of one level, and with those that the queries fix as their one axis."""
    variables = tuple(x for x, size in zip(variables, logs.shape, strict=True) if size > 1)
    logs, free = logs.squeeze(), sorted(x for x in variables if x not in fixed)
    indices = [fixed[x] for x in variables if x in fixed]
    logs = logs.transpose(
        [variables.index(x) for x in (*free, *(x for x in variables if x in fixed))]
    )
    return Factor(tuple(free), module_of(indices).asarray(logs)[..., *indices or [None]])
