"""A proxy's header has its `design` and `findings`. Its arrays are under each variable's place."""

from cfjax.io.records import from_json, to_json
from cfjax.nn.masked import Weights
from cfjax.nn.ordered import Curves
from cfjax.proxies import Proxy
from cfjax.proxies.mechanisms import Mechanism, Network
from cfjax.proxies.training import Findings

KIND = "proxy"


def take_apart(proxy: Proxy) -> tuple[dict, dict]:
    """The header and the arrays."""
    tree = {}
    for place, name in enumerate(proxy._design.graph.variables):
        (weights, deep), curves = proxy._mechanisms[name]
        own = {"weights": weights._asdict(), "deep": deep}
        tree[str(place)] = own if curves is None else own | {"curves": curves._asdict()}
    design, findings = to_json(proxy._design), to_json(proxy._findings._asdict())
    return {"kind": KIND, "design": design, "findings": findings}, tree


def put_together(header: dict, tree: dict) -> Proxy:
    """The inverse of `take_apart`."""
    design, mechanisms = from_json(header["design"]), {}
    for place, name in enumerate(design.graph.variables):
        own = tree[str(place)]
        curves = Curves(**own["curves"]) if "curves" in own else None
        mechanisms[name] = Mechanism(Network(Weights(**own["weights"]), own["deep"]), curves)
    return Proxy(design, mechanisms, Findings(**from_json(header["findings"])))
