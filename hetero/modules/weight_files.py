"""Names what was given in the place of a safetensors file, by its first bytes alone."""

import json
import stat
from pathlib import Path
from typing import BinaryIO

_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000  # the format's own limit
_LONGEST_PARSED = 4 << 20  # unchecked JSON takes many times its size in memory
_ZIP = b"PK\x03\x04"
_PICKLES = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_AGAIN = "download or save it again"


def fault_of_file(path: Path) -> str | None:
    """The cause and the fix, to follow the file's name; None if it looks like whole safetensors."""
    status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        return "is a folder; give the .safetensors file in it"
    if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for its writer
        return "is a pipe or a device; save the weights to a file first"
    if status.st_size == 0:
        return f"is empty; {_AGAIN}"
    with path.open("rb") as file:
        start = file.read(4096)
        length = int.from_bytes(start[:_LENGTH_BYTES], "little")
        if length <= _LONGEST_HEADER and start[_LENGTH_BYTES : _LENGTH_BYTES + 1] in (b"{", b""):
            is_cut = status.st_size < _promised_size(file, length)
            return f"is truncated after {status.st_size:,} bytes; {_AGAIN}" if is_cut else None
    if start.startswith((_ZIP, *_PICKLES)):
        kind = "NumPy archive" if b".npy" in start[:300] else "pickle, as torch.save writes"
        return (
            f"is a {kind}, which hetero never loads; convert its state dict with "
            "safetensors.torch.save_file"
        )
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the weights; fetch them with `git lfs pull`"
    if start.lstrip().startswith(b"{") and b'"weight_map"' in start:
        return "is the index of a sharded checkpoint; merge its shards into one safetensors file"
    if length > _LONGEST_HEADER:
        return "is not a readable safetensors file; save it with safetensors.torch.save_file"
    return None


def _promised_size(file: BinaryIO, header_length: int) -> int:
    """As far as the header tells. The library is the judge of a header that is malformed."""
    file.seek(_LENGTH_BYTES)
    try:
        entries = json.loads(file.read(min(header_length, _LONGEST_PARSED)))
        entries.pop("__metadata__", None)
        data_length = max(int(entry["data_offsets"][1]) for entry in entries.values())
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        data_length = 0
    return _LENGTH_BYTES + header_length + data_length
