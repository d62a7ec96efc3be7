"""Batches as bytes, and a temporary file of them."""

import json
import os
import tempfile
import weakref
from pathlib import Path
from typing import Any

import msgspec
import torch

from hetero.adapters import ragged
from hetero.data.safetensors_bytes import (
    bytes_as_json,
    bytes_from_json,
    pack_tensors,
    unpack_tensors,
)
from hetero.errors import explaining_os_errors
from hetero.storage.tensor_file import bytes_of

_OFFSETS = ".offsets"
_DECODER = msgspec.msgpack.Decoder(tuple[dict[str, Any], dict[str, tuple[str, Any, bytearray]]])


def encode_batch(batch: dict[str, Any]) -> tuple[str, bytes]:
    """As a state folder stores it: its lists as JSON, and its tensors as safetensors."""
    lists, tensors = _taken_apart(batch)
    return json.dumps(lists, default=bytes_as_json), pack_tensors(tensors)


def decode_batch(texts: str | bytes, tensors: bytes) -> dict[str, Any]:
    return _put_together(json.loads(texts, object_hook=bytes_from_json) | unpack_tensors(tensors))


def _taken_apart(batch: dict[str, Any]) -> tuple[dict[str, list[Any]], dict[str, torch.Tensor]]:
    lists = {name: value for name, value in batch.items() if isinstance(value, list)}
    tensors = {name: value for name, value in batch.items() if name not in lists}
    for name in [name for name, value in tensors.items() if value.is_nested]:
        tensors[name], tensors[name + _OFFSETS] = ragged.parts_of(tensors[name])
    return lists, tensors


def _put_together(parts: dict[str, Any]) -> dict[str, Any]:
    for key in [each for each in parts if each.endswith(_OFFSETS)]:
        name = key.removesuffix(_OFFSETS)
        parts[name] = ragged.jagged(parts[name], parts.pop(key))
    return parts


class BatchFile:
    """It has no name, and is gone once none of its batches is referred to."""

    def __init__(self, folder: Path | None = None) -> None:
        self.place = folder or "TMPDIR"
        with explaining_os_errors(f"make a temporary file in {self.place}"):
            self.file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        weakref.finalize(self, self.file.close)


class BatchOnDisk(dict[str, Any]):
    """Holds a batch's place. Only this process reads the file, so its format may change."""

    def __init__(self, home: BatchFile, batch: dict[str, Any]) -> None:
        lists, tensors = _taken_apart(batch)
        plain = {k: (str(v.dtype), [*v.shape], bytes_of(v)) for k, v in tensors.items()}
        data = memoryview(msgspec.msgpack.encode((lists, plain)))
        self._home, self._size = home, len(data)
        with explaining_os_errors(f"write batches to a file in {home.place}"):
            self._start = home.file.seek(0, os.SEEK_END)
            while data:
                data = data[home.file.write(data) :]

    def read(self) -> dict[str, Any]:
        with (
            explaining_os_errors(f"read batches from a file in {self._home.place}"),
            open(self._home.file.fileno(), "rb", closefd=False) as file,
        ):
            file.seek(self._start)
            lists, tensors = _DECODER.decode(file.read(self._size))
        return _put_together(lists | {name: _tensor_of(*each) for name, each in tensors.items()})


def _tensor_of(dtype: str, shape: list[int], data: bytearray) -> torch.Tensor:
    kind = getattr(torch, dtype.removeprefix("torch."))
    return (
        torch.frombuffer(data, dtype=kind).view(shape) if data else torch.empty(shape, dtype=kind)
    )
