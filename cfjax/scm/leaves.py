"""The numbers of a model, as the leaves of its pytree: its params, and its noises' parameters."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution

from cfjax._checks import is_traced
from cfjax.scm.structure import as_leaf


def is_pytree(law: Distribution) -> bool:
    """Whether it draws the same with its parameters traced. A subclass need not list them all."""
    nested = any(isinstance(x, Distribution | list) for x in vars(law).values())
    if type(law).__module__.startswith("numpyro.") and not nested:
        return True
    try:
        jax.eval_shape(lambda x: x.log_prob(x.sample(jax.random.key(0))), law)
    except (AttributeError, TypeError, NotImplementedError):
        return False
    return vars(law).keys() <= vars(jax.tree.map(lambda x: x, law)).keys()


def as_law(law: Distribution) -> Distribution:
    """With arrays for its parameters."""
    return jax.tree.map(lambda x: as_leaf(x, real=not law.is_discrete), law)


def as_parameter(name: str, value: Any, like: Any = None) -> Any:  # noqa: ANN401
    """Checks a parameter, against the types `like` if given. A list of numbers is an array."""
    if isinstance(value, list) and not any(map(np.ndim, jax.tree.leaves(value))):
        value = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    if like is None:
        value = jax.tree.map(as_leaf, value)
    else:
        expected, found = (jax.tree.map(np.shape, x) for x in (like, value))
        if expected != found:
            raise ValueError(f"the parameter {name!r} has shape {expected}; got shape {found}")
        value = jax.tree.map(lambda x, old: as_leaf(x, old.dtype.kind == "f"), value, like)
        for x, old in zip(jax.tree.leaves(value), jax.tree.leaves(like), strict=True):
            if x.dtype.kind != old.dtype.kind:
                raise ValueError(
                    f"the parameter {name!r} holds {old.dtype}; got {x.dtype}. For any number, "
                    "give it as a float in SCM(params=)"
                )
    if not is_traced(value) and any(np.isnan(x).any() for x in jax.tree.leaves(value)):
        raise ValueError(f"the parameter {name!r} is NaN")
    return value
