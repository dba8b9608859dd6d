"""The generators by name."""

from collections.abc import Callable

from cfjax._checks import check_choice
from cfjax.generators.base import Generator
from cfjax.generators.cvae import CVAE
from cfjax.generators.dcevae import DCEVAE
from cfjax.generators.ild_flow import ILDFlow
from cfjax.generators.ild_vae import ILDVAE
from cfjax.generators.shift import Shift
from cfjax.generators.transport import Transport
from cfjax.generators.triangular import TriangularFlow
from cfjax.tables import Layout


def _ild(layout: Layout, num_groups: int) -> Generator:
    return (ILDFlow if layout.moves_continuously else ILDVAE)(layout, num_groups)


GENERATORS: dict[str, Callable[[Layout, int], Generator]] = {
    "shift": Shift,
    "cvae": CVAE,
    "dcevae": DCEVAE,
    "ild": _ild,
    "ild_flow": ILDFlow,
    "ild_vae": ILDVAE,
    "transport": Transport,
    "triangular": TriangularFlow,
}


def make(name: str, layout: Layout, num_groups: int = 2) -> Generator:
    """A generator with its default settings.

    Args:
        name: "shift", "transport", "triangular", "cvae", "dcevae", "ild_flow", "ild_vae" or "ild",
            which is the flow if the affected columns are continuous and the VAE otherwise.
        layout: The columns of a row.
        num_groups: The number of values of the sensitive attribute.

    Returns:
        An unfitted generator.

    Examples:
        >>> from cfjax import generators, tables
        >>> type(generators.make("ild", tables.Layout.continuous(2))).__name__
        'ILDFlow'
    """
    check_choice("generator", name, GENERATORS)
    return GENERATORS[name](layout, num_groups)
