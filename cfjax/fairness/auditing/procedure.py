"""`audit`: from a model and a table to a report."""

import dataclasses
import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from cfjax.fairness import examples
from cfjax.fairness.auditing import (
    decomposition,
    explanation,
    omissions,
    record,
    recorded,
    sensitivity,
    uncertainty,
    words,
)
from cfjax.fairness.auditing.effect import Effect
from cfjax.fairness.auditing.findings import Findings
from cfjax.fairness.auditing.measures import Population, Sample
from cfjax.fairness.auditing.recorded import StandIn
from cfjax.fairness.auditing.report import Report
from cfjax.fairness.auditing.sensitivity import Candidate
from cfjax.fairness.auditing.subject import Subject
from cfjax.fairness.base import fitted_generator
from cfjax.fairness.decisions import UserModel
from cfjax.fairness.estimators import PCF
from cfjax.fairness.models import Outputs
from cfjax.fairness.worlds import Table
from cfjax.generators.tabular import check, estimator
from cfjax.generators.tabular.estimator import CounterfactualGenerator, Names, RandomState
from cfjax.generators.tabular.fitted import Fitted
from cfjax.scm import SCM
from cfjax.tables import frames
from cfjax.tables.frames import TableLike
from cfjax.tables.schema import names_of

_STEPS = 6


def audit(
    model: UserModel,
    X: TableLike,
    y: object = None,
    *,
    sensitive: Names = None,
    generator: CounterfactualGenerator | SCM | None = None,
    threshold: float | None = None,
    positive: object = None,
    reference: object = None,
    sample_weight: object = None,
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
        generator: Used as it is if fitted, and otherwise cloned and fitted. Give one to state an
            order, a graph, or unaffected or allowed columns. An SCM will also serve.
        threshold: The decision is 1 where a number is at least this, and a classifier's is the
            positive class where its probability is. By default a classifier's own rule decides.
        positive: The decision that counts as being selected. By default 1, or the second of
            two classes, or of more, the one in which the groups differ most.
        reference: The group that the others are compared with. By default the largest, though the
            impact ratios are then against the group that is selected most often.
        sample_weight: Whole weights are counts, and the same as repeating rows. Others, and counts
            that sum to over 200,000, are a survey's: they weight the figures, and add no rows.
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
    frame, weights = frames.as_pandas(X), examples.weights_of(X, sample_weight)
    given = {"X": frame, "y": None if y is None else examples.align(X, y), "sample_weight": weights}
    positions, weights = examples.counted(weights, len(frame))
    if is_recorded := recorded.is_recorded(model):
        given["decisions"] = examples.align(X, model, "the recorded decisions")
        outputs = recorded.outputs(given["decisions"][positions])
        kept = names_of(getattr(generator, "sensitive", sensitive))
        frame = recorded.without_records(frame, model, given["decisions"], kept)
    else:
        outputs = Outputs.of(model, X)
    frame = frame.iloc[positions]
    truths = None if y is None else examples.truths(outputs, given["y"][positions], positive)
    subject = Subject.on(outputs, frame, truths, threshold, positive)

    with tqdm(total=_STEPS, desc="Fitting the generator", disable=not progress, unit="step") as bar:

        def begin(step: str) -> None:
            bar.update()
            bar.set_description(step)

        came_fitted = hasattr(generator, "method_")
        generator = fitted_generator(
            generator, sensitive, frame, weights, random_state=random_state
        )
        if generator._fitted.schema.groups.bands and sensitivity.inside(model):
            # A model that was made fair between some bands would look fair by those very ones.
            generator, came_fitted = generator._rebanded(frame, weights, 3), False
        fitted, seed = generator._fitted, estimator.seed_of(random_state)
        population = Population.of(fitted, Table.read(fitted, frame), weights)
        generator._warn_if_far(population.table.rows)
        named = _reference(fitted, population, reference)
        subject = subject.focused(frame, population.table.rows.a) if positive is None else subject
        if is_recorded:
            subject = StandIn.learn(seed, subject, fitted, population)
        findings = _find(seed, subject, population, truths, generator, came_fitted, named, begin)
        begin("Done")

    settings = {"threshold": threshold, "positive": positive, "reference": reference}
    settings["random_state"] = random_state
    rows = {"audited": len(frame), "sample": len(findings.effect.sample.positions)}
    made = record.of(model, generator, given, settings, rows)
    reports = [findings.report(k, made) for k in range(len(outputs.parts))]
    for report in reports:
        if report.refuted:
            warnings.warn(f"{words.shared(report)['headline']}. {words.REFUTATION}", stacklevel=2)
    if len(reports) == 1:
        return reports[0]
    largest = max(reports, key=lambda report: report.total_effect)
    return dataclasses.replace(largest, outputs={report.output: report for report in reports})


def _reference(fitted: Fitted, population: Population, reference: object) -> int | None:
    """The index of the group that is named, once every group is known to have rows."""
    groups = fitted.schema.groups
    counts = np.bincount(population.table.rows.a, minlength=fitted.num_groups)
    if counts.min() < 2:
        label = groups.labels[counts.argmin()]
        raise ValueError(f"an audit needs 2 rows of every group, but {label!r} has {counts.min()}")
    if reference is None:
        return None
    try:
        return groups.named(reference)
    except ValueError as error:
        raise ValueError(f"reference must name a group: {error}") from None


def _find(
    seed: int,
    subject: Subject,
    population: Population,
    truths: list[np.ndarray] | None,
    generator: CounterfactualGenerator,
    came_fitted: bool,
    named: int | None,
    begin: Callable[[str], None],
) -> Findings:
    begin("Fitting other generators")
    own, table = generator._fitted, population.table
    rows = population.to_fit(seed, own)
    candidates = sensitivity.candidates(generator, rows, seed + 1)
    if came_fitted:
        candidates[0] = candidates[0]._replace(check=check.recheck(own, rows, seed))
    spent = {Candidate.of(inner).family for inner in sensitivity.inside(subject.model)}
    chosen = candidates[0]
    chosen = sensitivity.graders(candidates, spent)[0] if chosen.family in spent else chosen
    fitted, fresh = chosen.fitted, chosen is candidates[0] and not came_fitted

    begin("Measuring the effect")
    effect = Effect.measure(seed, subject, population, generator, fitted, fresh=fresh)
    sample, is_recorded = effect.sample, isinstance(subject, StandIn)

    begin("Finding what carries it")
    reference = int(population.pairs.sum(axis=1).argmax()) if named is None else named
    rng, observed = np.random.default_rng(seed + 2), subject.observed(effect.each.own)
    left_out: list[tuple[str, ...]] = [()]
    if not is_recorded:
        left_out = omissions.find(seed, subject.base, fitted, table, sample)
    measured = {
        "by_column": sample.by_column(subject if is_recorded else subject.base, fitted),
        "by_generator": sensitivity.compare(effect, subject, population, candidates, spent, chosen),
        "permuted": uncertainty.permuted(rng, sample, subject, fitted, rows, effect.each.own),
        "changes": explanation.changes(fitted, effect.pairs, reference),
    }

    begin("Splitting the gap")
    parts = decomposition.decompose(seed, subject, own, population, observed, reference)

    begin("Trading error for fairness")
    trade_offs = None
    if truths is not None and fitted.moves and not is_recorded:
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
        **measured,
    )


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
