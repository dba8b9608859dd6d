"""A regression for a flag or a category, and how logits and noise make a label."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from cfjax._arrays import Array
from cfjax.proxies.mechanisms.base import Causes, Score
from cfjax.proxies.mechanisms.basis import Basis
from cfjax.scm.invertible import rising

_SLOPE = 2.54  # the square of the slope at 0 of the map from normal to logistic noise


class Choice:
    """A label that is the greatest of its logits plus Gumbel noise. A flag has one logit."""

    def logits(self, causes: Causes, shape: tuple[int, ...] = ()) -> Array:
        """For causes of that shape, with the levels in the last axis."""
        raise NotImplementedError

    def __call__(self, causes: Causes, u: jax.Array) -> jax.Array:
        """One unit's label, by its place."""
        return label(self.logits(causes), u)

    def score(self, causes: Causes, x: np.ndarray, uniform: np.ndarray) -> Score:
        logits = self.logits(causes, x.shape)
        logs = special.log_softmax(_both(logits), axis=1)
        seen = x[:, None] == np.arange(logs.shape[1])
        return Score(logs[seen], (seen - np.exp(logs))[:, -logits.shape[1] :])

    def draw(self, causes: Causes, uniform: np.ndarray) -> np.ndarray:
        noise = special.logit(uniform) if uniform.shape[1] == 1 else -np.log(-np.log(uniform))
        return 1.0 * _both(self.logits(causes, uniform.shape[:1]) + noise).argmax(axis=1)

    def move(
        self, before: Causes, after: Causes, x: np.ndarray, uniform: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        logits = self.logits(before, x.shape)
        if logits.shape[1] == 1:
            sign = 2 * x[:, None] - 1
            noise = -sign * special.logit(uniform * special.expit(sign * logits.clip(-30, 30)))
        else:  # the winning sum is a standard Gumbel, and the others are truncated to lie below it
            logs, fresh = special.log_softmax(logits, axis=1), -np.log(-np.log(uniform))
            top = fresh[won := x[:, None] == np.arange(logits.shape[1])][:, None]
            noise = np.where(won, top, -np.logaddexp(-top, -logs - fresh)) - logs
        return 1.0 * _both(self.logits(after, x.shape) + noise).argmax(axis=1), noise


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Labels(Choice):
    """A logistic regression. `weights` has a row for each logit."""

    basis: Basis
    weights: Array

    def logits(self, causes: Causes, shape: tuple[int, ...] = ()) -> Array:
        if not shape:
            return self.basis.weigh(self.weights, self.basis.features(causes))
        return (self.weights @ self.basis(causes, shape)).T


def _both(logits: np.ndarray) -> np.ndarray:
    """Gives a flag its first level's logit, which is 0."""
    return np.pad(logits, [(0, 0), (int(logits.shape[1] == 1), 0)])


def label(logits: jax.Array, u: jax.Array) -> jax.Array:
    """A label's place, from normal noise. A Gumbel is −log softplus(−z), for a logistic z."""
    if len(logits) == 1:
        return (u > to_normal(-logits[0])).astype(int)
    gumbels = rising(
        lambda u, _: -jnp.log(jax.nn.softplus(-to_logistic(jnp.minimum(u, 12)))),
        lambda g, _: to_normal(-jnp.log(jnp.expm1(jnp.exp(-jnp.clip(g, -4, 80))))),
        u,
    )
    return jnp.argmax(logits + gumbels)


def to_logistic(u: jax.Array) -> jax.Array:
    """Within 0.0003 of the logistic law in probability. The exact map is far slower to compile."""
    return u * jnp.sqrt(_SLOPE + u**2 / 4)


def to_normal(z: jax.Array) -> jax.Array:
    """The inverse of `to_logistic`."""
    return z * jnp.sqrt(2 / (jnp.sqrt(_SLOPE**2 + z**2) + _SLOPE))
