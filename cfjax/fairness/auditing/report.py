"""What an audit found."""

import dataclasses
import os

import pandas as pd

from cfjax._files import replacing
from cfjax.generators.tabular.estimator import CounterfactualGenerator
from cfjax.tables.schema import names_of


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Report:
    """The result of `audit`. Effects are in the predictions' units, or are probabilities.

    Attributes:
        total_effect: The mean change in a row's prediction, had it been in another group.
            It leaves out what passes through a generator's `allowed` columns.
        total_effect_interval: A 95% interval for the chance in the rows and in the generator's fit.
            It takes the generator's assumptions as true.
        permuted_effect: What the same fit finds when the groups are dealt at random, with the model
            still shown the real ones: the part that noise alone gives.
        permuted_spread: Its standard deviation from one deal to the next.
        effect_range: The least and the greatest effect by the generator used and those that
            fit, or by all if none does. It is no bound.
        by_group: The effect on each group's rows, its interval, and the mean signed change.
        by_generator: Each generator's effect, and whether it passed its check.
        by_column: Each column's Shapley share of the effect. The sensitive column's is the model's
            direct use of it.
        top_rows: The rows that change most, under X's index.
        trade_off: If `y` was given, PCF's error and effect at each strength, graded by generators
            other than its own.
        row_effects: Every row's effect.
        generator: The fitted generator, which `PCF` can reuse.
        notes: What was chosen, and anything that weakens the figures.
    """

    total_effect: float
    total_effect_interval: tuple[float, float]
    permuted_effect: float
    permuted_spread: float
    effect_range: tuple[float, float]
    by_group: pd.DataFrame
    by_generator: pd.DataFrame
    by_column: pd.DataFrame
    top_rows: pd.DataFrame
    trade_off: pd.DataFrame | None
    row_effects: pd.Series
    generator: CounterfactualGenerator
    notes: tuple[str, ...]
    _cells: pd.DataFrame
    _left_out: tuple[str, ...]
    _classes: list
    _spread: float

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Writes one page that needs no other file. It shows a few cells of the `top_rows`."""
        from cfjax.fairness.auditing import page  # matplotlib is slow to import

        text = page.render(self)
        with replacing(path) as file:
            file.write(text.encode())

    @property
    def _attribute(self) -> str:
        return self.generator._fitted.schema.groups.title

    @property
    def _unaffected(self) -> list[str]:
        return [field.name for field in self.generator._fitted.schema.fields if not field.affected]

    @property
    def _allowed(self) -> list[str]:
        return names_of(self.generator.allowed)

    @property
    def _title(self) -> str:
        return "Path-specific effect" if self._allowed else "Total effect"

    @property
    def _subject(self) -> str:
        if len(self._classes) == 2:
            return f"the predicted probability of {self._classes[1]!r}"
        return "the predicted class probabilities" if self._classes else "the prediction"

    @property
    def _range_title(self) -> str:
        if self.by_generator["auc"].isna().all():
            return "Over generators (unchecked)"
        fit = self.by_generator["fits"].any()
        return "Over the generators that fit" if fit else "Over generators (none fits)"

    def _figure(self, value: float) -> str:
        """A number with enough decimals to give the total effect three figures."""
        size = max(self.total_effect, self._spread / 100)
        decimals = max(0, 2 - int(f"{size:e}".split("e")[1])) if size else 3
        return f"{round(value, decimals) + 0.0:,.{decimals}f}"

    def __repr__(self) -> str:
        show = self._figure
        given = f", except through {', '.join(self._unaffected)}" if self._unaffected else ""
        lines = [
            f"{self._title} of {self._attribute} on {self._subject}: {show(self.total_effect)}",
            "  95% interval:                 {} to {}".format(
                *map(show, self.total_effect_interval)
            ),
            f"  with the attribute permuted:  {show(self.permuted_effect)}"
            f" ± {show(self.permuted_spread)}",
            f"  {self._range_title.lower() + ':':30}" + " to ".join(map(show, self.effect_range)),
            f"Assumes that every association with {self._attribute} is its effect{given}.",
            *(f"Leaves out the allowed effect through {name}." for name in self._allowed),
            *(f"Leaves out any effect through {what}." for what in self._left_out),
        ]
        tables = {
            "By group": self.by_group,
            "By generator": self.by_generator,
            "Columns that carry most of it": self.by_column.head(8),
            "Rows that change most": self.top_rows.head(5),
        }
        if self.trade_off is not None:
            effects = self.trade_off.pivot(
                index=["strength", "error"], columns="graded_by", values="effect"
            )
            title = "PCF's error, and its effect as graded by other generators"
            tables[title] = effects.rename_axis(columns=None).reset_index("error")
        exact = dict.fromkeys(("auc", "error"), "{:.4g}".format)
        for title, table in tables.items():
            text = table.rename_axis(index=[None] * table.index.nlevels).to_string(
                float_format=show, formatters=exact
            )
            lines += ["", title, text]
        return "\n".join([*lines, "", *self.notes])
