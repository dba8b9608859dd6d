"""`bounds`: how far a query's answer can move among models that fit the data alike."""

import dataclasses

import jax
import numpy as np

from cfjax._checks import check_count, check_key
from cfjax._devices import full_precision
from cfjax.inference import expectation
from cfjax.proxies import caveats, identification
from cfjax.proxies.model import Proxy
from cfjax.proxies.partial_id import couplings, linear_program
from cfjax.scm import Event, Quantity
from cfjax.scm.binding import bind
from cfjax.scm.query import as_event


@dataclasses.dataclass(frozen=True, repr=False)
class Range:
    """The least and the greatest answer that were found. The true range may be wider.

    Attributes:
        low, high: The ends.
        stderr: The larger of their standard errors, from sampling alone.
        reliable: Whether the estimates of both passed their checks, and the data have the overlap
            that they need.
        method: "linear program", "search", or "identified" if the graph leaves only one answer.
        caveats: What the range rests on.

    Examples:
        >>> from cfjax.proxies import Range
        >>> Range(0.5, 0.75, 0.0, True, "linear program", ("an inner approximation",))
        0.5 to 0.75 (linear program; an inner approximation)
    """

    low: float
    high: float
    stderr: float
    reliable: bool
    method: str
    caveats: tuple[str, ...]

    def __repr__(self) -> str:
        error = f", each ± {self.stderr:.2g}" if self.stderr else ""
        notes = [self.method, *["UNRELIABLE"] * (not self.reliable), *self.caveats]
        return f"{self.low:.4g} to {self.high:.4g}{error} ({'; '.join(notes)})"


@full_precision()
def bounds(
    key: jax.Array,
    proxy: Proxy,
    query: Quantity,
    given: Event | None = None,
    *,
    num_samples: int = 100_000,
) -> Range:
    """The range of a probability or a mean over the models with a proxy's graph and likelihood.

    It is an inner approximation: there may be such models beyond it, which the search has missed.

    Args:
        key: The random key.
        proxy: What `fit_scm` gave.
        query: One event or quantity.
        given: The evidence.
        num_samples: The draws for each end, where it is sampled.

    Returns:
        A `Range`.

    Raises:
        ValueError: If confounding leaves the query open, and its variables are not few and
            discrete. A search would then give a range that is far too narrow.

    Examples:
        The chance that x is both necessary and sufficient for y lies between ½ and ¾:

        >>> import jax, pandas as pd, cfjax
        >>> frame = pd.DataFrame({"x": [0, 1] * 100, "y": [0, 1, 0, 1, 0, 1, 1, 0] * 25})
        >>> proxy = cfjax.fit_scm(jax.random.key(0), frame, {"y": ["x"]})
        >>> y = cfjax.Var("y")
        >>> found = cfjax.bounds(jax.random.key(1), proxy, (y.do(x=1) == 1) & (y.do(x=0) == 0))
        >>> found.method, found.low < 0.6 < found.high
        ('linear program', True)

    References:
        Balke and Pearl, *Counterfactual Probabilities: Computational Methods, Bounds and
        Applications*, 1994.
    """
    if not isinstance(proxy, Proxy):
        raise TypeError("bounds takes a key and then what fit_scm gave: other SCMs have one answer")
    check_key(key)
    check_count("num_samples", num_samples, minimum=2)
    if not isinstance(query, Quantity):
        raise TypeError(f"bounds takes one event or quantity; got {query!r}")
    design, bound = proxy._design, bind(proxy, query, given if given is None else as_event(given))
    if bound.shape:
        raise ValueError(f"bounds takes one query; got a batch of shape {bound.shape}")
    notes = ("an inner approximation", *caveats.common(design, proxy._findings, [bound]))

    parts = linear_program.districts(design, bound)
    if parts and (ends := linear_program.extremes(key, proxy, bound, parts)):
        for members in (d.members for d in parts if len(design.hidden(d.members)) > 1):
            notes += (f"widened by letting every pair of {caveats.listed(members)} be confounded",)
        return Range(min(ends), max(ends), 0.0, True, "linear program", notes)

    coupled, confounded = identification.obstacles(design.graph, bound.program)
    if confounded:
        raise ValueError(
            f"hidden causes of {caveats.listed(confounded)} may leave this query open, and such a "
            "range needs a few discrete variables. Cut the columns into a few bands, and fit again"
        )
    if coupled:
        found = couplings.extremes(key, proxy, (query, given), bound, coupled, num_samples)
    else:
        found = expectation(key, proxy, query, given, num_samples=num_samples)
    overlaps = caveats.forced(design, bound).isdisjoint(proxy._findings.no_overlap)
    return Range(
        float(np.min(found.value)),
        float(np.max(found.value)),
        float(np.max(found.stderr)),
        overlaps and bool(np.all(found.reliable)),
        "search" if coupled else "identified",
        notes,
    )
