"""What whole rows would have been in any SCM, by drawing each row's noise from its posterior.

Observed variables that share no noise are treated apart. Where truncation alone gives the
posterior, a draw is exact. Otherwise it is resampled from weighted particles.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from cfjax import _compilation, _linalg
from cfjax._chunks import in_chunks
from cfjax.inference.noise.space import Space
from cfjax.inference.truncation import ghk, strata
from cfjax.inference.truncation.strata import Stratum
from cfjax.scm import SCM, Event, Graph, Var
from cfjax.scm.binding import bind
from cfjax.scm.structure import Values

Columns = Mapping[str, np.ndarray]
Replayed = tuple[Columns, Columns, np.ndarray]  # the new cells, whether each stays, and the noise

_PARTICLES, _ENOUGH = (256, 4096, 65_536), 16  # more are tried until their ESS is enough
_DRAWS_AT_ONCE = 65_536
_CELL = 1e-5  # a cell stands for the values this near, relative to its size and its variable's


def _reach(model: SCM, name: str, observed: Collection[str]) -> set[str]:
    """The noises and observed variables that a variable depends on, through unobserved ones."""
    seen, pending = set[str](), list(model.structure.equations[name].inputs)
    while pending:
        if (top := pending.pop()) not in seen:
            seen.add(top)
            if top not in observed and top not in model.noise:
                pending += model.structure.equations[top].inputs
    return {top for top in seen if top in observed or top in model.noise}


def project(model: SCM, observed: Collection[str]) -> Graph:
    """The graph over the observed variables alone."""
    names = tuple(name for name in model.variables if name in observed)
    reach = {name: _reach(model, name, observed) for name in names}
    pairs = list(itertools.combinations(names, 2))
    return Graph(
        names,
        tuple((a, b) for a, b in pairs if a in reach[b]),
        tuple((a, b) for a, b in pairs if reach[a] & reach[b] & model.noise.keys()),
    )


@dataclasses.dataclass(frozen=True)
class Abduction:
    """Replays rows of the `observed` variables, with some of them `forced`.

    A model with inverses of its own overrides `labels`, `noise_size`, `hides_noise` and `_run`.
    """

    model: SCM
    observed: tuple[str, ...]
    forced: tuple[str, ...]

    @functools.cached_property
    def graph(self) -> Graph:
        """The model's, over the observed variables."""
        return project(self.model, self.observed)

    @functools.cached_property
    def moving(self) -> tuple[str, ...]:
        """The observed variables that the forced ones can change."""
        return tuple(self.graph.descendants(self.forced))

    def labels(self, name: str) -> tuple:
        """Those among which a cell gives its place. With none, it gives the model's own value."""
        return ()

    @property
    def noise_size(self) -> int:
        """How many uniform numbers one row's draw takes."""
        return self._size(self._noises(self.moving))

    @property
    def hides_noise(self) -> bool:
        """Whether even smooth cells may leave some of their own noise unknown."""
        return self.noise_size > len(self.moving)

    def replay(
        self, rows: Columns, forced: Columns, uniform: np.ndarray
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The moving variables' cells, and the noise that `uniform` drew for them."""
        moved, stays, noise = self._run(rows, forced, uniform)
        for name, values in moved.items():
            if not np.isfinite(values).all():
                raise ValueError(f"the equation for {name!r} gave values that are not finite")
        return {name: np.where(stays[name], rows[name], moved[name]) for name in self.moving}, noise

    def _run(self, rows: Columns, forced: Columns, uniform: np.ndarray) -> Replayed:
        model, noise, used = self.model, dict[str, np.ndarray](), 0
        for district in self.graph.districts:
            if names := self._noises(set(district).intersection(self.moving)):
                own = uniform[:, used : (used := used + self._size(names))]
                noise |= _posterior(model, names, district, rows, own)
        typed = [{n: model.structure.force(n, x) for n, x in v.items()} for v in (rows, forced)]
        moved, stays = in_chunks(functools.partial(_replay, self.moving, model), noise, *typed)
        codes = [noise[name].reshape(len(uniform), -1) for name in self._noises(self.moving)]
        return moved, stays, np.hstack([uniform[:, :0], *codes])

    def _noises(self, names: Collection[str]) -> list[str]:
        used = set[str]().union(*(_reach(self.model, name, self.observed) for name in names))
        return [name for name in self.model.noise if name in used]

    def _size(self, noises: Collection[str]) -> int:
        return sum(self.model.structure.types[name].size for name in noises)


def predict(
    inputs: Mapping[str, Sequence[str]],
    equation: Callable[[str, Values, Values], Iterable[jax.Array]],
    factual: Values,
    forced: Values,
) -> tuple[Values, Values]:
    """One unit's values under an intervention, and whether each is the factual one.

    What does not change keeps its factual value exactly, so that no rounding passes on.

    Args:
        inputs: Those of each variable that is to be solved, causes first.
        equation: Gives a variable in the factual world and in the other, from their values so far.
        factual: The values that are known.
        forced: The intervention.
    """
    before, after = dict(factual), factual | forced
    same = {name: jnp.all(after[name] == before[name]) for name in before}
    for name, causes in inputs.items():
        old, new = equation(name, before, after)
        before.setdefault(name, old)
        same[name] = jnp.all(new == old) | jnp.array([same[x] for x in causes], bool).all()
        after[name] = jnp.where(same[name], before[name], new)
    solved = [name for name in inputs if name in factual]
    return {name: after[name] for name in solved}, {name: same[name] for name in solved}


@functools.partial(_compilation.jit, static=1)
@_linalg.serial
@functools.partial(jax.vmap, in_axes=(None, None, 0, 0, 0))
def _replay(
    moving: tuple[str, ...], model: SCM, noise: Values, row: Values, forced: Values
) -> tuple[Values, Values]:
    equations, inputs = model.structure.equations, dict[str, Sequence[str]]()
    for name in (name for name in model.variables if name in moving or name not in row):
        if {*noise, *row, *inputs}.issuperset(equations[name].inputs):
            inputs[name] = equations[name].inputs

    def equation(name: str, *worlds: Values) -> list[jax.Array]:
        return [equations[name](*(v[x] for x in inputs[name]), params=model.params) for v in worlds]

    return predict(inputs, equation, noise | row, forced)


def _posterior(
    model: SCM, noises: Sequence[str], part: Sequence[str], rows: Columns, uniform: np.ndarray
) -> dict[str, np.ndarray]:
    """A draw of some noises for each row, given the cells in `part`."""
    count, types = len(uniform), {name: model.structure.types[name] for name in noises}
    noise = {name: np.zeros((count, *kind.shape), kind.dtype) for name, kind in types.items()}
    quality = np.zeros(count)
    for space, found, constants, particles in _attempts(model, part, rows, uniform.shape[1]):
        left = np.flatnonzero(quality < _ENOUGH)
        constants = [values[left] for values in constants]
        if not particles:
            drawn, ess = _direct(space, found, constants, uniform[left])
        else:
            drawn, ess = _resample(space, found, constants, uniform[left], particles)
        better = ess > quality[left]
        quality[left[better]] = ess[better]
        for name in noise:
            noise[name][left[better]] = drawn[name][better]
        if quality.min() >= _ENOUGH:
            break
    if not quality.all():
        cells = ", ".join(f"{name} = {rows[name][quality.argmin()]:g}" for name in part)
        raise ValueError(
            f"the model cannot give a row's {cells} from the rest of that row, or does so too "
            "rarely to find how. Check that the table is in the model's units"
        )
    return noise


def _attempts(
    model: SCM, part: Sequence[str], rows: Columns, size: int
) -> Iterator[tuple[Space, tuple[Stratum, ...], list[np.ndarray], int]]:
    """Strata, their constants and a number of particles, of which none means an exact draw.

    Narrow intervals suit atoms and rounding. Equalities suit variables that are solved together.
    """
    intervals = (space, found, constants) = _evidence(model, part, rows, exact=False)
    if not (found[0].adapted or space.opaque) and len(space.coordinates) == size:
        yield *intervals, 0
    elif all(_is_discrete(model, name) for name in part):  # rejection is cheaper
        yield space, (strata.untruncated(space, space.program.given),), constants, _PARTICLES[1]
    yield *intervals, _PARTICLES[0]
    if len(part) > 1:
        yield *_evidence(model, part, rows, exact=True), _PARTICLES[0]
    for particles in _PARTICLES[1:]:
        yield *intervals, particles


def _is_discrete(model: SCM, name: str) -> bool:
    return name in model.structure.levels or model.structure.types[name].dtype.kind != "f"


def _evidence(
    model: SCM, part: Sequence[str], rows: Columns, exact: bool
) -> tuple[Space, tuple[Stratum, ...], list[np.ndarray]]:
    events = []
    for name in part:
        cell, reach = rows[name], _reach(model, name, rows)
        variable = Var(name).do(**{cause: rows[cause] for cause in rows if cause in reach})
        if exact or _is_discrete(model, name):
            events.append(variable == cell)
        else:
            events.append(variable.near(cell, _CELL * (abs(cell) + _spread(model, name))))
    bound = bind(
        model, Var(part[0]).do(**{part[0]: rows[part[0]]}), functools.reduce(Event.__and__, events)
    )
    constants = bound.expand(bound.shape)
    space = Space(bound.program)
    return space, strata.split(space, bound.program.given, [x[:8] for x in constants]), constants


def _spread(model: SCM, name: str) -> float:
    """A variable's scale, which depends on no table, and which a heavy tail cannot inflate."""
    drawn = np.asarray(model.sample(jax.random.key(0), 1000)[name], float)
    return float(np.ptp(np.quantile(np.unique(drawn), [0.25, 0.75])) or 1e-30)


def _direct(
    space: Space, found: tuple[Stratum, ...], constants: list, uniform: np.ndarray
) -> tuple[Values, np.ndarray]:
    normals = special.ndtri(uniform)[:, None]
    noise, log_weights = in_chunks(functools.partial(_draw, 0, space, found), normals, constants)
    return {name: x[:, 0] for name, x in noise.items()}, _ENOUGH * np.isfinite(log_weights[:, 0])


def _resample(
    space: Space, found: tuple[Stratum, ...], constants: list, uniform: np.ndarray, particles: int
) -> tuple[Values, np.ndarray]:
    """Equal rows share their particles, and all rows share the normals behind them."""
    from scipy.stats import qmc  # which is slow to import

    cells = np.column_stack([x.reshape(len(uniform), -1) for x in constants])
    _, first, which = np.unique(cells, axis=0, return_index=True, return_inverse=True)
    size = len(space.coordinates)
    points = qmc.Sobol(max(size, 1), seed=0).random(particles)[:, :size]
    normals = special.ndtri(points.clip(1e-7, 1 - 1e-7))[None]
    step, order = _DRAWS_AT_ONCE // particles, np.argsort(which, kind="stable")
    parts = []
    for start in range(0, len(first), step):
        chunk = np.resize(first[start : start + step], step)
        noise, log_weights = jax.device_get(
            _draw(None, space, found, normals[0], [x[chunk] for x in constants])
        )
        with np.errstate(invalid="ignore"):
            weights = np.nan_to_num(special.softmax(log_weights.astype(float), axis=1))
        rows = order[slice(*np.searchsorted(which[order], [start, start + step]))]
        own, totals = which[rows] - start, np.cumsum(weights, axis=1)
        ladder = (totals + 2 * np.arange(step)[:, None]).ravel()
        picks = np.searchsorted(ladder, 2 * own + uniform[rows, :1].sum(axis=1) * totals[own, -1])
        ess = totals[:, -1] / np.maximum(np.sum(weights**2, axis=1), 1e-300)
        parts.append(({n: x.reshape(-1, *x.shape[2:])[picks] for n, x in noise.items()}, ess[own]))
    return jax.tree.map(lambda *x: np.concatenate(x)[np.argsort(order)], *parts)


@functools.partial(_compilation.jit, static=1)
def _draw(
    axis: int | None, space: Space, found: tuple[Stratum, ...], normals: jax.Array, constants: list
) -> tuple[Values, jax.Array]:
    """Noise and log-weights of shape (rows, particles). `axis` is the normals' axis of rows."""

    def row(normals: jax.Array, constants: list) -> tuple[Values, jax.Array]:
        draws = [ghk.draw(space, x, np.zeros(2, np.uint32), normals, constants) for x in found]
        weighted = ((noise, jnp.where(x.hit, x.log_weight, -jnp.inf)) for x, *_, noise in draws)
        return jax.tree.map(lambda *x: jnp.concatenate(x), *weighted)

    return jax.vmap(row, (axis, 0))(normals, constants)
