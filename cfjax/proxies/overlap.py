"""Finds the variables whose effects the data cannot tell from those of other causes."""

import numpy as np
from sklearn.tree import DecisionTreeClassifier

from cfjax.proxies.design import Design

_MOST_ROWS = 5_000
_COMMON, _ABSENT = 0.05, 0.01  # a level's share of all the rows, and of rows that are alike
_LACKING = 0.2  # the share of rows that may have no likeness at some common level


def lacking(design: Design, states: dict[str, np.ndarray]) -> tuple[str, ...]:
    """The variables that the other parents of their children all but determine.

    To set one is to run a child's mechanism where there are no rows. An ordered variable has two
    levels here, split at its median. A tree on half the rows says which of the rest are alike.
    """
    found, graph = [], design.graph
    for name in graph.variables:
        others = {p for cause, child in graph.edges if cause == name for p in graph.parents(child)}
        others -= {name, *graph.descendants([name])}
        if not others:
            continue
        level = states[name][:_MOST_ROWS]
        if design[name].field.scale is not None:
            level = level > min(np.median(level), np.nextafter(level.max(), -np.inf))
        level = np.unique(level, return_inverse=True)[1]
        seen = np.column_stack([states[v][:_MOST_ROWS] for v in sorted(others)])
        tree = DecisionTreeClassifier(
            min_samples_leaf=50, min_impurity_decrease=2e-3, random_state=0
        )
        leaf = tree.fit(seen[::2], level[::2]).apply(seen[1::2])
        counts = np.zeros((leaf.max() + 1, level.max() + 1))
        np.add.at(counts, (leaf, level[1::2]), 1)
        sizes, shares = counts.sum(axis=1), counts.sum(axis=0) / len(leaf)
        # A level is absent only where enough rows of it were to be expected.
        tested = (shares >= _COMMON) & (np.outer(sizes, shares) >= 10)
        absent = tested & (counts < _ABSENT * sizes[:, None])
        if sizes[absent.any(axis=1)].sum() > _LACKING * len(leaf):
            found.append(name)
    return tuple(found)
