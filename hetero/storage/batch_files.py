"""Batches as bytes, and a temporary file of them."""

import json
import os
import tempfile
import weakref
from pathlib import Path
from typing import Any

from hetero.adapters import ragged
from hetero.data.safetensors_bytes import (
    bytes_as_json,
    bytes_from_json,
    pack_tensors,
    unpack_tensors,
)
from hetero.errors import explaining_os_errors

_OFFSETS = ".offsets"


def encode_batch(batch: dict[str, Any]) -> tuple[str, bytes]:
    """Its lists as JSON, and its tensors as safetensors."""
    lists = {name: value for name, value in batch.items() if isinstance(value, list)}
    tensors = {name: value for name, value in batch.items() if name not in lists}
    for name in [name for name, value in tensors.items() if value.is_nested]:
        tensors[name], tensors[name + _OFFSETS] = ragged.parts_of(tensors[name])
    return json.dumps(lists, default=bytes_as_json), pack_tensors(tensors)


def decode_batch(texts: str | bytes, tensors: bytes) -> dict[str, Any]:
    batch = json.loads(texts, object_hook=bytes_from_json) | unpack_tensors(tensors)
    for key in [each for each in batch if each.endswith(_OFFSETS)]:
        name = key.removesuffix(_OFFSETS)
        batch[name] = ragged.jagged(batch[name], batch.pop(key))
    return batch


class BatchFile:
    """It has no name, and is gone once none of its batches is referred to."""

    def __init__(self, folder: Path | None = None) -> None:
        self.place = folder or "TMPDIR"
        with explaining_os_errors(f"make a temporary file in {self.place}"):
            self.file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        weakref.finalize(self, self.file.close)


class BatchOnDisk(dict[str, Any]):
    """Holds a batch's place in a journal's entry."""

    def __init__(self, home: BatchFile, batch: dict[str, Any]) -> None:
        texts, tensors = encode_batch(batch)
        self._home = home
        self._sizes = len(texts), len(tensors)  # that JSON is ASCII
        with explaining_os_errors(f"write batches to a file in {home.place}"):
            self._start = home.file.seek(0, os.SEEK_END)
            for part in (memoryview(texts.encode()), memoryview(tensors)):
                while part:
                    part = part[home.file.write(part) :]

    def read(self) -> dict[str, Any]:
        with (
            explaining_os_errors(f"read batches from a file in {self._home.place}"),
            open(self._home.file.fileno(), "rb", closefd=False) as file,
        ):
            file.seek(self._start)
            return decode_batch(*map(file.read, self._sizes))
