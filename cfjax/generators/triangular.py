"""The triangular flow: each column follows from those before it, the group, and its own noise."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from cfjax.generators.base import Generator
from cfjax.nn import Training, causal, observation, ordered
from cfjax.nn.masked import MaskedNetworks

TRAINING = Training(epochs=30, steps_per_epoch=100, keep_best=False, clip=5.0)


class TriangularFlow(Generator):
    """A causal normalising flow (Javaloy et al., 2023) for columns of any kind.

    Assumes that `order` is a causal order, that no hidden cause joins two columns, and that an
    ordered column rises with its own noise. Continuous columns are then identified. Flags and
    categories follow the Gumbel-max construction, which the data cannot confirm.

    Attributes:
        order: The names of the affected columns, causes first. By default, the layout's order.
            Unaffected columns come before them all.
        width: The hidden units of each column's network.
        penalty: Scales a lasso, which drops the columns that are not causes, and lets the groups
            share the mechanisms that they do not change.
        spared: The columns that the group is known to change. The lasso would shrink that change,
            and on a small table erase it, so it spares the group's own shift of them.
    """

    training: Training | None = TRAINING
    order: tuple[str, ...] | None = None
    width: int = 32
    penalty: float = 1.0
    spared: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        names = [column.name for column in self.layout.columns if column.affected]
        if self.order is not None and sorted(self.order) != sorted(names):
            raise ValueError(f"order must list each of {names} once; got {list(self.order)}")

    @property
    def noise_size(self) -> int:
        return 0 if self.layout.moves_continuously else self.layout.size

    def setup(self) -> None:
        columns, numbers = self.layout.columns, causal.numbers(self.layout)
        self.units = ordered.Units(tuple(columns[i] for i in numbers), self.num_groups)
        sources = causal.owners(self.layout)
        ranks = np.full(len(columns) + 1, -1)  # the group comes last
        ranks[self._sequence] = np.arange(len(self._sequence))
        self.networks = MaskedNetworks(
            sees=ranks[:, None] < np.arange(len(self._sequence)),
            sources=np.r_[sources, np.full(self.num_groups, len(columns))],
            owners=ranks[sources],
            width=self.width,
        )

    @property
    def _sequence(self) -> list[int]:
        """The places of the affected columns, causes first."""
        places = {c.name: i for i, c in enumerate(self.layout.columns) if c.affected}
        return [places[name] for name in self.order or places]

    @nn.compact
    def loss(self, key: jax.Array, x: jax.Array, a: jax.Array) -> jax.Array:
        self.param("knots", lambda _: self.units.place_knots(x[:, self.layout.mask("continuous")]))
        stderr = jax.lax.stop_gradient(
            self.param("stderr", lambda _: jnp.array(len(x) ** -0.5, float))
        )
        spreads = np.arange(len(self.networks.owners)) >= self.layout.size
        spared = np.array([c.name in self.spared for c in self.layout.columns])
        is_group = self.networks.sources == len(spared)
        known = is_group[:, None] & spared[causal.owners(self.layout)] & ~spreads
        cost = self.networks.penalty(stderr, spreads, known) + self.units.penalty(stderr)
        return self.penalty * cost - self._invert(x, a).log_likelihoods.sum(axis=-1).mean()

    def abduct(self, x: jax.Array, a: jax.Array, noise: jax.Array) -> jax.Array:
        outputs, code, _ = self._invert(x, a)
        if self.noise_size:
            residual = observation.posterior_residual(self.layout, outputs, x, noise)
            code = jnp.where(self.layout.mask("continuous"), code, residual)
        return jnp.where(self.layout.affected, code, x)

    def generate(self, code: jax.Array, a: jax.Array) -> jax.Array:
        (weights, heads), curves = self.networks.apart(), self._curves()
        size, columns = self.layout.size, [self.layout.columns[i] for i in self._sequence]

        def number(stepped: bool, outputs: jax.Array, heads: jax.Array) -> tuple[jax.Array, ...]:
            curve = curves.take(heads[1] - size)
            value = ordered.value(curve, stepped, code[heads[0]], a, outputs[0], outputs[1])
            seen = outputs.at[:2].set(jnp.stack(ordered.inputs(curve, value)))
            return jnp.full_like(outputs, value), seen

        def level(flag: bool, outputs: jax.Array, heads: jax.Array) -> tuple[jax.Array, ...]:
            total = jnp.where(heads < size, outputs + code[heads], -jnp.inf)
            chosen = total > 0 if flag else jnp.arange(len(heads)) == total.argmax()
            return (jnp.where(jnp.isnan(total), jnp.nan, chosen).astype(total.dtype),) * 2

        kinds = [(column.kind, bool(column.edges) or column.kind == "binary") for column in columns]
        present = sorted(set(kinds))
        branches = [partial(number if k == "continuous" else level, flag) for k, flag in present]

        def step(state: tuple[jax.Array, jax.Array], column: tuple) -> tuple[tuple, None]:
            (x, inputs), (network, heads, branch) = state, column
            value, seen = jax.lax.switch(branch, branches, network(inputs), heads)
            return (x.at[heads].set(value), inputs.at[heads].set(seen)), None

        x = jnp.where(self.layout.affected, 0, code)
        steps = weights, heads, np.array([present.index(kind) for kind in kinds])
        return jax.lax.scan(step, (x, self._inputs(curves, x, a)), steps)[0][0]

    def _curves(self) -> ordered.Curves:
        return self.units.curves(jax.lax.stop_gradient(self.get_variable("params", "knots")))

    def _inputs(self, curves: ordered.Curves, x: jax.Array, a: jax.Array) -> jax.Array:
        seen = causal.inputs(self.layout, curves, x), jax.nn.one_hot(a, self.num_groups)
        return jnp.concatenate(seen, axis=-1)

    def _invert(self, x: jax.Array, a: jax.Array) -> causal.Inverse:
        curves = self._curves()
        heads = self.networks.together(self._inputs(curves, x, a))
        return causal.invert(self.layout, curves, heads, x, a)
