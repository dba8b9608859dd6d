"""The levels of a discrete variable and their labels, and the constants that stand for them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal

import numpy as np

Domain = Literal["discrete"] | Sequence[str] | Sequence[float] | Mapping[str, float]
Levels = dict[str | float, float]
_TRUTHS = [("no", "yes"), ("false", "true"), ("absent", "present")]


def read(name: str, domain: Domain) -> Levels:
    """Maps each label to the value that stands for it. Empty if the levels are not listed."""
    if isinstance(domain, str) and domain == "discrete":
        return {}
    levels: Levels = {}
    if isinstance(domain, Mapping):
        levels.update(domain.items())
    elif isinstance(domain, Sequence | np.ndarray) and not isinstance(domain, str):
        for code, label in enumerate(np.asarray(domain, object).tolist()):
            if isinstance(label, str):
                levels[str(label)] = code
            else:
                levels[label] = label
    values = np.asarray(list(levels.values()))
    if not levels or values.dtype.kind not in "biuf" or len(set(values)) != len(domain):
        raise ValueError(
            f"the domain of {name!r} must be 'discrete', a list of distinct labels or numbers, "
            f"or a dict from labels to distinct numbers; got {domain!r}"
        )
    return levels


def truths(labels: Collection[object]) -> dict[str, int]:
    """For a pair such as yes and no: the 1 or 0 that each means."""
    words = {str(x): str(x).lower() for x in labels if isinstance(x, str)}
    for pair in _TRUTHS:
        if len(labels) == 2 and set(words.values()) == set(pair):
            return {label: pair.index(word) for label, word in words.items()}
    return {}


def encode(name: object, levels: Levels, value: np.ndarray, *, member: bool) -> np.ndarray:
    """Turns labels into numbers. With `member`, a number must be one of the levels too."""
    labelled = value.dtype.kind == "U"
    if labelled and not any(isinstance(label, str) for label in levels):
        raise ValueError(
            f"{name} has no labels, so {str(value.flat[0])!r} is an unknown level. "
            "Use a number, or list a variable's labels in SCM(..., domains=)"
        )
    if value.dtype == bool and truths(levels) not in ({}, levels):
        raise ValueError(
            f"{name} has the codes {levels}, so True and False, which effects take by default, "
            "would be the wrong way round: give its labels"
        )
    if levels and (labelled or member):
        known = np.asarray(list(levels if labelled else levels.values()))
        exact = value if labelled else value.astype(np.float32)
        if (unknown := value[~np.isin(exact, known.astype(exact.dtype.char))]).size:
            valid = ", ".join(map(repr, levels))
            raise ValueError(f"{unknown[0].item()!r} is an unknown level of {name}: use {valid}")
    if not labelled:
        return value
    distinct, which = np.unique(value, return_inverse=True)
    return np.array([levels[label] for label in distinct], float)[which].reshape(value.shape)


def as_constant(value: object) -> np.ndarray:
    """Numbers or labels, as an array. Dates and durations are seconds."""
    array = np.asarray(value)
    if array.dtype.kind in "OMm":
        import pandas as pd  # slow to import, and most queries do without

        from cfjax.tables import cells

        column = pd.Series(array.ravel())
        if (form := cells.form_of(column)) in ("date", "duration"):
            array = cells.read_numbers(column, form).reshape(array.shape)
        elif pd.api.types.infer_dtype(array, skipna=False) == "string":
            array = array.astype(str)  # as pandas holds them
    if array.dtype.kind not in "biufU":
        raise TypeError(f"expected numbers or labels; got {value!r}")
    if not array.size or (array.dtype.kind == "f" and np.isnan(array).any()):
        raise ValueError(f"a threshold or intervention cannot be empty or NaN; got {value!r:.80}")
    return array
