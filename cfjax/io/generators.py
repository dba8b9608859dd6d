"""A generator's header has its settings, its schema, its stages' designs and what its fit found.

A record is {"type": its class, "fields": {...}}, and only the classes listed here are ever built.
"""

import dataclasses
from typing import Any

import numpy as np
from flax import serialization
from sklearn.utils.validation import check_is_fitted

from cfjax import generators
from cfjax.generators.tabular.check import Check
from cfjax.generators.tabular.estimator import CounterfactualGenerator
from cfjax.generators.tabular.fitted import Fitted
from cfjax.generators.tabular.stages import Stage
from cfjax.nn import Training
from cfjax.tables import Column, Layout
from cfjax.tables.fields import Field
from cfjax.tables.groups import Groups
from cfjax.tables.imputation import Imputer
from cfjax.tables.scales import Grid, Smooth
from cfjax.tables.schema import Schema

KIND = "generator"

_DESIGNS = ("CVAE", "DCEVAE", "ILDFlow", "ILDVAE", "Shift", "Transport", "TriangularFlow")
_TYPES = {name: getattr(generators, name) for name in _DESIGNS} | {
    kind.__name__: kind
    for kind in (Check, Column, Field, Grid, Groups, Layout, Schema, Smooth, Training)
}
_FINDINGS = ("method_", "reason_", "check_", "_rows", "_repeats")


def take_apart(generator: CounterfactualGenerator) -> tuple[dict, dict]:
    """The header and the arrays."""
    check_is_fitted(generator)
    fitted, settings = generator._fitted, generator.get_params()
    if isinstance(settings["random_state"], np.random.RandomState):
        settings["random_state"] = None
    header = {
        "kind": KIND,
        "settings": settings,
        "findings": {name: getattr(generator, name) for name in _FINDINGS},
        "schema": fitted.schema,
        "seed": fitted.seed,
        "stages": fitted.generators,
    }
    tree = {
        "imputer": fitted.imputer._asdict(),
        "propensity": fitted.propensity,
        "stages": serialization.to_state_dict([stage.params for stage in fitted.stages]),
    }
    return {name: _to_json(value) for name, value in header.items()}, tree


def put_together(header: dict, tree: dict) -> CounterfactualGenerator:
    """The inverse of `take_apart`."""
    header = {name: _from_json(value) for name, value in header.items()}
    stages = tuple(map(Stage, header["stages"], _restore_tuples(tree.get("stages", ()))))
    imputer = Imputer(**tree["imputer"])
    generator = CounterfactualGenerator(**header["settings"])
    generator._fitted = Fitted(
        header["schema"], imputer, tree["propensity"], header["seed"], stages
    )
    for name in _FINDINGS:
        setattr(generator, name, header["findings"][name])
    return generator


def _to_json(value: Any) -> Any:  # noqa: ANN401
    if _TYPES.get(type(value).__name__) is type(value):
        skipped = ("parent", "name") if isinstance(value, generators.Generator) else ()
        names = (field.name for field in dataclasses.fields(value) if field.name not in skipped)
        return {
            "type": type(value).__name__,
            "fields": {n: _to_json(getattr(value, n)) for n in names},
        }
    if isinstance(value, dict):
        return {"type": "dict", "fields": {name: _to_json(item) for name, item in value.items()}}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if np.iterable(value):
        return [_to_json(item) for item in value]
    raise TypeError(f"cannot save {value!r}; use pickle for a generator with a method of your own")


def _from_json(value: Any) -> Any:  # noqa: ANN401
    if isinstance(value, dict):
        fields = {name: _from_json(item) for name, item in value["fields"].items()}
        return fields if value["type"] == "dict" else _TYPES[value["type"]](**fields)
    return tuple(map(_from_json, value)) if isinstance(value, list) else value


def _restore_tuples(tree: Any) -> Any:  # noqa: ANN401
    if not isinstance(tree, dict):
        return tree
    tree = {name: _restore_tuples(item) for name, item in tree.items()}
    return tuple(tree[str(i)] for i in range(len(tree))) if "0" in tree else tree
