"""A query, with what else is known of the units, as the nodes of one program."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from cfjax.proxies.data import Data
from cfjax.proxies.design import Design
from cfjax.proxies.fitting import tables
from cfjax.proxies.fitting.tables import Tally
from cfjax.proxies.variables import nearest
from cfjax.scm import Var
from cfjax.scm.binding import Binder, Bound
from cfjax.tables import cells
from cfjax.tables.schema import by_name, names_of

Experiments = Mapping[Hashable, pd.DataFrame]


class Arm(NamedTuple):
    """One arm of an experiment: the counts of its other columns, and their nodes in its world."""

    tally: Tally
    nodes: tuple[int, ...]


class Question(NamedTuple):
    """`assumed` is the node of an event that holds for every unit, if there is one."""

    query: Bound
    assumed: int | None = None
    arms: tuple[Arm, ...] = ()

    @property
    def roots(self) -> list[int]:
        program, assumed = self.query.unfolded, [] if self.assumed is None else [self.assumed]
        return [program.target, program.given, *assumed, *(x for a in self.arms for x in a.nodes)]


def arms(binder: Binder, design: Design, experiments: Experiments) -> tuple[Arm, ...]:
    """The arms of each table, whose key names the columns that were randomised."""
    found = []
    for randomised, frame in experiments.items():
        if not isinstance(frame, pd.DataFrame):
            raise TypeError(f"an experiment must be a DataFrame; got {type(frame).__name__}")
        columns = by_name(frame, experiments=(forced := names_of(randomised)))
        if unknown := [name for name in forced if name not in design.graph.variables]:
            raise ValueError(f"the randomised column {unknown[0]!r} is not a variable of the proxy")
        if others := [name for name in columns if name not in design.graph.variables]:
            raise ValueError(
                f"column {others[0]!r} of an experiment is not a variable of the proxy. Drop it, "
                "or if it holds counts, repeat the rows: frame.loc[frame.index.repeat(counts)]"
            )
        seen = [x for x in design.graph.variables if x in columns and x not in forced]
        if not seen or frame.empty:
            raise ValueError(f"the experiment on {forced[0]!r} has no rows of any other variable")
        if tables.cells(design, [*forced, *seen]) > tables.MOST_CELLS:
            raise ValueError(
                f"an experiment needs a few discrete columns; got {', '.join([*forced, *seen])}. "
                "Drop some, or cut them into bands"
            )
        rows = Data.of({name: _read(design, columns[name]) for name in (*forced, *seen)})
        for numbers, places in pd.DataFrame(rows.numbers).groupby(forced).indices.items():
            levels = zip(forced, np.atleast_1d(numbers), strict=True)
            do = {x: design[x].values[design[x].numbers == at].item() for x, at in levels}  # type: ignore[index]
            nodes = tuple(binder.node(Var(name).do(**do)) for name in seen)
            found.append(Arm(Tally.of(design, seen, [rows.take(places)]), nodes))
    return tuple(found)


def _read(design: Design, column: pd.Series) -> np.ndarray:
    variable = design[str(column.name)]
    places = nearest(variable.field.read(column), variable.numbers)  # type: ignore[arg-type]
    if np.any(places < 0):
        raise ValueError(
            f"column {column.name!r} of an experiment has cells that are missing, or are levels "
            f"that the proxy lacks, such as {cells.plain(column[places < 0].iloc[0])!r}"
        )
    return variable.numbers[places]  # type: ignore[index]
