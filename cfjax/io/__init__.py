"""Saves and loads what cfjax has trained."""

import os

from cfjax.exom.trained import TrainedProposal
from cfjax.generators.tabular.estimator import CounterfactualGenerator
from cfjax.io import container, generators, proposals, proxies
from cfjax.proxies import Proxy

Saved = TrainedProposal | CounterfactualGenerator | Proxy


def save(trained: Saved, path: str | os.PathLike[str], /) -> None:
    """Writes a proposal, a proxy or a fitted generator to one file.

    An old file stays whole until the new one is complete.

    Args:
        trained: What `fit_proposal` or `fit_scm` gave, or a fitted `CounterfactualGenerator`.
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
    else:
        raise TypeError(
            "save takes a CounterfactualGenerator or what fit_proposal or fit_scm gave, and then "
            f"a path; got {type(trained).__name__}"
        )


def load(path: str | os.PathLike[str], /) -> Saved:
    """Reads what `save` wrote. It runs no code from the file.

    Args:
        path: The file.

    Returns:
        The proposal, proxy or generator, which gives the answers that it gave before.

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
    if header["kind"] == generators.KIND:
        return generators.put_together(header, tree)
    if header["kind"] == proxies.KIND:
        return proxies.put_together(header, tree)
    if header["kind"] not in proposals.KINDS:
        raise ValueError(
            f"{path} holds a {header['kind']}, which this cfjax cannot read: upgrade it"
        )
    return proposals.put_together(header, tree)
