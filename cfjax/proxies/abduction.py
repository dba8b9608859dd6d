"""What whole rows would have been, by a proxy's own inverses."""

import functools

import jax
import numpy as np

from cfjax._chunks import in_threads
from cfjax.inference.abduction import Abduction, Columns, Replayed
from cfjax.proxies import gaps, runs
from cfjax.proxies.mechanisms.neural import Neural
from cfjax.proxies.model import Proxy

_AT_ONCE, _SWEEPS = 8192, 20


class Inversion(Abduction):
    """For rows that have every variable of a proxy. Their cells are its fields' numbers."""

    model: Proxy

    def labels(self, name: str) -> tuple:
        return self.model._design[name].field.labels

    @property
    def noise_size(self) -> int:
        return sum(variable.column.size + 1 for variable in self.model._design.variables)

    @property
    def hides_noise(self) -> bool:
        return any(self.model._design[name].numbers is not None for name in self.moving)

    def _run(self, rows: Columns, forced: Columns, uniform: np.ndarray) -> Replayed:
        own, starts = runs_of(self.model), range(0, len(uniform), _AT_ONCE)

        def run(start: int) -> Replayed:
            some = np.s_[start : start + _AT_ONCE]
            before, new = ({name: x[some] for name, x in v.items()} for v in (rows, forced))
            return self._chunk(own, before, new, uniform[some])

        is_serial = len(starts) < 4 or any(isinstance(x, Neural) for x in own.mechanisms.values())
        parts = map(run, starts) if is_serial else in_threads(run, starts)
        return jax.tree.map(lambda *x: np.concatenate(x), *parts)

    def _chunk(
        self, fitted: runs.Runs, before: dict, forced: Columns, uniform: np.ndarray
    ) -> Replayed:
        design, graph = fitted.design, fitted.design.graph
        ends = np.cumsum([v.column.size + 1 for v in design.variables])[:-1]
        parts = dict(zip(graph.variables, np.split(uniform, ends, axis=1), strict=True))
        own, moving = {name: x[:, :-1] for name, x in parts.items()}, graph.descendants(forced)
        latents = np.zeros((len(uniform), len(design.latents)))
        for district in graph.districts:
            if len(district) > 1 and set(district) & set(moving):
                shares = np.exp(fitted.posterior(district, before, own)[0]).cumsum(axis=1)
                picks = np.sum(shares[:, :-1] < parts[district[0]][:, -1:], axis=1)
                latents[:, design.hidden(district)] = fitted.points(district)[0][picks]
        before |= dict(enumerate(latents.T))
        after, noise = {**before, **forced}, [latents]
        same = {name: after[name] == before[name] for name in graph.variables}
        for name in moving:
            was, now = (fitted.causes(name, world) for world in (before, after))
            new, kept = fitted[name].move(was, now, old := before[name], own[name])
            new = (field := design[name].field).restore(new)
            # What does not change keeps its cell exactly, so that no rounding passes on.
            same[name] = np.all([same[parent] for parent in graph.parents(name)], axis=0)
            same[name] |= new == (old if design[name].numbers is None else field.snap(old))
            after[name] = np.where(same[name], old, new)
            noise.append(kept)
        return {n: after[n] for n in moving}, {n: same[n] for n in moving}, np.hstack(noise)


def runs_of(proxy: Proxy) -> runs.Runs:
    """Its mechanisms, as they run on rows."""
    return runs.Runs(proxy._design, proxy._fit.mechanisms, proxy.structure)


def fill(rng: np.random.Generator, proxy: Proxy, rows: Columns) -> dict[str, np.ndarray]:
    """Rows that have every variable, with a draw in each gap from its law given the rest."""
    fitted, design = runs_of(proxy), proxy._design
    some = np.flatnonzero(np.any([np.isnan(x) for x in rows.values()], axis=0))
    cells: dict = dict(enumerate(rng.normal(size=(len(design.latents), len(some)))))
    holes: dict = dict.fromkeys(cells, np.arange(len(some)))
    uniforms = functools.partial(runs.uniforms, rng, design)
    for name in proxy.variables:
        cells[name] = rows[name][some]
        if (places := np.flatnonzero(np.isnan(cells[name]))).size:
            causes, holes[name] = [x[places] for x in fitted.causes(name, cells)], places
            cells[name][places] = fitted[name].draw(causes, uniforms(name, len(places)))
    mechanisms = {name: fitted[name] for name in proxy.variables}
    inputs = {name: fitted.inputs(name) for name in proxy.variables}
    for _ in range(_SWEEPS):
        gaps.redraw(rng, mechanisms, inputs, uniforms, cells, holes)
    filled = {name: x.copy() for name, x in rows.items()}
    for name, x in filled.items():
        x[some] = cells[name]
    return filled
