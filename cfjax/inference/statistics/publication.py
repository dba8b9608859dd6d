"""Turns a batch's answers into what users get."""

import jax
import numpy as np

from cfjax._arrays import Array
from cfjax._checks import is_traced
from cfjax.inference.statistics import reasons
from cfjax.inference.statistics.diagnostics import Answers
from cfjax.inference.statistics.estimate import Estimate
from cfjax.scm import SCM


def publish(
    model: SCM,
    answers: Answers,
    is_probability: bool,
    caveats: tuple[str, ...],
    sampling_stderr: Array | None = None,
) -> Estimate:
    """With no `sampling_stderr`, all the error is of that kind."""
    value, log_value, stderr, ess, hit_rate, method, reason = answers
    errors = stderr, stderr if sampling_stderr is None else sampling_stderr
    log_value, names = log_value if is_probability else None, reasons.names(model.structure)
    numbers = value, log_value, *errors, ess, hit_rate
    return Estimate(*numbers, reason == 0, method, reason, caveats, names)


def shaped(estimate: Estimate, shape: tuple[int, ...]) -> Estimate:
    """Gives a batch its shape. One query that has no answer is an error, where that can be seen."""
    estimate = jax.tree.map(lambda x: x.reshape(1, *shape), estimate)[0]
    if not (is_traced(estimate) or shape) and np.isnan(estimate.value):
        raise ValueError(estimate.reason)
    return estimate
