"""A generator's header has its settings, its schema, its stages' designs and what its fit found.

One that runs on a proxy has that proxy's header and arrays too, under "proxy".
"""

import copy
from typing import Any

import numpy as np
from flax import serialization
from sklearn.utils.validation import check_is_fitted

from cfjax.generators.tabular.causal import Causal
from cfjax.generators.tabular.embedding import Embedding
from cfjax.generators.tabular.estimator import CounterfactualGenerator
from cfjax.generators.tabular.fitted import Fitted
from cfjax.generators.tabular.stages import Stage
from cfjax.io import proxies
from cfjax.io.records import from_json, to_json
from cfjax.proxies import Proxy
from cfjax.tables.imputation import Imputer

KIND = "generator"

_FINDINGS = ("method_", "reason_", "check_", "_rows", "_repeats")
_LATER_FINDINGS = (
    "pair_check_",
    "reading_",
    "_pair_keys",
    "_beside",
    "_digest",
)  # which version 1 lacks


def take_apart(generator: CounterfactualGenerator) -> tuple[dict, dict]:
    """The header and the arrays."""
    check_is_fitted(generator)
    fitted, settings = generator._fitted, generator.get_params()
    if fitted.edit:
        raise TypeError("cannot save a generator whose edit is your own code: fit it again")
    if isinstance(settings["random_state"], np.random.RandomState):
        settings["random_state"] = None
    header: dict = {
        "kind": KIND,
        "settings": settings,
        "findings": {name: getattr(generator, name) for name in _FINDINGS + _LATER_FINDINGS},
        "source": fitted.source,
        "schema": fitted.schema,
        "seed": fitted.seed,
        "stages": fitted.generators,
    }
    tree: dict = {
        "imputer": fitted.imputer._asdict(),
        "propensity": fitted.propensity,
        "stages": serialization.to_state_dict([stage.params for stage in fitted.stages]),
    }
    if fitted.embedding:
        tree["embedding"] = serialization.to_state_dict(fitted.embedding.arrays)
    more = {}
    if fitted.causal:
        if not isinstance(model := fitted.causal.model, Proxy):
            raise TypeError("cannot save a generator whose SCM is your own code: fit it again")
        graph = None if fitted.causal.is_given else model.graph
        settings |= {"graph": graph, "confounded": (), "scm": None}
        more["proxy"], tree["proxy"] = proxies.take_apart(model)
    return {name: to_json(value) for name, value in header.items()} | more, tree


def put_together(header: dict, tree: dict) -> CounterfactualGenerator:
    """The inverse of `take_apart`."""
    if header["version"] == 1:
        header, tree = _from_version_1(header, tree)
    proxy = proxies.put_together(header["proxy"], tree["proxy"]) if "proxy" in header else None
    header = {name: from_json(value) for name, value in header.items() if name != "proxy"}
    stages = tuple(map(Stage, header["stages"], _restore_tuples(tree.get("stages", ()))))
    imputer = Imputer(**tree["imputer"])
    generator = CounterfactualGenerator(**header["settings"])
    if proxy and generator.graph is None:
        generator.scm = proxy
    causal = Causal(header["schema"], proxy, generator.scm is not None) if proxy else None
    embedding = (
        Embedding.restore(_restore_tuples(tree["embedding"])) if "embedding" in tree else None
    )
    parts = header["schema"], imputer, tree["propensity"], header["seed"], stages, causal, embedding
    generator._fitted = Fitted(*parts, source=header.get("source", "groups"))
    for name in header["findings"].keys() & {*_FINDINGS, *_LATER_FINDINGS}:
        setattr(generator, name, header["findings"][name])
    return generator


def _from_version_1(header: dict, tree: dict) -> tuple[dict, dict]:
    """It had no rules, so every field is a part, and its stand-ins had no spread."""
    header, centres = copy.deepcopy(header), tree["imputer"]["centres"]
    schema = header["schema"]["fields"]
    schema["encoding"] = {"type": "Encoding", "fields": {"parts": schema["fields"]}}
    return header, tree | {"imputer": tree["imputer"] | {"residuals": 0 * centres[:, None]}}


def _restore_tuples(tree: Any) -> Any:  # noqa: ANN401
    if not isinstance(tree, dict):
        return tree
    tree = {name: _restore_tuples(item) for name, item in tree.items()}
    return tuple(tree[str(i)] for i in range(len(tree))) if "0" in tree else tree
