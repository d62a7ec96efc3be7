"""A form with a field for each input, as `curl -F` and browsers send it."""

import io
from collections import defaultdict
from typing import Any

import msgspec
from python_multipart import create_form_parser
from python_multipart.exceptions import FormParserError

from hetero.api.codecs.json_bodies import decode_json
from hetero.api.codecs.json_tensors import tensor_from_json
from hetero.data.cells import conform_written
from hetero.data.conforming import Value, conform, declared_input
from hetero.data.input_errors import input_error
from hetero.errors import TooLargeError, UnreadableError
from hetero.spec import InputSpec, PipelineSpec
from hetero.spec.text import decode

MULTIPART = "multipart/form-data"
MOST_FIELDS = 10_000

_RAW = msgspec.json.Decoder(msgspec.Raw)


def inputs_from_form(
    body: bytes | bytearray, content_type: str, spec: PipelineSpec, max_depth: int
) -> dict[str, Value]:
    """A field that is repeated gives a row each time. File names are ignored."""
    inputs = {}
    for name, parts in form_fields(body, content_type).items():
        declared = declared_input(spec, name)
        if declared.dtype == "bytes":
            inputs[name] = conform(name, declared, parts)
        elif declared.is_written_as_text:
            texts = [decode(part, f"field '{name}'") for part in parts]
            inputs[name] = conform_written(name, declared, texts)
        else:
            inputs[name] = _tensor(name, declared, parts, max_depth)
    return inputs


def form_fields(body: bytes | bytearray, content_type: str) -> dict[str, list[bytes]]:
    fields: defaultdict[str, list[bytes]] = defaultdict(list)
    count = 0

    def add(name: bytes | None, content: bytes) -> None:
        nonlocal count
        if (count := count + 1) > MOST_FIELDS:
            raise TooLargeError(f"the form has over {MOST_FIELDS:,} fields; send fewer at a time")
        fields[(name or b"").decode(errors="replace")].append(content)

    def add_file(file: Any) -> None:
        assert isinstance(file.file_object, io.BytesIO)
        add(file.field_name, file.file_object.getvalue())

    if not bytes(body[-256:]).rstrip().endswith(b"--"):
        raise UnreadableError("the form ends before its last boundary; send it again")
    try:
        parser = create_form_parser(
            {"Content-Type": content_type.encode("latin-1")},
            lambda field: add(field.field_name, field.value or b""),
            add_file,
            config={"MAX_MEMORY_FILE_SIZE": len(body)},
        )
        parser.write(bytes(body))
        parser.finalize()
    except FormParserError as error:
        raise UnreadableError(
            f"the body is not valid {MULTIPART} ({error}); let your HTTP client make the form"
        ) from None
    return fields


def _tensor(name: str, declared: InputSpec, parts: list[bytes], max_depth: int) -> Value:
    """One field with the whole input as JSON, or a field with a number for each row."""
    is_whole = len(parts) == 1 and (declared.shape == [] or parts[0].lstrip().startswith(b"["))
    try:
        raw = decode_json(parts[0] if is_whole else b"[%b]" % b",".join(parts), _RAW)
    except UnreadableError:
        raise input_error(name, "is not JSON; give its field a number or nested lists") from None
    return tensor_from_json(name, declared, raw, max_depth)
