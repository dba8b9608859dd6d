"""Converts a numpyro model to a structural causal model.

The model is traced with every site's value as an input, and its value given those as an output. A
site's equation is the part of that trace which its output needs.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from numpyro import handlers, primitives

from cfjax import _internals
from cfjax.scm.model import SCM
from cfjax.scm.sites import Mechanism, mechanism

Input = tuple[str, str]  # "value" or "noise", and a site's name
_UNTRACEABLE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def from_numpyro(model: Callable[..., object], /, *args: object, **kwargs: object) -> SCM:
    """The SCM that draws as `model(*args, **kwargs)` does, with a variable for each site.

    A numpyro model fixes the law under each intervention, but not how two worlds are linked. Each
    sample site `x` is given a noise `u_x` by its family, as docs/numpyro.md lists. That is an
    assumption, and queries across worlds rest on it.

    Args:
        model: A numpyro model, with no observed site.
        *args: Its arguments.
        **kwargs: Its keyword arguments.

    Returns:
        The structural causal model.

    Raises:
        ValueError: For a site that has no such noise, or that is observed or weighted.

    Examples:
        >>> import numpyro, numpyro.distributions as dist, cfjax
        >>> def model():
        ...     numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal())))
        >>> cfjax.from_numpyro(model).graph.edges
        (('x', 'y'),)
    """
    if _internals.numpyro_handlers():
        raise ValueError(
            "from_numpyro does not see the handlers around its call. Wrap the model in them, as "
            "in from_numpyro(handlers.substitute(model, data))"
        )

    @functools.cache
    def trace(precision: np.dtype, dtypes: tuple[tuple[Input, np.dtype], ...] = ()) -> _Trace:
        return _trace(lambda: model(*args, **kwargs), dict(dtypes))

    def equation(name: str, inputs: list[Input], *values: jax.Array) -> jax.Array:
        given, found = dict(zip(inputs, values, strict=True)), trace(jnp.result_type(float))
        if any(x.dtype != found.types[key].dtype for key, x in given.items()):
            # An intervention can put a fraction in the place of a count.
            found = trace(jnp.result_type(float), tuple((k, x.dtype) for k, x in given.items()))
        used, function = found.equations[name]
        return function(*(given[key] for key in used))[0]

    first = trace(jnp.result_type(float))
    names, noise = {("value", name): name for name in first.sites}, {}
    for name, site in first.sites.items():
        if site.noise is not None:
            label = f"u_{name}"
            while label in first.sites or label in noise:
                label += "_"
            names["noise", name], noise[label] = label, site.noise
    equations = {
        name: ([names[key] for key in inputs], functools.partial(equation, name, inputs))
        for name, (inputs, _) in first.equations.items()
    }
    return SCM(noise, equations, {n: range(x.levels) for n, x in first.sites.items() if x.levels})


class _Trace(NamedTuple):
    sites: dict[str, Mechanism]
    types: dict[Input, jax.ShapeDtypeStruct]
    equations: dict[str, tuple[list[Input], Callable[..., list[jax.Array]]]]


class _Cut(primitives.Messenger):
    """Records what each site would be, and hands the model `read` of the site in its place."""

    def __init__(self, read: Callable[[Input, Any], jax.Array]) -> None:
        super().__init__()
        self.read, self.level = read, core.get_opaque_trace_state()
        self.sites: dict[str, Mechanism] = {}
        self.results: list[jax.Array] = []
        self.last = "the start"

    def process_message(self, msg: dict[str, Any]) -> None:
        kind, name, msg["stop"] = msg["type"], msg.get("name", ""), True
        if kind == "control_flow":  # it runs, so that its sites can be refused by name
            msg["kwargs"]["rng_key"] = jax.random.key(0)
        elif kind == "prng_key":
            raise ValueError(
                f"the model draws a key after {self.last}, outside any visible sample site. Draw "
                "with numpyro.sample, outside handlers.block, and substitute each random param"
            )
        elif kind == "plate" and msg["args"][1] not in (None, msg["args"][0]):
            raise ValueError(f"the plate {name!r} is subsampled. Remove its subsample_size")
        elif kind in ("sample", "deterministic"):
            if problem := self._problem(msg):
                raise ValueError(f"the site {name!r} {problem}")
            if (value := msg["value"]) is None:
                site = mechanism(name, msg["fn"], msg["fn"].shape(msg["kwargs"]["sample_shape"]))
            else:
                site = Mechanism(None, lambda _: value)
            noise = None
            if site.noise is not None:
                draw = jax.eval_shape(site.noise.sample, jax.random.key(0))
                noise = self.read(("noise", name), draw)
            self.sites[name] = site
            self.results.append(jnp.asarray(site.apply(noise)))
            msg["value"] = self.read(("value", name), self.results[-1])
        self.last = f"the site {name!r}" if name else self.last

    def _problem(self, msg: dict[str, Any]) -> str | None:
        name, value = msg["name"], msg["value"]
        if name in self.sites:
            return "occurs twice. Give each its own name"
        if _internals.is_in_control_flow(msg) or core.get_opaque_trace_state() != self.level:
            return (
                "is inside scan, cond, vmap or jit. Use a Python loop with a name for each step, "
                "a plate, or jnp.where"
            )
        if msg["type"] == "deterministic":
            if value is None or isinstance(value, dict | tuple):
                return f"holds a {type(value).__name__}. Record each array as a site of its own"
            for x in _internals.numpyro_handlers():
                if isinstance(x, handlers.substitute) and (
                    name in x.data if x.data is not None else x.substitute_fn(msg) is not None
                ):
                    return "is deterministic, and substituting it cuts off its causes. Leave it out"
            return None
        if msg["fn"].event_shape == (0,):
            return "is a factor, which no equation expresses. Remove it, and condition with given="
        if msg["is_observed"]:
            return (
                "is observed. Leave out its data and ask with given=, or fix it as a known "
                "parameter with handlers.substitute"
            )
        if _internals.is_intervened_on(msg):
            return "is under handlers.do. Convert the plain model, and use do in the query"
        if msg["scale"] is not None:
            return "is scaled, so its density is not the law of its draws. Remove handlers.scale"
        shape = msg["fn"].shape(msg["kwargs"]["sample_shape"])
        if value is not None and np.shape(value) != shape:
            return f"has shape {shape}, but its value has shape {np.shape(value)}. Give one draw"
        return None


def _trace(run: Callable[[], object], dtypes: dict[Input, np.dtype]) -> _Trace:
    """Runs the model once to learn its sites' types, and again with an input for each."""
    types: dict[Input, jax.ShapeDtypeStruct] = {}
    sites: dict[str, Mechanism] = {}

    def cut(read: Callable[[Input, Any], jax.Array]) -> list[jax.Array]:
        with jax.ensure_compile_time_eval():  # so that only what has parents is a tracer
            handler = _Cut(read)
            with handler:
                run()
        sites.update(handler.sites)
        return handler.results

    def invent(tracer: jax.Array, key: Input, like: jax.Array) -> jax.Array:
        types[key] = jax.ShapeDtypeStruct(like.shape, dtypes.get(key, like.dtype))
        return jnp.broadcast_to(tracer, like.shape).astype(types[key].dtype)

    with contextlib.suppress(*_UNTRACEABLE):  # the second run fails too, and can name the cause
        jax.eval_shape(lambda tracer: cut(functools.partial(invent, tracer)), 0.0)
    try:
        closed = jax.make_jaxpr(lambda inputs: cut(lambda key, _: inputs[key]))(types)
    except _UNTRACEABLE as error:
        causes = [repr(key[1]) for key in types if repr(key) in str(error)]
        raise TypeError(
            f"the model needs the number in {' and '.join(causes) or 'a site'} while it is traced. "
            "Use jnp.where for `if`, jax.numpy for math and numpy, and shapes that are fixed"
        ) from error
    if not sites:
        raise ValueError("the model has no sample or deterministic site")

    keys, equations = sorted(types), {}
    jaxpr = _rewire(closed.jaxpr, keys, list(sites))
    for name in sites:
        part, used = _internals.prune(jaxpr, [name == other for other in sites])
        inputs = [key for key, needed in zip(keys, used, strict=True) if needed]
        equations[name] = inputs, core.jaxpr_as_fun(core.ClosedJaxpr(part, closed.consts))
    return _Trace(sites, types, equations)


def _rewire(jaxpr: core.Jaxpr, keys: list[Input], names: list[str]) -> core.Jaxpr:
    """Makes all that uses a recorded value a child of its site.

    Models often drop what `numpyro.deterministic` returns, and go on with what they gave it.
    """
    inputs, outputs = dict(zip(keys, jaxpr.invars, strict=True)), []
    computed = {var for step in jaxpr.eqns for var in step.outvars}
    swaps: dict[int, core.Var] = {}
    for name, var in zip(names, jaxpr.outvars, strict=True):
        outputs.append(swaps.get(id(var), var))
        if isinstance(var, core.Var) and var in computed:
            swaps.setdefault(id(var), inputs["value", name])
    steps = [x.replace(invars=[swaps.get(id(var), var) for var in x.invars]) for x in jaxpr.eqns]
    return jaxpr.replace(eqns=steps, outvars=outputs)
