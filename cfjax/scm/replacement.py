"""Puts other mechanisms in a model's definition, and refuses those that would not fit."""

import copy
from collections.abc import Collection, Mapping

from cfjax._checks import check_choice, listed
from cfjax.scm import domains as domain_levels
from cfjax.scm.cpt import CPT
from cfjax.scm.domains import Domain
from cfjax.scm.equations import Definition
from cfjax.scm.structure import Structure

Mechanisms = Mapping[str, Definition | CPT]


def apply(
    old: Mechanisms, domains: Mapping[str, Domain], new: Mechanisms
) -> tuple[Mechanisms, dict[str, Domain]]:
    """The equations and domains. A variable keeps its labels, which its children read by place."""
    equations, domains = dict(old), dict(domains)
    for name, definition in new.items():
        check_choice("a variable to replace", name, old)
        labels = getattr(old[name], "labels", domains.pop(name, None))
        if not isinstance(definition, CPT):
            domains |= {} if labels is None else {name: labels}
        elif labels is not None and (levels := domain_levels.read(name, labels)):
            if list(domain_levels.read(name, definition.labels)) != list(levels):
                raise ValueError(
                    f"a table for {name!r} needs the labels {[*levels]}, in that order"
                )
            definition = copy.copy(definition)
            definition.labels = labels
        equations[name] = definition
    return equations, domains


def check_used(
    structure: Structure, noise: Collection[str], known: Collection[str], suffix: str = ""
) -> None:
    """Refuses a misspelt noise, which would leave the old law in place."""
    used = {x for equation in structure.equations.values() for x in equation.inputs}
    if unused := [name for name in noise if name + suffix not in used]:
        raise ValueError(
            f"no equation takes the noise {unused[0]!r}; the model has [{listed(known)}]"
        )
