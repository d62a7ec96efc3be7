"""JSON files, which hold whole inputs or a list of rows."""

import json
from collections.abc import Mapping
from typing import Any

from hetero.errors import InputError, UnreadableError
from hetero.spec import InputSpec
from hetero.spec.text import RepeatedKey, unique_keys

_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys)


def read_json(text: str, inputs: Mapping[str, InputSpec], place: str) -> Any:
    """A map by input name, a list of rows, or the value of the only input."""
    document = parse_json(text, place, first_line=1)
    if isinstance(document, dict) and "inputs" in document and "inputs" not in inputs:
        document = _request_inputs(document, inputs, place)
    return document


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


def parse_json(text: str, place: str, first_line: int) -> Any:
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
