"""Increments to a snapshot folder: the rows of tables that changed, and all else whole.

    changes.json              the step, the files that count, their checksums, and its own
    ID.rows                   blocks of rows: each a length of 8 bytes, then a safetensors body
    ID.weights.safetensors    the weights that are not kept by rows; only the latest counts
    ID.optimizer.safetensors  the same for the optimizer's state

They apply to the folder's checkpoint, or if it has none to the weights that the seed gives. An
increment counts once `changes.json` names it, and any other file is a leftover.
"""

import contextlib
import os
import struct
import uuid
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Self

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from hetero.adapters.types import dtype_name
from hetero.errors import explaining_os_errors
from hetero.storage.manifests import (
    FileSum,
    check_file,
    flush_folder,
    read_manifest,
    write_manifest,
)
from hetero.storage.state_dicts import ChunkedStateDict, Source, TensorInfo
from hetero.storage.tensor_file import TensorFile, encoded, write_tensor_file

FORMAT = "hetero-row-changes"
VERSION = 1
CHANGES = "changes.json"
ROWS = "rows"

Block = dict[str, Tensor]
"""Row numbers under `ROWS`, and those rows of one table and of its state, by name."""

_LENGTH = struct.Struct("<Q")
_SUFFIXES = (".rows", ".weights.safetensors", ".optimizer.safetensors")


class Changes(msgspec.Struct):
    step: int
    increments: list[str]  # ids, the oldest first
    by_rows: dict[str, tuple[str, tuple[int, ...]]]  # the type and whole shape of each such tensor
    files: dict[str, FileSum]

    def describe(self) -> dict[str, TensorInfo]:
        return {name: (getattr(torch, dtype), size) for name, (dtype, size) in self.by_rows.items()}

    def row_bytes(self) -> list[int]:
        return [self.files[f"{id}.rows"].bytes for id in self.increments]


class SavedChanges:
    """What a folder's increments hold. Opening them checks every byte."""

    def __init__(self, folder: Path, changes: Changes) -> None:
        for name, expected in changes.files.items():
            check_file(folder / name, expected)
        self.changes = changes
        self.weights = TensorFile(folder / f"{changes.increments[-1]}.weights.safetensors")
        self.optimizer_state = TensorFile(
            folder / f"{changes.increments[-1]}.optimizer.safetensors"
        )
        self._folder = folder

    def blocks(self) -> Iterator[Block]:
        for id in self.changes.increments:
            path = self._folder / f"{id}.rows"
            with explaining_os_errors(f"read {path}"), path.open("rb") as file:
                while head := file.read(_LENGTH.size):
                    yield safetensors.torch.load(file.read(*_LENGTH.unpack(head)))


def read_changes(folder: Path) -> Changes | None:
    path = folder / CHANGES
    return read_manifest(path, FORMAT, VERSION, Changes) if path.exists() else None


class IncrementWriter:
    """Nothing is flushed to the disk before `commit`, which may therefore take its time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._id = uuid.uuid4().hex
        self._files: dict[str, FileSum] = {}
        self._checksum = 0

    def __enter__(self) -> Self:
        with self._explaining():
            self._rows = (self._folder / f"{self._id}.rows").open("wb", buffering=0)
        return self

    def __exit__(self, *exception: object) -> None:
        self._rows.close()
        with contextlib.suppress(OSError):  # the next increment sweeps again
            changes = read_changes(self._folder)
            for path in self._folder.glob("*.*"):
                is_ours = path.name[len(self._id) :] in _SUFFIXES
                if is_ours and not (changes and path.name in changes.files):
                    path.unlink()

    def write_the_rest(self, weights: Source, optimizer_state: Source) -> None:
        for suffix, source in zip(_SUFFIXES[1:], (weights, optimizer_state), strict=True):
            name = self._id + suffix
            self._files[name] = FileSum(*write_tensor_file(self._folder / name, source, False))

    def write_block(self, block: Block) -> None:
        parts = list(encoded(ChunkedStateDict(block)))
        with self._explaining():
            for part in [_LENGTH.pack(sum(map(len, parts))), *parts]:
                self._checksum = zlib.crc32(part, self._checksum)
                while len(part):
                    part = part[self._rows.write(part) :]

    def commit(self, step: int, by_rows: Mapping[str, TensorInfo], earlier: Changes | None) -> None:
        """Without `earlier` increments to follow, this one replaces them all."""
        own = self._files | {f"{self._id}.rows": FileSum(self._rows.tell(), self._checksum)}
        changes = Changes(step, [], {}, {}) if earlier is None else earlier
        kept = {name: file for name, file in changes.files.items() if name.endswith(".rows")}
        infos = {n: (dtype_name(dtype), size) for n, (dtype, size) in by_rows.items()}
        changes = Changes(
            step, [*changes.increments, self._id], changes.by_rows | infos, kept | own
        )
        draft = self._folder / f"{CHANGES}.draft"
        with self._explaining():
            for name in own:
                with (self._folder / name).open("ab") as file:
                    os.fsync(file.fileno())
            write_manifest(draft, FORMAT, VERSION, changes)
            flush_folder(self._folder)
            draft.replace(self._folder / CHANGES)
            flush_folder(self._folder)

    def _explaining(self) -> contextlib.AbstractContextManager[None]:
        return explaining_os_errors(f"write a snapshot in {self._folder}")
