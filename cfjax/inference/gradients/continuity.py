"""Decides how draws follow a change of some numbers, and refuses where a jump would be missed.

Autodiff gives an indicator the derivative 0. So each comparison that the numbers move must be one
that the sampler truncates to, since the weight then carries its derivative; and no equation may
jump where they move it. A noise's own parameters either move its draws, or weigh them by its score.
"""

import enum
import functools
import operator
from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from numpyro.distributions import Distribution, TransformedDistribution, constraints

from cfjax._checks import is_traced
from cfjax.inference.noise.dependence import record
from cfjax.inference.noise.marginals import Discrete
from cfjax.inference.noise.space import Space
from cfjax.inference.truncation.strata import Stratum
from cfjax.scm import jaxprs
from cfjax.scm.invertible import MARK
from cfjax.scm.tape import LOOKUPS, STEPS, Step

_JUMPS = STEPS | {"atan2", "ffi_call", "nextafter", "pure_callback", "rem", "while"}
_KINKS = LOOKUPS | {"abs", "clamp", "cond", "max", "min", "reduce_max", "reduce_min", "scan"}
_KINKS |= {"cummax", "cummin", "sort", MARK}
_ELSEWHERE = "Take differences of answers at two nearby values, with one key"


class Motion(NamedTuple):
    """How a stratum's draws follow the numbers."""

    moved: frozenset[str]  # noises whose draws keep their quantiles
    scored: frozenset[str]  # noises whose draws stay, and are weighed by their score
    steps: tuple[int, ...]  # those whose conditions move
    boundary: bool  # whether any comparison of the event moves


class _Is(enum.Flag):
    NOTHING = 0
    MOVING = enum.auto()
    JUMPING = enum.auto()
    CELL = enum.auto()  # a discretised noise, whose masses carry its thresholds' derivatives
    OTHER = enum.auto()
    NOISY = enum.auto()
    SIZE = enum.auto()  # a multiple of the absolute value of something noisy, as in x / abs(x)
    PIVOT = enum.auto()
    KINKED = enum.auto()  # in a pivot, so that its Jacobian jumps


def refusal(cause: str) -> ValueError:
    """The error for a derivative that would be wrong."""
    return ValueError(f"cfjax refuses this gradient, because {cause}")


def plan(space: Space, stratum: Stratum, changed: Collection[int | str]) -> Motion:
    """For some constants, parameters and laws. Moving a draw has less variance than its score."""
    laws = space.program.model.noise
    noises = frozenset(name for name in space.program.noises if name in changed)
    listed = {x for x in noises if x in space.laws and isinstance(space.laws[x].marginal, Discrete)}
    scorable = frozenset(x for x in noises if x in listed or _has_fixed_support(laws[x]))
    scored = noises & (listed | set(space.opaque))
    if stuck := sorted(scored - scorable):
        raise refusal(f"the law of {stuck[0]!r} can only be sampled, and its support may move")
    try:
        return _follow(space, stratum, changed, noises - scored, scored)
    except ValueError:
        if scorable == scored:
            raise
        return _follow(space, stratum, changed, noises - scorable, scorable)


def _has_fixed_support(law: Distribution) -> bool:
    """A score misses an edge that moves. numpyro calls any affine map's support real."""
    if type(law).support is TransformedDistribution.support and is_traced(law.transforms):
        supports = law.base_dist.support, *(x.codomain for x in law.transforms)
        if any(x is not constraints.real for x in supports):
            return False
    parts = jax.tree.leaves(vars(law), lambda x: isinstance(x, Distribution))
    inner = (x for x in parts if isinstance(x, Distribution))
    return not is_traced(law.support) and all(map(_has_fixed_support, inner))


def _follow(
    space: Space,
    stratum: Stratum,
    changed: Collection[int | str],
    moved: frozenset[str],
    scored: frozenset[str],
) -> Motion:
    program, (tape, outputs, noises, numbers) = space.program, record(space)
    moving, steps, enforced = set(moved), [], set[int]()

    def flags(pivots: Collection[str] = ()) -> dict[int, _Is]:
        def of_noise(name: str) -> _Is:
            if name in scored and name in space.laws and space.laws[name].finite:
                return _Is.OTHER if program.model.noise[name].is_discrete else _Is.CELL
            own = _only(name in moving, _Is.MOVING) | _only(name in pivots, _Is.PIVOT)
            return _Is.OTHER | _Is.NOISY | own

        own = (_Is.OTHER | _only(x in changed and x not in scored, _Is.MOVING) for x in numbers)
        found = tape.run(_rule, [*map(of_noise, noises), *own], lambda _: _Is.NOTHING)
        return dict(zip([*outputs[:-1], -1], found, strict=True))

    for place, step in enumerate(stratum.steps):
        own = {space.coordinates[c].noise for c in step.coordinates}
        found = flags(own)
        comparisons = [x for node in step.conditions for x in program.conditions(node)]
        if space.is_discrete(step.coordinates[0]) or not any(
            _Is.MOVING in found[x] for x in comparisons
        ):
            continue
        kinked = any(_Is.KINKED in found[x] for x in comparisons)
        if step.solves and (kinked or len(stratum.pivots.choices) > 1):
            raise refusal("the density of the exact evidence jumps, as behind max or abs. Use near")
        steps.append(place)
        moving |= own
        enforced.update(step.conditions)

    found = flags()
    for node in (x for condition in stratum.term for x in program.conditions(condition)):
        if _Is.JUMPING in found[node]:
            raise refusal(
                f"an equation compares, rounds or picks by a value that moves. {_ELSEWHERE}"
            )
        if _Is.MOVING in found[node] and node not in enforced:
            raise refusal(
                "a comparison moves that no continuous noise can be truncated to, as with a "
                f"threshold on a discrete variable. {_ELSEWHERE}"
            )
    if program.joint is None and _Is.JUMPING in found[-1]:
        raise refusal(
            "the quantity jumps, or may: it compares, rounds or picks by a value that moves. Ask "
            "for the probability of any event in it, and write a kink with maximum, not where"
        )
    event = (x for term in stratum.terms for part in term for x in program.conditions(part))
    return Motion(
        moved, scored, tuple(steps), any(found[x] & (_Is.MOVING | _Is.JUMPING) for x in event)
    )


def _only(condition: object, flag: _Is) -> _Is:
    return flag if condition else _Is.NOTHING


def _rule(step: Step, *inputs: _Is) -> list[_Is]:
    found = functools.reduce(operator.or_, inputs)
    found |= _only(_Is.PIVOT in found and step.name in _KINKS, _Is.KINKED)
    inner = (x for jaxpr in core.jaxprs_in_params(step.params) for x in jaxprs.walk(jaxpr))
    jumps = step.name in _JUMPS or (step.name != MARK and any(map(_jumps, inner)))
    jumps |= step.name == "sort" and len(inputs) > 1
    jumps |= step.name == "div" and _Is.SIZE | _Is.MOVING in inputs[1]
    if not (step.moves or step.name in ("convert_element_type", "mul", "neg")):
        found = found & ~_Is.SIZE | _only(step.name == "abs" and _Is.NOISY in found, _Is.SIZE)
    broken = _only(_Is.MOVING in found and _Is.CELL not in inputs, _Is.JUMPING)
    discrete = found & _Is.JUMPING | broken | _Is.OTHER
    return [discrete if jumps or not _is_float(x) else found for x in step.outputs]


def _jumps(step: core.JaxprEqn) -> bool:
    """Whether a primitive in a loop or branch turns floats into anything discrete."""
    inputs, outputs = ([_is_float(x.aval) for x in v] for v in (step.invars, step.outvars))
    return any(inputs) and (step.primitive.name in _JUMPS or not any(outputs))


def _is_float(value: object) -> bool:
    return jnp.issubdtype(getattr(value, "dtype", bool), jnp.floating)
