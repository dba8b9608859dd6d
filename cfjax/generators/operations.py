"""Pure functions that fit and run any generator over arrays of rows."""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from cfjax import _compilation, _linalg
from cfjax._checks import check_bits, check_finite, check_groups, check_key, is_traced
from cfjax._devices import full_precision
from cfjax.generators.base import Generator
from cfjax.generators.vae import VAE, check_networks
from cfjax.nn.training import Params, train
from cfjax.tables import Layout

# Keeps uniform noise off 0 and 1, where its quantiles are infinite.
MARGIN = 1e-5


class Counterfactuals(NamedTuple):
    """Rows, with what a generator says that each would have been in every group.

    Attributes:
        x: The rows, of shape (rows, size).
        a: Their groups, of shape (rows,).
        features: What the generator inferred of each individual, averaged over the draws.
        worlds: Of shape (rows, draws, groups, size). A row's own group holds the row itself.

    Examples:
        >>> import jax, numpy as np
        >>> from cfjax import generators, tables
        >>> key, x, a = jax.random.key(0), np.array([[0.0], [1], [2], [3]]), np.array([0, 0, 1, 1])
        >>> shift = generators.Shift(tables.Layout.continuous(1))
        >>> params = generators.fit(key, shift, x, a)
        >>> rows = generators.counterfactuals(key, shift, params, x, a)
        >>> rows.worlds.shape
        (4, 1, 2, 1)
    """

    x: jax.Array
    a: jax.Array
    features: jax.Array
    worlds: jax.Array


def fit(
    key: jax.Array,
    generator: Generator,
    x: ArrayLike,
    a: ArrayLike,
    *,
    validation: tuple[ArrayLike, ArrayLike] | None = None,
    progress: str | None = None,
) -> Params:
    """Fits a generator by minimising its loss.

    Args:
        key: One key, or a vector of them to fit that many generators at once. Every array then
            has a leading axis of the same length.
        generator: What to fit.
        x: The rows, of shape (rows, `generator.layout.size`).
        a: The index of each row's group.
        validation: Rows and groups that choose the checkpoint. By default a fifth of `x` is set
            aside for that.
        progress: The label of a progress bar.

    Returns:
        The parameters, which the other functions take.

    Raises:
        DivergenceError: If training diverges. Under `jit` or `vmap` the parameters are NaN instead.

    Examples:
        >>> import jax, numpy as np
        >>> from cfjax import generators, tables
        >>> key, x, a = jax.random.key(0), np.array([[0.0], [1], [2], [3]]), np.array([0, 0, 1, 1])
        >>> shift = generators.Shift(tables.Layout.continuous(1))
        >>> params = generators.fit(key, shift, x, a)
        >>> params["params"]["means"].tolist()
        [[0.5], [2.5]]
    """
    check_key(key)
    if isinstance(generator, VAE):
        check_networks(generator)
    x, a = _checked(generator, x, a, key.shape)
    if generator.training is not None and not is_traced(x):
        # Your own encoder may read an image, whose corners hardly vary.
        is_own = isinstance(getattr(generator, "encoder", None), nn.Module)
        _check_scales(generator.layout, np.asarray(x), together=is_own)
    if not is_traced(a):
        counts = np.sum(np.asarray(a)[..., None] == np.arange(generator.num_groups), axis=-2)
        if counts.min() < 2:
            group = np.argmin(counts) % generator.num_groups
            raise ValueError(f"group {group} has {counts.min()} rows; fitting needs at least 2")
    held_out = None if validation is None else _checked(generator, *validation, key.shape)
    return train(key, generator, generator.training, (x, a), held_out, progress=progress)


def abduct(
    key: jax.Array, generator: Generator, params: Params, x: ArrayLike, a: ArrayLike
) -> jax.Array:
    """One code for each row, drawn independently if the row does not determine it.

    Args:
        key: Fixes the draws.
        generator: A generator.
        params: Its fitted parameters.
        x: The rows.
        a: Their groups.

    Returns:
        The codes, with a row for each of `x`.

    Examples:
        >>> import jax, numpy as np
        >>> from cfjax import generators, tables
        >>> key, x, a = jax.random.key(0), np.array([[0.0], [1], [2], [3]]), np.array([0, 0, 1, 1])
        >>> shift = generators.Shift(tables.Layout.continuous(1))
        >>> params = generators.fit(key, shift, x, a)
        >>> generators.abduct(key, shift, params, x, a)[:, 0].tolist()
        [-0.5, 0.5, -0.5, 0.5]
    """
    x, a = _checked(generator, x, a)
    noise = uniform_noise(key, (len(x), generator.noise_size))
    return _each_row(generator, "abduct", params, x, a, noise)


def generate(generator: Generator, params: Params, codes: ArrayLike, a: ArrayLike) -> jax.Array:
    """The row that each code gives in a group.

    Args:
        generator: A generator.
        params: Its fitted parameters.
        codes: What `abduct` gave.
        a: One group for all the codes, or one for each.

    Returns:
        The rows, of shape (rows, `generator.layout.size`).

    Examples:
        >>> import jax, numpy as np
        >>> from cfjax import generators, tables
        >>> key, x, a = jax.random.key(0), np.array([[0.0], [1], [2], [3]]), np.array([0, 0, 1, 1])
        >>> shift = generators.Shift(tables.Layout.continuous(1))
        >>> params = generators.fit(key, shift, x, a)
        >>> codes = generators.abduct(key, shift, params, x, a)
        >>> generators.generate(shift, params, codes, 1)[:, 0].tolist()
        [2.0, 3.0, 2.0, 3.0]
    """
    codes, a = jnp.asarray(codes), jnp.asarray(a)
    check_groups(a, generator.num_groups)
    if codes.ndim != 2 or a.shape not in ((), codes.shape[:1]):
        raise ValueError(
            "expected codes of shape (rows, size) and a of shape () or (rows,); "
            f"got {codes.shape} and {a.shape}"
        )
    return _each_row(generator, "generate", params, codes, jnp.broadcast_to(a, len(codes)))


def counterfactuals(
    key: jax.Array,
    generator: Generator,
    params: Params,
    x: ArrayLike,
    a: ArrayLike,
    *,
    draws: int | None = 64,
) -> Counterfactuals:
    """What each row would have been in every group.

    Args:
        key: Fixes the draws.
        generator: A generator.
        params: Its fitted parameters.
        x: The rows.
        a: Their groups.
        draws: How many codes to draw for a row that does not determine its code. All rows use
            the same stratified draws, so a row's result depends on that row alone. Their error
            is then common to the rows, and only more draws reduce it. None takes one independent
            draw for each row, as the papers do, which suits a mean over many rows.

    Returns:
        The rows as `Counterfactuals`. There is one draw if a row determines its code.

    Examples:
        >>> import jax, numpy as np
        >>> from cfjax import generators, tables
        >>> key, x, a = jax.random.key(0), np.array([[0.0], [1], [2], [3]]), np.array([0, 0, 1, 1])
        >>> shift = generators.Shift(tables.Layout.continuous(1))
        >>> params = generators.fit(key, shift, x, a)
        >>> generators.counterfactuals(key, shift, params, x, a).worlds[0, 0].tolist()
        [[0.0], [2.0]]
    """
    x, a = _checked(generator, x, a)
    if draws is not None and draws < 1:
        raise ValueError(f"draws must be positive, or None; got {draws}")
    rows = _counterfactuals(generator, draws, key, params, x, a)
    check_finite("the generator's output", rows.worlds)
    return rows


@functools.partial(_compilation.jit, static=2)
def _counterfactuals(
    generator: Generator,
    draws: int | None,
    key: jax.Array,
    params: Params,
    x: jax.Array,
    a: jax.Array,
) -> Counterfactuals:
    call, size = functools.partial(_call, generator, params), generator.noise_size

    def imagine(x: jax.Array, a: jax.Array, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        code = call("abduct", x, a, noise)
        rows = jax.vmap(lambda group: call("generate", code, group))
        return call("features", code), rows(jnp.arange(generator.num_groups))

    if draws is None or not size:
        noise, axis = uniform_noise(key, (1, len(x), size)), 0
    else:
        noise, axis = _stratified_noise(key, draws, size), None
    # One draw at a time, to bound the memory of the networks' hidden layers.
    features, worlds = jax.lax.map(lambda u: jax.vmap(imagine, (0, 0, axis))(x, a, u), noise)
    return assemble(x, a, features.mean(axis=0), worlds.swapaxes(0, 1))


def assemble(x: jax.Array, a: jax.Array, features: jax.Array, worlds: jax.Array) -> Counterfactuals:
    """Makes `Counterfactuals` in which each row stands, exactly, for its own group."""
    own = a[:, None, None, None] == jnp.arange(worlds.shape[2])[:, None]
    return Counterfactuals(x, a, features, jnp.where(own, x[:, None, None], worlds))


def uniform_noise(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Uniform numbers strictly between 0 and 1."""
    return jax.random.uniform(key, shape, minval=MARGIN, maxval=1 - MARGIN)


def _stratified_noise(key: jax.Array, draws: int, size: int) -> jax.Array:
    """A Latin hypercube: each coordinate visits the middle of each of `draws` strata once."""
    middles = jnp.broadcast_to((jnp.arange(draws)[:, None] + 0.5) / draws, (draws, size))
    return jax.random.permutation(key, middles, independent=True)


@functools.partial(_compilation.jit, static=2)
def _each_row(generator: Generator, method: str, params: Params, *rows: jax.Array) -> jax.Array:
    return jax.vmap(functools.partial(_call, generator, params, method))(*rows)


@full_precision()
@_linalg.serial
def _call(generator: Generator, params: Params, method: str, *args: jax.Array) -> jax.Array:
    return jnp.asarray(generator.apply(params, *args, method=method))


def _checked(
    generator: Generator, x: ArrayLike, a: ArrayLike, seeds: tuple[int, ...] = ()
) -> tuple[jax.Array, jax.Array]:
    x, a, layout = jnp.asarray(x, float), jnp.asarray(a), generator.layout
    if a.ndim == 0 or a.shape[:-1] != seeds or x.shape != (*a.shape, layout.size):
        rows = ", ".join([*map(str, seeds), "rows"])
        raise ValueError(
            f"expected x of shape ({rows}, {layout.size}) and a of shape ({rows}); "
            f"got {x.shape} and {a.shape}"
        )
    check_groups(a, generator.num_groups)
    if not is_traced(x):
        for column, span in zip(layout.columns, layout.slices, strict=True):
            values = np.asarray(x)[..., span]
            check_finite(f"column {column.name!r}", values)
            if column.kind != "continuous":
                check_bits(f"column {column.name!r} is {column.kind}, so it", values)
            if column.kind == "categorical" and np.any(values.sum(axis=-1) != 1):
                raise ValueError(f"column {column.name!r} must have exactly one 1 in each row")
    return x, a


def _check_scales(layout: Layout, x: np.ndarray, *, together: bool) -> None:
    """Far from unit scale, a network learns nothing and still ends with a finite loss."""
    each = zip(layout.columns, layout.slices, strict=True)
    spans = {f"column {c.name!r}": np.r_[span] for c, span in each if c.kind == "continuous"}
    for name, span in (
        {"x": np.hstack([*spans.values()])} if together and spans else spans
    ).items():
        mean, spread = x[..., span].mean(dtype=float), x[..., span].std(dtype=float)
        if np.hypot(mean, spread) > 10 or 1e-12 < spread < 0.05:
            raise ValueError(
                f"{name} has mean {mean:.3g} and standard deviation {spread:.3g}; "
                "standardise it before fitting"
            )
