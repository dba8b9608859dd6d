"""Random splits of a simulation, and the sources of counterfactuals that are tried on them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from cfjax import _compilation
from cfjax.datasets.simulation import Simulation, check_simulation
from cfjax.generators import Counterfactuals, Generator, counterfactuals, fit
from cfjax.generators.operations import assemble
from cfjax.nn.training import Params

# Few, since all seeds are in memory at once. Each has its own, so their spread shows the error.
_DRAWS = 32


class Trials(NamedTuple):
    """One split and one set of keys for each seed. Every array has the seeds as its first axis."""

    train: Simulation
    validation: Simulation
    test: Simulation
    fit_key: jax.Array
    draw_key: jax.Array
    predictor_key: jax.Array


def make_trials(key: jax.Array, simulation: Simulation, seeds: int) -> Trials:
    """Splits the rows 60/20/20 for each seed. A seed's split does not depend on how many run."""
    if seeds < 1:
        raise ValueError(f"seeds must be positive; got {seeds}")
    check_simulation(simulation)
    trials = _split(seeds, key, simulation)
    for name, part in (("training", trials.train), ("test", trials.test)):
        for group in range(simulation.num_groups):
            if np.sum(np.asarray(part.a) == group, axis=1).min() < 2:
                raise ValueError(f"group {group} has fewer than 2 {name} rows; simulate more rows")
    return trials


@functools.partial(_compilation.jit, static=1)
def _split(seeds: int, key: jax.Array, simulation: Simulation) -> Trials:
    def take(rows: jax.Array) -> Simulation:
        return jax.tree.map(lambda leaf: leaf[rows], simulation)

    def split(seed: jax.Array) -> Trials:
        split_key, *keys = jax.random.split(jax.random.fold_in(key, seed), 4)
        order = jax.random.permutation(split_key, len(simulation.a))
        fifth = len(order) // 5
        return Trials(
            take(order[2 * fifth :]), take(order[fifth : 2 * fifth]), take(order[:fifth]), *keys
        )

    return jax.vmap(split)(jnp.arange(seeds))


class Source(struct.PyTreeNode):
    """Gives the counterfactuals of part of a simulation. Its arrays have an axis of seeds."""

    def __call__(self, key: jax.Array, part: Simulation, call: jax.Array) -> Counterfactuals:
        """`key` is the same in all calls for one seed, and `call` tells those apart."""
        raise NotImplementedError


class Oracle(Source):
    """The true latent through the true decoder."""

    def __call__(self, key: jax.Array, part: Simulation, call: jax.Array) -> Counterfactuals:
        worlds = part.worlds if part.oracle_worlds is None else part.oracle_worlds
        return assemble(part.x, part.a, part.latent, worlds[:, None])


class Fitted(Source):
    """A generator, which is shown nothing but rows and groups."""

    generator: Generator = struct.field(pytree_node=False)
    params: Params

    @classmethod
    def fit(cls, generator: Generator, trials: Trials, progress: str | None = None) -> "Fitted":
        """Fits the generator to each seed's training rows."""
        train, held_out = trials.train, (trials.validation.x, trials.validation.a)
        params = fit(
            trials.fit_key, generator, train.x, train.a, validation=held_out, progress=progress
        )
        return cls(generator, params)

    def __call__(self, key: jax.Array, part: Simulation, call: jax.Array) -> Counterfactuals:
        if self.generator.redraws:
            key = jax.random.fold_in(key, call)
            return counterfactuals(key, self.generator, self.params, part.x, part.a, draws=None)
        return counterfactuals(key, self.generator, self.params, part.x, part.a, draws=_DRAWS)
