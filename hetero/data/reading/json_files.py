"""JSON Lines, and JSON files, which hold whole inputs or a list of records."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import msgspec
import orjson
import pyarrow as pa

from hetero.data.input_errors import NoRows
from hetero.data.reading.arrays import piece_of_arrays, piece_of_bare_rows
from hetero.data.reading.arrow_columns import Cells
from hetero.data.reading.files import DataFile, format_of
from hetero.data.reading.pieces import Limits, Piece, Place, Reading, numbered
from hetero.data.reading.records import Keys, lacking, merged, required_keys, select_in_file
from hetero.data.reading.selection import Selection
from hetero.errors import InputError, UnreadableError, UserError
from hetero.spec import InputSpec
from hetero.spec.text import RepeatedKey, decode, unique_keys

_STRICT_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys)


class _Rows(NamedTuple):
    values: list[Any]
    place: Place
    faults: dict[int, UserError]  # of the lines that are not JSON


def json_pieces(file: DataFile, reading: Reading, all_keys: Callable[[], Keys]) -> Iterator[Piece]:
    content = _read_document(file, reading.inputs)
    if content == []:
        raise NoRows(f"{file.path}: there are no rows; add the data")
    if _are_records(content):
        rows = _Rows(content, numbered(file.path, "row", range(1, len(content) + 1)), {})
        yield _piece_of(rows, select_in_file(file, _keys_in(content), all_keys, reading))
    else:
        yield piece_of_arrays(content, file.path, reading)


def json_lines_pieces(
    file: DataFile, reading: Reading, all_keys: Callable[[], Keys]
) -> Iterator[Piece]:
    """The first line that can be read says whether they are records."""
    blocks = _read_lines(file, reading.limits)
    if (first := next(blocks, None)) is None:
        raise NoRows(f"{file.path}: the file is empty; write one row of JSON a line")
    readable = [value for row, value in enumerate(first.values) if row not in first.faults]
    if not readable:
        raise first.faults[0]
    if _are_records(readable):
        selection = select_in_file(file, _keys_in(readable), all_keys, reading)
        yield from (_piece_of(rows, selection) for rows in chain([first], blocks))
    else:
        yield from (piece_of_bare_rows(*rows, file, reading) for rows in chain([first], blocks))


def json_keys(file: DataFile, reading: Reading) -> Keys:
    """Of all its records."""
    if format_of(file.path) != ".json":
        return merged(_keys_in(rows.values) for rows in _read_lines(file, reading.limits))
    content = _read_document(file, reading.inputs)
    return _keys_in(content) if _are_records(content) else {}


def _are_records(content: Any) -> bool:
    return isinstance(content, list) and bool(content) and isinstance(content[0], dict)


def _keys_in(values: Iterable[Any]) -> Keys:
    records = (value for value in values if isinstance(value, dict))
    return merged({key: type(cell) is list for key, cell in row.items()} for row in records)


def _piece_of(rows: _Rows, selection: Selection) -> Piece:
    values, place, faults = rows
    used, required = [*chain(*selection.keys.values())], required_keys(selection)
    records = list(values)
    for row, value in enumerate(values):
        if type(value) is not dict:
            records[row] = {}
            faults.setdefault(row, lacking(used[0], place(row)))
    columns = {}
    for key in selection.wanted:
        cells = [record.get(key) for record in records]
        if key in required and None in cells:
            for row in (row for row, record in enumerate(records) if key not in record):
                faults.setdefault(row, lacking(key, place(row)))
        if (key in used or selection.reading.keeps_unicode) and _has_half_a_character(cells):
            for row in [row for row, cell in enumerate(cells) if _has_half_a_character(cell)]:
                cells[row] = None
                faults[row] = InputError(
                    f"{place(row)}, key '{key:.60}': the text has half a character, as when an "
                    "emoji is cut in two; remove that half"
                )
        columns[key] = _as_column(cells)
    return selection.piece(columns, len(records), place, faults)


def _as_column(cells: list[Any]) -> Cells:
    """An Arrow array where that holds each value just as it was written."""
    if {*map(type, cells)} - {type(None)} in ({str}, {int}, {float}):
        with contextlib.suppress(OverflowError, UnicodeError):
            return pa.array(cells)
    return cells


def _has_half_a_character(value: Any) -> bool:
    """orjson refuses those, and is quick. It stops at its first error, which may be another."""
    try:
        orjson.dumps(value)
    except orjson.JSONEncodeError as error:
        is_list = type(value) is list
        return "surrogate" in str(error) or (is_list and any(map(_has_half_a_character, value)))
    return False


def _read_document(file: DataFile, inputs: Mapping[str, InputSpec]) -> Any:
    """A map by input name, a list of rows, or the value of the only input."""
    document = _parse(decode(file.read(), str(file.path)), file, first_line=1)
    if not isinstance(document, dict) or "inputs" not in document or "inputs" in inputs:
        return document
    # The body of a REST request has them under "inputs", where other files may have anything.
    inner, beside = document["inputs"], [name for name in inputs if name in document]
    for name in beside:
        if isinstance(inner, dict) and name in inner:
            raise InputError(
                f"{file.path}: '{name}' is both under \"inputs\" and beside it; "
                "remove one of the two",
                f"inputs.{name}",
            )
    return document if beside else inner


def _read_lines(file: DataFile, limits: Limits) -> Iterator[_Rows]:
    lines, numbers, size = list[str](), list[int](), 0
    for number, line in enumerate(file.lines(), 1):
        if not line.isspace():
            lines.append(line)
            numbers.append(number)
            size += len(line)
            if len(lines) >= limits.rows or size >= limits.bytes:
                yield _parse_lines(lines, numbers, file)
                lines, numbers, size = [], [], 0
    if lines:
        yield _parse_lines(lines, numbers, file)


def _parse_lines(lines: Sequence[str], numbers: Sequence[int], file: DataFile) -> _Rows:
    """msgspec is quick, but refuses NaN and passes over a repeated key, which has a colon more."""
    values, faults = [], dict[int, UserError]()
    for row, line in enumerate(lines):
        try:
            value = msgspec.json.decode(line)
            is_settled = line.count(":") == (len(value) if type(value) is dict else 0)
        except (msgspec.DecodeError, RecursionError):
            value, is_settled = None, False
        if not is_settled:
            try:
                value = _parse(line.rstrip("\r\n"), file, numbers[row])
            except UnreadableError as error:
                value, faults[row] = None, error
        values.append(value)
    return _Rows(values, numbered(file.path, "line", numbers), faults)


def _parse(text: str, file: DataFile, first_line: int) -> Any:
    try:
        return _STRICT_DECODER.decode(text)
    except json.JSONDecodeError as error:
        fix = "name a file of one row a line .jsonl" if error.msg == "Extra data" else "correct it"
        raise UnreadableError(
            f"{file.path}, line {first_line + error.lineno - 1}, column {error.colno}: "
            f"not valid JSON ({error.msg}); {fix}"
        ) from None
    except RepeatedKey as repeated:
        raise UnreadableError(f"{file.path}, from line {first_line}: {repeated}") from None
    except (RecursionError, ValueError):
        raise UnreadableError(
            f"{file.path}, from line {first_line}: a value is too long or too deeply nested to read"
        ) from None
