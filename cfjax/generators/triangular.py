"""The triangular flow: each column follows from those before it, the group, and its own noise."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from cfjax.generators.base import Generator
from cfjax.nn import Training, causal, ordered
from cfjax.nn.masked import MaskedNetworks
from cfjax.tables import Column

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

    Examples:
        >>> from cfjax import generators
        >>> from cfjax.tables import Column, Layout
        >>> layout = Layout([Column("age", affected=False), Column("pay"), Column("job", "binary")])
        >>> generator = generators.TriangularFlow(layout, order=("job", "pay"))
        >>> generator.noise_size  # for each draw of a row's code; 0 if the row determines it
        3

    References:
        Javaloy, Sánchez-Martín and Valera, *Causal Normalizing Flows: From Theory to Practice*,
        2023.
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
        terms = causal.invert(self.layout, *self._heads(x, a), x, a).log_likelihoods
        return self.penalty * cost - terms.sum(axis=-1).mean()

    def abduct(self, x: jax.Array, a: jax.Array, noise: jax.Array) -> jax.Array:
        return causal.abduct(self.layout, *self._heads(x, a), x, noise, a)

    def generate(self, code: jax.Array, a: jax.Array) -> jax.Array:
        (weights, places), curves = self.networks.apart(), self._curves()
        size, columns = self.layout.size, [self.layout.columns[i] for i in self._sequence]

        def give(column: Column, heads: jax.Array, at: jax.Array) -> tuple[jax.Array, jax.Array]:
            """A column's coordinates, and what the networks see of it, padded as `heads` is."""
            noise = jnp.where(at < size, code[at], -jnp.inf)[: column.size]
            if column.kind == "continuous":
                curve = curves.take(at[1:2] - size)
                x = causal.generate(column, curve, heads[:2], noise, a)
                seen = jnp.concatenate(ordered.inputs(curve, x))
            else:
                x = seen = causal.generate(column, None, heads[: column.size], noise)
            return heads.at[: len(x)].set(x), heads.at[: len(seen)].set(seen)

        # A scan compiles each kind of column once. The widest category stands for them all.
        kinds = {(c.kind, c.discrete): c for c in sorted(columns, key=lambda c: c.size)}
        branches = [partial(give, column) for column in kinds.values()]

        def step(state: tuple[jax.Array, jax.Array], column: tuple) -> tuple[tuple, None]:
            (x, inputs), (network, at, branch) = state, column
            value, seen = jax.lax.switch(branch, branches, network(inputs), at)
            return (x.at[at].set(value), inputs.at[at].set(seen)), None

        x = jnp.where(self.layout.affected, 0, code)
        steps = weights, places, np.array([[*kinds].index((c.kind, c.discrete)) for c in columns])
        return jax.lax.scan(step, (x, self._inputs(curves, x, a)), steps)[0][0]

    def _curves(self) -> ordered.Curves:
        return self.units.curves(jax.lax.stop_gradient(self.get_variable("params", "knots")))

    def _inputs(self, curves: ordered.Curves, x: jax.Array, a: jax.Array) -> jax.Array:
        seen = causal.inputs(self.layout, curves, x), jax.nn.one_hot(a, self.num_groups)
        return jnp.concatenate(seen, axis=-1)

    def _heads(self, x: jax.Array, a: jax.Array) -> tuple[ordered.Curves, jax.Array]:
        curves = self._curves()
        return curves, self.networks.together(self._inputs(curves, x, a))
