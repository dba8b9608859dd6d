"""`audit`: from a model and a table to a report."""

import numpy as np
import pandas as pd
from scipy import stats
from tqdm.auto import tqdm

from cfjax.fairness import models
from cfjax.fairness.auditing import measures, rivals, uncertainty
from cfjax.fairness.auditing.measures import Sample
from cfjax.fairness.auditing.report import Report
from cfjax.fairness.auditing.rivals import Candidate
from cfjax.fairness.estimators import PCF, fitted_generator
from cfjax.fairness.models import Outputs, UserModel
from cfjax.fairness.worlds import Table
from cfjax.generators.tabular import check, estimator
from cfjax.generators.tabular.estimator import CounterfactualGenerator, Names, RandomState
from cfjax.generators.tabular.fitted import Fitted
from cfjax.scm import SCM
from cfjax.tables.schema import Rows, by_name

_FEW_ROWS, _SHOWN_ROWS, _SHOWN_COLUMNS = 30, 10, 3


def audit(
    model: UserModel,
    X: pd.DataFrame,
    y: object = None,
    *,
    sensitive: Names = None,
    generator: CounterfactualGenerator | SCM | None = None,
    random_state: RandomState = 0,
    progress: bool = False,
) -> Report:
    """Measures how much a trained model's predictions owe to a sensitive attribute.

    The total effect (TE) is the mean, over rows and each row's other groups, of how far the
    prediction moves. A classifier's probabilities are compared. It rests on the assumptions of
    `CounterfactualGenerator`.

    Args:
        model: A trained estimator, or a function from a DataFrame to predictions.
        X: Rows that include the sensitive column.
        y: Their labels. With them, the report shows what PCF would cost in error.
        sensitive: The sensitive column's name, or several. A `generator` brings its own.
        generator: Used as it is if fitted, and otherwise cloned and fitted. Give one to state an
            order, a graph, or unaffected or allowed columns. An SCM will also serve.
        random_state: Fixes every random choice.
        progress: Shows a progress bar.
    """
    outputs = Outputs.of(model, X)
    probe = outputs(X.iloc[:1000])
    if probe.ndim == 2 and not models.are_probabilities(probe):
        raise ValueError("the model gives several outputs that are not probabilities; audit each")
    truth = None if y is None else _truth(outputs, probe, models.align(X, y))
    seed = estimator.seed_of(random_state)
    rng = np.random.default_rng(seed)

    with tqdm(total=5, desc="Fitting the generator", disable=not progress, unit="step") as bar:

        def begin(step: str) -> None:
            bar.update()
            bar.set_description(step)

        came_fitted = hasattr(generator, "method_")
        generator = fitted_generator(generator, sensitive, X, random_state=random_state)
        table = Table.read(generator._fitted, X)
        counts = _group_sizes(generator._fitted, table.rows)
        rows = estimator.sample_to_fit(seed, generator._fitted.schema, table.rows)

        begin("Fitting other generators")
        candidates = rivals.candidates(generator, rows, seed + 1)
        if came_fitted:
            candidates[0] = candidates[0]._replace(
                check=check.recheck(generator._fitted, rows, seed)
            )
        spent = {Candidate.of(inner).family for inner in rivals.inside(model)}
        chosen = (
            candidates[0]
            if candidates[0].family not in spent
            else rivals.graders(candidates, spent)[0]
        )
        fitted = chosen.fitted

        begin("Measuring the effect")
        own, elsewhere, effects = measures.row_effects(rng, outputs, fitted, table)
        sample = Sample.draw(rng, fitted, table, seed)
        columns = sample.by_column(outputs, fitted)
        comparison = _compare(sample, outputs, candidates, spent, chosen, effects)

        begin("Refitting, for the intervals")
        # A generator that was fitted to other rows is as uncertain as their number makes it.
        scale = (len(rows.a) / generator._rows[0]) ** 0.5 if chosen is candidates[0] else 1.0
        intervals = uncertainty.intervals(
            effects, table.rows.a, scale * uncertainty.refits(rng, sample, outputs, fitted, rows)
        )
        permuted = uncertainty.permuted(rng, sample, outputs, fitted, rows)

        begin("Trading error for fairness")
        trade_off = None
        if truth is not None and fitted.moves:
            own_pcf = isinstance(model, PCF)
            repair = Candidate.of(model.generator_ if own_pcf else generator)
            graders = {
                c.method: c.fitted for c in rivals.graders(candidates, spent | {repair.family})
            }
            trade_off = sample.trade_off(
                model._outputs if own_pcf else outputs, repair.fitted, graders, truth
            )
        begin("Done")

    labels = pd.Index(fitted.schema.groups.labels, name="group", tupleize_cols=False)
    each = pd.DataFrame(
        {
            "group": labels[table.rows.a],
            "prediction": _one_number(own, own),
            "counterfactual": _one_number(own, elsewhere),
            "effect": effects,
        }
    )
    top = np.argsort(-effects, kind="stable")[:_SHOWN_ROWS]
    by_group = intervals[1:].set_axis(labels)
    by_group.insert(0, "rows", counts)
    if own.ndim == 1 or own.shape[1] == 2:
        changes = each["counterfactual"] - each["prediction"]
        by_group["mean_change"] = np.bincount(table.rows.a, changes) / counts
    counted = comparison["fits"] | comparison["used"] | (not comparison["fits"].any())
    fitting = comparison["effect"][counted]
    return Report(
        total_effect=float(effects.mean()),
        total_effect_interval=(float(intervals["low"][0]), float(intervals["high"][0])),
        permuted_effect=float(np.mean(permuted)),
        permuted_spread=float(np.std(permuted, ddof=1)),
        effect_range=(float(fitting.min()), float(fitting.max())),
        by_group=by_group.sort_index(key=lambda index: index.map(str)),
        by_generator=comparison,
        by_column=columns,
        top_rows=each.iloc[top].set_axis(X.index[top]),
        trade_off=trade_off,
        row_effects=pd.Series(effects, X.index, name="effect"),
        generator=generator,
        notes=_notes(generator, chosen, by_group, len(sample.positions)),
        _cells=_cells(X.iloc[top], columns.index.drop(fitted.schema.groups.title)),
        _left_out=_left_out(fitted, table),
        _classes=_classes(outputs, own),
        _spread=float(measures.distance(own - own.mean(axis=0)).mean()),
    )


def _truth(model: Outputs, probe: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The labels as numbers, or as places among the classes."""
    if y.ndim != 1:
        raise ValueError(f"y must be one label for each row; got shape {y.shape}")
    if probe.ndim == 1:
        numbers = pd.to_numeric(y, errors="coerce").astype(float)
        if not np.isfinite(numbers).all():
            raise ValueError(
                f"the model gives numbers, but y holds {y[~np.isfinite(numbers)].tolist()[0]!r}"
            )
        return numbers
    classes = np.unique(y) if model.classes is None else model.classes
    if len(classes) != probe.shape[1]:
        raise ValueError(
            f"the model gives {probe.shape[1]} probabilities, but y has {len(classes)} labels"
        )
    matches = y.astype(object)[:, None] == classes.astype(object)
    if not matches.any(axis=1).all():
        raise ValueError(
            f"y holds {y[~matches.any(axis=1)].tolist()[0]!r}, but the model's classes are "
            f"{classes.tolist()}"
        )
    return matches.argmax(axis=1)


def _classes(model: Outputs, predictions: np.ndarray) -> list:
    if predictions.ndim == 1:
        return []
    return list(range(predictions.shape[1])) if model.classes is None else model.classes.tolist()


def _one_number(own: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """The prediction; or the probability of the second of two classes, or of the likeliest."""
    if own.ndim == 1:
        return predictions
    return predictions[np.arange(len(own)), 1 if own.shape[1] == 2 else own.argmax(axis=1)]


def _cells(rows: pd.DataFrame, names: pd.Index) -> pd.DataFrame:
    columns = by_name(rows)
    return pd.DataFrame({name: columns[name].to_numpy() for name in names[:_SHOWN_COLUMNS]})


def _group_sizes(fitted: Fitted, rows: Rows) -> np.ndarray:
    counts = np.bincount(rows.a, minlength=fitted.num_groups)
    if counts.min() < 2:
        label = fitted.schema.groups.labels[counts.argmin()]
        raise ValueError(f"an audit needs 2 rows of every group, but {label!r} has {counts.min()}")
    return counts


def _compare(
    sample: Sample,
    model: Outputs,
    candidates: list[Candidate],
    spent: set[str],
    chosen: Candidate,
    effects: np.ndarray,
) -> pd.DataFrame:
    records = {}
    for candidate in candidates:
        if candidate is chosen:
            effect = effects.mean(), stats.sem(effects)
        elif candidate.family not in spent:
            effect = sample.mean(sample.effects(model, candidate.fitted))
        else:
            continue
        auc = candidate.check.auc if candidate.check else pd.NA
        records[candidate.method] = (*effect, auc, candidate.fits, candidate is chosen)
    columns = ["effect", "stderr", "auc", "fits", "used"]
    frame = pd.DataFrame(records.values(), pd.Index(records, name="generator"), columns)
    return frame.astype({"auc": "Float64"})


def _left_out(fitted: Fitted, table: Table) -> tuple[str, ...]:
    """What differs between the groups, or may, and is not moved by the generator."""
    found = [f"the column {name!r}, as {why}" for name, why in fitted.schema.unmodelled.items()]
    for field, gaps in zip(fitted.schema.fields, np.isnan(table.rows.numbers).T, strict=True):
        if field.affected and 0 < gaps.mean() < 1:
            counts = stats.contingency.crosstab(table.rows.a, gaps).count
            if stats.chi2_contingency(counts).pvalue < 1e-3:
                found.append(f"whether {field.name!r} is missing, which differs between the groups")
    return tuple(found)


def _notes(
    generator: CounterfactualGenerator,
    chosen: Candidate,
    by_group: pd.DataFrame,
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
    for label, count in by_group["rows"][by_group["rows"] < _FEW_ROWS].items():
        notes.append(f"The group {label!r} has only {count} rows, so its figures are rough.")
    if sampled < (total := by_group["rows"].sum()):
        notes.append(
            f"The effect, overall and by group, is measured on all {total:,} rows, and the other "
            f"figures on a random {sampled:,}."
        )
    return tuple(notes)
