"""Saves and loads what cfjax has trained."""

import os

from cfjax.exom.trained import TrainedProposal
from cfjax.fairness.decisions import UserModel
from cfjax.fairness.estimators import PCF
from cfjax.fairness.repairing import Repair
from cfjax.generators.tabular.estimator import CounterfactualGenerator
from cfjax.io import container, estimators, generators, proposals, proxies
from cfjax.proxies import Proxy

Saved = TrainedProposal | CounterfactualGenerator | Proxy | PCF | Repair


def save(trained: Saved, path: str | os.PathLike[str], /) -> None:
    """Writes a proposal, a proxy, or a fitted generator, `PCF` or `Repair` to one file.

    An old file stays whole until the new one is complete.

    Args:
        trained: What `fit_proposal` or `fit_scm` gave, or a fitted `CounterfactualGenerator`,
            `PCF` or `Repair`. The last two are saved without your model.
        path: The file, whose folder must exist. Its format is safetensors.

    Examples:
        >>> import jax, pandas as pd, cfjax
        >>> frame = pd.DataFrame({"x": [0, 1] * 100, "y": [0, 1, 0, 1, 0, 1, 1, 0] * 25})
        >>> proxy = cfjax.fit_scm(jax.random.key(0), frame, {"y": ["x"]})
        >>> cfjax.save(proxy, "proxy.safetensors")
    """
    if isinstance(trained, TrainedProposal):
        container.write(path, *proposals.take_apart(trained))
    elif isinstance(trained, CounterfactualGenerator):
        container.write(path, *generators.take_apart(trained))
    elif isinstance(trained, Proxy):
        container.write(path, *proxies.take_apart(trained))
    elif isinstance(trained, PCF | Repair):
        container.write(path, *estimators.take_apart(trained))
    else:
        raise TypeError(
            "save takes a CounterfactualGenerator, a PCF, a Repair or what fit_proposal or fit_scm "
            f"gave, and then a path; got {type(trained).__name__}"
        )


def load(path: str | os.PathLike[str], /, model: UserModel = None) -> Saved:
    """Reads what `save` wrote. It runs no code from the file.

    Args:
        path: The file.
        model: For a `PCF` or a `Repair`, the model that it was fitted to. Only its type, classes
            and feature names can be checked.

    Returns:
        What was saved, which gives the answers that it gave before.

    Raises:
        ValueError: If the file is damaged, is not cfjax's, or has a newer format.

    Examples:
        >>> import jax, pandas as pd, cfjax
        >>> frame = pd.DataFrame({"x": [0, 1] * 100, "y": [0, 1, 0, 1, 0, 1, 1, 0] * 25})
        >>> proxy = cfjax.fit_scm(jax.random.key(0), frame, {"y": ["x"]})
        >>> cfjax.save(proxy, "proxy.safetensors")
        >>> cfjax.load("proxy.safetensors").graph == proxy.graph
        True
    """
    header, tree = container.read(path)
    if header["kind"] in estimators.KINDS:
        return estimators.put_together(header, tree, model)
    if model is not None:
        raise ValueError(f"{path} holds a {header['kind']}, which takes no model")
    if header["kind"] == generators.KIND:
        return generators.put_together(header, tree)
    if header["kind"] == proxies.KIND:
        return proxies.put_together(header, tree)
    if header["kind"] not in proposals.KINDS:
        raise ValueError(
            f"{path} holds a {header['kind']}, which this cfjax cannot read: upgrade it"
        )
    return proposals.put_together(header, tree)
