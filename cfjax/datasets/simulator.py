"""The model that serves as the truth: a VAE over the rows, with a head for the label."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from cfjax.generators.base import indicators
from cfjax.generators.vae import VAE
from cfjax.nn import observation
from cfjax.nn.mlp import MLP
from cfjax.tables import Column, Layout


class Simulator(nn.Module):
    """Adds to a VAE the label f_y(u, x), and shows the label to its encoder.

    Attributes:
        rows: The model of the other columns.
        label: The label's column.
        hidden: The hidden widths of the label's head.
        head: What the head reads beside u. "row" is x: in training the decoder's mean row, or its
            raw means and logits under "outputs". "group" is a instead of x.
        fairness: The weight of the mean difference that the group makes to a binary label.
    """

    rows: VAE
    label: Column
    hidden: tuple[int, ...]
    head: str = "row"
    fairness: float = 0.0

    def setup(self) -> None:
        self.label_head = MLP(self.hidden, 1)

    def loss(self, key: jax.Array, x: jax.Array, a: jax.Array, y: jax.Array) -> jax.Array:
        loss, u, outputs = self.rows.infer(key, x, a, y[:, None])
        label = self._training_head(u, outputs, a)
        errors = observation.reconstruction_loss(key, self._layout, label, y[:, None], 0.5**0.5)
        if self.fairness:
            other = self._training_head(u, self.rows.decode(u, 1 - a, x[:, :0]), 1 - a)
            loss += self.fairness * jnp.abs(nn.sigmoid(label) - nn.sigmoid(other)).mean()
        return loss + errors.mean()

    def infer_latent(self, key: jax.Array, x: jax.Array, a: jax.Array, y: jax.Array) -> jax.Array:
        """A draw of u from the posterior of each real row."""
        return self.rows.posterior(x, a, y[:, None]).sample(key)

    def row(self, u: jax.Array, a: jax.Array, residual: jax.Array) -> jax.Array:
        """The rows with these latents, groups and residuals."""
        return self.rows.generate(jnp.concatenate([u, residual], axis=-1), a)

    def outcome(self, u: jax.Array, x: jax.Array, a: jax.Array, noise: jax.Array) -> jax.Array:
        """The labels of these rows, from one uniform number each."""
        residual = observation.prior_residual(self._layout, noise[:, None], scale=1.0)
        return observation.emit(self._layout, self._head(u, x, a), residual)[:, 0]

    @property
    def _layout(self) -> Layout:
        return Layout([self.label])

    def _head(self, u: jax.Array, x: jax.Array, a: jax.Array) -> jax.Array:
        return self.label_head(u, indicators(a, 2) if self.head == "group" else x)

    def _training_head(self, u: jax.Array, outputs: jax.Array, a: jax.Array) -> jax.Array:
        x = outputs if self.head == "outputs" else observation.expected(self.rows.layout, outputs)
        return self._head(u, x, a)
