"""Generators that fit a table alike, and differ in what they make of an individual.

A repair that knew one generator would learn its accidents. So it trains on some of these, and is
graded by others, which have other orders and couplings, and are fitted to resampled rows.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from cfjax.fairness.auditing import sensitivity, uncertainty
from cfjax.fairness.auditing.measures import Population
from cfjax.generators.tabular import regressions
from cfjax.generators.tabular.choice import Planner
from cfjax.generators.tabular.estimator import CounterfactualGenerator
from cfjax.generators.tabular.fitted import Fitted
from cfjax.generators.tabular.regressions import Regressions
from cfjax.generators.tabular.rows import resample, stratified
from cfjax.tables.schema import Rows

_COUPLINGS = "ordered", "hurdle"  # beside the generator's own
_SCATTERED = 3
_REFITS = 8, 3  # for a fit in closed form, and for a trained one


def teachers_and_graders(
    seed: int, generator: CounterfactualGenerator, population: Population
) -> tuple[list[Fitted], dict[str, Fitted]]:
    """The generators to train on, and by their names, those to be graded by."""
    own = generator._fitted
    if own.source == "pairs" or (own.embedding and not own.moves_parts):
        teachers, graders = [own], {f"refit {k + 1}": own for k in range(_SCATTERED)}
    else:
        teachers, graders = _alike(seed, generator, population.to_fit(seed, own))
    if own.can_scatter:
        rng = np.random.default_rng(seed)
        teachers += [x.perturbed(rng).scattered() for x in teachers[:1]]
        graders = {
            name + sensitivity.SCATTERED: x.perturbed(rng).scattered()
            for name, x in graders.items()
        }
    if own.schema.groups.bands and own.learns_from(population.labels):
        rows = population.table.frame, population.labels, population.weights
        teachers.append(generator._rebanded(*rows, fewer=1)._fitted)
        graders["other bands"] = generator._rebanded(*rows, fewer=2)._fitted
    return teachers, graders


def _alike(
    seed: int, generator: CounterfactualGenerator, rows: Rows
) -> tuple[list[Fitted], dict[str, Fitted]]:
    own, rng = generator._fitted, np.random.default_rng(seed)
    if not own.moves or own.is_given:
        return [own], {"the generator, which has nothing to estimate": own}
    # Where the limit is near the error of the fit, one resample would leave it to luck.
    varies = not own.causal and any(x.affected and x.column.discrete for x in own.schema.parts)
    graders = {
        f"refit {k + 1}": own.refit(rows.take(resample(rng, rows.a)), seed + k)
        for k in range(1 if varies else _REFITS[uncertainty.is_trained(own)])
    }
    if own.causal:
        rivals = [] if own.causal.is_comparable else sensitivity.candidates(generator, rows, seed)
        return [own], graders | {rival.method: rival.fitted for rival in rivals[1:]}

    rows = rows.take(stratified(rng, rows.a, regressions.MOST_ROWS - 200))
    planner = Planner(seed, own.schema.layout, own.training_rows(rows, seed), rows.a)
    first, discrete = own.generators[0], planner.discrete
    order = list(getattr(first, "order", None) or [*planner.names, *discrete])
    # The smooth columns stay with a stage of their own, or in their order.
    staged = len(own.stages) > 1
    smooth = [] if staged else [name for name in order if name not in discrete]

    def fit(order: Sequence[str], coupling: str, *, grades: bool, whole: bool = False) -> Fitted:
        (flow,) = planner.ordered(order, "", plain=planner.is_small).generators
        if isinstance(flow, Regressions):
            flow = dataclasses.replace(flow, coupling=coupling)
        stages = [first, flow] if staged and not whole else [flow]
        return own.fit(stages, rows.take(resample(rng, rows.a)) if grades else rows, seed)

    def shuffled() -> list[str]:
        """An order that was given leaves only the coupling open."""
        return [*smooth, *rng.permutation(discrete).tolist()] if generator.order is None else order

    teachers = [own]
    if discrete:
        teachers += [fit(shuffled(), coupling, grades=False) for coupling in _COUPLINGS]
        for coupling in _COUPLINGS:
            graders[f"the {coupling} coupling"] = fit(shuffled(), coupling, grades=True)
    if discrete and generator.order is None:
        graders["the reverse order"] = fit([*smooth, *discrete[::-1]], "gumbel", grades=True)
    if planner.names and len(order) > 1 and generator.method_ in sensitivity.TRANSPORTS:
        # Transport is taken where the data single out no structure, so any order may be right.
        graders["every column in reverse"] = fit(order[::-1], "gumbel", grades=True, whole=True)
    return teachers, graders
