"""A table generator's settings: which go together, and the way to a fit that they ask for."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone

from cfjax._checks import check_choice
from cfjax.generators.tabular import causal, embedding, labels, procedure, schemas, stages
from cfjax.generators.tabular.edit import EditFunction
from cfjax.generators.tabular.fitted import Fitted
from cfjax.generators.tabular.pairs import Twins
from cfjax.generators.tabular.procedure import Method, Result
from cfjax.proxies.graphs import GraphLike, Pairs
from cfjax.scm import SCM, Graph
from cfjax.tables.schema import Rows, Schema, by_name, names_of

Names = Hashable | Sequence[Hashable]
RandomState = int | np.random.RandomState | None


class Settings(BaseEstimator):
    """`CounterfactualGenerator` says what each is."""

    _fewer_bands = 0

    def __init__(
        self,
        sensitive: Names = None,
        *,
        method: Method = "auto",
        order: Sequence[Hashable] | None = None,
        unaffected: Names = None,
        label_unaffected: bool | None = None,
        edit: EditFunction | None = None,
        graph: GraphLike | None = None,
        confounded: Pairs = (),
        scm: SCM | None = None,
        allowed: Names = (),
        random_state: RandomState = 0,
        progress: bool = False,
    ) -> None:
        self.sensitive = sensitive
        self.method = method
        self.order = order
        self.unaffected = unaffected
        self.label_unaffected = label_unaffected
        self.edit = edit
        self.graph = graph
        self.confounded = confounded
        self.scm = scm
        self.allowed = allowed
        self.random_state = random_state
        self.progress = progress

    def __sklearn_clone__(self) -> Self:
        """A copy with the very same edit, which may hold a client, or answers that are paid for."""
        params = self.get_params(deep=False)
        return type(self)(
            **{k: v if k == "edit" else clone(v, safe=False) for k, v in params.items()}
        )

    @property
    def _has_graph(self) -> bool:
        return self.graph is not None or self.scm is not None

    @property
    def _is_free(self) -> bool:
        """Whether the user has left the method open."""
        return self.method == "auto" and self.order is None and not (self._has_graph or self.edit)

    def _check_settings(self) -> None:
        if not callable(self.method):
            check_choice("method", self.method, ["auto", *stages.METHODS])
        if self.order is not None and self.method not in ("auto", "triangular"):
            raise ValueError(f"order needs method 'auto' or 'triangular'; got {self.method!r}")
        if self.graph is not None and self.scm is not None:
            raise ValueError("give graph or scm, and not both")
        if self._has_graph and (self.order is not None or self.method != "auto"):
            raise ValueError("a graph or an SCM decides the method: give no method or order")
        if self.confounded and self.graph is None:
            raise ValueError("confounded needs graph")
        if names_of(self.allowed) and not self._has_graph:
            raise ValueError("allowed needs graph or scm, which say where the paths run")
        if self.label_unaffected not in (None, True, False):
            raise ValueError(
                f"label_unaffected must be True or False; got {self.label_unaffected!r}"
            )
        if self.label_unaffected and (self.scm is not None or self.edit is not None):
            raise ValueError("an SCM or an edit learns nothing, so give it no label_unaffected")
        others = self.order, self.unaffected, self.graph, self.scm
        if self.edit is not None and (self.method != "auto" or any(x is not None for x in others)):
            raise ValueError(
                "an edit decides every change: give no method, order, unaffected or graph"
            )

    def _read(
        self, frame: pd.DataFrame, sensitive: list[str], twins: Twins | None
    ) -> tuple[Schema, Graph | None, Rows]:
        """The schema, any graph, and the rows' numbers."""
        unaffected = None if self.unaffected is None else names_of(self.unaffected)
        order, allowed = names_of(self.order), names_of(self.allowed)
        if self.edit is not None:
            schema = schemas.for_edit(frame, sensitive)
        elif self._has_graph:
            columns = by_name(frame, allowed=allowed)
            schema = Schema.infer(frame, sensitive, unaffected or ())
            graph = causal.graph_of(self.scm, self.graph, self.confounded, schema, columns)
            stays = causal.unaffected_by(graph, schema, unaffected or (), allowed)
            schema, graph = causal.schema_for(
                frame, sensitive, stays, graph, self.scm is not None, self._fewer_bands
            )
            return schema, graph, schema.read(frame)
        else:
            is_dense = self.order is None and self.method in ("auto", *embedding.METHODS)
            dense = str(self.method) if is_dense else ""
            twins = twins if self._is_free else None
            schema, rows = schemas.for_table(
                frame, sensitive, unaffected, order, dense, twins, self._fewer_bands
            )
            return schema, None, rows
        return schema, None, schema.read(frame)

    def _learn(
        self, start: Fitted, rows: Rows, y: np.ndarray | None, graph: Graph | None
    ) -> Result:
        """Fits within the labels `y`, if there are any."""
        if y is not None:
            if not labels.overlap(y, rows.a, start.context(rows)):
                raise ValueError(
                    "the label all but determines the group, so the groups cannot be compared "
                    "within labels; give pairs or an edit"
                )
            start = dataclasses.replace(start, source="labels")
        if graph is not None:
            rows = procedure.comparable(start, rows, y)
            return procedure.by_model(start, rows, graph, self.scm, self.progress)
        order = None if self.order is None else names_of(self.order)
        return procedure.by_stages(start, rows, y, self.method, order, self.progress)
