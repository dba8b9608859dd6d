"""Other generators of the same table, which show how much a result owes to the choice of one."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from cfjax.fairness import metrics
from cfjax.fairness.auditing.effect import Effect
from cfjax.fairness.auditing.measures import Population
from cfjax.fairness.auditing.subject import Subject
from cfjax.fairness.decisions import UserModel, layers
from cfjax.generators.tabular import check, labels, procedure
from cfjax.generators.tabular.causal import Causal
from cfjax.generators.tabular.choice import Plan, Planner
from cfjax.generators.tabular.estimator import CounterfactualGenerator
from cfjax.generators.tabular.fitted import Fitted
from cfjax.tables.schema import Rows

TRANSPORTS = ("shift", "quantile", "gaussian", "transport")
SCATTERED = ", with scatter"


class Candidate(NamedTuple):
    """A fitted generator, and how well it fits."""

    method: str
    fitted: Fitted
    check: check.Check | None

    @classmethod
    def of(cls, generator: CounterfactualGenerator) -> "Candidate":
        return cls(generator.method_, generator._fitted, generator.check_)

    @property
    def family(self) -> str:
        """Generators of one family can give the very same cells, so none can grade another."""
        if self.method.endswith(SCATTERED):
            return SCATTERED
        if self.fitted.can_scatter:
            return "dense"
        if len(self.fitted.stages) > 1:
            return "staged"  # they share the flow that gives the discrete columns
        return "transport" if self.method in TRANSPORTS else self.method

    @property
    def fits(self) -> bool:
        return self.check is None or self.check.passed


def candidates(
    generator: CounterfactualGenerator, rows: Rows, seed: int, *, teach: bool = True
) -> list[Candidate]:
    """The generator, and then its rivals. They are fitted to `rows`, if those can `teach` them."""
    found, fitted = [Candidate.of(generator)], generator._fitted
    if fitted.can_scatter:
        rival = fitted.perturbed(np.random.default_rng(seed)).scattered()
        found.append(Candidate(generator.method_ + SCATTERED, rival, None))
        fitted = rival
    if not teach:
        return found
    if fitted.moves and fitted.causal and not fitted.causal.is_comparable:
        # On the very same rows, so near a rival would repeat the generator's errors of fit.
        resampled = np.random.default_rng(seed).integers(len(rows.a), size=len(rows.a))
        whole = fitted.complete(rows, seed).take(resampled)
        looser = Causal.fit(seed, fitted.schema, whole, fitted.causal.looser_graph)
        rival = dataclasses.replace(fitted, causal=looser)
        return [*found, Candidate("graph with more edges", rival, None)]
    for plan in _plans(fitted, rows, seed):
        if fitted.embedding:  # the check would see its scatter
            name = f"other columns by {plan.method}{SCATTERED}"
            found.append(Candidate(name, fitted.fit(plan.generators, rows, seed), None))
        elif plan.method != generator.method_:
            trial = check.trial(functools.partial(fitted.fit, plan.generators), rows, seed)
            found.append(Candidate(plan.method, *trial))
    return found


def graders(candidates: list[Candidate], spent: set[str]) -> list[Candidate]:
    """Those that fit and that no repair has used; or failing that, the nearest to fitting."""
    fresh = [c for c in candidates if c.family not in spent] or candidates[-1:]
    return [c for c in fresh if c.fits] or [min(fresh, key=lambda c: c.check.auc if c.check else 0)]


def compare(
    effect: Effect,
    model: Subject,
    population: Population,
    candidates: list[Candidate],
    spent: set[str],
    chosen: Candidate,
) -> list[pd.DataFrame]:
    """For each output, every generator's effect."""
    shown, sample = [c for c in candidates if c is chosen or c.family not in spent], effect.sample
    figures = [
        metrics.mean(model.total(effect.each.size), population.weights)
        if c is chosen
        else sample.mean(model.distance(sample.changes(model, c.fitted, effect.each.own)))
        for c in shown
    ]
    index = pd.Index([c.method for c in shown], name="generator")
    return [
        pd.DataFrame({"effect": means, "stderr": stderrs}, index).assign(
            auc=pd.array([c.check.auc if c.check else None for c in shown], "Float64"),
            fits=[c.fits for c in shown],
            refuted=[effect.refutes(k, mean) for mean in means],
            used=[c is chosen for c in shown],
        )
        for k, (means, stderrs) in enumerate(np.transpose(figures))
    ]


def _plans(fitted: Fitted, rows: Rows, seed: int) -> Iterator[Plan]:
    """Plans that rest on different assumptions, the most usual first."""
    if not fitted.moves_parts:
        return
    planner = Planner(seed, fitted.schema.layout, fitted.training_rows(rows, seed), rows.a)
    first = next(iter(fitted.generators), None)
    order = list(getattr(first, "order", None) or planner.best_order())
    if planner.names:
        yield planner.named("transport")
    if len(planner.names) > 1:
        yield planner.named("ild_linear")
    if len(order) > 1:
        plan = planner.ordered(order[::-1], "", plain=planner.is_small)
        yield plan._replace(method="triangular, order reversed")
    else:
        yield planner.named("triangular" if planner.names else "cvae")


def readings(
    seed: int, effect: Effect, model: Subject, fitted: Fitted, population: Population
) -> list[pd.DataFrame] | None:
    """For each output, the effect by both readings of a label that goes with the group."""
    if fitted.source not in ("groups", "labels") or fitted.causal or not fitted.moves:
        return None
    rows, y = population.labelled(seed, fitted)
    if y is None or not labels.go_with_group(y, rows.a, given := fitted.context(rows)):
        return None
    if not labels.overlap(y, rows.a, given):
        return None
    within, sample = fitted.source == "labels", effect.sample
    other = procedure.reread(fitted, rows, None if within else y, seed)
    figures: list = [
        metrics.mean(model.total(effect.each.size), population.weights),
        sample.mean(model.distance(sample.changes(model, other, effect.each.own))),
    ][:: -1 if within else 1]
    index = pd.Index([labels.AFFECTED, labels.UNAFFECTED], name="reading")
    return [
        pd.DataFrame({"effect": means, "stderr": stderrs, "used": [not within, within]}, index)
        for means, stderrs in np.transpose(figures)
    ]


def inside(model: UserModel) -> list[CounterfactualGenerator]:
    """The generators that a model was made fair with, as far as they can be seen."""
    found = (getattr(layer, "generator_", None) for layer in layers(model))
    return [generator for generator in found if isinstance(generator, CounterfactualGenerator)]
