"""What the unaffected columns say about a row's prediction and its group."""

import contextlib
import itertools
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, spatial
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from threadpoolctl import threadpool_limits

from cfjax.fairness.models import Outputs
from cfjax.fairness.worlds import Table
from cfjax.generators.tabular.fitted import Fitted
from cfjax.tables.schema import by_name

_BANDS, _MOST_CROSSED, _HINTS = 4, 8, 3


class Column(NamedTuple):
    """An unaffected column: numbers, or the codes of its levels."""

    numbers: np.ndarray
    has_levels: bool

    @property
    def bands(self) -> np.ndarray:
        """Its levels, or its quartiles."""
        x = self.numbers
        if not self.has_levels and len(np.unique(x)) > 2 * _BANDS:
            x = np.where(np.isnan(x), -1, np.digitize(x, np.nanquantile(x, _shares(_BANDS))))
        return np.unique(x, return_inverse=True)[1]

    @property
    def standard(self) -> np.ndarray:
        """Its numbers standardised, with 0 for a missing one."""
        x = pd.Series(self.numbers)
        return ((x - x.mean()) / x.std()).fillna(0).to_numpy()

    @property
    def basis(self) -> sparse.csr_array:
        """What a linear model sees of it: its levels, or a line with kinks."""
        x, gaps = self.standard, np.isnan(self.numbers)
        if self.has_levels or gaps.all():
            return sparse.csr_array((np.ones(len(x)), (np.arange(len(x)), self.bands)))
        kinks = abs(x[:, None] - np.quantile(x, _shares(6)))
        return sparse.csr_array(np.column_stack([x, kinks, gaps]))


def columns(fitted: Fitted, table: Table) -> list[Column]:
    """The unaffected ones. Levels are read from the cells, so that unseen ones stay apart."""
    cells = by_name(fitted.schema.block.rest(table.frame))
    return [
        Column(1.0 * pd.factorize(cells[field.name])[0], True)
        if field.labels
        else Column(numbers, False)
        for field, numbers in zip(fitted.schema.fields, table.rows.numbers.T, strict=True)
        if not field.affected
    ]


def side_by_side(given: list[Column]) -> np.ndarray:
    """An order of the rows in which neighbours are alike."""
    return spatial.cKDTree(_ranks([column.numbers for column in given]), leafsize=1).indices


def hints(
    rng: np.random.Generator, model: Outputs, fitted: Fitted, frame: pd.DataFrame
) -> list[np.ndarray]:
    """The model's own functions of the unaffected columns: every other cell is one fixed row's."""
    fixed, found = {field.name for field in fitted.schema.fields if not field.affected}, []
    for donor in rng.integers(len(frame), size=_HINTS):
        rows = frame.iloc[np.full(len(frame), donor)].copy()
        for place in np.flatnonzero(frame.columns.map(str).isin(fixed)):
            rows.isetitem(place, frame.iloc[:, place].array)
        with contextlib.suppress(Exception):  # a model may refuse rows that could not exist
            found += [*model(rows).T]
    return found


def stratifications(given: list[Column], rows: int) -> list[np.ndarray]:
    """None, each column, and all together. Strata reveal effects whose signs would cancel."""
    bands = [column.bands for column in given]
    joint = [np.unique(bands, axis=1, return_inverse=True)[1].ravel()] if len(bands) > 1 else []
    return [np.zeros(rows, int), *bands, *joint]


@threadpool_limits.wrap(1, "blas")  # its idle threads would hold up the forest's
def adjust(
    seed: int, given: list[Column], hints: list[np.ndarray], y: np.ndarray, member: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The predictions less what the columns explain, and each group's chance given the columns."""
    plain = [column.standard for column in given if not column.has_levels or column.bands.max() < 2]
    products = [x * z for x, z in itertools.combinations(plain[:_MOST_CROSSED], 2)]
    more = [*products, *(Column(hint, False).standard for hint in hints if np.ptp(hint))]
    blocks = [*(column.basis for column in given), *(x[:, None] for x in more)]
    basis, spread = sparse.hstack(blocks, format="csr"), y.std(axis=0) + 1e-300
    logistic = LogisticRegression(solver="newton-cg", max_iter=1000, tol=1e-3)
    guesses = logistic.fit(basis, member.argmax(axis=1)).predict_proba(basis)
    basis = sparse.hstack([basis, sparse.csr_array(guesses)], format="csr")
    targets = np.column_stack([(y - y.mean(axis=0)) / spread, member])
    linear = Ridge(1e-3, solver="lsqr", tol=1e-8).fit(basis, targets).predict(basis)
    inputs = _ranks([*(column.numbers for column in given), linear])
    forest = RandomForestRegressor(
        40,
        min_samples_leaf=max(5, round(len(y) ** 0.5 / 4)),
        max_features=0.5,
        n_jobs=-1,
        oob_score=lambda *_: 0.0,
        random_state=seed,
    )
    expected = linear + forest.fit(inputs, targets - linear).oob_prediction_
    (means, chances), left = np.hsplit(expected, [y.shape[1]]), targets - expected
    # The means hold the groups' own effect, through their chances. That part is put back.
    effects = np.linalg.lstsq(left[:, y.shape[1] :], left[:, : y.shape[1]], rcond=1e-4)[0]
    return y - spread * (means - chances @ effects), chances.clip(1e-6, 1)


def _shares(parts: int) -> np.ndarray:
    return np.arange(1, parts) / parts


def _ranks(columns: list[np.ndarray]) -> np.ndarray:
    """Side by side, from 0 to 1. A missing cell is 0."""
    return pd.DataFrame(np.column_stack(columns)).rank(pct=True).fillna(0).to_numpy()
