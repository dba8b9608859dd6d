"""`fit_scm`: from a table and a graph to a model."""

import dataclasses
import warnings
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from cfjax._checks import check_choice, check_key, is_traced
from cfjax.nn import Training
from cfjax.proxies import graphs
from cfjax.proxies import training as fitting
from cfjax.proxies.design import Design
from cfjax.proxies.graphs import GraphLike, Pairs
from cfjax.proxies.model import Proxy
from cfjax.proxies.variables import Variable
from cfjax.scm import Graph
from cfjax.tables.schema import by_name, check_size

Method = Literal["auto", "flow", "ncm", "adversarial"]
FEWEST_ROWS = 50


def fit_scm(
    key: jax.Array,
    frame: pd.DataFrame,
    graph: GraphLike,
    *,
    confounded: Pairs = (),
    method: Method = "auto",
    training: Training | None = None,
    progress: bool = False,
) -> Proxy:
    """Fits a structural causal model to a table, in the table's own units and labels.

    Assumes that the graph is right. What joins several worlds also rests on what no data can
    confirm: that an ordered variable rises with its own noise, and that a category follows the
    Gumbel-max construction. Each estimate's `caveats` say which of these it needs.

    Args:
        key: The random key.
        frame: Independent rows, with no missing cells.
        graph: A dict from each column to its parents, or a networkx `DiGraph`. A column with no
            entry has no parents.
        confounded: The pairs of columns that share a hidden cause.
        method: "flow" and "ncm" maximise the likelihood, and only "ncm" takes hidden causes. "auto"
            picks between them. "adversarial" trains as Xia et al. (2023) do, and fits worse.
        training: Replaces the default settings.
        progress: Shows progress bars.

    Returns:
        A `Proxy`, which takes any query that an `SCM` does.

    Warns:
        UserWarning: If the data contradict the graph, or a column is left out.

    Examples:
        >>> import jax, pandas as pd, cfjax
        >>> frame = pd.DataFrame({"x": [0, 1] * 100, "y": [0, 1, 0, 1, 0, 1, 1, 0] * 25})
        >>> proxy = cfjax.fit_scm(jax.random.key(0), frame, {"y": ["x"]})
        >>> proxy.variables, proxy.method
        (('x', 'y'), 'flow')

    References:
        Javaloy, Sánchez-Martín and Valera, *Causal Normalizing Flows: From Theory to Practice*,
        2023.

        Xia, Pan and Bareinboim, *Neural Causal Models for Counterfactual Identification and
        Estimation*, 2023.
    """
    check_key(key)
    if is_traced(key) or key.shape:
        raise ValueError("fit_scm takes one key, outside jit and vmap")
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(f"frame must be a pandas DataFrame; got {type(frame).__name__}")
    if not isinstance(training, Training | None):
        raise TypeError(f"training must be a cfjax.nn.Training; got {training!r}")
    columns = by_name(frame)
    check_size(*frame.shape)
    design, left_out = _plan(columns, graphs.read(graph, confounded, list(columns)), method)
    for variable in design.variables:
        labels = variable.field.labels
        numeric = labels and not any(isinstance(label, str) for label in labels)
        if numeric and not np.array_equal(variable.values, labels):  # type: ignore[arg-type]
            raise ValueError(
                f"the levels of {variable.name!r} are too close for their size. Subtract a "
                "constant, or make them text"
            )
        if abs(variable.centre) * jnp.finfo(jnp.result_type(float)).eps > 1e-3 * variable.spread:
            raise ValueError(
                f"column {variable.name!r} varies by too little beside its mean, "
                f"{variable.centre:g}, for this precision. Subtract a constant, or enable x64"
            )
    for name, why in left_out.items():
        warnings.warn(f"Column {name!r} is left out of the model, because {why}.", stacklevel=2)
    numbers = {v.name: v.field.read(columns[v.name]) for v in design.variables}
    proxy = Proxy(design, *fitting.fit(key, design, numbers, training, progress))
    for doubt in proxy.doubts:
        warnings.warn(f"{doubt[0].upper()}{doubt[1:]}.", stacklevel=2)
    return proxy


def check_rows(count: int) -> None:
    """Refuses too few."""
    if count < FEWEST_ROWS:
        raise ValueError(f"too few rows: a fit needs at least {FEWEST_ROWS}; got {count}")


def _plan(
    columns: dict[str, pd.Series], graph: Graph, method: str
) -> tuple[Design, dict[str, str]]:
    """The design for all the columns; and why any that the graph does not name is left out."""
    check_choice("method", method, get_args(Method))
    if method == "flow" and graph.confounded:
        raise ValueError("the method 'flow' cannot model hidden causes: use 'ncm'")
    check_rows(min(map(len, columns.values()), default=0))
    variables, left_out = [], {}
    for name in dict.fromkeys([*graph.variables, *columns]):
        if gaps := np.count_nonzero(columns[name].isna()):
            raise ValueError(
                f"column {name!r} has {gaps:,} missing {'cell' if gaps == 1 else 'cells'}. Fill "
                "them in, make them a level, or drop those rows or the column"
            )
        if isinstance(found := Variable.infer(columns[name]), Variable):
            variables.append(found)
        elif name in graph.variables:
            raise ValueError(f"the graph names {name!r}, which cannot be modelled, because {found}")
        else:
            left_out[name] = found
    if not variables:
        raise ValueError("the table has no column that can be modelled")
    if method == "auto":
        method = "ncm" if graph.confounded else "flow"
    graph = dataclasses.replace(graph, variables=tuple(v.name for v in variables))
    return Design(graph, tuple(variables), method), left_out
