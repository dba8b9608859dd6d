"""What an audit found."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import pandas as pd

from cfjax._files import replacing
from cfjax.fairness.auditing import record, words
from cfjax.fairness.auditing.explanation import Explainer, Explanation
from cfjax.fairness.auditing.figures import Figures

_SIDES = "This model", "The other"


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Report(Figures):
    """The result of `audit`. Effects are in the predictions' units, or are probabilities.

    Attributes:
        total_effect: The mean change in a row's prediction, had it been in another group. It
            leaves out what passes through a generator's `allowed` columns.
        total_effect_interval: A 95% interval for the chance in the rows and in the generator's fit.
            It takes the generator's assumptions as true.
        direct_effect: The mean change when only the attribute changes. It needs no generator.
        lower_bound: The Wasserstein-1 distance between the groups' predictions, given the
            unaffected columns, less what chance gives. No true total effect is under it. It is 0
            where the groups may differ for other reasons: with `allowed` columns, some graphs,
            `label_unaffected`, pairs or an edit.
        refuted: Whether the generator's effect is clearly under the bound, and so wrong. Then
            `total_effect` is the bound, its interval has no upper end, and the tables below, which
            rest on the generator, are neither printed nor shown.
        left_out: What the model's output depends on, and the generator cannot move. If there is
            anything, the total effect is incomplete.
        permuted_effect: What the same fit finds when the groups are dealt at random, with the model
            still shown the real ones: the part that noise alone gives.
        permuted_spread: Its standard deviation from one deal to the next.
        effect_range: The least and the greatest effect by the generator used and those that
            fit, or by all if none does. It is no bound.
        flip_rate: The share of people whose decision would differ in another group. It is None,
            as are the next six, for numbers with no `threshold`.
        flip_rate_interval: Its 95% interval.
        gain_rate, loss_rate: The shares who would gain the positive decision, and lose it. They
            are None if the generator is refuted, and `flip_rate` is then a lower bound.
        permuted_flip_rate: The flip rate that noise alone gives.
        positive: The decision that counts as being selected.
        impact_reference: The group whose selection rate the impact ratios divide by.
        threshold: Where the decision is made. None for a classifier's own rule.
        reference: The group that `decomposition` and `changes` compare the others with.
        error, error_kind: If `y` was given, the share "misclassified", or the "RMSE".
        fidelity: For recorded decisions, how well the stand-in predicts rows that it has not seen:
            `r2` for scores, and for decisions `accuracy`, `auc` and the `commonest` one's share.
        group_metrics: For each group, as observed: `size`, `mean_prediction`, `selection_rate` and
            `impact_ratio`, and with `y`, `true_positive_rate` and `false_positive_rate`. Each has
            a 95% interval, in `*_low` and `*_high`.
        decomposition: For each group but the reference, the `gap` in the mean prediction, and its
            `direct`, `indirect` and `spurious` parts, each with `*_stderr`, `*_low` and `*_high`.
            `overlap` is the share of the reference group that has counterparts in the group.
        by_group: The effect on each group's rows, its interval, the mean signed change, and the
            rates at which its decisions flip.
        by_pair: The same for the rows of each `group` as they go `to` each other one.
        by_generator: Each generator's effect, whether it passed its check, and whether the bound
            refutes it.
        by_reading: If `y` goes with the group, the effect if the attribute may affect the label,
            and if it does not. The data cannot say which is right.
        on_pairs: With `pairs`, the model's true effect on those that the generator has not seen,
            the generator's, and how far its predictions miss the true ones. If the two effects
            clearly differ, `total_effect` is corrected by the difference.
        by_column: Each column's Shapley share of the effect. Shares are signed, and may cancel.
        changes: For each affected column, the share of cells that change when the other groups'
            rows go to the reference, and a numeric one's mean change.
        top_rows: The rows that change most, under X's index.
        trade_off: If `y` was given, PCF's error and effect at each strength, graded by generators
            other than its own.
        row_effects: Every row's effect.
        output: If the model has several outputs, the one that these figures are for. `audit` gives
            the one with the largest total effect.
        outputs: Then a report for each, by its name or place. Otherwise it is empty.
        generator: The fitted generator, which `PCF` can reuse.
        notes: What was chosen, and anything that weakens the figures.
        record: The versions, the settings, the row counts and the hashes of the data.

    Examples:
        >>> import cfjax, numpy as np, pandas as pd
        >>> X = pd.DataFrame({"group": [0, 1] * 50, "age": np.repeat(np.arange(20, 70), 2)})
        >>> report = cfjax.audit(lambda rows: 2 * rows["group"] + rows["age"], X, sensitive="group")
        >>> report.by_group["mean_change"].tolist()
        [2.0, -2.0]
        >>> report.to_html("audit.html")
    """

    _explainer: Explainer | None

    @property
    def summary(self) -> str:
        """Three plain sentences: what would change, what is seen, and how far to trust it."""
        return " ".join(words.sentences(self))

    def explain(self, row: object, to: object = None) -> Explanation:
        """What one person would have been in another group, and the model's prediction for both.

        Args:
            row: A label in X's index; or the cells, as a Series, a dict or a table of one row.
            to: The other group. By default the reference, or for its own rows the largest other.
        """
        if self._explainer is None:
            raise ValueError("a pickled report holds no model and no table, so it cannot explain")
        return self._explainer(row, to)

    def beside(self, other: "Report", names: Sequence[str] = _SIDES) -> pd.DataFrame:
        """The main figures of two audits of one table, in a column each.

        Args:
            other: The audit of another model, or of this one once repaired.
            names: The columns' names.
        """
        if len(set(names)) != 2:
            raise ValueError(f"names must be two different names; got {names!r}")
        other = other.outputs.get(self.output, other)
        for what, own in self._basis.items():
            is_optional = what in ("their labels", "the positive decision")
            if own != (theirs := other._basis[what]) and not (
                is_optional and None in (own, theirs)
            ):
                raise ValueError(f"the two audits differ in {what}, so they cannot be compared")
        return pd.DataFrame(
            dict(zip(names, (self._main_figures, other._main_figures), strict=True))
        )

    def to_html(
        self,
        path: str | os.PathLike[str],
        *,
        show_index: bool = False,
        beside: "Report | None" = None,
        names: Sequence[str] = _SIDES,
    ) -> None:
        """Writes one page that needs no other file, and that shows no row of the table.

        Args:
            path: Where to write it.
            show_index: Names the `top_rows` by their index labels, which may identify people.
            beside: Another audit of the same table, whose main figures stand beside these.
            names: What the page calls the two.
        """
        text = self._page(show_index=show_index, beside=beside, names=names)
        with replacing(path) as file:
            file.write(text.encode())

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """The figures and the record as JSON, with no row of the table. A `path` gets it too."""
        text = record.as_json(self)
        if path is not None:
            with replacing(path) as file:
                file.write(text.encode())
        return text

    def _page(
        self,
        *,
        show_index: bool = False,
        beside: "Report | None" = None,
        names: Sequence[str] = _SIDES,
    ) -> str:
        from cfjax.fairness.auditing import page  # matplotlib is slow to import

        def figures(one: Report) -> dict[str, Any]:
            found = {
                field.name.lstrip("_"): getattr(one, field.name)
                for field in dataclasses.fields(one)
            }
            found |= words.shared(one) | {"sentences": words.sentences(one), "beside": None}
            if beside is not None:
                other = beside.outputs.get(one.output, beside)
                found |= {"beside": one.beside(other, names), "other": other}
            return found

        return page.render(figures(self), [*map(figures, self._each)], show_index=show_index)

    @property
    def _basis(self) -> dict[str, object]:
        """What two audits must share for their figures to answer one question."""
        settings, hashes = self.record["settings"], self.record["sha256"]
        return {
            "their tables": hashes["X"],
            "their weights": hashes.get("sample_weight"),
            "their labels": hashes.get("y"),
            "the attribute": sorted(settings["sensitive"]),
            "the columns held fixed": settings["unaffected"],
            "the positive decision": self.positive,
        }

    @property
    def _main_figures(self) -> pd.Series:
        figures = {}
        for name in ("threshold", "flip_rate", "total_effect", "direct_effect", "lower_bound"):
            figures[name] = getattr(self, name)
            if interval := getattr(self, f"{name}_interval", None):
                figures |= {f"{name}_low": interval[0], f"{name}_high": interval[1]}
        figures[str(self.error_kind)] = self.error
        for name in self.group_metrics.filter(
            ["selection_rate", "impact_ratio", "mean_prediction"]
        ):
            figures |= {f"{name}: {group}": x for group, x in self.group_metrics[name].items()}
        return pd.Series(figures, dtype=float).dropna()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_explainer": None}  # it holds the model and every cell

    def __repr__(self) -> str:
        return words.text(self)
