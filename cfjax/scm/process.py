"""A model that repeats one step."""

import copy
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from cfjax import _compilation
from cfjax._checks import check_choice, check_count, is_traced
from cfjax.scm import domains as domain_levels
from cfjax.scm import replacement
from cfjax.scm.cpt import CPT
from cfjax.scm.domains import Domain
from cfjax.scm.equations import Params, read
from cfjax.scm.model import SCM, Mechanism
from cfjax.scm.structure import Laws, Structure, Values

_LAST, _STEP = "last_", "step"


class _Recipe(NamedTuple):
    steps: int
    noise: Laws
    equations: Mapping[str, Mechanism]
    initial: Mapping[str, ArrayLike | str] | SCM
    domains: Mapping[str, Domain]


class Process(SCM):
    """An `SCM` that repeats one step, and so compiles no more for a thousand steps than for ten.

    Each equation `x` gives the variables `x[0]`, `x[1]`, … In queries and in `sample`, `x` is their
    whole path, and `do` takes one value for all of it or one for each step.

    Args:
        steps: Their number.
        noise: What each step draws afresh.
        equations: Those of one step, as for `SCM`. They may also name `last_x`, which is `x` at the
            step before, and `step`, which counts from 0.
        initial: A value or label for each `last_x` at step 0. Or an `SCM` that has those variables,
            and any others that all steps share, such as a patient's hidden condition.
        domains: As for `SCM`, for the variables of one step.
        params: As for `SCM`.

    Examples:
        >>> import jax, numpyro.distributions as dist, cfjax
        >>> walk = cfjax.Process(
        ...     50, {"u": dist.Normal()}, {"x": lambda last_x, u: last_x + u}, {"last_x": 0.0}
        ... )
        >>> walk.sample(jax.random.key(0), 5)["x"].shape
        (5, 50)
    """

    def __init__(
        self,
        steps: int,
        noise: Laws,
        equations: Mapping[str, Mechanism],
        initial: Mapping[str, ArrayLike | str] | SCM | None = None,
        domains: Mapping[str, Domain] | None = None,
        params: Params | None = None,
    ) -> None:
        check_count("steps", steps)
        if is_traced(dict(noise)):
            raise ValueError("a step's noise cannot be traced: scale it in an equation, by params")
        initial = initial if isinstance(initial, SCM) else dict(initial or {})
        self._recipe = _Recipe(
            int(steps), dict(noise), dict(equations), initial, {**(domains or {})}
        )
        self._build(*_unroll(self._recipe, dict(params or {})))
        types = self.structure.types
        for name, path in self.structure.paths.items():
            before, own = (self.structure.levels.get(x, {}) for x in (_LAST + name, path[0]))
            if before and own and [*before.items()] != [*own.items()]:
                raise ValueError(f"{_LAST + name!r} needs the labels {[*own]}, in that order")
            first, second = (types[x] for x in (path[0], path[:2][-1]))
            if (first.shape, first.dtype) != (second.shape, second.dtype):
                raise ValueError(
                    f"{name!r} is {first.dtype}{list(first.shape)} at step 0, and then "
                    f"{second.dtype}{list(second.shape)}: give `initial` that type, as 0.0 for 0"
                )

    def replace(
        self, equations: Mapping[str, Mechanism] | None = None, noise: Laws | None = None
    ) -> "Process":
        """As `SCM.replace`, for the equations and noise of every step."""
        steps, own, step, initial, domains = self._recipe
        step, domains = replacement.apply(step, domains, equations or {})
        model = Process(steps, {**own, **(noise or {})}, step, initial, domains, self.params)
        replacement.check_used(model.structure, noise or {}, own, "[0]")
        return model

    def __reduce__(self) -> tuple:
        return Process, (*self._recipe, self.params)

    def __repr__(self) -> str:
        return f"Process({self._recipe.steps} steps of {', '.join(self._recipe.equations)})"

    def _units(self, key: jax.Array, count: int, forced: Values, noise: Values) -> Values:
        types, paths = self.structure.types, self.structure.paths
        if (
            self._recipe.steps > 1
            and not noise
            and all(x.dtype == types[n].dtype for n, x in forced.items())
        ):
            held = {name: np.isin(path, [*forced]) for name, path in paths.items()}
            held = {name: flags for name, flags in held.items() if flags.any()}
            given = {n: x for n, x in forced.items() if not any(n in paths[x] for x in held)}
            for name, flags in held.items():
                filler = forced[paths[name][flags.argmax()]]
                given[name] = jnp.stack([forced.get(x, filler) for x in paths[name]], axis=1)
            return _scan(count, self.bare(), key, given, held)
        units = super()._units(key, count, forced, noise)
        return units | {n: jnp.stack([units.pop(x) for x in path], 1) for n, path in paths.items()}


def _unroll(recipe: _Recipe, params: dict) -> tuple[Any, ...]:
    """The arguments of an SCM with a variable for each step, and its paths."""
    steps, own, step, initial, listed = recipe
    if isinstance(initial, SCM):
        noise, equations, domains = initial._parts()
        params = initial.params | params
    else:
        noise, equations, domains = {}, {}, {}
        for name, value in initial.items():
            if (same := name.removeprefix(_LAST)) != name:
                check_choice("a name in initial", name, [_LAST + x for x in step])
            domain = step[same].labels if isinstance(step.get(same), CPT) else listed.get(same)  # type: ignore[union-attr]
            levels = {} if domain is None else domain_levels.read(same, domain)
            given = domain_levels.as_constant(value)
            array = domain_levels.encode(repr(name), levels, given, member=True)
            array = array.astype(np.array([*levels.values()]).dtype) if levels else array
            equations[name] = (), functools.partial(_constant, array)
            domains |= {} if domain is None else {name: domain}
    for name in (*own, *step):
        if name in noise or name in equations:
            raise ValueError(
                f"{name!r} is both in a step and in `initial`: for its start, write {_LAST + name}"
            )
    known = dict.fromkeys([*step, *own, *equations, *noise, *params, _STEP])
    known |= dict.fromkeys(_LAST + name for name in step)
    inputs = {
        name: x.parents if isinstance(x, CPT) else read(name, x, known, params).names
        for name, x in step.items()
    }
    used = set[str]().union(*inputs.values())
    if _STEP in used - {*step, *own, *equations, *params}:
        step, inputs = {_STEP: _next, **step}, {_STEP: (_LAST + _STEP,), **inputs}
        known[_LAST + _STEP] = None
        equations[_LAST + _STEP] = (), functools.partial(_constant, np.array(-1))
    for name in step:
        if _LAST + name in used and _LAST + name not in equations:
            raise ValueError(f"an equation names {_LAST + name}, so `initial` needs a value for it")
    if unknown := [name for name in listed if name not in step]:
        raise ValueError(f"{unknown[0]!r} is in domains, but is none of {', '.join(step)}")
    functions = {
        name: x if isinstance(x, CPT) else read(name, x, known, params).by_position
        for name, x in step.items()
    }
    laws = {name: copy.copy(law) for name, law in own.items()}  # one object draws as one array

    def at(name: str, t: int) -> str:
        if name in step or name in own:
            return f"{name}[{t}]"
        before = name.removeprefix(_LAST)
        return f"{before}[{t - 1}]" if t and before in step else name

    for t in range(steps):
        noise |= {at(name, t): law for name, law in laws.items()}
        domains |= {at(name, t): domain for name, domain in listed.items()}
        for name, x in functions.items():
            names = [at(parent, t) for parent in inputs[name]]
            equations[at(name, t)] = (
                CPT(x.labels, x.probabilities, names, x.coupling)
                if isinstance(x, CPT)
                else (names, x)
            )
    paths = {name: tuple(at(name, t) for t in range(steps)) for name in step}
    return noise, equations, domains, params, paths, [at(x, t) for x in own for t in range(steps)]


def _constant(value: np.ndarray) -> np.ndarray:
    return value


def _next(last_step: jax.Array) -> jax.Array:
    return last_step + 1


@functools.partial(_compilation.jit, static=1)
def _scan(count: int, model: SCM, key: jax.Array, forced: Values, held: Values) -> Values:
    """Solves up to step 0, and repeats step 1's equations. `held` says where paths are forced."""
    structure, params = model.structure, model.params
    paths, steps = structure.paths, len(next(iter(structure.paths.values())))
    place = {x: (name, t) for name, path in paths.items() for t, x in enumerate(path)}
    start, second = ([x for x in model.variables if place.get(x, ("", 0))[1] == t] for t in (0, 1))
    stacks, once, fresh = structure.sample_noise(model.noise, key, (count,)), Values(), Values()
    series = _series(structure)
    for names, stack in stacks.items():
        rows = {name: row for row, name in enumerate(names)}
        for name in rows.keys() & {
            x for y in start + second for x in structure.equations[y].inputs
        }:
            if name in series:
                fresh[name] = stack[np.array([rows[x] for x in series[name]])].swapaxes(0, 1)
            else:
                once[name] = stack[rows[name]]

    def unit(once: Values, fresh: Values, forced: Values) -> Values:
        def solve(names: list[str], values: Values, t: ArrayLike) -> Values:
            for name in names:
                equation, path = structure.equations[name], place.get(name, (name,))[0]
                value = equation(*(values[x] for x in equation.inputs), params=params)
                if path in held:
                    value = jnp.where(held[path][t], forced[path][t], value)
                values[name] = forced.get(name, value)
            return values

        first = solve(start, dict(once), 0)

        def advance(last: Values, now: tuple[Values, jax.Array]) -> tuple[Values, Values]:
            values = solve(second, first | last | now[0], now[1])
            return {x[0]: values[x[1]] for x in paths.values()}, {
                n: values[x[1]] for n, x in paths.items()
            }

        state = {x[0]: first[x[0]] for x in paths.values()}
        _, later = jax.lax.scan(advance, state, (fresh, jnp.arange(1, steps)))
        whole = {n: jnp.concatenate([first[x[0]][None], later[n]]) for n, x in paths.items()}
        return {name: first[name] for name in start if name not in place} | whole

    return jax.vmap(unit, axis_size=count)(once, fresh, forced)


def _series(structure: Structure) -> dict[str, list[str]]:
    """For each noise of step 1 alone, its names from that step on."""
    found = {}
    for path in structure.paths.values():
        for first, second, *later in zip(
            *(structure.equations[x].inputs for x in path), strict=True
        ):
            if first != second and second not in structure.equations:
                found[second] = [second, *later]
    return found
