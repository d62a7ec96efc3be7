"""A pipeline's outputs as a file: JSON, .npz or safetensors."""

import io
import os
import uuid
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from hetero.data.jsonable import dump_json, to_array
from hetero.errors import ConversionError, SpecError, StorageError


def encode_json(outputs: Mapping[str, Any]) -> bytes:
    return dump_json({"outputs": outputs}) + b"\n"


def _encode_npz(outputs: Mapping[str, Any]) -> bytes:
    """By hand, as np.savez takes names as keywords, and so refuses an output named `file`."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, tensor in _named_tensors(outputs):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, to_array(tensor))
    return buffer.getvalue()


def _encode_safetensors(outputs: Mapping[str, Any]) -> bytes:
    tensors = {name: tensor.to_dense().contiguous() for name, tensor in _named_tensors(outputs)}
    return safetensors.torch.save({name: tensor.clone() for name, tensor in tensors.items()})


def _named_tensors(parts: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """The parts of a tuple or a dict are named as references to them are: `lstm.1.0`."""
    for key, value in parts.items():
        name = f"{prefix}{key}"
        if isinstance(value, Tensor | int | float):
            yield name, torch.as_tensor(value).detach()
        elif isinstance(value, Mapping):
            yield from _named_tensors(value, f"{name}.")
        elif isinstance(value, tuple | list):
            yield from _named_tensors(dict(enumerate(value)), f"{name}.")
        elif value is not None:
            raise ConversionError(
                f"output '{name}' is a {type(value).__name__}, not a tensor; write a .json file"
            )


_ENCODERS: dict[str, Callable[[Mapping[str, Any]], bytes]] = {
    "": encode_json,
    ".json": encode_json,
    ".npz": _encode_npz,
    ".safetensors": _encode_safetensors,
}


def check_output_path(path: Path) -> None:
    """For a caller to learn of a bad name before the work, not after it."""
    if path.is_dir():
        raise SpecError(f"{path}: this is a folder; name a file in it")
    if path.suffix.lower() not in _ENCODERS:
        raise SpecError(f"{path}: outputs are written as .json, .npz or .safetensors; use one")
    if not path.parent.is_dir():
        raise SpecError(f"{path}: there is no folder {path.parent}; create it first")


def write_outputs(path: Path, outputs: Mapping[str, Any]) -> None:
    check_output_path(path)
    write_atomically(path, _ENCODERS[path.suffix.lower()](outputs))


def write_atomically(path: Path, data: bytes) -> None:
    """The file is whole or is left as it was. A pipe or a device is simply written to."""
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(data)
        else:
            _replace(path.resolve(), data)
    except OSError as error:
        raise StorageError(
            f"{path}: cannot be written ({error.strerror}); free some space, or name another file"
        ) from None


def _replace(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
