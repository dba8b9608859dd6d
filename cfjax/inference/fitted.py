"""Adds the error of a fit to the answers of a model that was fitted to data."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from cfjax._arrays import Array, xp
from cfjax._checks import is_traced
from cfjax.inference.replicates import STEP, Errors
from cfjax.inference.statistics import reasons
from cfjax.inference.statistics.diagnostics import Answers
from cfjax.inference.statistics.estimate import METHODS, Z95
from cfjax.scm import SCM
from cfjax.scm.binding import Bound

FEW_ROWS = 5  # data say little about what fewer rows than this would show
_UNSEEN = 3  # rows; an event that none shows may be this likely
_FAR_TAIL = 1e-3  # rows
_DRAWS = 100  # for each of the other models, times the root of the rows


class Grounds(NamedTuple):
    """What some queries rest on.

    Attributes:
        caveats: For all of them.
        reasons: For each, the code of why the data cannot answer it, or 0, in its batch's shape.
        floors: For each, the least that its error can be.
        rows: What the data are worth.
        errors: None if the fit has no record of them.
        model: What they apply to. It may be simpler than the fitted one.
    """

    caveats: tuple[str, ...]
    reasons: Sequence[Array]
    floors: Sequence[float]
    rows: int
    errors: Errors | None
    model: SCM


@runtime_checkable
class Fitted(Protocol):
    """A model whose answers rest on more than its equations."""

    def _grounds(self, queries: Sequence[Bound]) -> Grounds: ...

    def _has_few_levels(self, queries: Sequence[Bound]) -> bool:
        """Whether elimination is worth trying. It takes minutes to find hundreds of cuts."""


def account(
    model: SCM,
    queries: Sequence[Bound],
    shape: tuple[int, ...],
    answers: Answers,
    is_probability: bool,
    repeat: Callable[[SCM, Errors, int], Array],
) -> tuple[Answers, tuple[str, ...]]:
    """The answers as the data warrant them, and their caveats. Other models' stay as they are.

    `repeat` gives what one of the functions in `replicates` does, from a number of draws.
    """
    if not isinstance(model, Fitted):
        return answers, ()
    caveats, codes, floors, rows, errors, simpler = model._grounds(queries)
    codes = xp.concatenate([xp.broadcast_to(code, shape).ravel() for code in codes])
    is_open = (codes != 0) & ~xp.isnan(answers.value)
    answers = answers._replace(reason=xp.where(is_open, codes, answers.reason))
    chance = xp.minimum(answers.value, 1 - answers.value) if is_probability else xp.ones(len(codes))
    is_certain = (chance <= 0) & (answers.method == METHODS.index("exact"))
    is_rare = (chance * rows < FEW_ROWS) & ~is_certain
    if is_traced(answers):
        caveats = (
            "under a transformation, nothing checks traced numbers against the data",
            *caveats,
        )
    elif np.any(is_rare):
        caveats = (f"an event is too rare for {rows:,} rows to show", *caveats)
    if errors is None:
        return answers, caveats
    spread = xp.where(is_rare, _UNSEEN / rows / Z95, 0)
    spread = xp.maximum(spread, np.repeat(floors, math.prod(shape)))
    if is_traced(answers) or not _is_far_tail(answers, chance * rows):
        values = repeat(simpler.bare(), errors, int(_DRAWS * max(rows, 400) ** 0.5))
        answers = _corrected(answers, values[:2], ~is_open & ~is_rare, is_probability)
        found, is_known = _spread(values[2:])
        answers, spread = answers.flag(~is_known, reasons.NO_FIT_ERROR), xp.fmax(spread, found)
    return answers._replace(stderr=xp.hypot(answers.stderr, spread)), caveats


def _is_far_tail(answers: Answers, expected_rows: np.ndarray) -> bool:
    """Such answers are slow to repeat, and no error of the weights adds to what is unseen."""
    is_counted = np.isin(answers.method, [METHODS.index("exact"), METHODS.index("rejection")])
    return bool(np.all((expected_rows < _FAR_TAIL) & ~is_counted))


def _spread(values: Array) -> tuple[Array, Array]:
    """The fit's standard error, and whether enough of the other models had answers."""
    known = (is_known := xp.isfinite(values)).sum(axis=0)
    centred = xp.where(is_known, values - xp.where(is_known, values, 0).sum(axis=0) / known, 0)
    return xp.sqrt(xp.sum(centred**2, axis=0) / (known - 1)) / STEP, known >= 0.8 * len(values)


def _corrected(answers: Answers, sides: Array, where: Array, is_probability: bool) -> Answers:
    """Takes one linear step, which has no bias from the correction's own noise."""
    if not is_probability:
        step = (sides[1] - sides[0]) / (2 * STEP)
        return answers._replace(value=answers.value + xp.where(where & xp.isfinite(step), step, 0))
    step = (xp.logit(sides[1]) - xp.logit(sides[0])) / (2 * STEP)
    growth = xp.expm1(xp.where(where & xp.isfinite(step), step, 0))
    factor = (1 + growth) / (1 + growth * answers.value)
    return answers._replace(
        value=answers.value * factor, log_value=answers.log_value + xp.log(factor)
    )
