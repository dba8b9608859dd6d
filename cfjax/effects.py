"""Named causal effects.

Each is the mean of one quantity over shared noise, so its standard error takes in the covariance of
its terms. The outcome is a variable's name, or any quantity or event, such as `Var("y") > 3`.
`treated` and `control` are the treatment's two values or labels, and may be arrays for a batch.
`given` narrows the population, and `num_samples`, `method`, `proposal` and `max_seconds` go to
`cfjax.probability`.
"""

from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from cfjax._arrays import module_of
from cfjax._checks import is_traced
from cfjax._internals import untraced
from cfjax.inference import Estimate, expectation, probability
from cfjax.inference.api import Given
from cfjax.inference.engine import Method
from cfjax.inference.estimators.learned import Proposal
from cfjax.scm import SCM, Event, Quantity, Var
from cfjax.scm.query import Operand, as_event

__all__ = ["ate", "ctf_de", "ett", "nde", "nie", "pn", "pns", "ps"]

Outcome = str | Quantity
Mediators = str | Sequence[str]


class _Options(TypedDict, total=False):
    treated: Operand  # 1 by default
    control: Operand  # 0 by default
    given: Given
    num_samples: int | None
    method: Method
    proposal: Proposal | None
    max_seconds: float | None


class _Contrast:
    """The worlds that the effects are made of."""

    def __init__(self, key: jax.Array, model: SCM, treatment: str, options: _Options) -> None:
        self.key, self.model, self.treatment = key, model, _name("treatment", treatment)
        self.options: dict[str, Any] = dict(options)
        self.values = (self.options.pop("control", False), self.options.pop("treated", True))
        self.given = self.options.pop("given", None)

    def was(self, arm: int) -> Event:
        return Var(self.treatment) == self.values[arm]

    def under(
        self, arm: int, outcome: Outcome, mediators: Mediators = (), source: int = 0
    ) -> Quantity:
        """The outcome in one arm, with the mediators as they would be in the arm `source`."""
        listed = [mediators] if isinstance(mediators, str | Quantity) else mediators
        names = [_name("mediator", name) for name in listed]
        if self.treatment in names:
            raise ValueError(f"the treatment {self.treatment!r} cannot be its own mediator")
        forced = {name: self.under(source, name) for name in names}
        outcome = outcome if isinstance(outcome, Quantity) else Var(outcome)
        return outcome.do(**forced, **{self.treatment: self.values[arm]})

    def ask(self, query: Quantity, evidence: Event | None = None) -> Estimate:
        def narrow(given: Event | None) -> Event | None:
            if given is None or evidence is None:
                return evidence if given is None else given
            return evidence & given

        is_list = isinstance(self.given, list | tuple)
        given = [*map(narrow, self.given)] if is_list else narrow(self.given)
        if isinstance(query, Event):
            return probability(self.key, self.model, query, given, **self.options)
        return expectation(self.key, self.model, query, given, **self.options)


def _name(role: str, name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"give a {role} by its name, as a string; got {type(name).__name__} {name}")
    return name


def _event(model: SCM, outcome: Outcome) -> Event:
    """A name stands for the event that a binary variable is 1."""
    if not isinstance(outcome, str):
        return as_event(outcome)
    with untraced(unless=is_traced(model)):
        values = model.sample(jax.random.key(0), 1000).get(outcome, 0)
        is_binary = module_of(values).isin(values, np.arange(2)).all()
    if is_traced(is_binary):  # a comparison with NaN is flagged
        return Var(outcome) == jnp.where(is_binary, 1, jnp.nan)
    if not is_binary:
        raise ValueError(f"{outcome!r} is not 0 or 1: give an event, such as Var({outcome!r}) > 0")
    return Var(outcome) == np.True_


def ate(
    key: jax.Array, model: SCM, treatment: str, outcome: Outcome, **options: Unpack[_Options]
) -> Estimate:
    """The average treatment effect, E[Y₁ − Y₀].

    Args:
        key: The random key.
        model: The model, which is taken as true.
        treatment: The name of X.
        outcome: Y, as a variable's name, a quantity or an event.
        **options: `treated`, `control`, `given`, and those of `cfjax.probability`.

    Returns:
        The estimate.

    Examples:
        >>> import jax, numpyro.distributions as dist, cfjax
        >>> noise = {"u": dist.Bernoulli(0.5), "v": dist.Bernoulli(0.2)}
        >>> model = cfjax.SCM(noise, {"x": lambda u: u, "y": lambda x, v: x | v})
        >>> cfjax.effects.ate(jax.random.key(0), model, "x", "y")
        0.8 (exact)

    References:
        Pearl, *Causality*, 2009, section 3.2.
    """
    c = _Contrast(key, model, treatment, options)
    return c.ask(c.under(1, outcome) - c.under(0, outcome))


def ett(
    key: jax.Array, model: SCM, treatment: str, outcome: Outcome, **options: Unpack[_Options]
) -> Estimate:
    """The effect of treatment on the treated, E[Y₁ − Y₀ | X = 1].

    Args:
        key: The random key.
        model: The model, which is taken as true.
        treatment: The name of X.
        outcome: Y, as a variable's name, a quantity or an event.
        **options: `treated`, `control`, `given`, and those of `cfjax.probability`.

    Returns:
        The estimate.

    Examples:
        >>> import jax, numpyro.distributions as dist, cfjax
        >>> noise = {"u": dist.Bernoulli(0.5), "v": dist.Bernoulli(0.2)}
        >>> model = cfjax.SCM(noise, {"x": lambda u: u, "y": lambda x, v: x | v})
        >>> cfjax.effects.ett(jax.random.key(0), model, "x", "y")
        0.8 (exact)

    References:
        Pearl, *Causality*, 2009, section 8.2.
    """
    c = _Contrast(key, model, treatment, options)
    return c.ask(c.under(1, outcome) - c.under(0, outcome), c.was(1))


def nde(
    key: jax.Array,
    model: SCM,
    treatment: str,
    outcome: Outcome,
    mediators: Mediators,
    **options: Unpack[_Options],
) -> Estimate:
    """The natural direct effect, E[Y(1, M₀) − Y₀].

    Args:
        key: The random key.
        model: The model, which is taken as true.
        treatment: The name of X.
        outcome: Y, as a variable's name, a quantity or an event.
        mediators: The name of M, or several names.
        **options: `treated`, `control`, `given`, and those of `cfjax.probability`.

    Returns:
        The estimate.

    Examples:
        >>> import jax, numpyro.distributions as dist, cfjax
        >>> noise = {"u": dist.Bernoulli(0.5), "v": dist.Bernoulli(0.2)}
        >>> links = {"x": lambda u: u, "m": lambda x, v: 2 * x + v, "y": lambda x, m: x + m}
        >>> model = cfjax.SCM(noise, links)
        >>> cfjax.effects.nde(jax.random.key(0), model, "x", "y", "m")
        1 (exact)

    References:
        Pearl, *Direct and Indirect Effects*, 2001.
    """
    c = _Contrast(key, model, treatment, options)
    return c.ask(c.under(1, outcome, mediators, source=0) - c.under(0, outcome))


def nie(
    key: jax.Array,
    model: SCM,
    treatment: str,
    outcome: Outcome,
    mediators: Mediators,
    **options: Unpack[_Options],
) -> Estimate:
    """The natural indirect effect, E[Y(0, M₁) − Y₀].

    Args:
        key: The random key.
        model: The model, which is taken as true.
        treatment: The name of X.
        outcome: Y, as a variable's name, a quantity or an event.
        mediators: The name of M, or several names.
        **options: `treated`, `control`, `given`, and those of `cfjax.probability`.

    Returns:
        The estimate.

    Examples:
        >>> import jax, numpyro.distributions as dist, cfjax
        >>> noise = {"u": dist.Bernoulli(0.5), "v": dist.Bernoulli(0.2)}
        >>> links = {"x": lambda u: u, "m": lambda x, v: 2 * x + v, "y": lambda x, m: x + m}
        >>> model = cfjax.SCM(noise, links)
        >>> cfjax.effects.nie(jax.random.key(0), model, "x", "y", "m")
        2 (exact)

    References:
        Pearl, *Direct and Indirect Effects*, 2001.
    """
    c = _Contrast(key, model, treatment, options)
    return c.ask(c.under(0, outcome, mediators, source=1) - c.under(0, outcome))


def ctf_de(
    key: jax.Array,
    model: SCM,
    treatment: str,
    outcome: Outcome,
    mediators: Mediators,
    **options: Unpack[_Options],
) -> Estimate:
    """The counterfactual direct effect on the treated, E[Y(1, M₀) − Y₀ | X = 1].

    Args:
        key: The random key.
        model: The model, which is taken as true.
        treatment: The name of X.
        outcome: Y, as a variable's name, a quantity or an event.
        mediators: The name of M, or several names.
        **options: `treated`, `control`, `given`, and those of `cfjax.probability`.

    Returns:
        The estimate.

    Examples:
        >>> import jax, numpyro.distributions as dist, cfjax
        >>> noise = {"u": dist.Bernoulli(0.5), "v": dist.Bernoulli(0.2)}
        >>> links = {"x": lambda u: u, "m": lambda x, v: 2 * x + v, "y": lambda x, m: x + m}
        >>> model = cfjax.SCM(noise, links)
        >>> cfjax.effects.ctf_de(jax.random.key(0), model, "x", "y", "m")
        1 (exact)

    References:
        Zhang and Bareinboim, *Fairness in Decision-Making: The Causal Explanation Formula*, 2018.
    """
    c = _Contrast(key, model, treatment, options)
    return c.ask(c.under(1, outcome, mediators, source=0) - c.under(0, outcome), c.was(1))


def pn(
    key: jax.Array, model: SCM, treatment: str, outcome: Outcome, **options: Unpack[_Options]
) -> Estimate:
    """The probability of necessity, P(Y₀ = 0 | X = 1, Y = 1).

    Args:
        key: The random key.
        model: The model, which is taken as true.
        treatment: The name of X.
        outcome: The event Y = 1, or the name of a variable that is 0 or 1.
        **options: `treated`, `control`, `given`, and those of `cfjax.probability`.

    Returns:
        The estimate.

    Examples:
        >>> import jax, numpyro.distributions as dist, cfjax
        >>> noise = {"u": dist.Bernoulli(0.5), "v": dist.Bernoulli(0.2)}
        >>> model = cfjax.SCM(noise, {"x": lambda u: u, "y": lambda x, v: x | v})
        >>> cfjax.effects.pn(jax.random.key(0), model, "x", "y")
        0.8 (exact)

    References:
        Tian and Pearl, *Probabilities of Causation: Bounds and Identification*, 2000.
    """
    c, y = _Contrast(key, model, treatment, options), _event(model, outcome)
    return c.ask(~c.under(0, y), c.was(1) & y)


def ps(
    key: jax.Array, model: SCM, treatment: str, outcome: Outcome, **options: Unpack[_Options]
) -> Estimate:
    """The probability of sufficiency, P(Y₁ = 1 | X = 0, Y = 0).

    Args:
        key: The random key.
        model: The model, which is taken as true.
        treatment: The name of X.
        outcome: The event Y = 1, or the name of a variable that is 0 or 1.
        **options: `treated`, `control`, `given`, and those of `cfjax.probability`.

    Returns:
        The estimate.

    Examples:
        >>> import jax, numpyro.distributions as dist, cfjax
        >>> noise = {"u": dist.Bernoulli(0.5), "v": dist.Bernoulli(0.2)}
        >>> model = cfjax.SCM(noise, {"x": lambda u: u, "y": lambda x, v: x | v})
        >>> cfjax.effects.ps(jax.random.key(0), model, "x", "y")
        1 (exact)

    References:
        Tian and Pearl, *Probabilities of Causation: Bounds and Identification*, 2000.
    """
    c, y = _Contrast(key, model, treatment, options), _event(model, outcome)
    return c.ask(c.under(1, y), c.was(0) & ~y)


def pns(
    key: jax.Array, model: SCM, treatment: str, outcome: Outcome, **options: Unpack[_Options]
) -> Estimate:
    """The probability of necessity and sufficiency, P(Y₁ = 1, Y₀ = 0).

    Args:
        key: The random key.
        model: The model, which is taken as true.
        treatment: The name of X.
        outcome: The event Y = 1, or the name of a variable that is 0 or 1.
        **options: `treated`, `control`, `given`, and those of `cfjax.probability`.

    Returns:
        The estimate.

    Examples:
        >>> import jax, numpyro.distributions as dist, cfjax
        >>> noise = {"u": dist.Bernoulli(0.5), "v": dist.Bernoulli(0.2)}
        >>> model = cfjax.SCM(noise, {"x": lambda u: u, "y": lambda x, v: x | v})
        >>> cfjax.effects.pns(jax.random.key(0), model, "x", "y")
        0.8 (exact)

    References:
        Tian and Pearl, *Probabilities of Causation: Bounds and Identification*, 2000.
    """
    c, y = _Contrast(key, model, treatment, options), _event(model, outcome)
    return c.ask(as_event(c.under(1, y)) & ~c.under(0, y))
