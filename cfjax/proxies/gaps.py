"""Draws the missing cells of rows from their law given the other cells."""

from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from cfjax.proxies.mechanisms.base import Runnable

_CANDIDATES, _AT_ONCE = 12, 1024  # for each gap; and gaps
Uniforms = Callable[[str, int], np.ndarray]


def redraw(
    rng: np.random.Generator,
    mechanisms: Mapping[str, Runnable],
    inputs: Mapping[str, Sequence[Hashable]],
    uniforms: Uniforms,
    rows: dict,
    gaps: Mapping,
) -> None:
    """One sweep of a Gibbs sampler over the `gaps`, in place.

    A cell's candidates are its present value and draws from its own mechanism. Its children's
    likelihood picks one. A column with no mechanism is a hidden cause, and so a standard normal.

    Args:
        rng: The random numbers.
        mechanisms: Each variable's.
        inputs: The columns that each takes.
        uniforms: Gives a variable's `uniform` for so many rows.
        rows: The columns, with a value in every cell.
        gaps: For some columns, causes first, the places of the cells to draw.
    """
    for name, places in gaps.items():
        children = [child for child in mechanisms if name in inputs[child]]
        used = {*inputs.get(name, ()), *children, *(x for child in children for x in inputs[child])}
        tries = _CANDIDATES if children else 1
        for some in np.split(places, range(_AT_ONCE, len(places), _AT_ONCE)):
            cells, count = {x: rows[x][some].repeat(tries) for x in used}, len(some) * tries
            if name in mechanisms:
                causes = [cells[x] for x in inputs[name]]
                drawn = mechanisms[name].draw(causes, uniforms(name, count))
            else:
                drawn = rng.normal(size=count)
            cells[name], logs = np.array(drawn, float), rng.gumbel(size=count)
            if children:
                cells[name][::tries] = rows[name][some]
            for child in children:
                causes = [cells[x] for x in inputs[child]]
                logs += mechanisms[child].score(causes, cells[child], uniforms(child, count))[0]
            picks = logs.reshape(-1, tries).argmax(axis=1)
            rows[name][some] = cells[name].reshape(-1, tries)[np.arange(len(some)), picks]
