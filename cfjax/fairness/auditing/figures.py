"""The fields of a report, from which its words, its page and its JSON are made."""

import dataclasses
from collections.abc import Hashable
from typing import Any, Self

import numpy as np
import pandas as pd

from cfjax.generators.tabular.estimator import CounterfactualGenerator


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Figures:
    """`Report` says what each is."""

    total_effect: float
    total_effect_interval: tuple[float, float]
    direct_effect: float
    lower_bound: float
    refuted: bool
    left_out: tuple[str, ...]
    permuted_effect: float
    permuted_spread: float
    effect_range: tuple[float, float]
    flip_rate: float | None
    flip_rate_interval: tuple[float, float] | None
    gain_rate: float | None
    loss_rate: float | None
    permuted_flip_rate: float | None
    positive: object
    impact_reference: Hashable
    threshold: float | None
    reference: Hashable
    error: float | None
    error_kind: str | None
    fidelity: dict[str, float] | None
    group_metrics: pd.DataFrame
    decomposition: pd.DataFrame
    by_group: pd.DataFrame
    by_pair: pd.DataFrame
    by_generator: pd.DataFrame
    by_reading: pd.DataFrame | None
    on_pairs: pd.DataFrame | None
    by_column: pd.DataFrame
    changes: pd.DataFrame
    top_rows: pd.DataFrame
    trade_off: pd.DataFrame | None
    row_effects: pd.Series
    output: Hashable
    outputs: dict[Hashable, Self] = dataclasses.field(default_factory=dict)
    generator: CounterfactualGenerator
    notes: tuple[str, ...]
    record: dict[str, Any]
    _classes: list
    _corrected: bool
    _has_bound: bool
    _spread: float
    _weights: np.ndarray

    @property
    def _each(self) -> list[Self]:
        return [*self.outputs.values()] or [self]
