"""Units that walk beside a proposal's draws, to find the pieces of an event that it leaves out.

Training never meets a cause that is rarer than its examples, such as a fault, and no statistic of
the draws shows what they did not reach. So each scout pushes one coordinate across its whole range.
It takes the others from the proposal, or from a law that owes nothing to training. Scouts are no
part of the estimate.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cfjax.exom.amortized import heads
from cfjax.inference.noise.marginals import Normal
from cfjax.inference.truncation import interval_union

_EACH = 48  # for each coordinate but the last, which seldom looks ahead
_RANGE = 6.5  # in standard deviations
# Scouts are of four kinds. A plain one takes continuous coordinates from the truncated prior. The
# share `_EVEN` of its levels is drawn evenly, so that rare ones come together; 0 is the proposal's.
_PLAIN, _EVEN = (True, False, True, False), (0.25, 0.0, 1.0, 1.0)


class Scouts(NamedTuple):
    """The first two fields have an entry for each scout."""

    pushed: jax.Array  # the coordinate
    places: jax.Array  # in (0, 1), spread evenly among those that push one coordinate
    steer: jax.Array  # for each coordinate

    @classmethod
    def send(cls, key: jax.Array, steer: jax.Array) -> "Scouts":
        """Shares them among the coordinates that look ahead."""
        count = _EACH * max(len(steer) - 1, 1)
        spots = (jax.random.uniform(key, (count,)) + np.arange(count)) / count * steer.sum()
        pushed = (jnp.cumsum(steer)[:, None] <= spots).sum(axis=0)
        return cls(pushed, spots % 1, steer)

    def divert(
        self, index: jax.Array, allowed: jax.Array, z: jax.Array, drawn: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Their positions, which of them are not as drawn, and those ones' log ratios."""
        pushed = self.pushed == index
        if allowed.ndim == 2:
            even, total = (
                jnp.where(pushed, 1, np.resize(_EVEN, len(z))),
                jax.nn.logsumexp(allowed, axis=0),
            )
            shares = even / (allowed > -jnp.inf).sum(axis=0) + (1 - even) * jnp.exp(allowed - total)
            law = heads.Levels(allowed, jnp.where(allowed > -jnp.inf, jnp.log(shares) - allowed, 0))
            x, _ = law.draw(jnp.where(pushed, jax.scipy.special.ndtri(self.places), z), z)
            log_ratios, diverted = -law.log_ratio(x), even > 0
        else:
            prior = Normal(jnp.zeros_like(z), jnp.ones_like(z))
            x, log_ratios, _ = jax.vmap(interval_union.draw, -1)(prior, z, *allowed)
            x = jnp.where(pushed, _RANGE * (2 * self.places - 1), x)
            log_ratios = jnp.where(pushed, prior.log_density(x) + np.log(2 * _RANGE), log_ratios)
            diverted = pushed | np.resize(_PLAIN, len(z))
        diverted &= self.steer[index]
        return jnp.where(diverted, x, drawn), diverted, log_ratios


def missed(
    drawn: jax.Array, proposed: jax.Array, scouted: jax.Array, kinds: jax.Array
) -> jax.Array:
    """The mass that lies where no draw is expected, as a share of what the draws found.

    Args:
        drawn: The draws' log weights.
        proposed: The log weights that the scouts would have had as draws.
        scouted: Their own log weights.
        kinds: The number of coordinates that were pushed. A piece may show along one alone.
    """
    log_mass = jax.nn.logsumexp(drawn) - np.log(len(drawn))
    ceiling = jax.nn.logsumexp(2 * drawn) / 2  # no draw weighed more
    share = jnp.where(proposed > ceiling, jnp.exp(scouted - log_mass), 0).mean() * kinds
    return jnp.where(log_mass > -jnp.inf, share, 0)
