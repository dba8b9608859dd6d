"""Stand-ins for missing cells. A generator moves them, and one shows only if its cell is filled."""

from typing import NamedTuple

import numpy as np
import pandas as pd

_SPREAD = (np.arange(64) + 0.5) / 64


class Imputer(NamedTuple):
    """Predicts a coordinate linearly from the others, and a level by its group's commonest.

    Attributes:
        centres: Of shape (groups, fields).
        slopes: Of shape (fields, fields), and 0 for levels.
        residuals: Quantiles of what the predictions miss by, of shape (groups, quantiles, fields).
    """

    centres: np.ndarray
    slopes: np.ndarray
    residuals: np.ndarray

    @classmethod
    def fit(
        cls, x: np.ndarray, a: np.ndarray, ordered: np.ndarray, affected: np.ndarray
    ) -> "Imputer":
        """Learns from coordinates with NaN in them. An unaffected stand-in is the same for all."""

        def centre(rows: np.ndarray) -> pd.Series:
            frame = pd.DataFrame(rows)
            return frame.mean().where(ordered, frame.loc[:, ~ordered].mode().max())

        overall = centre(x).fillna(0)
        centres = np.array([centre(x[a == group]).fillna(overall) for group in range(a.max() + 1)])
        centres = np.where(affected, centres, overall)
        centred = np.nan_to_num(x - centres[a]) * ordered
        precision = np.linalg.inv(centred.T @ centred / len(x) + 1e-3 * np.eye(x.shape[1]))
        slopes = (np.eye(x.shape[1]) - precision / np.diag(precision)) * affected
        errors = pd.DataFrame(x - cls(centres, slopes, np.empty(0)).predict(x, a))
        each = (
            errors[a == group].quantile(_SPREAD, interpolation="nearest")
            for group in range(len(centres))
        )
        return cls(centres, slopes, np.nan_to_num([*each]) * affected)

    def predict(self, x: np.ndarray, a: np.ndarray) -> np.ndarray:
        """Every cell's prediction from the rest of its row."""
        return self.centres[a] + np.nan_to_num(x - self.centres[a]) @ self.slopes

    def fill(self, x: np.ndarray, a: np.ndarray, noise: np.ndarray | float = 0.5) -> np.ndarray:
        """Puts in each gap its prediction, and the residual that a uniform number picks."""
        if not (gaps := np.isnan(x)).any():
            return x
        places = np.asarray(noise * self.residuals.shape[1]).astype(int)
        residuals = self.residuals[a[:, None], places, np.arange(x.shape[1])]
        return np.where(gaps, self.predict(x, a) + residuals, x)

    def borrow(self, rng: np.random.Generator, x: np.ndarray, a: np.ndarray) -> np.ndarray:
        """Fills each gap from a row of its group with a like prediction, which keeps the spread."""
        predictions = self.predict(x, a)
        filled = np.where(np.isnan(x), predictions, x)
        for field in np.flatnonzero(np.isnan(x).any(axis=0)):
            ranked = np.lexsort((rng.random(len(x)), predictions[:, field]))
            by_group = pd.Series(x[ranked, field]).groupby(a[ranked])
            donated = by_group.ffill().fillna(by_group.bfill()).to_numpy()
            filled[ranked, field] = np.where(np.isnan(donated), filled[ranked, field], donated)
        return filled
