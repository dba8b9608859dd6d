"""A generator fitted to a table, over the numbers that its schema reads."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import special
from sklearn.linear_model import LogisticRegression

from cfjax.generators.operations import MARGIN
from cfjax.generators.tabular import stages
from cfjax.generators.tabular.causal import Causal
from cfjax.generators.tabular.rows import runs
from cfjax.generators.tabular.stages import Design
from cfjax.generators.transport import context
from cfjax.tables.imputation import Imputer
from cfjax.tables.rules import Columns
from cfjax.tables.scales import Grid
from cfjax.tables.schema import Rows, Schema, stack

Draw = np.ndarray | np.random.Generator

_DRAWS, _ROUNDING_DRAWS = 32, 8
_BATCH_CELLS = 2**20


class _Encoded(NamedTuple):
    """One draw of some rows, as a generator is about to see them."""

    seen: Columns  # every column that the encoding knows
    numbers: np.ndarray  # the parts
    unknown: np.ndarray  # a mask of the missing cells and the unseen levels
    x: np.ndarray  # the parts' coordinates, with stand-ins for those
    inner: np.ndarray  # the generator's noise
    outer: np.ndarray  # the encoding's noise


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
        x = schema.encoding.encode(schema.parts_of(rows, np.random.default_rng(seed)), fitting=True)
        ordered = np.array([part.scale is not None for part in schema.parts], bool)
        affected = np.array([part.affected for part in schema.parts], bool)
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
        rng, encoding = np.random.default_rng(seed), self.schema.encoding
        numbers = self.schema.parts_of(rows, rng)
        x = encoding.encode(numbers, rng.random(numbers.shape), fitting=True)
        return encoding.expand(self.imputer.borrow(rng, x, rows.a))

    def fit(
        self, generators: Sequence[Design], rows: Rows, seed: int, progress: str | None = None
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

    def complete(self, rows: Rows, seed: int) -> Rows:
        """The rows' parts, with random stand-ins for what is not known."""
        rng = np.random.default_rng(seed)
        x = self.schema.encoding.encode(numbers := self.schema.parts_of(rows, rng))
        filled = self.imputer.borrow(rng, x, rows.a)
        return Rows(self._stand_ins(numbers, np.isnan(x), filled), rows.a)

    @property
    def moves(self) -> bool:
        """Whether any column but the attribute changes."""
        return any(part.affected for part in self.schema.parts)

    @property
    def generators(self) -> list[Design]:
        """The stages without their parameters."""
        return [stage.generator for stage in self.stages]

    @property
    def num_groups(self) -> int:
        """The number of groups."""
        return len(self.schema.groups.members)

    @property
    def draws(self) -> int:
        """How many draws stand for a row's counterfactual distribution."""
        moving = [field for field in self.schema.parts if field.affected]
        if any(field.column.discrete for field in moving):
            return _DRAWS
        if self.causal and self.causal.hides_noise:
            return _DRAWS
        return _ROUNDING_DRAWS if any(isinstance(field.scale, Grid) for field in moving) else 1

    def weights(self, rows: Rows) -> np.ndarray:
        """P(group | the unaffected columns), of shape (rows, groups)."""
        return special.softmax(self._context(rows) @ self.propensity, axis=1)

    def coordinates(self, rows: Rows) -> np.ndarray:
        """Rows in the schema's layout."""
        x = self.schema.encoding.encode(self.schema.parts_of(rows))
        return self.schema.encoding.expand(self.imputer.fill(x, rows.a))

    def blind_coordinates(self, rows: Rows) -> np.ndarray:
        """The same, with stand-ins for missing cells that do not depend on the row's group."""
        return (
            self.coordinates(Rows(rows.numbers, np.zeros_like(rows.a)))
            if self.schema.parts
            else rows.numbers
        )

    def move(self, rows: Rows, to: np.ndarray, draw: Draw) -> Rows:
        """What the rows would have been in the groups `to`.

        Args:
            rows: What the schema read.
            to: A group for each row.
            draw: Signed integers say which of the `draws` each row takes. Those are the same for
                all rows, so a mean over them changes smoothly with the row. Unsigned ones are
                `hashes`, and a random generator gives independent draws.
        """
        numbers, leaving = rows.numbers.copy(order="F"), np.flatnonzero(to != rows.a)
        for batch in self._batches(leaving) if self.moves else ():
            own = draw[batch] if isinstance(draw, np.ndarray) else draw
            numbers[batch] = self._move(rows.take(batch), to[batch], own)
        return Rows(numbers, to)

    def outcomes(self, rows: Rows, to: np.ndarray) -> tuple[np.ndarray, Rows, np.ndarray]:
        """What the rows would have been in the other groups `to`, over all the fixed `draws`.

        Returns:
            For each distinct outcome: the position of its row, the outcome, and its probability.
        """
        if not self.moves:
            return np.arange(len(to)), Rows(rows.numbers, to), np.ones(len(to))
        draws, found = self.draws, []
        for batch in self._batches(np.arange(len(to)), draws):
            row = batch.repeat(draws)
            numbers = self._move(rows.take(row), to[row], np.tile(np.arange(draws), len(batch)))
            keys = row.astype(np.uint64)
            for column in numbers.T:
                keys = pd.util.hash_array(keys) ^ column.view(np.uint64)
            which = pd.factorize(keys, size_hint=len(keys) // 4)[0]  # in the order of appearance
            first = runs(np.maximum.accumulate(which))[0]
            found.append((row[first], numbers.T.take(first, axis=1), np.bincount(which) / draws))
        row, columns, chances = map(np.hstack, zip(*found, strict=True))
        return row, Rows(columns.T, to[row]), chances

    def codes(self, rows: Rows, draw: np.ndarray) -> np.ndarray:
        """What the generator infers of each individual, with `draw` as in `move`."""
        if not self.moves:
            return self.coordinates(rows)
        batches = self._batches(np.arange(len(rows.a)))
        return np.vstack([self._codes(rows.take(batch), draw[batch]) for batch in batches])

    def _batches(self, positions: np.ndarray, copies: int = 1) -> list[np.ndarray]:
        size = max(4096, _BATCH_CELLS // self.schema.layout.size) // copies
        return [positions[start : start + size] for start in range(0, len(positions), size)]

    def _encode(self, rows: Rows, draw: Draw) -> _Encoded:
        encoding, count = self.schema.encoding, len(self.schema.parts)
        if self.causal:
            sizes = [count * bool(encoding.missing), self.causal.replay.noise_size]
        else:
            sizes = [count, sum(generator.noise_size for generator in self.generators)]
        noise = self._noise(draw, len(rows.a), sum(sizes) + encoding.noise_size)
        cells, inner, outer = np.hsplit(noise, np.cumsum(sizes))
        seen = encoding.split(self.schema.columns(rows), outer)
        numbers, places = stack(seen, encoding.parts, len(rows.a)), cells if sizes[0] else 0.5
        x = encoding.encode(numbers, places)
        filled = self.imputer.fill(x, rows.a, places)
        return _Encoded(seen, numbers, np.isnan(x), filled, inner, outer)

    def _move(self, rows: Rows, to: np.ndarray, draw: Draw) -> np.ndarray:
        encoding = self.schema.encoding
        seen, numbers, unknown, x, inner, outer = self._encode(rows, draw)
        before = self._stand_ins(numbers, np.isnan(numbers), x)
        if self.causal:
            whole = Rows(self._stand_ins(numbers, unknown, x), rows.a)
            after = self.causal.run(whole, to, inner)[0]
            after = np.where(unknown & ~np.isnan(numbers), numbers, after)
        else:
            x = stages.move(self.stages, encoding.layout, encoding.expand(x), rows.a, to, inner)
            after = encoding.decode(x, before)
        return stack(encoding.join(seen, before, after, to, outer), self.schema.fields, len(to))

    def _codes(self, rows: Rows, draw: np.ndarray) -> np.ndarray:
        _, numbers, unknown, x, inner, _ = self._encode(rows, draw)
        layout, expanded = self.schema.layout, self.schema.encoding.expand(x)
        if not self.causal:
            return stages.codes(self.stages, layout, expanded, rows.a, inner)
        whole = Rows(self._stand_ins(numbers, unknown, x), rows.a)
        return np.hstack([expanded[:, ~layout.affected], self.causal.run(whole, rows.a, inner)[1]])

    def _stand_ins(self, numbers: np.ndarray, gaps: np.ndarray, x: np.ndarray) -> np.ndarray:
        """The parts' numbers, with those at the coordinates `x` in the `gaps`."""
        numbers = numbers.copy(order="F") if gaps.any() else numbers
        for place in np.flatnonzero(gaps.any(axis=0)):
            part, own = self.schema.parts[place], x[gaps[:, place], place]
            own = part.scale.decode(own) if part.scale else own
            numbers[gaps[:, place], place] = own.round() if part.labels else own
        return numbers

    def _noise(self, draw: Draw, count: int, size: int) -> np.ndarray:
        if isinstance(draw, np.random.Generator):
            return draw.uniform(MARGIN, 1 - MARGIN, (count, size))
        if draw.dtype == np.uint64:
            salts = np.random.default_rng(self.seed).integers(2**64, size=size, dtype=np.uint64)
            bits = pd.util.hash_array((draw[:, None] ^ salts).ravel()).reshape(count, size)
            return MARGIN + (1 - 2 * MARGIN) * (bits / 2.0**64)
        middles = np.tile((np.arange(self.draws)[:, None] + 0.5) / self.draws, size)
        hypercube = np.random.default_rng(self.seed).permuted(middles, axis=0)  # a Latin one
        return hypercube.T.take(draw, axis=1).T

    def _context(self, rows: Rows) -> np.ndarray:
        columns = [field.column for field in self.schema.parts]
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
