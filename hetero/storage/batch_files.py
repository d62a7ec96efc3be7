"""A temporary file of batches, for a journal or for data that is too large for memory."""

import os
import pickle
import tempfile
import weakref
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hetero.adapters import ragged
from hetero.errors import explaining_os_errors
from hetero.storage.tensor_file import bytes_of


class BatchFile:
    """It has no name, so only this process reads it, and it goes with the last of its batches."""

    def __init__(self, folder: Path | None = None) -> None:
        self.place = folder or "TMPDIR"
        with explaining_os_errors(f"make a temporary file in {self.place}"):
            self.file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        self.size = 0
        weakref.finalize(self, self.file.close)

    def write(self, data: Any) -> None:
        rest = memoryview(data)
        while rest:
            written = os.pwrite(self.file.fileno(), rest, self.size)
            self.size += written
            rest = rest[written:]


class BatchOnDisk:
    def __init__(self, home: BatchFile, batch: dict[str, Any]) -> None:
        self._home, self._start = home, home.size
        with explaining_os_errors(f"write batches to a file in {home.place}"):
            _Pickler(home, protocol=5).dump(batch)

    def read(self) -> dict[str, Any]:
        with (
            explaining_os_errors(f"read batches from a file in {self._home.place}"),
            open(self._home.file.fileno(), "rb", closefd=False) as file,
        ):
            file.seek(self._start)
            return pickle.load(file)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """torch's own way would write all the storage of which a tensor is a view, and slowly."""
        if ragged.is_jagged(value):
            return ragged.jagged, ragged.parts_of(value)
        if isinstance(value, Tensor) and value.layout is torch.strided:
            elements = bytes_of(value.resolve_conj().resolve_neg())
            return _tensor_of, (value.dtype, tuple(value.shape), pickle.PickleBuffer(elements))
        return NotImplemented


def _tensor_of(dtype: torch.dtype, shape: tuple[int, ...], data: bytearray) -> Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=dtype).view(shape)
