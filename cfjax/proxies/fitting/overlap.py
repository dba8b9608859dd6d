"""Finds the variables whose effects the data cannot tell from those of other causes."""

import itertools

import numpy as np
from scipy import special

from cfjax.proxies.data import OBSERVED, Data
from cfjax.proxies.design import Design
from cfjax.proxies.fitting import closed, tables
from cfjax.proxies.fitting.labels import LabelFit
from cfjax.proxies.mechanisms.base import place
from cfjax.proxies.variables import Variable
from cfjax.tables.fields import Field

_MOST_ROWS = 5_000
_COMMON, _MOST_TESTED = 0.05, 5  # a category's levels, by their share and their number
_ABSENT, _RELATIVELY = 0.01, 0.1  # a level's chance; and that over its share of all the rows
_LACKING = 0.2  # the share of rows that may have no likeness at some level
_MOST_GROUPS, _EXPECTED = 16, 15  # levels; and the rows that an empty cell should have had
_LEVEL = Variable(Field("\0level", "label", (False, True), None, True))


def lacking(design: Design, sample: Data) -> tuple[str, ...]:
    """The variables that the other parents of their children all but determine.

    To set one is to run a child's mechanism where there are no rows. A variable with many values
    has two levels here, split at its median. A regression gives each row's propensity for each.
    """
    found, graph, sample = [], design.graph, sample.take(np.s_[:_MOST_ROWS])
    for name in graph.variables:
        others = {p for cause, child in graph.edges if cause == name for p in graph.parents(child)}
        others -= {name, *graph.descendants([name])}
        x, parents = sample.numbers[name], [design[other] for other in sorted(others)]
        if design[name].column.size > 1 or 2 < tables.cells(design, [name]) <= _MOST_TESTED:
            shares = np.bincount(levels := place(x, design[name].numbers)) / len(x)
            flags = [
                levels == k for k in np.argsort(-shares)[:_MOST_TESTED] if shares[k] >= _COMMON
            ]
        else:
            flags = [x > min(np.median(x), np.nextafter(x.max(), -np.inf))]
        absent = np.zeros(len(x), bool)
        for flag in flags if others else ():
            data = Data.of({**sample.numbers, _LEVEL.name: 1.0 * flag})
            learner = LabelFit(_LEVEL, parents, data, min(len(x), 500))  # few terms are enough
            logits = learner.fit(data, closed.SWEEPS // 2).logits(learner.causes(data), x.shape)
            for sign, share in ((1, flag.mean()), (-1, 1 - flag.mean())):
                absent |= special.expit(sign * logits[:, 0]) < min(_ABSENT, _RELATIVELY * share)
        children = [child for cause, child in graph.edges if cause == name]
        if absent.mean() > _LACKING or any(
            _has_empty_cell(design, sample, x, others, flags) for x in children
        ):
            found.append(name)
    return tuple(found)


def _has_empty_cell(
    design: Design, sample: Data, child: str, others: set[str], flags: list[np.ndarray]
) -> bool:
    """Whether the child is never seen at some level, alone or with a level of another parent."""
    seen, groups = sample.numbers[OBSERVED + child], [np.zeros(len(sample.weights), int)]
    for name in others.intersection(design.graph.parents(child)):
        if tables.cells(design, [name]) <= _MOST_GROUPS:
            groups.append(place(sample.numbers[name], design[name].numbers))
    for group, flag in itertools.product(groups, [*flags, *(~flag for flag in flags)]):
        expected = np.bincount(group) * flag.mean() * seen.mean()
        if np.any((np.bincount(group, flag & seen) == 0) & (expected >= _EXPECTED)):
            return True
    return False
