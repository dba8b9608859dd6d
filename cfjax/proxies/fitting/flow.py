"""Trains mechanisms together by likelihood: the triangular flow, masked by a graph.

With hidden causes it is a neural causal model. They are further inputs, which the likelihood
averages over.
"""

import dataclasses
import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from cfjax.nn import causal, ordered
from cfjax.nn.masked import MaskedNetworks, Weights, lasso
from cfjax.proxies.design import Design
from cfjax.proxies.mechanisms.neural import Network, Neural
from cfjax.proxies.runs import spread_out
from cfjax.proxies.variables import FLEXIBLE, PLAIN, POWER
from cfjax.tables import Layout

_KNOTS, _WAVES = 13, 3  # of a bend, and how many of its waves the parents may change
_COUNT = np.arange(1, _KNOTS)[:, None]
_BASIS = np.cos(_COUNT * np.pi * np.linspace(0, 1, _KNOTS)) / _COUNT**0.5


class Examples(NamedTuple):
    """Rows to train on."""

    x: jax.Array  # the targets' coordinates
    seen: jax.Array  # every variable's features
    flexible: jax.Array  # for each target. It is the same in all rows, so that one program serves


@dataclasses.dataclass(frozen=True)
class Wiring:
    """Which inputs reach which outputs. The hidden causes come after the variables."""

    design: Design
    targets: tuple[str, ...]

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout([self.design[name].column for name in self.targets])

    @functools.cached_property
    def hidden(self) -> np.ndarray:
        return self.design.hidden(self.targets)

    @functools.cached_property
    def sees(self) -> np.ndarray:
        """For each variable or hidden cause, the targets that it acts on."""
        graph, latents = self.design.graph, self.design.latents
        rows = [[(cause, t) in graph.edges for t in self.targets] for cause in graph.variables]
        return np.array(rows + [[t in latents[i] for t in self.targets] for i in self.hidden])

    @functools.cached_property
    def inputs(self) -> tuple[np.ndarray, np.ndarray]:
        """Each input's source and role."""
        roles = [v.roles for v in self.design.variables] + [[PLAIN]] * len(self.hidden)
        return np.repeat(np.arange(len(roles)), list(map(len, roles))), np.concatenate(roles)

    @functools.cached_property
    def owners(self) -> np.ndarray:
        """The target of each head: locations and logits, then spreads, then waves."""
        return np.r_[causal.owners(self.layout), np.repeat(causal.numbers(self.layout), _WAVES)]

    @property
    def width(self) -> int:
        """Each target's hidden units. Their total sets the cost of a step."""
        return int(np.clip(160 // len(self.targets), 12, 32))


class Flow(nn.Module):
    """Each target's mechanism is either plain or flexible.

    A plain one is a sparse sum of cubics in the parents, plus noise of one scale. A flexible one is
    a network, which may also change the variable's units and the noise's scale and shape.
    """

    wiring: Wiring

    def setup(self) -> None:
        wiring, zeros, normal = self.wiring, nn.initializers.zeros, nn.initializers.normal
        (sources, roles), layout, width = wiring.inputs, wiring.layout, wiring.width
        numbers = causal.numbers(layout)
        self.units = ordered.Units(tuple(layout.columns[i] for i in numbers), 1)
        self.networks = MaskedNetworks(wiring.sees, sources[roles != POWER], wiring.owners, width)
        self.deep = self.param("deep", normal(width**-0.5), (len(layout.columns), 1 + width, width))
        self.bends = self.param("bends", zeros, (len(numbers), _KNOTS - 1))
        self.powers = self.param("powers", zeros, (np.sum(roles == POWER), layout.size))
        # At 0, no one loading has a gradient, so these start away from it and are not penalised.
        self.loadings = self.param("loadings", normal(0.5), (len(wiring.hidden), layout.size))

    @nn.compact
    def start(self, rows: Examples) -> None:
        """Keeps what the whole data decide."""
        numeric = self.wiring.layout.mask("continuous")
        self.param("knots", lambda _: self.units.place_knots(rows.x[:, numeric]))
        self.param("stderr", lambda _: jnp.array(len(rows.x) ** -0.5, float))
        self.param("flexible", lambda _: rows.flexible[0])

    def loss(self, key: jax.Array, x: jax.Array, seen: jax.Array, flexible: jax.Array) -> jax.Array:
        self.start(Examples(x, seen, flexible))
        wiring, layout, (network, curves) = self.wiring, self.wiring.layout, self.together()
        if count := len(wiring.hidden):
            latents = _draws(key, len(x), count)
            seen = jnp.broadcast_to(seen, (len(latents), *seen.shape))
            seen = jnp.concatenate([seen, latents], axis=-1)
        heads, waves = jnp.split(network(seen), [len(causal.owners(layout))], axis=-1)
        waves = waves.reshape(*waves.shape[:-1], len(self.bends), _WAVES)
        bends = (self.bends @ _BASIS + waves @ _BASIS[:_WAVES]).reshape(*heads.shape[:-1], -1)
        _, terms = causal.invert(layout, curves, jnp.concatenate([heads, bends], axis=-1), x)
        if count:
            names = np.array(wiring.targets)[wiring.owners[: layout.size]]
            member = np.array([np.isin(names, x) for x in wiring.design.graph.districts])
            terms = jax.nn.logsumexp(terms @ member[member.any(axis=1)].T, axis=0)
        return self._penalty() - terms.sum(axis=-1).mean()

    def _fixed(self, name: str) -> jax.Array:
        return jax.lax.stop_gradient(self.get_variable("params", name))

    def _penalty(self) -> jax.Array:
        """The graph vouches for its edges, so their slopes are not shrunk."""
        stderr, layout, (_, roles) = self._fixed("stderr"), self.wiring.layout, self.wiring.inputs
        heads = np.arange(len(self.wiring.owners))
        locations = np.isin(heads, np.flatnonzero(layout.mask("continuous")))
        known = np.outer(roles[roles != POWER] == PLAIN, locations)
        return (
            self.networks.penalty(stderr, shy=heads >= layout.size, known=known)
            + self.units.penalty(stderr)
            + lasso(self.powers**2, stderr, 3, 3)
            + lasso(jnp.sum(self.bends**2, axis=-1), stderr, 2, 5)
            + stderr**2 * jnp.sum(self.deep**2)
        )

    def together(self) -> tuple[Network, ordered.Curves]:
        """One network for all the targets."""
        wiring, weights, size = self.wiring, self.networks.together, self.wiring.layout.size
        (sources, roles), owners, flexible = wiring.inputs, wiring.owners, self._fixed("flexible")
        on, located = flexible[owners], np.eye(size, len(owners))
        spread_over = np.eye(len(roles))
        common, powers = spread_over[:, roles != POWER], spread_over[:, roles == POWER]
        hidden = spread_over[:, len(roles) - len(wiring.hidden) :]
        always = (roles != FLEXIBLE)[:, None] & located.any(axis=0)
        skip = common @ weights.skip * jnp.where(always, 1, on)
        more = powers @ self.powers @ located * (1 - on) + hidden @ self.loadings @ located
        weights = weights._replace(
            first=jnp.dot(common, weights.first),
            second=weights.second * on,
            skip=skip + more * wiring.sees[sources][:, owners],
            offset=weights.offset * (np.arange(len(owners)) < len(causal.owners(wiring.layout))),
        )
        free = flexible[causal.numbers(wiring.layout)]
        return Network(weights, self.deep), self.units.curves(self._fixed("knots"), free)

    def apart(self) -> dict[str, Neural]:
        """Each target's own mechanism."""
        wiring, ((whole, deep), curves), found = self.wiring, self.together(), {}
        numbers = causal.numbers(wiring.layout).tolist()
        for place, name in enumerate(wiring.targets):
            inputs, heads = wiring.sees[wiring.inputs[0], place], wiring.owners == place
            units = slice(place * wiring.width, (place + 1) * wiring.width)
            mix, bend, own = np.eye(len(heads))[:, heads], jnp.zeros(()), None
            if place in numbers:
                index = numbers.index(place)
                mix = np.hstack([mix[:, :2], mix[:, 2:] @ _BASIS[:_WAVES]])
                bend = jnp.pad(self.bends[index] @ _BASIS, (2, 0))
                own = curves.take(np.array([index]))
            weights = Weights(
                whole.first[inputs, units],
                whole.bias[units],
                whole.second[units] @ mix,
                whole.skip[inputs] @ mix,
                whole.offset @ mix + bend,
            )
            network = Network(weights, deep[place][None])
            if not inputs.any():  # the heads are constant
                weights = weights._replace(second=0 * weights.second, offset=network(jnp.zeros(0)))
            found[name] = Neural(network._replace(weights=weights), own)
        return found


def _draws(key: jax.Array, rows: int, size: int) -> jax.Array:
    """Stratified hidden causes, of shape (draws, rows, size)."""
    points = spread_out(16 if size == 1 else 32, size)[:, None]
    uniform = (points + jax.random.uniform(key, (rows, size))) % 1
    return jax.scipy.special.ndtri(jnp.clip(uniform, 1e-6, 1 - 1e-6))
