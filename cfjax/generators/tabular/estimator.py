"""`CounterfactualGenerator`: counterfactual rows for a DataFrame."""

import dataclasses
import logging
import warnings
from typing import Self

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from cfjax.generators.tabular import labels, procedure, summary
from cfjax.generators.tabular.edit import Edit
from cfjax.generators.tabular.fitted import Fitted, digest, hashes
from cfjax.generators.tabular.pairs import Twins
from cfjax.generators.tabular.procedure import Result
from cfjax.generators.tabular.settings import RandomState, Settings
from cfjax.scm import SCM
from cfjax.tables import frames
from cfjax.tables.frames import TableLike
from cfjax.tables.metered import Metered
from cfjax.tables.schema import Rows, names_of

_USELESS = 0.85  # of the squared distance to true pairs
_logger = logging.getLogger("cfjax")


class CounterfactualGenerator(Settings):
    """Learns from a table what each row would have been in another group.

    Assumes that the sensitive attribute is independent of each individual's noise, given the
    `unaffected` columns. Every other association with it counts as its effect. No data can confirm
    a generator: two that fit equally well can disagree about an individual.

    Args:
        sensitive: The sensitive column's name, or a list of several. A continuous one, such as
            age, is cut into bands. With `groups` in `fit`, it only names them.
        method: "auto", a method's name, or a function from a `Layout` and the number of groups to
            a `Generator`.
        order: The other columns, causes first, if you know them. It asks for a triangular flow.
        unaffected: The columns that the attribute cannot change. By default, those whose names say
            that they are set at birth, such as age and race. `[]` lets every column change.
        label_unaffected: True says that the attribute does not cause the label, so the groups are
            compared within labels, and only `fit` needs `y`. False, and the default, count the
            label's share in their difference as an effect.
        edit: Your own function `edit(rows, to)`, which gives the rows in the group `to`. Nothing is
            then learned, and any column may hold text.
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
        pair_check_: How near it comes to held-out pairs, if `fit` was given any.
        reading_: How it read a label that goes with the group, if `fit` was given one.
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

    _pair_keys: tuple[int, ...] = ()  # hashes of the pairs that it was fitted to
    _digest = 0  # of the rows that it was fitted to, if they have an embedding
    _beside = False  # whether the attribute came as `groups`
    pair_check_ = reading_ = None

    def fit(
        self,
        X: TableLike,
        y: object = None,
        sample_weight: object = None,
        *,
        groups: object = None,
        pairs: TableLike | None = None,
    ) -> Self:
        """Fits to a table that does not include the label.

        Args:
            X: The rows, with the sensitive column unless there are `groups`.
            y: Their labels. They change the fit only with `label_unaffected=True`.
            sample_weight: A row with a weight of 2 counts as two rows.
            groups: Each row's group, if X has no column for it.
            pairs: True counterfactuals of some rows: a table like X, in which each has the index
                label of the row that it is a twin of. They grade the generator, and "auto" learns
                from them. With two groups, they need no sensitive column.
        """
        self._check_settings()
        frame = frames.with_groups(frames.as_pandas(X), groups, names_of(self.sensitive))
        sensitive = names_of(self.sensitive) or (
            [] if groups is None else frames.group_names(groups)
        )
        if not (sensitive := list(dict.fromkeys(sensitive))):
            raise ValueError("sensitive must name at least one column, unless there are groups")
        y = labels.read(X, y, needed=bool(self.label_unaffected))
        twins = pairs if isinstance(pairs, Twins | None) else Twins.match(frame, pairs, sensitive)
        if isinstance(sample_weight, pd.Series) and not sample_weight.index.equals(frame.index):
            raise ValueError(
                "sample_weight has another index than X. Reindex it, or give an array to go by "
                "position"
            )
        if sample_weight is not None:
            copies = frames.repeats(frames.check_weights(sample_weight, len(frame)))
            frame, y = frame.iloc[copies], None if y is None else y[copies]
        schema, graph, rows = self._read(frame, sensitive, twins)
        seed, known = seed_of(self.random_state), twins and twins.read(schema)
        chosen = procedure.positions_to_fit(seed, schema, rows.a)
        sample, y = rows.take(chosen), None if y is None else y[chosen]
        start = Fitted.start(seed, schema, sample, np.bincount(rows.a))
        if self.edit is None:
            found = self._learn(start, sample, y if self.label_unaffected else None, graph)
        else:
            function = self.edit if isinstance(self.edit, Metered) else Metered(self.edit)
            edit = Edit(function, frames.template(X), () if groups is None else tuple(sensitive))
            start = dataclasses.replace(start, edit=edit, source="edit")
            found = Result(start, "edit", "a function was given")
        self._pair_keys, self._beside = (), groups is not None
        if known and self.edit is None:
            found = procedure.with_pairs(found, sample, known, learns=self._is_free)
            self._pair_keys = tuple(known.keys.tolist()) if self._is_free else ()

        self._fitted, self.method_, self.reason_, self.check_, self.pair_check_ = found
        self._rows = len(sample.a), len(frame)
        self._digest = digest(rows) if schema.block.names else 0
        self._repeats = bool(pd.Series(hashes(sample)).duplicated().mean() > 0.2)
        self.reading_ = self._reading(sample, y)
        spellings = {} if self.edit else summary.merged_spellings(schema, frame)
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

    def counterfactual(self, X: TableLike, to: object, *, groups: object = None) -> TableLike:
        """What each row would have been in the group `to`, with X's columns, dtypes and index.

        A discrete column has a counterfactual distribution, of which this is one draw, fixed by the
        row's own cells. If the table in `fit` had many identical rows, the row's index label counts
        too, so that they do not all draw alike. A row already in the group comes back exactly.

        Args:
            X: Rows with the columns seen in `fit`. Any others are passed through.
            to: A group's label. With several sensitive columns, a tuple of labels; or a dict from
                column to label, which leaves the other sensitive columns as they are. A continuous
                attribute takes a number, and the other columns then move to that number's band.
            groups: Each row's own group, if X has no column for it.
        """
        check_is_fitted(self)
        fitted, given = self._fitted, frames.as_pandas(X)
        schema, frame = fitted.schema, self._with_groups(given, groups)
        self._warn_if_far(rows := schema.read(frame))
        targets = schema.groups.targets(to, rows.a)
        if fitted.edit:
            found = fitted.edit(frame, schema.groups, rows.a, targets)
        else:
            draw = hashes(rows, frame.index if self._repeats else None)
            found = schema.write(frame, rows, fitted.move(rows, targets, draw))
        schema.groups.set_numbers(found, to)
        found = frames.like(found.iloc[:, : given.shape[1]].set_axis(given.columns, axis=1), X)
        return np.require(found, requirements="W") if isinstance(found, np.ndarray) else found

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
        return {} if self._fitted.edit else dict(self._fitted.schema.carried)

    def summary(self) -> str:
        """What was chosen and why, how well it fits, and what it leaves out."""
        check_is_fitted(self)
        lines = [f"Method: {self.method_}, because {self.reason_}."]
        if self.check_ is not None:
            lines.append(f"Telling its rows from real ones: {self.check_} (0.5 is ideal).")
        elif self._fitted.causal and not self._fitted.causal.is_comparable:
            lines.append("No classifier checks it: by this graph, moved rows may look unreal.")
        elif self._fitted.edit:
            lines.append("It is taken as true: whatever it leaves as it is counts as unaffected.")
        elif self._fitted.moves and self.method_ != "pairs":
            lines.append("The table has too few rows to check the fit.")
        if self.pair_check_:
            lines.append(
                f"It leaves {self.pair_check_} (0 is exact, and 1 no better than no change)."
            )
        lines += filter(None, [self.reading_])
        if self.unaffected_:
            by_default = self.unaffected is None and not self._fitted.causal
            why = "no pair changes them" if self._pair_keys else "set at birth"
            why = f", as {why} (give unaffected to choose others)" * by_default
            lines.append(f"Held fixed{why}: {', '.join(self.unaffected_)}.")
        lines += [] if self._fitted.edit else summary.modelling(self._fitted.schema)
        if allowed := names_of(self.allowed):
            lines.append(f"The effect through {', '.join(map(repr, allowed))} is allowed.")
        if self._rows[0] < self._rows[1]:
            lines.append("Fitted to a random {:,} of the {:,} rows.".format(*self._rows))
        return "\n".join([*lines, *self._caveats()])

    def __str__(self) -> str:
        return f"{self!r}\n{self.summary()}" if hasattr(self, "method_") else repr(self)

    def _rebanded(
        self, frame: pd.DataFrame, y: object, weights: np.ndarray | None, fewer: int
    ) -> Self:
        """The same with `fewer` bands, whose moves show what these leave within a band."""
        other = clone(self).set_params(sensitive=list(self._fitted.schema.groups.names))
        other._fewer_bands = fewer
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # as for this one
            return other.fit(frame, y, weights)

    def _with_groups(self, frame: pd.DataFrame, groups: object) -> pd.DataFrame:
        names = self._fitted.schema.groups.names
        if groups is None and self._beside and not frame.columns.isin(names).any():
            raise ValueError("fit was given groups, so pass these rows' groups too")
        return frames.with_groups(frame, groups, names)

    def _reading(self, rows: Rows, y: np.ndarray | None) -> str | None:
        """Which reading it took of a label that goes with the group."""
        fitted = self._fitted
        if fitted.source == "labels":
            return labels.TOOK[labels.UNAFFECTED]
        if fitted.source != "groups" or fitted.causal or not fitted.moves:
            return None
        if y is None:
            return labels.UNSEEN if fitted.embedding and self.label_unaffected is None else None
        if not labels.go_with_group(y, rows.a, fitted.context(rows)):
            return None
        if fitted.embedding and self.label_unaffected is None:
            warnings.warn(
                f"{labels.TOOK[labels.AFFECTED]} If that is wrong, a repair can be worse than "
                "none. Pass label_unaffected=False to confirm it.",
                stacklevel=3,
            )
        return labels.TOOK[labels.AFFECTED]

    def _warn_if_far(self, rows: Rows) -> None:
        if far := [] if self._fitted.edit else self._fitted.schema.far(rows):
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
                * (self.method not in ("auto", "triangular") and not self._fitted.embedding)
            )
        if self.pair_check_ and self.pair_check_.error > _USELESS:
            caveats.append(
                f"The {self.method_} generator's rows are hardly nearer the true pairs than rows "
                "left as they are. Check that each twin has the index label of its own row."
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


def seed_of(random_state: RandomState) -> int:
    """One integer from a `random_state` as scikit-learn takes it."""
    return int(check_random_state(random_state).randint(2**30))
