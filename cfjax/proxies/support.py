"""Finds where a query leaves the values that the data have."""

import functools
import math
from collections.abc import Collection, Iterator

import jax
import numpy as np

from cfjax import _compilation
from cfjax._checks import is_traced
from cfjax._internals import untraced
from cfjax.proxies import identification
from cfjax.proxies.design import Design
from cfjax.proxies.fitting.findings import Fit
from cfjax.proxies.mechanisms.saturated import Table
from cfjax.proxies.variables import Variable, nearest
from cfjax.scm.binding import Bound
from cfjax.scm.program import COMPARISONS, Program

Beyond = tuple[str, np.ndarray]  # a caveat, and which of a batch it leaves with no answer
_DRAWS, _SHARE = 1024, 0.03  # of the units, which a rule may move beyond the data


def forced(design: Design, query: Bound, known: Collection[str] = ()) -> set[str]:
    """The variables that some fitted equation sees at values which they did not take themselves."""
    return {name for _, name, _ in _settings(design, query, known)}


def _settings(
    design: Design, query: Bound, known: Collection[str]
) -> Iterator[tuple[str, str, int]]:
    """Each fitted equation, each of its parents that is set, and the node of that one's value."""
    for node in (program := query.unfolded).find("equation"):
        if (child := program.nodes[node].detail) not in known:
            for name, source in identification.parent_nodes(design.graph, program, node).items():
                op, _, detail = program.nodes[source]
                if op != "equation" or detail != name or name in known:
                    yield child, name, source


def outside(variable: Variable, low: np.ndarray, high: np.ndarray, what: str) -> list[Beyond]:
    """A caveat where `low` is below all the data, or `high` is above."""
    if not variable.knots or variable.field.labels:
        return []
    least, most = variable.restore(np.array(variable.knots)[[0, -1]])
    slack = 1e-4 * variable.spread
    if not (where := (low < least - slack) | (high > most + slack)).any():
        return []
    text = (
        f"{what} on {variable.name!r} lies outside the data, which run from {least:.4g} to "
        f"{most:.4g}, so the answer is extrapolated"
    )
    return [(text, where)]


def unseen(fit: Fit, child: str, name: str, values: np.ndarray) -> list[Beyond]:
    """A caveat where a table is asked for a row that it does not have."""
    variable = fit.design[name]
    if variable.field.labels or not isinstance(fit.mechanisms[child], Table):
        return []
    distinct, which = np.unique(values, return_inverse=True)
    if not (where := nearest(distinct, variable.numbers)[which] < 0).any():  # type: ignore[arg-type]
        return []
    text = f"no row has {name!r} at {values[where][0]:g}, so the answer is for its nearest value"
    return [(text, where)]


def beyond(fit: Fit, query: Bound, known: Collection[str]) -> Iterator[Beyond]:
    """Each intervention and condition that does. Traced numbers are not looked at."""
    program, design = query.unfolded, fit.design

    def constant(node: int) -> np.ndarray | None:
        op, _, detail = program.nodes[node]
        value = query.constants[detail[0]][0] if op == "constant" else None
        return None if value is None or is_traced(value) else np.asarray(value, float)

    for child, name, source in _settings(design, query, known):
        if design[name].field.labels:
            continue
        if (value := constant(source)) is not None:
            yield from outside(design[name], value, value, "an intervention") or unseen(
                fit, child, name, value
            )
        elif not is_traced(program, query.constants):  # a shift, or a policy
            with untraced():
                constants = query.expand(query.shape)
                drawn = _draw(source, math.prod(query.shape), program, constants)
            value = np.asarray(drawn, float).reshape(*query.shape, -1)
            found = outside(design[name], value, value, "an intervention") + unseen(
                fit, child, name, value
            )
            shares = ((text, where.mean(axis=-1) > _SHARE) for text, where in found)
            yield from [(text, where) for text, where in shares if where.any()][:1]
    evidence = program.conditions(program.given)
    for node in program.find(*COMPARISONS):
        op, args, _ = program.nodes[node]
        for side, (own, other) in enumerate((args, args[::-1])):
            kind, _, name = program.nodes[own]
            if op != "!=" and kind == "equation" and (value := constant(other)) is not None:
                low = value if op == "==" or side == 0 else np.full_like(value, np.inf)
                high = value if op == "==" or side == 1 else np.full_like(value, -np.inf)
                # As an event it is merely rare, which its error bar says, but for outliers.
                counts = node in evidence or name in fit.findings.outliers
                found = outside(design[name], low, high, "a condition")
                yield from ((text, where & counts) for text, where in found)


@functools.partial(_compilation.jit, static=2)
def _draw(node: int, count: int, program: Program, constants: list) -> jax.Array:
    """A node's value in some units, for each of so many queries."""
    noise = program.model.sample_noise(jax.random.key(0), (_DRAWS,))
    units = jax.vmap(lambda noise, own: program.evaluate(noise, own, [node])[node], (0, None))
    return jax.vmap(units, (None, 0), axis_size=count)(noise, constants)
