"""Draws from a stratum, a chunk at a time, and adapts a mixture to it.

The mixture and the model are compiled apart, so that all queries share the mixture's code.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cfjax.inference.batching.batch import Batch
from cfjax.inference.estimators import mixture
from cfjax.inference.estimators.mixture import Mixture
from cfjax.inference.noise import normal
from cfjax.inference.noise.space import Space
from cfjax.inference.truncation import ghk, strata
from cfjax.inference.truncation.ghk import Draw
from cfjax.inference.truncation.strata import Stratum
from cfjax.scm.program import Constants

CHUNK, ROUNDS = 4096, 40
_WIDE = 4.0


class Adapted(NamedTuple):
    """A stratum of a batch, with a mixture for each query if any coordinate needs one."""

    stratum: Stratum
    batch: Batch
    mixtures: Mixture | None = None

    def draw(self, index: int, *, wide: bool = False) -> tuple[jax.Array, jax.Array, Draw]:
        """A chunk: the adapted normals, the log of prior over proposal at those, and the units.

        With `wide`, a few of the other normals in each unit reach far into their tails.
        """
        keys = self.batch.keys
        if self.mixtures is None:
            points, log_ratios = jnp.zeros((len(keys), CHUNK, 0)), jnp.zeros((len(keys), CHUNK))
        else:
            points, log_ratios = _sample(keys, self.mixtures, index)
        return points, log_ratios, self.at(points, index, wide=wide)

    def at(self, points: jax.Array, index: int = 0, *, wide: bool = False) -> Draw:
        """The units at a chunk of adapted normals."""
        return _draw(self.stratum, self.batch.keys, self.batch.constants, points, index, wide)

    def log_ratios(self, points: jax.Array) -> np.ndarray:
        """The log of prior over proposal, at a chunk of adapted normals."""
        return np.asarray(_log_ratios(self.mixtures, points), np.float64)

    @property
    def settled(self) -> np.ndarray:
        """For each query, whether the adaptation came to its end."""
        if self.mixtures is None:
            return np.ones(len(self.batch.keys), bool)
        return np.asarray(mixture.is_done(jax.device_get(self.mixtures)))


def adapt(stratum: Stratum, batch: Batch) -> Adapted:
    """Cross-entropy rounds, on the chunks before `ROUNDS`."""
    if not stratum.adapted:
        return Adapted(stratum, batch)
    proposal = Adapted(stratum, batch, _start(len(batch.keys), len(stratum.adapted)))
    for index in range(ROUNDS):
        mixtures = _update(batch.keys, proposal.mixtures, *proposal.draw(index), index)
        proposal = proposal._replace(mixtures=mixtures)
        if proposal.settled.all():
            break
    return proposal


def unadapted(batch: Batch, event: int) -> list[Adapted]:
    """The prior, truncated to each stratum of an event."""
    space = Space(batch.program)
    found, inert = strata.split(space, event, batch.constants), range(len(space.coordinates))
    return [Adapted(stratum._replace(inert=frozenset(inert)), batch) for stratum in found]


def _key(key: jax.Array, index: jax.Array, use: int) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(key, index), use)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _start(queries: int, size: int) -> Mixture:
    return jax.vmap(lambda: mixture.start(size), axis_size=queries)()


@jax.jit
def _sample(keys: jax.Array, mixtures: Mixture, index: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.vmap(lambda k, m: mixture.sample(_key(k, index, 0), m, CHUNK))(keys, mixtures)


_log_ratios = jax.jit(jax.vmap(mixture.log_ratios))


@functools.partial(jax.jit, static_argnums=0)
def _draw(
    stratum: Stratum,
    keys: jax.Array,
    constants: Constants,
    points: jax.Array,
    index: jax.Array,
    wide: jax.Array,
) -> Draw:
    def query(key: jax.Array, constants: Constants, points: jax.Array) -> Draw:
        others, log_ratios = _others(_key(key, index, 1), len(stratum.inert), wide)
        order = np.argsort(stratum.adapted + sorted(stratum.inert)).astype(int)
        draw = functools.partial(ghk.draw, stratum, constants=constants)
        keys = jax.random.split(_key(key, index, 2), CHUNK)
        draws = jax.vmap(draw)(keys, jnp.hstack([points, others])[:, order])
        log_weights = draws.log_weight + log_ratios
        return draws._replace(log_weight=log_weights, violations=_total(draws.violations))

    return jax.vmap(query)(keys, constants, points)


def _others(key: jax.Array, size: int, wide: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The normals that are not adapted, and the log of prior over proposal."""
    normals, chooser = jax.random.normal(key, (2, CHUNK, size))
    share = wide * min(0.5, 2 / max(size, 1))
    normals *= jnp.where(normal.cdf(chooser) < share, _WIDE, 1)
    gains = normal.log_density(normals / _WIDE) - np.log(_WIDE) - normal.log_density(normals)
    return normals, -jnp.logaddexp(jnp.log1p(-share), jnp.log(share) + gains).sum(axis=1)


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
    update = jax.vmap(mixture.update)
    return update(keys, mixtures, points, log_ratios, log_weights, draws.violations)
