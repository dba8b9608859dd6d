"""Every call that JAX, XLA or numpyro may change without notice. Each has a test of its own."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax._src import distributed
from jax.extend import core
from jax.interpreters import partial_eval

# Compiles three times as fast, and runs a third as fast: for code that runs on little data.
QUICK = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
# For code full of tiny sums. JAX 0.10 hands even those to a threaded library, at twice the time.
SMALL_SUMS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
_PATIENCE_MS = 2**31 - 1  # 24 days


def untraced(unless: bool = False) -> contextlib.AbstractContextManager:
    """Within this block, JAX computes at once, even under `jit`. No tracer may be used in it."""
    return contextlib.nullcontext() if unless else core.take_current_trace()


with untraced():
    _UNTRACED = core.get_opaque_trace_state()


def is_tracing() -> bool:
    """Whether this runs under any transformation."""
    return core.get_opaque_trace_state() != _UNTRACED


def compiler_options(options: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """The options, where XLA knows them. A `jit` inside another takes none."""
    known = jax.__version_info__ < (0, 11) and jax.default_backend() == "cpu"
    return dict(options) if options and known and not is_tracing() else None


def apply(step: core.JaxprEqn, *inputs: jax.Array) -> Sequence[jax.Array]:
    """What a primitive of a traced function gives."""
    outputs = step.primitive.bind(*inputs, **step.primitive.get_bind_params(step.params))
    return outputs if step.primitive.multiple_results else [outputs]


def function_name(jaxpr: core.Jaxpr) -> str:
    """The name of the function that was traced."""
    return jaxpr.debug_info.func_name


def prune(jaxpr: core.Jaxpr, wanted: Sequence[bool]) -> tuple[core.Jaxpr, list[bool]]:
    """The part that some outputs need, and which inputs it takes."""
    return partial_eval.dce_jaxpr(jaxpr, wanted)


def wait_for_all_processes() -> None:
    """Meets the others at the coordinator, whose heartbeats end the wait if one has died."""
    if client := distributed.global_state.client:  # a TPU slice can do without one
        client.wait_at_barrier("cfjax", _PATIENCE_MS)


def numpyro_handlers() -> Sequence[Callable]:
    """The effect handlers that are active."""
    from numpyro import primitives  # slow to import, and a table's audit does without

    return primitives._PYRO_STACK


def is_in_control_flow(site: Mapping[str, Any]) -> bool:
    """Whether a numpyro site comes from numpyro's `scan` or `cond`."""
    return bool(site.get("_control_flow_done"))


def is_intervened_on(site: Mapping[str, Any]) -> bool:
    """Whether `handlers.do` has set a numpyro site."""
    return "_intervener_id" in site
