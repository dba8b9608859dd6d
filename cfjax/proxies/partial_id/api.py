"""`bounds`: how far a query's answer can move among models that fit the data alike."""

import dataclasses
from collections.abc import Mapping

import jax
import numpy as np

from cfjax._checks import check_count, check_key, is_traced
from cfjax._devices import full_precision
from cfjax.inference import expectation
from cfjax.inference.statistics import reasons
from cfjax.inference.statistics.estimate import Z95
from cfjax.proxies import caveats, identification
from cfjax.proxies.data import Data, generator
from cfjax.proxies.fitting import tables
from cfjax.proxies.fitting.findings import Fit
from cfjax.proxies.linear_programs import question, responses
from cfjax.proxies.linear_programs.polytope import Extremes
from cfjax.proxies.linear_programs.question import Experiments, Question
from cfjax.proxies.model import Proxy
from cfjax.proxies.partial_id import couplings, frechet
from cfjax.proxies.variables import nearest
from cfjax.scm import Event, Quantity
from cfjax.scm.binding import Binder
from cfjax.scm.query import as_event

_CONFLICT = 3.3  # standard errors
_STAND_INS = 1_000_000  # draws


@dataclasses.dataclass(frozen=True, repr=False)
class Range:
    """The least and the greatest answer that the data allow. The truth lies between them.

    Attributes:
        low, high: The ends, if the rows had exactly the population's law.
        interval: The same, widened by their sampling error. It holds the truth 95% of the time.
        inner: The ends that some models were seen to reach, if any were. Where they are `low` and
            `high`, the range is sharp.
        stderr: The larger of the ends' standard errors.
        reliable: Whether the data agree with the graph and the assumption, and have the rows that
            the range needs.
        method: "linear program" if it is sharp, "outer", or "identified" if the graph leaves one
            answer.
        caveats: What the range rests on.

    Examples:
        >>> from cfjax.proxies import Range
        >>> Range(0.5, 0.75, (0.4, 0.8), (0.5, 0.75), 0.05, True, "linear program", ())
        0.5 to 0.75 (linear program; 95% interval 0.4 to 0.8)
    """

    low: float
    high: float
    interval: tuple[float, float]
    inner: tuple[float, float] | None
    stderr: float
    reliable: bool
    method: str
    caveats: tuple[str, ...]

    def __repr__(self) -> str:
        notes = [self.method, "95% interval {:.4g} to {:.4g}".format(*self.interval)]
        if self.method == "outer" and self.inner:
            notes.append("models reach {:.4g} to {:.4g}".format(*self.inner))
        notes += [*["UNRELIABLE"] * (not self.reliable), *self.caveats]
        return f"{self.low:.4g} to {self.high:.4g} ({'; '.join(notes)})"


@full_precision()
def bounds(
    key: jax.Array,
    proxy: Proxy,
    query: Quantity,
    given: Event | None = None,
    *,
    assume: Event | None = None,
    experiments: Experiments | None = None,
    num_samples: int = 100_000,
) -> Range:
    """The range of a probability or a mean over the models that have a proxy's graph and data.

    For a few discrete variables it rests on the table's own counts, and is sharp wherever the
    problem is a linear program. Otherwise it may be wider than it need be, but never narrower.

    Args:
        key: The random key.
        proxy: What `fit_scm` gave.
        query: One event or quantity.
        given: The evidence.
        assume: An event that holds for every unit. Monotonicity is `y.do(x=1) >= y.do(x=0)`.
        experiments: Randomised trials in the same population, each under the name of the column
            that was randomised, or a tuple of such names. They need a few discrete variables.
        num_samples: The draws for whatever is sampled.

    Returns:
        A `Range`.

    Examples:
        The chance that x is both necessary and sufficient for y lies between ½ and ¾. It is ½ if x
        never prevents y:

        >>> import jax, pandas as pd, cfjax
        >>> frame = pd.DataFrame({"x": [0, 1] * 100, "y": [0, 1, 0, 1, 0, 1, 1, 0] * 25})
        >>> proxy, y = cfjax.fit_scm(key := jax.random.key(0), frame, "x -> y"), cfjax.Var("y")
        >>> found = cfjax.bounds(key, proxy, both := (y.do(x=1) == 1) & (y.do(x=0) == 0))
        >>> found.method, round(found.low, 3), round(found.high, 3)
        ('linear program', 0.5, 0.75)
        >>> round(cfjax.bounds(key, proxy, both, assume=y.do(x=1) >= y.do(x=0)).high, 3)
        0.5

    References:
        Balke and Pearl, *Bounds on Treatment Effects from Studies with Imperfect Compliance*, 1997.

        Tian and Pearl, *Probabilities of Causation: Bounds and Identification*, 2000.
    """
    if not isinstance(proxy, Proxy):
        raise TypeError("bounds takes a key and then what fit_scm gave: other SCMs have one answer")
    check_key(key)
    check_count("num_samples", num_samples, minimum=2)
    asked = _ask(proxy, query, given, assume, experiments or {})
    if is_traced(key, proxy, asked.query.constants):
        raise ValueError("bounds runs outside jit, vmap and grad")
    fit, bound = proxy._fit, asked.query
    rng = generator(key)
    blocks, notes = identification.obstacles(fit.design.graph, bound), caveats.common(fit, [bound])
    problem = responses.Problem.of(fit if fit.errors else _with_tallies(key, proxy), asked, rng)
    found, doubt = problem and problem.solve(), caveats.doubt(fit, bound)
    # The graph's formula for an answer may divide by a cell that has no rows.
    is_counted = problem and found and (found.is_sharp or problem.has_empty_cells)
    if not (any(blocks) or asked.arms or is_counted):
        if assume is not None:  # it cannot move the answer, but the data may deny it
            found = found or frechet.extremes(key, proxy, asked, num_samples)
        point = expectation(key, proxy, query, given, num_samples=num_samples)
        ends, error = (float(point.value),) * 2, float(point.stderr)
        found = Extremes(
            np.array(ends), np.array([error, error]), ends, found.conflict if found else 0
        )
        return _range(found, query, "identified", bool(point.reliable), notes)
    if found:  # cells that have no rows are left free, so nothing is extrapolated
        doubt = doubt * (doubt != reasons.EXTRAPOLATED or bool(fit.findings.scarce))
        notes = tuple(
            x for x in notes if x not in caveats.without_overlap(fit.findings, proxy.variables)
        )
    elif asked.arms:
        raise ValueError(
            "experiments need a query whose variables and their causes are few and discrete"
        )
    else:
        found = frechet.extremes(key, proxy, asked, num_samples)
    if not (found.inner or assume is not None or asked.arms):
        if blocks.coupled and not (problem or blocks.confounded):
            reached = couplings.extremes(
                key, proxy, (query, given), bound, blocks.coupled, num_samples
            )
        else:  # the proxy is one such model
            options = {"num_samples": num_samples, "method": "rejection" if problem else "auto"}
            reached = expectation(key, proxy.bare(), [query], given, **options)  # type: ignore[arg-type]
        if np.all(reached.reliable):
            found = found._replace(inner=tuple(np.sort(reached.value)[[0, -1]].clip(*found.ends)))
    return _range(found, query, "linear program" if found.is_sharp else "outer", not doubt, notes)


def _ask(
    proxy: Proxy,
    query: Quantity,
    given: Event | None,
    assume: Event | None,
    experiments: Experiments,
) -> Question:
    if not isinstance(query, Quantity):
        raise TypeError(f"bounds takes one event or quantity; got {query!r}")
    if not isinstance(experiments, Mapping):
        raise TypeError(
            "experiments must be a dict from the randomised column to its trial's table"
        )
    binder = Binder(proxy.bare())
    evidence = binder.join("&", [] if given is None else [binder.node(as_event(given))])
    target = binder.node(query)
    assumed = None if assume is None else binder.node(as_event(assume))
    arms = question.arms(binder, proxy._design, experiments)
    frechet.add_factual(binder, proxy._design)
    if (bound := binder.bound(target, evidence, isinstance(query, Event))).shape:
        raise ValueError(f"bounds takes one query; got a batch of shape {bound.shape}")
    return Question(bound, assumed, arms)


def _with_tallies(key: jax.Array, proxy: Proxy) -> Fit:
    """A file of format 1 kept no counts, so its own draws stand in for them."""
    design, rows = proxy._design, proxy._findings.rows
    drawn, numbers = proxy.sample(key, _STAND_INS), {}
    for v in (v for v in design.variables if v.numbers is not None):
        distinct, which = np.unique(drawn[v.name], return_inverse=True)
        numbers[v.name] = v.numbers[nearest(distinct, v.values)[which]]  # type: ignore[index, arg-type]
    data = Data(numbers, *np.full((2, _STAND_INS), rows / _STAND_INS))
    return proxy._fit._replace(tallies=tables.tallies(design, lambda _: [data]))


def _range(found: Extremes, query: Quantity, method: str, reliable: bool, notes: tuple) -> Range:
    if found.conflict > _CONFLICT:
        reliable, notes = (
            False,
            (
                "no model meets the data, the graph and any assumption or experiment at once: they "
                f"conflict by {found.conflict:.1f} standard errors, so this is the nearest fit",
                *notes,
            ),
        )
    wide = found.ends + Z95 * found.stderrs * [-1, 1]
    low, high = (wide.clip(0, 1) if isinstance(query, Event) else wide).tolist()
    inner = found.inner and (float(found.inner[0]), float(found.inner[1]))
    ends, stderr = found.ends.tolist(), float(found.stderrs.max())
    return Range(ends[0], ends[1], (low, high), inner, stderr, reliable, method, notes)
