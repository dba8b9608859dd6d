"""Trains the same mechanisms against a critic, as Xia, Pan and Bareinboim (2023) do."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jax.scipy.special import logit

from cfjax.nn import Training, causal, observation
from cfjax.nn.training import Params
from cfjax.proxies.fitting.flow import Examples, Flow

TRAINING = Training(epochs=80, learning_rate=2e-3, momentum=0.5, keep_best=False)
_WIDTH, _PENALTY, _CRITIC_STEPS = 64, 10.0, 5


class Adversarial(Flow):
    """A Wasserstein GAN with a gradient penalty. One loss trains both sides, each on its term."""

    def setup(self) -> None:
        super().setup()
        sizes = self.wiring.layout.size + 1, _WIDTH + 1, _WIDTH + 1
        self.critic = [
            self.param(f"critic_{layer}", nn.initializers.he_normal(), shape)
            for layer, shape in enumerate(zip(sizes, (_WIDTH, _WIDTH, 1), strict=True))
        ]

    def loss(self, key: jax.Array, x: jax.Array, seen: jax.Array, flexible: jax.Array) -> jax.Array:
        self.start(Examples(x, seen, flexible))
        unit_key, mix_key, turn_key = jax.random.split(key, 3)
        fake, critic = self._generate(unit_key, len(x)), list(self.critic)
        between = x + jax.random.uniform(mix_key, (len(x), 1)) * (stop_gradient(fake) - x)
        slopes = jax.grad(_judge, argnums=1)(critic, between) * len(x)
        # It has one side: between labels, a critic held at slope 1 cannot change its sign.
        penalty = jnp.mean(jax.nn.relu(jnp.sqrt(jnp.sum(slopes**2, axis=-1) + 1e-12) - 1) ** 2)
        gap = _judge(critic, stop_gradient(fake)) - _judge(critic, x)
        turn = jax.random.bernoulli(turn_key, 1 / _CRITIC_STEPS)
        return gap + _PENALTY * penalty - turn * _judge(stop_gradient(critic), fake)

    def _generate(self, key: jax.Array, count: int) -> jax.Array:
        """Coordinates of new rows. A label's gradient is that of its softened form."""
        design, fitted = self.wiring.design, self.apart()

        def unit(latents: jax.Array, uniform: jax.Array) -> jax.Array:
            x, seen = [], dict[str, jax.Array]()
            for variable, span in zip(design.variables, self.wiring.layout.slices, strict=True):
                name, (network, curves) = variable.name, fitted[variable.name]
                causes = [seen[parent] for parent in design.graph.parents(name)]
                heads = network(jnp.concatenate([*causes, latents[design.hidden([name])]]))
                noise = observation.gumbel(own) if len(own := uniform[span]) > 1 else logit(own)
                x.append(causal.generate(variable.column, curves, heads, noise))
                seen[name] = variable.features(variable.decode(x[-1]))
                if curves is None:
                    soft = observation.expected(variable.layout, heads + noise)
                    x[-1] = seen[name] = seen[name] + (soft - stop_gradient(soft))
            return jnp.concatenate(x)

        hidden_key, own_key = jax.random.split(key)
        shape = count, self.wiring.layout.size
        uniform = jax.random.uniform(own_key, shape, minval=1e-6, maxval=1 - 1e-6)
        return jax.vmap(unit)(jax.random.normal(hidden_key, (count, len(design.latents))), uniform)


def _judge(critic: Params, x: jax.Array) -> jax.Array:
    """The critic's mean score. The first row of each of its matrices is the bias."""
    for weights in critic[:-1]:
        x = jax.nn.leaky_relu(x @ weights[1:] + weights[0], 0.2)
    return jnp.mean(x @ critic[-1][1:])
