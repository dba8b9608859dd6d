"""Shares work among a process's devices with `jax.sharding`, and among `jax.distributed` processes.

Processes work apart and then exchange their results, so the code between two exchanges may read
any array and branch on it. Nothing is shared outside `sharded`.
"""

import contextlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from cfjax import _internals
from cfjax._checks import is_traced

Item = TypeVar("Item")
Result = TypeVar("Result")


class _Team(NamedTuple):
    devices: int
    processes: int


_TEAM = ContextVar("team", default=_Team(1, 1))  # noqa: B039


@contextlib.contextmanager
def _using(team: _Team) -> Iterator[None]:
    token = _TEAM.set(team)
    try:
        yield
    finally:
        _TEAM.reset(token)


@contextlib.contextmanager
def sharded() -> Iterator[None]:
    """Within this block, cfjax shares queries, draws and seeds among all of JAX's devices.

    Results are those of one device, up to rounding. After `jax.distributed.initialize`, every
    process must make the same calls in the block, and each gets the whole result.

    Examples:
        >>> import jax, numpyro.distributions as dist, cfjax
        >>> coin = cfjax.SCM({"u": dist.Bernoulli(0.25)}, {"x": lambda u: u})
        >>> with cfjax.sharded():
        ...     cfjax.probability(jax.random.key(0), coin, cfjax.Var("x") == 1)
        0.25 (exact)
    """
    with _using(_Team(jax.local_device_count(), jax.process_count())):
        divide(bool, range(jax.process_count()))  # if they cannot connect, fails before the work
        yield


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Keeps accelerators from rounding matrix products, unless the user has chosen a precision."""
    with jax.default_matmul_precision(jax.default_matmul_precision.value or "highest"):
        yield


@contextlib.contextmanager
def float64() -> Iterator[None]:
    """Computes in float64, which a TPU leaves to its host. Pass in NumPy arrays, not a device's."""
    device, team = jax.default_device.value, _TEAM.get()
    if jax.default_backend() == "tpu":
        try:
            device, team = jax.local_devices(backend="cpu")[0], team._replace(devices=1)
        except RuntimeError as error:
            raise ValueError("float64 needs the CPU: set JAX_PLATFORMS=tpu,cpu") from error
    with jax.enable_x64(True), jax.default_device(device), _using(team):
        yield


def count() -> int:
    """The devices that `spread` uses."""
    return _TEAM.get().devices


def processes() -> int:
    """The processes that `divide` uses."""
    return _TEAM.get().processes


def unshared() -> contextlib.AbstractContextManager:
    """For work that is already one share of something larger."""
    return _using(_Team(1, 1))


def spread(tree: Item) -> Item:
    """Shards each array's first axis, whose length must be a multiple of `count()`."""
    if count() == 1:
        return tree
    mesh = jax.sharding.Mesh(jax.local_devices(), "rows")
    return jax.device_put(tree, jax.NamedSharding(mesh, jax.P("rows")))


def divide(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """The result for each item, which one process computes and all receive. So with an error."""
    if (size := processes()) == 1:
        return [function(item) for item in items]
    own: list[Result] | Exception
    try:
        with _using(_Team(count(), 1)):
            own = [function(item) for item in items[jax.process_index() :: size]]
    except Exception as error:  # or the others would wait for this one
        own = error
    shares = _exchange(own)
    shares[jax.process_index()] = own
    for share in shares:
        if isinstance(share, Exception):
            raise share
    return [shares[place % size][place // size] for place in range(len(items))]


def on_first(function: Callable[[], Result]) -> Result:
    """Runs in the first process alone, and gives all of them the result."""
    return divide(lambda _: function(), [None])[0]


def _exchange(value: object) -> list[Any]:
    """Every process's value. It travels as bytes, since JAX would round float64 and refuse text."""
    data = np.frombuffer(pickle.dumps(value), np.uint8)
    _internals.wait_for_all_processes()  # a collective times out if one is far behind
    longest = int(multihost_utils.process_allgather(len(data)).max())
    padded = np.pad(data, (0, 2 ** longest.bit_length() - len(data)))  # few sizes to compile
    return [pickle.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def in_blocks(
    function: Callable[[Any], Result], arguments: Callable[[np.ndarray], Any], total: int, size: int
) -> Result:
    """The rows of `function(arguments(rows))`, of which each device takes `size` at a time.

    Every call is sent before any result is read, so a device never waits for the host.
    """
    size *= count()

    def share(starts: np.ndarray) -> Result:
        blocks = (np.arange(start, start + size).clip(max=total - 1) for start in starts)
        found = jax.device_get([function(spread(arguments(rows))) for rows in blocks])
        return jax.tree.map(lambda *parts: np.concatenate(parts), *found)

    starts = np.arange(0, total, size)
    shares = divide(share, np.array_split(starts, min(len(starts), processes())))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:total], *shares)


def over_rows(function: Callable[..., Result], *trees: object) -> Result:
    """Calls a function that treats each entry of its arrays' first axis apart from the others."""
    if _TEAM.get() == (1, 1) or is_traced(trees):
        return function(*trees)
    if (total := len(jax.tree.leaves(trees)[0])) == 1:
        return function(*trees)

    def part(rows: np.ndarray) -> Result:
        padded = np.resize(rows, len(rows) + -len(rows) % count())
        arguments = spread(jax.tree.map(lambda x: x[padded], trees))
        with unshared():
            return jax.tree.map(lambda x: np.asarray(x)[: len(rows)], function(*arguments))

    parts = divide(part, np.array_split(np.arange(total), min(total, processes())))
    return jax.tree.map(lambda *arrays: jnp.asarray(np.concatenate(arrays)), *parts)
