"""cfjax beside DoWhy's `gcm`, each in a new Python: fit a table's graph, and move its rows."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd

from experiments._problems import table_models, tables

_START = """
import sys, pandas as pd
frame, graph = pd.read_pickle(sys.argv[1])
other = {"a": "b", "b": "a"}
"""
_CFJAX = """
import jax, cfjax
proxy = cfjax.fit_scm(key := jax.random.key(0), frame, graph)
do = {"group": frame["group"].map(other)}
cfjax.counterfactual(key, proxy, frame, do).to_pickle(sys.argv[2])
"""
_DOWHY = """
from joblib.externals import loky
from experiments._baselines import dowhy
dowhy.fit(frame, graph, {!r})(frame, other.__getitem__).to_pickle(sys.argv[2])
loky.get_reusable_executor().shutdown()  # or this process waits minutes for DoWhy's workers
"""
_SCRIPTS = {"cfjax": _CFJAX, "DoWhy": _DOWHY.format("GOOD"), "DoWhy, linear": _DOWHY.format(None)}


def compare(rows: int, columns: int) -> Iterator[dict[str, object]]:
    """On the chain table's first columns."""
    table = tables.simulate(tables.TABLES["chain"], np.random.default_rng(0), rows)
    names = (table.order or [])[: columns - 1]
    frame, (first, second) = table.observed[["group", *names]], (x[names] for x in table.worlds)
    truth = first.where(frame["group"] == "b", second, axis=0)
    with tempfile.TemporaryDirectory() as folder:
        source, moved = Path(folder, "table"), Path(folder, "moved")
        pd.to_pickle((frame, nx.DiGraph(table_models.graph("chain").subgraph(frame))), source)
        for way, script in _SCRIPTS.items():
            start = time.perf_counter()
            subprocess.run([sys.executable, "-c", _START + script, source, moved], check=True)
            seconds = time.perf_counter() - start
            gaps = (pd.read_pickle(moved)[names] - truth) / frame[names].std()
            error = (gaps**2).mean(axis=None) ** 0.5
            yield {"way": way, "seconds": seconds, "accuracy": "RMSE / sd", "value": error}
