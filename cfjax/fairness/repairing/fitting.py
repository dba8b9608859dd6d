"""Fits a repair: makes pairs of rows, trains on some, and chooses on the rest."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from cfjax.fairness.auditing import bound
from cfjax.fairness.auditing.measures import Population
from cfjax.fairness.models import Outputs
from cfjax.fairness.repairing.choice import Exam
from cfjax.fairness.repairing.graders import teachers_and_graders
from cfjax.fairness.repairing.predictors import MODEL, NAMES, PCF, Predictors, Scale
from cfjax.fairness.worlds import Table
from cfjax.generators.tabular.estimator import CounterfactualGenerator
from cfjax.generators.tabular.fitted import Fitted
from cfjax.generators.tabular.rows import held_out
from cfjax.tables import frames, rules

FEWEST_ROWS = 50
_MOST_GRADED, _GRADED_PAIRS = 3_000, 3_000  # rows, and for each grader
_TRAINED_PAIRS, _MOST_CELLS = 24_000, 3_000_000
_MOST_DENSE_CELLS = 8_000_000


class Mixture(NamedTuple):
    """A repaired model: predictors, and the weight of each in each output."""

    predictors: Predictors
    weights: np.ndarray

    def __call__(self, table: Table) -> np.ndarray:
        sizes = [part.size for part in self.predictors.model.parts]
        weights, needed = self.weights.T.repeat(sizes, axis=1), self.weights.sum(axis=0) > 0
        parts = (self.predictors(table.take(batch), needed) for batch in table.batches(len(NAMES)))
        return np.concatenate([np.einsum("cw,crw->rw", weights, values) for values in parts])


def fit(
    seed: int,
    model: Outputs,
    generator: CounterfactualGenerator,
    population: Population,
    truths: list[np.ndarray] | None,
    max_effect: float,
    unaware: bool,
) -> tuple[Mixture, pd.DataFrame, list[str]]:
    """The repair; its figures on held-out rows beside the model's and PCF's; and its graders."""
    rng, fitted, table = np.random.default_rng(seed), generator._fitted, population.table
    teachers, graders = teachers_and_graders(seed, generator, population)
    is_graded = held_out(
        rng, table.rows.a, min(2 * len(table.frame) // 5, population.most(_MOST_GRADED))
    )
    taught, graded = (
        np.flatnonzero(mask)[frames.repeats(population.weights[mask])]
        for mask in (~is_graded, is_graded)
    )
    width = sum(part.column.size for part in fitted.schema.parts) + fitted.num_groups
    dense = max(table.rows.vectors.shape[1], 1)
    count = min(_TRAINED_PAIRS, _MOST_CELLS // width, _MOST_DENSE_CELLS // dense)
    real, test = table.take(rng.permutation(taught)[: count // len(teachers)]), table.take(graded)
    row, moved = _pairs(rng, teachers, population, fitted, real, count // len(teachers))
    tested = _pairs(
        rng, [*graders.values()], population, fitted, test, population.most(_GRADED_PAIRS)
    )[1]
    values, answers = model(real.frame), model(test.frame)
    start = Predictors(model, fitted, Scale.of(model, values))

    def repair(untrained: Predictors) -> tuple[Mixture, list[Exam]]:
        predictors = untrained.trained(seed, real, row, moved, values)
        own = predictors(test)
        others = predictors(tested).reshape(
            len(NAMES), len(graders), len(graded), -1, own.shape[-1]
        )
        each = map(model.split, (own, others - own[:, None, :, None], answers))
        exams = [*map(Exam, model.parts, *each)]
        return Mixture(predictors, np.array([exam.best(max_effect) for exam in exams])), exams

    mixture, exams = repair(start)
    single = np.eye(len(NAMES))[:, None].repeat(len(exams), axis=1)
    entries = {"model": (exams, single[MODEL]), "PCF": (exams, single[PCF])}
    if unaware:
        entries["aware repair"] = exams, mixture.weights
        mixture, exams = repair(dataclasses.replace(start, shares=population.pairs.sum(axis=1)))
    least = _lower_bound(seed, generator, mixture, population)
    # Shrinking towards a constant scales every effect alike, the unseen ones too.
    kept = np.minimum(1, np.divide(max_effect, least, out=np.ones_like(least), where=least > 0))
    mixture = mixture._replace(weights=kept[:, None] * (mixture.weights - single[-1]) + single[-1])
    entries["repair"] = exams, mixture.weights
    truths = truths and [truth[graded] for truth in truths]
    results = _results(entries, truths)
    results.loc["repair", "effect"] = np.maximum(
        results.loc["repair", "effect"], kept * least
    ).to_numpy()
    return mixture, results if len(exams) > 1 else results.droplevel("output"), [*graders]


def _pairs(
    rng: np.random.Generator,
    generators: list[Fitted],
    population: Population,
    reader: Fitted,
    real: Table,
    count: int,
) -> tuple[np.ndarray, Table]:
    """About `count` counterfactuals by each generator, as many for each row; and their rows."""
    row, moved = np.arange(len(real.frame)).repeat(math.ceil(count / len(real.frame))), []
    for fitted in generators:
        people, copies = population, real.take(row)
        if fitted.schema.groups != reader.schema.groups:
            people = Population.of(fitted, Table.read(fitted, people.table.frame), people.weights)
            copies = Table.read(fitted, copies.frame)
        to = rules.draw(people.others[copies.rows.a], rng.random(len(row)))
        moved.append(copies.moved(fitted, to, rng).frame)
    return np.tile(row, len(generators)), Table.read(reader, pd.concat(moved))


def _lower_bound(
    seed: int, generator: CounterfactualGenerator, mixture: Mixture, population: Population
) -> np.ndarray:
    """For each output, the effect that the real rows prove, whatever the generators miss."""
    model, fitted = mixture.predictors.model, generator._fitted
    if not bound.applies(generator):
        return np.zeros(len(model.parts))
    rows = np.random.default_rng(seed).permutation(len(population.weights))
    rows = rows[: bound.most_rows(population)]
    some = Population(population.table.take(rows), population.weights[rows], population.others)
    return bound.lower_bound(seed, model, fitted, some, mixture(some.table)).value


def _results(
    entries: dict[str, tuple[list[Exam], np.ndarray]], truths: list[np.ndarray] | None
) -> pd.DataFrame:
    records = {}
    for name, (exams, mixtures) in entries.items():
        for k, (exam, weights) in enumerate(zip(exams, mixtures, strict=True)):
            effects, stderrs = exam.effects(weights)
            records[name, exam.part.name] = {
                "effect": effects.max(),
                "effect_stderr": np.hypot(stderrs[effects.argmax()], effects.std()),
                "flip_rate": exam.flip_rate(weights),
                "departure": exam.departure(weights),
                "error": np.nan if truths is None else exam.error(weights, truths[k]),
            }
    table = pd.DataFrame.from_dict(records, "index").rename_axis(["predictor", "output"])
    return table.dropna(axis=1, how="all")
