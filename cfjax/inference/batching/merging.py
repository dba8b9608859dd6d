"""Makes one query of many on a network that differ only in what they observe.

Binding and planning each would take far longer than answering them all.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from cfjax.scm import SCM, Event, Var, domains


def merge(model: SCM, givens: Sequence[object]) -> Event | None:
    """An event with an array for each variable, if every one only lists levels of variables."""
    seen = defaultdict[str, dict[int, object]](dict)
    for row, given in enumerate(givens):
        pending = [] if given is None else [given]
        while pending:
            if not isinstance(top := pending.pop(), Event) or top._op not in ("&", "=="):
                return None
            if top._op == "&":
                pending += top._args
                continue
            variable, value = top._args
            if not (isinstance(variable, Var) and isinstance(value, np.ndarray)):
                return None
            levels = model.structure.levels.get(variable._detail)
            if value.ndim or not levels or row in seen[variable._detail]:
                return None
            seen[variable._detail][row] = value.item()
    events = []
    for name, values in seen.items():
        if model.structure.types[name].shape:
            return None
        levels = model.structure.levels[name]
        encode = functools.partial(domains.encode, name, levels, member=True)
        numbers = {x: encode(np.array(x)) for x in set(values.values())}
        low, high = np.outer([-np.inf, np.inf], np.ones(len(givens)))
        low[[*values]] = high[[*values]] = [numbers[x] for x in values.values()]
        events.append(Var(name).between(low, high))
    return functools.reduce(Event.__and__, events) if events else None
