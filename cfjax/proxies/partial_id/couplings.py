"""The range of a query over couplings, for variables of any kind.

A variable's own noise is symmetric, and independent of its parents. So flipping its sign for some
values of the parents changes neither the data nor any experiment, but only how worlds go together.
A *twist* (t, f) flips it wherever ⌊f·(the parent's state − t)⌋ is odd.
"""

import functools
import itertools
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from cfjax._compilation import planned
from cfjax.inference import Estimate, expectation
from cfjax.proxies import identification
from cfjax.proxies.design import Design
from cfjax.proxies.model import Proxy
from cfjax.scm import SCM, Event, Quantity
from cfjax.scm.binding import Bound

_ONCE, _OFTEN = 1e-4, (1.0, 3.0, 101.0)  # frequencies
_CUTS, _SWEEPS, _SEARCH_SAMPLES = 5, 2, 20_000
_DIAL = "the twists"  # a variable that each query forces, so that one program serves them all


def extremes(
    key: jax.Array,
    proxy: Proxy,
    query: tuple[Quantity, Event | None],
    bound: Bound,
    coupled: Collection[str],
    num_samples: int,
) -> Estimate:
    """The least and the greatest value that a greedy search finds, estimated afresh."""
    design, (target, given) = proxy._design, query
    candidates = _candidates(design, bound, coupled)
    model = _twisted(proxy.bare(), design, tuple(candidates)).with_params(**proxy.params)
    keys = (jax.random.fold_in(key, step) for step in itertools.count())

    def ask(twists: np.ndarray, draws: int) -> Estimate:
        dial = {_DIAL: twists}
        evidence = None if given is None else given.do(**dial)
        return expectation(next(keys), model, target.do(**dial), evidence, num_samples=draws)

    best = np.zeros((2, len(candidates), 2))
    for _, (slot, options) in itertools.product(range(_SWEEPS), enumerate(candidates.values())):
        trials = np.repeat(best[:, None], len(options), axis=1)
        trials[:, :, slot] = options
        found = ask(trials, min(num_samples, _SEARCH_SAMPLES))
        scores = np.where(found.reliable, np.array([[1], [-1]]) * found.value, np.inf)
        best = trials[[0, 1], scores.argmin(axis=1)]
    return ask(best, num_samples)


def _candidates(
    design: Design, query: Bound, coupled: Collection[str]
) -> dict[tuple[str, str], np.ndarray]:
    """The twists to try, for each variable and each parent that differs between its worlds."""
    program, found = query.unfolded, {}
    uses = identification.copies(program, [program.target, program.given])
    for name in (name for name in design.graph.variables if name in coupled):
        inputs = [identification.parent_nodes(design.graph, program, node) for node in uses[name]]
        for parent in design.graph.parents(name):
            if len(sources := {program.nodes[each[parent]] for each in inputs}) == 1:
                continue
            variable = design[parent]
            values = (query.constants[at[0]][0] for op, _, at in sources if op == "constant")
            forced = np.unique([variable.read(jnp.asarray(value)) for value in values])
            seen = np.array(variable.knots or range(len(variable.field.labels)), float)
            cuts = (seen[1:] + seen[:-1]) / 2
            cuts = cuts[np.linspace(0.25, 0.75, _CUTS).dot(len(cuts)).astype(int)]
            cuts = np.unique([*cuts, *(forced[1:] + forced[:-1]) / 2, *forced + 1e-4])
            options = [(0, 0), *((t, _ONCE) for t in cuts), *((0.5, f) for f in _OFTEN)]
            found[name, parent] = np.array(options)
    return found


@planned
def _twisted(proxy: SCM, design: Design, slots: tuple[tuple[str, str], ...]) -> SCM:
    """The model with a dial for each slot. Its parameters are left for the caller to set."""

    def twist(name: str, dial: jax.Array, form: object, *inputs: jax.Array) -> ArrayLike:
        equation, flips = proxy.structure.equations[name], jnp.zeros(())
        for slot, (child, parent) in enumerate(slots):
            if child == name:
                state = design[parent].read(inputs[equation.inputs.index(parent)])
                flips += jnp.floor(dial[slot, 1] * (state - dial[slot, 0]))
        return equation.function(form, *inputs[:-1], inputs[-1] * (1 - 2 * (flips % 2)))

    equations = dict(proxy.structure.definitions)
    for name, _ in slots:
        names = (_DIAL, *proxy.structure.equations[name].names)
        equations[name] = names, functools.partial(twist, name)
    equations[_DIAL] = (), lambda: jnp.zeros((len(slots), 2))
    return SCM(proxy.noise, equations, design.domains, proxy.params)
