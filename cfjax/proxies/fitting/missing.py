"""Multiple imputation, by data augmentation (Tanner and Wong, 1987).

It assumes that cells are missing at random: whether one is may depend on any cells that are there,
but not further on those that are not.
"""

import functools

import jax
import numpy as np

from cfjax.proxies import gaps, runs
from cfjax.proxies.data import Data
from cfjax.proxies.design import Design
from cfjax.proxies.fitting import closed

_WARM_UP, _COMPLETIONS, _FEWER = 8, 16, 8
_MOST_FITTED, _ENOUGH_WHOLE = 30_000, 30  # rows


def complete(rng: np.random.Generator, design: Design, data: Data) -> list[Data]:
    """Copies of the rows, each with other draws in the gaps. Without gaps, the rows themselves.

    Each step draws the mechanisms from their error, and then the cells from the mechanisms. In
    place of hidden causes, a variable sees the earlier ones that it is confounded with.
    """
    names = design.graph.variables
    missing = {name: np.isnan(data.numbers[name]) for name in names}
    if not (holes := {name: np.flatnonzero(x) for name, x in missing.items() if x.any()}):
        return [data]
    rows, inputs = dict(data.numbers), {name: design.blanket(name) for name in names}
    for name, places in holes.items():
        rows[name] = rows[name].copy()
        rows[name][places] = rng.choice(rows[name][~missing[name]], len(places))
    data, learners = data._replace(numbers=rows), {}
    some = np.sort(rng.permutation(len(data.weights))[:_MOST_FITTED])
    for name in (name for name in names if holes.keys() & {name, *inputs[name]}):
        # The first fit is to the rows that need no stand-in, which would weaken it.
        whole = some[~np.any([missing[x][some] for x in (name, *inputs[name])], axis=0)]
        start = data.take(whole if len(whole) >= _ENOUGH_WHOLE else some)
        sample = start.sample(rng, _MOST_FITTED)
        learners[name] = closed.learner(design, name, inputs[name], sample, data.take(some).size)
        learners[name].fit(start, closed.SWEEPS)

    uniforms, found = functools.partial(runs.uniforms, rng, design), []
    mechanisms = {name: learner.mechanism for name, learner in learners.items()}
    for _ in range(_WARM_UP // 2):
        gaps.redraw(rng, mechanisms, inputs, uniforms, rows, holes)
    for step in range(-_WARM_UP // 2, _COMPLETIONS if len(some) < _MOST_FITTED else _FEWER):
        for name, learner in learners.items():
            fit = learner.fit(fitted := data.take(some), 1)
            corrected, drawn = learner.replicates([fitted], rng, 1)
            mechanisms[name] = jax.tree.map(lambda a, b, c: a + (b - c), drawn, corrected, fit)
        gaps.redraw(rng, mechanisms, inputs, uniforms, rows, holes)
        if step >= 0:
            found.append(data._replace(numbers=rows | {name: rows[name].copy() for name in holes}))
    return found
