"""Picks a table or a regression for a variable. Neither needs any compiling."""

from collections.abc import Sequence

from cfjax.proxies.data import Data
from cfjax.proxies.design import Design
from cfjax.proxies.fitting import tables
from cfjax.proxies.fitting.labels import LabelFit
from cfjax.proxies.fitting.ordered import OrderedFit

Learner = tables.TableFit | LabelFit | OrderedFit
SWEEPS = 20  # at most


def learner(
    design: Design, name: str, parents: Sequence[str], sample: Data, rows: float
) -> Learner:
    """For a table that is worth so many `rows`, of which `sample` has some with no gaps."""
    if tables.suits(design, [name], parents, rows):
        return tables.TableFit(design, name, parents)
    kind = LabelFit if design[name].field.scale is None else OrderedFit
    return kind(design[name], [design[parent] for parent in parents], sample, rows)
