"""From the arguments of `audit` to what it measures: rows, a generator, and a model to ask."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import clone

from cfjax.fairness import examples
from cfjax.fairness.auditing import recorded, sensitivity, truth
from cfjax.fairness.auditing.budget import Ration
from cfjax.fairness.auditing.measures import Population
from cfjax.fairness.auditing.recorded import StandIn
from cfjax.fairness.auditing.resuming import Meters
from cfjax.fairness.auditing.subject import Subject
from cfjax.fairness.base import GeneratorLike, as_generator
from cfjax.fairness.decisions import UserModel
from cfjax.fairness.models import Outputs
from cfjax.fairness.worlds import Table
from cfjax.generators.tabular import labels, pairs
from cfjax.generators.tabular.estimator import CounterfactualGenerator, seed_of
from cfjax.generators.tabular.fitted import Fitted, digest
from cfjax.generators.tabular.pairs import Twins
from cfjax.generators.tabular.settings import Names
from cfjax.tables import frames
from cfjax.tables.frames import TableLike
from cfjax.tables.metered import Metered, check_count
from cfjax.tables.schema import names_of


class Case(NamedTuple):
    """What an audit measures.

    Attributes:
        seed: Fixes its draws.
        subject: The model.
        population: The audited rows.
        truths: Each output's true labels for them.
        total: How many rows there were before a budget left any out.
        generator: It `came_fitted` if it may have been fitted to other rows than just these.
        rechecks: Whether these rows can check it. An embedding's own would seem to refute it.
        reference: The index of the group that was named.
        twins: Pairs in a random order, which the generator `graded` has not seen.
        meter: The model's, if it has one.
        given: The data that the record has hashes of.
    """

    seed: int
    subject: Subject
    population: Population
    truths: list[np.ndarray] | None
    total: int
    generator: CounterfactualGenerator
    came_fitted: bool
    rechecks: bool
    reference: int | None
    twins: Twins | None
    graded: Fitted
    meter: Metered | None
    given: dict[str, Any]

    @property
    def calls_left(self) -> float:
        """How many more rows the model may be asked about."""
        return np.inf if self.meter is None else self.meter.left


class _Rows(NamedTuple):
    """The rows that count, with the attribute; and their labels and weights, if they have any."""

    frame: pd.DataFrame
    y: np.ndarray | None
    weights: np.ndarray | None

    def take(self, positions: np.ndarray, weights: np.ndarray | None) -> "_Rows":
        return _Rows(
            self.frame.iloc[positions], None if self.y is None else self.y[positions], weights
        )


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `audit`."""

    model: UserModel
    X: TableLike
    y: object
    sensitive: Names
    groups: object
    generator: GeneratorLike
    pairs: TableLike | None
    sample_weight: object
    threshold: Any
    positive: object
    reference: object
    max_calls: Any
    random_state: Any

    @contextlib.contextmanager
    def case(self, meters: Meters) -> Iterator[Case]:
        """Checks them, and fits the generator. The limit on calls holds within the block."""
        check_count("max_calls", self.max_calls)
        generator = as_generator(self.generator, self.sensitive, self.random_state)
        if generator.edit is not None and not hasattr(generator, "method_"):
            generator.set_params(edit=meters.of(generator.edit))
        is_slow = self.max_calls or generator.edit is not None or isinstance(self.model, Metered)
        if recorded.is_recorded(self.model) or not is_slow:
            yield self._case(generator, None)
            return
        meter = meters.of(self.model)
        own_limit = meter.max_calls
        # By the whole limit, so that a second try asks about the same rows.
        calls = min(filter(None, [own_limit, self.max_calls]), default=None)
        if self.max_calls:
            meter.max_calls = meter.calls + int(min(self.max_calls, meter.left))
        try:
            yield dataclasses.replace(self, max_calls=calls)._case(generator, meter)
        finally:
            meter.max_calls = own_limit

    def _case(self, generator: CounterfactualGenerator, meter: Metered | None) -> Case:
        seed, came_fitted = seed_of(self.random_state), hasattr(generator, "method_")
        rows, twins, records, given = self._read(generator)
        is_rationed = meter is not None and meter.max_calls is not None
        if not is_rationed:  # so that a fault in the model shows before the generator is fitted
            subject, truths = self._subject(
                records or Outputs.of(meter or self.model, self.X), rows
            )

        generator, graded, twins = self._fit(generator, rows, twins, seed)
        fitted = generator._fitted
        if (
            fitted.schema.groups.bands
            and fitted.learns_from(rows.y)
            and sensitivity.inside(self.model)
        ):
            # A model that was made fair between some bands would look fair by those very ones.
            generator, came_fitted = generator._rebanded(*rows, 3), False
            graded = fitted = generator._fitted
        table = Table.read(fitted, rows.frame)
        reference, total, sample = self._reference(fitted, table), len(rows.frame), None
        is_own = fitted.embedding and digest(table.rows) == generator._digest

        if meter and is_rationed:
            positions, weights, sample = self._ration(seed, meter, fitted, table, bool(twins))
            weights = weights if rows.weights is None else weights * rows.weights[positions]
            rows, table = rows.take(positions, weights), table.take(positions)
            subject, truths = self._subject(self._on_few(meter, rows.frame), rows)
        population = Population.of(fitted, table, rows.weights, rows.y)._replace(ration=sample)
        generator._warn_if_far(table.rows)
        subject = subject.focused(rows.frame, table.rows.a) if self.positive is None else subject
        return Case(
            seed=seed,
            subject=StandIn.learn(seed, subject, fitted, population) if records else subject,
            population=population,
            truths=truths,
            total=total,
            generator=generator,
            came_fitted=came_fitted or len(rows.frame) < total,
            rechecks=came_fitted and not is_own,
            reference=reference,
            twins=twins,
            graded=graded,
            meter=meter,
            given=given,
        )

    def _read(
        self, generator: CounterfactualGenerator
    ) -> tuple[_Rows, Twins | None, Outputs | None, dict[str, Any]]:
        """The rows, any twins, any recorded decisions as a model, and all that was given."""
        frame, names, records = frames.as_pandas(self.X), self._names(generator), None
        if hasattr(generator, "method_"):
            frame = generator._with_groups(frame, self.groups)
        else:
            frame = frames.with_groups(frame, self.groups, names)
        y = None if self.y is None else frames.align(self.X, self.y)
        weights = examples.weights_of(self.X, self.sample_weight)
        given, counted = (
            {"X": frame, "y": y, "sample_weight": weights},
            examples.counted(weights, len(frame)),
        )
        if recorded.is_recorded(self.model):
            given["decisions"] = frames.align(self.X, self.model, "the recorded decisions")
            records = recorded.outputs(given["decisions"][counted[0]])
            frame = recorded.without_records(frame, self.model, given["decisions"], names)
        twins = None if self.pairs is None else Twins.match(frame, self.pairs, names)
        rows = _Rows(frame, y, None)
        rows = rows if weights is None else rows.take(*counted)
        return rows, twins, records, given | {"pairs": twins and twins.other}

    def _on_few(self, meter: Metered, frame: pd.DataFrame) -> Outputs:
        """The model's decision rule is seen on the real rows, so it need not decide again."""
        columns = frames.as_pandas(self.X).columns
        inputs = frames.like(frame.iloc[:, : len(columns)].set_axis(columns, axis=1), self.X)
        return dataclasses.replace(Outputs.of(meter, inputs), decides=False)

    def _names(self, generator: CounterfactualGenerator) -> list[str]:
        if hasattr(generator, "method_"):
            return list(generator._fitted.schema.groups.names)
        own = names_of(generator.sensitive)
        return own or ([] if self.groups is None else frames.group_names(self.groups))

    def _subject(self, outputs: Outputs, rows: _Rows) -> tuple[Subject, list[np.ndarray] | None]:
        truths = None if rows.y is None else examples.truths(outputs, rows.y, self.positive)
        return Subject.on(outputs, rows.frame, truths, self.threshold, self.positive), truths

    def _fit(
        self, generator: CounterfactualGenerator, rows: _Rows, twins: Twins | None, seed: int
    ) -> tuple[CounterfactualGenerator, Fitted, Twins | None]:
        """The fitted generator; and for a grade, one like it and pairs that this has not seen."""

        def fit(
            generator: CounterfactualGenerator, taught: Twins | None
        ) -> CounterfactualGenerator:
            X, groups = rows.frame, None
            if self.groups is not None:
                count = len(self._names(generator))
                X, groups = X.iloc[:, :-count], X.iloc[:, -count:]
            X = X if generator.edit is None else frames.like(X, self.X)
            with warnings.catch_warnings():  # the report shows both readings
                warnings.filterwarnings("ignore", labels.TOOK[labels.AFFECTED])
                return generator.fit(X, rows.y, rows.weights, groups=groups, pairs=taught)

        if twins:
            twins = twins.take(np.random.default_rng(seed).permutation(len(twins.own)))
        if not hasattr(generator, "method_"):
            taught, twins = truth.halves(twins) if twins and generator._is_free else (None, twins)
            generator = fit(generator, taught)
        if not twins:
            return generator, generator._fitted, None
        keys = twins.read(generator._fitted.schema).keys
        unseen = np.flatnonzero(~np.isin(keys, np.array(generator._pair_keys, np.uint64)))
        if len(unseen) >= pairs.FEWEST:
            return generator, generator._fitted, twins.take(unseen)
        taught, twins = truth.halves(twins)
        other = clone(generator).set_params(sensitive=self._names(generator))
        other.set_params(label_unaffected=bool(other.label_unaffected and rows.y is not None))
        return generator, fit(other, taught)._fitted, twins

    def _ration(
        self, seed: int, meter: Metered, fitted: Fitted, table: Table, has_pairs: bool
    ) -> Ration:
        known = map(str, getattr(meter, "feature_names_in_", frames.as_pandas(self.X).columns))
        unread = set(known) <= set(map(str, table.frame.columns)) - set(fitted.schema.groups.names)
        asks = 1 + (hasattr(meter, "predict_proba"))
        return Ration.plan(
            seed,
            self.max_calls,
            fitted,
            table.rows.a,
            asks=asks,
            is_aware=not unread,
            has_pairs=has_pairs,
        )

    def _reference(self, fitted: Fitted, table: Table) -> int | None:
        """The index of the group that is named, once every group is known to have rows."""
        groups, counts = (
            fitted.schema.groups,
            np.bincount(table.rows.a, minlength=fitted.num_groups),
        )
        if counts.min() < 2:
            label = groups.labels[counts.argmin()]
            raise ValueError(
                f"an audit needs 2 rows of every group, but {label!r} has {counts.min()}"
            )
        if self.reference is None:
            return None
        try:
            return groups.named(self.reference)
        except ValueError as error:
            raise ValueError(f"reference must name a group: {error}") from None
