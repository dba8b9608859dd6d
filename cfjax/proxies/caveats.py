"""What an answer from a proxy rests on, and where the data cannot give one."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from cfjax._checks import is_traced
from cfjax.inference.statistics import reasons
from cfjax.proxies import identification
from cfjax.proxies.design import Design
from cfjax.proxies.fitting.findings import Findings, Fit
from cfjax.proxies.linear_programs import responses
from cfjax.proxies.mechanisms.saturated import Table
from cfjax.proxies.variables import Variable, nearest
from cfjax.scm.binding import Bound
from cfjax.scm.program import COMPARISONS

Beyond = tuple[str, np.ndarray]  # a caveat, and which of a batch it leaves with no answer


def judge(
    fit: Fit, queries: Sequence[Bound], known: Collection[str] = ()
) -> tuple[tuple[str, ...], list[np.ndarray]]:
    """The caveats for some queries, and the code of why the data cannot answer each, or 0.

    The equations of the `known` variables were given, and not fitted.
    """
    found, codes, coupled, confounded = [], [], set[str](), set[str]()
    for query in queries:
        blocks = identification.obstacles(fit.design.graph, query, known)
        if any(blocks) and not known and responses.is_point(fit, query):
            blocks = identification.Obstacles()
        coupled, confounded = coupled | blocks.coupled, confounded | blocks.confounded
        codes.append(np.where(any(blocks), reasons.UNIDENTIFIED, doubt(fit, query, known)))
    if coupled:
        found.append(
            f"the data do not identify the query: it rests on how the proxy couples "
            f"{listed(coupled)} across worlds, so see cfjax.bounds"
        )
    if confounded:
        found.append(
            f"the data do not identify the query: it rests on how the proxy models the hidden "
            f"causes of {listed(confounded)}, so see cfjax.bounds"
        )
    return (*found, *common(fit, queries, known)), codes


def doubt(fit: Fit, query: Bound, known: Collection[str] = ()) -> np.ndarray:
    """The code of why the data are the wrong ones for a query, or 0."""
    set_ = forced(fit.design, query, known)
    lacks_overlap = not set_.isdisjoint(fit.findings.no_overlap)
    far = sum((where for _, where in _beyond(fit, query, known)), np.array(int(lacks_overlap)))
    is_contradicted = _is_contradicted(fit, query, set_)
    return np.where(is_contradicted, reasons.CONTRADICTED, np.where(far, reasons.EXTRAPOLATED, 0))


def common(fit: Fit, queries: Sequence[Bound], known: Collection[str] = ()) -> tuple[str, ...]:
    """What holds for a range as well as for a point."""
    findings, last = fit.findings, "assumes the graph"
    if findings.incomplete:
        last += f", and that cells of {listed(findings.incomplete)} are missing at random"
    if fit.errors is None:
        last += (
            f", and leaves out the error of a fit to {findings.rows:,} rows, of which this proxy "
            "has no record: fit it again"
        )
    return (
        *dict.fromkeys(text for query in queries for text, _ in _beyond(fit, query, known)),
        *without_overlap(
            findings, {x for query in queries for x in forced(fit.design, query, known)}
        ),
        *findings.doubts,
        last,
    )


def forced(design: Design, query: Bound, known: Collection[str] = ()) -> set[str]:
    """The variables that some fitted equation sees at values which they did not take themselves."""
    nodes = query.unfolded.nodes
    sources = ((name, nodes[node]) for _, name, node in _inputs(design, query, known))
    return {x for x, (op, _, detail) in sources if op != "equation" or detail != x or x in known}


def _inputs(design: Design, query: Bound, known: Collection[str]) -> Iterator[tuple[str, str, int]]:
    """Each fitted equation, each of its parents, and the node that gives that one's value."""
    for node in (program := query.unfolded).find("equation"):
        if (child := program.nodes[node].detail) not in known:
            parents = identification.parent_nodes(design.graph, program, node)
            yield from ((child, *pair) for pair in parents.items())


def _is_contradicted(fit: Fit, query: Bound, set_: set[str]) -> bool:
    """Whether the data contradict a part of the graph that the answer turns on.

    An effect's mean barely depends on how the causes that it holds still go together.
    """
    graph, program = fit.design.graph, query.unfolded
    used = {*identification.copies(program, [program.target, program.given]), *set_}
    active = {*set_, *graph.descendants(set_), *identification.copies(program, [program.given])}
    active = active & used if set_ else used
    conflicts = [*map(set, fit.findings.conflicts)]
    if any(len(names & used) > 1 and names & active for names in conflicts):
        return True
    # A column that goes with both a cause and its effect may be a confounder that was left out.
    causes, effects = ({x for c in conflicts if c & v for x in c} for v in (set_, active - set_))
    return bool((causes & effects) - used)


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


def _beyond(fit: Fit, query: Bound, known: Collection[str]) -> Iterator[Beyond]:
    program, design = query.unfolded, fit.design

    def constant(node: int) -> np.ndarray | None:
        op, _, detail = program.nodes[node]
        value = query.constants[detail[0]][0] if op == "constant" else None
        return None if value is None or is_traced(value) else np.asarray(value, float)

    for child, name, source in _inputs(design, query, known):
        if (value := constant(source)) is not None:
            far = outside(design[name], value, value, "an intervention")
            yield from far or unseen(fit, child, name, value)
    evidence = program.conditions(program.given)
    for node in program.find(*COMPARISONS):
        op, args, _ = program.nodes[node]
        for side, (own, other) in enumerate((args, args[::-1])):
            kind, _, name = program.nodes[own]
            if op != "!=" and kind == "equation" and (value := constant(other)) is not None:
                low = value if op == "==" or side == 0 else np.full_like(value, np.inf)
                high = value if op == "==" or side == 1 else np.full_like(value, -np.inf)
                # As an event, it is merely rare, and its error bar says so.
                found = outside(design[name], low, high, "a condition")
                yield from ((text, where & (node in evidence)) for text, where in found)
