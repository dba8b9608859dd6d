"""What an answer from a proxy rests on, and where the data cannot give one."""

from collections.abc import Collection, Sequence

import numpy as np

from cfjax.inference.statistics import reasons
from cfjax.proxies import identification, support
from cfjax.proxies.fitting.findings import Findings, Fit
from cfjax.proxies.linear_programs import responses
from cfjax.scm.binding import Bound


def judge(
    fit: Fit, queries: Sequence[Bound], known: Collection[str] = ()
) -> tuple[tuple[str, ...], list[np.ndarray], list[float]]:
    """The caveats; and for each query, why the data cannot answer it, and its least error.

    The equations of the `known` variables were given, and not fitted.
    """
    found, codes, coupled, confounded = [], [], set[str](), set[str]()
    floors = []
    for query in queries:
        blocks = identification.obstacles(fit.design.graph, query, known)
        error = responses.point_error(fit, query) if any(blocks) and not known else None
        blocks = blocks if error is None else identification.Obstacles()
        floors.append(error or 0.0)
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
    return (*found, *common(fit, queries, known)), codes, floors


def doubt(fit: Fit, query: Bound, known: Collection[str] = ()) -> np.ndarray:
    """The code of why the data are the wrong ones for a query, or 0."""
    set_ = support.forced(fit.design, query, known)
    used = {
        *set_,
        *identification.copies(query.unfolded, [query.unfolded.target, query.unfolded.given]),
    }
    lacks_rows = bool(set_ & {*fit.findings.no_overlap} or used & {*fit.findings.scarce})
    far = sum((where for _, where in support.beyond(fit, query, known)), np.array(int(lacks_rows)))
    is_contradicted = _is_contradicted(fit, query, set_)
    return np.where(is_contradicted, reasons.CONTRADICTED, np.where(far, reasons.EXTRAPOLATED, 0))


def common(fit: Fit, queries: Sequence[Bound], known: Collection[str] = ()) -> tuple[str, ...]:
    """What holds for a range as well as for a point."""
    findings, last = fit.findings, "assumes the graph"
    if findings.incomplete:
        last += f", and that cells of {listed(findings.incomplete)} are missing at random"
    notes = [
        f"too many cells of {x!r} are missing for their draws to be trusted"
        for x in findings.scarce
    ]
    if findings.outliers:
        notes.append(f"gross outliers of {listed(findings.outliers)} count in full only in a mean")
    if fit.errors is None:
        last += (
            f", and leaves out the error of a fit to {findings.rows:,} rows, of which this proxy "
            "has no record: fit it again"
        )
    return (
        *dict.fromkeys(text for query in queries for text, _ in support.beyond(fit, query, known)),
        *without_overlap(
            findings, {x for query in queries for x in support.forced(fit.design, query, known)}
        ),
        *findings.doubts,
        *notes,
        last,
    )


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
