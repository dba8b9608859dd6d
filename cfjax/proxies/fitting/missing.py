"""Multiple imputation, by data augmentation (Tanner and Wong, 1987).

It assumes that cells are missing at random: whether one is may depend on any cells that are there,
but not further on those that are not.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from cfjax.proxies import gaps, runs
from cfjax.proxies.data import Data
from cfjax.proxies.design import Design
from cfjax.proxies.fitting import closed

_WARM_UP, _COMPLETIONS, _FEWER = 4, 16, 8
_MOST_FITTED, _ENOUGH_WHOLE = 30_000, 30  # rows
_SCARCE = 0.7  # the share of a cause's cells beyond which the chain may not mix


class Completed(NamedTuple):
    """Copies of some rows, each with other draws in the gaps.

    Attributes:
        tables: With no gaps, the rows themselves alone.
        blank: For each variable with gaps, the rows that lack it and all that follows from it.
            They say nothing of its mechanism.
        scarce: The variables whose other gaps are too many.
    """

    tables: list[Data]
    blank: dict[str, np.ndarray]
    scarce: tuple[str, ...] = ()

    def telling(self, district: Sequence[str]) -> list[Data]:
        """The tables, less the rows that are blank for all of a district."""
        if not all(name in self.blank for name in district):
            return self.tables
        kept = np.flatnonzero(~np.all([self.blank[name] for name in district], axis=0))
        return [data.take(kept) for data in self.tables]


def complete(rng: np.random.Generator, design: Design, data: Data) -> Completed:
    """Each step draws the mechanisms from their error, and then the cells from the mechanisms.

    In place of hidden causes, a variable sees the earlier ones that it is confounded with.
    """
    names = design.graph.variables
    missing = {name: np.isnan(data.numbers[name]) for name in names}
    if not (holes := {name: np.flatnonzero(x) for name, x in missing.items() if x.any()}):
        return Completed([data], {})
    rows, inputs, blank = (
        dict(data.numbers),
        {name: design.blanket(name) for name in names},
        dict(missing),
    )
    for name in reversed(names):
        blank[name] = np.all(
            [missing[name], *(blank[x] for x in names if name in inputs[x])], axis=0
        )
    shares = {
        name: np.average(missing[name] & ~blank[name], weights=data.weights) for name in holes
    }
    seen = 1 - min(max(shares.values()), 0.8)  # the chain forgets at about this rate
    for name, places in holes.items():
        rows[name] = rows[name].copy()
        rows[name][places] = rng.choice(rows[name][~missing[name]], len(places))
    data, learners, used = data._replace(numbers=rows), {}, {}
    for name in (name for name in names if holes.keys() & {name, *inputs[name]}):
        used[name] = some = np.sort(rng.permutation(np.flatnonzero(~blank[name]))[:_MOST_FITTED])
        # The first fit is to the rows that need no stand-in, which would weaken it. The terms are
        # few where gaps are many, since the noise of their draws would build up.
        whole = some[~np.any([missing[x][some] for x in (name, *inputs[name])], axis=0)]
        start = data.take(whole if len(whole) >= _ENOUGH_WHOLE else some)
        sample, worth = start.sample(rng, _MOST_FITTED), data.take(some).size * seen**2
        learners[name] = closed.learner(design, name, inputs[name], sample, worth)
        learners[name].fit(start, closed.SWEEPS)

    uniforms, found = functools.partial(runs.uniforms, rng, design), []
    mechanisms = {name: learner.mechanism for name, learner in learners.items()}
    for _ in range(_WARM_UP):
        gaps.redraw(rng, mechanisms, inputs, uniforms, rows, holes)
    apart, count = round(1 / seen), _COMPLETIONS if len(data.weights) < _MOST_FITTED else _FEWER
    for step in range(-_WARM_UP * apart, (count - 1) * apart + 1):
        for name, learner in learners.items():
            fit = learner.fit(fitted := data.take(used[name]), 1)
            corrected, drawn = learner.replicates([fitted], rng, 1)
            mechanisms[name] = jax.tree.map(lambda a, b, c: a + (b - c), drawn, corrected, fit)
        gaps.redraw(rng, mechanisms, inputs, uniforms, rows, holes)
        if step >= 0 and not step % apart:
            found.append(data._replace(numbers=rows | {name: rows[name].copy() for name in holes}))
    scarce = tuple(name for name, share in shares.items() if share > _SCARCE)
    return Completed(found, {name: blank[name] for name in holes}, scarce)
