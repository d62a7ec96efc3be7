"""A pipeline's outputs as a file: JSON, .npz or safetensors."""

import contextlib
import errno
import io
import os
import shutil
import uuid
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from hetero.adapters import ragged
from hetero.adapters.types import dtype_name
from hetero.data.jsonable import dump_json, to_array
from hetero.data.stores import Location, Url
from hetero.errors import ConversionError, SpecError, StorageError, fix_for
from hetero.scratch import scratch_folder

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


def encode_json(outputs: Mapping[str, Any]) -> bytes:
    return dump_json({"outputs": outputs}) + b"\n"


def _encode_npz(outputs: Mapping[str, Any]) -> bytes:
    """By hand, as np.savez takes names as keywords, and so refuses an output named `file`."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, tensor in _named_tensors(outputs):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, to_array(tensor))
    return buffer.getvalue()


def _encode_safetensors(outputs: Mapping[str, Any]) -> bytes:
    tensors = {name: tensor.to_dense().contiguous() for name, tensor in _named_tensors(outputs)}
    for name, tensor in tensors.items():
        _check_safetensors_holds(name, tensor.dtype)
    return safetensors.torch.save({name: tensor.clone() for name, tensor in tensors.items()})


def _check_safetensors_holds(name: str, dtype: torch.dtype) -> None:
    try:
        safetensors.torch.save({name: torch.zeros(1, dtype=dtype)})
    except (KeyError, safetensors.SafetensorError):
        raise ConversionError(
            f"output '{name}' is {dtype_name(dtype)}, which safetensors cannot hold; "
            "write a .npz or .json file"
        ) from None


def _named_tensors(parts: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """The parts of a tuple or a dict are named as references to them are: `lstm.1.0`."""
    for key, value in parts.items():
        name = f"{prefix}{key}"
        if ragged.is_jagged(value):
            values, offsets = ragged.parts_of(value)
            yield from _named_tensors({"values": values, "offsets": offsets}, f"{name}.")
        elif isinstance(value, Tensor | int | float):
            yield name, torch.as_tensor(value).detach()
        elif isinstance(value, Mapping):
            yield from _named_tensors(value, f"{name}.")
        elif isinstance(value, tuple | list):
            yield from _named_tensors(dict(enumerate(value)), f"{name}.")
        elif value is not None:
            raise ConversionError(
                f"output '{name}' is a {type(value).__name__}, not a tensor; write a .json file"
            )


_ENCODERS: dict[str, Callable[[Mapping[str, Any]], bytes]] = {
    "": encode_json,
    ".json": encode_json,
    ".npz": _encode_npz,
    ".safetensors": _encode_safetensors,
}


def holds_only_tensors(path: Location) -> bool:
    return _encoder(path) is not encode_json


def check_holds(path: Location, dtypes: Mapping[str, str]) -> None:
    """Raise unless this file of tensors can hold outputs of these types."""
    for name, dtype in dtypes.items():
        if dtype in ("string", "bytes"):
            what = "text" if dtype == "string" else dtype
            raise ConversionError(
                f"{path}: output '{name}' is {what}, and this format holds only tensors; "
                "write a .json file",
                "outputs",
            )
        if _encoder(path) is _encode_safetensors:
            _check_safetensors_holds(name, getattr(torch, dtype))


def check_output_path(path: Location) -> None:
    """Raise for a path that `write_outputs` would refuse, so that no work is wasted."""
    if isinstance(path, Url):
        path.check_bucket()
    else:
        check_writable(path, in_place=False)
    _encoder(path)


def check_writable(path: Path, in_place: bool) -> None:
    """Raise unless the file can be written. It changes no file.

    Unless `in_place`, the writer will make a new file beside it, and so needs the folder too.
    """
    try:
        if path.is_dir():
            raise SpecError(f"{path}: this is a folder; name a file in it")
        if not path.parent.is_dir():
            raise SpecError(f"{path}: there is no folder {path.parent}; create it first")
        if not path.exists() or (path.is_file() and not in_place):
            trial = _partial_beside(path.resolve())
            trial.touch(exist_ok=False)
            trial.unlink()
        elif path.is_file():
            path.open("ab").close()
        elif not os.access(path, os.W_OK):  # To open a pipe and close it would end its reader.
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    except OSError as error:
        kind = StorageError if error.errno in _NO_ROOM else SpecError
        raise kind(_cannot_write(path, error)) from None


def _encoder(path: Location) -> Callable[[Mapping[str, Any]], bytes]:
    if path.suffix.lower() not in _ENCODERS:
        raise SpecError(
            f"{path}: outputs are written as .json, .npz or .safetensors, or row by row as "
            ".parquet, .jsonl or .csv; use one"
        )
    return _ENCODERS[path.suffix.lower()]


def write_outputs(path: Location, outputs: Mapping[str, Any]) -> None:
    write_atomically(path, _encoder(path)(outputs))


@contextlib.contextmanager
def replacing(path: Location, draft: Path | None = None) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole. `draft` must be on the same disk."""
    if isinstance(path, Url):
        with scratch_folder("hetero-output-") as folder:
            with replacing(whole := (draft or folder / "draft").with_suffix(".whole")) as file:
                yield file
            path.upload(whole)
        return
    draft = draft or _partial_beside(path)
    try:
        with draft.open("wb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(path, draft)  # a private file stays private
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Location, data: bytes) -> None:
    """The file is whole or is left as it was. A pipe or a device is simply written to."""
    try:
        if isinstance(path, Path) and path.exists() and not path.is_file():
            path.write_bytes(data)
        else:
            with replacing(path if isinstance(path, Url) else path.resolve()) as file:
                file.write(data)
    except OSError as error:
        raise StorageError(_cannot_write(path, error)) from None


def _cannot_write(path: Location, error: OSError) -> str:
    return f"{path}: cannot be written ({error.strerror or error}); {fix_for(error)}"


def _partial_beside(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex}.partial")
