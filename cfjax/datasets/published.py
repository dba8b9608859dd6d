"""The generators' settings in the papers.

The "shared" protocol follows Zhou, Bai and Inouye (2024), and "resampled" follows Zhou, Liu, Bai,
Gao, Kocaoglu and Inouye (2024). Where one paper gives no setting, the other's is used.
"""

import dataclasses
from typing import Any, Literal, get_args

from cfjax._checks import check_choice
from cfjax.generators import CVAE, DCEVAE, ILDVAE
from cfjax.generators.vae import VAE
from cfjax.nn import Training
from cfjax.tables import Layout

Dataset = Literal["law", "adult"]
Protocol = Literal["shared", "resampled"]

PAPER_GENERATORS = ("cvae", "dcevae", "ild")

_TRAINING = Training(
    epochs=2000, steps_per_epoch=None, learning_rate=1e-3, decay=False, patience=30
)
_DCEVAE_TRAINING = dataclasses.replace(_TRAINING, epochs=500, learning_rate=1e-4)


def paper_generator(
    name: str, layout: Layout, dataset: Dataset, protocol: Protocol = "shared"
) -> VAE:
    """A generator with the settings that the papers' authors ran it with.

    Args:
        name: "cvae", "dcevae" or "ild".
        layout: The columns of a row.
        dataset: "law" or "adult".
        protocol: "shared" follows the first paper below, and "resampled" the second.

    Returns:
        An unfitted generator.

    Examples:
        >>> from cfjax import datasets, tables
        >>> datasets.paper_generator("cvae", tables.Layout.continuous(2), "law").latent_size
        3

    References:
        Zhou, Bai and Inouye, *Improving Practical Counterfactual Fairness with Limited Causal
        Knowledge*, 2024.

        Zhou, Liu, Bai, Gao, Kocaoglu and Inouye, *Counterfactual Fairness by Combining Factual and
        Counterfactual Predictions*, 2024.
    """
    check_choice("a generator with the paper's settings", name, PAPER_GENERATORS)
    check_choice("dataset", dataset, get_args(Dataset))
    check_choice("protocol", protocol, get_args(Protocol))
    latent_size = 3 if dataset == "law" else 7
    common: dict[str, Any] = {
        "training": _TRAINING,
        "latent_size": latent_size,
        "residual": "dropped" if (dataset, protocol) == ("law", "shared") else "resampled",
        "scale": 0.5**0.5,
    }
    if name == "cvae":
        return CVAE(
            layout,
            encoder_hidden=(layout.size + 1,),
            decoder_hidden=(latent_size,),
            skip=False,
            category_loss="per_level" if protocol == "resampled" else "cross_entropy",
            **common,
        )
    if name == "ild":
        return ILDVAE(
            layout,
            sparsity=1,
            variant="can" if dataset == "law" else "relax_can",
            hidden=(layout.size + 1,),
            category_loss="gumbel_softmax",
            **common,
        )
    common.update(latent_size=7, training=_DCEVAE_TRAINING)
    return DCEVAE(layout, width=100, beta=0.5, **common)
