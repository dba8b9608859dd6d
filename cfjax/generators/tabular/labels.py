"""Two readings of a label that goes with the group, between which the data cannot decide.

The attribute may cause the label, and then every difference between the groups is its effect. Or it
does not, and the sample just holds more of one label in one group. Then the groups are comparable
only within labels.
"""

import contextlib
import warnings

import numpy as np
import pandas as pd
from scipy import special
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from cfjax.tables import frames
from cfjax.tables.frames import TableLike

AFFECTED, UNAFFECTED = "the attribute may affect the label", "the label is unaffected"
TOOK = {
    AFFECTED: "The label goes with the group, and the data cannot say why. The generator takes it "
    "that the attribute may affect the label; label_unaffected=True takes the other reading.",
    UNAFFECTED: "The generator takes it that the attribute does not affect the label, and compares "
    "the groups within labels.",
}
UNSEEN = (
    "The generator saw no label, so it counts all that tells the groups' embeddings apart as the "
    "attribute's effect. If one group has more of some label or topic for other reasons, a "
    "repair can be worse than none: give y and label_unaffected=True, or pairs."
)

_FEW_CLASSES, _MOST_CLASSES, _ROWS_PER_CLASS = 20, 200, 50
_KNOTS, _MOST_ROWS, _CHANCE, _LEAST_LEFT = 5, 20_000, 1e-3, 0.02


def read(table: TableLike, y: object, *, needed: bool) -> np.ndarray | None:
    """The rows' labels. Unless they are `needed`, any that cannot be read count as none."""
    if needed and y is None:
        raise ValueError("label_unaffected=True compares rows within labels, so fit needs y")
    with contextlib.suppress(*([] if needed else [ValueError])):
        return frames.align(table, y)
    return None


def terms(y: np.ndarray) -> np.ndarray:
    """What a regression sees of labels: their classes, or numbers and kinks in their ranks."""
    blocks, most = [], np.clip(len(y) // _ROWS_PER_CLASS, _FEW_CLASSES, _MOST_CLASSES)
    for _, column in pd.DataFrame(y.reshape(len(y), -1)).infer_objects().items():
        counts = column.value_counts()
        is_number = column.dtype.kind in "iuf"
        if is_number and (
            len(counts) > most or (len(counts) > 2 and np.any(column != column.round()))
        ):
            ranks, knots = column.rank(pct=True).to_numpy()[:, None], np.arange(_KNOTS) / _KNOTS
            inner = column.clip(*column.quantile([0.001, 0.999], interpolation="nearest"))
            inner = ((inner - inner.mean()) / inner.std()).fillna(0)  # whatever its outliers
            blocks += [4 * np.maximum(ranks - knots, 0), inner]
        else:
            blocks.append(counts.index[:_MOST_CLASSES].get_indexer(column)[:, None])
            blocks[-1] = blocks[-1] == np.arange(min(len(counts), _MOST_CLASSES))
    return np.column_stack(blocks).astype(float)


def go_with_group(y: np.ndarray, a: np.ndarray, context: np.ndarray) -> bool:
    """Whether labels and groups are clearly tied, given the `context`, by Pillai's trace."""
    squares, freedom = _correlations(y, a, context)
    statistic = min(len(a), _MOST_ROWS) * squares.sum()
    return bool(freedom and special.chdtrc(freedom, statistic) < _CHANCE)


def overlap(y: np.ndarray, a: np.ndarray, context: np.ndarray) -> bool:
    """Whether the groups share labels, so that they can be compared within them."""
    return bool(_correlations(y, a, context)[0].max(initial=0) < 1 - _LEAST_LEFT)


def _correlations(y: np.ndarray, a: np.ndarray, context: np.ndarray) -> tuple[np.ndarray, int]:
    """The squared canonical ones between labels and groups, and their degrees of freedom."""
    rows = np.random.default_rng(0).permutation(len(a))[:_MOST_ROWS]

    def directions(x: np.ndarray) -> np.ndarray:
        left = x - context[rows] @ np.linalg.lstsq(context[rows], x)[0]
        found, sizes, _ = np.linalg.svd(left, full_matrices=False)
        return found[:, sizes > 1e-6]

    cross = directions(terms(y[rows])).T @ directions(np.eye(a.max() + 1)[a[rows]])
    return np.linalg.svd(cross, compute_uv=False) ** 2, cross.size


def balanced(y: np.ndarray, a: np.ndarray, context: np.ndarray) -> np.ndarray:
    """As many positions, of rows among which the label says nothing of the group.

    They are drawn by overlap weights, which fade out the labels that only one group has.
    """

    def chances(inputs: np.ndarray) -> np.ndarray:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model = LogisticRegression(C=100, max_iter=300, tol=1e-5).fit(inputs, a)
        return model.predict_proba(inputs).clip(1e-9)

    odds = chances(context) / chances(np.hstack([context, terms(y)]))
    weights = odds[np.arange(len(a)), a] / odds.sum(axis=1)
    # Systematic resampling keeps the counts best among rows that are alike.
    order = np.lexsort((np.random.default_rng(0).random(len(a)), weights, a))
    positions = order[frames.repeats(weights[order] / weights.mean())]
    counts = np.bincount(a[positions], minlength=a.max() + 1)
    return np.sort(
        np.concatenate([positions, *(np.flatnonzero(a == g) for g in np.flatnonzero(counts < 2))])
    )
