"""Plain copies of remote tensors, such as the entries of a `state_dict()`, watched for changes.

In one process these share the weight's memory, and programs write to a weight through them. A plain
tensor cannot report a write, so one is looked for before the worker's tensors are next used.
"""

import threading
import zlib
from typing import Protocol

import torch
from torch import Tensor

from hetero import compat
from hetero.errors import InputError
from hetero.storage.tensor_file import bytes_of

_CPU = torch.device("cpu")


class Original(Protocol):
    """The tensor on the worker."""

    name: str

    def read(self, device: torch.device) -> Tensor: ...

    def write(self, values: Tensor, raises_version: bool) -> None: ...


class _Export:
    def __init__(self, values: Tensor, is_array: bool) -> None:
        self.values = values
        self.checksum = _checksum(values)
        self.version = compat.version_of(values)
        self.is_array = is_array
        self.is_new = True  # only then is a write that raises no version worth a checksum
        self._storage = values.untyped_storage()
        self._own_uses = self._uses()

    def is_in_use(self) -> bool:
        return self._uses() > self._own_uses

    def _uses(self) -> int:
        return compat.count_storage_users(self._storage)


class Exports:
    def __init__(self) -> None:
        self._exports: dict[Original, list[_Export]] = {}
        self._lock = threading.RLock()  # a write that meets a loss may end in `clear`

    def add(self, original: Original, values: Tensor, is_array: bool = False) -> Tensor:
        """A watched copy of `values`, which are the original's present ones."""
        with torch.inference_mode(False):
            export = _Export(values.detach().clone(), is_array)
            copy = export.values.detach()
        with self._lock:
            self._exports.setdefault(original, []).append(export)
        return copy

    def write_back(self, only: Original | None = None) -> None:
        """Pass on the changes to one tensor's copies or, before a call, to all."""
        if not self._exports:
            return
        with self._lock:
            for original in list(self._exports) if only is None else self._exports.keys() & {only}:
                exports = self._exports[original]
                for export in list(exports):
                    is_in_use = export.is_in_use()  # asked first: its holder may be a thread
                    if export.is_new or compat.version_of(export.values) != export.version:
                        _write_back(original, export, exports)
                    export.is_new &= only is not None
                    if not is_in_use or (export.is_array and not export.is_new):
                        exports.remove(export)
                if not exports:
                    del self._exports[original]

    def clear(self) -> None:
        with self._lock:
            self._exports.clear()


def _write_back(original: Original, export: _Export, exports: list[_Export]) -> None:
    version, checksum = compat.version_of(export.values), _checksum(export.values)
    if checksum != export.checksum:
        if _checksum(original.read(_CPU)) != export.checksum:
            exports.remove(export)
            raise InputError(
                f"a copy of '{original.name}' from state_dict() or numpy() was changed in place "
                "after the weight itself had changed; take it anew to change the weight, or "
                "clone it to keep the old values",
                original.name,
            )
        original.write(export.values, raises_version=version != export.version)
    export.version, export.checksum = version, checksum


def _checksum(values: Tensor) -> int:
    return zlib.crc32(bytes_of(values.cpu()))
