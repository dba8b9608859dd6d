"""`counterfactual`: what each row of a table would have been, in any SCM."""

import dataclasses
import functools
import warnings
from collections.abc import Mapping

import jax
import numpy as np
import pandas as pd
from jax.typing import ArrayLike

from cfjax._checks import check_choice, check_key
from cfjax._devices import full_precision
from cfjax.inference.abduction import Abduction, project
from cfjax.proxies import abduction, caveats, graphs
from cfjax.proxies.abduction import Numbers
from cfjax.proxies.model import Proxy
from cfjax.proxies.variables import nearest
from cfjax.scm import SCM, Graph, domains
from cfjax.scm.domains import as_constant
from cfjax.tables import cells
from cfjax.tables.fields import Field
from cfjax.tables.schema import by_name


@dataclasses.dataclass(frozen=True)
class Replay:
    """Moves rows of the numbers that some `fields` read, when the variables in `forced` are set."""

    model: SCM
    fields: Mapping[str, Field]
    forced: tuple[str, ...]

    @functools.cached_property
    def graph(self) -> Graph:
        """The model's, over the fields."""
        return project(self.model, self.fields)

    @functools.cached_property
    def _plan(self) -> Abduction:
        moving = tuple(graphs.descendants(self.graph, self.forced))
        return Abduction(self.model, self.graph.variables, self.forced, moving)

    @property
    def _proxy(self) -> Proxy | None:
        """The model, if its own inverses will serve."""
        whole = len(self.fields) == len(self.model.variables)
        return self.model if isinstance(self.model, Proxy) and whole else None

    @property
    def noise_size(self) -> int:
        """How many uniform numbers one row's draw takes."""
        return abduction.noise_size(self._proxy._design) if self._proxy else self._plan.noise_size

    def __call__(
        self, numbers: Numbers, forced: Numbers, uniform: np.ndarray
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The numbers of what can change, and the noise that was inferred."""
        if proxy := self._proxy:
            own = {variable.name: variable.field for variable in proxy._design.variables}
            run = functools.partial(abduction.replay, proxy._design, proxy._mechanisms)
        else:
            own = {name: Field(name, "number", (), None, True) for name in self.fields}
            run = self._plan.replay  # type: ignore[assignment]
        before, new = (
            {name: translate(self.model, self.fields[name], own[name], x) for name, x in v.items()}
            for v in (numbers, forced)
        )
        moved, codes = run(before, new, uniform)
        return {
            n: translate(self.model, own[n], self.fields[n], x) for n, x in moved.items()
        }, codes


def translate(model: SCM, source: Field, target: Field, numbers: np.ndarray) -> np.ndarray:
    """One field's numbers as another's. With no labels, a number is the model's own value."""
    if source.labels == target.labels:
        return numbers
    values = _values(model, source)[numbers.astype(int)] if source.labels else numbers
    if not target.labels:
        return values
    places = nearest(values, _values(model, target))
    if np.any(places < 0):
        raise ValueError(
            f"{target.name!r} takes the value {values[places < 0][0]:g}, which is none "
            f"of the levels {target.labels}"
        )
    return places.astype(float)


def _values(model: SCM, field: Field) -> np.ndarray:
    levels = model.structure.levels.get(field.name, {})
    if unknown := [x for x in field.labels if isinstance(x, str) and x not in levels]:
        raise ValueError(
            f"column {field.name!r} has the label {unknown[0]!r}, which the model lacks. An SCM "
            "gets its labels from domains="
        )
    return np.array([levels.get(label, label) for label in field.labels], float)


@full_precision()
def counterfactual(
    key: jax.Array, model: SCM, frame: pd.DataFrame, do: Mapping[str, ArrayLike | str]
) -> pd.DataFrame:
    """What each row would have been under an intervention, with the frame's columns and index.

    Where a row reveals its noise, as continuous cells do without confounding, this is exact for the
    model. Otherwise it is one draw from the row's counterfactual distribution. No data can confirm
    it: see `fit_scm` for what a proxy assumes.

    Args:
        key: The random key.
        model: Any SCM. Its variables that the frame lacks are taken as unobserved.
        frame: Rows with no missing cells. Columns that are not variables are passed through.
        do: The value or label to force on some columns: one for all rows, or one for each.

    Warns:
        UserWarning: If an intervention lies outside a proxy's data, or they lack overlap for it.
    """
    check_key(key)
    if not isinstance(model, SCM) or not isinstance(frame, pd.DataFrame):
        raise TypeError("the arguments are a key, an SCM, a DataFrame and the intervention")
    do = {str(name): value for name, value in do.items()}
    for name, value in do.items():
        if isinstance(value, pd.Series) and not value.index.equals(frame.index):
            raise ValueError(
                f"the Series for {name!r} has another index than the frame. Reindex it, or give "
                "an array to go by position"
            )
        check_choice("a variable in do", name, model.variables)
    columns = by_name(frame.reset_index(drop=True), do=do)
    if frame.empty or not do:
        return frame.copy()
    fields = {name: _field(model, columns[name]) for name in model.variables if name in columns}
    numbers = {name: field.read(columns[name]) for name, field in fields.items()}
    for name, values in numbers.items():
        if (gaps := ~(values >= 0) if fields[name].labels else np.isnan(values)).any():
            raise ValueError(
                f"column {name!r} has cells that are missing, or are levels that the model lacks, "
                f"such as {cells.plain(columns[name][gaps].iloc[0])!r} ({gaps.sum():,} in all)"
            )
    forced = {name: _forced(model, fields[name], value, len(frame)) for name, value in do.items()}
    if isinstance(model, Proxy):
        for caveat in caveats.without_overlap(model._findings, do):
            warnings.warn(f"{caveat}.", stacklevel=2)
    # A row that already has the forced values is its own counterfactual.
    changes = np.flatnonzero(np.any([forced[name] != numbers[name] for name in do], axis=0))
    if not changes.size:
        return frame.copy()
    replay = Replay(model, fields, tuple(do))
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    uniform = rng.uniform(1e-6, 1 - 1e-6, (len(frame), replay.noise_size))
    before, new = ({name: x[changes] for name, x in v.items()} for v in (numbers, forced))
    for name, moved in (replay(before, new, uniform[changes])[0] | new).items():
        (values := numbers[name].copy())[changes] = moved
        columns[name] = fields[name].write(columns[name], numbers[name], values)
    return pd.DataFrame(columns).set_axis(frame.columns, axis=1).set_axis(frame.index)


def check_scalar(model: SCM, name: str) -> None:
    """Refuses a variable that one column cannot hold."""
    if not isinstance(model, Proxy) and (shape := model.structure.types[name].shape):
        raise ValueError(f"{name!r} has shape {shape} in the model, so it cannot be one column")


def _field(model: SCM, column: pd.Series) -> Field:
    check_scalar(model, name := str(column.name))
    if isinstance(model, Proxy):
        return model._design[name].field
    labels: tuple = ()
    if pd.api.types.is_bool_dtype(column):
        labels = (False, True)
    elif cells.form_of(column) == "label":
        labels = tuple(
            model.structure.levels.get(name) or map(cells.plain, column.dropna().unique())
        )
    return Field(name, "label" if labels else "number", labels, None, True)


def _forced(model: SCM, field: Field, given: object, count: int) -> np.ndarray:
    name = field.name
    values = domains.encode(
        repr(name), model.structure.levels.get(name, {}), as_constant(given), member=True
    )
    if values.shape not in ((), (count,)) or not np.isfinite(values).all():
        raise ValueError(f"do needs one finite value for {name!r}, or one for each of {count} rows")
    values = np.broadcast_to(values, count).astype(float)
    if isinstance(model, Proxy):
        for caveat in caveats.outside(model._design[name], values.min(), values.max(), "do"):
            warnings.warn(f"{caveat}.", stacklevel=3)
    return translate(model, dataclasses.replace(field, labels=()), field, values)
