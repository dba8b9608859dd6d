"""The groups that one or several sensitive columns define."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np
import pandas as pd

from cfjax.tables import cells
from cfjax.tables.bands import Bands
from cfjax.tables.fields import Field
from cfjax.tables.rules import Columns

MOST_GROUPS = 100
_BANDS, _CROSSED_BANDS = 9, 4  # of an attribute alone, and of one beside another


@dataclasses.dataclass(frozen=True)
class Groups:
    """The groups of one or several sensitive columns.

    Attributes:
        names: The columns.
        members: The combinations of their labels that were seen.
        bands: For each continuous column, the bands whose labels stand for its numbers.
    """

    names: tuple[str, ...]
    members: tuple[tuple[cells.Label, ...], ...]
    bands: dict[str, Bands] = dataclasses.field(default_factory=dict)

    @classmethod
    def infer(cls, columns: list[pd.Series], fewer_bands: int | None = 0) -> "Groups":
        """Numbers the groups as they first appear, so that their labels make no difference."""
        for column in columns:
            _check_whole(column)
            if cells.form_of(column) not in ("label", "number"):
                raise ValueError(
                    f"the sensitive column {column.name!r} must hold text, numbers, flags or "
                    f"categories; got dtype {column.dtype}"
                )
        names = tuple(str(column.name) for column in columns)
        most = _BANDS if len(columns) == 1 else _CROSSED_BANDS
        cut = () if fewer_bands is None else (Bands.infer(c, most, fewer_bands) for c in columns)
        bands = {name: own for name, own in zip(names, cut, strict=False) if own}
        members, a = _combinations([*map(_one_spelling, _labelled(columns, bands))])
        what = " and ".join(map(repr, names))
        if not 2 <= len(members) <= MOST_GROUPS:
            raise ValueError(
                f"{what} must make between 2 and {MOST_GROUPS} groups; got {len(members):,}"
                + ("; merge some" if len(members) > 1 else f", {members[0]}")
            )
        groups = cls(names, tuple(members), bands)
        if (counts := np.bincount(a)).min() < 2:
            raise ValueError(
                f"the group {groups.labels[counts.argmin()]!r} of {what} has one row, which is too "
                "few to learn from; merge it with another"
            )
        return groups

    @property
    def title(self) -> str:
        """The attribute's name, however many columns it has."""
        return " and ".join(self.names)

    @property
    def labels(self) -> list:
        """Each group's label, which is a tuple if there are several columns."""
        return [member if len(member) > 1 else member[0] for member in self.members]

    @property
    def order(self) -> list[int]:
        """The groups' indices, sorted by their labels, and bands by their numbers."""

        def key(name: str, label: cells.Label) -> int | str:
            return self.bands[name].labels.index(label) if name in self.bands else str(label)

        keys = [tuple(map(key, self.names, member)) for member in self.members]
        return sorted(range(len(keys)), key=keys.__getitem__)

    def read(self, columns: list[pd.Series]) -> np.ndarray:
        """The index of each row's group."""
        for column in columns:
            _check_whole(column)
        members, a = _combinations(_labelled(columns, self.bands))
        return np.array([self._index(member) for member in members], int)[a]

    def write(
        self, columns: dict[str, pd.Series], a: np.ndarray, to: np.ndarray, *, centred: bool
    ) -> dict[str, pd.Series]:
        """The sensitive columns of rows that go from the groups `a` to `to`. See `Bands.move`."""
        old, new, found = self.columns(a), self.columns(to), {}
        for field in self.fields:
            before, after, column = old[field.name], new[field.name], columns[field.name]
            if bands := self.bands.get(field.name):
                places = np.array([*map(bands.labels.index, field.labels)])[after.astype(int)]
                before = (field := _numeric(field.name)).read(column)
                after = bands.move(before, places, centred=centred)
            found[field.name] = field.write(column, before, after)
        return found

    def scaled_numbers(self, columns: dict[str, pd.Series]) -> list[np.ndarray]:
        """Each continuous column, standardised."""
        return [
            (_numeric(name).read(columns[name]) - np.mean(x.quantiles)) / np.std(x.quantiles)
            for name, x in self.bands.items()
        ]

    def set_numbers(self, frame: pd.DataFrame, to: object) -> None:
        """Gives each continuous column the very number that `to` names, if it names one."""
        labels = to if isinstance(to, tuple | list) else [to]
        values: Mapping = (
            to if isinstance(to, Mapping) else dict(zip(self.names, labels, strict=True))
        )
        for name, value in values.items():
            if str(name) in self.bands and not isinstance(value, str):
                low, *_, high = self.bands[str(name)].quantiles
                if not low - (high - low) / 4 <= value <= high + (high - low) / 4:
                    raise ValueError(
                        f"{value} is far beyond the usual {name!r}, {low:g} to {high:g}"
                    )
                place, field = [*map(str, frame.columns)].index(str(name)), _numeric(str(name))
                before = field.read(column := frame.iloc[:, place])
                frame.isetitem(
                    place, field.write(column, before, np.full_like(before, value)).array
                )

    def named(self, label: object) -> int:
        """The index of the group with this label, which is a tuple for several columns."""
        labels = label if isinstance(label, tuple | list) else [label]
        if isinstance(label, Mapping):
            labels = [{str(name): x for name, x in label.items()}.get(name) for name in self.names]
        return self._index(tuple(map(cells.plain, labels)))

    def targets(self, to: object, a: np.ndarray) -> np.ndarray:
        """Each row's new group. A mapping changes only the columns that it names."""
        if isinstance(to, pd.Series | np.ndarray) and to.ndim:
            raise TypeError("to names one group for all the rows; got an array")
        if not isinstance(to, Mapping):
            return np.full_like(a, self.named(to))
        changes = {str(name): cells.plain(label) for name, label in to.items()}
        if unknown := changes.keys() - self.names:
            raise ValueError(
                f"to names {unknown.pop()!r}, but the sensitive columns are {self.names}"
            )
        present, which = np.unique(a, return_inverse=True)
        moved = (tuple(map(changes.get, self.names, self.members[group])) for group in present)
        return np.array([self._index(member) for member in moved], int)[which]

    @functools.cached_property
    def fields(self) -> tuple[Field, ...]:
        """The sensitive columns, each with its own labels."""
        labels = (
            tuple(sorted(dict.fromkeys(own), key=str)) for own in zip(*self.members, strict=True)
        )
        each = zip(self.names, labels, strict=True)
        return tuple(Field(name, "label", own, None, affected=False) for name, own in each)

    def columns(self, a: np.ndarray) -> Columns:
        """The numbers of the `fields`, for rows in the groups `a`."""
        return {
            field.name: np.array([field.labels.index(m[place]) for m in self.members], float)[a]
            for place, field in enumerate(self.fields)
        }

    @functools.cached_property
    def _places(self) -> dict[tuple, int]:
        folded = {tuple(map(cells.fold, member)): i for i, member in enumerate(self.members)}
        return folded | {member: i for i, member in enumerate(self.members)}

    def _index(self, member: tuple) -> int:
        if self.bands and len(member) == len(self.names):
            each = zip(self.names, member, strict=True)
            member = tuple(self.bands[n].label(x) if n in self.bands else x for n, x in each)
        place = self._places.get(member, self._places.get(tuple(map(cells.fold, member))))
        if place is None:
            label = member[0] if len(member) == 1 else member
            known = ", ".join(sorted(map(repr, self.labels)))
            raise ValueError(f"the group {label!r} was not seen in fit; the groups are {known}")
        return place


def _numeric(name: str) -> Field:
    return Field(name, "number", (), None, affected=False)


def _labelled(columns: list[pd.Series], bands: dict[str, Bands]) -> list[pd.Series]:
    """The columns, with the labels of their bands for the continuous ones."""

    def label(column: pd.Series, own: Bands) -> pd.Series:
        places = own.places(cells.read_numbers(column, "number"))
        return pd.Series(pd.Categorical.from_codes(places, own.labels))

    return [label(c, bands[str(c.name)]) if str(c.name) in bands else c for c in columns]


def _one_spelling(column: pd.Series) -> pd.Series:
    """Each label in its commonest spelling."""
    codes, found = pd.factorize(cells.dense(column))
    labels = np.array([*map(cells.plain, found)], object)
    for places in cells.spellings(labels.tolist(), np.bincount(codes)):
        labels[places] = labels[places[0]]
    return pd.Series(labels[codes], dtype=object)


def _check_whole(column: pd.Series) -> None:
    if count := cells.dense(column).isna().sum():
        raise ValueError(
            f"the sensitive column {column.name!r} has {count} missing "
            f"{'value' if count == 1 else 'values'}; fill them in, or make them a group"
        )


def _combinations(columns: list[pd.Series]) -> tuple[list[tuple], np.ndarray]:
    a = np.zeros(len(columns[0]), int)
    for column in columns:
        codes, found = cells.dense(column).array.factorize()
        a = pd.factorize(a * len(found) + codes)[0]
    first = np.unique(a, return_index=True)[1]
    return list(zip(*(map(cells.plain, c.iloc[first]) for c in columns), strict=True)), a
