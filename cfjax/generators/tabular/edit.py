"""A user's own function that rewrites rows for another group, such as a swap of pronouns."""

import dataclasses
from collections.abc import Callable

import numpy as np
import pandas as pd

from cfjax.tables import frames
from cfjax.tables.frames import TableLike
from cfjax.tables.groups import Groups
from cfjax.tables.metered import Metered
from cfjax.tables.schema import by_name

EditFunction = Callable[[TableLike, object], TableLike]


@dataclasses.dataclass(frozen=True)
class Edit:
    """Calls the function, and checks what it gives.

    Attributes:
        function: It is asked once about each row and group.
        template: The kind of table that it is given.
        hidden: The columns that it is not given, since they came as `groups`.
    """

    function: Metered
    template: TableLike
    hidden: tuple[str, ...]

    def __call__(
        self, frame: pd.DataFrame, groups: Groups, a: np.ndarray, to: np.ndarray
    ) -> pd.DataFrame:
        """The rows in the groups `to`. The attribute is set here, whatever the function does."""
        is_shown = ~frame.columns.map(str).isin(self.hidden)
        targets = np.unique(to[to != a])
        places = [np.flatnonzero(to == a), *(np.flatnonzero((to == g) & (a != g)) for g in targets)]
        parts = [frame.iloc[own, is_shown] for own in places]
        parts[1:] = map(self._ask, parts[1:], (groups.labels[group] for group in targets))
        edited = pd.concat([x for x in parts if len(x)] or parts).iloc[
            np.argsort(np.hstack(places))
        ]
        edited = pd.concat(
            [x.reset_index(drop=True) for x in (edited, frame.iloc[:, ~is_shown])], axis=1
        )[frame.columns]
        is_attribute = frame.columns.map(str).isin(groups.names)
        attribute = by_name(frame.iloc[:, is_attribute].reset_index(drop=True))
        written = groups.write(attribute, a, to, centred=False)
        for place in np.flatnonzero(is_attribute):
            edited.isetitem(place, written[str(frame.columns[place])].array)
        return edited.set_axis(frame.index)

    def _ask(self, rows: pd.DataFrame, label: object) -> pd.DataFrame:
        try:
            found = self.function(frames.like(rows, self.template), label)
        except Exception as error:
            error.add_note(f"The edit raised this on rows that were to go to the group {label!r}.")
            raise
        if not hasattr(found, "columns"):
            if np.shape(found) != rows.shape:
                raise ValueError(
                    f"edit(rows, to) must give a table like rows, of shape {rows.shape}; got shape "
                    f"{np.shape(found)}. For one column, return rows.assign(text=...)"
                )
            found = pd.DataFrame(found, rows.index, rows.columns).infer_objects()
        if len(strange := found.columns.difference(rows.columns, sort=False)):
            raise ValueError(f"the edit gave a column {strange[0]!r}, which the rows do not have")
        kept = rows.drop(columns=found.columns).reset_index(drop=True)
        found = pd.concat([found.reset_index(drop=True), kept], axis=1)[rows.columns]
        if (lost := frames.lost_texts(rows, found.isna().to_numpy()).sum(axis=0)).any():
            raise ValueError(
                f"the edit left {lost.max()} cells of {rows.columns[lost.argmax()]!r} missing, "
                "where the rows had text. To leave a text as it is, return it"
            )
        return found
