"""Fits a generator's mechanisms to rows, by the method that was named or that the data support."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cfjax.generators.base import Generator
from cfjax.generators.tabular import causal, check, embedding, labels, stages
from cfjax.generators.tabular.check import Check
from cfjax.generators.tabular.choice import Plan, Planner
from cfjax.generators.tabular.embedding import Embedding
from cfjax.generators.tabular.fitted import Fitted
from cfjax.generators.tabular.paired import Links, Paired
from cfjax.generators.tabular.pairs import PairCheck, Pairs
from cfjax.generators.tabular.rows import stratified
from cfjax.scm import SCM, Graph
from cfjax.tables import Layout
from cfjax.tables.schema import Rows, Schema

Method = str | Callable[[Layout, int], Generator]

_MOST_FITTED_CELLS, _MOST_FITTED_ROWS = 30_000_000, 200_000
_FOLDS, _MOST_GRADED_PAIRS, _PAIRS_FOR_A_FLOW = 4, 4_000, 40
_CLEARLY = 6
_REASONS = {
    "shift": "no axis shows how strongly a row carries its group",
    "reflection": "the groups lie apart on one axis, and rows differ in how far along it they are",
}


class Result(NamedTuple):
    """A fit, its method's name, why that was chosen, and how well it does."""

    fitted: Fitted
    method: str
    reason: str
    check: Check | None = None
    pair_check: PairCheck | None = None


def positions_to_fit(seed: int, schema: Schema, a: np.ndarray) -> np.ndarray:
    """All the rows, or as many as more would not improve on."""
    size = sum(field.column.size for field in schema.parts) + len(schema.block.names)
    most = min(_MOST_FITTED_ROWS, _MOST_FITTED_CELLS // max(size, 1))
    return stratified(np.random.default_rng(seed), a, most)


def comparable(fitted: Fitted, rows: Rows, y: np.ndarray | None) -> Rows:
    """Rows whose groups differ by the attribute's effect alone, if that does not reach `y`."""
    return rows if y is None else rows.take(labels.balanced(y, rows.a, fitted.context(rows)))


def with_embedding(fitted: Fitted, rows: Rows, y: np.ndarray | None, method: str) -> Fitted:
    """Fits the table's embedding, if it has one, within any labels."""
    if not fitted.schema.block.names:
        return fitted
    given = np.hstack([fitted.context(rows)[:, 1:], *([] if y is None else [labels.terms(y)])])
    found = Embedding.fit(fitted.seed, rows.vectors, rows.a, given, method)
    return dataclasses.replace(fitted, embedding=found)


def reread(fitted: Fitted, rows: Rows, y: np.ndarray | None, seed: int) -> Fitted:
    """The same design, fitted within labels, or with none across them."""
    method = fitted.embedding.method if fitted.embedding else ""
    fitted = with_embedding(fitted, rows, y, "auto" if method == "reflection" else method)
    return fitted.refit(comparable(fitted, rows, y), seed) if fitted.moves_parts else fitted


def by_model(start: Fitted, rows: Rows, graph: Graph, scm: SCM | None, progress: bool) -> Result:
    """With an SCM as it is, or else one that is fitted to the graph."""
    seed, schema = start.seed, start.schema
    if scm is not None:
        fitted = dataclasses.replace(start, causal=causal.Causal(schema, scm, True))
        return Result(fitted, "scm", "an SCM was given", check.recheck(fitted, rows, seed))
    found = causal.Causal.fit(seed, schema, start.complete(rows, seed), graph, progress)
    fitted = dataclasses.replace(start, causal=found)
    checked = fitted.moves and found.is_comparable
    result = check.trial(fitted.refit, rows, seed)[1] if checked else None
    return Result(fitted, "graph", "a graph was given", result)


def by_stages(
    start: Fitted,
    rows: Rows,
    y: np.ndarray | None,
    method: Method,
    order: Sequence[str] | None,
    progress: bool,
) -> Result:
    """With no graph, and within any labels `y`."""
    found = Result(start, "none", "no other column can be affected")
    if start.moves_parts:
        own = "auto" if method == "reflection" else method
        plain = rows._replace(vectors=rows.vectors[:, :0])
        found = _fit_stages(start, comparable(start, plain, y), own, order, progress)
    fitted = with_embedding(found.fitted, rows, y, str(method))
    if not fitted.embedding:
        return found
    name = fitted.embedding.method
    reason = "it was asked for" if method in embedding.METHODS else _REASONS[name]
    if start.moves_parts:
        reason += f". The other columns move by {found.method}, because {found.reason}"
    checks = filter(None, [found.check, _try_embedding(found.fitted, rows, y, str(method))])
    return Result(fitted, name, reason, max(checks, key=lambda x: x.auc, default=None))


def _try_embedding(fitted: Fitted, rows: Rows, y: np.ndarray | None, method: str) -> Check | None:
    """Fits it to most rows, and checks it on the rest. Its own rows lie too far apart."""
    test = check.rows_to_check(np.random.default_rng(fitted.seed), rows.a)
    if not test.any() or len(np.unique(rows.a[test])) < fitted.num_groups:
        return None
    parts = (np.flatnonzero(mask) for mask in (~test, test))
    taught, tested = ((rows.take(own), None if y is None else y[own]) for own in parts)
    trial = with_embedding(fitted, *taught, method)
    return check.recheck(trial, comparable(trial, *tested), fitted.seed)


def _fit_stages(
    start: Fitted, rows: Rows, method: Method, order: Sequence[str] | None, progress: bool
) -> Result:
    seed, schema = start.seed, start.schema
    planner = Planner(seed, schema.layout, start.training_rows(rows, seed), rows.a)
    titles = ("Trial fit", "Final fit") if progress else (None, None)

    def trial(plan: Plan) -> tuple[Fitted, Check | None]:
        fit = functools.partial(start.fit, plan.generators, progress=titles[0])
        return check.trial(fit, rows, seed)

    if order is None:
        plan = planner.auto() if method == "auto" else planner.named(method)
    else:
        plan = planner.ordered(_parts_in_order(schema, order), "an order was given")
    fitted, result = trial(plan)
    if result is None:
        return Result(fitted, plan.method, plan.reason)
    if not result.passed and method == "auto" and not plan.has_networks:
        failed = "a flow of regressions" if plan.method == "triangular" else plan.method
        reason = f"{failed} failed the check, with {result}"
        second = trial(other := planner.ordered(planner.best_order(), reason))[1]
        if second and second.auc < result.auc - 2 * result.stderr:
            plan, result = other, second
    fitted = start.fit(plan.generators, rows, seed, titles[1])
    return Result(fitted, plan.method, plan.reason, result)


def _parts_in_order(schema: Schema, order: Sequence[str]) -> list[str]:
    encoding, places = schema.encoding, {p.name: len(order) for p in schema.parts if p.affected}
    own = [field.name for field in schema.fields if field.name in places]
    if wrong := [name for name in own if order.count(name) != 1]:
        raise ValueError(
            "order must list each affected column once; "
            f"it has {wrong[0]!r} {order.count(wrong[0])} times"
        )
    for place, name in reversed(list(enumerate(order))):  # where a part is first needed
        needed = encoding.roots([name, encoding.missing.get(name, name)])
        places |= dict.fromkeys(needed & places.keys(), place)
    return sorted(places, key=places.__getitem__)


def with_pairs(unpaired: Result, rows: Rows, pairs: Pairs, *, learns: bool) -> Result:
    """Grades a fit on pairs. If it `learns`, a regression on them replaces it, if nearer."""
    start, rng = unpaired.fitted, np.random.default_rng(unpaired.fitted.seed)
    graded = pairs.take(rng.permutation(len(pairs.own.a))[:_MOST_GRADED_PAIRS])
    errors = graded.errors(start, start.seed)
    unpaired = unpaired._replace(pair_check=PairCheck.of(errors))
    if not (learns and start.moves and unpaired.pair_check):
        return unpaired
    folds = np.arange(errors.shape[1]) % _FOLDS == np.arange(_FOLDS)[:, None]
    splits = [[graded.take(np.flatnonzero(mask)) for mask in (~test, test)] for test in folds]
    if not all(Links.join(taught.groups, start.num_groups) for taught, _ in splits):
        reason = (
            f"{unpaired.reason}. The pairs are too few to link every group, so they only grade it"
        )
        return unpaired._replace(reason=reason)
    fits = _learners(start, rows, len(pairs.own.a))
    held_out = [
        np.hstack([test.errors(f(taught), start.seed) for taught, test in splits]) for f in fits
    ]
    # A flow of the pairs alone misses rare changes, so it must be better by several whole cells.
    place = int(np.argmin([x[0].sum() + _CLEARLY * k for k, x in enumerate(held_out)]))
    best, rival = PairCheck.of(held_out[place]), unpaired.pair_check
    if best is None or rival.error <= best.error:
        return unpaired._replace(
            reason=f"{unpaired.reason}. A regression on the pairs is no nearer"
        )
    reason = (
        f"on held-out pairs it comes nearer than {unpaired.method}, which leaves {rival.error:.2f}"
    )
    return Result(fits[place](pairs), "pairs", reason, None, best)


def _learners(start: Fitted, rows: Rows, count: int) -> list[Callable[[Pairs], Fitted]]:
    """Ways to fit to pairs. The flow of discrete columns learns from the table, or from them."""
    seed, schema, paired = start.seed, start.schema, None
    flows: list[stages.Design] = []
    if start.moves_parts:
        planner = Planner(seed, schema.layout, start.training_rows(rows, seed), rows.a)
        paired = planner.smooth and Paired(planner.smooth, start.num_groups)
        if planner.discrete:
            flows += planner.ordered(planner.discrete, "", plain=True).generators
        rows = rows.take(stratified(np.random.default_rng(seed), rows.a, 10_000))
    from_table = start.fit(flows, rows, seed).stages

    def fit(pairs: Pairs, *, alone: bool) -> Fitted:
        found = start.fit(flows, Rows.join(pairs), seed).stages if alone else from_table
        if paired:
            own = stages.coordinates(schema.layout, paired.layout)
            x, *twins = (
                start.part_coordinates(each, fitting=True)[:, own] for each in (rows, *pairs)
            )
            params = paired.fit(seed, x, rows.a, np.array(twins), pairs.groups)
            found = (stages.Stage(paired, params), *found)
        vectors = np.array([pairs.own.vectors, pairs.other.vectors])
        moved = start.embedding and start.embedding.paired(seed, vectors, pairs.groups)
        return dataclasses.replace(start, stages=found, embedding=moved, source="pairs")

    ways = [False, *[True] * bool(flows and count >= _PAIRS_FOR_A_FLOW)]
    return [functools.partial(fit, alone=alone) for alone in ways]
