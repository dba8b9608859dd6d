"""Owns compiled code and plans, so that they are freed.

`jax.jit` keeps every static argument, and the code compiled for it, as long as its function lives.
Here, what is made for a structure is kept by its models, and goes with them. The least recently
used goes too, since each program holds memory maps, of which Linux gives a process 65,530.
"""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from cfjax import _internals

Result = TypeVar("Result")
_CLOCK = itertools.count()


@dataclasses.dataclass(eq=False)
class _Entry:
    value: Any
    home: MutableMapping
    key: Hashable
    used: int = 0


class _Pool:
    """At most `size` entries, each of which lives in its owner's `cache`."""

    def __init__(self, size: int) -> None:
        self.size, self.entries = size, weakref.WeakSet[_Entry]()
        self.unowned: dict[Hashable, _Entry] = {}

    def get(self, arguments: Sequence, key: Hashable, make: Callable[[], Result]) -> Result:
        homes = (x.structure.cache for x in arguments if hasattr(x, "structure"))
        home, key = next(homes, self.unowned), (key, jax.enable_x64.value)
        if (entry := home.get(key)) is None:
            entry = home[key] = _Entry(make(), home, key, next(_CLOCK))
            self.entries.add(entry)
            if len(self.entries) > self.size:
                oldest = min(self.entries, key=lambda x: x.used)
                self.entries.discard(oldest)
                oldest.home.pop(oldest.key, None)
        entry.used = next(_CLOCK)
        return entry.value


_PROGRAMS, _PLANS = _Pool(128), _Pool(4096)


def jit(
    function: Callable[..., Result], static: int = 0, options: Mapping[str, Any] | None = None
) -> Callable[..., Result]:
    """As `jax.jit`, for positional arguments, of which the first `static` are static.

    The code belongs to the first argument that has a `structure`, if any has. `options` are XLA's,
    from `_internals`, and apply on a CPU.
    """

    @functools.wraps(function)
    def call(*arguments: Any) -> Result:  # noqa: ANN401
        fixed, (leaves, tree) = arguments[:static], jax.tree.flatten(arguments[static:])
        own = _internals.compiler_options(options)

        def make() -> Callable[..., Result]:
            # JAX's own caches must see no structure, or they would keep it alive.
            def flat(*leaves: jax.Array) -> Result:
                return function(*fixed, *jax.tree.unflatten(tree, leaves))

            flat.__name__ = getattr(function, "__name__", "stage")
            return jax.jit(flat, compiler_options=own)

        key = function, fixed, tree, tuple(map(np.shape, leaves)), own is None
        return _PROGRAMS.get(arguments, key, make)(*leaves)

    return call


def cached(owner: Any, key: Hashable, make: Callable[[], Result]) -> Result:  # noqa: ANN401
    """What `make` gives on the host, once for each key. The owner's `structure` keeps it."""

    def untraced() -> Result:
        with _internals.untraced(), np.errstate(all="ignore"):
            return make()

    return _PLANS.get([owner], key, untraced)


def planned(function: Callable[..., Result]) -> Callable[..., Result]:
    """Computes once, on the host, for each structure of a first argument and value of the others.

    The result must not depend on the first argument's leaves, which may be traced.
    """

    @functools.wraps(function)
    def call(tree: Any, *fixed: Hashable) -> Result:  # noqa: ANN401
        leaves, form = jax.tree.flatten(tree)
        key = function, form, tuple(getattr(x, "shape", ()) for x in leaves), fixed
        return cached(tree, key, lambda: function(tree, *fixed))

    return call
