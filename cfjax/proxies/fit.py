"""`fit_scm`: from a table and a graph to a model."""

import dataclasses
import warnings
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from cfjax._checks import check_choice, check_key, is_traced
from cfjax._chunks import in_threads
from cfjax.nn import Training
from cfjax.proxies import graphs
from cfjax.proxies.data import Data
from cfjax.proxies.design import Design
from cfjax.proxies.fitting import procedure
from cfjax.proxies.graphs import GraphLike, Pairs
from cfjax.proxies.model import Proxy
from cfjax.proxies.variables import Variable
from cfjax.scm import Graph
from cfjax.tables import frames
from cfjax.tables.schema import by_name, check_size

Method = Literal["auto", "flow", "ncm", "adversarial"]
FEWEST_ROWS = 10
_MOST_TALLIED = 32  # values in each column of a table of counts


def fit_scm(
    key: jax.Array,
    frame: pd.DataFrame,
    graph: GraphLike,
    *,
    confounded: Pairs = (),
    sample_weight: object = None,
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
        frame: Independent rows. Any missing cells are taken to be missing at random.
        graph: A dict from each column to its parents; DOT, dagitty or GML text, or a `Path` to it;
            a list of edges; an adjacency matrix; or a networkx `DiGraph`. A column that it leaves
            out has no parents.
        confounded: The pairs of columns that share a hidden cause, besides the graph's own.
        sample_weight: A number for each row, or the name of a column. Whole numbers count units.
            Fractions are a survey's weights, and so are whole numbers that sum to over 200,000,
            unless the frame lists distinct combinations of levels.
        method: "flow" and "ncm" maximise the likelihood, and only "ncm" takes hidden causes. "auto"
            picks between them. "adversarial" trains as Xia et al. (2023) do, and fits worse.
        training: Replaces the default settings for any networks.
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
    check_size(*frame.shape)
    graph = graphs.read(graph, confounded, list(by_name(frame)))
    frame, weights, are_counts = _weighted(frame, sample_weight, graph)
    typical = columns = by_name(frame)
    if weights is not None:
        typical = by_name(frame.iloc[np.r_[: len(frame), frames.repeats(weights)]])
    design, left_out = _plan(typical, graph, method)
    for variable in design.variables:
        _check_precision(variable)
    for name, why in left_out.items():
        warnings.warn(f"Column {name!r} is left out of the model, because {why}.", stacklevel=2)
    numbers = {v.name: v.field.read(columns[v.name]) for v in design.variables}
    data = Data.of(numbers, weights) if are_counts else Data.surveyed(numbers, weights)  # type: ignore[arg-type]
    proxy = Proxy(procedure.fit(key, design, data, training, progress))
    for doubt in proxy.doubts:
        warnings.warn(f"{doubt[0].upper()}{doubt[1:]}.", stacklevel=2)
    return proxy


def check_rows(count: int, fewest: int = FEWEST_ROWS) -> None:
    """Refuses too few."""
    if count < fewest:
        raise ValueError(f"too few rows: a fit needs at least {fewest}; got {count}")


def _weighted(
    frame: pd.DataFrame, sample_weight: object, graph: Graph
) -> tuple[pd.DataFrame, np.ndarray | None, bool]:
    """The rows, any weights that repeating them does not meet, and whether those are counts."""
    if sample_weight is None:
        return frame, None, True
    if isinstance(sample_weight, str):
        sample_weight = by_name(frame, sample_weight=[sample_weight])[sample_weight]
    if isinstance(sample_weight, pd.Series) and not sample_weight.index.equals(frame.index):
        raise ValueError(
            "sample_weight has another index than the frame. Reindex it, or give an array to go by "
            "position"
        )
    weights, numeric = (
        frames.check_weights(sample_weight, len(frame)),
        frame.select_dtypes("number"),
    )
    holders = [x for x in numeric if np.array_equal(numeric[x].astype(float), weights)]
    frame = frame.drop(columns=[name for name in holders if str(name) not in graph.variables])
    if frames.are_counts(weights):
        return frame.iloc[frames.repeats(weights)], None, True
    is_tally = not np.any(weights % 1) and not frame.duplicated().any()
    is_tally = is_tally and (frame.nunique() <= _MOST_TALLIED).all()
    return frame[weights > 0], weights[weights > 0], bool(is_tally)


def _check_precision(variable: Variable) -> None:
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


def _plan(
    columns: dict[str, pd.Series], graph: Graph, method: str
) -> tuple[Design, dict[str, str]]:
    """The design for all the columns; and why any that the graph does not name is left out."""
    check_choice("method", method, get_args(Method))
    if method == "flow" and graph.confounded:
        raise ValueError("the method 'flow' cannot model hidden causes: use 'ncm'")
    check_rows(min(map(len, columns.values()), default=0))
    variables, left_out = [], {}
    names = list(dict.fromkeys([*graph.variables, *columns]))
    for name, found in zip(
        names, [*in_threads(Variable.infer, map(columns.get, names))], strict=True
    ):
        if isinstance(found, Variable) and (count := columns[name].count()) < FEWEST_ROWS:
            found = f"only {count} of its cells are not missing"
        if isinstance(found, Variable):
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
