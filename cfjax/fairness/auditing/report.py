"""What an audit found."""

import dataclasses
import functools
import os
from collections.abc import Hashable
from typing import Any

import pandas as pd

from cfjax._files import replacing
from cfjax.generators.tabular.estimator import CounterfactualGenerator
from cfjax.tables.schema import names_of

REFUTATION = (
    "The generator's figure is wrong: the groups' predictions lie further apart than it allows. "
    "Either the model does not respond to the moved cells, as when it returns recorded scores, or "
    "the generator misses a way in which the groups differ."
)


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Report:
    """The result of `audit`. Effects are in the predictions' units, or are probabilities.

    Attributes:
        total_effect: The mean change in a row's prediction, had it been in another group. It
            leaves out what passes through a generator's `allowed` columns.
        total_effect_interval: A 95% interval for the chance in the rows and in the generator's fit.
            It takes the generator's assumptions as true.
        direct_effect: The mean change when only the attribute changes. It needs no generator.
        lower_bound: The Wasserstein-1 distance between the groups' predictions, given the
            unaffected columns, less what chance gives. No true total effect is under it. It is 0
            with `allowed` columns, or a graph by which the groups may differ for other reasons.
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
        by_group: The effect on each group's rows, its interval, and the mean signed change.
        by_generator: Each generator's effect, whether it passed its check, and whether the bound
            refutes it.
        by_column: Each column's Shapley share of the effect. Shares are signed, and may cancel.
        top_rows: The rows that change most, under X's index.
        trade_off: If `y` was given, PCF's error and effect at each strength, graded by generators
            other than its own.
        row_effects: Every row's effect.
        output: If the model has several outputs, the one that these figures are for. `audit` gives
            the one with the largest total effect.
        outputs: Then a report for each, by its name or place. Otherwise it is empty.
        generator: The fitted generator, which `PCF` can reuse.
        notes: What was chosen, and anything that weakens the figures.

    Examples:
        >>> import cfjax, numpy as np, pandas as pd
        >>> X = pd.DataFrame({"group": [0, 1] * 50, "age": np.repeat(np.arange(20, 70), 2)})
        >>> report = cfjax.audit(lambda rows: 2 * rows["group"] + rows["age"], X, sensitive="group")
        >>> report.by_group["mean_change"].tolist()
        [2.0, -2.0]
        >>> report.to_html("audit.html")
    """

    total_effect: float
    total_effect_interval: tuple[float, float]
    direct_effect: float
    lower_bound: float
    refuted: bool
    left_out: tuple[str, ...]
    permuted_effect: float
    permuted_spread: float
    effect_range: tuple[float, float]
    by_group: pd.DataFrame
    by_generator: pd.DataFrame
    by_column: pd.DataFrame
    top_rows: pd.DataFrame
    trade_off: pd.DataFrame | None
    row_effects: pd.Series
    output: Hashable
    outputs: dict[Hashable, "Report"] = dataclasses.field(default_factory=dict)
    generator: CounterfactualGenerator
    notes: tuple[str, ...]
    _classes: list
    _has_bound: bool
    _spread: float

    def to_html(self, path: str | os.PathLike[str], *, show_index: bool = False) -> None:
        """Writes one page that needs no other file, and that shows no cell of the table.

        Args:
            path: Where to write it.
            show_index: Names the `top_rows` by their index labels, which may identify people.
        """
        text = self._page(show_index=show_index)
        with replacing(path) as file:
            file.write(text.encode())

    def _page(self, *, show_index: bool = False) -> str:
        from cfjax.fairness.auditing import page  # matplotlib is slow to import

        nested = "outputs", "generator", "_words"
        audit, *parts = (
            {k.lstrip("_"): x for k, x in vars(one).items() if k not in nested} | one._words
            for one in (self, *self._each)
        )
        return page.render(audit, parts, show_index=show_index)

    @property
    def _each(self) -> list["Report"]:
        return [*self.outputs.values()] or [self]

    @functools.cached_property
    def _words(self) -> dict[str, Any]:
        """What the text and the page both say. A `figure` gives the total effect three digits."""
        size = max(self.total_effect, self._spread / 100)
        decimals = max(0, 2 - int(f"{size:e}".split("e")[1])) if size else 3
        figure, allowed = f"{{:z,.{decimals}f}}", names_of(self.generator.allowed)
        attribute = self.generator._fitted.schema.groups.title
        title = "Path-specific effect" if allowed else "Total effect"
        subject = "the predicted class probabilities" if self._classes else "the prediction"
        if len(self._classes) == 2:
            subject = f"the predicted probability of {self._classes[1]!r}"
        subject += f" for output {self.output!r}" * (self.output is not None)
        headline = f"{title} of {attribute} on {subject}: "
        headline += "at least " * self.refuted + figure.format(self.total_effect)
        if self.left_out:
            headline += f" (incomplete: the model depends on {'; and on '.join(self.left_out)})"
        fit = self.by_generator["fits"].any()
        among = "the generators that fit" if fit else "generators (none fits)"
        among = "generators (unchecked)" if self.by_generator["auc"].isna().all() else among
        return {
            "figure": figure,
            "attribute": attribute,
            "unaffected": self.generator.unaffected_,
            "allowed": allowed,
            "title": title,
            "subject": subject,
            "headline": headline,
            "range_title": f"Over {among}",
            "refutation": REFUTATION,
        }

    def __repr__(self) -> str:
        words = self._words
        given = ", except through the columns held fixed" if words["unaffected"] else ""
        lines = [
            *(line for report in self._each for line in report._figures()),
            f"Assumes that every association with {words['attribute']} is its effect{given}.",
            f"Held fixed: {', '.join(words['unaffected']) or 'no column'}.",
            *(f"Leaves out the allowed effect through {name}." for name in words["allowed"]),
        ]
        for report in self._each:
            lines += [] if report.refuted else report._tables()
        return "\n".join([*lines, "", *self.notes])

    def _figures(self) -> list[str]:
        show, figures = self._words["figure"].format, {}
        if not self.refuted:
            figures["95% interval"] = " to ".join(map(show, self.total_effect_interval))
            if self._has_bound:
                figures["lower bound, by no generator"] = show(self.lower_bound)
            figures["with the attribute permuted"] = (
                f"{show(self.permuted_effect)} ± {show(self.permuted_spread)}"
            )
            figures[self._words["range_title"].lower()] = " to ".join(map(show, self.effect_range))
        figures["direct effect (attribute only)"] = show(self.direct_effect)
        return [
            self._words["headline"],
            *[f"  {REFUTATION}"] * self.refuted,
            *(f"  {name + ':':33}{figure}" for name, figure in figures.items()),
        ]

    def _tables(self) -> list[str]:
        top = self.top_rows.head(5)
        tables = {
            "By group": self.by_group,
            "By generator": self.by_generator,
            "Columns that carry most of it": self.by_column.head(8),
            "Rows that change most, by rank": top.set_axis(range(1, len(top) + 1)),
        }
        if self.trade_off is not None:
            effects = self.trade_off.pivot(
                index=["strength", "error"], columns="graded_by", values="effect"
            )
            title = "At each strength, PCF's error, and the effect that other generators find left"
            tables[title] = effects.rename_axis(columns=None).reset_index("error")
        exact, lines = dict.fromkeys(("auc", "error"), "{:.4g}".format), []
        for title, table in tables.items():
            text = table.rename_axis(index=[None] * table.index.nlevels).to_string(
                float_format=self._words["figure"].format, formatters=exact
            )
            lines += ["", title + f" (output {self.output!r})" * (self.output is not None), text]
        return lines
