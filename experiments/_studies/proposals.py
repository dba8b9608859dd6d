"""Trains one method's proposal, follows its convergence, and asks it about some boxes."""

import dataclasses
import functools
import operator
import time
from typing import NamedTuple

import jax
import numpy as np

import cfjax
from cfjax import _arrays, _compilation, exom
from cfjax.exom.amortized import fit as amortized
from cfjax.exom.paper import fit as paper
from cfjax.exom.processes import Process
from cfjax.inference.batching.box_program import Template, template
from cfjax.inference.estimators import learned
from cfjax.nn import Training
from cfjax.scm import SCM, Box, Event
from cfjax.scm.boxes import owners, per_variable
from experiments._baselines.reference import Estimates

TOLERANCE, FAILURE = 0.01, 0.01  # the paper's half-width, and the hit rate at which an event fails
PUBLISHED = {
    "ceis": ("gmm", "ceis"),
    "nis": ("nice", "nis"),
    **{f"exom_{density}": (density, "matching") for density in ("gmm", "maf", "nice", "nsf")},
}
_WATCHED = 32  # events


class Run(NamedTuple):
    """What names a row of the results. Only the published networks have the last two."""

    scm: str
    worlds: int
    method: str
    seed: int
    mask: str = ""
    reduction: str = ""


@dataclasses.dataclass
class Watcher:
    """Scores a proposal on a few events whenever its steps have grown by half."""

    model: SCM
    boxes: Box
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)
    steps: int = 0
    seconds: float = 0.0

    def __call__(self, steps: int, proposal: exom.Proposal, *, last: bool = False) -> None:
        self.steps, scored = steps, self.history[-1]["steps"] if self.history else 0
        if steps == scored or (steps < 1.5 * scored and not last):
            return
        start, form, parts = time.perf_counter(), template(self.model, proposal.worlds), []
        for rows in np.resize(np.arange(min(_WATCHED, len(self.boxes.low))), (_WATCHED // 8, 8)):
            boxes = jax.tree.map(operator.itemgetter(rows), self.boxes)
            keys = _arrays.seeds(jax.random.key(rows[0]), len(rows))
            parts.append(_score(form, proposal, keys, boxes))
        rates, log_densities = np.hstack(parts)
        scores = {
            "ll": np.median(log_densities),
            "esp": rates.mean(),
            "fr": np.mean(rates <= FAILURE),
        }
        self.history.append({"steps": steps} | scores)
        self.seconds += time.perf_counter() - start


@_compilation.jit
def _score(
    form: Template, proposal: exom.Proposal, keys: np.ndarray, boxes: Box
) -> tuple[jax.Array, jax.Array]:
    """Each event's hit rate, and the mean log density of its draws within the support."""
    draws = jax.vmap(functools.partial(learned.draw, form.program.model, proposal))(keys, boxes)
    possible, laws = draws.log_ratios > -np.inf, form.program.model.noise
    log_densities = (
        sum(laws[name].log_prob(x) for name, x in draws.noise.items()) - draws.log_ratios
    )
    hits = jax.vmap(form.holds)(draws.noise, boxes) & possible
    return hits.mean(axis=1), log_densities.sum(axis=1, where=possible) / (
        possible.sum(axis=1) + 1e-9
    )


def _shorten(training: Training, steps: int | None) -> Training:
    if steps is None:
        return training
    each = min(training.steps_per_epoch or steps, steps)
    return dataclasses.replace(training, epochs=-(-steps // each), steps_per_epoch=each)


def train(
    key: jax.Array,
    run: Run,
    model: SCM,
    process: Process,
    steps: int | None,
    minutes: float,
    watcher: Watcher | None = None,
) -> exom.Proposal:
    """With `steps` in place of the method's own number. The baselines stop after `minutes`."""
    options: dict = {
        "tolerance": TOLERANCE,
        "progress": f"{run.scm} {run.method}",
        "callback": watcher,
    }
    if run.method == "cfjax":
        training = _shorten(amortized.TRAINING, steps)
        return cfjax.fit_proposal(key, model, worlds=run.worlds, training=training, **options)
    density, objective = PUBLISHED[run.method]
    training = _shorten(paper.TRAINING[objective], steps)  # type: ignore[index]
    if objective != "matching":
        training = dataclasses.replace(training, seconds=60 * minutes)
    options |= {
        "density": density,
        "objective": objective,
        "mask": run.mask,
        "reduction": run.reduction,
    }
    return exom.fit_published(key, model, process, training=training, **options)


def as_event(model: SCM, box: Box) -> Event:
    """One box, as a user would write it. It bounds what is forced only if nothing else is there."""
    free, events = per_variable(model, box.bounded) & ~box.forced, []

    def part(array: np.ndarray, world: int, index: int) -> np.ndarray:
        shape = model.structure.types[model.variables[index]].shape
        return array[world, owners(model) == index].reshape(shape)

    for world, index in np.argwhere(free if free.any() else box.forced):
        forced = np.flatnonzero(box.forced[world]).tolist()
        do = {model.variables[i]: part(box.values, world, i) for i in forced}
        variable = cfjax.Var(model.variables[index]).do(**do)
        events.append(variable.between(part(box.low, world, index), part(box.high, world, index)))
    return functools.reduce(operator.and_, events)


def answer(
    key: jax.Array, run: Run, model: SCM, proposal: exom.Proposal, boxes: Box, draws: int
) -> tuple[Estimates, float]:
    """The estimates, and the seconds that they take once compiled.

    Ours goes through `cfjax.probability`, as a user's queries do. That merges equal worlds, which
    the published networks have never seen, so those get the boxes as they are.
    """
    if run.method == "cfjax":
        queries = [as_event(model, Box(*row)) for row in zip(*boxes, strict=True)]
        ask = functools.partial(cfjax.probability, method="learned")
        few = queries[:2]
    else:
        ask, queries, few = exom.estimate_boxes, boxes, Box(*(x[:2] for x in boxes))  # type: ignore[assignment]
    ask(key, model, few, proposal=proposal, num_samples=draws)
    start = time.perf_counter()
    found = ask(key, model, queries, proposal=proposal, num_samples=draws)
    seconds = time.perf_counter() - start
    return Estimates(*(getattr(found, field) for field in Estimates._fields)), seconds
