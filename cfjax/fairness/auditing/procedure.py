"""`audit`: from a model and a table to a report."""

import dataclasses
import warnings

import numpy as np
import pandas as pd
from scipy import stats
from tqdm.auto import tqdm

from cfjax.fairness import examples
from cfjax.fairness.auditing import omissions, sensitivity, uncertainty
from cfjax.fairness.auditing.effect import Effect
from cfjax.fairness.auditing.report import REFUTATION, Report
from cfjax.fairness.auditing.sensitivity import Candidate
from cfjax.fairness.base import fitted_generator
from cfjax.fairness.decisions import UserModel, places
from cfjax.fairness.estimators import PCF
from cfjax.fairness.models import Output, Outputs
from cfjax.fairness.worlds import Table
from cfjax.generators.tabular import check, estimator
from cfjax.generators.tabular.estimator import CounterfactualGenerator, Names, RandomState
from cfjax.generators.tabular.fitted import Fitted
from cfjax.scm import SCM
from cfjax.tables import frames
from cfjax.tables.frames import TableLike
from cfjax.tables.schema import Rows

_FEW_ROWS, _SHOWN_ROWS = 30, 10


def audit(
    model: UserModel,
    X: TableLike,
    y: object = None,
    *,
    sensitive: Names = None,
    generator: CounterfactualGenerator | SCM | None = None,
    random_state: RandomState = 0,
    progress: bool = False,
) -> Report:
    """Measures how much a trained model's predictions owe to a sensitive attribute.

    The total effect (TE) is the mean, over rows and each row's other groups in proportion to their
    sizes, of how far the prediction moves. A classifier's probabilities are compared, and several
    outputs are audited one by one. It rests on the assumptions of `CounterfactualGenerator`.

    Args:
        model: A trained estimator, or a function from a table like X to predictions.
        X: Rows that include the sensitive column: a pandas or polars DataFrame, or an array.
        y: Their labels. With them, the report shows what PCF would cost in error.
        sensitive: The sensitive column's name, or several. A `generator` brings its own.
        generator: Used as it is if fitted, and otherwise cloned and fitted. Give one to state an
            order, a graph, or unaffected or allowed columns. An SCM will also serve.
        random_state: Fixes every random choice.
        progress: Shows a progress bar.

    Returns:
        A `Report`, which prints as text and saves as a page.

    Examples:
        Age is set at birth, so it is held fixed, and only the model's own use of the group counts.

        >>> import cfjax, numpy as np, pandas as pd
        >>> X = pd.DataFrame({"group": [0, 1] * 50, "age": np.repeat(np.arange(20, 70), 2)})
        >>> report = cfjax.audit(lambda rows: 2 * rows["group"] + rows["age"], X, sensitive="group")
        >>> report.total_effect, report.direct_effect
        (2.0, 2.0)

    References:
        Kusner, Loftus, Russell and Silva, *Counterfactual Fairness*, 2017.

        Zhou, Bai and Inouye, *Improving Practical Counterfactual Fairness with Limited Causal
        Knowledge*, 2024.
    """
    outputs, frame = Outputs.of(model, X), frames.as_pandas(X)
    truth = None if y is None else _truths(outputs, examples.align(X, y))
    seed = estimator.seed_of(random_state)

    with tqdm(total=5, desc="Fitting the generator", disable=not progress, unit="step") as bar:

        def begin(step: str) -> None:
            bar.update()
            bar.set_description(step)

        came_fitted = hasattr(generator, "method_")
        generator = fitted_generator(generator, sensitive, frame, random_state=random_state)
        table = Table.read(generator._fitted, frame)
        generator._warn_if_far(table.rows)
        counts = _group_sizes(generator._fitted, table.rows)
        rows = estimator.sample_to_fit(seed, generator._fitted.schema, table.rows)

        begin("Fitting other generators")
        candidates = sensitivity.candidates(generator, rows, seed + 1)
        if came_fitted:
            candidates[0] = candidates[0]._replace(
                check=check.recheck(generator._fitted, rows, seed)
            )
        spent = {Candidate.of(inner).family for inner in sensitivity.inside(model)}
        chosen = (
            candidates[0]
            if candidates[0].family not in spent
            else sensitivity.graders(candidates, spent)[0]
        )
        fitted = chosen.fitted

        begin("Measuring the effect")
        fresh = chosen is candidates[0] and not came_fitted
        effect = Effect.measure(seed, outputs, table, generator, fitted, fresh=fresh)
        sample = effect.sample

        begin("Finding what carries it")
        columns = sample.by_column(outputs, fitted)
        comparisons = _compare(effect, outputs, candidates, spent, chosen)
        left_out = omissions.find(seed, outputs, fitted, table, sample)
        deals = uncertainty.permuted(np.random.default_rng(seed + 2), sample, outputs, fitted, rows)

        begin("Trading error for fairness")
        trade_offs = None
        if truth is not None and fitted.moves:
            own_pcf = isinstance(model, PCF)
            repair = Candidate.of(model.generator_ if own_pcf else generator)
            graders = {
                c.method: c.fitted for c in sensitivity.graders(candidates, spent | {repair.family})
            }
            trade_offs = sample.trade_off(
                model._outputs if own_pcf else outputs, repair.fitted, graders, truth
            )
        begin("Done")

    groups = pd.Index(fitted.schema.groups.labels, name="group", tupleize_cols=False)
    notes = _notes(generator, chosen, pd.Series(counts, groups), len(sample.positions))
    spreads = outputs.distance(effect.each.own - effect.each.own.mean(axis=0)).mean(axis=0)

    def report_on(k: int, part: Output) -> Report:
        total, interval = effect.answer(k)
        each = _by_row(effect, outputs, k).set_axis(frame.index)
        each.insert(0, "group", groups[table.rows.a])
        by_group = effect.intervals[k][1:].set_axis(groups)
        by_group.insert(0, "rows", counts)
        if part.size <= 2:
            changes = each["counterfactual"] - each["prediction"]
            by_group["mean_change"] = np.bincount(table.rows.a, changes) / counts
        return Report(
            total_effect=total,
            total_effect_interval=interval,
            direct_effect=float(effect.each.direct[:, k].mean()),
            lower_bound=effect.least(k),
            refuted=effect.refutes(k, each["effect"].mean()),
            left_out=left_out[k],
            permuted_effect=float(deals[:, k].mean()),
            permuted_spread=float(deals[:, k].std(ddof=1)),
            effect_range=_range(comparisons[k], interval),
            by_group=by_group.sort_index(key=lambda index: index.map(str)),
            by_generator=comparisons[k],
            by_column=columns[k],
            top_rows=each.iloc[np.argsort(-each["effect"].array, kind="stable")[:_SHOWN_ROWS]],
            trade_off=None if trade_offs is None else trade_offs[k],
            row_effects=each["effect"],
            output=part.name if len(outputs.parts) > 1 else None,
            generator=generator,
            notes=notes,
            _classes=_classes(part),
            _has_bound=effect.bound is not None,
            _spread=float(spreads[k]),
        )

    reports = [report_on(k, part) for k, part in enumerate(outputs.parts)]
    for report in reports:
        if report.refuted:
            warnings.warn(f"{report._words['headline']}. {REFUTATION}", stacklevel=2)
    if len(reports) == 1:
        return reports[0]
    largest = max(reports, key=lambda report: report.total_effect)
    return dataclasses.replace(largest, outputs={report.output: report for report in reports})


def _truths(model: Outputs, y: np.ndarray) -> list[np.ndarray]:
    columns = y.reshape(len(y), -1).T
    if len(columns) != len(model.parts):
        wanted = "one label" if len(model.parts) == 1 else f"{len(model.parts)} labels"
        raise ValueError(f"y must be {wanted} for each row, as the model gives; got {y.shape}")
    return [*map(_truth, model.parts, columns)]


def _truth(part: Output, y: np.ndarray) -> np.ndarray:
    """The labels as floats, as a classifier's objects, or as places among bare probabilities."""
    if part.is_number:
        numbers = pd.to_numeric(y, errors="coerce").astype(float)
        if not np.isfinite(numbers).all():
            raise ValueError(
                f"the model gives numbers, but y holds {y[~np.isfinite(numbers)].tolist()[0]!r}"
            )
        return numbers
    if part.rule is None:
        if len(classes := np.unique(y)) != part.size:
            raise ValueError(
                f"the model gives {part.size} probabilities, but y has {len(classes)} labels"
            )
        return places(y, classes)
    if (unknown := places(y, part.rule.labels) < 0).any():
        raise ValueError(
            f"y holds {y[unknown].tolist()[0]!r}, but the model's classes are "
            f"{part.rule.labels.tolist()}"
        )
    return y.astype(object)


def _classes(part: Output) -> list:
    if part.is_number:
        return []
    return list(range(part.size)) if part.classes is None else part.classes.tolist()


def _by_row(effect: Effect, model: Outputs, k: int) -> pd.DataFrame:
    """Shows the prediction; or the probability of the second of two classes, or the likeliest."""
    own, elsewhere = model.split(effect.each.own)[k], model.split(effect.each.elsewhere)[k]
    shown = np.arange(len(own)), -1 if own.shape[1] <= 2 else own.argmax(axis=1)
    columns = own[shown], elsewhere[shown], effect.each.total[:, k]
    return pd.DataFrame(np.transpose(columns), columns=["prediction", "counterfactual", "effect"])


def _group_sizes(fitted: Fitted, rows: Rows) -> np.ndarray:
    counts = np.bincount(rows.a, minlength=fitted.num_groups)
    if counts.min() < 2:
        label = fitted.schema.groups.labels[counts.argmin()]
        raise ValueError(f"an audit needs 2 rows of every group, but {label!r} has {counts.min()}")
    return counts


def _compare(
    effect: Effect, model: Outputs, candidates: list[Candidate], spent: set[str], chosen: Candidate
) -> list[pd.DataFrame]:
    """For each output, every generator's effect."""
    shown = [c for c in candidates if c is chosen or c.family not in spent]
    figures = [
        (effect.each.total.mean(axis=0), stats.sem(effect.each.total))
        if c is chosen
        else effect.sample.mean(effect.sample.effects(model, c.fitted))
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


def _range(comparison: pd.DataFrame, interval: tuple[float, float]) -> tuple[float, float]:
    if (comparison["used"] & comparison["refuted"]).any():
        return interval
    counted = comparison["fits"] | comparison["used"] | (not comparison["fits"].any())
    effects = comparison["effect"][counted & ~comparison["refuted"]]
    return float(effects.min()), float(effects.max())


def _notes(
    generator: CounterfactualGenerator,
    chosen: Candidate,
    sizes: pd.Series,
    sampled: int,
) -> tuple[str, ...]:
    notes = generator.summary().splitlines()
    if chosen.fitted is not generator._fitted:
        notes.insert(
            0,
            f"The model was made fair with a generator like {generator.method_}, which would find "
            f"no effect by construction. The figures come from another: {chosen.method}.",
        )
    if not chosen.fits and chosen.check is not generator.check_:
        notes.insert(0, f"The {chosen.method} generator does not fit these rows: {chosen.check}.")
    for label, count in sizes[sizes < _FEW_ROWS].items():
        notes.append(f"The group {label!r} has only {count} rows, so its figures are rough.")
    if sampled < (total := sizes.sum()):
        notes.append(
            f"The effect, overall and by group, is measured on all {total:,} rows, and the other "
            f"figures on a random {sampled:,}."
        )
    return tuple(notes)
