"""A proxy's header has its `design` and `findings`. Its arrays are under each variable's place.

A network is all that format 1 has. Any other mechanism, or a network's stand-in, is a record in
the header's `mechanisms`, with its "arrays" beside the variable's "errors". Counts are "tallies".
"""

from typing import Any

import jax
import numpy as np

from cfjax.io.records import from_json, to_json
from cfjax.nn.masked import Weights
from cfjax.nn.ordered import Curves
from cfjax.proxies import Proxy
from cfjax.proxies.fitting.findings import Findings, Fit
from cfjax.proxies.fitting.tables import Tally
from cfjax.proxies.mechanisms.neural import Network, Neural
from cfjax.proxies.runs import Mechanisms

KIND = "proxy"


def take_apart(proxy: Proxy) -> tuple[dict, dict]:
    """The header and the arrays."""
    fit, tree, records = proxy._fit, dict[str, Any](), {}
    for place, name in enumerate(fit.design.graph.variables):
        own: dict[str, Any] = {"arrays": {}}
        if isinstance(mechanism := fit.mechanisms[name], Neural):
            (weights, deep), curves = mechanism
            own |= {"weights": weights._asdict(), "deep": deep}
            own |= {} if curves is None else {"curves": curves._asdict()}
            mechanism = (fit.stand_ins or {}).get(name, mechanism)
        if not isinstance(mechanism, Neural):
            records[str(place)] = to_json(_without_arrays(mechanism, own["arrays"]))
        own["law_errors"] = dict((fit.law_errors or {}).get(name, {}))
        tree[str(place)] = own | ({"errors": dict(fit.errors[name])} if fit.errors else {})
    tree["tallies"] = {
        str(place): {"counts": x.counts, "squares": x.squares}
        for place, x in enumerate(fit.tallies)
    }
    header = {"design": fit.design, "findings": fit.findings._asdict()}
    header |= {"has_errors": bool(fit.errors), "tallies": [x.names for x in fit.tallies]}
    return {"kind": KIND, "mechanisms": records} | {n: to_json(x) for n, x in header.items()}, tree


def put_together(header: dict, tree: dict) -> Proxy:
    """The inverse of `take_apart`."""
    design, errors, of_laws = from_json(header["design"]), {}, dict[str, dict]()
    mechanisms, stand_ins = Mechanisms(), Mechanisms()
    for place, name in enumerate(design.graph.variables):
        own = tree[str(place)]
        if "arrays" in own:
            record = from_json(header["mechanisms"][str(place)])
            home = stand_ins if "weights" in own else mechanisms
            home[name] = jax.tree.map(own["arrays"].__getitem__, record)
        if "weights" in own:
            curves = Curves(**own["curves"]) if "curves" in own else None
            mechanisms[name] = Neural(Network(Weights(**own["weights"]), own["deep"]), curves)
        errors[name] = own.get("errors", {})
        of_laws |= {name: own["law_errors"]} if "law_errors" in own else {}
    names = enumerate(header.get("tallies", ()))
    tallies = tuple(Tally(tuple(x), **tree["tallies"][str(place)]) for place, x in names)
    findings = Findings(**from_json(header["findings"]))
    return Proxy(
        Fit(
            design,
            mechanisms,
            findings,
            errors if header.get("has_errors") else None,
            of_laws,
            stand_ins,
            tallies,
        )
    )


def _without_arrays(mechanism: Any, arrays: dict[str, np.ndarray]) -> Any:  # noqa: ANN401
    """With each array's name in its place."""

    def name(array: np.ndarray) -> str:
        arrays[key := str(len(arrays))] = array
        return key

    return jax.tree.map(name, mechanism)
