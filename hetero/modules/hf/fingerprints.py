"""Tells one pretrained model's weights from another's, wherever they lie, by reading a sample."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from hetero.errors import SpecError
from hetero.modules.hf.loading import find_file, read_json
from hetero.modules.weight_files import fault_of_file

_SAMPLED_BYTES = 64 << 20  # of a whole model
_LEAST_PIECE, _PIECES = 64, 4  # of each tensor


def fingerprint_of_model(name: str, revision: str | None) -> str:
    files = {"model.safetensors"}
    if not find_file(name, revision, *files):
        index = read_json(name, revision, "model.safetensors.index.json") or {}
        files = set(index.get("weight_map", {}).values()) or files
    paths = {file: find_file(name, revision, file) for file in sorted(files)}
    for file in (file for file, path in paths.items() if path is None):
        raise SpecError(f"{name!r:.100} has no {file}; save the whole model there, as safetensors")
    return fingerprint_of_files([Path(path) for path in paths.values() if path])


def fingerprint_of_files(paths: Sequence[Path]) -> str:
    """Training changes nearly all of a tensor, so a few pieces of each one stand for it.

    How the tensors are divided among the files does not matter. Stored adapters depend on this
    function, so it must never change.
    """
    tables = {path: dict(_places_in(path)) for path in paths}
    count = sum(map(len, tables.values())) or 1
    piece, digests = max(_SAMPLED_BYTES // count // _PIECES, _LEAST_PIECE), {}
    for path, table in tables.items():
        with path.open("rb") as file:
            for name, (start, stop) in table.items():
                size, digest = min(piece, stop - start), hashlib.sha256(b"%d" % (stop - start))
                for number in range(_PIECES):
                    place = start + (stop - start - size) * number // (_PIECES - 1)
                    digest.update(os.pread(file.fileno(), size, place))
                digests[name] = digest.hexdigest()
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()[:32]


def _places_in(path: Path) -> Iterator[tuple[str, tuple[int, int]]]:
    """Where each tensor of a safetensors file starts and stops."""
    if fault := fault_of_file(path):
        raise SpecError(f"{path.name} {fault}")
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, stop = entry["data_offsets"]
            yield name, (file.tell() + start, file.tell() + stop)
