"""A proposal's header has its `design`'s fields, and the `signature` of its model."""

import dataclasses

import jax
import jax.numpy as jnp

from cfjax.exom.amortized.network import Truncated
from cfjax.exom.paper.fit import Published
from cfjax.exom.trained import TrainedProposal

KINDS = {"proposal": Truncated, "published_proposal": Published}


def take_apart(proposal: TrainedProposal) -> tuple[dict, dict]:
    """The header and the arrays."""
    (kind,) = (name for name, design in KINDS.items() if isinstance(proposal.design, design))
    header = {"kind": kind, "signature": proposal.signature}
    header["design"] = dataclasses.asdict(proposal.design)  # type: ignore[call-overload]
    return header, {"fingerprint": proposal.fingerprint, "params": proposal.params}


def put_together(header: dict, tree: dict) -> TrainedProposal:
    """The inverse of `take_apart`."""
    design, tree = KINDS[header["kind"]](**header["design"]), jax.tree.map(jnp.asarray, tree)
    return TrainedProposal(design, header["signature"], tree["fingerprint"], tree["params"])
