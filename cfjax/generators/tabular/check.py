"""Can a classifier tell counterfactual rows from real rows of the same group?"""

import dataclasses
from collections.abc import Callable

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score

from cfjax.generators.tabular.fitted import Fitted, hashes
from cfjax.generators.tabular.rows import held_out
from cfjax.tables import association
from cfjax.tables.rules import draw
from cfjax.tables.scales import Smooth
from cfjax.tables.schema import Rows

_FEWEST_ROWS, _MOST_ROWS, _FOLDS = 100, 4_000, 3
_TOLERATED, _BINS = 0.55, 64


@dataclasses.dataclass(frozen=True)
class Check:
    """How well a classifier tells a generator's rows from real ones that it was not fitted to.

    Passing shows that the rows are distributed rightly, and not that each individual's is right.

    Attributes:
        auc: The area under the ROC curve: 0.5 if it cannot tell, and 1 if it always can.
        stderr: The standard error of `auc`.
        rows: The number of held-out rows.
    """

    auc: float
    stderr: float
    rows: int

    @property
    def passed(self) -> bool:
        """Whether `auc` is less than two standard errors above 0.55."""
        return self.auc - 2 * self.stderr < _TOLERATED

    def __str__(self) -> str:
        return f"AUC {self.auc:.3f} ± {self.stderr:.3f} on {self.rows:,} held-out rows"


def rows_to_check(rng: np.random.Generator, a: np.ndarray) -> np.ndarray:
    """A mask of those to hold out, which are none if they would be too few."""
    test = held_out(rng, a, min(len(a) // 5, _MOST_ROWS))
    return test & (test.sum() >= _FEWEST_ROWS)


def trial(fit: Callable[[Rows, int], Fitted], rows: Rows, seed: int) -> tuple[Fitted, Check | None]:
    """Fits to most rows, and checks on the rest if they are enough."""
    rng = np.random.default_rng(seed)
    if not (test := rows_to_check(rng, rows.a)).any():
        return fit(rows, seed), None
    # Some rows come twice, so that a fit to all of them can use the same compiled code.
    fitted = fit(rows.take(np.resize(rng.permutation(np.flatnonzero(~test)), len(test))), seed)
    return fitted, _check(rng, fitted, rows.take(np.flatnonzero(test)))


def recheck(fitted: Fitted, rows: Rows, seed: int) -> Check | None:
    """Checks a finished fit on other rows, which may have drifted from those that it saw.

    If it was fitted within labels, the rows must be balanced in them.
    """
    if not fitted.moves or not (fitted.is_comparable or fitted.source == "labels"):
        return None
    rng = np.random.default_rng(seed)
    test = np.flatnonzero(held_out(rng, rows.a, min(len(rows.a), _MOST_ROWS)))
    return _check(rng, fitted, rows.take(test)) if len(test) >= _FEWEST_ROWS else None


def _check(rng: np.random.Generator, fitted: Fitted, real: Rows) -> Check:
    # With p = P(group | unaffected), moving a row to another group drawn by p, and weighting both
    # copies by 1 − p(own group), gives real and moved rows the same groups and unaffected columns.
    count, chances = len(real.a), fitted.weights(real)
    chances[np.arange(count), real.a] = 0
    moved = fitted.move(real, draw(chances, rng.random(count)), rng)
    inputs = np.vstack([np.c_[fitted.schema.parts_of(rows, rng), rows.a] for rows in (real, moved)])
    if fitted.embedding:  # the trees' own binning of weighted rows would take most of the time
        more = np.vstack([fitted.vector_coordinates(rows) for rows in (real, moved)])
        inputs = np.column_stack([inputs, *(association.bins(x, _BINS) for x in more.T)])
    known = ~np.isnan(inputs).all(axis=0)
    is_moved, weights = np.repeat([False, True], count), np.tile(chances.sum(axis=1) + 1e-9, 2)
    labelled = np.array([*(field.scale is None for field in fitted.schema.parts), True])
    labelled = np.pad(labelled, (0, inputs.shape[1] - len(labelled)))
    # Copies of a row share a fold, or the classifier would know them by heart.
    smooth = fitted.embedding or any(isinstance(part.scale, Smooth) for part in fitted.schema.parts)
    people = pd.factorize(hashes(real))[0] if smooth else np.arange(count)
    folds, scores = np.tile(rng.permutation(count)[people] % _FOLDS, 2), np.empty(2 * count)
    for test in folds == np.arange(_FOLDS)[:, None]:
        model = HistGradientBoostingClassifier(
            max_iter=60,
            max_leaf_nodes=12,
            max_bins=127,
            categorical_features=labelled[known],
            early_stopping=False,
            random_state=0,
        )
        model.fit(inputs[~test][:, known], is_moved[~test], weights[~test] / weights.mean())
        scores[test] = model.decision_function(inputs[test][:, known])
    effective = weights[:count].sum() ** 2 / np.sum(np.bincount(people, weights[:count]) ** 2)
    auc = roc_auc_score(is_moved, scores, sample_weight=weights)
    return Check(float(auc), float(np.sqrt(1 / (6 * effective))), count)
