"""`Repair`: the most accurate predictor found whose total effect is within a limit."""

import numbers
import warnings
from typing import Self

import numpy as np
import pandas as pd

from cfjax.fairness import examples
from cfjax.fairness.auditing import omissions
from cfjax.fairness.auditing.measures import Population, Sample
from cfjax.fairness.base import GeneratorLike, Wrapper
from cfjax.fairness.decisions import UserModel
from cfjax.fairness.repairing import fitting
from cfjax.fairness.repairing.predictors import MODEL, NAMES
from cfjax.fairness.worlds import Table
from cfjax.generators.tabular.estimator import seed_of
from cfjax.generators.tabular.settings import Names, RandomState
from cfjax.tables import frames
from cfjax.tables.frames import TableLike


class Repair(Wrapper):
    """Brings a trained model's total effect (TE) within a limit, with the least change found.

    PCF cannot remove an effect that runs through discrete cells, since those hide their noise. So
    small networks are also trained, to stay near the model and to change little between a row and
    its counterfactuals. The repair is the mixture of the model, PCF and those networks that stays
    nearest to the model on held-out rows, while every grader finds its TE within the limit. The
    graders are generators with other orders and couplings, on which nothing was trained.

    Args:
        model: A trained estimator, or a function from a table to predictions. It is never refitted.
        sensitive: The sensitive column's name, or several. A `generator` brings its own.
        max_effect: The greatest TE to allow, in the predictions' units, or for a classifier as a
            probability. It holds for each of several outputs.
        generator: Used as it is if fitted, and otherwise cloned and fitted. An SCM will also serve,
            or a function `edit(rows, to)`.
        unaware: Never reads the attribute after `fit`, so later tables need not have it.
        random_state: Fixes every random choice.

    Attributes:
        effect_: The TE that it reached: the greatest by any grader, or by the audit's lower bound.
        results_: On the held-out rows, for the model, PCF and the repair: the `effect`, a
            classifier's `flip_rate`, the root mean square `departure` from the model, and with `y`,
            the `error`. An unaware repair also lists the aware one, which shows its cost.
        reading_: If the label goes with the group, how the generator read that, in words.
        generator_: The fitted generator.
        classes_: A classifier's own labels.
        feature_names_in_: The columns seen in `fit`, if their names are text.

    Examples:
        >>> import cfjax, numpy as np, pandas as pd
        >>> rng = np.random.default_rng(0)
        >>> group = rng.integers(2, size=400)
        >>> X = pd.DataFrame({"group": group, "owner": group + rng.normal(size=400) > 0.5})
        >>> fair = cfjax.Repair(lambda rows: 2.0 * rows["owner"], "group", max_effect=0.1).fit(X)
        >>> 0.08 < fair.effect_ <= 0.1
        True
    """

    effect_: float
    reading_: str | None
    results_: pd.DataFrame
    _mixture: fitting.Mixture
    _graders: list[str]
    _left_out: tuple[str, ...]
    _limit: float
    _filler: pd.DataFrame | None  # the attribute that an unaware repair gives every row

    def __init__(
        self,
        model: UserModel,
        sensitive: Names = None,
        *,
        max_effect: float,
        generator: GeneratorLike = None,
        unaware: bool = False,
        random_state: RandomState = 0,
    ) -> None:
        self.model = model
        self.sensitive = sensitive
        self.max_effect = max_effect
        self.generator = generator
        self.unaware = unaware
        self.random_state = random_state

    def fit(
        self, X: TableLike, y: object = None, sample_weight: object = None, *, groups: object = None
    ) -> Self:
        """Fits to rows like the model's inputs, with the attribute in a column or in `groups`.

        `y` measures the cost, and is learned from only by a generator with `label_unaffected=True`.
        """
        if not (isinstance(self.max_effect, numbers.Real) and self.max_effect >= 0):
            raise ValueError(f"max_effect must be a number, 0 or more; got {self.max_effect!r}")
        if (count := len(frames.as_pandas(X))) < fitting.FEWEST_ROWS:
            raise ValueError(f"a repair needs {fitting.FEWEST_ROWS} rows or more; got {count}")
        labels = None if y is None else frames.align(X, y)
        weights = examples.weights_of(X, sample_weight)
        outputs = self._study(X)
        truths = None if labels is None else examples.truths(outputs, labels)
        table, fitted = self._fit_generator(X, y, weights, groups), self.generator_._fitted
        positions, weights = examples.counted(weights, count)
        if fitted.source == "labels" and fitted.moves_parts and labels is None:
            raise ValueError(
                "a generator with label_unaffected=True is graded within labels: pass y"
            )
        counted = table if sample_weight is None else table.take(positions)
        population = Population.of(
            fitted, counted, weights, None if labels is None else labels[positions]
        )
        self.reading_ = self._reading(X, y, table)
        truths, seed = truths and [truth[positions] for truth in truths], seed_of(self.random_state)

        self._mixture, self.results_, self._graders = fitting.fit(
            seed, outputs, self.generator_, population, truths, float(self.max_effect), self.unaware
        )
        self.effect_ = float(np.max(self.results_.loc["repair", "effect"]))
        sample = Sample.draw(np.random.default_rng(seed), fitted, population, seed)
        found = omissions.find(seed, outputs, fitted, population.table, sample)
        self._left_out = tuple(dict.fromkeys(what for each in found for what in each))
        self._limit, self._outputs, self._filler = float(self.max_effect), outputs, None
        if self.unaware:
            first = table.take(np.arange(1))
            frame = first.become(fitted, first.rows, centred=True).frame.reset_index(drop=True)
            self._filler = frame.loc[:, frame.columns.map(str).isin(fitted.schema.groups.names)]
        for caveat in self._caveats():
            warnings.warn(caveat, stacklevel=2)
        return self

    def summary(self) -> str:
        """What it reached, what that cost, and what it is made of."""
        self._check_fitted()
        lines = [
            f"The total effect is {self.effect_:.3g}, within the limit of {self._limit:g}.",
            "On rows that the repair was not trained on, though the model may have been:",
            self.results_.rename_axis([None] * self.results_.index.nlevels).to_string(
                float_format="{:.4g}".format
            ),
            f"Each effect is the greatest by these graders: {'; '.join(self._graders)}.",
        ]
        if (embedding := self.generator_._fitted.embedding) and not embedding.links:
            lines.append("Their scatter is a guess, and may be too small: true pairs measure it.")
        for weights in self._mixture.weights:
            names = (
                NAMES
                if self._filler is None
                else ("the model without the attribute",) * 2 + NAMES[2:]
            )
            shares = (f"{weights[k]:.0%} {names[k]}" for k in np.argsort(-weights) if weights[k])
            lines.append(f"The repair is {' and '.join(shares)}.")
        return "\n".join([*lines, *filter(None, [self.reading_]), *self._caveats()])

    def _caveats(self) -> list[str]:
        return [
            f"The effect that is reached is incomplete: the model depends on {what}."
            for what in self._left_out
        ]

    def predict(self, X: TableLike, *, groups: object = None) -> np.ndarray:
        """The repaired predictions, or a classifier's decisions on them by its own rule."""
        table, outputs = self._read(X, groups), self._outputs
        if self._filler is None and np.all(self._mixture.weights[:, MODEL] == 1):
            return outputs.decide(outputs.merits(table.frame, ask=True))
        return outputs.decide(outputs.merits_by_rule(self._mixture(table)))

    def _probabilities(self, table: Table) -> np.ndarray | list[np.ndarray]:
        return self._outputs.probabilities(self._mixture(table))

    def _read(self, X: TableLike, groups: object) -> Table:
        self._check_fitted()
        if (self._limit, self._filler is not None) != (self.max_effect, bool(self.unaware)):
            raise ValueError("max_effect or unaware has changed since fit: fit again")
        if self._filler is None:
            return super()._read(X, groups)
        frame, names = frames.as_pandas(X), self._filler.columns
        same = self._filler.iloc[np.zeros(len(frame), int)].set_axis(frame.index)
        if not names.isin(self._columns).any():  # they came as groups
            return super()._read(X, same)
        if not hasattr(X, "columns"):  # an array may have the attribute's columns, or lack them
            known = (
                self._columns if frame.shape[1] >= len(self._columns) else self._columns.drop(names)
            )
            frame = frame.set_axis(known, axis=1) if frame.shape[1] == len(known) else frame
        return super()._read(
            pd.concat([frame.drop(columns=names, errors="ignore"), same], axis=1), None
        )
