"""A table's generator that runs on an SCM, known or fitted."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Self, cast

import jax
import numpy as np
import pandas as pd

from cfjax.inference import abduction
from cfjax.proxies import fit, graphs
from cfjax.proxies.data import Data
from cfjax.proxies.design import Design
from cfjax.proxies.fitting import procedure
from cfjax.proxies.model import Proxy
from cfjax.proxies.replay import Replay, check_scalar, kind_for
from cfjax.proxies.variables import Variable, refusal
from cfjax.scm import SCM, Graph
from cfjax.tables.fields import Field
from cfjax.tables.rules import Columns
from cfjax.tables.scales import Smooth
from cfjax.tables.schema import Rows, Schema

_FEWEST_ROWS = 50


@dataclasses.dataclass(frozen=True)
class Causal:
    """Forces the sensitive columns, and holds every unaffected one as it is.

    Attributes:
        schema: Its affected parts are those that the model moves.
        model: The SCM. It need not have every column.
        is_given: Whether the model came from the user, and so is never fitted again.
    """

    schema: Schema
    model: SCM
    is_given: bool

    @classmethod
    def fit(
        cls, seed: int, schema: Schema, rows: Rows, graph: Graph, progress: bool = False
    ) -> Self:
        """Fits a proxy to parts with no gaps. A column that the graph lacks has no parents."""
        fit.check_rows(len(rows.a), _FEWEST_ROWS)
        fields, numbers = _fields(schema), _numbers(schema, rows)
        graph = dataclasses.replace(
            graph, variables=tuple({**dict.fromkeys(graph.variables), **fields})
        )
        variables = tuple(Variable.of(fields[name], numbers[name]) for name in graph.variables)
        design = Design(graph, variables, "ncm" if graph.confounded else "flow")
        found = procedure.fit(jax.random.key(seed), design, Data.of(numbers), progress=progress)
        return cls(schema, Proxy(found), is_given=False)

    def refit(self, seed: int, rows: Rows) -> Self:
        """The same mechanisms, fitted to other rows with no gaps."""
        if self.is_given:
            return self
        old, data = cast(Proxy, self.model)._fit, Data.of(_numbers(self.schema, rows))
        return dataclasses.replace(
            self, model=Proxy(procedure.refit(jax.random.key(seed), old, data))
        )

    @functools.cached_property
    def replay(self) -> Replay:
        fields = {n: f for n, f in _fields(self.schema).items() if n in self.model.variables}
        forced = tuple(name for name, field in fields.items() if not field.affected)
        return kind_for(self.model)(self.model, fields, forced)

    @property
    def hides_noise(self) -> bool:
        """Whether even smooth cells may leave some noise unknown."""
        own = self.replay.abduction
        return own.hides_noise or any(set(own.moving) & set(pair) for pair in own.graph.confounded)

    @property
    def is_comparable(self) -> bool:
        """Whether the noise of what moves is independent of the group and of all that stays.

        Only then do moved rows look like real ones, and graph-free generators seek the same rows.
        """
        graph, stays = self.replay.abduction.graph, set(self.replay.forced)
        links = [*graph.edges, *graph.confounded, *(pair[::-1] for pair in graph.confounded)]
        return not any(a not in stays and b in stays for a, b in links)

    @property
    def looser_graph(self) -> Graph:
        """Every earlier column as a parent of each one that moves."""
        graph, stays = self.replay.abduction.graph, self.replay.forced
        more = (pair for pair in itertools.combinations(graph.variables, 2) if pair[1] not in stays)
        return dataclasses.replace(graph, edges=tuple(sorted({*graph.edges, *more})))

    def doubts(self, allowed: Collection[str]) -> list[str]:
        """What the data leave in doubt about the rows."""
        return self.replay.doubts({*self.schema.groups.names, *allowed})

    def run(self, rows: Rows, to: np.ndarray, uniform: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of rows with no gaps in the groups `to`, and their noise."""
        replay = self.replay
        before, after = (_numbers(self.schema, rows._replace(a=a)) for a in (rows.a, to))
        seen, forced = {n: before[n] for n in replay.fields}, {n: after[n] for n in replay.forced}
        moved, codes = replay(seen, forced, uniform)
        numbers = rows.numbers.copy()
        for old, field in zip(numbers.T, self.schema.parts, strict=True):
            if field.affected:
                new = moved[field.name]
                if replay.is_learned and isinstance(scale := field.scale, Smooth):
                    ends = np.minimum(scale.low, old), np.maximum(scale.high, old)
                    new = np.where(new == old, old, scale.round(new).clip(*ends))
                old[:] = new
        return numbers, codes


def unaffected_by(
    graph: Graph, schema: Schema, unaffected: Collection[str], allowed: Collection[str]
) -> list[str]:
    """The columns that stay: the `allowed` ones, and all that no other path reaches."""
    sensitive = schema.groups.names
    for name in sensitive:
        if name not in graph.variables:
            raise ValueError(f"the graph or model does not have the sensitive column {name!r}")
    if both := set(allowed) & set(sensitive):
        raise ValueError(f"{min(both)!r} cannot be both sensitive and allowed")
    moving = graph.descendants(sensitive, allowed)
    if both := set(unaffected) & set(moving):
        raise ValueError(
            f"{min(both)!r} is listed as unaffected, but by the graph it descends from "
            f"{schema.groups.title}. If that is rightful, list it in allowed"
        )
    return [field.name for field in schema.fields if field.name not in moving]


def graph_of(
    model: SCM | None,
    graph: graphs.GraphLike | None,
    confounded: graphs.Pairs,
    schema: Schema,
    columns: Mapping[str, pd.Series],
) -> Graph:
    """The graph over the table's columns, from a model or as the user gave it."""
    if model is None:
        found = graphs.read({} if graph is None else graph, confounded, list(columns))
    elif isinstance(model, SCM):
        found = abduction.project(model, columns)
        for name in found.variables:
            check_scalar(model, name)
    else:
        raise TypeError(f"scm must be an SCM; got {type(model).__name__}")
    refusals = {} if model else {field.name: refusal(field) for field in schema.fields}
    for name in found.variables:
        if why := (schema.carried | refusals).get(name):
            raise ValueError(f"the graph names {name!r}, which cannot be modelled, because {why}")
    return found


def schema_for(
    frame: pd.DataFrame,
    sensitive: Sequence[str],
    stays: Sequence[str],
    graph: Graph,
    is_given: bool,
    fewer_bands: int,
) -> tuple[Schema, Graph]:
    """The schema in which the graph's variables are parts, and the graph with the other parts."""
    quantities = graph.variables if is_given else ()
    schema = Schema.infer(
        frame, sensitive, stays, quantities, fewer_bands=None if is_given else fewer_bands
    )
    if is_given:  # its equations are the rules
        own = tuple(field for field in schema.fields if field.name in graph.variables)
        rest = tuple(field for field in schema.fields if field.name not in graph.variables)
        encoding = dataclasses.replace(schema, fields=rest).with_rules(frame).encoding
        encoding = dataclasses.replace(encoding, parts=(*own, *encoding.parts))
        return dataclasses.replace(schema, encoding=encoding), graph
    schema = schema.with_rules(frame, graph.variables, graph.variables)
    parts = {part.name for part in schema.parts}
    flags = {name: flag for name, flag in schema.encoding.missing.items() if flag in parts}
    # Whether a cell is missing follows from the attribute, and from the causes of its column.
    edges = {(cause, flags[name]) for cause, name in graph.edges if name in flags}
    edges |= set(itertools.product(sensitive, flags.values()))
    variables, edges = (*graph.variables, *flags.values()), {*graph.edges, *edges}
    return schema, dataclasses.replace(graph, variables=variables, edges=tuple(sorted(edges)))


def _fields(schema: Schema) -> dict[str, Field]:
    """The sensitive columns, and the parts."""
    return {field.name: field for field in (*schema.groups.fields, *schema.parts)}


def _numbers(schema: Schema, rows: Rows) -> Columns:
    parts = {field.name: x for field, x in zip(schema.parts, rows.numbers.T, strict=True)}
    return parts | schema.groups.columns(rows.a)
