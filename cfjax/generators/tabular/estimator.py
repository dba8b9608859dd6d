"""`CounterfactualGenerator`: counterfactual rows for a DataFrame."""

import dataclasses
import functools
import logging
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from cfjax._checks import check_choice
from cfjax.generators.base import Generator
from cfjax.generators.tabular import causal, check, stages, summary
from cfjax.generators.tabular.choice import Plan, Planner
from cfjax.generators.tabular.fitted import Fitted, hashes
from cfjax.generators.tabular.rows import stratified
from cfjax.proxies.graphs import GraphLike, Pairs
from cfjax.scm import SCM, Graph
from cfjax.tables import Layout, frames
from cfjax.tables.frames import TableLike
from cfjax.tables.schema import Rows, Schema, by_name, check_size, distinct_rows, names_of

Names = Hashable | Sequence[Hashable]
RandomState = int | np.random.RandomState | None

_MOST_FITTED_CELLS, _MOST_FITTED_ROWS = 30_000_000, 200_000
_logger = logging.getLogger("cfjax")


class CounterfactualGenerator(BaseEstimator):
    """Learns from a table what each row would have been in another group.

    Assumes that the sensitive attribute is independent of each individual's noise, given the
    `unaffected` columns. Every other association with it counts as its effect. No data can confirm
    a generator: two that fit equally well can disagree about an individual.

    Args:
        sensitive: The sensitive column's name, or a list of several. A continuous one, such as
            age, is cut into bands.
        method: "auto", a method's name, or a function from a `Layout` and the number of groups to
            a `Generator`.
        order: The other columns, causes first, if you know them. It asks for a triangular flow.
        unaffected: The columns that the attribute cannot change. By default, those whose names say
            that they are set at birth, such as age and race. `[]` lets every column change.
        graph, confounded: A causal graph over the columns, as `fit_scm` takes it. The rows then
            come from a fitted SCM, and all that does not descend from the attribute is unaffected.
        scm: An SCM to use as it is, in place of a graph. Its variables are named as the columns.
        allowed: With a graph or an SCM, the columns through which the attribute may rightly act.
            They keep their values, so only the effect along other paths is measured or removed.
        random_state: Fixes the fit, and the draws for discrete columns.
        progress: Shows progress bars.

    Attributes:
        method_: The method that was used.
        reason_: Why, in words.
        check_: How well a classifier tells its rows from real ones, or None below 500 rows.
        scm_: The SCM, if there is a graph or was one.
        groups_: The groups' labels.
        unaffected_: The columns that are held fixed.
        carried_: For each column that is passed through unchanged, why it is not modelled.

    Examples:
        >>> import cfjax, numpy as np, pandas as pd
        >>> X = pd.DataFrame({"group": ["a", "b"] * 50, "score": np.sin(range(100)) + [0, 2] * 50})
        >>> generator = cfjax.CounterfactualGenerator("group", method="shift")
        >>> moved = generator.fit(X).counterfactual(X, to="b")
        >>> (moved["score"] - X["score"]).round().head(2).tolist()
        [2.0, 0.0]

    References:
        Zhou, Bai and Inouye, *Improving Practical Counterfactual Fairness with Limited Causal
        Knowledge*, 2024.

        Zhou, Bai, Kocaoglu and Inouye, *Towards Characterizing Domain Counterfactuals for
        Invertible Latent Causal Models*, 2024.
    """

    _fewer_bands = 0

    def __init__(
        self,
        sensitive: Names,
        *,
        method: str | Callable[[Layout, int], Generator] = "auto",
        order: Sequence[Hashable] | None = None,
        unaffected: Names = None,
        graph: GraphLike | None = None,
        confounded: Pairs = (),
        scm: SCM | None = None,
        allowed: Names = (),
        random_state: RandomState = 0,
        progress: bool = False,
    ) -> None:
        self.sensitive = sensitive
        self.method = method
        self.order = order
        self.unaffected = unaffected
        self.graph = graph
        self.confounded = confounded
        self.scm = scm
        self.allowed = allowed
        self.random_state = random_state
        self.progress = progress

    def fit(self, X: TableLike, y: object = None, sample_weight: object = None) -> Self:
        """Fits to a table that includes the sensitive column and not the label.

        `y` is ignored. A row with a `sample_weight` of 2 counts as two rows.
        """
        X = frames.as_pandas(X)
        if isinstance(sample_weight, pd.Series) and not sample_weight.index.equals(X.index):
            raise ValueError(
                "sample_weight has another index than X. Reindex it, or give an array to go by "
                "position"
            )
        if sample_weight is not None:
            X = X.iloc[frames.repeats(frames.check_weights(sample_weight, len(X)))]
        if not callable(self.method):
            check_choice("method", self.method, ["auto", *stages.METHODS])
        if self.order is not None and self.method not in ("auto", "triangular"):
            raise ValueError(f"order needs method 'auto' or 'triangular'; got {self.method!r}")
        if not (sensitive := list(dict.fromkeys(names_of(self.sensitive)))):
            raise ValueError("sensitive must name at least one column")
        has_graph = self._check_graph_settings()
        columns = by_name(X, order=names_of(self.order), allowed=names_of(self.allowed))
        unaffected = None if self.unaffected is None else names_of(self.unaffected)
        if has_graph:
            schema = Schema.infer(X, sensitive, unaffected or ())
            graph = causal.graph_of(self.scm, self.graph, self.confounded, schema, columns)
            stays = causal.unaffected_by(graph, schema, unaffected or (), names_of(self.allowed))
            schema, graph = causal.schema_for(
                X, sensitive, stays, graph, self.scm is not None, self._fewer_bands
            )
            rows = schema.read(X)
        else:
            check_size(*X.shape)
            distinct = distinct_rows(X)
            schema = Schema.infer(X, sensitive, unaffected, (), distinct, self._fewer_bands)
            graph, rows = None, schema.read(X)
            schema = schema.with_rules(rows.take(distinct), names_of(self.order))
        seed = seed_of(self.random_state)
        sample = sample_to_fit(seed, schema, rows)
        fitted = Fitted.start(seed, schema, sample, np.bincount(rows.a))
        plan, result = Plan("none", (), "no other column can be affected"), None
        if graph is not None:
            fitted, result = self._fit_causal(fitted, sample, graph)
            plan = Plan("graph", (), "a graph was given")
            plan = plan if self.scm is None else Plan("scm", (), "an SCM was given")
        elif fitted.moves:
            plan, fitted, result = self._fit_stages(fitted, sample)

        self._fitted, self._rows = fitted, (len(sample.a), len(X))
        self._repeats = bool(pd.Series(hashes(sample)).duplicated().mean() > 0.2)
        spellings = summary.merged_spellings(schema, X)
        self.method_, self.reason_, self.check_ = plan.method, plan.reason, result
        _logger.info(self.summary())
        for caveat in self._caveats():
            warnings.warn(caveat, stacklevel=2)
        for name, (label, other) in spellings.items():  # not in the summary, which shows no cell
            warnings.warn(
                f"In column {name!r}, labels that differ only in case or spaces are taken as one, "
                f"such as {label!r} and {other!r}.",
                stacklevel=2,
            )
        return self

    def counterfactual(self, X: TableLike, to: object) -> TableLike:
        """What each row would have been in the group `to`, with X's columns, dtypes and index.

        A discrete column has a counterfactual distribution, of which this is one draw, fixed by the
        row's own cells. If the table in `fit` had many identical rows, the row's index label counts
        too, so that they do not all draw alike. A row already in the group comes back exactly.

        Args:
            X: Rows with the columns seen in `fit`. Any others are passed through.
            to: A group's label. With several sensitive columns, a tuple of labels; or a dict from
                column to label, which leaves the other sensitive columns as they are. A continuous
                attribute takes a number, and the other columns then move to that number's band.
        """
        check_is_fitted(self)
        schema, frame = self._fitted.schema, frames.as_pandas(X)
        self._warn_if_far(rows := schema.read(frame))
        draw = hashes(rows, frame.index if self._repeats else None)
        moved = self._fitted.move(rows, schema.groups.targets(to, rows.a), draw)
        schema.groups.set_numbers(found := schema.write(frame, rows, moved), to)
        return frames.like(found, X)

    @property
    def scm_(self) -> SCM:
        if self._fitted.causal is None:
            raise AttributeError("scm_ needs graph= or scm=")
        return self._fitted.causal.model

    @property
    def groups_(self) -> list:
        groups = self._fitted.schema.groups
        return [groups.labels[group] for group in groups.order]

    @property
    def unaffected_(self) -> list[str]:
        schema = self._fitted.schema
        held = [field.name for field in schema.fields if not field.affected]
        return sorted(
            [*held, *(name for name in names_of(self.unaffected) if name in schema.carried)]
        )

    @property
    def carried_(self) -> dict[str, str]:
        return dict(self._fitted.schema.carried)

    def summary(self) -> str:
        """What was chosen and why, how well it fits, and what it leaves out."""
        check_is_fitted(self)
        lines = [f"Method: {self.method_}, because {self.reason_}."]
        if self.check_ is not None:
            lines.append(f"Telling its rows from real ones: {self.check_} (0.5 is ideal).")
        elif self._fitted.causal and not self._fitted.causal.is_comparable:
            lines.append("No classifier checks it: by this graph, moved rows may look unreal.")
        elif self._fitted.moves:
            lines.append("The table has too few rows to check the fit.")
        if self.unaffected_:
            by_default = self.unaffected is None and not self._fitted.causal
            why = ", as set at birth (give unaffected to choose others)" * by_default
            lines.append(f"Held fixed{why}: {', '.join(self.unaffected_)}.")
        lines += summary.modelling(self._fitted.schema)
        if allowed := names_of(self.allowed):
            lines.append(f"The effect through {', '.join(map(repr, allowed))} is allowed.")
        if self._rows[0] < self._rows[1]:
            lines.append("Fitted to a random {:,} of the {:,} rows.".format(*self._rows))
        return "\n".join([*lines, *self._caveats()])

    def __str__(self) -> str:
        return f"{self!r}\n{self.summary()}" if hasattr(self, "method_") else repr(self)

    def _rebanded(self, frame: pd.DataFrame, weights: np.ndarray | None, fewer: int) -> Self:
        """The same with `fewer` bands, whose moves show what these leave within a band."""
        other = clone(self)
        other._fewer_bands = fewer
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # as for this one
            return other.fit(frame, sample_weight=weights)

    def _warn_if_far(self, rows: Rows) -> None:
        if far := self._fitted.schema.far(rows):
            warnings.warn(
                f"Rows lie far outside the range that the generator was fitted to, in "
                f"{summary.listed(map(repr, far))}. Their counterfactuals are guesses: check the "
                "units, or fit to rows like these.",
                stacklevel=3,
            )

    def _caveats(self) -> list[str]:
        caveats = [
            f"Column {name!r} is carried through unchanged, because {why}."
            for name, why in self.carried_.items()
            if name not in names_of(self.unaffected)
        ]
        caveats += [
            f"The unaffected column {name!r} is not conditioned on, because {why}. What it would "
            "explain counts as the attribute's effect."
            for name, why in self._fitted.schema.unmodelled.items()
            if name in names_of(self.unaffected)
        ]
        if self.check_ is not None and not self.check_.passed:
            caveats.append(
                f"The {self.method_} generator does not fit this table well: a classifier tells "
                f"its rows from real ones with {self.check_}."
                + " Try method='triangular'."
                * (self.method not in ("auto", "triangular"))
            )
        if causal := self._fitted.causal:
            doubts = causal.doubts(names_of(self.allowed))
            caveats += [f"{doubt[0].upper()}{doubt[1:]}." for doubt in doubts]
            caveats += [
                f"Column {field.name!r} is not in the SCM, so it is taken as unaffected."
                for field in self._fitted.schema.fields
                if field.name not in (*causal.model.variables, *names_of(self.unaffected))
            ]
        return caveats

    def _check_graph_settings(self) -> bool:
        """Whether there is a graph or an SCM."""
        has_graph = self.graph is not None or self.scm is not None
        if self.graph is not None and self.scm is not None:
            raise ValueError("give graph or scm, and not both")
        if has_graph and (self.order is not None or self.method != "auto"):
            raise ValueError("a graph or an SCM decides the method: give no method or order")
        if self.confounded and self.graph is None:
            raise ValueError("confounded needs graph")
        if names_of(self.allowed) and not has_graph:
            raise ValueError("allowed needs graph or scm, which say where the paths run")
        return has_graph

    def _fit_causal(
        self, start: Fitted, rows: Rows, graph: Graph
    ) -> tuple[Fitted, check.Check | None]:
        seed, schema = start.seed, start.schema
        if self.scm is not None:
            fitted = dataclasses.replace(start, causal=causal.Causal(schema, self.scm, True))
            return fitted, check.recheck(fitted, rows, seed)
        found = causal.Causal.fit(seed, schema, start.complete(rows, seed), graph, self.progress)
        fitted = dataclasses.replace(start, causal=found)
        checked = fitted.moves and found.is_comparable
        return fitted, check.trial(fitted.refit, rows, seed)[1] if checked else None

    def _fit_stages(self, start: Fitted, rows: Rows) -> tuple[Plan, Fitted, check.Check | None]:
        seed, schema = start.seed, start.schema
        planner = Planner(seed, schema.layout, start.training_rows(rows, seed), rows.a)
        labels = ("Trial fit", "Final fit") if self.progress else (None, None)

        def trial(plan: Plan) -> tuple[Fitted, check.Check | None]:
            fit = functools.partial(start.fit, plan.generators, progress=labels[0])
            return check.trial(fit, rows, seed)

        fitted, result = trial(plan := self._plan(planner, schema))
        if result is None:
            return plan, fitted, None
        if not result.passed and self.method == "auto" and not plan.has_networks:
            failed = "a flow of regressions" if plan.method == "triangular" else plan.method
            reason = f"{failed} failed the check, with {result}"
            second = trial(other := planner.ordered(planner.best_order(), reason))[1]
            if second and second.auc < result.auc - 2 * result.stderr:
                plan, result = other, second
        return plan, start.fit(plan.generators, rows, seed, labels[1]), result

    def _plan(self, planner: Planner, schema: Schema) -> Plan:
        if self.order is None:
            return planner.auto() if self.method == "auto" else planner.named(self.method)
        order = names_of(self.order)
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
        return planner.ordered(sorted(places, key=places.__getitem__), "an order was given")


def seed_of(random_state: RandomState) -> int:
    """One integer from a `random_state` as scikit-learn takes it."""
    return int(check_random_state(random_state).randint(2**30))


def sample_to_fit(seed: int, schema: Schema, rows: Rows) -> Rows:
    """All the rows, or as many as more would not improve on."""
    size = sum(field.column.size for field in schema.parts)
    most = min(_MOST_FITTED_ROWS, _MOST_FITTED_CELLS // max(size, 1))
    return rows.take(stratified(np.random.default_rng(seed), rows.a, most))
