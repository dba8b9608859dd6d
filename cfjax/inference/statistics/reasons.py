"""Why an answer is not reliable, as a code that `jit` can compute, and as text."""

import numpy as np

from cfjax.scm.program import OPERATIONS, Program
from cfjax.scm.structure import Structure

LEAST_ESS = 50
_TEXTS = [""]


def _code(text: str) -> int:
    _TEXTS.append(text)
    return len(_TEXTS) - 1


FEW = _code(f"too few hits: they are worth under {LEAST_ESS} draws")
FEW_IN_PART = _code("too few hits in one part of the event")
NO_HITS = _code("no draw hit the event, so this is only an upper bound")
HEAVY_WEIGHTS = _code("heavy-tailed weights: a few draws carry the variance")
HEAVY_VALUES = _code(
    "a few draws carry the variance: the quantity is heavy-tailed or rarely changes"
)
RARE_VALUES = _code(
    "units too rare to be drawn have values that matter: condition on them, and on the rest"
)
PIECES = _code("the event has pieces that the draws missed: write it as a union of its pieces")
ROOTS = _code("the exact evidence may have solutions that were not found: use near")
UNSETTLED = _code("the search for the event did not settle")
UNMET = _code("no draw met one alternative of the union: drop it if it is impossible")
DISAGREEMENT = _code("draws from the evidence and draws from the event disagree")
UNFAMILIAR = _code("the proposal missed part or all of the event, or was trained on none like it")
ROUNDING = {
    bits: _code(
        f"the event is too thin or too far out for float{bits}: widen it, recentre the variable"
        + ", or set jax_enable_x64" * (bits == 32)
    )
    for bits in (32, 64)
}
NEEDS_DOUBLE = _code(
    "values too near a noise's bound for float32 may matter, and under a transformation cfjax "
    "cannot turn to float64: set jax_enable_x64"
)
TIE = _code("a threshold is within rounding of a value that has mass: move it between the values")
FRAGILE = _code(
    "rounding in the observations decides it: the other world is chaotic, or lands on a threshold"
)
IMPOSSIBLE = _code("the evidence is impossible in this model: check it, or the model")
UNREACHED = _code("the evidence is impossible, or too rare to find: a search found no such unit")
REJECTED = _code("the evidence is impossible, or too rare to find: try importance sampling")
INVALID = _code("a number is NaN, an unknown level, or outside what its noise's law allows")
BUDGET = _code("time ran out before the draws were all made: raise max_seconds")
UNIDENTIFIED = _code("the data do not identify it, so this is one of many answers that fit them")
EXTRAPOLATED = _code("the data have no rows like those that it asks about")
CONTRADICTED = _code("the data contradict the part of the graph that it rests on")
NO_FIT_ERROR = _code("the error of the fit is unknown, since other likely fits gave no answer")
FOR_WANT_OF_DRAWS = (FEW, NO_HITS, HEAVY_WEIGHTS, HEAVY_VALUES, UNREACHED)

# These name a culprit. Their codes also hold its place in `names`.
_EQUATION = _code("the equation for {!r} gave NaN or infinity")
_NOISE = _code("the noise {!r} gave NaN: check its parameters")
_QUERY = _code("the query's {} gave NaN or infinity")
_ADVICE = ": compute in floats, or set jax_enable_x64"
_OR_NAN = ". Or a count there has a parameter that is NaN"
_OVERFLOW = _code("an integer overflows in the equation for {!r}" + _ADVICE + _OR_NAN)
_OVERFLOW_IN_QUERY = _code("an integer overflows in the query" + _ADVICE)


def names(structure: Structure) -> tuple[str, ...]:
    """All that a reason may blame."""
    return (*OPERATIONS, *structure.equations, *structure.noises)


def blame(program: Program) -> np.ndarray:
    """The code for each node that is NaN, and then for each that overflows."""
    places = {name: len(_TEXTS) * place for place, name in enumerate(names(program.structure))}
    codes = [
        (_EQUATION + places[name], _OVERFLOW + places[name])
        if op in ("equation", "forcible")
        else (
            _NOISE + places[name] if op == "noise" else _QUERY + places.get(op, 0),
            _OVERFLOW_IN_QUERY,
        )
        for op, _, name in program.nodes
    ]
    return np.ravel(codes, order="F")


def text(code: int, names: tuple[str, ...] = ("",)) -> str:
    """What a code says."""
    place, kind = divmod(code, len(_TEXTS))
    return _TEXTS[kind].format(names[place])
