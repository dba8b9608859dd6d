"""The groups that one or several sensitive columns define."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np
import pandas as pd

from cfjax.tables import cells
from cfjax.tables.fields import Field
from cfjax.tables.rules import Columns

MOST_GROUPS = 100


@dataclasses.dataclass(frozen=True)
class Groups:
    """The sensitive columns' names, and the combinations of their labels that were seen."""

    names: tuple[str, ...]
    members: tuple[tuple[cells.Label, ...], ...]

    @classmethod
    def infer(cls, columns: list[pd.Series]) -> "Groups":
        """Numbers the groups as they first appear, so that their labels make no difference."""
        for column in columns:
            _check_whole(column)
            if cells.form_of(column) not in ("label", "number"):
                raise ValueError(
                    f"the sensitive column {column.name!r} must hold text, numbers, flags or "
                    f"categories; got dtype {column.dtype}"
                )
        names = tuple(str(column.name) for column in columns)
        members, a = _combinations([_one_spelling(column) for column in columns])
        what = " and ".join(map(repr, names))
        if not 2 <= len(members) <= MOST_GROUPS:
            raise ValueError(
                f"{what} must make between 2 and {MOST_GROUPS} groups; got {len(members):,}"
                + ("; cut it into bands" if len(members) > 1 else f", {members[0]}")
            )
        groups = cls(names, tuple(members))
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

    def read(self, columns: list[pd.Series]) -> np.ndarray:
        """The index of each row's group."""
        for column in columns:
            _check_whole(column)
        members, a = _combinations(columns)
        return np.array([self._index(member) for member in members], int)[a]

    def targets(self, to: object, a: np.ndarray) -> np.ndarray:
        """Each row's new group. A mapping changes only the columns that it names."""
        if isinstance(to, pd.Series | np.ndarray) and to.ndim:
            raise TypeError("to names one group for all the rows; got an array")
        if not isinstance(to, Mapping):
            labels = to if isinstance(to, tuple | list) else [to]
            return np.full_like(a, self._index(tuple(map(cells.plain, labels))))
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
        place = self._places.get(member, self._places.get(tuple(map(cells.fold, member))))
        if place is None:
            label = member[0] if len(member) == 1 else member
            known = ", ".join(sorted(map(repr, self.labels)))
            raise ValueError(f"the group {label!r} was not seen in fit; the groups are {known}")
        return place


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
        codes, found = pd.factorize(cells.dense(column))
        a = pd.factorize(a * len(found) + codes)[0]
    first = np.unique(a, return_index=True)[1]
    return list(zip(*(map(cells.plain, c.iloc[first]) for c in columns), strict=True)), a
