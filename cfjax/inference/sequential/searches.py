"""Finds the values of a noise at which conditions hold, for one unit.

Each function takes a chain's form, whose outputs are the two sides of each comparison in turn.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cfjax.inference.host import chains
from cfjax.inference.host.chains import Form
from cfjax.inference.truncation import univariate
from cfjax.scm.program import operate


class Test(NamedTuple):
    """A comparison that is monotone in one element of the noise."""

    place: int
    element: int
    op: str
    discrete: bool
    exact: bool


class How(NamedTuple):
    """Some tests; which of the chain's other inputs are smooth; and its gate, if a count."""

    tests: tuple[Test, ...]
    smooth: tuple[bool, ...]
    gates: tuple[int, ...] | None
    resolution: float


class Found(NamedTuple):
    """For each element, an interval that lacks its end; or where the slope is not 0, a root."""

    low: jax.Array
    high: jax.Array
    root: jax.Array
    slope: jax.Array
    failed: jax.Array


def sides(form: Form, _: None, inputs: tuple) -> list[jax.Array]:
    """Those of each comparison."""
    return form(*inputs)


def _margins(form: Form, *inputs: jax.Array) -> jax.Array:
    values = [x.astype(float) for x in form(*inputs)]
    return jnp.stack(values[1::2]) - jnp.stack(values[::2])


def linear(form: Form, _: None, inputs: tuple) -> tuple[jax.Array, jax.Array]:
    """The margins, and their derivatives by the noise."""
    margins = functools.partial(_margins, form)
    return margins(*inputs), jax.jacfwd(margins)(*inputs).reshape(-1, inputs[0].size)


def root(form: Form, how: tuple, inputs: tuple, *table: jax.Array) -> tuple:
    """Draws among the roots of one margin. The first input is a standard normal."""
    (family, smooth), (z, *others) = how, inputs
    law = family(*(x[0] for x in table))
    start = law.from_normal(z)
    found = univariate.solve([law], z, start[None], lambda u: [*_margins(form, u[0], *others)])
    return found._replace(piece=()), _is_lost(form, smooth, (start, *others)).any()


def _is_lost(form: Form, smooth: Sequence[bool], inputs: tuple) -> jax.Array:
    """Whether other noise moves a margin where the pivot does not. No root would find that part."""
    places = [0, *(place for place, flag in enumerate(smooth, 1) if flag)]

    def margins(*moved: jax.Array) -> jax.Array:
        new = dict(zip(places, moved, strict=True))
        return _margins(form, *(new.get(place, x) for place, x in enumerate(inputs)))

    values, rng = [inputs[place] for place in places], np.random.default_rng(0)
    ways = [jnp.asarray(1 + rng.random(x.shape), x.dtype) for x in values]
    _, along = jax.linearize(margins, *values)
    own = along(ways[0], *map(jnp.zeros_like, ways[1:]))
    return (own == 0) & (along(jnp.zeros_like(ways[0]), *ways[1:]) != 0)


def interval(form: Form, how: How, inputs: tuple, least: jax.Array, most: jax.Array) -> Found:
    """The first input is a draw from the prior. If the gate is a count, its edges are the ends."""
    noise, *others = inputs
    least, most = (jnp.broadcast_to(x, noise.shape).astype(noise.dtype) for x in (least, most))
    if how.gates:
        ((step, (z, zero, *settings)),) = form.opened(inputs, how.gates)[1]
        top = step.apply(z, zero, *settings)[2] + 1
        *ends, failed = _ends(lambda k: form.opened(inputs, how.gates, k)[0], how, zero, top)  # type: ignore[arg-type]
        edges = jax.vmap(lambda k: step.apply(z, k - 1, *settings)[1])(jnp.stack(ends))
        low, high = jnp.where(jnp.stack(ends) < top, edges, jnp.inf)
        return Found(low, high, low, jnp.zeros_like(low), failed | jnp.isnan(edges).any())
    low, high, failed = _ends(lambda u: form(u, *others), how, least, most)
    failed |= (form.nans((least, *others)) | form.nans((chains.before(most), *others))).any()
    if not (exact := {x.element: x.place for x in reversed(how.tests) if x.exact}):
        return Found(low, high, low, jnp.zeros(low.shape), failed)

    point = jnp.where(low < high, low / 2 + chains.before(high) / 2, low)
    margins, slopes = jax.jvp(lambda u: _margins(form, u, *others), [point], [jnp.ones_like(point)])
    elements, places = np.array([*exact]), np.array([*exact.values()])
    # A jump also ends a search, but its slope does not explain what is left of the margin.
    reach = 1e-3 * jnp.minimum((most - least) / 74, abs(point) + 1).ravel()[elements]
    inside = ((least < low) & (low < most)).ravel()[elements]
    inside |= (low < high).ravel()[elements] & ((high - low).ravel()[elements] < reach)  # a bound
    near = (abs(margins[places]) <= abs(slopes[places]) * reach) | (low < high).ravel()[elements]
    slope = jnp.zeros(noise.size).at[elements].set(jnp.where(inside & near, slopes[places], 0))
    failed |= _is_lost(form, how.smooth, inputs)[places].any() | jnp.isnan(slope).any()
    return Found(low, high, point, slope.reshape(noise.shape), failed)


def _ends(
    outputs: Callable[[jax.Array], list[jax.Array]], how: How, least: jax.Array, most: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Bisects for one test of each element at once. An equality leaves no room for the others."""
    by_element = defaultdict[int, list[Test]](list)
    for test in sorted(how.tests, key=lambda x: not x.exact):
        if not any(x.exact for x in by_element[test.element]):
            by_element[test.element].append(test)
    low, high, failed = least, most, jnp.array(False)
    for rank in range(max(map(len, by_element.values()))):
        tests = [x[rank] for x in by_element.values() if rank < len(x)]
        states = functools.partial(_states, outputs, tests, how.resolution)
        start, end = states(least), states(chains.before(most))
        turns = functools.partial(_turns, states, start, end)
        cuts = chains.first(turns, jnp.stack([least, least]), jnp.stack([most, most]))
        low = jnp.maximum(low, jnp.where(start == 0, least, cuts[0]))
        high = jnp.minimum(high, jnp.where(end == 0, most, cuts[1]))
        failed |= jnp.isnan(start + end).any()
    return low, high, failed


def _turns(states: Callable, start: jax.Array, end: jax.Array, points: jax.Array) -> jax.Array:
    found = jax.vmap(states)(points)
    return jnp.stack([found[0] != start, found[1] == end])


def _states(outputs: Callable, tests: list[Test], resolution: float, u: jax.Array) -> jax.Array:
    """For each element: 0 if its test holds, and otherwise the sign of the margin."""
    values, found = outputs(u), [jnp.zeros(())] * u.size
    for place, element, op, discrete, _ in tests:
        a, b = values[2 * place : 2 * place + 2]
        sign = jnp.where(jnp.isnan(a) | jnp.isnan(b), jnp.nan, jnp.where(a < b, 1, -1))
        found[element] = jnp.where(operate(op, discrete, a, b, resolution=resolution), 0, sign)
    return jnp.stack(found).reshape(u.shape)
