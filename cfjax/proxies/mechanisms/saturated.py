"""A table with a law for each combination of a discrete variable's discrete causes.

Its first axes are the causes'. `edges` has, for each cause, the numbers that part its levels. A
hidden cause is a normal, which its edges cut into states.
"""

import dataclasses

import jax
import numpy as np
from scipy import special

from cfjax._arrays import Array, module_of
from cfjax.proxies.mechanisms.base import Causes, Score, above, between, place
from cfjax.proxies.mechanisms.labels import Choice


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LabelTable(Choice):
    """For a category that has causes. `table` holds logits."""

    edges: tuple[Array, ...]
    table: Array

    def logits(self, causes: Causes, shape: tuple[int, ...] = ()) -> Array:
        return _row(self, causes, shape)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StepTable:
    """For any other variable. `table` holds the cuts of one normal into its rising `numbers`."""

    edges: tuple[Array, ...]
    table: Array
    numbers: Array
    is_label: bool = dataclasses.field(metadata={"static": True})

    def __call__(self, causes: Causes, u: Array) -> Array:
        """One unit's number, or that of each."""
        return self.numbers[above(u, _row(self, causes, u.shape))]

    def _abduct(self, causes: Causes, x: np.ndarray, uniform: np.ndarray) -> tuple[Array, ...]:
        ends = [(0, 0)] * len(self.edges) + [(1, 1)]
        cuts = np.pad(self.table, ends, constant_values=(-np.inf, np.inf))
        cell, level = tuple(map(above, causes, self.edges)), place(x, self.numbers)
        return between(cuts[*cell, level], cuts[*cell, level + 1], uniform[:, 0])

    def score(self, causes: Causes, x: np.ndarray, uniform: np.ndarray) -> Score:
        u, log_likelihood = self._abduct(causes, x, uniform)
        if not self.is_label:
            return Score(log_likelihood, special.ndtr(u)[:, None])
        chances = np.diff(special.ndtr(_row(self, causes, x.shape)), prepend=0, append=1)
        return Score(
            log_likelihood, ((x[:, None] == self.numbers) - chances)[:, -uniform.shape[1] :]
        )

    def draw(self, causes: Causes, uniform: np.ndarray) -> np.ndarray:
        return self(causes, special.ndtri(uniform[:, 0]))

    def move(
        self, before: Causes, after: Causes, x: np.ndarray, uniform: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        u, _ = self._abduct(before, x, uniform)
        return self(after, u), u[:, None]


Table = LabelTable | StepTable


def _row(own: Table, causes: Causes, shape: tuple[int, ...]) -> Array:
    row = own.table[tuple(map(above, causes, own.edges))]
    return module_of(row).broadcast_to(row, (*shape, row.shape[-1]))


def cuts(chances: np.ndarray) -> np.ndarray:
    """Where a standard normal is cut to give the laws in the last axis."""
    below = np.cumsum(chances, axis=-1)[..., :-1]
    beyond = np.cumsum(chances[..., ::-1], axis=-1)[..., -2::-1]
    return np.sign(beyond - below) * special.ndtri(np.minimum(below, beyond).clip(1e-15, 0.5))
