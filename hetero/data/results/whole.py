"""A pipeline's outputs as one file: JSON, .npz or safetensors."""

import io
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from hetero.adapters import ragged
from hetero.adapters.types import dtype_name
from hetero.data.jsonable import dump_json, to_array
from hetero.data.safetensors_bytes import pack_tensors
from hetero.data.stores import Location
from hetero.data.writing import check_writable, write_atomically
from hetero.errors import ConversionError, SpecError


def write_outputs(path: Location, outputs: Mapping[str, Any]) -> None:
    write_atomically(path, _ENCODERS[path.suffix.lower()](outputs))


def check_output(path: Location, find_dtypes: Callable[[], Mapping[str, str]]) -> None:
    """Raise before the work for whatever is sure to make `write_outputs` fail."""
    check_writable(path, in_place=False)
    if (encode := _ENCODERS.get(path.suffix.lower())) is None:
        raise SpecError(
            f"{path}: outputs are written as .json, .npz or .safetensors, or row by row as "
            ".parquet, .jsonl or .csv; use one"
        )
    if encode is encode_json:
        return
    for name, dtype in find_dtypes().items():
        if dtype in ("string", "bytes", "messages"):
            what = "text" if dtype == "string" else dtype
            raise ConversionError(
                f"{path}: output '{name}' is {what}, and this format holds only tensors; "
                "write a .json file",
                "outputs",
            )
        if encode is _encode_safetensors:
            _check_safetensors_holds(name, getattr(torch, dtype))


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
    tensors = dict(_named_tensors(outputs))
    for name, tensor in tensors.items():
        _check_safetensors_holds(name, tensor.dtype)
    return pack_tensors(tensors)


def _check_safetensors_holds(name: str, dtype: torch.dtype) -> None:
    try:
        safetensors.torch.save({name: torch.zeros(1, dtype=dtype)})
    except (KeyError, safetensors.SafetensorError):
        raise ConversionError(
            f"output '{name}' is {dtype_name(dtype)}, which safetensors cannot hold; "
            "write a .npz or .json file"
        ) from None


def _named_tensors(parts: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """The parts of a tuple or a dict are named as references to them are: `lstm.1.0`."""
    for key, value in parts.items():
        name = f"{prefix}{key}"
        if ragged.is_jagged(value):
            values, offsets = ragged.parts_of(value)
            yield from _named_tensors({"values": values, "offsets": offsets}, f"{name}.")
        elif isinstance(value, Tensor | int | float):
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
