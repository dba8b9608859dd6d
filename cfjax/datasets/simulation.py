"""A table that comes with its true counterfactuals."""

from typing import Literal, get_args

import jax
import jax.numpy as jnp
from flax import struct

from cfjax._checks import check_bits, check_choice, check_finite, check_groups
from cfjax.tables import Layout

Task = Literal["regression", "classification"]


class Simulation(struct.PyTreeNode):
    """Individuals as they would be in every group. A method may see only `x`, `a` and `y`.

    Attributes:
        layout: The columns of a row.
        task: "regression", or "classification" for a label of 0 or 1.
        worlds: Each individual's row in each group, of shape (rows, groups, size).
        a: The group that each is really in.
        y: The label in that group.
        latent: The true latent, which the oracle gives to CFE and CFR.
        oracle_worlds: What the true decoder makes of that latent, where that is not `worlds`
            because every decoding draws new noise.

    Examples:
        >>> import jax
        >>> from cfjax import datasets
        >>> simulation = datasets.toy(jax.random.key(0), rows=10)
        >>> simulation.worlds.shape, simulation.x.shape, simulation.num_groups
        ((10, 2, 1), (10, 1), 2)
    """

    layout: Layout = struct.field(pytree_node=False)
    task: Task = struct.field(pytree_node=False)
    worlds: jax.Array
    a: jax.Array
    y: jax.Array
    latent: jax.Array
    oracle_worlds: jax.Array | None = None

    @property
    def x(self) -> jax.Array:
        """The observed rows."""
        return observe(self.worlds, self.a)

    @property
    def num_groups(self) -> int:
        """The number of values of the sensitive attribute."""
        return self.worlds.shape[-2]


def observe(worlds: jax.Array, a: jax.Array) -> jax.Array:
    """Each individual's row in its own group."""
    return jnp.take_along_axis(worlds, a[..., None, None], axis=-2)[..., 0, :]


def check_simulation(simulation: Simulation) -> None:
    """Refuses a simulation whose parts disagree, before it goes where values cannot be checked."""
    check_choice("task", simulation.task, get_args(Task))
    worlds, rows = simulation.worlds, len(simulation.a)
    shapes = {
        "worlds": (rows, *worlds.shape[1:2], simulation.layout.size),
        "a": (rows,),
        "y": (rows,),
        "latent": (rows, simulation.latent.shape[-1]),
        "oracle_worlds": worlds.shape,
    }
    for name, shape in shapes.items():
        if (array := getattr(simulation, name)) is not None:
            if array.shape != shape:
                raise ValueError(f"expected {name} of shape {shape}; got {array.shape}")
            check_finite(name, array)
    check_groups(simulation.a, simulation.num_groups)
    if simulation.task == "classification":
        check_bits("a classifier's labels", simulation.y)
