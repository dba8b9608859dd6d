"""A generator fitted to a table, over the numbers that its schema reads."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import special
from sklearn.linear_model import LogisticRegression

from cfjax.generators.operations import MARGIN
from cfjax.generators.tabular import stages
from cfjax.generators.tabular.causal import Causal
from cfjax.generators.tabular.edit import Edit
from cfjax.generators.tabular.embedding import Embedding
from cfjax.generators.tabular.paired import Paired
from cfjax.generators.tabular.rows import resample, runs
from cfjax.generators.tabular.stages import Design
from cfjax.generators.transport import context
from cfjax.tables.imputation import Imputer
from cfjax.tables.rules import Columns
from cfjax.tables.scales import Grid
from cfjax.tables.schema import Rows, Schema, stack

Draw = np.ndarray | np.random.Generator
Source = Literal["groups", "labels", "pairs", "edit"]

_DRAWS, _ROUNDING_DRAWS = 32, 8
_BATCH_CELLS = 2**20
_HASHED = 16  # of an embedding's columns, which tell its rows apart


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
        embedding: Moves the table's embedding, if it has one.
        edit: The user's function, which moves frames in place of all that.
        source: What it learned from: the groups' differences, those within labels, true pairs, or
            nothing, being an edit.
        scatters: Whether an embedding also changes at random, as far as true ones stray from it.
    """

    schema: Schema
    imputer: Imputer
    propensity: np.ndarray
    seed: int
    stages: "tuple[stages.Stage, ...]" = ()
    causal: Causal | None = None
    embedding: Embedding | None = None
    edit: Edit | None = None
    source: Source = "groups"
    scatters: bool = False

    @classmethod
    def start(cls, seed: int, schema: Schema, rows: Rows, counts: np.ndarray) -> Self:
        """All but the stages. `counts` are the groups' sizes in the table that `rows` came from."""
        x = schema.encoding.encode(schema.parts_of(rows, np.random.default_rng(seed)), fitting=True)
        ordered = np.array([part.scale is not None for part in schema.parts], bool)
        affected = np.array([part.affected for part in schema.parts], bool)
        imputer = Imputer.fit(x, rows.a, ordered, affected)
        inputs = cls(schema, imputer, np.empty(0), seed).context(rows)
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
        """The same with these stages, fitted to `rows`. What was learned from pairs stays."""
        x = self.training_rows(rows, seed)
        fits = (
            self.stages[0]
            if isinstance(g, Paired)
            else stages.fit(seed, g, self.schema.layout, x, rows.a, progress)
            for g in generators
        )
        return dataclasses.replace(self, stages=tuple(fits), causal=None)

    def refit(self, rows: Rows, seed: int) -> Self:
        """The same design, with the stages or the SCM fitted to other rows."""
        if not self.moves_parts:
            return self
        if self.causal is None:
            return self.fit(self.generators, rows, seed)
        return dataclasses.replace(self, causal=self.causal.refit(seed, self.complete(rows, seed)))

    def redrawn(self, rng: np.random.Generator, rows: Rows, seed: int, size: float = 1.0) -> Self:
        """As it might have been from another sample: a bootstrap one of these rows.

        An embedding, and what was learned from pairs, know their own error. It is drawn at `size`.
        """
        rows = rows._replace(vectors=rows.vectors[:, :0])
        found = self.refit(rows.take(resample(rng, rows.a)), seed)
        return found.perturbed(rng, size)

    def perturbed(self, rng: np.random.Generator, size: float = 1.0) -> Self:
        """The same, with only that error drawn."""
        each = tuple(
            stages.Stage(x.generator, x.generator.redrawn(x.params, rng, size))
            if isinstance(x.generator, Paired)
            else x
            for x in self.stages
        )
        embedding = self.embedding and self.embedding.redrawn(rng, size)
        return dataclasses.replace(self, stages=each, embedding=embedding)

    def scattered(self) -> Self:
        """A rival that adds what this one cannot know of an embedding, or missed of pairs."""
        each = tuple(
            stages.Stage(dataclasses.replace(x.generator, scatters=True), x.params)
            if isinstance(x.generator, Paired)
            else x
            for x in self.stages
        )
        return dataclasses.replace(self, stages=each, scatters=bool(self.embedding))

    def complete(self, rows: Rows, seed: int) -> Rows:
        """The rows' parts, with random stand-ins for what is not known."""
        rng = np.random.default_rng(seed)
        x = self.schema.encoding.encode(numbers := self.schema.parts_of(rows, rng))
        filled = self.imputer.borrow(rng, x, rows.a)
        return rows._replace(numbers=self._stand_ins(numbers, np.isnan(x), filled))

    @property
    def moves(self) -> bool:
        """Whether any column but the attribute changes."""
        return bool(self.embedding or self.edit) or self.moves_parts

    @property
    def moves_parts(self) -> bool:
        """Whether stages or an SCM change any."""
        return not self.edit and any(part.affected for part in self.schema.parts)

    @property
    def can_scatter(self) -> bool:
        """Whether true counterfactuals stray from its own, as those of `scattered` do."""
        return bool(self.embedding) or self.source == "pairs"

    @property
    def is_given(self) -> bool:
        """Whether it is the user's own edit or SCM, and so has no error of fit."""
        return bool(self.edit or (self.causal and self.causal.is_given))

    @property
    def is_comparable(self) -> bool:
        """Whether a group's moved rows should look like the real rows of their new group."""
        return self.source == "groups" and (self.causal is None or self.causal.is_comparable)

    def learns_from(self, labels: np.ndarray | None) -> bool:
        """Whether other rows, with these labels or none, can be read as it read its own."""
        return self.source == "groups" or (self.source == "labels" and labels is not None)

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
        moving = [field for field in self.schema.parts if field.affected and not self.edit]
        if any(field.column.discrete for field in moving):
            return _DRAWS
        if self.causal and self.causal.hides_noise:
            return _DRAWS
        return _ROUNDING_DRAWS if any(isinstance(field.scale, Grid) for field in moving) else 1

    def weights(self, rows: Rows) -> np.ndarray:
        """P(group | the unaffected columns), of shape (rows, groups)."""
        return special.softmax(self.context(rows) @ self.propensity, axis=1)

    def context(self, rows: Rows) -> np.ndarray:
        """What a regression sees of the unaffected columns, after a constant."""
        columns = [field.column for field in self.schema.parts]
        sizes = [column.size for column in columns]
        given = np.repeat(np.array([not column.affected for column in columns], bool), sizes)
        if not given.any():
            return np.ones((len(rows.a), 1))
        numeric = np.repeat([column.kind == "continuous" for column in columns], sizes)
        return context(self.part_coordinates(rows)[:, given], numeric[given])

    def part_coordinates(self, rows: Rows, *, fitting: bool = False) -> np.ndarray:
        """Rows in the schema's layout. For `fitting`, the ends of a range are not stretched."""
        x = self.schema.encoding.encode(self.schema.parts_of(rows), fitting=fitting)
        return self.schema.encoding.expand(self.imputer.fill(x, rows.a))

    def vector_coordinates(self, rows: Rows) -> np.ndarray:
        """The few numbers that stand for each row's embedding, if there is one."""
        return self.embedding.coordinates(rows.vectors) if self.embedding else rows.numbers[:, :0]

    def coordinates(self, rows: Rows) -> np.ndarray:
        """Both of those."""
        return np.hstack([self.part_coordinates(rows), self.vector_coordinates(rows)])

    def blind_coordinates(self, rows: Rows) -> np.ndarray:
        """The same, less what would give a row's group away and yet stay when the row moves.

        That is the stand-in for a missing cell, and without pairs, an embedding's other axes.
        """
        rows = rows._replace(a=np.zeros_like(rows.a))
        vectors = self.vector_coordinates(rows)
        if self.embedding and not self.embedding.links:
            vectors = vectors[:, : self.num_groups - 1]
        return np.hstack([self.part_coordinates(rows), vectors])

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
        for batch in self._batches(leaving) if self.moves_parts else ():
            own = draw[batch] if isinstance(draw, np.ndarray) else draw
            numbers[batch] = self._move(rows.take(batch), to[batch], own)
        return Rows(numbers, to, self._move_vectors(rows, to, draw))

    def outcomes(self, rows: Rows, to: np.ndarray) -> tuple[np.ndarray, Rows, np.ndarray]:
        """What the rows would have been in the other groups `to`, over all the fixed `draws`.

        Returns:
            For each distinct outcome: the position of its row, the outcome, and its probability.
        """
        vectors = self._move_vectors(rows, to, np.zeros_like(to))
        if not self.moves_parts:
            return np.arange(len(to)), Rows(rows.numbers, to, vectors), np.ones(len(to))
        rows = rows._replace(vectors=vectors[:, :0])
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
        return row, Rows(columns.T, to[row], vectors[row]), chances

    def codes(self, rows: Rows, draw: np.ndarray) -> np.ndarray:
        """What the generator infers of each individual, with `draw` as in `move`."""
        if self.edit:
            raise ValueError("an edit infers no noise to train on: use PCF, Repair or CDA with it")
        vectors = [self.embedding.codes(rows.vectors, rows.a)] if self.embedding else []
        if not self.moves_parts:
            return np.hstack([self.part_coordinates(rows), *vectors])
        batches = self._batches(np.arange(len(rows.a)))
        found = np.vstack([self._codes(rows.take(batch), draw[batch]) for batch in batches])
        return np.hstack([found, *vectors])

    def _move_vectors(self, rows: Rows, to: np.ndarray, draw: Draw) -> np.ndarray:
        if not self.embedding:
            return rows.vectors
        vectors, leaving = rows.vectors.copy(), np.flatnonzero(to != rows.a)
        size = _BATCH_CELLS // vectors.shape[1]
        for batch in np.split(leaving, range(size, len(leaving), size)):
            normal = None
            if self.scatters and isinstance(draw, np.random.Generator):
                normal = draw.standard_normal((len(batch), self.embedding.noise_size), np.float32)
            vectors[batch] = self.embedding.move(vectors[batch], rows.a[batch], to[batch], normal)
        return vectors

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
            whole = rows._replace(numbers=self._stand_ins(numbers, unknown, x))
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
        whole = rows._replace(numbers=self._stand_ins(numbers, unknown, x))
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


def hashes(rows: Rows, index: pd.Index | None = None) -> np.ndarray:
    """A number for each row, from its own cells and, if given, its own label."""
    numbers = np.hstack([rows.numbers, rows.vectors[:, :_HASHED].astype(np.float32)])
    cells = np.column_stack([np.nan_to_num(numbers, nan=np.inf) + 0.0, rows.a])
    frame = pd.DataFrame(cells, None if index is None else index.to_flat_index().map(str))
    return pd.util.hash_pandas_object(frame, index=index is not None).to_numpy()


def digest(rows: Rows) -> int:
    """One number for all the rows, in any order."""
    return int(np.unique(hashes(rows)).sum())
