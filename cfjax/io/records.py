"""Settings as JSON.

A record is {"type": its class, "fields": {...}}, and only the classes listed here are ever built.
"""

import dataclasses
from typing import Any

import numpy as np

from cfjax import generators
from cfjax.generators.tabular.check import Check
from cfjax.generators.tabular.paired import Paired
from cfjax.generators.tabular.pairs import PairCheck
from cfjax.generators.tabular.regressions import Regressions
from cfjax.nn import Training
from cfjax.proxies.design import Design
from cfjax.proxies.mechanisms.basis import Basis
from cfjax.proxies.mechanisms.labels import Labels
from cfjax.proxies.mechanisms.ordered import Ordered
from cfjax.proxies.mechanisms.saturated import LabelTable, StepTable
from cfjax.proxies.variables import Variable
from cfjax.scm import Graph
from cfjax.tables import Column, Layout, rules
from cfjax.tables.bands import Bands
from cfjax.tables.block import Block
from cfjax.tables.codes import Code
from cfjax.tables.encoding import Encoding
from cfjax.tables.fields import Field
from cfjax.tables.groups import Groups
from cfjax.tables.scales import Grid, Smooth
from cfjax.tables.schema import Schema

_DESIGNS = ("CVAE", "DCEVAE", "ILDFlow", "ILDVAE", "Shift", "Transport", "TriangularFlow")
_TYPES = {name: getattr(generators, name) for name in _DESIGNS}
_TYPES |= {kind.__name__: kind for kind in (Column, Field, Grid, Groups, Layout, Schema, Smooth)}
_TYPES |= {
    kind.__name__: kind for kind in (Bands, Check, Design, Graph, Regressions, Training, Variable)
}
_TYPES |= {kind.__name__: kind for kind in (Basis, Labels, LabelTable, Ordered, StepTable)}
_TYPES |= {kind.__name__: kind for kind in (Block, PairCheck, Paired)}
_RULES = ("Exclusion", "Lookup", "OneHot", "Order", "Range", "Sum", "Support")
_TYPES |= {name: getattr(rules, name) for name in _RULES} | {"Code": Code, "Encoding": Encoding}


def to_json(value: Any) -> Any:  # noqa: ANN401
    """What `json` can write."""
    if _TYPES.get(type(value).__name__) is type(value):
        skipped = ("parent", "name") if isinstance(value, generators.Generator) else ()
        names = (field.name for field in dataclasses.fields(value) if field.name not in skipped)
        return {
            "type": type(value).__name__,
            "fields": {n: to_json(getattr(value, n)) for n in names},
        }
    if isinstance(value, dict):
        return {"type": "dict", "fields": {name: to_json(item) for name, item in value.items()}}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if np.iterable(value):
        return [to_json(item) for item in value]
    raise TypeError(f"cannot save {value!r}; use pickle for a generator with a method of your own")


def from_json(value: Any) -> Any:  # noqa: ANN401
    """The inverse of `to_json`, with tuples for lists."""
    if isinstance(value, dict):
        fields = {name: from_json(item) for name, item in value["fields"].items()}
        return fields if value["type"] == "dict" else _TYPES[value["type"]](**fields)
    return tuple(map(from_json, value)) if isinstance(value, list) else value
