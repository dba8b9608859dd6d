"""Adds the error of a fit to the answers of a model that was fitted to data.

The query is asked again, with the same random numbers, of models that differ from the fitted one as
the fit may differ from the truth.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np

from cfjax._arrays import Array, module_of, xp
from cfjax._checks import is_traced
from cfjax.inference.statistics import reasons
from cfjax.inference.statistics.diagnostics import Answers
from cfjax.inference.statistics.estimate import METHODS, Z95
from cfjax.scm import SCM
from cfjax.scm.binding import Bound

FEW_ROWS = 5  # data say little about what fewer rows than this would show
_UNSEEN = 3  # rows; an event that none shows may be this likely
_FAR_TAIL = 1e-3  # rows
_DRAWS = 8192  # for each of the other models
# For each parameter, the changes to those of its leaves that have any, by their paths. The first
# row of each is a correction of the fit's bias, and the others are draws of its error.
Errors = Mapping[str, Mapping[str, np.ndarray]]
Again = Callable[[SCM, int | None, bool], Answers]  # a model, fewer draws, and whether to reject


class Grounds(NamedTuple):
    """What some queries rest on.

    Attributes:
        caveats: For all of them.
        reasons: For each, the code of why the data cannot answer it, or 0, in its batch's shape.
        rows: What the data are worth.
        errors: None if the fit has no record of them.
    """

    caveats: tuple[str, ...]
    reasons: Sequence[Array]
    rows: int
    errors: Errors | None


@runtime_checkable
class Fitted(Protocol):
    """A model whose answers rest on more than its equations."""

    def _grounds(self, queries: Sequence[Bound]) -> Grounds: ...


def account(
    model: SCM,
    queries: Sequence[Bound],
    shape: tuple[int, ...],
    answers: Answers,
    is_probability: bool,
    again: Again,
) -> tuple[Answers, tuple[str, ...]]:
    """The answers as the data warrant them, and their caveats. Other models' stay as they are."""
    if not isinstance(model, Fitted):
        return answers, ()
    caveats, codes, rows, errors = model._grounds(queries)
    codes = xp.concatenate([xp.broadcast_to(code, shape).ravel() for code in codes])
    is_open = (codes != 0) & ~xp.isnan(answers.value)
    answers = answers._replace(reason=xp.where(is_open, codes, answers.reason))
    chance = xp.minimum(answers.value, 1 - answers.value) if is_probability else xp.ones(len(codes))
    is_certain = (chance <= 0) & (answers.method == METHODS.index("exact"))
    is_rare = (chance * rows < FEW_ROWS) & ~(is_certain & (answers.log_value == -np.inf))
    if is_traced(answers):
        caveats = (
            "under a transformation, nothing checks traced numbers against the data",
            *caveats,
        )
    elif np.any(is_rare & ~is_certain):
        caveats = (f"an event is too rare for {rows:,} rows to show", *caveats)
    if errors is None:
        return answers, caveats
    spread = xp.where(is_rare & ~(is_certain & (answers.value == 1)), _UNSEEN / rows / Z95, 0)
    if is_traced(answers) or not _is_far_tail(answers, chance * rows):
        shift, found, is_known = _replicate(model.bare(), errors, answers, again)  # type: ignore[attr-defined]
        answers = _corrected(answers, shift, ~is_open & ~is_rare, is_probability)
        answers, spread = answers.flag(~is_known, reasons.NO_FIT_ERROR), xp.fmax(spread, found)
    return answers._replace(stderr=xp.hypot(answers.stderr, spread)), caveats


def _is_far_tail(answers: Answers, expected_rows: np.ndarray) -> bool:
    """Such answers are slow to repeat, and no error of the weights adds to what is unseen."""
    is_counted = np.isin(answers.method, [METHODS.index("exact"), METHODS.index("rejection")])
    return bool(np.all((expected_rows < _FAR_TAIL) & ~is_counted))


def changed(model: SCM, errors: Errors, row: Array, sign: Array = 1) -> SCM:
    """The model with one row of the changes added to its parameters, or taken from them."""

    def add(own: Mapping[str, np.ndarray], path: tuple, leaf: Array) -> Array:
        if (changes := own.get(jax.tree_util.keystr(path))) is None:
            return leaf
        return leaf + sign * module_of(row).asarray(changes)[row]

    params = {
        name: jax.tree.map_with_path(lambda *x, own=own: add(own, *x), model.params[name])
        for name, own in errors.items()
    }
    return model.with_params(**params)


def count(errors: Errors) -> int:
    """How many draws of the error there are."""
    return max((len(x) - 1 for x in jax.tree.leaves(errors)), default=0)


def _replicate(model: SCM, errors: Errors, answers: Answers, again: Again) -> tuple[Array, ...]:
    """The answers with and without the correction; their spread; and whether that is known."""
    rows, signs = np.arange(1, count(errors) + 1), np.array([1, -1])
    if is_traced(answers):
        model = jax.tree.map(lambda x: jax.lax.stop_gradient(x) if is_traced(x) else x, model)

        def ask(case: tuple[jax.Array, jax.Array]) -> jax.Array:
            return again(changed(model, errors, *case), 2 * _DRAWS, False).value

        cases = np.r_[0, 0, rows], np.r_[signs, np.ones_like(rows)]
        shift, values = xp.split(jax.lax.stop_gradient(jax.lax.map(ask, cases)), [2])
    else:
        reject = bool(np.all(answers.method == METHODS.index("rejection")))
        draws = int(_DRAWS / np.sqrt(answers.hit_rate.min().clip(0.01))) if reject else _DRAWS
        shift = np.array([again(changed(model, errors, 0, x), None, reject).value for x in signs])
        values = np.array([again(changed(model, errors, x), draws, reject).value for x in rows])
    known = (is_known := xp.isfinite(values)).sum(axis=0)
    centred = xp.where(is_known, values - xp.where(is_known, values, 0).sum(axis=0) / known, 0)
    return shift, xp.sqrt(xp.sum(centred**2, axis=0) / (known - 1)), known >= 0.8 * len(rows)


def _corrected(answers: Answers, sides: Array, where: Array, is_probability: bool) -> Answers:
    """Takes one linear step, which has no bias from the correction's own noise."""
    if not is_probability:
        step = (sides[0] - sides[1]) / 2
        return answers._replace(value=answers.value + xp.where(where & xp.isfinite(step), step, 0))
    step = (xp.logit(sides[0]) - xp.logit(sides[1])) / 2
    growth = xp.expm1(xp.where(where & xp.isfinite(step), step, 0))
    factor = (1 + growth) / (1 + growth * answers.value)
    return answers._replace(
        value=answers.value * factor, log_value=answers.log_value + xp.log(factor)
    )
