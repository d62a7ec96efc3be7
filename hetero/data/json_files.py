"""JSON, which holds whole inputs or a list of rows, and JSON Lines, which holds a row a line."""

import json
from collections.abc import Mapping
from typing import Any

from hetero.data.conforming import Value, conform
from hetero.data.input_errors import ElementError
from hetero.data.tables.columns import Header, fold, shape_of_table
from hetero.errors import InputError, UnreadableError
from hetero.spec import InputSpec
from hetero.spec.text import RepeatedKey, unique_keys

_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys)


def read_json(text: str, inputs: Mapping[str, InputSpec], place: str) -> Any:
    """A map by input name, or the value of the only input."""
    document = _parse(text, place, first_line=1)
    if isinstance(document, dict) and "inputs" in document and "inputs" not in inputs:
        document = _request_inputs(document, inputs, place)
    if isinstance(document, list) and document and isinstance(document[0], dict):
        return _from_records(dict(enumerate(document, start=1)), inputs, place, "row")
    return document


def read_json_lines(text: str, inputs: Mapping[str, InputSpec], place: str) -> Any:
    # Not splitlines, which also breaks at characters that a JSON string may hold.
    lines = enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), start=1)
    rows = {number: _parse(line, place, number) for number, line in lines if line.strip()}
    if not rows:
        raise InputError(f"{place}: the file is empty; write one row of JSON a line")
    if isinstance(next(iter(rows.values())), dict):
        return _from_records(rows, inputs, place, "line")
    return list(rows.values())


def _request_inputs(document: dict[str, Any], inputs: Mapping[str, InputSpec], place: str) -> Any:
    """The body of a REST request has them under "inputs", where other files may have anything."""
    inner = document["inputs"]
    beside = [name for name in inputs if name in document]
    for name in beside:
        if isinstance(inner, dict) and name in inner:
            raise InputError(
                f"{place}: '{name}' is both under \"inputs\" and beside it; remove one of the two",
                f"inputs.{name}",
            )
    return document if beside else inner


def _parse(text: str, place: str, first_line: int) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        fix = "name a file of one row a line .jsonl" if error.msg == "Extra data" else "correct it"
        raise UnreadableError(
            f"{place}, line {first_line + error.lineno - 1}, column {error.colno}: "
            f"not valid JSON ({error.msg}); {fix}"
        ) from None
    except RepeatedKey as repeated:
        raise UnreadableError(f"{place}, from line {first_line}: {repeated}") from None
    except (RecursionError, ValueError):
        raise UnreadableError(
            f"{place}, from line {first_line}: a value is too long or too deeply nested to read"
        ) from None


def _from_records(
    records: Mapping[int, Any], inputs: Mapping[str, InputSpec], place: str, unit: str
) -> dict[str, Value]:
    """Each record has a key for each input, or keys like the columns of a CSV file."""
    numbers = list(records)
    header = Header(list(records[numbers[0]]), f"{place}, {unit} {numbers[0]}")
    keys = list(records[numbers[0]])

    def field_of(number: int, key: str) -> Any:
        try:
            return records[number][key]
        except (KeyError, TypeError):
            raise InputError(f"{place}, {unit} {number}: '{key}' is missing; add it") from None

    values = {}
    for name, declared in inputs.items():
        by_name = _is_under_its_name(name, declared, header, records[numbers[0]])
        wanted = InputSpec() if by_name else declared
        chosen = [keys[position] for position in header.positions(name, wanted)]
        rows = [[field_of(number, key) for key in chosen] for number in numbers]
        try:
            table = [row[0] for row in rows] if by_name else rows
            value = conform(name, InputSpec(dtype=declared.dtype), table)
        except ElementError as error:
            key = chosen[0 if by_name else min(error.position[1], len(chosen) - 1)]
            raise InputError(
                f"{place}, {unit} {numbers[error.position[0]]}, key '{key}': {error.fault}",
                error.field,
            ) from None
        except InputError as error:
            raise InputError(f"{place}: {error}", error.field) from None
        if not isinstance(value, list) and value.ndim == (1 if by_name else 2):
            value = value.reshape(shape_of_table(name, declared, len(rows), len(chosen), place))
        values[name] = value
    return values


def _is_under_its_name(
    name: str, declared: InputSpec, header: Header, record: Mapping[str, Any]
) -> bool:
    """A key with the input's name holds its whole row, unless it is one of its `columns`."""
    if declared.columns is None or not header.has(name):
        return declared.columns is None
    columns = header.named_by(name, declared)
    if all(map(header.has, columns)):
        return [*map(fold, columns)] == [fold(name)]
    is_list = any(isinstance(record[key], list) for key in record if fold(key) == fold(name))
    return is_list or not any(map(header.has, columns))
