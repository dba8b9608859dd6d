"""All that an audit measured, and the report on each output that follows from it."""

import dataclasses
import functools
from typing import Any

import numpy as np
import pandas as pd

from cfjax.fairness import examples
from cfjax.fairness.auditing import rates
from cfjax.fairness.auditing.effect import Effect
from cfjax.fairness.auditing.explanation import Explainer
from cfjax.fairness.auditing.measures import Population
from cfjax.fairness.auditing.recorded import StandIn
from cfjax.fairness.auditing.report import Report
from cfjax.fairness.auditing.sensitivity import Candidate
from cfjax.fairness.auditing.subject import Subject, are_bits
from cfjax.fairness.auditing.uncertainty import FEW_ROWS
from cfjax.generators.tabular.estimator import CounterfactualGenerator

_SHOWN_ROWS = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class Findings:
    """Lists have an entry for each output, and groups go by their indices."""

    subject: Subject
    population: Population
    truths: list[np.ndarray] | None
    generator: CounterfactualGenerator
    chosen: Candidate
    reference: int
    is_named: bool
    effect: Effect
    by_column: list[pd.DataFrame]
    by_generator: list[pd.DataFrame]
    by_reading: list[pd.DataFrame] | None
    permuted: np.ndarray
    changes: pd.DataFrame
    left_out: list[tuple[str, ...]]
    decompositions: list[pd.DataFrame]
    trade_offs: list[pd.DataFrame] | None
    remarks: tuple[str, ...]

    def report(self, k: int, record: dict[str, Any]) -> Report:
        """The report on one output."""
        subject, effect, part = self.subject, self.effect, self.subject.parts[k]
        (total, interval), each = effect.answer(k), self._by_row(k)
        refuted = effect.is_refuted(k)
        (metrics, base), (by_group, by_pair) = self._group_metrics(k), self._by_groups(k)
        decision, own = subject.decided.get(k), effect.each.own
        classes = np.arange(part.size) if part.classes is None else part.classes
        error, error_kind = self._error(k, self.truths[k]) if self.truths else (None, None)
        return Report(
            total_effect=total,
            total_effect_interval=interval,
            direct_effect=float(self.population.mean(subject.total(effect.each.direct))[k]),
            lower_bound=effect.least(k),
            refuted=refuted,
            left_out=self.left_out[k],
            permuted_effect=float(self.permuted[:, k].mean()),
            permuted_spread=float(self.permuted[:, k].std(ddof=1)),
            effect_range=_range(self.by_generator[k], interval),
            **self._flips(k, refuted),
            threshold=decision and decision.threshold,
            positive=decision and decision.label,
            reference=self._labels[self.reference],
            impact_reference=None if base is None else self._labels[base],
            error=error,
            error_kind=error_kind,
            fidelity=subject.fidelity if isinstance(subject, StandIn) else None,
            group_metrics=self._labelled(metrics),
            decomposition=self._labelled(self.decompositions[k]),
            by_group=self._labelled(by_group),
            by_pair=by_pair,
            by_generator=self.by_generator[k],
            by_reading=None if self.by_reading is None else self.by_reading[k],
            on_pairs=effect.grade.table(k) if effect.grade else None,
            by_column=self.by_column[k],
            changes=self.changes,
            top_rows=_top(each),
            trade_off=None if self.trade_offs is None else self.trade_offs[k],
            row_effects=each["effect"],
            output=part.name if len(subject.base.parts) > 1 else None,
            generator=self.generator,
            notes=self._notes,
            record=record,
            _classes=[] if part.is_number else classes.tolist(),
            _corrected=bool(effect.grade and effect.grade.corrects(k)),
            _has_bound=effect.bound is not None,
            _spread=float(self.population.mean(subject.distance(own - own.mean(axis=0)))[k]),
            _weights=self.population.weights,
            _explainer=Explainer(subject, self.chosen.fitted, self.population, self.reference, k),
        )

    @functools.cached_property
    def _labels(self) -> pd.Index:
        labels = self.chosen.fitted.schema.groups.labels
        return pd.Index(labels, object, name="group", tupleize_cols=False)

    @functools.cached_property
    def _sizes(self) -> np.ndarray:
        return np.bincount(self.population.table.rows.a)

    def _labelled(self, table: pd.DataFrame) -> pd.DataFrame:
        order = [g for g in self.chosen.fitted.schema.groups.order if g in table.index]
        return table.loc[order].set_axis(self._labels[order].infer_objects())

    def _by_row(self, k: int) -> pd.DataFrame:
        subject, each, table = self.subject, self.effect.each, self.population.table
        columns = {
            "group": self._labels[table.rows.a].infer_objects(),
            "prediction": subject.shown(each.own, k),
            "counterfactual": subject.shown(each.own + each.change, k),
            "effect": subject.total(each.size)[:, k],
        }
        return pd.DataFrame(columns).set_axis(table.frame.index)

    def _flips(self, k: int, refuted: bool) -> dict[str, Any]:
        """The share of decisions that differ. A wrong generator leaves only the bound."""
        names = "flip_rate", "flip_rate_interval", "gain_rate", "loss_rate", "permuted_flip_rate"
        if (flips := self.subject.flips(k)) is None:
            return dict.fromkeys(names)
        effect = self.effect
        if refuted or effect.is_refuted(flips):
            least = effect.least(flips)
            return dict.fromkeys(names) | {"flip_rate": least, "flip_rate_interval": (least, 1.0)}
        rate, (low, high) = effect.answer(flips)
        each = self._ways(flips, effect.each.change, effect.each.size)
        ways = np.array([*map(self.population.mean, each)])
        if effect.grade and effect.grade.corrects(flips):
            missed = self._ways(flips, *effect.grade.missed[:, None])
            ways = np.maximum(ways + np.ravel(missed), 0)
        figures = (
            rate,
            (low, min(high, 1.0)),
            *map(float, ways),
            float(self.permuted[:, flips].mean()),
        )
        return dict(zip(names, figures, strict=True))

    def _ways(self, flips: int, change: np.ndarray, size: np.ndarray) -> list[np.ndarray]:
        """The chances of gaining the positive decision, and of losing it."""
        return [self.subject.shown(size + sign * change, flips) / 2 for sign in (1, -1)]

    def _by_groups(self, k: int) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The figures for each group's rows, and for those in each other group."""
        effect, count, population = self.effect, len(self._sizes), self.population

        def both(by_row: np.ndarray, by_pair: np.ndarray) -> np.ndarray:
            return np.r_[
                population.by_group(by_row), effect.pairs.by_pair(by_pair[:, None])[0].ravel()
            ]

        table = effect.intervals[k][1:].reset_index(drop=True)
        table.insert(0, "rows", np.r_[self._sizes, self._sizes.repeat(count)])
        table["mean_change"] = both(
            *(self.subject.shown(x, k) for x in (effect.each.change, effect.changes))
        )
        if (flips := self.subject.flips(k)) is not None:
            table[["flip_rate", "flip_low", "flip_high"]] = effect.intervals[flips][1:].to_numpy()
            by_row = self._ways(flips, effect.each.change, effect.each.size)
            by_pair = self._ways(flips, effect.changes, abs(effect.changes))
            table["gain_rate"], table["loss_rate"] = map(both, by_row, by_pair)
        order = self.chosen.fitted.schema.groups.order
        group, to = np.array([(g, h) for g in order for h in order if g != h]).T
        # With one other group, the figures from all the rows are those of the pairs.
        whole = (population.others[group, to] == 1).all()
        by_pair = table.iloc[group if whole else count * (1 + group) + to]
        index = pd.MultiIndex.from_arrays(
            [self._labels[group], self._labels[to]], names=["group", "to"]
        )
        return table[:count], by_pair.set_axis(index)

    def _group_metrics(self, k: int) -> tuple[pd.DataFrame, int | None]:
        subject, selected, should = self.subject, None, None
        observed = subject.observed(self.effect.each.own)
        if (flips := subject.flips(k)) is not None:
            selected = subject.shown(observed, flips) == 1
            should = subject.decided[k].should_select(self.truths[k]) if self.truths else None
        base = self.reference if self.is_named and flips is not None else None
        a, weights = self.population.table.rows.a, self.population.weights
        return rates.group_metrics(a, weights, subject.shown(observed, k), selected, should, base)

    def _error(self, k: int, truth: np.ndarray) -> tuple[float, str]:
        """The share of wrong decisions if the truth is a decision, and otherwise the RMSE."""
        subject = self.subject
        observed = subject.split(subject.observed(self.effect.each.own))
        found, kind, flips = observed[k][:, 0], "RMSE", subject.flips(k)
        if flips is not None and (truth.dtype != float or are_bits(truth)):
            found = subject.decided[k].labels[observed[flips].argmax(axis=1)]
            truth, kind = truth.astype(object), "misclassified"
        return float(examples.error(found, truth, self.population.weights)[0]), kind

    @functools.cached_property
    def _notes(self) -> tuple[str, ...]:
        generator = self.generator
        chosen = self.chosen
        notes = [*self.remarks, *generator.summary().splitlines()]
        if chosen.fitted is not generator._fitted:
            notes.insert(
                0,
                f"The model was made fair with a generator like {generator.method_}, which would "
                f"find no effect by construction. The figures come from another: {chosen.method}.",
            )
        if not chosen.fits and chosen.check is not generator.check_:
            notes.insert(
                0, f"The {chosen.method} generator does not fit these rows: {chosen.check}."
            )
        for label, count in zip(self._labels, self._sizes, strict=True):
            if count < FEW_ROWS:
                notes.append(
                    f"The group {label!r} has only {count} rows, so its figures are rough."
                )
        if (sampled := len(self.effect.sample.positions)) < (total := self._sizes.sum()):
            notes.append(
                f"The figures overall and by group are measured on all {total:,} rows, and those "
                f"by generator, by column and for a repair on a random {sampled:,}."
            )
        return tuple(notes)


def _top(each: pd.DataFrame) -> pd.DataFrame:
    """The rows that change most. A row that is repeated stands once."""
    top = each.sort_values("effect", ascending=False, kind="stable").head(100 * _SHOWN_ROWS)
    return top[~top["prediction"].reset_index(allow_duplicates=True).duplicated().to_numpy()].head(
        _SHOWN_ROWS
    )


def _range(comparison: pd.DataFrame, interval: tuple[float, float]) -> tuple[float, float]:
    if (comparison["used"] & comparison["refuted"]).any():
        return interval
    counted = comparison["fits"] | comparison["used"] | (not comparison["fits"].any())
    effects = comparison["effect"][counted & ~comparison["refuted"]]
    return float(effects.min()), float(effects.max())
