"""Stochastic counterfactual processes: random choices of what to force and to observe."""

import dataclasses
import functools
import math
from typing import Literal, NamedTuple, Protocol, get_args

import jax
import jax.numpy as jnp
import numpy as np

from cfjax import _compilation
from cfjax._checks import check_choice, check_count, check_key, check_positive, check_share
from cfjax._devices import full_precision
from cfjax.scm import SCM, Box, boxes
from cfjax.scm.structure import Values

EffectName = Literal["ate", "ett", "nde", "ctf_de"]


class Pattern(NamedTuple):
    """The worlds of some events. Its fields have the shapes of a batch of `Box`es."""

    forced: jax.Array
    values: jax.Array
    observed: jax.Array  # for each scalar


class Process(Protocol):
    """A hashable law of patterns."""

    @property
    def worlds(self) -> int:
        """The number of worlds in a pattern. One with nothing observed is padding."""

    def __call__(self, key: jax.Array, model: SCM, count: int) -> Pattern:
        """Independent patterns."""


def check_process(process: Process) -> None:
    """Refuses a number of worlds, say, in place of a process."""
    if not (callable(process) and isinstance(getattr(process, "worlds", None), int | np.integer)):
        raise TypeError(f"process must be like cfjax.exom.Bernoulli(worlds=3); got {process!r}")


def observational(key: jax.Array, model: SCM, *shape: int) -> jax.Array:
    """The scalars of an array of fresh units."""
    units = model._sample(key, math.prod(shape), {})
    return jax.vmap(functools.partial(boxes.flatten, model))(units).reshape(*shape, -1)


@dataclasses.dataclass(frozen=True)
class Bernoulli:
    """Forces and observes each variable by chance, independently in each world.

    Each world leaves at least one variable free, and observes at least one. A forced variable takes
    its value from a fresh unit, and counts as observed.

    Attributes:
        worlds: The number of worlds in each event.
        force, observe: The chances for each variable. The defaults are the paper's.

    Examples:
        >>> from cfjax import exom
        >>> exom.Bernoulli(worlds=3)
        Bernoulli(worlds=3, force=0.2, observe=0.75)

    References:
        Chen, Du and Tian, *Exogenous Matching*, 2024.
    """

    worlds: int
    force: float = 0.2
    observe: float = 0.75

    def __post_init__(self) -> None:
        check_count("worlds", self.worlds)
        check_share("force", self.force)
        check_share("observe", self.observe)

    def __call__(self, key: jax.Array, model: SCM, count: int) -> Pattern:
        draws = jax.random.uniform(key, (4, count, self.worlds, len(model.variables)))
        free, seen = draws[2:] == draws[2:].max(axis=-1, keepdims=True)
        forced = (draws[0] < self.force) & ~free
        observed = (draws[1] < self.observe) | seen | forced
        values = observational(jax.random.fold_in(key, 1), model, count, self.worlds)
        return Pattern(forced, values, observed[..., boxes.owners(model)])


@dataclasses.dataclass(frozen=True)
class Effect:
    """Picks one of the probabilities that an effect of a binary treatment is made of.

    Attributes:
        name: "ate", "ett", "nde" or "ctf_de".
        treatment, mediator, outcome: The variables' names. Only a direct effect has a mediator.

    Examples:
        >>> from cfjax import exom
        >>> exom.Effect("nde", treatment="drug", mediator="pressure", outcome="stroke").worlds
        2

    References:
        Chen, Du and Tian, *Exogenous Matching*, 2024.
    """

    name: EffectName
    treatment: str = "x"
    mediator: str = "w"
    outcome: str = "y"

    def __post_init__(self) -> None:
        check_choice("an effect", self.name, get_args(EffectName))

    @property
    def _terms(self) -> list[list[tuple[dict[str, int | None], str]]]:
        """For each world, what is forced and what is observed. None is a fresh unit's value."""
        x, w, y = self.treatment, self.mediator, self.outcome
        direct = self.name in ("nde", "ctf_de")
        terms: list[list] = [[({x: 1, w: None}, y), ({x: 0}, w)] if direct else [({x: 1}, y)]]
        terms.append([({x: 0}, y)])
        on_treated = self.name in ("ett", "ctf_de")
        return [[*term, ({}, x)] for term in [*terms, []]] if on_treated else terms

    @property
    def worlds(self) -> int:
        """The most worlds in a term."""
        return max(map(len, self._terms))

    def __call__(self, key: jax.Array, model: SCM, count: int) -> Pattern:
        shape = (len(self._terms), self.worlds, len(model.variables))
        forced, observed, fixed = np.zeros(shape, bool), np.zeros(shape, bool), np.zeros(shape)
        for index, term in enumerate(self._terms):
            for world, (values, seen) in enumerate(term):
                for name in (*values, seen):
                    check_choice("a variable", name, model.variables)
                    place = index, world, model.variables.index(name)
                    observed[place], forced[place] = True, name in values
                    fixed[place] = values.get(name)
        picks, owners = jax.random.randint(key, (count,), 0, shape[0]), boxes.owners(model)
        terms = forced, fixed[..., owners], observed[..., owners]
        chosen = Pattern(*(jnp.asarray(x)[picks] for x in terms))
        fresh = observational(jax.random.fold_in(key, 1), model, count, self.worlds)
        return chosen._replace(values=jnp.where(jnp.isnan(chosen.values), fresh, chosen.values))


def examples(key: jax.Array, model: SCM, process: Process, count: int) -> tuple[Values, Box]:
    """Units, each with the box of no width at its outcomes in a random pattern."""
    return _examples(process, count, model, key)


@functools.partial(_compilation.jit, static=2)
def _examples(process: Process, count: int, model: SCM, key: jax.Array) -> tuple[Values, Box]:
    noise_key, pattern_key = jax.random.split(key)
    noise = model.sample_noise(noise_key, (count,))
    return noise, outcome_boxes(model, noise, process(pattern_key, model, count))


def outcome_boxes(model: SCM, noise: Values, pattern: Pattern) -> Box:
    """The boxes of no width at units' outcomes. One that is not a number is left unobserved."""
    values = jnp.where(pattern.forced[..., boxes.owners(model)], pattern.values, 0)
    outcomes = jax.vmap(functools.partial(boxes.solve, model))(noise, pattern.forced, values)
    observed = pattern.observed & jnp.isfinite(outcomes)
    low, high = (jnp.where(observed, outcomes, x) for x in (-np.inf, np.inf))
    return Box(pattern.forced, values, low, high)


@full_precision()
def sample_boxes(key: jax.Array, model: SCM, process: Process, count: int, tolerance: float) -> Box:
    """The paper's events: a random unit's outcomes, each to within `tolerance`.

    Args:
        key: The random key.
        model: The model.
        process: What to force and to observe, such as `Bernoulli` or `Effect`.
        count: The number of events.
        tolerance: The half-width of each observed variable's interval.

    Returns:
        A `Box` whose arrays have a row for each event, as `estimate_boxes` takes.

    Examples:
        >>> import jax, numpyro.distributions as dist, cfjax
        >>> key, model = jax.random.key(0), cfjax.SCM({"u": dist.Normal()}, {"y": lambda u: u})
        >>> boxes = cfjax.exom.sample_boxes(key, model, cfjax.exom.Bernoulli(2), 8, tolerance=0.1)
        >>> boxes.low.shape  # events, worlds and scalars
        (8, 2, 1)

    References:
        Chen, Du and Tian, *Exogenous Matching*, 2024.
    """
    check_key(key)
    check_process(process)
    check_count("count", count)
    check_positive("tolerance", tolerance)
    return examples(key, model, process, count)[1].widen(tolerance)
