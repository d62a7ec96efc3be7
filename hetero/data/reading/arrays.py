"""Files that hold each input as one value rather than in columns: arrays, and JSON like them."""

import io
import zipfile
import zlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import safetensors.torch

from hetero.data.batches import Batch, count_rows, take_rows
from hetero.data.cells import conform_written
from hetero.data.conversations import conversations
from hetero.data.input_errors import ElementError
from hetero.data.reading.files import DataFile, format_of
from hetero.data.reading.pieces import WHOLE, Piece, Place, Reading, numbered
from hetero.data.stores import Location
from hetero.errors import InputError, UnreadableError, UserError, did_you_mean, summarize
from hetero.spec import InputSpec

_PATHS = InputSpec(dtype="string")  # what a `bytes` input is in such a file
_DAMAGE = (
    ValueError,
    EOFError,
    MemoryError,
    zipfile.BadZipFile,
    zlib.error,
    safetensors.SafetensorError,
)


def piece_of_array_file(file: DataFile, reading: Reading) -> Piece:
    arrays = _read_arrays(file.read(), format_of(file.path), file.path)
    return piece_of_arrays(arrays, file.path, reading)


def piece_of_arrays(content: Any, path: Location, reading: Reading) -> Piece:
    """Its inputs need not have rows, unless they are taken in parts."""
    values = _conformed(content, str(path), reading.inputs)
    files = {name: values.pop(name) for name in reading.file_inputs}
    kept = {}
    for column in reading.keep:
        array: Any = content.get(column) if isinstance(content, dict) else None
        kept[column] = array.tolist() if hasattr(array, "tolist") else array
        if not isinstance(kept[column], list):
            raise InputError(f"{path}: there is no array '{column}' for --keep")
    count = max(map(len, files.values()), default=1)
    if not (is_whole := reading.limits == WHOLE):
        try:
            count = count_rows(values | files | kept)
        except InputError as error:
            raise InputError(f"{path}: {error}", error.field) from None

    def convert(start: int, stop: int) -> Batch:
        return dict(values) if is_whole else take_rows(values, slice(start, stop))

    place = numbered(path, "row", range(1, count + 1))
    return Piece(count, place, convert, kept, files, path.parent)


def piece_of_bare_rows(
    rows: list[Any], place: Place, faults: dict[int, UserError], file: DataFile, reading: Reading
) -> Piece:
    """Each is a row of the only input."""
    path = file.path
    if reading.keep:
        column = reading.keep[0]
        raise InputError(f"{path}: its rows have no keys, so there is no '{column}' for --keep")
    files = _conformed(rows, str(path), reading.inputs) if reading.file_inputs else {}

    def convert(start: int, stop: int) -> Batch:
        if [declared.dtype for declared in reading.inputs.values()] == ["messages"]:
            try:
                return {name: conversations(name, rows[start:stop]) for name in reading.inputs}
            except ElementError as error:
                where = place(start + error.position[0])
                raise InputError(f"{where}: {error.fault}", error.field) from None
        where = place(start) if stop - start == 1 else str(path)
        return _conformed(rows[start:stop], where, reading.inputs)

    return Piece(len(rows), place, convert, {}, files, path.parent, faults)


def _conformed(content: Any, place: str, inputs: Mapping[str, InputSpec]) -> Batch:
    values = {}
    try:
        for name, declared in inputs.items():
            as_written = _PATHS if declared.dtype == "bytes" else declared
            values[name] = conform_written(name, as_written, _find(name, content, inputs))
    except InputError as error:
        raise InputError(f"{place}: {error}", error.field) from None
    return values


def _read_arrays(data: bytes, suffix: str, path: Location) -> Any:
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
