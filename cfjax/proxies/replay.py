"""Replays a table's rows in a model, which may know its columns and what the data leave open."""

import dataclasses
import functools
from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd

from cfjax.inference.abduction import Abduction, Columns
from cfjax.proxies import abduction, caveats, support
from cfjax.proxies.abduction import Inversion
from cfjax.proxies.model import Proxy
from cfjax.proxies.variables import nearest
from cfjax.scm import SCM
from cfjax.tables import cells
from cfjax.tables.fields import Field


@dataclasses.dataclass(frozen=True)
class Replay:
    """Moves rows of the numbers that some `fields` read, when the variables in `forced` are set."""

    model: SCM
    fields: Mapping[str, Field]
    forced: tuple[str, ...]
    is_learned = False

    @staticmethod
    def field(model: SCM, column: pd.Series) -> Field:
        """How the model reads a column."""
        check_scalar(model, name := str(column.name))
        labels: tuple = ()
        if pd.api.types.is_bool_dtype(column):
            labels = (False, True)
        elif cells.form_of(column) == "label":
            levels = model.structure.levels.get(name)
            labels = tuple(levels or map(cells.plain, column.dropna().unique()))
        return Field(name, "label" if labels else "number", labels, None, True)

    @functools.cached_property
    def abduction(self) -> Abduction:
        return Abduction(self.model, tuple(self.fields), self.forced)

    @property
    def noise_size(self) -> int:
        """How many uniform numbers one row's draw takes."""
        return self.abduction.noise_size

    def caveats(self, forced: Columns) -> list[str]:
        """Where these values lead away from the data."""
        return []

    def fill(self, rng: np.random.Generator, numbers: Columns) -> Columns:
        """The rows, with a draw in each gap."""
        name, count = max(((n, np.isnan(x).sum()) for n, x in numbers.items()), key=lambda x: x[1])
        raise ValueError(
            f"column {name!r} has cells that are missing ({count:,} in all), which only a proxy "
            "takes, in a frame that has all its variables. Drop the column to leave it unobserved"
        )

    def doubts(self, causes: Collection[str]) -> list[str]:
        """What the data leave in doubt about the effect of some variables."""
        return []

    def __call__(
        self, numbers: Columns, forced: Columns, uniform: np.ndarray
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The numbers of what can change, and the noise that was inferred."""
        model, own = self.model, self.abduction.labels
        before, new = (
            {n: translate(model, n, self.fields[n].labels, own(n), x) for n, x in v.items()}
            for v in (numbers, forced)
        )
        moved, noise = self.abduction.replay(before, new, uniform)
        moved = {n: translate(model, n, own(n), self.fields[n].labels, x) for n, x in moved.items()}
        return moved, noise


class ProxyReplay(Replay):
    """The same for a fitted model."""

    model: Proxy
    is_learned = True

    @staticmethod
    def field(model: Proxy, column: pd.Series) -> Field:  # type: ignore[override]
        return model._design[str(column.name)].field

    @functools.cached_property
    def abduction(self) -> Abduction:
        whole = len(self.fields) == len(self.model.variables)
        return (Inversion if whole else Abduction)(self.model, tuple(self.fields), self.forced)

    def caveats(self, forced: Columns) -> list[str]:
        fit, found = self.model._origin[0], []
        for name, values in forced.items():
            children = (child for cause, child in fit.design.graph.edges if cause == name)
            far = support.outside(fit.design[name], values, values, "do")
            found += far or [x for y in children for x in support.unseen(fit, y, name, values)][:1]
        return [text for text, _ in found] + caveats.without_overlap(fit.findings, forced)

    def fill(self, rng: np.random.Generator, numbers: Columns) -> Columns:
        if not isinstance(self.abduction, Inversion):
            return super().fill(rng, numbers)
        return abduction.fill(rng, self.model, numbers)

    def doubts(self, causes: Collection[str]) -> list[str]:
        found = [*self.model.doubts, *caveats.without_overlap(self.model._findings, causes)]
        for district in map(set, self.model.graph.districts):
            if district.intersection(causes) and district.difference(self.forced):
                found.append(
                    f"the data may not identify the effect: it rests on how the proxy models the "
                    f"hidden causes of {caveats.listed(district)}, which no interval here covers"
                )
        return found


def kind_for(model: SCM) -> type[Replay]:
    """The replay that makes the most of a model."""
    return ProxyReplay if isinstance(model, Proxy) else Replay


def check_scalar(model: SCM, name: str) -> None:
    """Refuses a variable that one column cannot hold."""
    if shape := model.structure.types[name].shape:
        raise ValueError(f"{name!r} has shape {shape} in the model, so it cannot be one column")


def translate(model: SCM, name: str, old: tuple, new: tuple, numbers: np.ndarray) -> np.ndarray:
    """Places among the `old` labels as places among the `new`. With none, a number is a value."""
    if old == new:
        return numbers
    values = _values(model, name, old)[numbers.astype(int)] if old else numbers
    if not new:
        return values
    places = nearest(values, _values(model, name, new))
    if np.any(places < 0):
        raise ValueError(
            f"{name!r} takes the value {values[places < 0][0]:g}, which is none of the levels {new}"
        )
    return places.astype(float)


def _values(model: SCM, name: str, labels: tuple) -> np.ndarray:
    levels = model.structure.levels.get(name, {})
    if unknown := [x for x in labels if isinstance(x, str) and x not in levels]:
        raise ValueError(
            f"column {name!r} has the label {unknown[0]!r}, which the model lacks. An SCM gets its "
            "labels from domains="
        )
    return np.array([levels.get(label, label) for label in labels], float)
