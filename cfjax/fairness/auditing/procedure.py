"""`audit`: from a model and a table to a report."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from cfjax.fairness.auditing import (
    budget,
    columns,
    decomposition,
    omissions,
    record,
    sensitivity,
    uncertainty,
    words,
)
from cfjax.fairness.auditing.case import Case, Request
from cfjax.fairness.auditing.effect import Effect
from cfjax.fairness.auditing.findings import Findings
from cfjax.fairness.auditing.measures import Sample
from cfjax.fairness.auditing.recorded import StandIn
from cfjax.fairness.auditing.report import Report
from cfjax.fairness.auditing.resuming import Meters
from cfjax.fairness.auditing.sensitivity import Candidate
from cfjax.fairness.auditing.subject import Subject
from cfjax.fairness.auditing.truth import Grade
from cfjax.fairness.base import GeneratorLike
from cfjax.fairness.decisions import UserModel
from cfjax.fairness.estimators import PCF
from cfjax.generators.tabular import check, estimator
from cfjax.generators.tabular.settings import Names, RandomState
from cfjax.tables.frames import TableLike

_STEPS = 6


def audit(
    model: UserModel,
    X: TableLike,
    y: object = None,
    *,
    sensitive: Names = None,
    groups: object = None,
    generator: GeneratorLike = None,
    pairs: TableLike | None = None,
    threshold: float | None = None,
    positive: object = None,
    reference: object = None,
    sample_weight: object = None,
    max_calls: int | None = None,
    random_state: RandomState = 0,
    progress: bool = False,
) -> Report:
    """Measures how much a trained model's predictions and decisions owe to a sensitive attribute.

    The total effect (TE) is the mean, over rows and each row's other groups in proportion to their
    sizes, of how far the prediction moves. A classifier's probabilities are compared, and several
    outputs are audited one by one. It rests on the assumptions of `CounterfactualGenerator`.

    Args:
        model: A trained estimator, or a function from a table like X to predictions. Or a Series
            of recorded decisions or scores, for which a stand-in is learned.
        X: Rows that include the sensitive column: a pandas or polars DataFrame, or an array.
        y: Their true labels, for the error rates and for what PCF would cost.
        sensitive: The sensitive column's name, or several. A `generator` brings its own.
        groups: Each row's group, if X has no column for it. The model does not see it.
        generator: Used as it is if fitted, and otherwise cloned and fitted. Give one to state an
            order, a graph, or unaffected or allowed columns. An SCM will also serve, or a function
            `edit(rows, to)` that gives the rows in the group `to`.
        pairs: True counterfactuals of a random few rows, each under its row's index label. They
            grade the generator, and correct the effect. An unfitted one learns from half of them.
        threshold: The decision is 1 where a number is at least this, and a classifier's is the
            positive class where its probability is. By default a classifier's own rule decides.
        positive: The decision that counts as being selected. By default 1, or the second of
            two classes, or of more, the one in which the groups differ most.
        reference: The group that the others are compared with. By default the largest, though the
            impact ratios are then against the group that is selected most often.
        sample_weight: Whole weights are counts, and the same as repeating rows. Others, and counts
            that sum to over 200,000, are a survey's: they weight the figures, and add no rows.
        max_calls: The most rows that the model is asked about. It gets them in batches, and none
            twice. If that is too few for the whole table, a random sample is audited.
        random_state: Fixes every random choice.
        progress: Shows a progress bar.

    Returns:
        A `Report`, which prints as text and saves as a page.

    Examples:
        Age is set at birth, so it is held fixed, and only the model's own use of the group counts.

        >>> import cfjax, numpy as np, pandas as pd
        >>> X = pd.DataFrame({"group": [0, 1] * 50, "age": np.repeat(np.arange(20, 70), 2)})
        >>> score = lambda rows: 2 * rows["group"] + rows["age"]
        >>> report = cfjax.audit(score, X, sensitive="group", threshold=40)
        >>> round(report.total_effect, 3), round(report.flip_rate, 3)
        (2.0, 0.04)

    References:
        Kusner, Loftus, Russell and Silva, *Counterfactual Fairness*, 2017.

        Plečko and Bareinboim, *Causal Fairness Analysis*, 2024.

        Zhou, Bai and Inouye, *Improving Practical Counterfactual Fairness with Limited Causal
        Knowledge*, 2024.
    """
    if not isinstance(random_state, int | np.integer):  # so that the report can name it
        random_state = estimator.seed_of(random_state)
    settings = {"threshold": threshold, "positive": positive, "reference": reference}
    settings |= {"max_calls": max_calls, "random_state": random_state}
    request = Request(model, X, y, sensitive, groups, generator, pairs, sample_weight, **settings)
    meters = Meters(progress=progress)
    bar = tqdm(total=_STEPS, desc="Fitting the generator", disable=not progress, unit="step")

    def begin(step: str) -> None:
        bar.update()
        bar.set_description(step)

    with bar, meters.keeping(), request.case(meters) as case:
        findings = _find(case, begin)
        if meters.resumed:
            resumed = (
                f"It went on from {meters.resumed:,} answers that an unfinished audit had got."
            )
            findings = dataclasses.replace(findings, remarks=(*findings.remarks, resumed))
        begin("Done")

    rows = {
        "audited": len(case.population.weights),
        "sample": len(findings.effect.sample.positions),
    }
    made = record.of(model, case.generator, case.given, settings, rows)
    reports = [findings.report(k, made) for k in range(len(case.subject.base.parts))]
    for report in reports:
        if report.refuted:
            warnings.warn(f"{words.shared(report)['headline']}. {words.REFUTATION}", stacklevel=2)
    if len(reports) == 1:
        return reports[0]
    largest = max(reports, key=lambda report: report.total_effect)
    return dataclasses.replace(largest, outputs={report.output: report for report in reports})


def _find(case: Case, begin: Callable[[str], None]) -> Findings:
    begin("Fitting other generators")
    seed, subject, population, generator = case.seed, case.subject, case.population, case.generator
    own, table, truths, came_fitted = (
        generator._fitted,
        population.table,
        case.truths,
        case.came_fitted,
    )
    rows = population.to_fit(seed, own)
    candidates = sensitivity.candidates(
        generator, rows, seed + 1, teach=own.learns_from(population.labels)
    )
    if case.rechecks and own.learns_from(population.labels):
        candidates[0] = candidates[0]._replace(check=check.recheck(own, rows, seed))
    spent = {Candidate.of(inner).family for inner in sensitivity.inside(subject.model)}
    chosen = candidates[0]
    chosen = sensitivity.graders(candidates, spent)[0] if chosen.family in spent else chosen
    fitted, fresh = chosen.fitted, chosen is candidates[0] and not came_fitted

    begin("Measuring the effect")
    grade = None
    if case.twins:
        graded = case.graded if fitted is own else fitted
        twins = case.twins.take(np.arange(len(case.twins.own))[: population.ration])
        weights = case.given["sample_weight"]
        weights = np.ones(len(twins.places)) if weights is None else weights[twins.places]
        grade = Grade.measure(seed, subject, graded, population, twins, weights)
    effect = Effect.measure(seed, subject, population, generator, fitted, fresh=fresh, grade=grade)
    sample, is_recorded = effect.sample, isinstance(subject, StandIn)

    begin("Finding what carries it")
    named, is_paid = case.reference, population.ration is not None
    reference = int(population.pairs.sum(axis=1).argmax()) if named is None else named
    rng, observed = np.random.default_rng(seed + 2), subject.observed(effect.each.own)
    measured = {
        "by_column": columns.shares(sample, subject if is_recorded else subject.base, fitted),
        "by_generator": sensitivity.compare(effect, subject, population, candidates, spent, chosen),
        "by_reading": sensitivity.readings(seed, effect, subject, own, population),
        "permuted": uncertainty.permuted(
            rng, sample, subject, fitted, rows, effect.each.own, is_paid=is_paid
        ),
        "changes": columns.changes(fitted, effect.pairs, reference),
    }

    begin("Splitting the gap")
    caused = None if own.source == "groups" else effect
    parts = decomposition.decompose(seed, subject, own, population, observed, reference, caused)
    left_out: list[tuple[str, ...]] = [()]
    if not is_recorded:
        most = population.ration * budget.suspects(fitted) if population.ration else np.inf
        left_out = omissions.find(seed, subject.base, fitted, table, sample, most)

    begin("Trading error for fairness")
    trade_offs = None
    needed = len(sample.positions) * len(candidates) * (1 + own.draws * own.num_groups)
    if (
        truths
        and fitted.moves
        and len(candidates) > 1
        and not is_recorded
        and needed <= case.calls_left
    ):
        trade_offs = _trade_offs(subject, sample, truths, candidates, spent)
    return Findings(
        subject=subject,
        population=population,
        truths=truths,
        generator=generator,
        chosen=chosen,
        reference=reference,
        is_named=named is not None,
        effect=effect,
        left_out=left_out,
        decompositions=parts,
        trade_offs=trade_offs,
        remarks=tuple(_remarks(case, effect, spent)),
        **measured,
    )


def _remarks(case: Case, effect: Effect, spent: set[str]) -> Iterator[str]:
    if (count := len(case.population.weights)) < case.total:
        yield (
            f"To keep within max_calls, a random {count:,} of the {case.total:,} rows were "
            "audited. The intervals allow for the rest."
        )
    if (grade := effect.grade) and any(map(grade.corrects, range(len(case.subject.parts)))):
        yield (
            "Where true pairs clearly differ from the generator, they correct the total effect and "
            "the flip rates. The tables, and the gap's parts, are the generator's own."
        )
    if grade and grade.share < 0.999:
        yield f"The pairs lack some groups, so they bear on only {grade.share:.0%} of the moves."
    if case.generator.edit is None:
        return
    if "edit" in spent and not effect.grade:
        yield (
            "The model was made fair with an edit, so these figures show only whether this edit "
            "agrees with it. To see what both miss, give true pairs."
        )
    elif not effect.each.size.any():
        yield "No edit changed any prediction. Check that the model reads the edited cells."


def _trade_offs(
    subject: Subject,
    sample: Sample,
    truths: list[np.ndarray],
    candidates: list[Candidate],
    spent: set[str],
) -> list[pd.DataFrame] | None:
    """What PCF would cost. A model that is PCF is taken apart, and no other is repaired twice."""
    model, repair = subject.base, candidates[0]
    if isinstance(pcf := model.model, PCF):
        repair, inner = Candidate.of(pcf.generator_), pcf._outputs
        cut = any(decision.threshold is not None for decision in subject.decided.values())
        model = dataclasses.replace(inner, parts=model.parts, decides=False) if cut else inner
    elif hasattr(model.model, "effect_"):
        return None
    graders = sensitivity.graders(candidates, spent | {repair.family})
    return sample.trade_off(model, repair.fitted, {c.method: c.fitted for c in graders}, truths)
