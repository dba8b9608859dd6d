"""Writes a numpyro law as a function of noise that does not depend on the law's parents.

A parameter that has parents is a tracer here, and a fixed one is an array.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import Distribution
from numpyro.distributions.transforms import ComposeTransform

from cfjax._checks import is_traced
from cfjax.scm import counts

Shape = tuple[int, ...]
_LARGE_SIZE = 10_000  # here float32's betainc is off by 0.004, and the error grows in proportion


class Mechanism(NamedTuple):
    """A site's value is `apply` of a draw of `noise`, or of None if it needs no noise."""

    noise: Distribution | None
    apply: Callable[[Any], Any]
    levels: int = 0  # the number of its codes 0, 1, …, if it is a category


def unwrap(law: Any) -> Any:  # noqa: ANN401
    """The law of the elements, which `expand` and `to_event` only arrange."""
    while type(law) in (dist.Independent, dist.ExpandedDistribution):
        law = law.base_dist
    return law


def standardise(law: Any) -> tuple[Distribution | None, Callable] | None:  # noqa: ANN401
    """The noise of one element of a known family, and the map from that to the law."""
    kinds = _kinds(law := unwrap(law))
    if dist.TransformedDistribution in kinds and not law.event_shape:
        base, transform = standardise(law.base_dist), ComposeTransform(law.transforms)
        return base and (base[0], lambda u: transform(base[1](u)))
    return next((_FAMILIES[x](law) for x in kinds if x in _FAMILIES), None)


def _kinds(law: Distribution) -> list[type]:
    """A subclass that draws in its own way is another family."""
    return [x for x in type(law).__mro__ if getattr(x, "sample", None) is type(law).sample]


def mechanism(name: str, law: Any, shape: Shape) -> Mechanism:  # noqa: ANN401
    """The noise and the map for a site whose value has that shape."""
    law = unwrap(law)
    if isinstance(law, dist.MaskedDistribution):
        raise ValueError(
            f"the site {name!r} is masked, so its density is not the law of its draws. "
            "Remove the mask"
        )
    kinds = _kinds(law)
    if dist.Delta in kinds:
        if is_traced(law.log_density) or jnp.any(law.log_density != 0):
            raise ValueError(f"the site {name!r} has a log_density, which is a factor. Remove it")
        return Mechanism(None, lambda _: jnp.broadcast_to(law.v, shape))
    if dist.TransformedDistribution in kinds:
        transform = ComposeTransform(law.transforms)
        base = mechanism(name, law.base_dist, transform.inverse_shape(shape))
        return Mechanism(base.noise, lambda u: transform(base.apply(u)))

    batch, levels = shape[: len(shape) - law.event_dim], 0
    if dist.BernoulliProbs in kinds or dist.BernoulliLogits in kinds:
        levels = 2
    elif dist.CategoricalProbs in kinds or dist.CategoricalLogits in kinds:
        levels = int(law.support.upper_bound) + 1
    # Discrete noise can be enumerated, so a discrete site with no parents is its own noise.
    if (is_traced(law) or not law.is_discrete) and (found := standardise(law)):
        _check_size(name, law)
        noise, apply = found
        if noise is not None and not is_traced(noise):
            return Mechanism(noise.expand(batch), apply, levels)
    title = f"the site {name!r} has no noise: its {type(law).__name__}"
    try:  # a law need not list its parameters, so its sampler is asked what it uses
        used = jax.make_jaxpr(law.sample)(jax.random.key(0)).consts
    except NotImplementedError as error:
        raise ValueError(f"{title} cannot be sampled. Give it a proper law") from error
    if is_traced(used):
        raise ValueError(
            f"{title} has parameters that depend on other sites, and cfjax has no map for those. "
            "Make them constant, or compute the site with numpyro.deterministic from simpler ones"
        )
    return Mechanism(law.expand(batch), lambda u: u, levels)


def _check_size(name: str, law: Any) -> None:  # noqa: ANN401
    size = law.concentration if isinstance(law, dist.GammaPoisson) else 0
    if jnp.result_type(float) == jnp.float32 and not is_traced(size) and np.max(size) > _LARGE_SIZE:
        raise ValueError(
            f"the site {name!r} has a total_count or concentration above {_LARGE_SIZE:,}, where "
            "float32 cannot find its quantiles. Turn on jax_enable_x64, or use a Poisson or Normal"
        )


def _multivariate_normal(d: Any) -> tuple[Distribution, Callable]:  # noqa: ANN401
    noise = dist.Normal().expand(d.event_shape).to_event(1)
    return noise, lambda u: d.loc + jnp.einsum("...ij,...j->...i", d.scale_tril, u)


def _gumbel_max(logits: jax.Array) -> tuple[Distribution, Callable]:
    noise = dist.Gumbel().expand(jnp.shape(logits)[-1:]).to_event(1)
    return noise, lambda u: jnp.argmax(logits + u, axis=-1)


def _truncated(d: Any) -> tuple[Distribution | None, Callable]:  # noqa: ANN401
    known = not isinstance(d.base_dist, dist.StudentT)  # whose icdf has no derivative
    return dist.Uniform(1e-37, 1.0) if known else None, d.icdf  # at 0 it may be infinite


def _location_scale(kind: type) -> Callable:
    return lambda d: (kind(0.0, 1.0), lambda u: d.loc + d.scale * u)


# For each family, from a law to the noise of one element and the map.
_FAMILIES: dict[type, Callable[[Any], tuple[Any, Callable]]] = {
    **{x: _location_scale(x) for x in (dist.Normal, dist.Cauchy, dist.Laplace, dist.SoftLaplace)},
    **{x: _location_scale(x) for x in (dist.Logistic, dist.Gumbel)},
    dist.StudentT: lambda d: (dist.StudentT(d.df), lambda u: d.loc + d.scale * u),
    dist.Uniform: lambda d: (dist.Uniform(), lambda u: d.low + (d.high - d.low) * u),
    dist.HalfNormal: lambda d: (dist.HalfNormal(), lambda u: d.scale * u),
    dist.HalfCauchy: lambda d: (dist.HalfCauchy(), lambda u: d.scale * u),
    dist.Exponential: lambda d: (dist.Exponential(), lambda u: u / d.rate),
    dist.Gamma: lambda d: (dist.Gamma(d.concentration), lambda u: u / d.rate),
    dist.Weibull: lambda d: (
        dist.Exponential(),
        lambda u: d.scale * jnp.exp(jnp.log(u) / d.concentration),  # unlike **, it is inverted
    ),
    dist.MultivariateNormal: _multivariate_normal,
    dist.LowRankMultivariateNormal: _multivariate_normal,
    dist.LeftTruncatedDistribution: _truncated,
    dist.RightTruncatedDistribution: _truncated,
    dist.TwoSidedTruncatedDistribution: _truncated,
    dist.BernoulliProbs: lambda d: (dist.Uniform(), lambda u: (u < d.probs).astype(int)),
    dist.BernoulliLogits: lambda d: (dist.Logistic(), lambda u: (u < d.logits).astype(int)),
    dist.CategoricalProbs: lambda d: _gumbel_max(jnp.log(d.probs)),
    dist.CategoricalLogits: lambda d: _gumbel_max(d.logits),
    dist.OrderedLogistic: lambda d: (
        dist.Logistic(),
        lambda u: ((d.predictor + u)[..., None] > d.cutpoints).sum(axis=-1),
    ),
    dist.DiscreteUniform: lambda d: (
        dist.Uniform(),
        lambda u: jnp.minimum(d.low + (u * (d.high - d.low + 1)).astype(int), d.high),
    ),
    dist.GeometricProbs: lambda d: (
        dist.Exponential(),
        lambda u: (u / -jnp.log1p(-d.probs)).astype(int),
    ),
    dist.GeometricLogits: lambda d: (
        dist.Exponential(),
        lambda u: (u / jax.nn.softplus(d.logits)).astype(int),
    ),
    dist.Poisson: lambda d: (dist.Normal(), lambda z: counts.poisson(z, d.rate)),
    **dict.fromkeys(
        [dist.BinomialProbs, dist.BinomialLogits],
        lambda d: (dist.Normal(), lambda z: counts.binomial(z, d.total_count, d.probs)),
    ),
    dist.GammaPoisson: lambda d: (
        dist.Normal(),
        lambda z: counts.negative_binomial(z, d.concentration, d.rate),
    ),
}
