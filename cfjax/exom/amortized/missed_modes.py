"""Units that go beside a proposal's draws, to find the pieces of an event that it leaves out.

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
from cfjax.inference.noise import normal
from cfjax.inference.statistics import moments

_EACH = 48  # for each coordinate but the last, which seldom looks ahead
_RANGE = 6.5  # in standard deviations
# Scouts are of four kinds. A plain one takes continuous coordinates from the truncated prior. The
# share `_EVEN` of its levels is drawn evenly, so that rare ones come together; 0 is the proposal's.
# The draws are like the second kind, but are never pushed.
_PLAIN, _EVEN = (True, False, True, False), (0.25, 0.0, 1.0, 1.0)


class Scouts(NamedTuple):
    """The first three fields have an entry for each unit: the draws, and then the scouts."""

    pushed: jax.Array  # the coordinate, or −1
    places: jax.Array  # in (0, 1), spread evenly among those that push one coordinate
    kinds: np.ndarray
    ahead: jax.Array  # whether each coordinate looks ahead

    @classmethod
    def send(cls, key: jax.Array, ahead: jax.Array, draws: int) -> "Scouts":
        """Shares them among the coordinates that look ahead."""
        count = _EACH * max(len(ahead) - 1, 1)
        spots = (jax.random.uniform(key, (count,)) + np.arange(count)) / count * ahead.sum()
        pushed = (jnp.cumsum(ahead)[:, None] <= spots).sum(axis=0)
        pushed, places = jnp.append(np.full(draws, -1), pushed), jnp.pad(spots % 1, (draws, 0))
        return cls(pushed, places, np.append(np.ones(draws, int), np.arange(count) % 4), ahead)

    def draw(
        self, index: jax.Array, law: heads.Mixture | heads.Levels, z: jax.Array, chooser: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Positions, their pieces' lengths, and the log of the prior over what each came from."""
        pushed = self.pushed == index
        if isinstance(law, heads.Levels):
            even = jnp.where(pushed, 1, np.take(_EVEN, self.kinds)) * self.ahead[index]
            allowed = law.log_masses > -jnp.inf
            prior = jax.nn.softmax(law.log_masses, axis=0)
            ratios = jnp.log(even / allowed.sum(axis=0) + (1 - even) * prior) - law.log_masses
            law = law._replace(log_ratios=jnp.where(allowed & (even > 0), ratios, law.log_ratios))
            x = law.draw(jnp.where(pushed, jax.scipy.special.ndtri(self.places), z))
            return x, jnp.ones_like(x), -law.log_ratio(x)
        plain = np.take(_PLAIN, self.kinds)
        x, lengths = law.draw(z, jnp.where(plain, 1, chooser))
        x = heads.stored(jnp.where(pushed, _RANGE * (2 * self.places - 1), x))
        log_ratios = jnp.where(plain, law.log_mass, -law.log_ratio(x))
        return x, lengths, jnp.where(pushed, normal.log_density(x) + np.log(2 * _RANGE), log_ratios)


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
    log_ceiling = jax.nn.logsumexp(2 * drawn) / 2
    share = moments.unseen(proposed, log_ceiling, scouted - log_mass).mean() * kinds
    return jnp.where(log_mass > -jnp.inf, share, 0)
