"""Importance sampling with no training: truncate, adapt what is upstream, and draw afresh."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cfjax.inference import mixture, strata, tally, truncation, verdict
from cfjax.inference.batch import Batch
from cfjax.inference.mixture import Mixture
from cfjax.inference.outcome import CLOSE
from cfjax.inference.space import Space
from cfjax.inference.strata import Stratum
from cfjax.inference.tally import Summary, Tally
from cfjax.inference.truncation import Draw
from cfjax.inference.verdict import Answers
from cfjax.scm.program import Constants

_CHUNK, _ROUNDS = 4096, 40
_COMMON = 0.05  # an event this likely under the evidence is counted among the evidence's draws


class _Run(NamedTuple):
    summary: Summary
    strata: list[Stratum]
    mixtures: list[Mixture | None]
    plain_draws: float  # the draws of each stratum that came from the truncated prior
    reason: np.ndarray  # why a stratum cannot be trusted


def _adapted(stratum: Stratum) -> list[int]:
    return [c for c in range(len(stratum.space.coordinates)) if c not in stratum.inert]


# The mixture and the model are compiled apart, so that all queries share the mixture's code.
@jax.jit
def _sample(keys: jax.Array, mixtures: Mixture, index: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.vmap(lambda k, m: mixture.sample(_key(k, index, 0), m, _CHUNK))(keys, mixtures)


@functools.partial(jax.jit, static_argnums=0)
def _draw(
    stratum: Stratum,
    keys: jax.Array,
    constants: Constants,
    points: jax.Array,
    index: jax.Array,
    width: jax.Array,
) -> Draw:
    """The adapted coordinates come from `points`, and the others from normals of `width`."""

    def query(key: jax.Array, constants: Constants, points: jax.Array) -> Draw:
        shape = (_CHUNK, len(stratum.inert))
        normals = jnp.hstack([points, width * jax.random.normal(_key(key, index, 1), shape)])
        normals = normals[:, np.argsort(_adapted(stratum) + sorted(stratum.inert)).astype(int)]
        draw = functools.partial(truncation.draw, stratum, constants=constants)
        draws = jax.vmap(draw)(jax.random.split(_key(key, index, 2), _CHUNK), normals)
        return draws._replace(violations=_total(draws.violations))

    return jax.vmap(query)(keys, constants, points)


def _total(violations: jax.Array) -> jax.Array:
    """Adds up each draw's violations, in units of what is typical for each condition."""
    failed = (violations > 0) & (violations < jnp.inf)
    typical = jnp.where(failed, jnp.log(violations), 0).sum(axis=0) / jnp.maximum(failed.sum(0), 1)
    return (violations / jnp.exp(typical)).sum(axis=1)


@jax.jit
def _update(
    keys: jax.Array,
    mixtures: Mixture,
    points: jax.Array,
    log_ratios: jax.Array,
    draws: Draw,
    index: jax.Array,
) -> Mixture:
    keys = jax.vmap(_key, (0, None, None))(keys, index, 3)
    log_weights = jnp.where(draws.hit, draws.log_weight, -jnp.inf)
    return jax.vmap(mixture.update)(
        keys, mixtures, points, log_ratios, log_weights, draws.violations
    )


@jax.jit
def _count(draws: Draw, log_ratios: jax.Array, used: jax.Array, origin: jax.Array) -> Tally:
    def one(draw: Draw, log_ratios: jax.Array, origin: jax.Array) -> Tally:
        log_weights = draw.log_weight + log_ratios
        return tally.count(
            draw.outcome, draw.hit, log_weights, used, origin, draw.error, draw.doubt
        )

    return jax.vmap(one, (0, 0, -1), -1)(draws, log_ratios, origin)


def _key(key: jax.Array, index: jax.Array, use: int) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(key, index), use)


def _propose(
    stratum: Stratum, batch: Batch, mixtures: Mixture | None, index: int, width: float = 1.0
) -> tuple[jax.Array, jax.Array, Draw]:
    shape = (len(batch.keys), _CHUNK)
    if mixtures is None:
        points, log_ratios = jnp.zeros((*shape, 0)), jnp.zeros(shape)
    else:
        points, log_ratios = _sample(batch.keys, mixtures, index)
    return points, log_ratios, _draw(stratum, batch.keys, batch.constants, points, index, width)


def _adapt(stratum: Stratum, batch: Batch) -> Mixture | None:
    if not (size := len(_adapted(stratum))):
        return None
    mixtures = jax.tree.map(lambda x: np.stack([x] * len(batch.keys)), mixture.start(size))
    for index in range(_ROUNDS):
        points, log_ratios, draws = _propose(stratum, batch, mixtures, index)
        mixtures = _update(batch.keys, mixtures, points, log_ratios, draws, index)
        if mixture.is_done(jax.device_get(mixtures)).all():
            break
    return mixtures


def _run(batch: Batch, event: int, draws: int, stream: int) -> _Run:
    """Draws from an event. No draw that shaped the proposal is counted, so there is no bias."""
    found = strata.split(Space(batch.program), event, batch.constants)
    draws, origin = -(-draws // len(found)), batch.origin()
    tallies, fitted = [], []
    for place, stratum in enumerate(found):
        part = batch._replace(keys=_streams(batch.keys, stream, place))
        fitted.append(_adapt(stratum, part))
        chunk = functools.partial(_chunk, stratum, part, fitted[-1])
        tallies.append(tally.accumulate(chunk, draws, _CHUNK, origin))
        origin = tallies[-1].origin
    summary = tally.summarise(tallies, draws)

    reason = np.full(len(batch.keys), "", object)
    for stratum, mixtures, part_tally in zip(found, fitted, tallies, strict=True):
        own = tally.summarise([part_tally], draws)
        matters = own.log_mass > summary.log_mass + np.log(1e-6)
        if mixtures is not None:
            unsettled = matters & ~mixture.is_done(jax.device_get(mixtures))
            reason[unsettled] = "the search for the event did not settle"
        if len(found) > 1:
            reason[matters & (own.ess < verdict.LEAST_ESS)] = (
                "too few hits in one part of the event"
            )
        if (
            len(stratum.terms) > 1
            and len(stratum.pivots.choices) == 1
            and (own.hit_rate == 0).any()
        ):
            missed = (own.hit_rate == 0) & ~np.asarray(strata.is_empty(stratum, batch.constants))
            reason[missed] = "no draw met one alternative of the union: drop it if it is impossible"
    return _Run(summary, found, fitted, draws * mixture.PRIOR_SHARE, reason)


@jax.jit
def _streams(keys: jax.Array, stream: int, place: int) -> jax.Array:
    return jax.vmap(_key, (0, None, None))(keys, 2**31 - 1 - stream, place)


def _chunk(
    stratum: Stratum,
    batch: Batch,
    mixtures: Mixture | None,
    index: int,
    used: int,
    origin: np.ndarray,
) -> Tally:
    _, log_ratios, draws = _propose(stratum, batch, mixtures, _ROUNDS + 1 + index)
    return _count(draws, log_ratios, used, origin)


def _varies(batch: Batch, run: _Run) -> np.ndarray:
    """Whether the target takes another value at any unit, out to very rare ones."""
    varies = np.zeros(len(batch.keys), bool)
    for stratum, mixtures in zip(run.strata, run.mixtures, strict=True):
        draws = jax.device_get(_propose(stratum, batch, mixtures, _ROUNDS, width=4.0)[2])
        mean, rounding = run.summary.mean[:, None], run.summary.rounding[:, None]
        slack = CLOSE * (draws.outcome.rounding + rounding + np.spacing(abs(draws.outcome.value)))
        varies |= (draws.hit & (abs(draws.outcome.value - mean) > slack)).any(axis=1)
    return varies


def answer(batch: Batch, draws: int) -> Answers:
    """Draws from the evidence, and then from the event too if that is rare among those draws."""
    program = batch.program
    if program.joint is not None and program.nodes[program.given][:2] == ("&", ()):
        run = _run(batch, program.joint, draws, stream=1)
        answers = verdict.mass(program, run.summary, None, run.plain_draws)
        answers.flag(run.reason != "", run.reason)
        return answers

    given = _run(batch, program.given, draws, stream=0)
    answers = verdict.mean("importance", program, given.summary)
    if (flat := answers.reason == verdict.FLAT).any():
        answers.reason[flat & ~_varies(batch, given)] = ""
    if program.joint is not None and (rare := answers.value < _COMMON).any():
        joint = _run(batch, program.joint, draws, stream=1)
        ratios = verdict.mass(program, joint.summary, given.summary, joint.plain_draws)
        ratios.flag(joint.reason != "", joint.reason)
        ratios.flag(
            abs(ratios.value - answers.value) > 5 * np.hypot(ratios.stderr, answers.stderr),
            "draws from the evidence and draws from the event disagree",
        )
        answers.put(np.flatnonzero(rare), Answers(*(x[rare] for x in vars(ratios).values())))
    answers.flag(given.reason != "", given.reason)
    return answers
