"""A fitted `PCF` or `Repair`, without the user's model, which is given again at loading.

The header has the settings, the columns, and how the model's outputs are read and decided. The
generator's header and arrays are under "generator". The two tables without a person's row in them
are Arrow streams: a polars table's schema, and the attribute that an unaware repair fills in.
"""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from cfjax.fairness.decisions import Rule, UserModel
from cfjax.fairness.estimators import PCF
from cfjax.fairness.models import Output, Outputs
from cfjax.fairness.repairing import Repair
from cfjax.fairness.repairing.fitting import Mixture
from cfjax.fairness.repairing.network import Networks
from cfjax.fairness.repairing.predictors import Predictors, Scale
from cfjax.io import generators
from cfjax.io.records import from_json, to_json
from cfjax.tables.metered import Metered

KINDS: dict[str, type[PCF | Repair]] = {"pcf": PCF, "repair": Repair}

_FINDINGS = {
    "pcf": ("_gives_probabilities", "reading_"),
    "repair": ("_gives_probabilities", "reading_", "effect_", "_graders", "_left_out", "_limit"),
}


def take_apart(fair: PCF | Repair) -> tuple[dict, dict]:
    """The header and the arrays."""
    fair._check_fitted()
    kind, outputs = "pcf" if isinstance(fair, PCF) else "repair", fair._outputs
    settings = fair.get_params(deep=False) | {"model": None, "generator": None}
    if isinstance(settings["random_state"], np.random.RandomState):
        settings["random_state"] = None
    tree: dict[str, Any] = {}
    header = {
        "kind": kind,
        "settings": settings,
        "findings": {name: getattr(fair, name) for name in _FINDINGS[kind]},
        "columns": list(fair._columns),
        "model": _describe(fair.model),
        "outputs": {"columns": outputs.columns, "lists": outputs.lists, "decides": outputs.decides},
        "parts": [*map(_part, outputs.parts)],
        "dtype": outputs.template.dtype.str if isinstance(outputs.template, np.ndarray) else None,
    }
    if not isinstance(outputs.template, pd.DataFrame | np.ndarray):
        tree["polars"] = _stream(outputs.template.to_arrow())
    if isinstance(fair, Repair):
        predictors = fair._mixture.predictors
        header["results"] = fair.results_.reset_index().to_dict("list")
        tree |= {"weights": fair._mixture.weights, "scale": predictors.scale._asdict()}
        tree["networks"] = predictors.networks._asdict()  # type: ignore[union-attr]
        if fair._filler is not None:
            tree["shares"] = predictors.shares
            tree["attribute"] = _stream(pa.Table.from_pandas(fair._filler.rename(columns=str)))
    generator, tree["generator"] = generators.take_apart(fair.generator_)
    return {name: to_json(value) for name, value in header.items()} | {"generator": generator}, tree


def put_together(header: dict, tree: dict, model: UserModel) -> PCF | Repair:
    """The inverse of `take_apart`."""
    generator = generators.put_together(
        header["generator"] | {"version": header["version"]}, tree["generator"]
    )
    header = {name: from_json(value) for name, value in header.items() if name != "generator"}
    for what, saved in header["model"].items():
        if model is None:
            raise ValueError(
                f"the file holds no model: pass model=, the {saved} that it was fitted to"
            )
        if (given := from_json(to_json(_describe(model)[what]))) != saved:
            raise ValueError(f"the model's {what} must be as in fit, {saved!r}; got {given!r}")
    fair = KINDS[header["kind"]](**header["settings"] | {"model": model, "generator": generator})
    fair._keep(generator, pd.Index(header["columns"]))
    fair.__dict__.update(header["findings"])
    template: Any = pd.DataFrame() if header["dtype"] is None else np.empty((0, 0), header["dtype"])
    if "polars" in tree:
        import polars

        template = polars.DataFrame(_table(tree["polars"]))
    parts = tuple(map(_output, header["parts"]))
    fair._outputs = Outputs(model, template=template, parts=parts, **header["outputs"])
    if isinstance(fair, Repair):
        results = pd.DataFrame(header["results"])
        fair.results_ = results.set_index([x for x in ("predictor", "output") if x in results])
        learned = Scale(**tree["scale"]), tree.get("shares"), Networks(**tree["networks"])
        predictors = Predictors(fair._outputs, generator._fitted, *learned)
        fair._mixture, fair._filler = Mixture(predictors, tree["weights"]), None
        if "attribute" in tree:
            names = {str(name): name for name in fair._columns}
            fair._filler = _table(tree["attribute"]).to_pandas().rename(columns=names)
    return fair


def _describe(model: UserModel) -> dict[str, object]:
    """What tells another model from this one, with no row to try it on."""
    classes = getattr(model, "classes_", ())
    return {
        "type": type(model.model if isinstance(model, Metered) else model).__name__
        if hasattr(model, "predict")
        else "function",
        "classes": [np.asarray(x).tolist() for x in classes],
        "features": [*map(str, getattr(model, "feature_names_in_", ()))],
    }


def _part(part: Output) -> dict:
    if (rule := part.rule) is None:
        return part._asdict()
    labels = {"labels": rule.labels.tolist(), "dtype": rule.labels.dtype.str}
    return part._asdict() | {"rule": rule._asdict() | labels}


def _output(part: dict) -> Output:
    if (rule := part["rule"]) is not None:
        rule = Rule(
            np.array(rule["labels"], rule["dtype"]), np.array(rule["utilities"]), rule["is_whole"]
        )
    return Output(part["name"], part["size"], rule)


def _stream(table: pa.Table) -> np.ndarray:
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table)
    return np.frombuffer(sink.getvalue(), np.uint8)


def _table(stream: np.ndarray) -> pa.Table:
    return pa.ipc.open_stream(stream.tobytes()).read_all()
