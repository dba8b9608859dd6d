"""Fits an audit into a limit on the model's calls."""

from typing import NamedTuple

import numpy as np

from cfjax.fairness.auditing import uncertainty
from cfjax.fairness.auditing.measures import MOST_ROUNDS
from cfjax.generators.tabular.fitted import Fitted
from cfjax.generators.tabular.rows import stratified

_SHARE, _FEWEST_SAMPLED, _FEWEST_IN_GROUP = 0.3, 10, 10
_RIVALS = 5  # other generators, and the other reading of the label


def suspects(fitted: Fitted) -> int:
    """How many samples are set aside to test whether the model reads cells that never move."""
    return 0 if fitted.edit else len(fitted.schema.carried) + 1


class Ration(NamedTuple):
    """The rows to audit, their weights, and the rows that each further sample may have."""

    positions: np.ndarray
    weights: np.ndarray
    sample: int

    @classmethod
    def plan(
        cls,
        seed: int,
        calls: int,
        fitted: Fitted,
        a: np.ndarray,
        *,
        asks: int,
        is_aware: bool,
        has_pairs: bool,
    ) -> "Ration":
        """Most calls go to the headline. Every count here is an upper bound.

        Args:
            seed: Fixes the rows.
            calls: The limit.
            fitted: The generator.
            a: Each row's group.
            asks: The calls that a real row takes: two, if the model's decision rule is to be seen.
            is_aware: Whether the model is given the attribute.
            has_pairs: Whether true pairs are to be graded.
        """
        count, schema = fitted.num_groups, fitted.schema
        visits = min(count - 1, MOST_ROUNDS)
        for_row = asks + visits + is_aware * (visits + (count - 1) * (count - 1 > visits))
        columns = len(schema.fields) + len(schema.carried) + 2
        for_sample = 1 + columns + suspects(fitted) + 3 * has_pairs + fitted.can_scatter
        if not fitted.edit:
            for_sample += 2 + uncertainty.REFITS[1] + uncertainty.PERMUTATIONS[1] + _RIVALS

        def cost(sample: float) -> float:
            """A sample keeps more of small groups, and two rows for each pair of groups."""
            return for_sample * ((1 + min(count / 8, 1)) * sample + 2 * count * (count - 1))

        def affords(left: float) -> int:
            return int((left - cost(0)) / (cost(1) - cost(0)))

        sample = max(affords(max(_SHARE * calls, calls - for_row * len(a))), _FEWEST_SAMPLED)
        rows, fewest = (calls - cost(sample)) // for_row, min(_FEWEST_IN_GROUP * count, len(a))
        if rows < fewest + count * (fewest < len(a)):
            least = cost(_FEWEST_SAMPLED) + for_row * (fewest + count)
            raise ValueError(
                f"max_calls={calls:,} is too few: an audit of this table needs about {least:,.0f}"
            )
        if rows >= len(a):
            return cls(np.arange(len(a)), np.ones(len(a)), sample)
        sizes = int(rows - count), int((rows - count) / 1.25)
        each = (stratified(np.random.default_rng(seed), a, size) for size in sizes)
        positions = next(found for found in each if len(found) <= rows)
        weights = (np.bincount(a) / np.bincount(a[positions]))[a[positions]]
        return cls(positions, weights, sample)
