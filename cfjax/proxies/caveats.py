"""What an answer from a proxy rests on, beyond the data."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from cfjax._checks import is_traced
from cfjax.proxies import identification
from cfjax.proxies.design import Design
from cfjax.proxies.training import Findings
from cfjax.proxies.variables import Variable
from cfjax.scm.binding import Bound
from cfjax.scm.program import COMPARISONS, Program

FEW_ROWS = 5  # data say little about what fewer rows than this would show


def of(
    design: Design, findings: Findings, queries: Sequence[Bound], chances: np.ndarray
) -> tuple[str, ...]:
    """The caveats for some queries, of which the probabilities came out as `chances`."""
    programs = {query.program for query in queries}
    blocks = [identification.obstacles(design.graph, program) for program in programs]
    found = []
    if coupled := frozenset[str]().union(*(block.coupled for block in blocks)):
        found.append(
            f"the data do not identify the query: it rests on how the proxy couples "
            f"{listed(coupled)} across worlds, so see cfjax.bounds"
        )
    if confounded := frozenset[str]().union(*(block.confounded for block in blocks)):
        found.append(
            f"the data may not identify the query: it rests on how the proxy models the hidden "
            f"causes of {listed(confounded)}, so see cfjax.bounds"
        )
    if not queries:
        found.append("the data do not identify a box that has one variable in several worlds")
    if is_traced(chances):
        found.append("under a transformation, nothing checks that the query stays within the data")
    elif np.any(chances * findings.rows < FEW_ROWS):
        found.append(f"an event is too rare for {findings.rows:,} rows to show")
    return (*found, *common(design, findings, queries))


def common(design: Design, findings: Findings, queries: Sequence[Bound]) -> tuple[str, ...]:
    """What holds for a range as well as for a point."""
    return (
        *dict.fromkeys(caveat for query in queries for caveat in _beyond(design, query)),
        *without_overlap(findings, {name for query in queries for name in forced(design, query)}),
        *findings.doubts,
        f"assumes the graph, and leaves out the error of a fit to {findings.rows:,} rows",
    )


def forced(design: Design, query: Bound) -> set[str]:
    """The variables that some equation sees at values which it did not take by itself."""
    sources = ((name, query.program.nodes[node]) for name, node in _inputs(design, query.program))
    return {name for name, (op, _, detail) in sources if op != "equation" or detail != name}


def _inputs(design: Design, program: Program) -> Iterator[tuple[str, int]]:
    """Each parent of each equation, and the node that gives its value."""
    for node in program.find("equation"):
        yield from identification.parent_nodes(design.graph, program, node).items()


def without_overlap(findings: Findings, names: Collection[str]) -> list[str]:
    """A caveat if setting any of these variables leads away from the data."""
    return [
        f"the data lack overlap: other causes all but determine {name!r}, so its effect is "
        "extrapolated"
        for name in findings.no_overlap
        if name in names
    ]


def listed(names: Collection[str]) -> str:
    """Some variables' names, for a message."""
    return ", ".join(map(repr, sorted(names)))


def outside(variable: Variable, low: float, high: float, what: str) -> list[str]:
    """A caveat if `low` is below all the data, or `high` is above."""
    if not variable.knots or variable.field.labels:
        return []
    least, most = variable.restore(np.array(variable.knots)[[0, -1]])
    slack = 1e-4 * variable.spread
    if low >= least - slack and high <= most + slack:
        return []
    return [
        f"{what} on {variable.name!r} lies outside the data, which run from {least:.4g} to "
        f"{most:.4g}, so the answer is extrapolated"
    ]


def _beyond(design: Design, query: Bound) -> Iterator[str]:
    program = query.program

    def constant(node: int) -> np.ndarray | None:
        op, _, detail = program.nodes[node]
        value = query.constants[detail[0]][0] if op == "constant" else None
        return None if value is None or is_traced(value) else value.astype(float)

    for name, source in _inputs(design, program):
        if (value := constant(source)) is not None:
            yield from outside(design[name], value.min(), value.max(), "an intervention")
    for op, args, _ in (program.nodes[node] for node in program.find(*COMPARISONS)):
        for side, (own, other) in enumerate((args, args[::-1])):
            kind, _, name = program.nodes[own]
            if op != "!=" and kind == "equation" and (value := constant(other)) is not None:
                low = value.min() if op == "==" or side == 0 else np.inf
                high = value.max() if op == "==" or side == 1 else -np.inf
                yield from outside(design[name], low, high, "a condition")
