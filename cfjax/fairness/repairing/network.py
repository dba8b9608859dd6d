"""Small networks that stay near a model's predictions, and change little between worlds."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from cfjax import _compilation
from cfjax._arrays import Array
from cfjax._chunks import in_chunks
from cfjax._devices import full_precision
from cfjax.nn.mlp import MLP
from cfjax.nn.training import Params, Training, train

PENALTIES = np.array([0.05, 0.15, 0.3, 0.6, 1.1, 2.0, 4.0])
TRAINING = Training(epochs=20, keep_best=False, weight_decay=0.05)
_WIDTH = 32


class Lesson(NamedTuple):
    """Pairs of rows. Targets are in units of their spread.

    Attributes:
        own, moved: A real row's inputs, and those of one of its counterfactuals.
        targets: What to predict for the real row.
        balance: For each group, weights under which a prediction's mean is 0 if the group's is like
            everyone's, given the unaffected columns.
    """

    own: np.ndarray
    moved: np.ndarray
    targets: np.ndarray
    balance: np.ndarray


class _Network(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return MLP((_WIDTH, _WIDTH), self.outputs, nn.silu, skip=True, start_at_zero=True)(x)

    def loss(self, key: jax.Array, *batch: jax.Array) -> jax.Array:
        """The squared error, plus λ times the effect on the pairs and the gap between real rows.

        The gap is the first moment of the audit's lower bound. It owes nothing to a generator.
        """
        own, moved, targets, balance, penalty = batch
        here, there = self(jnp.stack([own, moved]))
        terms = balance[..., None] * (here - here.mean(axis=0))[:, None]
        chance = jax.lax.stop_gradient(terms.std(axis=0)) / len(terms) ** 0.5
        gap = nn.relu(abs(terms.mean(axis=0)) - chance).mean(axis=0)
        effect = abs(there - here).mean(axis=0)
        return jnp.sum(jnp.mean((here - targets) ** 2, axis=0) + penalty[0] * (effect + gap))


class Networks(NamedTuple):
    """One for each of the `PENALTIES`, and a last one that sees only what never moves.

    Attributes:
        params: Their parameters, with a leading axis.
        masks: The inputs that each sees.
    """

    params: Params
    masks: np.ndarray

    @classmethod
    def fit(cls, seed: int, lesson: Lesson, fixed: np.ndarray) -> "Networks":
        """Trains them all at once. `fixed` is a mask of the inputs that never move."""
        penalties, rows = np.append(PENALTIES, 0), len(lesson.own)
        masks = np.vstack([np.ones((len(PENALTIES), len(fixed)), bool), fixed])
        data = (
            *(x.astype(np.float32) * masks[:, None] for x in lesson[:2]),
            *(np.broadcast_to(x, (len(masks), *x.shape)) for x in lesson[2:]),
            np.repeat(penalties[:, None], rows, axis=1),
        )
        keys, watch = jax.random.split(jax.random.key(seed), len(masks)), [x[:, :256] for x in data]
        network = _Network(lesson.targets.shape[1])
        params = train(keys, network, TRAINING, *jax.device_put((data, tuple(watch))))
        return cls(jax.tree.map(np.asarray, params), masks)

    @full_precision()
    def __call__(self, inputs: np.ndarray, outputs: int) -> np.ndarray:
        """Of shape (networks, rows, outputs)."""
        found = in_chunks(
            lambda x: _apply(_Network(outputs), self.params, self.masks, x), inputs, size=256
        )
        return found.swapaxes(0, 1).astype(float)


def _all(network: _Network, params: Params, masks: jax.Array, x: jax.Array) -> Array:
    return jax.vmap(network.apply, out_axes=1)(params, x * masks[:, None])


_apply = _compilation.jit(_all, static=1)
