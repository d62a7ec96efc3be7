"""Tensors as one safetensors body, for the server, its client and its journal.

An answer's keys are references (`code`, `pieces.0`) and `gradients.<input>`, which is all that
another client needs. Its metadata holds the nesting and whatever is not a tensor.
"""

import base64
import json
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import safetensors.torch
import torch

from hetero.adapters import ragged
from hetero.errors import TooLargeError, UnreadableError, summarize

SAFETENSORS = "application/x-safetensors"
MAX_HEADER_BYTES = 4 * 2**20

_TENSOR, _BYTES, _JAGGED = "$tensor", "$bytes", "$jagged"


def pack_tensors(
    tensors: Mapping[str, torch.Tensor], metadata: dict[str, str] | None = None
) -> bytes:
    storages: set[int] = set()

    def own_memory(tensor: torch.Tensor) -> torch.Tensor:
        """safetensors takes only dense tensors that share no storage."""
        tensor = tensor.detach().cpu().to_dense().contiguous()
        storage = tensor.untyped_storage()
        if storage.data_ptr() in storages or storage.nbytes() != tensor.nbytes:
            return tensor.clone()
        storages.add(storage.data_ptr())
        return tensor

    return safetensors.torch.save({key: own_memory(tensors[key]) for key in tensors}, metadata)


def check_header_length(start: bytes | bytearray, size: int, most: int = MAX_HEADER_BYTES) -> None:
    """Refuse a header of over `most` bytes, since parsing takes many times its size in memory.

    `start` is the beginning of a body of `size` bytes.
    """
    if most < header_length(start) < size:
        raise TooLargeError(f"the safetensors header is over {most:,} bytes; send fewer tensors")


def unpack_tensors(body: bytes | bytearray) -> dict[str, torch.Tensor]:
    try:
        return safetensors.torch.load(bytes(body))
    except (safetensors.SafetensorError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise UnreadableError(
            f"the body is not valid safetensors ({summarize(error)}); "
            "write it with safetensors.torch.save"
        ) from None


def pack_answer(answer: Mapping[str, Mapping[str, Any]]) -> bytes:
    """`answer` has `outputs`, and perhaps `gradients`."""
    tensors: dict[str, torch.Tensor] = {}

    def set_aside(value: Any, path: tuple[str, ...]) -> Any:
        if ragged.is_jagged(value):
            values, offsets = ragged.parts_of(value)
            return {_JAGGED: set_aside({"values": values, "offsets": offsets}, path)}
        if isinstance(value, torch.Tensor):
            key = ".".join(path).removeprefix("outputs.")
            tensors[key] = value
            return {_TENSOR: key}
        if isinstance(value, bytes):
            return bytes_as_json(value)
        if is_dataclass(value) and not isinstance(value, Mapping):
            value = {field.name: getattr(value, field.name) for field in fields(value)}
        if isinstance(value, Mapping):
            return {str(key): set_aside(value[key], (*path, str(key))) for key in value}
        if isinstance(value, list | tuple):
            return [set_aside(item, (*path, str(index))) for index, item in enumerate(value)]
        return value

    structure = json.dumps(set_aside(answer, ()), default=str)
    return pack_tensors(tensors, {"structure": structure})


def unpack_answer(body: bytes) -> dict[str, dict[str, Any]]:
    tensors = unpack_tensors(body)
    header = json.loads(body[8 : 8 + header_length(body)])

    def put_back(entry: dict[str, Any]) -> Any:
        if _JAGGED in entry:
            return ragged.jagged(**entry[_JAGGED])
        return tensors[entry[_TENSOR]] if _TENSOR in entry else bytes_from_json(entry)

    return json.loads(header["__metadata__"]["structure"], object_hook=put_back)


def bytes_as_json(value: bytes) -> dict[str, str]:
    """For JSON that hetero reads back itself, where it must not pass for a text."""
    return {_BYTES: base64.b64encode(value).decode()}


def bytes_from_json(entry: dict[str, Any]) -> Any:
    """An `object_hook`."""
    return base64.b64decode(entry[_BYTES]) if entry.keys() == {_BYTES} else entry


def header_length(body: bytes | bytearray) -> int:
    return int.from_bytes(body[:8], "little")
