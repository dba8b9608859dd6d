"""A generator fitted to a table, over the numbers that its schema reads."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np
import pandas as pd
from scipy import special
from sklearn.linear_model import LogisticRegression

from cfjax.generators.base import Generator
from cfjax.generators.operations import MARGIN
from cfjax.generators.tabular import stages
from cfjax.generators.tabular.causal import Causal
from cfjax.generators.transport import context
from cfjax.tables.imputation import Imputer
from cfjax.tables.scales import Grid
from cfjax.tables.schema import Rows, Schema

Draw = np.ndarray | np.random.Generator

_DRAWS, _ROUNDING_DRAWS = 32, 8
_BATCH_CELLS = 2_000_000


@dataclasses.dataclass(frozen=True)
class Fitted:
    """Everything that is needed to move rows.

    Attributes:
        schema: The table's columns and groups.
        imputer: What the stages see in place of missing cells.
        propensity: The weights of a logistic regression of the group on the unaffected columns.
        seed: Fixes the draws.
        stages: Empty if no column is affected, or if an SCM moves them.
        causal: That SCM.
    """

    schema: Schema
    imputer: Imputer
    propensity: np.ndarray
    seed: int
    stages: "tuple[stages.Stage, ...]" = ()
    causal: Causal | None = None

    @classmethod
    def start(cls, seed: int, schema: Schema, rows: Rows, counts: np.ndarray) -> Self:
        """All but the stages. `counts` are the groups' sizes in the table that `rows` came from."""
        x = schema.encode(rows, np.full_like(rows.numbers, 0.5), fitting=True)
        ordered = np.array([field.scale is not None for field in schema.fields], bool)
        affected = np.array([field.affected for field in schema.fields], bool)
        imputer = Imputer.fit(x, rows.a, ordered, affected)
        inputs = cls(schema, imputer, np.empty(0), seed)._context(rows)
        weights = np.zeros((inputs.shape[1], len(counts)))
        weights[0] = np.log(counts)
        if inputs.shape[1] > 1:
            model = LogisticRegression(solver="newton-cholesky").fit(inputs[:, 1:], rows.a)
            weights[0] -= np.log(np.bincount(rows.a))
            weights[:, -len(model.coef_) :] += np.vstack([model.intercept_, model.coef_.T])
        return cls(schema, imputer, weights, seed)

    def training_rows(self, rows: Rows, seed: int) -> np.ndarray:
        """Rows in the schema's layout, with ties spread and gaps filled at random."""
        rng = np.random.default_rng(seed)
        x = self.schema.encode(rows, rng.random(rows.numbers.shape), fitting=True)
        return self.schema.expand(self.imputer.borrow(rng, x, rows.a))

    def fit(
        self, generators: Sequence[Generator], rows: Rows, seed: int, progress: str | None = None
    ) -> Self:
        """The same with these stages, fitted to `rows`."""
        x = self.training_rows(rows, seed)
        fits = (stages.fit(seed, g, self.schema.layout, x, rows.a, progress) for g in generators)
        return dataclasses.replace(self, stages=tuple(fits), causal=None)

    def refit(self, rows: Rows, seed: int) -> Self:
        """The same design, fitted to other rows."""
        if self.causal is None:
            return self.fit(self.generators, rows, seed)
        return dataclasses.replace(self, causal=self.causal.refit(seed, self.complete(rows, seed)))

    def complete(self, rows: Rows, seed: int | None = None) -> Rows:
        """Rows with stand-ins in their gaps: the likeliest, or with a seed, random ones."""
        if not (gaps := np.isnan(rows.numbers)).any():
            return rows
        x = self.schema.encode(rows, np.full_like(rows.numbers, 0.5))
        if seed is None:
            x = self.imputer.fill(x, rows.a)
        else:
            x = self.imputer.borrow(np.random.default_rng(seed), x, rows.a)
        columns = zip(self.schema.fields, x.T, strict=True)
        filled = np.column_stack([f.scale.decode(v) if f.scale else v for f, v in columns])
        if labelled := [i for i, f in enumerate(self.schema.fields) if f.labels]:
            filled[:, labelled] = filled[:, labelled].round()
        return Rows(np.where(gaps, filled, rows.numbers), rows.a)

    @property
    def moves(self) -> bool:
        """Whether any column but the attribute changes."""
        return any(field.affected for field in self.schema.fields)

    @property
    def generators(self) -> list[Generator]:
        """The stages without their parameters."""
        return [stage.generator for stage in self.stages]

    @property
    def num_groups(self) -> int:
        """The number of groups."""
        return len(self.schema.groups.members)

    @property
    def draws(self) -> int:
        """How many draws stand for a row's counterfactual distribution."""
        moving = [field for field in self.schema.fields if field.affected]
        if any(field.column.discrete for field in moving):
            return _DRAWS
        if self.causal and self.causal.hides_noise:
            return _DRAWS
        return _ROUNDING_DRAWS if any(isinstance(field.scale, Grid) for field in moving) else 1

    def weights(self, rows: Rows) -> np.ndarray:
        """P(group | the unaffected columns), of shape (rows, groups)."""
        return special.softmax(self._context(rows) @ self.propensity, axis=1)

    def coordinates(self, rows: Rows, noise: np.ndarray | float = 0.5) -> np.ndarray:
        """Rows in the schema's layout."""
        x = self.schema.encode(rows, np.broadcast_to(noise, rows.numbers.shape))
        return self.schema.expand(self.imputer.fill(x, rows.a))

    def move(self, rows: Rows, to: np.ndarray, draw: Draw) -> Rows:
        """What the rows would have been in the groups `to`.

        Args:
            rows: What the schema read.
            to: A group for each row.
            draw: Signed integers say which of the `draws` each row takes. Those are the same for
                all rows, so a mean over them changes smoothly with the row. Unsigned ones are
                `hashes`, and a random generator gives independent draws.
        """
        numbers, leaving = rows.numbers.copy(), np.flatnonzero(to != rows.a)
        for batch in self._batches(leaving) if self.moves else ():
            own = draw[batch] if isinstance(draw, np.ndarray) else draw
            numbers[batch] = self._run(rows.take(batch), to[batch], own)[0]
        return Rows(numbers, to)

    def codes(self, rows: Rows, draw: np.ndarray) -> np.ndarray:
        """What the generator infers of each individual, with `draw` as in `move`."""
        if not self.moves:
            return self.coordinates(rows)
        batches = self._batches(np.arange(len(rows.a)))
        return np.vstack([self._run(rows.take(b), rows.a[b], draw[b])[1] for b in batches])

    def _batches(self, positions: np.ndarray) -> list[np.ndarray]:
        size = max(1024, _BATCH_CELLS // self.schema.layout.size)
        return [positions[start : start + size] for start in range(0, len(positions), size)]

    def _run(self, rows: Rows, to: np.ndarray, draw: Draw) -> tuple[np.ndarray, ...]:
        """The moved rows' numbers, and their codes."""
        if self.causal:
            noise = self._noise(draw, len(to), self.causal.replay.noise_size)
            numbers, codes = self.causal.run(self.complete(rows), to, noise)
            stays = self.coordinates(rows)[:, ~self.schema.layout.affected]
            return np.where(np.isnan(rows.numbers), np.nan, numbers), np.hstack([stays, codes])
        fields = len(self.schema.fields)
        size = fields + sum(generator.noise_size for generator in self.generators)
        first, rest = np.hsplit(self._noise(draw, len(to), size), [fields])
        x = self.coordinates(rows, first)
        x, codes = stages.move(self.stages, self.schema.layout, x, rows.a, to, rest)
        return self.schema.decode(x, rows), codes

    def _noise(self, draw: Draw, count: int, size: int) -> np.ndarray:
        if isinstance(draw, np.random.Generator):
            return draw.uniform(MARGIN, 1 - MARGIN, (count, size))
        if draw.dtype == np.uint64:
            salts = np.random.default_rng(self.seed).integers(2**64, size=size, dtype=np.uint64)
            bits = pd.util.hash_array((draw[:, None] ^ salts).ravel()).reshape(count, size)
            return MARGIN + (1 - 2 * MARGIN) * (bits / 2.0**64)
        middles = np.tile((np.arange(self.draws)[:, None] + 0.5) / self.draws, size)
        return np.random.default_rng(self.seed).permuted(middles, axis=0)[draw]  # a Latin hypercube

    def _context(self, rows: Rows) -> np.ndarray:
        columns = [field.column for field in self.schema.fields]
        sizes = [column.size for column in columns]
        given = np.repeat(np.array([not column.affected for column in columns], bool), sizes)
        if not given.any():
            return np.ones((len(rows.a), 1))
        numeric = np.repeat([column.kind == "continuous" for column in columns], sizes)
        return context(self.coordinates(rows)[:, given], numeric[given])


def hashes(rows: Rows, index: pd.Index | None = None) -> np.ndarray:
    """A number for each row, from its own cells and, if given, its own label."""
    cells = np.column_stack([np.nan_to_num(rows.numbers, nan=np.inf) + 0.0, rows.a])
    frame = pd.DataFrame(cells, None if index is None else index.to_flat_index().map(str))
    return pd.util.hash_pandas_object(frame, index=index is not None).to_numpy()
