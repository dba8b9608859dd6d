"""What a report records for the file, and the report as JSON."""

import dataclasses
import hashlib
import importlib.metadata
import json
import math
import platform
from typing import Any

import numpy as np
import pandas as pd

from cfjax._version import __version__
from cfjax.fairness.auditing import words
from cfjax.fairness.auditing.figures import Figures
from cfjax.generators.tabular.estimator import CounterfactualGenerator
from cfjax.tables import cells, frames
from cfjax.tables.schema import names_of

SCHEMA = 1
_LIBRARIES = "jax", "numpy", "pandas", "scikit-learn", "scipy"
_UNSHARED = "top_rows", "row_effects", "generator", "outputs", "record", "notes"


def of(
    model: object,
    generator: CounterfactualGenerator,
    given: dict[str, Any],
    settings: dict,
    rows: dict[str, int],
) -> dict[str, Any]:
    """The versions, settings, row counts and hashes of an audit of the `given` data."""
    weights = given["sample_weight"]
    name = getattr(model, "__qualname__", type(model).__qualname__)
    causal = generator._fitted.causal
    weighting = "counts" if weights is not None and frames.are_counts(weights) else "survey"
    return plain(
        {
            "versions": {"cfjax": __version__, "python": platform.python_version()}
            | {library: importlib.metadata.version(library) for library in _LIBRARIES},
            "settings": {
                "model": "recorded decisions" if "decisions" in given else name,
                "sensitive": generator._fitted.schema.groups.names,
                **settings,
                "weights": None if weights is None else weighting,
                "method": generator.method_,
                "generator_random_state": generator.random_state,
                "unaffected": generator.unaffected_,
                "label_unaffected": generator.label_unaffected,
                "order": names_of(generator.order) or None,
                "allowed": names_of(generator.allowed) or None,
                "edges": causal and [" → ".join(x) for x in causal.replay.abduction.graph.edges],
            },
            "rows": {"given": len(given["X"]), "generator": generator._rows[0], **rows},
            "columns": [*map(str, given["X"].columns)],
            "sha256": {name: digest(x) for name, x in given.items() if x is not None},
        }
    )


def digest(table: pd.DataFrame | np.ndarray) -> str:
    """The SHA-256 of a table's column names and cells, in their order. The index plays no part."""
    found = hashlib.sha256()
    for name, column in pd.DataFrame(table).items():
        found.update(json.dumps(str(name)).encode())
        column = cells.dense(column)
        if isinstance(column.dtype, np.dtype) and column.dtype.kind == "f":
            numbers = column.to_numpy("<f8")
            found.update(np.where(np.isnan(numbers), np.nan, numbers + 0.0).tobytes())
            continue
        codes, distinct = pd.factorize(column if cells.form_of(column) else column.map(str))
        found.update(json.dumps([*map(str, distinct)]).encode() + codes.astype("<i8").tobytes())
    return found.hexdigest()


def as_json(report: Figures) -> str:
    """The figures of every output, and no cell or row of the table."""
    fields = [field.name for field in dataclasses.fields(report)]
    names = [name for name in fields if name not in _UNSHARED and not name.startswith("_")]

    def figures(one: Figures) -> dict[str, Any]:
        return {"summary": " ".join(words.sentences(one))} | {x: getattr(one, x) for x in names}

    found = {
        "schema": SCHEMA,
        **figures(report),
        "outputs": [*map(figures, report.outputs.values())],
    }
    found |= {"notes": report.notes, "record": report.record}
    return json.dumps(plain(found), indent=2, allow_nan=False) + "\n"


def plain(value: Any) -> Any:  # noqa: ANN401
    """What JSON can hold. A table is a list of rows, and a number that is not finite is None."""
    if isinstance(value, pd.DataFrame):
        value = value.reset_index(drop=value.index.names == [None]).to_dict("records")
    if isinstance(value, dict):
        return {str(name): plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(plain, value)]
    if value is None or value is pd.NA:
        return None
    value = cells.plain(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value
