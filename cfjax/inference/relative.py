"""The values of relative interventions, such as `do={"x": x + 1}`."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from cfjax._checks import is_traced
from cfjax._devices import float64
from cfjax._internals import untraced
from cfjax.inference.host.runner import Runner
from cfjax.scm import SCM, Quantity, Var
from cfjax.scm.binding import Binder, Bound
from cfjax.scm.structure import Values


def of_units(model: SCM, do: Mapping[str, Quantity], noise: Values, count: int) -> Values:
    """For the units that have this noise. It may also give some of their variables."""
    bound, nodes = _bind(binder := Binder(model), do, count)
    program = bound.unfolded
    if is_traced(noise, model, bound.constants) or model.structure.closes_over_tracer:
        found = jax.vmap(lambda u, own: program.evaluate(u, own, nodes))(
            noise, bound.expand((count,))
        )
        return {name: found[x] for name, x in zip(do, nodes, strict=True)}
    known = {x: noise[name] for x, (op, _, name) in enumerate(program.nodes) if op == "noise"}
    return dict(zip(do, _compute(bound, nodes, known | _known(binder, noise), count), strict=True))


def of_rows(
    model: SCM, do: Mapping[str, Quantity], rows: Mapping[str, np.ndarray], count: int
) -> Values:
    """For rows of some variables, with all the digits of their cells."""
    if not do:
        return {}
    with float64() if model.structure.runs_in_double else contextlib.nullcontext():
        bound, nodes = _bind(binder := Binder(model.bare()), do, count)
        known = _known(binder, rows)
        for node in bound.unfolded.ancestors(nodes, known):
            if binder.nodes[node].op == "noise":
                raise ValueError(
                    "a quantity in do must follow from the frame's columns; this one rests on the "
                    f"noise {binder.nodes[node].detail!r}"
                )
        known = {
            x: cells.astype(binder.types[binder.nodes[x].detail].dtype)
            for x, cells in known.items()
        }
        return dict(zip(do, _compute(bound, nodes, known, count), strict=True))


def _known(binder: Binder, values: Mapping[str, Any]) -> dict[int, Any]:
    """Factual values, by their nodes."""
    keys = {(name, frozenset[Any]()): x for name, x in values.items()}
    return {binder.memo[key]: x for key, x in keys.items() if key in binder.memo}


def _bind(binder: Binder, do: Mapping[str, Quantity], count: int) -> tuple[Bound, list[int]]:
    nodes = [binder.node(Var(name).do(**{name: x})) for name, x in do.items()]
    bound = binder.bound(nodes[0], binder.join("&", []))
    if bound.shape not in ((), (count,)):
        raise ValueError(
            f"an array in do needs {count} values, one for each; got shape {bound.shape}"
        )
    return bound, nodes


@np.errstate(all="ignore")
def _compute(bound: Bound, nodes: list[int], known: dict, count: int) -> list:
    program, constants = bound.unfolded, bound.expand(bound.shape)
    known |= {x: constants[y[0]] for x, (op, _, y) in enumerate(program.nodes) if op == "constant"}
    with untraced():
        Runner(program).compute(program.ancestors(nodes, known), known)
    return [np.broadcast_to(known[x], (count, *known[x].shape[1:])) for x in nodes]
