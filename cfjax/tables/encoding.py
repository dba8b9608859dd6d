"""From a row's numbers to the parts that a generator moves, and back to a row that could exist."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator

import numpy as np

from cfjax.tables.fields import Field
from cfjax.tables.layout import Layout
from cfjax.tables.rules import Columns, Constraint, Derivation, Support, ancestors

# How much of its change a part keeps, at each try to meet a constraint that its row breaks.
_RETREATS = (0.8, 0.7, 0.6, 0.5, 0, 0, 0, 0, 0, 0)


@dataclasses.dataclass(frozen=True)
class Encoding:
    """A table's free parts, and how the rest follows from them.

    Attributes:
        parts: The fields that follow from no other, and those that derivations split off.
        missing: For a column with missing cells, the name of the flag that says which.
        derivations: Each comes after those that give its inputs.
        constraints: A moved row that breaks one takes back part of its change.
        supports: For the parts of which some group lacks a value.
    """

    parts: tuple[Field, ...]
    missing: dict[str, str] = dataclasses.field(default_factory=dict)
    derivations: tuple[Derivation, ...] = ()
    constraints: tuple[Constraint, ...] = ()
    supports: tuple[Support, ...] = ()

    @functools.cached_property
    def layout(self) -> Layout:
        """The coordinates of a row. There must be an affected part."""
        return Layout([part.column for part in self.parts])

    @property
    def noise_size(self) -> int:
        """How many uniform numbers `split` and `join` take for a row."""
        return sum(rule.noise_size for rule in self.derivations) + len(self.supports)

    def roots(self, names: Iterable[str]) -> set[str]:
        """The columns that these follow from, and that follow from none."""
        derived = {name: rule for rule in self.derivations for name in rule.outputs}
        return ancestors(derived, names) - derived.keys()

    def split(self, columns: Columns, noise: np.ndarray) -> Columns:
        """A table's columns, with every part that is not one of them."""
        columns = columns | {flag: 1.0 * np.isnan(columns[n]) for n, flag in self.missing.items()}
        for rule, own in reversed(list(self._with_noise(noise))):
            columns |= rule.split(columns, own)
        return columns

    def encode(
        self, numbers: np.ndarray, noise: np.ndarray | float = 0.5, *, fitting: bool = False
    ) -> np.ndarray:
        """A coordinate or a level for each part's numbers, with NaN where they are not known."""
        x, noise = np.empty_like(numbers), np.broadcast_to(noise, numbers.shape)
        for place, part in enumerate(self.parts):
            x[:, place] = part.encode(numbers[:, place], noise[:, place], fitting=fitting)
        return x

    def expand(self, x: np.ndarray) -> np.ndarray:
        """Makes the levels of `encode` one-hot, which gives rows in the `layout`."""
        sizes = [part.column.size for part in self.parts]
        blocks = (
            v == np.arange(n)[:, None] if n > 1 else v for v, n in zip(x.T, sizes, strict=True)
        )
        return np.vstack([x.T[:0], *blocks]).T

    def decode(self, x: np.ndarray, before: np.ndarray) -> np.ndarray:
        """The parts' numbers for rows in the `layout`, which came from the numbers `before`."""
        spans = zip(self.parts, self.layout.slices, before.T, strict=True)
        return np.array([part.decode(x[:, span], old) for part, span, old in spans]).T

    def join(
        self,
        seen: Columns,
        before: np.ndarray,
        after: np.ndarray,
        to: np.ndarray,
        noise: np.ndarray,
    ) -> Columns:
        """The columns of rows whose parts have moved into the groups `to`.

        Args:
            seen: What `split` gave.
            before: The parts' numbers, with stand-ins for missing cells.
            after: Those once moved.
            to: Each row's new group.
            noise: As it was for `split`.
        """
        names = [part.name for part in self.parts]
        old = seen | dict(zip(names, before.T, strict=True))
        moved = dict(zip(names, after.T, strict=True))
        for rule, own in self._with_noise(noise):  # stand-ins for the derived cells too
            if any(np.isnan(old[name]).any() for name in rule.outputs):
                filled = rule.join(old, old, to, own)
                old |= {n: np.where(np.isnan(old[n]), x, old[n]) for n, x in filled.items()}
        return self._settle(seen, old, moved, to, noise, _RETREATS)

    def _settle(
        self,
        seen: Columns,
        old: Columns,
        moved: Columns,
        to: np.ndarray,
        noise: np.ndarray,
        retreats: tuple[float, ...],
    ) -> Columns:
        """Derives the rows, and then again, with less of their change, those that break a rule."""
        new = self._derive(seen, old, moved, to, noise)
        blamed: Columns = {}
        for rule in self.constraints if retreats else ():
            if (broken := ~rule.holds(new)).any():
                broken &= rule.holds(seen)
                flags = [] if retreats[0] else [*filter(None, map(self.missing.get, rule.names))]
                for name in self.roots([*rule.names, *flags]):
                    blamed[name] = blamed.get(name, False) | broken
        if not np.any([*blamed.values()]):
            return new
        rows = np.flatnonzero(np.any([*blamed.values()], axis=0))
        seen, old, moved = ({n: x[rows] for n, x in v.items()} for v in (seen, old, moved))
        supports = {support.name: support for support in self.supports}
        for part in self.parts:
            if (name := part.name) in blamed:
                back = part.between(old[name], moved[name], retreats[0])
                stuck = retreats[0] and name in supports and supports[name].lacks(back, to[rows])
                moved[name] = np.where(
                    blamed[name][rows] & ~np.asarray(stuck, bool), back, moved[name]
                )
        noise = noise[rows]
        noise[:, noise.shape[1] - len(supports) :] += 0.618  # other draws from the supports
        again = self._settle(seen, old, moved, to[rows], noise % 1, retreats[1:])
        for name, x in again.items():
            new[name][rows] = x  # `_derive` made every array afresh
        return new

    def _derive(
        self, seen: Columns, old: Columns, moved: Columns, to: np.ndarray, noise: np.ndarray
    ) -> Columns:
        new = old | moved
        for support, own in zip(self.supports, noise.T[::-1], strict=False):
            new[support.name] = support.mend(new[support.name], to, own)
        for rule, own in self._with_noise(noise):
            new |= rule.join(old, new, to, own)
        for name in new:
            if name in self.missing:  # a column with one value has no stand-in
                new[name] = np.where(new[self.missing[name]] == 1, np.nan, np.nan_to_num(new[name]))
            else:
                new[name] = np.where(np.isnan(seen[name]), np.nan, new[name])
        return new

    def _with_noise(self, noise: np.ndarray) -> Iterator[tuple[Derivation, np.ndarray]]:
        ends = np.cumsum([rule.noise_size for rule in self.derivations], dtype=int)
        return zip(self.derivations, np.hsplit(noise, ends), strict=False)
