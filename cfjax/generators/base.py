"""The protocol that every generator follows."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from cfjax.nn import Training
from cfjax.tables import Layout


class Generator(nn.Module):
    """Encodes a row to a code that all groups share, and decodes a code into any group.

    A generator defines `loss`, `abduct` and `generate`. All of them assume that the attribute is
    independent of the code given the unaffected columns, so every other association with the
    attribute counts as its effect. No data can confirm this.

    Attributes:
        layout: The columns of a row. Continuous ones should be of about unit scale.
        num_groups: The number of values of the sensitive attribute.
        training: How `loss` is minimised. None keeps the parameters as `loss` initialises them,
            from all the training rows, which suits a fit in closed form.

    Examples:
        One that knows the group to add 1, and so has nothing to learn:

        >>> import jax, numpy as np
        >>> from cfjax import generators, tables
        >>> class Known(generators.Generator):
        ...     def abduct(self, x, a, noise):
        ...         return x - a
        ...
        ...     def generate(self, code, a):
        ...         return code + a
        >>> known, x = Known(tables.Layout.continuous(1)), np.array([[5.0]])
        >>> generators.counterfactuals(jax.random.key(0), known, {}, x, [0]).worlds.tolist()
        [[[[5.0], [6.0]]]]
    """

    layout: Layout
    num_groups: int = 2
    training: Training | None = Training()

    def __post_init__(self) -> None:
        if self.num_groups < 2:
            raise ValueError(f"num_groups must be at least 2; got {self.num_groups}")
        for name, value in _frozen_fields(self).items():
            object.__setattr__(self, name, value)
        super().__post_init__()

    def loss(self, key: jax.Array, x: jax.Array, a: jax.Array) -> jax.Array:
        """The mean loss of a batch of rows `x` in groups `a`. It must use every parameter."""
        raise NotImplementedError

    def abduct(self, x: jax.Array, a: jax.Array, noise: jax.Array) -> jax.Array:
        """The code of one row: a vector. `noise` holds `noise_size` uniform numbers in (0, 1)."""
        raise NotImplementedError

    def generate(self, code: jax.Array, a: jax.Array) -> jax.Array:
        """The row that one code gives in group `a`."""
        raise NotImplementedError

    @property
    def noise_size(self) -> int:
        """How many random numbers `abduct` needs: 0 if a row determines its code."""
        return 0

    @property
    def redraws(self) -> bool:
        """Whether the benchmark should draw new noise for every row and call, as the papers do."""
        return False

    def features(self, code: jax.Array) -> jax.Array:
        """The part of a code that describes the individual, for CFE and CFR to learn from."""
        return code


def _frozen_fields(module: nn.Module) -> dict[str, object]:
    """Those that hold a list, even within a submodule, with tuples instead: jit hashes them."""

    def freeze(value: object) -> object:
        if isinstance(value, nn.Module):
            return value.clone(**fields) if (fields := _frozen_fields(value)) else value  # type: ignore[arg-type]
        if type(value) not in (list, tuple):
            return value
        items = tuple(map(freeze, own := cast(Sequence, value)))
        return value if isinstance(own, tuple) and all(map(operator.is_, items, own)) else items

    names = (field.name for field in dataclasses.fields(module) if field.name != "parent")
    found = {name: getattr(module, name) for name in names}
    return {name: new for name, old in found.items() if (new := freeze(old)) is not old}


def check_continuous(generator: Generator, instead: str) -> None:
    """Refuses an affected flag or category, and names a generator that takes them."""
    for column in generator.layout.columns:
        if column.affected and column.kind != "continuous":
            raise ValueError(
                f"{type(generator).__name__} needs continuous affected columns, but "
                f"{column.name!r} is {column.kind}; use {instead}"
            )


def indicators(a: jax.Array, num_groups: int) -> jax.Array:
    """A network's view of the group: one-hot without group 0, so just `a` for two groups."""
    return jax.nn.one_hot(a - 1, num_groups - 1)


def merge(layout: Layout, affected: jax.Array, unaffected: jax.Array) -> jax.Array:
    """Puts the affected and the unaffected coordinates of a row back in the layout's order."""
    positions = np.argsort(~layout.affected, kind="stable")
    return jnp.concatenate([affected, unaffected], axis=-1)[..., np.argsort(positions)]
