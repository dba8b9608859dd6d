"""Saves and loads what cfjax has trained.

A file is safetensors. Its metadata has one entry, "cfjax", of JSON with these keys:

- `version`: the format's version, which is read before anything else.
- `kind`, `design`, `signature`: the name of a design, its fields, and the model's signature.
- `checksum`: the SHA-256 of the other keys and of every array.

The arrays are named by their paths in the proposal, joined by "/".
"""

import dataclasses
import hashlib
import json
import os
import secrets
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import traverse_util

from cfjax.exom.network import Truncated
from cfjax.exom.published import Published
from cfjax.exom.trained import TrainedProposal

_VERSION = 1
_KINDS = {"proposal": Truncated, "published_proposal": Published}


def _checksum(header: dict, arrays: dict[str, np.ndarray]) -> str:
    layout = {name: (x.dtype.name, x.shape) for name, x in arrays.items()}
    digest = hashlib.sha256(json.dumps([header, layout], sort_keys=True).encode())
    for name in sorted(arrays):
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()


def save(proposal: TrainedProposal, path: str | os.PathLike[str], /) -> None:
    """Writes a proposal to one file. An old file stays whole until the new one is complete."""
    if not isinstance(proposal, TrainedProposal):
        raise TypeError(
            f"save takes what fit_proposal gave, and then a path; got {type(proposal).__name__}"
        )
    (kind,) = (name for name, design in _KINDS.items() if isinstance(proposal.design, design))
    header = {"version": _VERSION, "kind": kind, "signature": proposal.signature}
    header["design"] = dataclasses.asdict(proposal.design)  # type: ignore[call-overload]
    tree = {"fingerprint": proposal.fingerprint, "params": proposal.params}
    flat = traverse_util.flatten_dict(tree, sep="/")
    arrays = {name: np.array(x, order="C") for name, x in flat.items()}  # safetensors assumes C
    header["checksum"] = _checksum(header, arrays)

    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: there is no folder {target.parent}")
    if target.is_dir() or os.fspath(path).endswith(os.sep):
        raise IsADirectoryError(f"cannot save to {path}: it names a folder")
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot save to {path}: it is not a regular file")
    scratch = target.with_name(f".cfjax-{secrets.token_hex(8)}.unfinished")
    try:
        with scratch.open("xb") as file:
            if target.exists():
                shutil.copymode(target, scratch)
            file.write(safetensors.numpy.save(arrays, {"cfjax": json.dumps(header)}))
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def load(path: str | os.PathLike[str], /) -> TrainedProposal:
    """Reads what `save` wrote. It runs no code from the file.

    Raises:
        ValueError: If the file is damaged, is not cfjax's, or has a newer format.
    """
    source, damaged = Path(path).expanduser(), f"{path} is damaged, or is not from cfjax.save"
    if source.is_dir():
        raise IsADirectoryError(f"cannot load {path}: it is a folder")
    try:
        with safetensors.safe_open(source, "numpy") as file:
            header = json.loads((file.metadata() or {})["cfjax"])
            if header["version"] > _VERSION:
                raise ValueError(
                    f"{path} has format version {header['version']}, and this cfjax reads up to "
                    f"{_VERSION}: upgrade cfjax"
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(damaged) from error
    if header.pop("checksum", None) != _checksum(header, arrays):
        raise ValueError(f"{damaged}: its checksum does not match")
    tree = jax.tree.map(jnp.asarray, traverse_util.unflatten_dict(arrays, sep="/"))
    design = _KINDS[header["kind"]](**header["design"])
    return TrainedProposal(design, header["signature"], tree["fingerprint"], tree["params"])
