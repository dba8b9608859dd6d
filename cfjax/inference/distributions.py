"""The whole distribution of a counterfactual: units that meet some evidence, and quantiles."""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from cfjax import _arrays
from cfjax._arrays import Array
from cfjax._checks import check_count, check_positive, is_traced
from cfjax._devices import full_precision
from cfjax._internals import untraced
from cfjax.inference import api, budget, fitted, replicates, routes
from cfjax.inference.batching.batch import Batch
from cfjax.inference.elimination import exact as elimination
from cfjax.inference.elimination.twin import CostError
from cfjax.inference.estimators import importance
from cfjax.inference.host.runner import UnsuitedError
from cfjax.inference.noise.space import Space
from cfjax.inference.sequential import estimator
from cfjax.inference.sequential.evidence import Evidence
from cfjax.inference.sequential.particles import Particles, systematic
from cfjax.inference.sequential.plan import BrokenError, Plan
from cfjax.inference.statistics import quantiles, reasons
from cfjax.inference.statistics.diagnostics import Answers
from cfjax.inference.statistics.estimate import Estimate
from cfjax.inference.statistics.publication import publish, shaped
from cfjax.scm import SCM, Event, Quantity
from cfjax.scm.binding import Bound, bind
from cfjax.scm.program import Program
from cfjax.scm.query import as_event
from cfjax.scm.structure import Values

_TRIAL = 2**15  # draws that check an importance sampler
_MOST_TRIES = 64  # draws for each unit that is asked for


class _Population(NamedTuple):
    log_weights: np.ndarray
    family: np.ndarray
    value: Array
    noise: dict[str, Array]


class _Sampler(NamedTuple):
    method: str
    reason: int  # why its draws may be wrong, however many there are
    populations: Iterator[_Population]


def _sampler(bound: Bound, constants: list[np.ndarray], key: np.ndarray, noise: bool) -> _Sampler:
    """Of one query's evidence. Raises `ValueError` if that cannot be met."""
    program, names = bound.unfolded, reasons.names(bound.program.structure)
    if routes.suits(program):
        try:
            kept = _factual(program) if noise else {}
            plan = Plan(program, constants, [program.target, *kept])
            found = _in_sequence(program, plan, [*kept.values()], np.random.default_rng(key))
            found = itertools.chain([next(found)], found)
            return _Sampler(estimator.METHOD, reasons.FRAGILE if plan.is_fragile else 0, found)
        except UnsuitedError:
            pass
    verdict, draws = importance.posterior(Batch(Space(bound.program), key[None], constants, _TRIAL))
    if np.isnan(verdict.value[0]):
        raise ValueError(reasons.text(verdict.reason[0], names))
    populations = (
        _Population(
            np.where(x.hit, x.log_weight, -np.inf), np.arange(len(x.hit)), x.outcome.value, own
        )
        for x, own in draws
    )
    return _Sampler("importance", int(verdict.reason[0]), populations)


def _factual(program: Program) -> dict[int, str]:
    """The nodes of the noises and factual variables that the evidence rests on, and their names."""
    found, equations = dict[int, str](), program.structure.equations
    for node in program.ancestors([program.given]):
        op, args, name = program.nodes[node]
        if op == "noise" or (
            op == "equation" and (*map(found.get, args),) == equations[name].inputs
        ):
            found[node] = name
    return found


def _observed(bound: Bound, count: int) -> dict:
    """The factual variables that the evidence fixes, which their noise only gives to rounding."""
    try:
        evidence, names = Evidence(bound.unfolded, bound.expand(()), []), _factual(bound.unfolded)
    except UnsuitedError:
        return {}
    pins = {names[x]: pin for pin, x in evidence.origins.items() if x in names}
    return {name: evidence.fixed[pin].repeat(count, axis=0) for name, pin in pins.items()}


def _in_sequence(
    program: Program, plan: Plan, names: list[str], rng: np.random.Generator
) -> Iterator[_Population]:
    while True:
        try:
            found = plan.run(Particles(plan.size, rng))
        except BrokenError as error:
            code = estimator.blame(program, error).reason[0]
            raise ValueError(reasons.text(code, reasons.names(program.structure))) from None
        value, *noise = (
            np.broadcast_to(found[x], (plan.size, *found[x].shape[1:])) for x in plan.wanted
        )
        yield _Population(
            found.log_weights, found.family, value, dict(zip(names, noise, strict=True))
        )


@full_precision()
@np.errstate(all="ignore")
def posterior(key: jax.Array, model: SCM, count: int, given: Event) -> Values:
    """For `SCM.sample`: equally weighted draws of the noises and variables behind some evidence."""
    bound = bind(model, as_event(given), None)
    if is_traced(key, model, bound.constants) or model.structure.closes_over_tracer:
        raise ValueError("sample with given= runs outside jit, vmap and grad")
    if bound.shape:
        raise ValueError(f"sample takes one event as given; got a batch of shape {bound.shape}")
    bound = bound._replace(
        program=_as_evidence(bound.program), unfolded=_as_evidence(bound.unfolded)
    )
    with untraced(), budget.of(None):
        return _resample(bound, _arrays.seeds(key, 1)[0], count) | _observed(bound, count)


def _as_evidence(program: Program) -> Program:
    """The event that it asks about becomes its evidence."""
    return Program(program.model, program.nodes, program.given, program.target, None)


def _resample(bound: Bound, key: np.ndarray, count: int) -> dict:
    """Keeps `count` units, and lets each population replace its share of them."""
    sampler, rng = _sampler(bound, bound.expand(()), key, True), np.random.default_rng(key[::-1])
    noise, origins = dict[str, np.ndarray](), np.zeros(count, int)
    log_total = log_squares = -np.inf
    drawn, limit = 0, max(_MOST_TRIES * count, 2**18)
    for log_weights, family, _, own in sampler.populations:
        if (log_mass := _arrays.logsumexp(log_weights)) > -np.inf:
            weights, log_total = np.exp(log_weights - log_mass), np.logaddexp(log_total, log_mass)
            squares = np.square(np.bincount(family, weights)).sum()
            log_squares = np.logaddexp(log_squares, 2 * log_mass + np.log(squares))
            share = math.floor(count * np.exp(log_mass - log_total) + rng.random())
            places = rng.permutation(count)[:share]
            picks = systematic(rng, weights, len(places)) if share else places
            origins[places] = drawn + family[picks]
            for name, x in jax.device_get(own).items():
                noise.setdefault(name, np.empty((count, *x.shape[1:]), x.dtype))[places] = x[picks]
        drawn += len(log_weights)
        if np.exp(2 * log_total - log_squares) >= max(2 * count, 1000) or drawn >= limit:
            break
    if log_total == -np.inf:
        raise ValueError(reasons.text(reasons.UNREACHED))
    worth = count**2 / np.square(np.unique(origins, return_counts=True)[1]).sum()
    if sampler.reason or worth < count / 2:
        cause = f"the evidence is hard to meet: the units are worth {worth:,.0f} independent ones"
        cause = reasons.text(sampler.reason) if sampler.reason else cause
        warnings.warn(f"{cause}.", stacklevel=6)  # past the decorators and `sample`
    return noise


@full_precision()
@np.errstate(all="ignore")
def quantile(
    key: jax.Array,
    model: SCM,
    quantity: Quantity,
    level: ArrayLike | Sequence[float],
    given: Event | None = None,
    *,
    num_samples: int = 100_000,
    max_seconds: float | None = None,
) -> Estimate:
    """The least q for which P(quantity ≤ q | given) reaches `level`. It runs outside `jit`.

    Args:
        key: The random key.
        model: The model, which is taken as true.
        quantity: A scalar, as for `expectation`.
        level: A probability between 0 and 1, or an array of them. It broadcasts against any arrays
            in the query.
        given: The evidence, as for `probability`.
        num_samples: The draws. A tail must hold 50 of them for its quantile to be reliable.
        max_seconds: As for `probability`.

    Returns:
        The estimate, which is exact where elimination can find the distribution.

    Examples:
        >>> import jax, numpyro.distributions as dist, cfjax
        >>> model = cfjax.SCM({"u": dist.Normal()}, {"x": lambda: 0.0, "y": lambda x, u: x + u})
        >>> y = cfjax.Var("y")
        >>> round(cfjax.quantile(jax.random.key(0), model, y.do(x=1), 0.5, given=y > 0).value, 1)
        1.7

    References:
        Woodruff, *Confidence Intervals for Medians and Other Position Measures*, 1952.
    """
    api.check_model(key, model)
    check_count("num_samples", num_samples, minimum=2)
    if max_seconds is not None:
        check_positive("max_seconds", max_seconds)
    if not isinstance(quantity, Quantity):
        raise TypeError(f"expected a quantity, such as Var('y').do(x=1); got {quantity!r}")

    def rebind(own: SCM) -> list[Bound]:
        return [bind(own.bare(), quantity + 0, given if given is None else as_event(given))]

    (bound,) = rebind(model)
    if is_traced(key, model, level, bound.constants):
        raise ValueError("quantile runs outside jit, vmap and grad")
    if not ((levels := np.asarray(level, float)).size and np.all((levels > 0) & (levels < 1))):
        raise ValueError(f"level must lie strictly between 0 and 1; got {level}")
    levels = np.broadcast_to(levels, shape := np.broadcast_shapes(bound.shape, levels.shape))

    def again(other: SCM, draws: int | None) -> Answers:
        fewer = min(num_samples, int((draws or num_samples) / np.sqrt(4 * tail)))
        return _quantiles(key, functools.partial(rebind, other), levels, fewer)[0]

    # A quantile of a sum needs the joint law of its terms, as the mean of its size does.
    whole_law = [bind(model.bare(), abs(quantity), given if given is None else as_event(given))]
    tail, repeat = np.min(levels * (1 - levels)), functools.partial(replicates.in_turn, again)
    with untraced(), budget.of(max_seconds):
        answers, caveats = _quantiles(key, functools.partial(rebind, model), levels, num_samples)
        whole, notes = fitted.account(model, whole_law, shape, answers, False, repeat)
    caveats += routes.couplings([bound], apart=False)
    return shaped(publish(model, whole, False, (*notes, *caveats), answers.stderr), shape)


def _quantiles(
    key: jax.Array, rebind: Callable[[], list[Bound]], levels: np.ndarray, draws: int
) -> tuple[Answers, list[str]]:
    (bound,) = rebind()
    size, answers, caveats = math.prod(bound.shape), Answers.blank(levels.size), []
    queries = np.broadcast_to(np.arange(size).reshape(bound.shape), levels.shape).ravel()
    keys, constants, levels = _arrays.seeds(key, size), bound.expand(bound.shape), levels.ravel()
    try:
        law = routes.eliminate(elimination.law, [bound], [0], bound.shape, rebind, always=True)
    except UnsuitedError as error:
        law, caveats = None, [f"sampled, since {error}"] if isinstance(error, CostError) else []
    for query in range(size):
        rows = np.flatnonzero(queries == query)
        if law is None:
            own = [x[query : query + 1] for x in constants]
            found = _sampled(bound, own, keys[query], levels[rows], draws)
        else:
            found = quantiles.exact(
                law.levels, law.logs[:, query % law.logs.shape[1]], levels[rows]
            )
        answers = _arrays.put(answers, rows, found)
    return answers, caveats


def _sampled(
    bound: Bound, constants: list[np.ndarray], key: np.ndarray, levels: np.ndarray, draws: int
) -> Answers:
    if budget.left() < 0:
        return Answers.unanswered("importance", len(levels))
    sampler, drawn, parts = _sampler(bound, constants, key, False), 0, []
    for log_weights, family, value, _ in sampler.populations:
        kept = log_weights > -np.inf
        parts.append((value[kept], log_weights[kept], drawn + family[kept]))
        if (drawn := drawn + len(kept)) >= draws or budget.left() < 0:
            break
    values, logs, families = map(np.concatenate, zip(*parts, strict=True))
    found = quantiles.sampled(sampler.method, values, logs, families, levels, drawn)
    found = found.flag(sampler.reason != 0, sampler.reason)
    return found if drawn >= draws else found.stop()
