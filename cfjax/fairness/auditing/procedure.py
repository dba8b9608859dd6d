"""`audit`: from a model and a table to a report."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats
from tqdm.auto import tqdm

from cfjax.fairness import models
from cfjax.fairness.auditing import measures, rivals
from cfjax.fairness.auditing.measures import Sample
from cfjax.fairness.auditing.report import Report
from cfjax.fairness.estimators import PCF, fitted_generator
from cfjax.fairness.models import Outputs, UserModel
from cfjax.fairness.worlds import Table
from cfjax.generators.tabular import check, estimator
from cfjax.generators.tabular.estimator import CounterfactualGenerator, Names, RandomState
from cfjax.generators.tabular.fitted import Fitted
from cfjax.generators.tabular.rows import resample, stratified
from cfjax.tables.schema import Rows, by_name

_REFITS, _PERMUTATIONS = (30, 5), (10, 3)  # for a fit in closed form, and for a trained one
_FEW_ROWS, _SHOWN_ROWS, _SHOWN_COLUMNS = 30, 10, 3


class _Candidate(NamedTuple):
    method: str
    fitted: Fitted
    check: check.Check | None

    @classmethod
    def of(cls, generator: CounterfactualGenerator) -> "_Candidate":
        return cls(generator.method_, generator._fitted, generator.check_)

    @property
    def family(self) -> str:
        return rivals.family(self.method, self.fitted)

    @property
    def fits(self) -> bool:
        return self.check is None or self.check.passed


def audit(
    model: UserModel,
    X: pd.DataFrame,
    y: object = None,
    *,
    sensitive: Names = None,
    generator: CounterfactualGenerator | None = None,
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
            order or unaffected columns.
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
        candidates = _candidates(generator, rows, seed + 1)
        if came_fitted and generator._fitted.stages:
            candidates[0] = candidates[0]._replace(
                check=check.recheck(generator._fitted, rows, seed)
            )
        spent = {_Candidate.of(inner).family for inner in rivals.inside(model)}
        usable = _graders(candidates, spent)
        chosen = candidates[0] if candidates[0].family not in spent else usable[0]
        fitted = chosen.fitted

        begin("Measuring the effect")
        others = fitted.num_groups - 1
        rounds = min(8, others * -(-(4 if fitted.draws > 1 and len(X) <= 50_000 else 1) // others))
        own, elsewhere, effects = measures.row_effects(rng, outputs, fitted, table, rounds)
        positions = stratified(
            rng, table.rows.a, np.clip(150_000 // (fitted.draws * others), 1000, 10_000)
        )
        part = table.take(positions)
        weights = (counts / np.bincount(part.rows.a))[part.rows.a] / len(X)
        sample = Sample(
            part, weights, measures.other_groups(rng, part.rows.a, others + 1, 1)[0], seed
        )
        columns = sample.by_column(outputs, fitted)
        comparison = _compare(sample, outputs, candidates, spent, chosen, effects)

        begin("Refitting, for the intervals")
        # A generator that was fitted to other rows is as uncertain as their number makes it.
        scale = (len(rows.a) / generator._rows[0]) ** 0.5 if chosen is candidates[0] else 1.0
        intervals = _intervals(
            effects, table.rows.a, scale * _refits(rng, sample, outputs, fitted, rows)
        )
        permuted = [
            _permuted(rng, sample, outputs, fitted, rows)
            for _ in range(_PERMUTATIONS[_is_trained(fitted)])
        ]

        begin("Trading error for fairness")
        trade_off = None
        if truth is not None and fitted.stages:
            base, repair = (
                (model._outputs, model.generator_)
                if isinstance(model, PCF)
                else (outputs, generator)
            )
            graders = {
                c.method: c.fitted
                for c in _graders(candidates, spent | {_Candidate.of(repair).family})
            }
            trade_off = sample.trade_off(base, repair._fitted, graders, truth[positions])
        begin("Done")

    labels = pd.Index(fitted.schema.groups.labels, name="group", tupleize_cols=False)
    by_group = intervals[1:].set_axis(labels)
    by_group.insert(0, "rows", counts)
    shown, shown_elsewhere = _one_number(own, own), _one_number(own, elsewhere)
    if own.ndim == 1 or own.shape[1] == 2:
        by_group["mean_change"] = np.bincount(table.rows.a, shown_elsewhere - shown) / counts
    top = np.argsort(-effects, kind="stable")[:_SHOWN_ROWS]
    changes = pd.DataFrame(
        {
            "group": labels[table.rows.a[top]],
            "prediction": shown[top],
            "counterfactual": shown_elsewhere[top],
            "effect": effects[top],
        }
    ).set_axis(X.index[top])
    cells = by_name(X.iloc[top])
    carriers = [
        name for name in columns.index if name in cells and name not in fitted.schema.groups.names
    ]
    fitting = comparison["effect"][
        comparison["fits"] | comparison["used"] | (not comparison["fits"].any())
    ]
    return Report(
        total_effect=float(effects.mean()),
        total_effect_interval=(float(intervals["low"][0]), float(intervals["high"][0])),
        permuted_effect=float(np.mean(permuted)),
        permuted_spread=float(np.std(permuted, ddof=1)),
        effect_range=(float(fitting.min()), float(fitting.max())),
        by_group=by_group.sort_index(key=lambda index: index.map(str)),
        by_generator=comparison,
        by_column=columns,
        top_rows=changes,
        trade_off=trade_off,
        row_effects=pd.Series(effects, X.index, name="effect"),
        generator=generator,
        notes=_notes(generator, chosen, by_group, len(positions)),
        _cells=pd.DataFrame({name: cells[name].to_numpy() for name in carriers[:_SHOWN_COLUMNS]}),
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


def _group_sizes(fitted: Fitted, rows: Rows) -> np.ndarray:
    counts = np.bincount(rows.a, minlength=fitted.num_groups)
    if counts.min() < 2:
        label = fitted.schema.groups.labels[counts.argmin()]
        raise ValueError(f"an audit needs 2 rows of every group, but {label!r} has {counts.min()}")
    return counts


def _candidates(generator: CounterfactualGenerator, rows: Rows, seed: int) -> list[_Candidate]:
    found = [_Candidate.of(generator)]
    for plan in rivals.plans(generator._fitted, rows, seed):
        if plan.method != generator.method_:
            trial = check.trial(generator._fitted, plan.generators, rows, seed)
            found.append(_Candidate(plan.method, *trial))
    return found


def _graders(candidates: list[_Candidate], spent: set[str]) -> list[_Candidate]:
    """Those that fit and that no repair has used; or failing that, the nearest to fitting."""
    fresh = [c for c in candidates if c.family not in spent] or candidates[-1:]
    return [c for c in fresh if c.fits] or [min(fresh, key=lambda c: c.check.auc if c.check else 0)]


def _compare(
    sample: Sample,
    model: Outputs,
    candidates: list[_Candidate],
    spent: set[str],
    chosen: _Candidate,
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


def _is_trained(fitted: Fitted) -> bool:
    return any(generator.training for generator in fitted.generators)


def _refits(
    rng: np.random.Generator, sample: Sample, model: Outputs, fitted: Fitted, rows: Rows
) -> np.ndarray:
    """The effect overall and in each group, by generators fitted to bootstrap samples."""
    results, a = [], sample.table.rows.a
    for seed in rng.integers(2**30, size=_REFITS[_is_trained(fitted)]):
        refit = fitted.fit(fitted.generators, rows.take(resample(rng, rows.a)), int(seed))
        effects = sample.effects(model, refit)
        results.append([sample.mean(effects)[0], *np.bincount(a, effects) / np.bincount(a)])
    return np.array(results)


def _intervals(effects: np.ndarray, a: np.ndarray, refits: np.ndarray) -> pd.DataFrame:
    """95% intervals, overall and then by group, for the chance in the rows and in the fit."""
    parts = [effects, *(effects[a == group] for group in range(a.max() + 1))]
    means, sizes = np.array([part.mean() for part in parts]), np.array([len(p) for p in parts])
    by_rows = np.array([stats.sem(part) for part in parts]) * stats.t.ppf(0.975, sizes - 1)
    by_fit = refits.std(axis=0, ddof=1) * stats.t.ppf(0.975, len(refits) - 1)
    reach = np.hypot(by_rows, by_fit)
    return pd.DataFrame(
        {"effect": means, "low": np.maximum(means - reach, 0), "high": means + reach}
    )


def _permuted(
    rng: np.random.Generator, sample: Sample, model: Outputs, fitted: Fitted, rows: Rows
) -> float:
    """The effect by the same fit to groups dealt at random. The model still sees the real ones."""
    dealt = check.choose_groups(rng, fitted.weights(rows))
    dealt[rng.permutation(len(dealt))[: 2 * fitted.num_groups]] = (
        np.arange(2 * fitted.num_groups) // 2
    )
    null = fitted.fit(fitted.generators, Rows(rows.numbers, dealt), sample.seed)
    table = sample.table
    moved = table.become(null, Rows(sample.moved(null).rows.numbers, table.rows.a))
    return sample.mean(measures.distance(model(moved.frame) - model(table.frame)))[0]


def _left_out(fitted: Fitted, table: Table) -> tuple[str, ...]:
    """What differs between the groups, or may, and is not moved by the generator."""
    found = [
        f"the column {name!r}, as {why}"
        for name, why in fitted.schema.carried.items()
        if not why.startswith("it is ")
    ]
    for field, gaps in zip(fitted.schema.fields, np.isnan(table.rows.numbers).T, strict=True):
        if field.affected and 0 < gaps.mean() < 1:
            counts = stats.contingency.crosstab(table.rows.a, gaps).count
            if stats.chi2_contingency(counts).pvalue < 1e-3:
                found.append(f"whether {field.name!r} is missing, which differs between the groups")
    return tuple(found)


def _notes(
    generator: CounterfactualGenerator,
    chosen: _Candidate,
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
