"""Safetensors files, read and written in pieces. The library itself takes only whole tensors."""

import contextlib
import json
import os
import struct
import zlib
from collections.abc import Iterator, Mapping
from math import prod
from pathlib import Path
from typing import BinaryIO

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hetero.errors import (
    SHORTAGES,
    StorageError,
    UnreadableError,
    explaining_os_errors,
    storage_error,
)
from hetero.modules.weight_files import fault_of_file
from hetero.storage.state_dicts import Piece, Source, TensorInfo, chunks

_LENGTH = struct.Struct("<Q")
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


class TensorFile:
    """It reads rather than maps, so that a large file does not count as the caller's memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with _reading(path):
                if fault := fault_of_file(path):
                    raise UnreadableError(f"{path} {fault}")
                with path.open("rb") as file, safe_open(path, "numpy"):  # it checks the header
                    self._identity = _identity_of(file)
                    (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
                    entries = json.loads(file.read(length))
        except SafetensorError as error:
            raise UnreadableError(
                f"{path} is not a readable safetensors file ({error}); save the weights with "
                "safetensors.torch.save_file"
            ) from error
        self.metadata: dict[str, str] = entries.pop("__metadata__", None) or {}
        self._infos: dict[str, TensorInfo] = {}
        for name, entry in entries.items():
            if entry["dtype"] not in _DTYPES:
                raise UnreadableError(
                    f"{path} holds '{name}' as {entry['dtype']}, which hetero cannot read; save it "
                    "in another type"
                )
            self._infos[name] = _DTYPES[entry["dtype"]], tuple(entry["shape"])
        start = _LENGTH.size + length
        self._offsets = {name: start + entry["data_offsets"][0] for name, entry in entries.items()}

    def describe(self) -> dict[str, TensorInfo]:
        return self._infos

    def read(self, pieces: list[Piece]) -> list[Tensor]:
        contents = []
        with _reading(self.path), self.path.open("rb") as file:
            for name, start, stop in pieces:
                elements = torch.empty(stop - start, dtype=self._infos[name][0])
                file.seek(self._offsets[name] + start * elements.itemsize)
                if file.readinto(bytes_of(elements)) != elements.nbytes:
                    raise UnreadableError(f"{self.path} ends in the middle of '{name}'")
                contents.append(elements)
            if _identity_of(file) != self._identity:
                raise UnreadableError(
                    f"{self.path} changed while it was being read; load it once it is written"
                )
        return contents


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in SHORTAGES:
            raise storage_error(f"read {path}", error) from error
        raise UnreadableError(f"cannot read {path}: {error.strerror or error}") from error


def _identity_of(file: BinaryIO) -> tuple[int, int, int]:
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns


def write_tensor_file(
    path: Path, source: Source, flushes: bool = True, metadata: Mapping[str, str] = {}
) -> tuple[int, int]:
    """Write, and flush to the disk. Returns the file's size and CRC-32."""
    checksum = 0
    with writing(path), path.open("wb") as file:
        for data in encoded(source, metadata):
            checksum = zlib.crc32(data, checksum)
            file.write(data)
        file.flush()
        if flushes:
            os.fsync(file.fileno())
        return file.tell(), checksum


def encoded(source: Source, metadata: Mapping[str, str] = {}) -> Iterator[bytes | memoryview]:
    """The parts of a safetensors file. The widest types come first, so that all are aligned."""
    infos = dict(sorted(source.describe().items(), key=lambda item: -item[1][0].itemsize))
    yield _header(infos, metadata)
    for chunk in chunks(infos):
        yield from map(bytes_of, source.read(chunk))


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the file if a write fails, and leave no part of it."""
    try:
        with explaining_os_errors(f"write {path}"):
            yield
    except BaseException:
        with contextlib.suppress(OSError):
            path.unlink()
        raise


def _header(infos: dict[str, TensorInfo], metadata: Mapping[str, str]) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    start = 0
    for name, (dtype, shape) in infos.items():
        if dtype not in _CODES:
            raise StorageError(f"safetensors cannot hold '{name}', which is {dtype}")
        stop = start + prod(shape) * dtype.itemsize
        entries[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [start, stop]}
        start = stop
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return _LENGTH.pack(len(text)) + text


def bytes_of(tensor: Tensor) -> memoryview:
    """The elements in row-major order: the tensor's own memory, if it lies that way."""
    return tensor.to_dense().reshape(-1).contiguous().view(torch.uint8).numpy().data
