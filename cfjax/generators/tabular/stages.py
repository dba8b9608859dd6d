"""A table's generator is a sequence of stages, each a generator over some of its coordinates."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from cfjax import _compilation
from cfjax._chunks import in_chunks
from cfjax._devices import full_precision
from cfjax.generators import registry
from cfjax.generators.base import Generator
from cfjax.generators.ild_flow import ILDFlow
from cfjax.generators.tabular import branching, linear_ild
from cfjax.generators.tabular.branching import Mechanisms
from cfjax.generators.tabular.paired import Paired
from cfjax.generators.tabular.regressions import Regressions
from cfjax.generators.tabular.rows import runs
from cfjax.generators.transport import Transport
from cfjax.generators.triangular import TRAINING, TriangularFlow
from cfjax.nn.training import Params, train
from cfjax.tables import Layout

# These move the smooth columns. A triangular flow then gives the discrete ones.
SMOOTH: dict[str, Callable[[Layout, int], Generator]] = {
    "shift": functools.partial(Transport, quantiles=False, correlations=False, shrink=False),
    "quantile": functools.partial(Transport, correlations=False, shrink=False),
    "gaussian": functools.partial(Transport, quantiles=False, shrink=False),
    "transport": Transport,
    "ild_linear": functools.partial(ILDFlow, training=None, sparsity=1, mixing="linear"),
}
METHODS = (*(SMOOTH | registry.GENERATORS), "reflection")  # the last is for an embedding alone


Design = Generator | Regressions | Paired


@dataclasses.dataclass(frozen=True)
class Stage:
    """A fitted generator. Its unaffected columns may be what an earlier stage has moved."""

    generator: Design
    params: Params

    @functools.cached_property
    def mechanisms(self) -> Mechanisms | None:
        """Those of a triangular flow that runs in NumPy."""
        if isinstance(flow := self.generator, Regressions):
            return flow.mechanisms(self.params)
        discrete = any(column.discrete and column.affected for column in flow.layout.columns)
        return (
            Mechanisms.of(flow, self.params) if type(flow) is TriangularFlow and discrete else None
        )


def smooth_layout(layout: Layout) -> Layout | None:
    """The layout without its affected discrete columns, unless no affected column is left."""
    columns = [column for column in layout.columns if not (column.affected and column.discrete)]
    return Layout(columns) if any(column.affected for column in columns) else None


def flow(
    layout: Layout, num_groups: int, order: Sequence[str], spared: Sequence[str], plain: bool
) -> Design:
    """A triangular flow that moves the columns in `order`. A `plain` one has no networks."""
    columns = [dataclasses.replace(c, affected=c.name in order) for c in layout.columns]
    if plain:
        return Regressions(Layout(columns), num_groups, tuple(order), tuple(spared))
    # The masked matrices grow with the product of these two.
    width = int(np.clip(24_000 // (len(order) * layout.size), 4, 32))
    generator = TriangularFlow(
        Layout(columns), num_groups, order=tuple(order), width=width, spared=tuple(spared)
    )
    if all(column.discrete for column in columns if column.affected):
        # The chance in a discrete cell outweighs what longer training would gain.
        generator = generator.clone(training=dataclasses.replace(TRAINING, epochs=16))
    return generator


def coordinates(layout: Layout, part: Layout) -> np.ndarray:
    """A mask of where the columns of `part` lie in `layout`."""
    names = {column.name for column in part.columns}
    return np.array([c.name in names for c in layout.columns for _ in range(c.size)])


def fit(
    seed: int,
    generator: Design,
    layout: Layout,
    x: np.ndarray,
    a: np.ndarray,
    progress: str | None = None,
) -> Stage:
    """Fits a generator to its own columns of rows in `layout`."""
    if isinstance(generator, Paired):
        raise TypeError("a regression on pairs cannot be fitted to rows alone")
    x = x[:, coordinates(layout, generator.layout)]
    if isinstance(generator, Regressions):
        return Stage(generator, generator.fit(x, a))
    if isinstance(generator, ILDFlow) and generator.training is None and generator.sparsity:
        parts = x[:, generator.layout.affected], x[:, ~generator.layout.affected], a
        params = linear_ild.fit(np.random.default_rng(seed), *parts, generator.sparsity).params()
        return Stage(generator, params)
    # NumPy adds the axis of seeds: JAX would compile that for each shape, and never free it.
    keys, data, training = jax.random.key(seed)[None], (x[None], a[None]), generator.training
    # With no checkpoint to choose, a few rows are enough to notice divergence.
    watch = None if training is None or training.keep_best else tuple(v[:, :256] for v in data)
    params = train(keys, generator, training, *jax.device_put((data, watch)), progress=progress)
    return Stage(generator, jax.tree.map(lambda leaf: np.asarray(leaf)[0, ...], params))


@full_precision()
def move(
    stages: Sequence[Stage],
    layout: Layout,
    x: np.ndarray,
    a: np.ndarray,
    to: np.ndarray,
    noise: np.ndarray,
) -> np.ndarray:
    """The rows in the groups `to`. `noise` holds that of each stage in turn."""
    moved = x.copy(order="F")
    for stage, own, drawn in _shares(stages, layout, noise):
        if stage.mechanisms and own.all():
            branching.move(stage.mechanisms, x, a, moved, to, drawn)
        else:
            first, run = runs(a, to, *x.T[own], *drawn.T)
            rows = _run(stage, x[first][:, own], a[first], to[first], drawn[first])[0]
            affected = stage.generator.layout.affected
            moved.T[np.flatnonzero(own)[affected]] = rows.T[affected].take(run, axis=1)
    if not np.isfinite(moved).all():
        raise FloatingPointError("the generator gave values that are not finite")
    return moved


@full_precision()
def codes(
    stages: Sequence[Stage], layout: Layout, x: np.ndarray, a: np.ndarray, noise: np.ndarray
) -> np.ndarray:
    """The rows' codes: all of the first stage's, and the noise of what a later one moves."""
    found: list[np.ndarray] = []
    for stage, own, drawn in _shares(stages, layout, noise):
        if isinstance(stage.generator, Regressions):
            code = branching.codes(stage.generator.mechanisms(stage.params), x, a, drawn)
        elif isinstance(stage.generator, Paired):
            code = stage.generator.codes(stage.params, x[:, own], a, drawn)
        else:
            code = _run(stage, x[:, own], a, a, drawn)[1]
        found.append(code[:, stage.generator.layout.affected] if found else code)
    if not np.isfinite(joined := np.hstack(found, dtype=float)).all():
        raise FloatingPointError("the generator gave codes that are not finite")
    return joined


def _shares(
    stages: Sequence[Stage], layout: Layout, noise: np.ndarray
) -> Iterator[tuple[Stage, np.ndarray, np.ndarray]]:
    """Each stage, a mask of its coordinates, and its noise."""
    for stage in stages:
        drawn, noise = np.hsplit(noise, [stage.generator.noise_size])
        yield stage, coordinates(layout, stage.generator.layout), drawn


def _run(stage: Stage, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
    if isinstance(design := stage.generator, Paired):
        return (design.move(stage.params, *arrays),)
    # A narrow table needs longer chunks to keep several cores busy.
    run = functools.partial(_move, stage.generator, jax.device_put(stage.params))
    return in_chunks(run, *arrays, size=4096 if stage.generator.layout.size <= 32 else 1024)


@functools.partial(_compilation.jit, static=1)
def _move(generator: Generator, params: Params, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    def move_row(x: jax.Array, a: jax.Array, to: jax.Array, noise: jax.Array) -> tuple:
        call = functools.partial(generator.apply, params)
        code = call(x, a, noise, method="abduct")
        return call(code, to, method="generate"), call(code, method="features")

    return jax.vmap(move_row)(*arrays)
