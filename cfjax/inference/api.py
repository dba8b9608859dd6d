"""`probability` and `expectation`: checks the arguments, and groups the queries into batches."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, get_args

import jax
import numpy as np

from cfjax import _arrays
from cfjax._arrays import xp
from cfjax._checks import check_choice, check_count, check_key, check_positive, is_traced
from cfjax._devices import float64, full_precision
from cfjax._internals import untraced
from cfjax.inference import budget, engine, fitted, replicates, routes
from cfjax.inference.batching import merging
from cfjax.inference.batching.box_program import template
from cfjax.inference.batching.grouping import Group, Queries, limit
from cfjax.inference.engine import Method
from cfjax.inference.estimators.learned import Proposal, Trained
from cfjax.inference.noise import precision
from cfjax.inference.statistics import reasons
from cfjax.inference.statistics.diagnostics import Answers
from cfjax.inference.statistics.estimate import Estimate
from cfjax.inference.statistics.publication import publish, shaped
from cfjax.scm import SCM, Box, Event, Quantity
from cfjax.scm.binding import Bound, bind, broadcast
from cfjax.scm.query import as_event

Given = Event | Sequence[Event | None] | None
_DRAWS = 100_000
_SINGLE_ONLY = "the equations fail in float64, so values within 1e-7 of a noise's bound are lost"
_AS_TRUE = "takes the proxy as true: its fit has an error, and the data may not identify a box"
_UNTRAINED = "an event that its draws do not cover, or unlike those in its training"


def check_model(key: jax.Array, model: SCM) -> None:
    """Checks the first two arguments of any query."""
    if not isinstance(model, SCM):
        raise TypeError(f"the arguments are key, model and query; got {model!r} as the model")
    if model.structure.closes_over_tracer:
        raise ValueError(
            "an equation closes over a traced value. List it in SCM(params=), name it as an "
            "argument of the equation, and set it with model.with_params"
        )
    check_key(key)
    if key.shape:
        raise ValueError("queries take one key. For a batch, give a list or use vmap")


class _Options(NamedTuple):
    draws: int | None
    method: Method
    proposal: Proposal | None
    seconds: float | None = None
    eliminates: bool = True

    def check(self, key: jax.Array, model: SCM) -> None:
        check_model(key, model)
        if self.draws is not None:
            check_count("num_samples", self.draws, minimum=2)
        if self.seconds is not None:
            check_positive("max_seconds", self.seconds)
        check_choice("method", self.method, get_args(Method))
        if self.proposal is None:
            if self.method == "learned":
                raise ValueError("the method 'learned' needs proposal=, from cfjax.fit_proposal")
        elif isinstance(self.proposal, Proposal):
            check_choice("with a proposal, method", self.method, ["auto", "learned"])
            if not is_traced(model, self.proposal):
                with untraced():
                    self.proposal.check(model)
        else:
            raise TypeError(f"proposal must come from cfjax.fit_proposal; got {self.proposal!r}")


def probability(
    key: jax.Array,
    model: SCM,
    event: Event | Sequence[Event],
    given: Given = None,
    *,
    num_samples: int | None = None,
    method: Method = "auto",
    proposal: Proposal | None = None,
    max_seconds: float | None = None,
) -> Estimate:
    """The probability P(event | given), over any number of worlds and however rare.

    A discrete model has an exact answer, and a common event is counted among plain draws. For a
    rare one, the noise is truncated to the event, and a mixture is adapted to the rest. Evidence
    along a long path is met a step at a time.

    It works under `jit` and `vmap`, with a traced key, parameters, thresholds or interventions.
    `grad` of `value` or `log_value` gives an estimate of the derivative, or an error that says why
    there is none.

    Args:
        key: The random key.
        model: The model, which is taken as true.
        event: An event, or a list of them. Arrays in an event also make a batch.
        given: The evidence: an event, or a list with one for each query. In it, `==` on a
            continuous quantity is exact evidence.
        num_samples: The draws that each estimate rests on. Adaptation takes draws of its own. By
            default 100,000; or along a path, as many as make the error small.
        method: Forces an estimator.
        proposal: What `fit_proposal` gave for this model. Queries that it was not trained for are
            answered without it, and `caveats` says so; `method="learned"` forbids that.
        max_seconds: Stops the draws after about that long, and flags what is unfinished. A query
            that takes over ten seconds shows its progress.

    Returns:
        The estimate. Look at `reliable` before you use it.

    Raises:
        ValueError: If a query does not fit the model. Also if the evidence is impossible, or an
            equation gives NaN or overflows an integer; but in a batch or under a transformation,
            such a query is NaN and flagged.

    Examples:
        >>> import jax, numpyro.distributions as dist, cfjax
        >>> model = cfjax.SCM({"u": dist.Normal()}, {"x": lambda: 0.0, "y": lambda x, u: x + u})
        >>> estimate = cfjax.probability(jax.random.key(0), model, cfjax.Var("y").do(x=1) > 7)
        >>> f"{estimate.value:.3g}", estimate.reliable
        ('9.87e-10', True)

    References:
        Genz, *Numerical Computation of Multivariate Normal Probabilities*, 1992.

        Rubinstein and Kroese, *The Cross-Entropy Method*, 2004.
    """
    for query in event if isinstance(event, list | tuple) else [event]:
        as_event(query)
    return _estimate(
        key, model, event, given, _Options(num_samples, method, proposal, max_seconds), True
    )


def expectation(
    key: jax.Array,
    model: SCM,
    quantity: Quantity | Sequence[Quantity],
    given: Given = None,
    *,
    num_samples: int | None = None,
    method: Method = "auto",
    proposal: Proposal | None = None,
    max_seconds: float | None = None,
) -> Estimate:
    """The mean E[quantity | given] of a scalar, over any number of worlds.

    Args:
        key: The random key.
        model: The model, which is taken as true.
        quantity: A variable in some world or arithmetic on several, or a list of such quantities.
        given: The evidence, as for `probability`.
        num_samples: As for `probability`.
        method: Forces an estimator.
        proposal: What `fit_proposal` gave for this model, to draw from the evidence.
        max_seconds: As for `probability`.

    Returns:
        The estimate. Errors and transformations are as for `probability`.

    Examples:
        >>> import jax, numpyro.distributions as dist, cfjax
        >>> model = cfjax.SCM({"u": dist.Normal()}, {"x": lambda: 0.0, "y": lambda x, u: x + u})
        >>> y = cfjax.Var("y")
        >>> round(cfjax.expectation(jax.random.key(0), model, y.do(x=1), given=y == 2).value, 3)
        3.0

    References:
        Pearl, *Causality*, 2009, section 7.1.
    """
    for query in quantity if isinstance(quantity, list | tuple) else [quantity]:
        if not isinstance(query, Quantity):
            raise TypeError(f"expected a quantity, such as Var('y').do(x=1); got {query!r}")
    return _estimate(
        key, model, quantity, given, _Options(num_samples, method, proposal, max_seconds), False
    )


@full_precision()
@np.errstate(all="ignore")
def estimate_boxes(
    key: jax.Array, model: SCM, boxes: Box, proposal: Proposal, num_samples: int = 1000
) -> Estimate:
    """The probabilities of boxes, as `probability` gives them with `method="learned"`.

    Args:
        key: The random key.
        model: The model that the proposal was fitted to.
        boxes: Arrays with a row for each box, as `sample_boxes` gives.
        proposal: What draws for each box.
        num_samples: The draws for each box.

    Returns:
        An estimate with an entry for each box.

    Examples:
        The simplest proposal draws from the model itself:

        >>> import typing, jax, numpyro.distributions as dist
        >>> from cfjax import SCM, exom
        >>> class Prior(typing.NamedTuple):
        ...     worlds = 1
        ...     def check(self, model): ...
        ...     def sample(self, key, model, box, count):
        ...         return exom.Draws(model.sample_noise(key, (count,)), jax.numpy.zeros(count))
        >>> key, model = jax.random.key(0), SCM({"u": dist.Normal()}, {"y": lambda u: u})
        >>> boxes = exom.sample_boxes(key, model, exom.Bernoulli(1), 8, tolerance=0.5)
        >>> exom.estimate_boxes(key, model, boxes, Prior()).value.shape
        (8,)
    """
    if is_traced(key, model, boxes, proposal):
        raise ValueError("estimate_boxes runs outside jit and vmap")
    _Options(num_samples, "learned", proposal).check(key, model)
    form, count = template(model, proposal.worlds), len(boxes.low)
    if boxes.low.shape != (expected := (count, *form.conditions.shape[:2])):
        raise ValueError(f"the boxes' bounds must have shape {expected}; got {boxes.low.shape}")
    batch = form.batch(_arrays.seeds(key, count), jax.tree.map(np.asarray, boxes), int(num_samples))
    groups = limit(np.arange(count), batch, np.ones(count, bool))
    answers = _learned(engine.answer, proposal, model, Answers.blank(count), list(groups))
    caveats = (_AS_TRUE, *model._grounds([]).caveats) if isinstance(model, fitted.Fitted) else ()
    return publish(model, answers, True, caveats)


@full_precision()
@np.errstate(all="ignore")  # what is not a number gets its reason
def _estimate(
    key: jax.Array,
    model: SCM,
    target: Quantity | Sequence[Quantity],
    given: Given,
    options: _Options,
    is_probability: bool,
) -> Estimate:
    options.check(key, model)
    if (estimate := _merged(key, model, target, given, options, is_probability)) is not None:
        return estimate
    lengths = {len(x) for x in (target, given) if isinstance(x, list | tuple)}
    if len(lengths) > 1:
        raise ValueError(
            f"the lists of queries and of evidence differ in length: {sorted(lengths)}"
        )
    count, bare = max(lengths, default=1), model.bare()
    lists: list[Any] = [target, given]
    targets, givens = (x if isinstance(x, list | tuple) else [x] * count for x in lists)

    def bind_all(own: SCM = bare) -> list[Bound]:
        return [
            bind(own, a, b if b is None else as_event(b))
            for a, b in zip(targets, givens, strict=True)
        ]

    bound = bind_all()
    if isinstance(model, fitted.Fitted):
        options = options._replace(eliminates=model._has_few_levels(bound))
    shape = broadcast("the batches in a list", [x.shape for x in bound])
    keys, valid = _arrays.seeds(key, count * math.prod(shape)), bare.is_valid()
    queries = Queries(bound, shape, keys, int(options.draws or _DRAWS))
    traced = is_traced(keys, model, options.proposal, [x.constants for x in bound])
    if not (is_traced(valid) or valid):
        raise ValueError(f"in the model, {reasons.text(reasons.INVALID)}")

    if traced and options.seconds:
        raise ValueError("max_seconds cannot be kept under jit, vmap or grad: set num_samples")

    def again(other: SCM, draws: int | None) -> Answers:
        own = options._replace(draws=draws) if draws and queries.draws > draws else options
        if own.proposal and (traced or other.structure is not model.structure):
            own = own._replace(method="auto", proposal=None)
        changed = Queries(bind_all(other), shape, keys, int(own.draws or _DRAWS))
        return _answer(other, changed, own, functools.partial(bind_all, other), traced)[0]

    with untraced(unless=traced), budget.of(options.seconds):
        answers, caveats = _answer(model, queries, options, bind_all, traced)
        if traced:
            each = xp.array([xp.broadcast_to(x.valid, shape) for x in bound]).ravel()
            answers = answers.fail(~(each & valid), reasons.INVALID)
        repeat = functools.partial(replicates.simulated, key, bind_all, shape, answers, again)
        repeat = functools.partial(replicates.traced, again) if traced else repeat
        whole, notes = fitted.account(model, bound, shape, answers, is_probability, repeat)
    caveats = (*notes, *caveats, *routes.couplings(bound))
    estimate = publish(model, whole, is_probability, caveats, answers.stderr)
    return shaped(estimate, (*lengths, *shape))


def _merged(
    key: jax.Array,
    model: SCM,
    target: object,
    given: Given,
    options: _Options,
    is_probability: bool,
) -> Estimate | None:
    """The exact answers to a list that only changes what is observed in a network."""
    if not (model.structure.tables and isinstance(given, list | tuple) and len(given) > 1):
        return None
    if isinstance(target, list | tuple) and len(target) == len(given):
        target = target[0] if all(x is target[0] for x in target) else None
    if (
        not isinstance(target, Quantity)
        or options.method not in ("auto", "exact")
        or options.proposal
    ):
        return None
    if bind(model.bare(), target, None).shape or (event := merging.merge(model, given)) is None:
        return None
    try:
        return _estimate(
            key, model, target, event, options._replace(method="exact"), is_probability
        )
    except ValueError:  # each may still be small enough
        return None


def _answer(
    model: SCM, queries: Queries, options: _Options, rebind: Callable[[], list[Bound]], traced: bool
) -> tuple[Answers, tuple[str, ...]]:
    """First by the proposal, then a node at a time, then in float64, and then as usual."""
    run, count = engine.answer_traced if traced else engine.answer, len(queries.keys)
    answers, left, caveats = Answers.blank(count), np.ones(count, bool), list[str]()
    if (proposal := options.proposal) is not None:
        groups, obstacles = list[Group](), Counter({"a traced model or proposal": count})
        if not is_traced(model, proposal):
            groups, obstacles = queries.by_box(template(model, proposal.worlds))
        if obstacles and options.method == "learned":
            raise ValueError(f"a proposal cannot answer a query with {next(iter(obstacles))}")
        answers = _learned(run, proposal, model, answers, groups)
        for rows, _ in groups:
            retry = not traced and options.method == "auto"
            left[rows] = answers.reason[rows] == reasons.UNFAMILIAR if retry else False
        obstacles += Counter({_UNTRAINED: np.count_nonzero(left) - obstacles.total()})
        which = f"{{}} of {count} queries" if count > 1 else "a query"
        caveats += (
            f"answered without the proposal: {which.format(n)} with {x}"
            for x, n in obstacles.items()
        )

    routed = routes.answer(queries, left, options.method, options.draws, rebind, options.eliminates)
    left &= ~routed.done | routed.doubted
    groups, in_doubt = list(queries.by_program(left)), np.zeros(count, bool)
    for rows, batch in () if traced else groups:
        in_doubt[rows] = engine.may_need_double(batch)
    if in_doubt.any() and model.structure.runs_in_double:
        with float64():
            double = queries._replace(bound=[*map(precision.with_single_ties, rebind())])
            for rows, batch in double.by_program(in_doubt):
                for needed, part in limit(rows, batch, engine.needs_double(batch)):
                    answers = _arrays.put(answers, needed, run(part, options.method))
                    left[needed] = False
    elif in_doubt.any():
        caveats.append(_SINGLE_ONLY)
    for rows, batch in groups:
        for kept, part in limit(rows, batch, left[rows]):
            answers = _arrays.put(answers, kept, run(part, options.method))
    if routed.done.any():
        better = routed.doubted & (answers.reason == 0)
        answers = jax.tree.map(
            functools.partial(xp.where, routed.done & ~better), routed.answers, answers
        )
    return answers, (*caveats, *routed.caveats)


def _learned(
    run: Callable[..., Answers],
    proposal: Proposal,
    model: SCM,
    answers: Answers,
    groups: list[Group],
) -> Answers:
    for rows, batch in groups:
        trained = Trained(proposal, template(model, proposal.worlds).program.model)
        coarse = precision.is_single() and precision.has_coarse_cells(batch.program)
        answers = _arrays.put(
            answers, rows, run(batch, "learned", trained).flag(coarse, reasons.UNFAMILIAR)
        )
    return answers
