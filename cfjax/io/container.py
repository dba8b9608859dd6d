"""The file that holds a header and a tree of arrays.

It is safetensors. Its metadata has one entry, "cfjax", of JSON with these keys:

- `version`: the format's version, which is read before anything else.
- `kind`: what the file holds, which decides the other keys.
- `checksum`: the SHA-256 of the other keys and of every array.

The arrays are named by their paths in the tree, joined by "/".
"""

import hashlib
import json
import os
from pathlib import Path

import numpy as np
import safetensors.numpy
from flax import traverse_util

from cfjax._files import replacing

_VERSION = 2


def _checksum(header: dict, arrays: dict[str, np.ndarray]) -> str:
    layout = {name: (x.dtype.name, x.shape) for name, x in arrays.items()}
    digest = hashlib.sha256(json.dumps([header, layout], sort_keys=True).encode())
    for name in sorted(arrays):
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()


def write(path: str | os.PathLike[str], header: dict, tree: dict) -> None:
    """Writes the file."""
    flat = traverse_util.flatten_dict(tree, sep="/")
    arrays = {name: np.array(x, order="C") for name, x in flat.items()}  # safetensors assumes C
    header = {"version": _VERSION, **header}
    header["checksum"] = _checksum(header, arrays)
    with replacing(path) as file:
        file.write(safetensors.numpy.save(arrays, {"cfjax": json.dumps(header)}))


def read(path: str | os.PathLike[str]) -> tuple[dict, dict]:
    """The header and the tree of a file that is whole."""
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
    return header, traverse_util.unflatten_dict(arrays, sep="/")
