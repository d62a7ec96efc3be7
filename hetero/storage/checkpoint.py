"""A checkpoint folder: two safetensors files and a manifest, replaced together or not at all.

A save writes each file under the name `<file>.next`. Once `manifest.json.next` exists the save
counts, and whoever comes next finishes the renaming. Until then the old files are untouched.
"""

import json
import os
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from hetero.errors import (
    SHORTAGES,
    CheckpointError,
    HeteroError,
    explaining_os_errors,
    storage_error,
)
from hetero.storage.state_dicts import Source
from hetero.storage.tensor_file import TensorFile, write_tensor_file, writing

FORMAT = "hetero-checkpoint"
VERSION = 1
MANIFEST = "manifest.json"
WEIGHTS = "weights.safetensors"
OPTIMIZER = "optimizer.safetensors"

Sealed = TypeVar("Sealed", bound=msgspec.Struct)


class FileSum(msgspec.Struct):
    bytes: int
    crc32: int


class Manifest(msgspec.Struct):
    pipeline: str
    step: int
    optimizer: str | None
    position: dict[str, Any]
    files: dict[str, FileSum] = {}
    identity: dict[str, str] = {}


@dataclass(frozen=True)
class Checkpoint:
    manifest: Manifest
    weights: TensorFile
    optimizer_state: TensorFile


def write_checkpoint(
    folder: Path, manifest: Manifest, weights: Source, optimizer_state: Source
) -> None:
    draft = folder / f"{MANIFEST}.draft"
    with writing(draft):
        folder.mkdir(parents=True, exist_ok=True)
        _finish_save(folder)
        for name, source in {WEIGHTS: weights, OPTIMIZER: optimizer_state}.items():
            manifest.files[name] = FileSum(*write_tensor_file(_next(folder, name), source))
        with draft.open("w") as file:
            json.dump(sealed(FORMAT, VERSION, manifest), file, indent=2)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(_next(folder, MANIFEST))
        _finish_save(folder)


def open_checkpoint(folder: Path) -> Checkpoint | None:
    """None only if no save was ever completed there. Every byte is checked."""
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(f"{folder} is a file, but a checkpoint is a folder")
    with explaining_os_errors(f"finish the last save in {folder}"):
        _finish_save(folder)
    if not any((folder / name).exists() for name in (MANIFEST, WEIGHTS, OPTIMIZER)):
        return None
    manifest = read_sealed(folder / MANIFEST, FORMAT, VERSION, Manifest)
    for name in (WEIGHTS, OPTIMIZER):
        check_file(folder / name, manifest.files.get(name))
    return Checkpoint(manifest, TensorFile(folder / WEIGHTS), TensorFile(folder / OPTIMIZER))


def saved_manifest(folder: Path) -> Manifest | None:
    """A look at the manifest alone, which changes nothing."""
    for path in (_next(folder, MANIFEST), folder / MANIFEST):
        if os.path.exists(path):
            return read_sealed(path, FORMAT, VERSION, Manifest)
    return None


def _next(folder: Path, name: str) -> Path:
    return folder / f"{name}.next"


def _finish_save(folder: Path) -> None:
    if not _next(folder, MANIFEST).exists():
        return
    for name in (WEIGHTS, OPTIMIZER, MANIFEST):
        flush_folder(folder)  # a power cut must not reorder these
        if _next(folder, name).exists():
            _next(folder, name).replace(folder / name)
    flush_folder(folder)


def flush_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def check_file(path: Path, expected: FileSum | None) -> None:
    if _measure(path) != expected:
        raise _damaged(path, "does not match the size and checksum in the manifest")


def sealed(format: str, version: int, manifest: msgspec.Struct) -> dict[str, Any]:
    """A manifest's fields, with what `read_sealed` checks."""
    fields = {"format": format, "version": version, **msgspec.to_builtins(manifest)}
    return fields | {"crc32": _checksum_of(fields)}


def read_sealed(path: Path, format: str, version: int, kind: type[Sealed]) -> Sealed:
    try:
        fields = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
        if fields.get("format") == format and fields.get("version") != version:
            raise CheckpointError(
                f"{path} has format version {fields.get('version')}, but this hetero reads "
                f"{version}; upgrade hetero"
            )
        if fields.pop("crc32", None) != _checksum_of(fields):
            raise _damaged(path, "fails its checksum")
        return msgspec.convert(fields, kind)
    except OSError as error:
        raise _unreadable(path, error) from error
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise _damaged(path, f"is not a manifest ({error})") from error


def _checksum_of(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


def _measure(path: Path) -> FileSum:
    checksum = 0
    try:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                checksum = zlib.crc32(block, checksum)
            return FileSum(file.tell(), checksum)
    except OSError as error:
        raise _unreadable(path, error) from error


def _unreadable(path: Path, error: OSError) -> HeteroError:
    if error.errno in SHORTAGES:
        return storage_error(f"read {path}", error)
    if isinstance(error, PermissionError):
        return CheckpointError(f"cannot read {path} ({error.strerror}); allow reading it")
    return _damaged(path, f"cannot be read ({error.strerror})")


def _damaged(path: Path, how: str) -> CheckpointError:
    return CheckpointError(
        f"the checkpoint in {path.parent} is damaged: {path.name} {how}; restore it from a copy, "
        "or remove the folder to start afresh"
    )
