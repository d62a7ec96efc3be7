"""JSON Lines, and JSON files that hold a list of records."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import orjson
import pyarrow as pa
from pyarrow import json as arrow_json

from hetero.data.json_files import parse_json
from hetero.data.pieces import Limits, Piece, Reading
from hetero.data.records import Keys, NamedColumns, choose_columns, lacking, merged
from hetero.data.streams import DataFile
from hetero.errors import InputError, UnreadableError, UserError

_MOST = Limits(1 << 20, 256 << 20)
_SEARCH_LIMITS = Limits(4096, 4 << 20)


class Lines(NamedTuple):
    """Consecutive lines that are not blank."""

    texts: list[str]
    numbers: list[int]

    def parsed(self, file: DataFile) -> tuple[list[Any], dict[int, UserError]]:
        """Their values, and by its place the error of each that is not JSON."""
        values, faults = [], dict[int, UserError]()
        for text, number in zip(self.texts, self.numbers, strict=True):
            try:
                values.append(parse_json(text.rstrip("\r\n"), str(file.path), number))
            except UnreadableError as error:
                faults[len(values)] = error
                values.append(None)
        return values, faults


def lines_of(file: DataFile, limits: Limits) -> Iterator[Lines]:
    most, lines, size = Limits(*map(min, limits, _MOST)), Lines([], []), 0
    for number, line in enumerate(file.lines(), 1):
        if not line.isspace():
            lines.texts.append(line)
            lines.numbers.append(number)
            size += len(line)
            if len(lines.texts) >= most.rows or size >= most.bytes:
                yield lines
                lines, size = Lines([], []), 0
    if lines.texts:
        yield lines


def keys_in(records: Iterable[Any]) -> Keys:
    dicts = (each for each in records if isinstance(each, dict))
    return merged({key: type(value) is list for key, value in each.items()} for each in dicts)


def keys_of_lines(file: DataFile) -> Keys:
    return keys_in(e for lines in lines_of(file, _SEARCH_LIMITS) for e in lines.parsed(file)[0])


class RecordReader:
    """The first records choose the columns. Their types then let pyarrow parse further lines."""

    def __init__(
        self, file: DataFile, first: Sequence[Any], reading: Reading, of_all: Callable[[], Keys]
    ) -> None:
        own = keys_in(first)
        self._file, self._reading = file, reading
        self._partitions = {k: v for k, v in file.partitions.items() if k not in own}
        own |= dict.fromkeys(self._partitions, False)
        self._chosen = choose_columns(own, of_all, str(file.path), reading)
        self._keys = [key for key in self._chosen.wanted if key not in self._partitions]
        self._schema = _schema_of(first, self._keys, self._chosen, reading)

    def of_lines(self, lines: Lines) -> Piece:
        place = partial(_place, self._file, "line", lines.numbers)
        if (table := self._parse(lines.texts)) is None:
            return self.of_records(*lines.parsed(self._file), place)
        columns = {key: table[key].combine_chunks() for key in self._keys}
        return self._piece(columns, len(table), place, {})

    def of_records(
        self, records: Sequence[Any], faults: dict[int, UserError], place: Callable[[int], str]
    ) -> Piece:
        needed = [key for key in self._chosen.needed if key in self._keys]
        for row, record in enumerate(records):
            for key in needed if isinstance(record, dict) else self._chosen.used:
                if row not in faults and not (isinstance(record, dict) and key in record):
                    faults[row] = lacking(key, place(row))
        dicts = [each if isinstance(each, dict) else {} for each in records]
        columns = {key: [each.get(key) for each in dicts] for key in self._keys}
        strict = self._keys if self._reading.keeps_unicode else self._chosen.used
        for key in columns.keys() & strict:
            for row in _with_half_a_character(columns[key]):
                columns[key][row] = None
                faults[row] = InputError(
                    f"{place(row)}, key '{key:.60}': the text has half a character, as when an "
                    "emoji is cut in two; remove that half"
                )
        return self._piece(columns, len(records), place, faults)

    def _piece(
        self, columns: dict[str, Any], count: int, place: Any, faults: dict[int, UserError]
    ) -> Piece:
        folder = self._file.path.parent
        return self._chosen.piece(columns, count, place, folder, self._partitions, faults)

    def _parse(self, texts: list[str]) -> Any:
        """None if a line needs a closer look: pyarrow does not tell a null from a missing key."""
        if self._schema is None:
            return None
        data = "".join(texts).encode()
        with contextlib.suppress(pa.ArrowException):
            table = arrow_json.read_json(
                pa.BufferReader(data),
                arrow_json.ReadOptions(use_threads=False, block_size=len(data) + 1),
                arrow_json.ParseOptions(self._schema, unexpected_field_behavior="ignore"),
            )
            table.validate(full=True)
            has_nulls = any(table[e].null_count for e in self._chosen.needed if e in self._keys)
            if len(table) == len(texts) and not has_nulls and _are_objects(texts):
                return table
        return None


def row_place(file: DataFile, count: int) -> Callable[[int], str]:
    return partial(_place, file, "row", range(1, count + 1))


def _place(file: DataFile, unit: str, numbers: Sequence[int], row: int) -> str:
    return f"{file.path}, {unit} {numbers[row]}"


def _are_objects(texts: list[str]) -> bool:
    return all(each[0] == "{" for each in texts)


def _schema_of(
    records: Sequence[Any], keys: list[str], chosen: NamedColumns, reading: Reading
) -> Any:
    """None unless each column has one type, and a kept one would keep its values as written."""
    floating = {
        k for name, e in reading.inputs.items() if "float" in e.dtype for k in chosen.keys_of[name]
    }
    kept, fields = set(chosen.kept_keys.values()), {}
    try:
        for key in keys:
            cells = [each.get(key) for each in records if isinstance(each, dict)]
            kind = fields[key] = pa.array(cells).type
            is_exact = kind in (pa.string(), pa.int64(), pa.bool_())
            if not is_exact and (key in kept or (key not in floating and "double" in str(kind))):
                return None
            if kind == pa.int64() and key in floating and key not in kept:
                fields[key] = pa.float64()
    except (pa.ArrowException, OverflowError, UnicodeError):
        return None
    return pa.schema(fields) if fields else None


def _with_half_a_character(cells: list[Any]) -> list[int]:
    """orjson refuses those, and is quick."""

    def is_broken(value: Any) -> bool:
        try:
            orjson.dumps(value)
        except orjson.JSONEncodeError as error:
            return "surrogate" in str(error)
        return False

    try:
        orjson.dumps(cells)
    except orjson.JSONEncodeError:
        return [row for row, cell in enumerate(cells) if is_broken(cell)]
    return []
