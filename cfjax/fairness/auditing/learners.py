"""Predictions from a table's columns that rest on no generator: a linear model, and then trees."""

import itertools
import warnings
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, RidgeCV
from threadpoolctl import threadpool_limits

from cfjax.fairness.worlds import Table
from cfjax.generators.tabular.fitted import Fitted
from cfjax.generators.tabular.rows import places_in_group
from cfjax.generators.transport import context
from cfjax.tables.schema import Rows, by_name

_FOLDS, _FEWEST_FOR_TREES = 5, 150
_MOST_CROSSED, _MOST_BY_GROUP, _MOST_LEVELS = 6, 200, 250
_FREE, _SHY = 10.0, 0.3  # scales of inputs, which weaken or strengthen their penalty


class Inputs(NamedTuple):
    """Rows as the linear model sees them, and as the trees do.

    Attributes:
        terms: Coordinates, kinks in them, and some products.
        cells: Numbers and the codes of levels, with NaN for missing cells.
        labelled: A mask of the `cells` that are codes.
    """

    terms: np.ndarray
    cells: np.ndarray
    labelled: np.ndarray

    @classmethod
    def of(cls, fitted: Fitted, rows: Rows, names: Collection[str] | None = None) -> "Inputs":
        """Some columns, by default all but the attribute."""
        found = cls._of_fields(fitted, rows, names)
        if names is not None or not fitted.embedding:
            return found
        more = fitted.vector_coordinates(rows)
        terms = np.hstack([found.terms, _SHY**2 * fitted.embedding.principal(rows.vectors), more])
        return cls(
            terms, np.hstack([found.cells, more]), np.pad(found.labelled, (0, more.shape[1]))
        )

    @classmethod
    def _of_fields(cls, fitted: Fitted, rows: Rows, names: Collection[str] | None) -> "Inputs":
        schema = fitted.schema
        fields = np.array([names is None or f.name in names for f in schema.fields], bool)
        labelled = [f.scale is None and 2 < len(f.labels) <= _MOST_LEVELS for f in schema.fields]
        own = rows.numbers[:, fields], np.array(labelled, bool)[fields]
        names = [field.name for field in itertools.compress(schema.fields, fields)]
        flags = filter(None, map(schema.encoding.missing.get, names))
        roots = schema.encoding.roots([*names, *flags])
        if not (columns := [part.column for part in schema.parts if part.name in roots]):
            return cls(np.zeros((len(rows.a), 0)), *own)
        used = np.array([p.name in roots for p in schema.parts for _ in range(p.column.size)])
        x, sizes = (
            fitted.part_coordinates(rows._replace(a=0 * rows.a))[:, used],
            [column.size for column in columns],
        )
        numeric = np.repeat([column.kind == "continuous" for column in columns], sizes)
        pairs = itertools.combinations(x.T[np.repeat(sizes, sizes) == 1][:_MOST_CROSSED], 2)
        products = [_SHY * left * right for left, right in pairs]
        return cls(np.column_stack([context(x, numeric)[:, 1:], *products]), *own)

    def with_attribute(self, fitted: Fitted, table: Table) -> "Inputs":
        """The same, and the rows' groups, which may each have their own slopes."""
        a, member = table.rows.a, np.eye(fitted.num_groups)[table.rows.a]
        values = fitted.schema.groups.scaled_numbers(by_name(fitted.schema.block.rest(table.frame)))
        few = self.terms.shape[1] * fitted.num_groups <= _MOST_BY_GROUP
        slopes = [_SHY * own[:, None] * self.terms for own in member.T if few]
        terms = np.column_stack([self.terms, _FREE * member, *values, *slopes])
        labelled = np.r_[self.labelled, True, np.zeros(len(values), bool)]
        return Inputs(terms, np.column_stack([self.cells, a, *values]), labelled)

    def take(self, positions: np.ndarray) -> "Inputs":
        """Some of the rows."""
        return Inputs(self.terms[positions], self.cells[positions], self.labelled)


class Learner:
    """Learns a number, or the chances of classes, from `y` of one column or a mask for each class.

    The trees start from the linear model, and count for as much as held-out rows ask.
    """

    @threadpool_limits.wrap(1)  # on tables of this size, threads cost more than they gain
    def __init__(self, seed: int, inputs: Inputs, y: np.ndarray, weights: np.ndarray) -> None:
        self._width, self._share, weights = y.shape[1], 0.0, weights / weights.mean()
        self._seen, target = np.flatnonzero(y.any(axis=0)), y.argmax(axis=1)
        if self._width == 1:
            self._linear = RidgeCV(10.0 ** np.arange(-1, 4)).fit(inputs.terms, y[:, 0], weights)
        elif len(self._seen) > 1:
            small = inputs.terms.shape[1] * len(self._seen) <= 400
            linear = LogisticRegression(solver="newton-cholesky" if small else "lbfgs", tol=1e-3)
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                self._linear = linear.fit(inputs.terms, target, weights)
        counts = np.bincount(target)[np.unique(target)]
        if len(y) - counts.max() * (self._width > 1) < _FEWEST_FOR_TREES or not inputs.cells.size:
            return
        test = places_in_group(np.random.default_rng(seed), target) % 4 == 3
        first, train = self(inputs), np.flatnonzero(~test)
        self._known = np.r_[~np.isnan(inputs.cells[train]).all(axis=0), [True] * self._width]
        settings = {"max_iter": 200, "learning_rate": 0.2, "max_leaf_nodes": 10, "max_bins": 255}
        kind = HistGradientBoostingRegressor if self._width == 1 else HistGradientBoostingClassifier
        # The trees set rows aside to know when to stop, which takes two of every class.
        train = train[np.bincount(target[train])[target[train]] > 1]
        self._trees = kind(
            **settings,
            categorical_features=np.r_[inputs.labelled, [False] * self._width][self._known],
            early_stopping=True,
            validation_fraction=0.2,
            n_iter_no_change=4,
            tol=1e-4 * (np.var(y) if self._width == 1 else 1),
            random_state=seed,
        )
        target = (y - first)[:, 0] if self._width == 1 else target
        own = weights[train] if np.ptp(weights) else None  # with weights, binning is slow
        self._trees.fit(self._seen_by_trees(inputs, first)[train], target[train], own)
        change = self._second(inputs.take(test), first[test]) - first[test]
        gain, cost = (weights[test] @ np.sum(change * x, 1) for x in ((y - first)[test], change))
        self._share = float(np.clip(gain / (cost + 1e-300), 0, 1))

    def __call__(self, inputs: Inputs) -> np.ndarray:
        if self._width == 1:
            first = self._linear.predict(inputs.terms)[:, None]
        else:
            first = np.zeros((len(inputs.terms), self._width))
            many = len(self._seen) > 1
            first[:, self._seen] = self._linear.predict_proba(inputs.terms) if many else 1
        return first + self._share * (self._second(inputs, first) - first) if self._share else first

    def _seen_by_trees(self, inputs: Inputs, first: np.ndarray) -> np.ndarray:
        return np.hstack([inputs.cells, first])[:, self._known]

    def _second(self, inputs: Inputs, first: np.ndarray) -> np.ndarray:
        seen = self._seen_by_trees(inputs, first)
        if self._width == 1:
            return first + self._trees.predict(seen)[:, None]
        second = np.zeros_like(first)
        second[:, self._trees.classes_] = self._trees.predict_proba(seen)
        return second


class CrossFitted:
    """Learners that each predict for the fifth of the rows that they have not seen."""

    def __init__(
        self, seed: int, inputs: Inputs, y: np.ndarray, weights: np.ndarray, a: np.ndarray
    ) -> None:
        self.folds = (places_in_group(np.random.default_rng(seed), a) + a) % _FOLDS
        self.width = y.shape[1]
        self.learners = [
            Learner(seed, inputs.take(~test), y[~test], weights[~test])
            for test in self._masks(self.folds)
        ]

    def __call__(self, inputs: Inputs, positions: np.ndarray | slice = np.s_[:]) -> np.ndarray:
        """For the rows at these positions, whose inputs may have been changed."""
        found = np.empty((len(inputs.terms), self.width))
        for learner, test in zip(self.learners, self._masks(self.folds[positions]), strict=True):
            if test.any():
                found[test] = learner(inputs.take(test))
        return found

    @staticmethod
    def _masks(folds: np.ndarray) -> Iterator[np.ndarray]:
        return (folds == fold for fold in range(_FOLDS))
