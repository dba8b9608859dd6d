"""Solves an inequality in one unknown, where its operations show that it is monotone.

That is so for any chain of affine maps and of rising functions, listed here or marked as such.
Whatever else is left to a search, which assumes nothing.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import erf, erfinv, logit

from cfjax.scm.tape import Step, Tape

Inverse = Callable[[jax.Array], jax.Array]
_SLACK = 8  # rounding errors allowed for in each function, so that no hit is cut off

# Beyond a function's range, its inverse is infinite.
_INVERSES: dict[str, Inverse] = {
    "asinh": jnp.sinh,
    "atan": lambda y: jnp.where(abs(y) < jnp.pi / 2, jnp.tan(y), y * jnp.inf),
    "cbrt": lambda y: y**3,
    "erf": lambda y: erfinv(jnp.clip(y, -1, 1)),
    "erf_inv": erf,
    "exp": lambda y: jnp.log(jnp.maximum(y, 0)),
    "expm1": lambda y: jnp.log1p(jnp.maximum(y, -1)),
    "log": jnp.exp,
    "log1p": jnp.expm1,
    "logistic": lambda y: logit(jnp.clip(y, 0, 1)),
    "sinh": jnp.arcsinh,
    "sqrt": lambda y: jnp.where(y > 0, y * y, -jnp.inf),
    "tanh": lambda y: jnp.arctanh(jnp.clip(y, -1, 1)),
}


class _Form(NamedTuple):
    """offset + slope · g, where g is the unknown, or a rising function of an inner form."""

    offset: jax.Array
    slope: jax.Array
    inner: "tuple[Inverse, _Form] | None" = None


def solve(tape: Tape) -> list[tuple[jax.Array, jax.Array] | None]:
    """For each output, the interval of the tape's one argument where it is not negative."""
    zero = jnp.zeros((), tape.inputs[0].dtype)
    outputs = tape.run(_step, [_Form(zero, zero + 1)])
    forms = (x if x is None or isinstance(x, _Form) else _Form(x, zero) for x in outputs)
    return [form and _interval(form) for form in forms]


def _step(step: Step, *inputs: Any) -> list[_Form | None]:  # noqa: ANN401
    forms = [x for x, varies in zip(inputs, step.varying, strict=True) if varies]
    if any(x is None or x.inner is not forms[0].inner for x in forms):
        return [None] * len(step.outputs)
    if step.is_linear(step.varying):

        def apply(*varied: jax.Array) -> list[jax.Array]:
            rest = iter(varied)
            return list(step.apply(*(next(rest) if isinstance(x, _Form) else x for x in inputs)))

        pairs = jax.jvp(apply, [x.offset for x in forms], [x.slope for x in forms])
        return [_Form(a, b, forms[0].inner) for a, b in zip(*pairs, strict=True)]
    (first, *_), inverse = step.outputs, _inverse(step, inputs)
    if inverse is None or first.shape or len(forms) > 1:
        return [None] * len(step.outputs)
    zero = jnp.zeros((), first.dtype)
    return [_Form(zero, zero + 1, (inverse, forms[0])), None][: len(step.outputs)]


def _inverse(step: Step, inputs: tuple[Any, ...]) -> Inverse | None:
    if step.invertible:
        return lambda y: step.apply(y, y, *inputs[2:])[1]
    if step.name == "integer_pow" and (power := step.params["y"]) > 0 and power % 2:
        return lambda y: jnp.sign(y) * abs(y) ** (1 / power)
    if step.name == "logaddexp":
        other = inputs[step.varying[0]]
        return lambda y: y + jnp.log(-jnp.expm1(jnp.minimum(other - y, 0)))
    return _INVERSES.get(step.name)


def _interval(form: _Form) -> tuple[jax.Array, jax.Array]:
    """Carries the bound inwards. A slope of 0 makes it NaN, which bounds nothing."""
    bound, sign = jnp.zeros_like(form.offset), jnp.ones_like(form.offset)
    while True:
        slack = _SLACK * jnp.finfo(bound.dtype).eps * (abs(bound) + abs(form.offset))
        bound = jnp.where(form.slope != 0, (bound - form.offset) / form.slope, jnp.nan)
        sign *= jnp.sign(form.slope)
        if form.inner is None:
            break
        inverse, inner = form.inner
        slack = jnp.where(jnp.isfinite(bound), slack / abs(form.slope), 0)
        bound = jnp.where(jnp.isnan(bound), bound, inverse(bound - sign * slack))
        form = inner
    sign = jnp.where(jnp.isnan(bound), 0, sign)
    return jnp.where(sign > 0, bound, -jnp.inf), jnp.where(sign < 0, bound, jnp.inf)
