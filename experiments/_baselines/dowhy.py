"""PCF with the counterfactuals of DoWhy's `gcm`, which is in the extra `peers`."""

from collections.abc import Callable

import networkx as nx
import numpy as np
import pandas as pd


def fit(
    frame: pd.DataFrame, graph: nx.DiGraph, quality: str | None = "BETTER"
) -> Callable[[pd.DataFrame, Callable[[str], str]], pd.DataFrame]:
    """A function that moves rows, given each group's new one.

    DoWhy chooses the mechanisms, with that `quality` of search. With None, they are all linear.

    Raises:
        NotImplementedError: If a caused column has labels, whose noise `gcm` cannot infer.
    """
    from dowhy import gcm

    if labelled := [n for n in frame.select_dtypes(exclude="number") if graph.in_degree(n)]:
        raise NotImplementedError(f"gcm cannot infer the noise of the label {labelled[0]!r}")
    gcm.config.disable_progress_bars()
    gcm.util.general.set_random_seed(0)
    model = gcm.InvertibleStructuralCausalModel(graph)
    for name in () if quality else graph:
        linear = gcm.AdditiveNoiseModel(gcm.ml.create_linear_regressor())
        model.set_causal_mechanism(
            name, linear if graph.in_degree(name) else gcm.EmpiricalDistribution()
        )
    if quality:
        gcm.auto.assign_causal_mechanisms(model, frame, quality=gcm.auto.AssignmentQuality[quality])
    gcm.fit(model, frame)

    def move(rows: pd.DataFrame, to: Callable[[str], str]) -> pd.DataFrame:
        return gcm.counterfactual_samples(model, {"group": to}, observed_data=rows)[rows.columns]

    return move


def pcf(move: Callable, predict: Callable, shares: pd.Series, rows: pd.DataFrame) -> np.ndarray:
    """The mean prediction over the groups."""
    worlds = (move(rows, lambda _, to=group: to) for group in shares.index)
    return shares.to_numpy() @ np.array([predict(world) for world in worlds])
