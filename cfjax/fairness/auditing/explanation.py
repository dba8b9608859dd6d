"""What the generator changes for one person."""

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd

from cfjax.fairness.auditing import columns
from cfjax.fairness.auditing.measures import Population
from cfjax.fairness.auditing.recorded import StandIn
from cfjax.fairness.auditing.subject import Subject
from cfjax.fairness.worlds import Table
from cfjax.generators.tabular.fitted import Fitted
from cfjax.tables import frames
from cfjax.tables.schema import Rows, by_name

_DRAWS, _MOST_PRINTED = 200, 40


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Explanation:
    """One person as they are, and as they would have been in another group.

    Where cells are discrete, many counterfactual rows are possible. The one shown is the likeliest,
    or among equals the one whose prediction is the most typical.

    Attributes:
        group, to: The person's group, and the other.
        row, counterfactual: Their cells in each.
        changes: For each column that differs between those rows, both cells, and the `chance` over
            all the possible rows that it changes.
        prediction, counterfactual_prediction: The model's number for each of the two rows. A
            classifier's is the probability of the positive class.
        decision, counterfactual_decision: Its decisions on them, if it makes any.
        mean_prediction: The mean prediction over all the possible rows.
        flip_chance: The share of those on which the decision differs.
        by_stand_in: Whether all these are a stand-in's guesses at recorded decisions. It gives
            their chances, and no decision.

    Examples:
        >>> import cfjax, numpy as np, pandas as pd
        >>> X = pd.DataFrame({"group": [0, 1] * 50, "age": np.repeat(np.arange(20, 70), 2)})
        >>> report = cfjax.audit(lambda rows: 2 * rows["group"] + rows["age"], X, sensitive="group")
        >>> person = report.explain(0)
        >>> person.prediction, person.counterfactual_prediction, person.changes.index.tolist()
        (20.0, 22.0, ['group'])
    """

    group: Hashable
    to: Hashable
    row: pd.Series
    counterfactual: pd.Series
    changes: pd.DataFrame
    prediction: float
    counterfactual_prediction: float
    mean_prediction: float
    decision: object = None
    counterfactual_decision: object = None
    flip_chance: float | None = None
    by_stand_in: bool = False

    def __repr__(self) -> str:
        lines = [
            f"In {self.group!r} the prediction is {self.prediction:.4g}. In {self.to!r} it would "
            f"be {self.counterfactual_prediction:.4g} for the row below, and "
            f"{self.mean_prediction:.4g} on average over the possible rows."
        ]
        if self.by_stand_in:
            lines.append("These are the guesses of a stand-in, and not what was recorded.")
        if self.decision is not None:
            other = self.counterfactual_decision
            lines.append(f"The decision is {self.decision!r}, and would be {other!r} for that row.")
        if self.flip_chance is not None:
            lines.append(f"The chance that the decision differs is {self.flip_chance:.0%}.")
        table = self.changes.rename_axis(None).to_string(
            formatters={"chance": "{:.0%}".format}, max_rows=_MOST_PRINTED
        )
        return "\n".join([*lines, table])


class Explainer(NamedTuple):
    """What a report keeps in order to explain output `k`."""

    subject: Subject
    fitted: Fitted
    population: Population
    reference: int
    k: int

    def __call__(self, row: object, to: object) -> Explanation:
        subject, fitted, groups = self.subject, self.fitted, self.fitted.schema.groups
        person = Table.read(fitted, self._frame(row))
        own = int(person.rows.a[0])
        target = self.reference if own != self.reference else self._largest_other(own)
        target = target if to is None else int(groups.targets(to, person.rows.a)[0])
        if target == own and not groups.bands:
            raise ValueError(
                f"this person is in {groups.labels[own]!r} already; name another group"
            )
        copies = person.take(np.zeros(_DRAWS, int))
        moved, rows = copies.moved(
            fitted, np.full(_DRAWS, target), np.random.default_rng(fitted.seed)
        )
        if to is not None:
            groups.set_numbers(moved, to)
        before, after = subject(person.frame), subject(moved)
        numbers = subject.shown(after, self.k)
        best = _likeliest(fitted, rows, numbers)
        old, new = person.frame.astype(object).iloc[0], moved.astype(object).iloc[best]
        cells = pd.DataFrame({"actual": old, "counterfactual": new}).rename_axis("column")
        changes = cells[old.map(str) != new.map(str)]
        changes = changes[changes["actual"].fillna("") != changes["counterfactual"].fillna("")]
        names = [field.name for field in fitted.schema.fields]
        chances = dict(zip(names, columns.differs(copies.rows, rows).mean(axis=0), strict=True))
        return Explanation(
            group=groups.labels[own],
            to=groups.labels[target],
            row=old,
            counterfactual=new,
            changes=changes.assign(chance=[chances.get(str(name), 1.0) for name in changes.index]),
            prediction=float(subject.shown(before, self.k)[0]),
            counterfactual_prediction=float(numbers[best]),
            mean_prediction=float(numbers.mean()),
            by_stand_in=isinstance(subject, StandIn),
            **self._decisions(before, after, best),
        )

    def _largest_other(self, own: int) -> int:
        shares = self.population.others[own]
        return int(np.where(np.arange(len(shares)) == own, -1, shares).argmax())

    def _decisions(self, before: np.ndarray, after: np.ndarray, best: int) -> dict:
        if (flips := self.subject.flips(self.k)) is None:
            return {}
        labels = self.subject.decided[self.k].labels.tolist()
        found = {"flip_chance": float(self.subject.distance(after - before)[:, flips].mean())}
        if not isinstance(self.subject, StandIn):
            old, new = (self.subject.split(x)[flips].argmax() for x in (before[0], after[best]))
            found |= {"decision": labels[old], "counterfactual_decision": labels[new]}
        return found

    def _frame(self, row: object) -> pd.DataFrame:
        """One row with the audited table's columns, from its label or from its cells."""
        audited = self.population.table.frame
        if isinstance(row, Hashable):
            if row not in audited.index:
                raise KeyError(f"the audited table has no row labelled {row!r}")
            found = audited.loc[[row]]
            if not all(found.iloc[[i]].equals(found.iloc[:1]) for i in range(len(found))):
                raise ValueError(f"{len(found)} rows are labelled {row!r}; pass the row itself")
            return found.iloc[:1]
        if isinstance(row, dict | pd.Series):
            found = pd.DataFrame([dict(row)], [getattr(row, "name", None) or 0])
        else:
            found = frames.as_pandas(np.atleast_2d(row) if isinstance(row, np.ndarray) else row)
        if len(found) != 1:
            raise ValueError(f"explain takes one row; got {len(found):,}")
        cells = by_name(found, fit=[*map(str, audited.columns)])
        own = {name: _like(cells[str(name)], column) for name, column in audited.items()}
        return pd.DataFrame(own).set_axis(audited.columns, axis=1)


def _likeliest(fitted: Fitted, rows: Rows, predictions: np.ndarray) -> int:
    """The draw whose discrete cells come most often, and then whose prediction is most typical."""
    discrete = [field.scale is None or field.column.discrete for field in fitted.schema.fields]
    cells = np.nan_to_num(rows.numbers[:, discrete], nan=np.inf)
    kinds = np.unique(cells, axis=0, return_inverse=True)[1].ravel()
    return np.lexsort((abs(predictions - predictions.mean()), -np.bincount(kinds)[kinds]))[0]


def _like(cell: pd.Series, column: pd.Series) -> pd.Series:
    """A cell in its column's dtype, which a row that is taken from a table loses."""
    if isinstance(dtype := column.dtype, pd.CategoricalDtype):
        return cell.astype(dtype) if cell.dropna().isin(dtype.categories).all() else cell
    try:
        cast = cell.astype(dtype)
    except (TypeError, ValueError):
        return cell
    is_same = cast.isna().all() if cell.isna().all() else cast.iloc[0] == cell.iloc[0]
    return cast if is_same else cell
