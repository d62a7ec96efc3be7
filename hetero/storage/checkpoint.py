"""A checkpoint folder: two safetensors files and a manifest, replaced together or not at all.

A save writes each file under the name `<file>.next`. Once `manifest.json.next` exists the save
counts, and whoever comes next finishes the renaming. Until then the old files are untouched.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from hetero.errors import CheckpointError, explaining_os_errors
from hetero.storage.manifests import (
    FileSum,
    check_file,
    flush_folder,
    read_manifest,
    write_manifest,
)
from hetero.storage.state_dicts import Source
from hetero.storage.tensor_file import TensorFile, write_tensor_file, writing

FORMAT = "hetero-checkpoint"
VERSION = 1
MANIFEST = "manifest.json"
WEIGHTS = "weights.safetensors"
OPTIMIZER = "optimizer.safetensors"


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
    folder: Path,
    manifest: Manifest,
    weights: Source,
    optimizer_state: Source,
    metadata: Mapping[str, str] = {},
) -> None:
    draft = folder / f"{MANIFEST}.draft"
    with writing(draft):
        folder.mkdir(parents=True, exist_ok=True)
        _finish_save(folder)
        for name, source in {WEIGHTS: weights, OPTIMIZER: optimizer_state}.items():
            written = write_tensor_file(_next(folder, name), source, metadata=metadata)
            manifest.files[name] = FileSum(*written)
        write_manifest(draft, FORMAT, VERSION, manifest)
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
    manifest = read_manifest(folder / MANIFEST, FORMAT, VERSION, Manifest)
    for name in (WEIGHTS, OPTIMIZER):
        check_file(folder / name, manifest.files.get(name))
    return Checkpoint(manifest, TensorFile(folder / WEIGHTS), TensorFile(folder / OPTIMIZER))


def saved_manifest(folder: Path) -> Manifest | None:
    """A look at the manifest alone, which changes nothing."""
    for path in (_next(folder, MANIFEST), folder / MANIFEST):
        if os.path.exists(path):
            return read_manifest(path, FORMAT, VERSION, Manifest)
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
