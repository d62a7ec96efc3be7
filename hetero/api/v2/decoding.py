"""From the body of an inference request to tensors and texts.

A body is JSON, which the protocol calls its header, and then any binary tensors.
"""

import math
from collections.abc import Container
from functools import cache, partial

import msgspec
import torch

from hetero.api.codecs.inference import admit_texts
from hetero.api.codecs.json_bodies import decode_json
from hetero.api.codecs.json_tensors import tensor_from_json
from hetero.api.codecs.json_texts import AdmitTexts, admit_any, files_from_base64, texts_from_json
from hetero.api.request import Request
from hetero.api.v2.binary import HEADER_LENGTH, tensor_from_bytes, texts_from_bytes
from hetero.api.v2.datatypes import (
    BINARY_ONLY,
    BYTES,
    DTYPE_BY_DATATYPE,
    SPEC_NAME_BY_DATATYPE,
)
from hetero.api.v2.messages import Input, RequestHeader, decode_header
from hetero.api.v2.metadata import VERSION
from hetero.data.cells import conform_written
from hetero.data.conforming import Value
from hetero.errors import InputError, TooLargeError, UnreadableError, did_you_mean
from hetero.service.settings import SMALL_BYTES
from hetero.spec import InputSpec, PipelineSpec

Inputs = dict[str, Value]

# An empty tensor needs no data whatever its other sizes are, and those must not overflow.
_MOST_CELLS = 2**40
_TEXTS_DECODER = msgspec.json.Decoder(list[str | tuple[str]])


def decode_infer(
    request: Request, spec: PipelineSpec, body: bytearray
) -> tuple[RequestHeader, Inputs]:
    files = [name for name, declared in spec.inputs.items() if declared.dtype == "bytes"]
    header, inputs = decode_request(
        memoryview(body),
        _header_length(request),
        request.service.settings.max_depth,
        partial(admit_texts, request, spec),
        files,
    )
    _check_same_model(header, spec.name)
    for name, declared in spec.inputs.items():
        if name in inputs and declared.is_written_as_text and name not in files:
            inputs[name] = conform_written(name, declared, inputs[name])
    return header, inputs


def decode_request(
    body: memoryview,
    header_length: int | None,
    max_depth: int,
    admit: AdmitTexts = admit_any,
    files: Container[str] = (),
) -> tuple[RequestHeader, Inputs]:
    """Binary tensors come back as views of `body`, which must be writable.

    The BYTES inputs named in `files` are bytes, and any others are texts.
    """
    header, rest = _split_body(body, header_length)
    _refuse_unsupported(header)
    inputs: Inputs = {}
    for entry in header.inputs:
        _check_description(entry, max_depth)
        if entry.name in inputs:
            raise InputError(f"input '{entry.name}' is given twice; give it once", entry.name)
        size = entry.parameters.binary_data_size
        as_files = entry.datatype == BYTES and entry.name in files
        if size is None:
            value = _from_json(entry, max_depth, admit)
            inputs[entry.name] = files_from_base64(entry.name, value) if as_files else value
        else:
            inputs[entry.name] = _from_binary(entry, rest[:size], admit, as_files)
            rest = rest[size:]
    return header, inputs


def _header_length(request: Request) -> int | None:
    if (name := HEADER_LENGTH.lower().encode()) not in request.headers:
        return None
    value = request.header(name)
    if not (value.isascii() and value.isdigit() and len(value) < 20):
        raise UnreadableError(
            f"{HEADER_LENGTH} cannot be '{value}'; "
            "give the length in bytes of the JSON at the start of the body"
        )
    return int(value)


def _check_same_model(header: RequestHeader, name: str) -> None:
    for key, in_path in (("model_name", name), ("model_version", VERSION)):
        if (in_body := getattr(header, key)) and in_body != in_path:
            raise InputError(
                f"the body's {key} is {in_body[:100]!r}, but the path's is '{in_path}'; "
                "make them agree, or leave it out",
                key,
            )


def _split_body(body: memoryview, header_length: int | None) -> tuple[RequestHeader, memoryview]:
    if header_length is not None and header_length > len(body):
        raise UnreadableError(
            f"{HEADER_LENGTH} is {header_length:,} but the whole body has "
            f"{len(body):,} bytes; give the length of the uncompressed JSON"
        )
    text = body[:header_length]
    try:
        header, rest = decode_header(text), body[len(text) :]
    except UnreadableError:
        if header_length is None and b"binary_data_size" not in bytes(body[:SMALL_BYTES]):
            raise
        raise UnreadableError(
            f"the first {len(text):,} bytes of the body are not valid JSON; mend the JSON, or "
            f"give its exact length as {HEADER_LENGTH}"
        ) from None
    expected = sum(entry.parameters.binary_data_size or 0 for entry in header.inputs)
    if expected != len(rest):
        raise UnreadableError(
            f"the inputs' binary_data_size add up to {expected:,} bytes but {len(rest):,} follow "
            f"the JSON; make them and {HEADER_LENGTH} agree with the body"
        )
    return header, rest


def _refuse_unsupported(header: RequestHeader) -> None:
    parameters, outputs = header.parameters, header.outputs or []
    starts, ends = parameters.sequence_start, parameters.sequence_end
    # A sequence that starts and ends with one request needs no state.
    if (parameters.sequence_id or starts or ends) and not (starts and ends):
        raise InputError(
            "the request is part of a sequence, but this server keeps no state between requests; "
            "leave out sequence_id, sequence_start and sequence_end, and send the state as an input"
        )
    for name, region in [
        *((entry.name, entry.parameters.shared_memory_region) for entry in header.inputs),
        *((output.name, output.parameters.shared_memory_region) for output in outputs),
    ]:
        if region is not None:
            raise InputError(
                f"tensor '{name}' is in a shared memory region, which this server does not "
                "support; use binary data",
                name,
            )
    for output in outputs:
        if output.parameters.classification:
            raise InputError(
                f"output '{output.name}' asks for classification, which this server does not "
                "support; ask for the scores themselves",
                output.name,
            )


def _check_description(entry: Input, max_depth: int) -> None:
    name = entry.name
    if entry.datatype not in SPEC_NAME_BY_DATATYPE:
        advice = did_you_mean(entry.datatype, SPEC_NAME_BY_DATATYPE)
        advice = advice or f"; use one of {', '.join(SPEC_NAME_BY_DATATYPE)}"
        raise InputError(
            f"input '{name}' has the unknown datatype '{entry.datatype}'{advice}", name
        )
    if len(entry.shape) > max_depth:
        raise TooLargeError(
            f"input '{name}' has more than {max_depth} dimensions; "
            "send a flatter one, or raise HETERO_MAX_DEPTH",
            name,
        )
    if math.prod(size or 1 for size in entry.shape) > _MOST_CELLS:
        raise InputError(
            f"input '{name}' has shape {entry.shape}, which no request could hold; "
            "give the shape of its data",
            name,
        )
    if bool(entry.data) == (entry.parameters.binary_data_size is not None):
        raise InputError(
            f"input '{name}' needs either 'data' or the parameter 'binary_data_size'; "
            "give exactly one",
            name,
        )
    if entry.datatype == BYTES and any(size != 1 for size in entry.shape[1:]):
        raise InputError(
            f"input '{name}' has shape {entry.shape}, but texts come one to a row; "
            "give it shape [N] or [N, 1]",
            name,
        )


def _from_binary(entry: Input, data: memoryview, admit: AdmitTexts, as_files: bool) -> Value:
    count = math.prod(entry.shape)
    if entry.datatype == BYTES:
        return texts_from_bytes(entry.name, data, count, admit, as_files)
    dtype = DTYPE_BY_DATATYPE[entry.datatype]
    if len(data) != count * dtype.itemsize:
        raise _shape_disagrees(
            entry,
            f"{len(data):,} bytes of data, where {entry.datatype} needs {count * dtype.itemsize:,}",
        )
    return tensor_from_bytes(data, dtype).view(entry.shape)


def _from_json(entry: Input, max_depth: int, admit: AdmitTexts) -> torch.Tensor | list[str]:
    count = math.prod(entry.shape)
    if entry.datatype == BINARY_ONLY:
        raise InputError(
            f"input '{entry.name}' is {BINARY_ONLY}, which has no JSON form; "
            "send it as binary data, or as FP32",
            entry.name,
        )
    if entry.datatype == BYTES:
        return _texts_from_json(entry, admit)
    tensor = tensor_from_json(entry.name, _of_any_shape(entry.datatype), entry.data, max_depth)
    assert isinstance(tensor, torch.Tensor)
    if list(tensor.shape) not in ([count], entry.shape):
        raise _shape_disagrees(entry, f"data of shape {list(tensor.shape)}")
    return tensor.reshape(entry.shape)


def _texts_from_json(entry: Input, admit: AdmitTexts) -> list[str]:
    def admit_if_as_shaped(name: str, count: int) -> None:
        if count != math.prod(entry.shape):
            raise _shape_disagrees(entry, f"{count:,} texts")
        admit(name, count)

    if len(entry.data) > SMALL_BYTES:
        return texts_from_json(entry.name, entry.data, admit_if_as_shaped)
    rows = decode_json(entry.data, _TEXTS_DECODER)
    admit_if_as_shaped(entry.name, len(rows))
    return [row if isinstance(row, str) else row[0] for row in rows]


@cache
def _of_any_shape(datatype: str) -> InputSpec:
    return InputSpec(dtype=SPEC_NAME_BY_DATATYPE[datatype])


def _shape_disagrees(entry: Input, found: str) -> InputError:
    return InputError(
        f"input '{entry.name}' has shape {entry.shape} but {found}; make them agree", entry.name
    )
