"""A folder's manifest: JSON that has the checksums of the other files, and one of its own."""

import json
import os
import zlib
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from hetero.errors import SHORTAGES, CheckpointError, HeteroError, storage_error

Contents = TypeVar("Contents", bound=msgspec.Struct)


class FileSum(msgspec.Struct):
    bytes: int
    crc32: int


def flush_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def check_file(path: Path, expected: FileSum | None) -> None:
    if _measure(path) != expected:
        raise _damaged(path, "does not match the size and checksum in the manifest")


def write_manifest(path: Path, format: str, version: int, contents: msgspec.Struct) -> None:
    """It is on the disk when this returns."""
    fields = {"format": format, "version": version, **msgspec.to_builtins(contents)}
    with path.open("w") as file:
        json.dump(fields | {"crc32": _checksum_of(fields)}, file, indent=2)
        file.flush()
        os.fsync(file.fileno())


def read_manifest(path: Path, format: str, version: int, kind: type[Contents]) -> Contents:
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
