"""The correction of a fit and draws of its error, as changes to the model's parameters."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np

from cfjax.inference.replicates import STEP, Errors
from cfjax.proxies import equations, runs
from cfjax.proxies.data import Data
from cfjax.proxies.fitting import closed, last_layer, quantiles
from cfjax.proxies.fitting.confounded import DistrictFit
from cfjax.proxies.fitting.missing import Completed
from cfjax.proxies.fitting.ordered import OrderedFit
from cfjax.proxies.fitting.regression import RANKS, RESIDUALS
from cfjax.proxies.fitting.tables import TableFit
from cfjax.proxies.mechanisms.neural import Neural
from cfjax.proxies.runs import Mechanisms, Runs

REPLICATES = 48
_MOST_ROWS, _NODES = 100_000, 24  # for a network's residuals; and the draws for each row's mean


def measure(
    rng: np.random.Generator,
    fitted: Runs,
    learners: Mapping[str, closed.Learner],
    confounded: Mapping[tuple[str, ...], DistrictFit],
    completed: Completed,
) -> tuple[Errors, Errors, Mechanisms]:
    """The errors, those for queries about a law, and the regressions that stand in for networks.

    A network's residuals then decide the correction, and the regression only says how it moves an
    answer. A Laplace approximation would give errors twice as large as they need be.
    """
    design, found, of_laws, stand_ins = fitted.design, {}, {}, Mechanisms()
    for district in design.graph.districts:
        own, name, step = {name: fitted.mechanisms[name] for name in district}, district[0], STEP
        others: Sequence
        tables = completed.telling(district)
        if tuple(district) in confounded:
            # A table shortens its own draws, since its chances are not linear in its cuts.
            others, step = confounded[*district,].replicates(rng, REPLICATES, STEP), 1
        elif (learner := learners.get(name)) is None:
            others = last_layer.replicates(design, own, tables, rng, REPLICATES)  # type: ignore[arg-type]
        elif isinstance(learner, TableFit):
            others, step = [{name: x} for x in learner.replicates(tables, rng, REPLICATES, STEP)], 1
        else:
            rows = tables
            if isinstance(own[name], Neural):
                some = rng.permutation(len(tables[0].weights))[:_MOST_ROWS]
                rows = [_with_residuals(rng, fitted, name, data.take(some)) for data in tables]
                own[name] = stand_ins[name] = learner.mechanism
            others = [{name: x} for x in learner.replicates(rows, rng, REPLICATES)]
            if isinstance(learner, OrderedFit):
                forms = quantiles.replicates(learner, rows, rng, REPLICATES)
                of_laws[name] = _changes([learner.mechanism, *forms], STEP)
        for name in district:
            found[name] = _changes(
                [equations.form(design[name], x[name]) for x in (own, *others)], step
            )
    return found, of_laws, stand_ins


def _changes(forms: Sequence, step: float) -> dict[str, np.ndarray]:
    """From the fit, its correction and its draws, as `Errors` has them."""
    found = {}
    for path, leaf in jax.tree.leaves_with_path(jax.tree.map(lambda *x: np.array(x), *forms)):
        name, changes = jax.tree_util.keystr(path), step * (leaf[1:] - leaf[0])
        # Answers are linear in a warp, and its opposite could make chances negative.
        sides = np.multiply.outer([0, 2] if name == ".warps" else [-1, 1], changes[0])
        if changes.any():
            found[name] = np.concatenate([sides, changes[1:]], dtype=np.float32)
    return found


def _with_residuals(rng: np.random.Generator, fitted: Runs, name: str, data: Data) -> Data:
    design, x, network = fitted.design, data.numbers[name], fitted[name]
    causes = [design[parent].usual(data.numbers[parent]) for parent in design.graph.parents(name)]
    uniform = runs.uniforms(rng, design, name, len(x))
    more = {RESIDUALS: (surprise := network.score(causes, x, uniform).surprise)}
    if design[name].field.scale is not None:
        uniform = runs.uniforms(rng, design, name, len(x))
        draws = [network.draw(causes, (node + uniform) / _NODES) for node in range(_NODES)]
        residuals = design[name].usual(x) - design[name].usual(np.array(draws)).mean(axis=0)
        more = {RESIDUALS: residuals, RANKS: surprise[:, 0]}
    return data._replace(numbers={**data.numbers, **more})
