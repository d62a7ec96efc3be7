"""One file of any listed format, as pieces of rows."""

import io
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import safetensors.torch

from hetero.data.batches import Batch, count_rows, take_rows
from hetero.data.cells import conform_written
from hetero.data.conforming import conform
from hetero.data.delimited import CsvFile
from hetero.data.json_files import read_json
from hetero.data.json_rows import RecordReader, keys_in, keys_of_lines, lines_of, row_place
from hetero.data.parquet import parquet_keys, parquet_pieces
from hetero.data.pieces import WHOLE, Piece, Reading
from hetero.data.records import Keys, merged
from hetero.data.stores import Location
from hetero.data.streams import DataFile, format_of
from hetero.data.tables.columns import FirstColumns
from hetero.data.tables.options import TableOptions
from hetero.errors import (
    InputError,
    SpecError,
    UnreadableError,
    UserError,
    did_you_mean,
    summarize,
)
from hetero.spec import InputSpec
from hetero.spec.text import decode

_TABLES = (".csv", ".tsv", ".txt")
_JSON_LINES = (".jsonl", ".ndjson")
SUFFIXES = (*_TABLES, ".json", *_JSON_LINES, ".parquet", ".npy", ".npz", ".safetensors")
_DAMAGE = (
    ValueError,
    EOFError,
    MemoryError,
    zipfile.BadZipFile,
    zlib.error,
    safetensors.SafetensorError,
)


class Tables:
    """The files of one dataset, whose columns are matched by name."""

    def __init__(self, files: Sequence[DataFile], reading: Reading) -> None:
        self._reading = reading
        self._first_columns = FirstColumns()
        self._all_keys = cache(lambda: merged(map(self._keys_of, files)))

    def pieces_of(self, file: DataFile) -> Iterator[Piece]:
        suffix, reading = format_of(file.path), self._reading
        if suffix not in _TABLES and reading.options != TableOptions():
            raise SpecError(
                f"{file.path}: flags such as --no-header and --delimiter are for "
                f"{', '.join(_TABLES)} files; leave them out"
            )
        if suffix in _TABLES:
            yield from CsvFile(file, reading, self._first_columns).pieces()
        elif suffix in _JSON_LINES:
            yield from self._json_lines(file)
        elif suffix == ".parquet":
            yield from parquet_pieces(file, reading, self._all_keys)
        elif suffix != ".json":
            yield _named_arrays(_read_arrays(file.read(), suffix, file.path), file.path, reading)
        elif _is_records(content := self._json(file)):
            reader = RecordReader(file, content, reading, self._all_keys)
            yield reader.of_records(content, {}, row_place(file, len(content)))
        else:
            yield _named_arrays(content, file.path, reading)

    def _json(self, file: DataFile) -> Any:
        place = str(file.path)
        return read_json(decode(file.read(), place), self._reading.inputs, place)

    def _json_lines(self, file: DataFile) -> Iterator[Piece]:
        """The first line that can be read says whether they are records."""
        reader, is_first = None, True
        for lines in lines_of(file, self._reading.limits):
            if is_first:
                values, faults = lines.parsed(file)
                if len(faults) == len(values):
                    raise faults[0]
                if _is_records([each for row, each in enumerate(values) if row not in faults]):
                    reader = RecordReader(file, values, self._reading, self._all_keys)
                is_first = False
            if reader is not None:
                yield reader.of_lines(lines)
            else:
                yield _bare_rows(*lines.parsed(file), lines.numbers, file.path, self._reading)
        if is_first:
            raise InputError(f"{file.path}: the file is empty; write one row of JSON a line")

    def _keys_of(self, file: DataFile) -> Keys:
        suffix, keys = format_of(file.path), {}
        if suffix == ".parquet":
            keys = parquet_keys(file)
        elif suffix in _JSON_LINES:
            keys = keys_of_lines(file)
        elif suffix == ".json" and _is_records(content := self._json(file)):
            keys = keys_in(content)
        return keys | {key: False for key in file.partitions if key not in keys}


def _is_records(content: Any) -> bool:
    return isinstance(content, list) and bool(content) and isinstance(content[0], dict)


def _bare_rows(
    values: list[Any],
    faults: dict[int, UserError],
    numbers: list[int],
    path: Location,
    reading: Reading,
) -> Piece:
    """Each line is a row of the only input."""

    def place(row: int) -> str:
        return f"{path}, line {numbers[row]}"

    def convert(start: int, stop: int) -> Batch:
        where = place(start) if stop - start == 1 else str(path)
        return _conformed(values[start:stop], where, reading.inputs)

    for column in reading.keep:
        raise InputError(f"{path}: its rows have no keys, so there is no '{column}' for --keep")
    files = _files(values, path, reading.inputs)
    return Piece(len(values), place, convert, {}, files, path.parent, faults)


def _named_arrays(content: Any, path: Location, reading: Reading) -> Piece:
    """Its inputs need not have rows, unless they are taken in parts."""
    values = _conformed(content, str(path), reading.inputs)
    files = _files(content, path, reading.inputs)
    kept = {}
    for column in reading.keep:
        array = content.get(column) if isinstance(content, dict) else None
        kept[column] = array.tolist() if hasattr(array, "tolist") else array  # type: ignore[union-attr]
        if not isinstance(kept[column], list):
            raise InputError(f"{path}: there is no array '{column}' for --keep")
    try:
        count = count_rows({**values, **files, **kept})
    except InputError as error:
        if reading.limits != WHOLE:
            raise InputError(f"{path}: {error}", error.field) from None
        count = max(map(len, files.values()), default=1)
        return Piece(count, partial(_row_of, path), lambda *_: dict(values), {}, files, path.parent)

    def convert(start: int, stop: int) -> Batch:
        return take_rows(values, slice(start, stop))

    return Piece(count, partial(_row_of, path), convert, kept, files, path.parent)


def _row_of(path: Location, row: int) -> str:
    return f"{path}, row {row + 1}"


def _conformed(content: Any, place: str, inputs: Mapping[str, InputSpec]) -> Batch:
    try:
        return {
            name: conform_written(name, declared, _find(name, content, inputs))
            for name, declared in inputs.items()
            if declared.dtype != "bytes"
        }
    except InputError as error:
        raise InputError(f"{place}: {error}", error.field) from None


def _files(content: Any, path: Location, inputs: Mapping[str, InputSpec]) -> dict[str, Any]:
    """The paths of each `bytes` input."""
    names = [name for name, declared in inputs.items() if declared.dtype == "bytes"]
    try:
        paths = InputSpec(dtype="string")
        return {name: conform(name, paths, _find(name, content, inputs)) for name in names}
    except InputError as error:
        raise InputError(f"{path}: {error}", error.field) from None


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
