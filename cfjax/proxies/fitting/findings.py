"""All that a fit gives."""

from typing import NamedTuple

from cfjax.inference.replicates import Errors
from cfjax.proxies.design import Design
from cfjax.proxies.fitting.tables import Tally
from cfjax.proxies.runs import Mechanisms


class Findings(NamedTuple):
    """What a fit found.

    Attributes:
        rows: How many independent ones it had, or what its weighted rows are worth.
        flexible: The variables whose mechanisms are networks with hidden units.
        held_out: For each variable, what `diagnostics.summarise` gives.
        doubts: Where the data contradict the graph or the fit.
        no_overlap: What `overlap.lacking` gives.
        conflicts: The sets of variables among which the data contradict the graph.
        incomplete: The variables that had missing cells.
        scarce: Those with so many that their imputation cannot be trusted.
        outliers: The variables that had gross outliers.
    """

    rows: int
    flexible: tuple[str, ...]
    held_out: dict[str, tuple[float, ...]]
    doubts: tuple[str, ...]
    no_overlap: tuple[str, ...] = ()
    conflicts: tuple[tuple[str, ...], ...] = ()
    incomplete: tuple[str, ...] = ()
    scarce: tuple[str, ...] = ()
    outliers: tuple[str, ...] = ()


class Fit(NamedTuple):
    """A file of format 1 has only the first three.

    Attributes:
        design, mechanisms, findings: The model, and what was found of it.
        errors: For each variable. They apply to its entry in `stand_ins`, if it has one.
        law_errors: In their place, for a number whose whole law a query asks about.
        stand_ins: The regressions that networks replaced.
        tallies: The counts of the discrete districts.
    """

    design: Design
    mechanisms: Mechanisms
    findings: Findings
    errors: Errors | None = None
    law_errors: Errors | None = None
    stand_ins: Mechanisms | None = None
    tallies: tuple[Tally, ...] = ()
