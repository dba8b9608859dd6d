"""Makes factorisations safe under `vmap`, in any function.

On a CPU, jaxlib splits a large batched LAPACK call over its thread pool and blocks one of the
pool's own threads to wait. As many such calls at once as there are cores never return: two ridge
fits mapped over seeds hang a two-core machine. So each call is wrapped in a primitive that JAX
transforms as it would the call itself, and that a CPU runs one matrix at a time.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from cfjax import _internals

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_LAPACK = {"cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "lu"}
_LAPACK |= {"ormqr", "qr", "schur", "svd", "triangular_solve", "tridiagonal", "tridiagonal_solve"}
_SERIAL = core.Primitive("cfjax_serial")


def serial(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """The same function, with the same derivatives, whose factorisations cannot deadlock."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        closed, shapes = jax.make_jaxpr(lambda: function(*args, **kwargs), return_shape=True)()
        outputs = core.jaxpr_as_fun(serialised(closed))()
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return call


def serialised(traced: Any) -> Any:  # noqa: ANN401
    """As `serial`, for a jaxpr. Anything else, or one with no factorisation, is left as it is."""
    jaxpr = getattr(traced, "jaxpr", traced)
    if not isinstance(jaxpr, core.Jaxpr) or not any(map(_factorises, jaxpr.eqns)):
        return traced
    if jaxpr is not traced:
        return traced.replace(jaxpr=serialised(jaxpr))
    return jaxpr.replace(eqns=[_wrap(step) if _factorises(step) else step for step in jaxpr.eqns])


def _factorises(step: core.JaxprEqn) -> bool:
    inner = (x for jaxpr in core.jaxprs_in_params(step.params) for x in jaxpr.eqns)
    return step.primitive.name in _LAPACK or any(map(_factorises, inner))


def _wrap(step: core.JaxprEqn) -> core.JaxprEqn:
    """A custom derivative is wrapped whole, since its rule may factorise too, as `det`'s does."""
    if step.primitive.name in {*_LAPACK, "custom_jvp_call"}:
        return step.replace(primitive=_SERIAL, params={"step": step})
    return step.replace(params=jax.tree.map(serialised, step.params))


def _at_once(*args: jax.Array, step: core.JaxprEqn) -> Sequence[jax.Array]:
    return _internals.apply(step, *args)


def _in_turn(*args: jax.Array, step: core.JaxprEqn) -> Sequence[jax.Array]:
    if inner := step.params.get("call_jaxpr"):
        return core.jaxpr_as_fun(serialised(inner))(*args)
    if max(x.ndim for x in args) == 2:
        return _at_once(*args, step=step)
    return jax.lax.map(lambda own: _in_turn(*own, step=step), args)


def _of_some(step: core.JaxprEqn, args: Sequence[Any], free: Sequence[int]) -> Callable:
    """The step as a function of the arguments at the places `free`."""
    return lambda *x: _at_once(
        *(dict(enumerate(args)) | dict(zip(free, x, strict=True))).values(), step=step
    )


def _vmap(args: Sequence[jax.Array], axes: Sequence[int | None], *, step: core.JaxprEqn) -> tuple:
    outputs = serial(jax.vmap(functools.partial(_at_once, step=step), tuple(axes)))(*args)
    return outputs, [0] * len(outputs)


def _jvp(args: Sequence[jax.Array], tangents: Sequence[Any], *, step: core.JaxprEqn) -> tuple:
    free = [place for place, x in enumerate(tangents) if not isinstance(x, ad.Zero)]
    points, directions = ([x[place] for place in free] for x in (args, tangents))
    return serial(jax.jvp)(_of_some(step, args, free), points, directions)


def _transpose(cotangents: Sequence[Any], *args: Any, step: core.JaxprEqn) -> list:  # noqa: ANN401
    free = [place for place, x in enumerate(args) if ad.is_undefined_primal(x)]
    pull = jax.linear_transpose(_of_some(step, args, free), *(args[place].aval for place in free))
    found = iter(serial(pull)([ad.instantiate_zeros(x) for x in cotangents]))
    return [next(found) if place in free else None for place in range(len(args))]


_SERIAL.multiple_results = True
_SERIAL.def_impl(_at_once)
_SERIAL.def_effectful_abstract_eval(lambda *_, step: ([x.aval for x in step.outvars], step.effects))
mlir.register_lowering(_SERIAL, mlir.lower_fun(_at_once))
mlir.register_lowering(_SERIAL, mlir.lower_fun(_in_turn), platform="cpu")
batching.primitive_batchers[_SERIAL] = _vmap
ad.primitive_jvps[_SERIAL], ad.primitive_transposes[_SERIAL] = _jvp, _transpose

svd = jax.jit(serial(lambda matrix: jnp.linalg.svd(matrix, full_matrices=False)))
eigh, solve = jax.jit(serial(jnp.linalg.eigh)), jax.jit(serial(jnp.linalg.solve))
slogdet = jax.jit(serial(jnp.linalg.slogdet))
