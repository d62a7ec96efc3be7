"""One file of any listed format, as pieces of rows."""

import io
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch

from hetero.data.batches import Batch, count_rows, take_rows
from hetero.data.cells import conform_written
from hetero.data.conforming import conform
from hetero.data.json_files import parse_json, read_json
from hetero.data.parquet import parquet_pieces
from hetero.data.pieces import WHOLE, Limits, Piece
from hetero.data.records import RecordReader, with_all_keys
from hetero.data.streams import DataFile, format_of
from hetero.data.tables.options import TableOptions
from hetero.data.tables.reader import CsvFile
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


class Reading(NamedTuple):
    """What to take from each file."""

    inputs: Mapping[str, InputSpec]
    keep: Sequence[str]
    options: TableOptions
    limits: Limits


def pieces_of(file: DataFile, reading: Reading) -> Iterator[Piece]:
    suffix = format_of(file.path)
    if suffix not in _TABLES and reading.options != TableOptions():
        raise SpecError(
            f"{file.path}: flags such as --no-header and --delimiter are for {', '.join(_TABLES)} "
            "files; leave them out"
        )
    if suffix in _TABLES:
        return CsvFile(file, reading.inputs, reading.keep, reading.options).pieces(reading.limits)
    if suffix in _JSON_LINES:
        return _json_lines(file, reading)
    if suffix == ".parquet":
        return parquet_pieces(file.path, reading.inputs, reading.keep, reading.limits)
    place = str(file.path)
    if suffix != ".json":
        return iter(
            [_named_arrays(_read_arrays(file.read(), suffix, file.path), file.path, reading)]
        )
    content = read_json(decode(file.read(), place), reading.inputs, place)
    if isinstance(content, list) and content and isinstance(content[0], dict):
        first = with_all_keys(content[0], content, reading.inputs), f"{place}, row 1"
        reader = RecordReader(file.path, "row", *first, reading.inputs, reading.keep)
        return iter([reader.piece(content, range(1, len(content) + 1), {})])
    return iter([_named_arrays(content, file.path, reading)])


class _Lines(NamedTuple):
    values: list[Any]
    numbers: list[int]
    faults: dict[int, UserError]


def _json_lines(file: DataFile, reading: Reading) -> Iterator[Piece]:
    """The first piece's fullest record says which keys there are."""
    path, reader, is_empty = file.path, None, True
    for lines in _parsed_lines(file, reading.limits):
        good = [row for row in range(len(lines.values)) if row not in lines.faults]
        if is_empty and not good:
            raise lines.faults[0]
        if is_empty and isinstance(lines.values[good[0]], dict):
            records = (row for row in good if isinstance(lines.values[row], dict))
            row = max(records, key=lambda row: len(lines.values[row]))
            fullest = with_all_keys(lines.values[row], lines.values, reading.inputs)
            example = fullest, f"{path}, line {lines.numbers[row]}"
            reader = RecordReader(path, "line", *example, reading.inputs, reading.keep)
        is_empty = False
        yield reader.piece(*lines) if reader else _bare_rows(lines, path, reading)
    if is_empty:
        raise InputError(f"{path}: the file is empty; write one row of JSON a line")


def _parsed_lines(file: DataFile, limits: Limits) -> Iterator[_Lines]:
    lines, size = _Lines([], [], {}), 0
    for number, line in enumerate(file.lines(), 1):
        if not line.strip():
            continue
        try:
            value = parse_json(line.rstrip("\r\n"), str(file.path), number)
        except UnreadableError as error:
            value, lines.faults[len(lines.values)] = None, error
        lines.values.append(value)
        lines.numbers.append(number)
        size += len(line)
        if len(lines.values) >= limits.rows or size >= limits.bytes:
            yield lines
            lines, size = _Lines([], [], {}), 0
    if lines.values:
        yield lines


def _bare_rows(lines: _Lines, path: Path, reading: Reading) -> Piece:
    """Each line is a row of the only input."""

    def place(row: int) -> str:
        return f"{path}, line {lines.numbers[row]}"

    def convert(start: int, stop: int) -> Batch:
        where = place(start) if stop - start == 1 else str(path)
        return _conformed(lines.values[start:stop], where, reading.inputs)

    for column in reading.keep:
        raise InputError(f"{path}: its rows have no keys, so there is no '{column}' for --keep")
    files = _files(lines.values, path, reading.inputs)
    return Piece(len(lines.values), place, convert, {}, files, path.parent, lines.faults)


def _named_arrays(content: Any, path: Path, reading: Reading) -> Piece:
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


def _row_of(path: Path, row: int) -> str:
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


def _files(content: Any, path: Path, inputs: Mapping[str, InputSpec]) -> dict[str, Any]:
    """The paths of each `bytes` input."""
    names = [name for name, declared in inputs.items() if declared.dtype == "bytes"]
    try:
        paths = InputSpec(dtype="string")
        return {name: conform(name, paths, _find(name, content, inputs)) for name in names}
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
