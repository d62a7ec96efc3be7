"""A data file of any listed format, as the pipeline's inputs."""

import io
import os
import zipfile
import zlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch

from hetero.data.conforming import Value, conform
from hetero.data.json_files import read_json, read_json_lines
from hetero.data.tables.options import TableOptions
from hetero.data.tables.reader import read_csv
from hetero.errors import InputError, SpecError, UnreadableError, did_you_mean, summarize
from hetero.spec import InputSpec, PipelineSpec
from hetero.spec.text import decode, read_bytes

_TABLES = (".csv", ".tsv", ".txt")
_JSON_READERS: dict[str, Callable[[str, Mapping[str, InputSpec], str], Any]] = {
    ".json": read_json,
    **dict.fromkeys([".jsonl", ".ndjson"], read_json_lines),
}
_SUFFIXES = (*_TABLES, *_JSON_READERS, ".npy", ".npz", ".safetensors")
_DAMAGE = (
    ValueError,
    EOFError,
    MemoryError,
    zipfile.BadZipFile,
    zlib.error,
    safetensors.SafetensorError,
)


def read_data(
    path: str | os.PathLike[str],
    spec: PipelineSpec,
    needed: Collection[str],
    options: TableOptions | None = None,
) -> dict[str, Value]:
    """The needed inputs, in their declared types and shapes. Whatever else it holds is ignored."""
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES:
        raise UnreadableError(
            f"{path}: the format is told by the name's ending; use one of {', '.join(_SUFFIXES)}"
        )
    options = options or TableOptions()
    if suffix not in _TABLES and options != TableOptions():
        raise SpecError(
            f"{path}: flags such as --no-header and --delimiter are for {', '.join(_TABLES)} "
            "files; leave them out"
        )
    inputs = {name: declared for name, declared in spec.inputs.items() if name in needed}
    data = read_bytes(path)
    if not inputs:
        return {}
    if suffix in _TABLES:
        content = read_csv(decode(data, str(path)), inputs, str(path), options)
    elif suffix in _JSON_READERS:
        content = _JSON_READERS[suffix](decode(data, str(path)), inputs, str(path))
    else:
        content = _read_arrays(data, suffix, path)
    try:
        return {name: conform(name, inputs[name], _find(name, content, inputs)) for name in inputs}
    except InputError as error:
        raise InputError(f"{path}: {error}", error.field) from None


def _read_arrays(data: bytes, suffix: str, path: Path) -> Any:
    try:
        if suffix == ".safetensors":
            return safetensors.torch.load(data)
        file = io.BytesIO(data)
        loaded = np.load(file, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            if file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX:
                raise InputError(
                    f"{path}: it holds several arrays, one after another; join them, and save once"
                )
            return loaded
        # np.savez(file, array) gives its one array this name.
        return loaded["arr_0"] if loaded.files == ["arr_0"] else dict(loaded)
    except InputError:
        raise
    except _DAMAGE as error:
        cause = "it holds Python objects" if "pickle" in str(error) else summarize(error)
        raise UnreadableError(
            f"{path}: not a {suffix} file of plain arrays ({cause:.200}); save it again"
        ) from None


def _find(name: str, content: Any, inputs: Collection[str]) -> Any:
    if not isinstance(content, dict):
        if len(inputs) == 1:
            return content
        raise InputError(
            f"it holds one unnamed array, but the inputs are {', '.join(inputs)}; "
            "use a format with names, such as .npz",
            "inputs",
        )
    if name not in content:
        hint = did_you_mean(name, content) or f"; it holds {', '.join(content) or 'nothing':.200}"
        raise InputError(f"there is nothing named '{name}' for that input{hint}", f"inputs.{name}")
    return content[name]
